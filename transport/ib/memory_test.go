package ib_test

import (
	"errors"
	"fmt"
	"slices"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/hostmem"
)

// memory is a rank's buffer of one kind: "plain" or "Alloc" on the host, and "device",
// "AllocDevice" or "Register" on the GPU.
type memory struct {
	comm.Buffer
	// These copy a prefix.
	write, read func([]int32) error
	free        func() error
	asBFloat16  func(n int) comm.Buffer
}

func onHost(kind string) bool { return kind == "plain" || kind == "Alloc" }

// with gives f that many elements, and then frees them.
func with(c *comm.Comm, kind string, n int, f func(*memory) error) error {
	allocate := deviceMemory
	if onHost(kind) {
		allocate = hostMemory
	}
	m, err := allocate(c, kind, n)
	if err != nil {
		return err
	}
	return errors.Join(f(m), m.free())
}

func hostMemory(c *comm.Comm, kind string, n int) (m *memory, err error) {
	values := make([]int32, n)
	m = &memory{
		write: func(part []int32) error { copy(values, part); return nil },
		read:  func(part []int32) error { copy(part, values); return nil },
		free:  func() error { return nil },

		asBFloat16: func(n int) comm.Buffer { return comm.BFloat16(hostmem.As[uint16](hostmem.AsBytes(values))[:n]) },
	}
	if kind == "Alloc" {
		values, err = comm.Alloc[int32](c, n)
		m.free = func() error { return comm.Free(values) }
	}
	m.Buffer = comm.Slice(values)
	return m, err
}

func deviceMemory(c *comm.Comm, kind string, n int) (*memory, error) {
	device, err := cuda.Open(0)
	if err != nil {
		return nil, err
	}
	stream, err := device.NewStream()
	if err != nil {
		return nil, err
	}
	m := new(memory)
	ptr := func() cuda.Ptr { return cuda.Ptr(m.Pointer()) }
	m.write = func(part []int32) error { return device.Write(ptr(), hostmem.AsBytes(part), stream) }
	m.read = func(part []int32) error { return device.Read(hostmem.AsBytes(part), ptr(), stream) }
	m.asBFloat16 = func(n int) comm.Buffer { return comm.Device(ptr(), n, comm.TypeBFloat16) }
	if kind == "AllocDevice" {
		m.Buffer, err = comm.AllocDevice(c, n, comm.TypeInt32)
		m.free = func() error { return errors.Join(comm.FreeDevice(m.Buffer), device.DestroyStream(stream)) }
		return m, err
	}
	allocation, err := device.Alloc(4 * n)
	m.Buffer = comm.Device(uintptr(allocation), n, comm.TypeInt32)
	var registration *comm.Registration
	if err == nil && kind == "Register" {
		registration, err = comm.Register(c, m.Buffer)
	}
	m.free = func() error {
		return errors.Join(registration.Deregister(), device.Free(allocation), device.DestroyStream(stream))
	}
	return m, err
}

// check runs call on a prefix that holds before, and compares it with after.
func (m *memory) check(before, after []int32, call func() error) error {
	got := make([]int32, len(after))
	if err := errors.Join(m.write(before), call(), m.read(got)); err != nil || slices.Equal(got, after) {
		return err
	}
	i := 0
	for got[i] == after[i] {
		i++
	}
	return fmt.Errorf("element %d is %d, want %d", i, got[i], after[i])
}

func series(n int, value func(i int) int32) []int32 {
	values := make([]int32, n)
	for i := range values {
		values[i] = value(i)
	}
	return values
}
