package harness

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda"
)

// tileBytes bounds the bytes that are stored or loaded at a time.
const tileBytes = 1 << 20

// leastAllocation is large enough for Go to align it to a page.
const leastAllocation = 64 << 10

// memory is a run of bytes on the host or on a device.
type memory interface {
	slice(from, to int) memory
	buffer(t comm.DataType) comm.Buffer
	// set and rewrite give bytes a value. On a device they are only queued.
	set(value byte) error
	rewrite(value byte) error
	// store and load move the whole run, of at most tileBytes. What load
	// returns is valid until the next store or load.
	store(b []byte) error
	load() ([]byte, error)
}

type hostMemory []byte

func (m hostMemory) slice(from, to int) memory          { return m[from:to] }
func (m hostMemory) buffer(t comm.DataType) comm.Buffer { return comm.Bytes(m, t) }
func (m hostMemory) load() ([]byte, error)              { return m, nil }

func (m hostMemory) store(b []byte) error {
	copy(m, b)
	return nil
}

func (m hostMemory) set(value byte) error {
	if len(m) > 0 {
		m[0] = value
	}
	for done := 1; done < len(m); {
		done += copy(m[done:], m[:min(done, 64<<10)])
	}
	return nil
}

// rewrite stores once to every cache line. That moves lines between cores as a
// full rewrite does, and costs the same in Go and in the peers' C.
func (m hostMemory) rewrite(value byte) error {
	const cacheLine = 64
	for at := 0; at < len(m); at += cacheLine {
		m[at] = value
	}
	return nil
}

// gpu is a rank's use of a device. All its work goes on one stream of its own:
// the default stream could block behind another rank's waiting kernel.
type gpu struct {
	*cuda.Device
	stream  cuda.Stream
	queue   *comm.Queue
	staging []byte // tileBytes, pinned
}

type deviceMemory struct {
	gpu   *gpu
	ptr   cuda.Ptr
	bytes int
}

func (m deviceMemory) slice(from, to int) memory {
	return deviceMemory{m.gpu, m.ptr + cuda.Ptr(from), to - from}
}

func (m deviceMemory) buffer(t comm.DataType) comm.Buffer {
	return comm.Device(uintptr(m.ptr), m.bytes/t.Size(), t)
}

func (m deviceMemory) set(value byte) error {
	if m.bytes == 0 {
		return nil
	}
	return m.gpu.FillAsync(m.ptr, value, m.bytes, m.gpu.stream)
}

func (m deviceMemory) rewrite(value byte) error { return m.set(value) }

func (m deviceMemory) store(b []byte) error {
	return m.gpu.Write(m.ptr, m.gpu.staging[:copy(m.gpu.staging, b)], m.gpu.stream)
}

func (m deviceMemory) load() ([]byte, error) {
	b := m.gpu.staging[:m.bytes]
	return b, m.gpu.Read(b, m.ptr, m.gpu.stream)
}

func (r *Rank) openGPU(ordinal int) error {
	device, err := cuda.Open(ordinal)
	if err != nil {
		return err
	}
	g := &gpu{Device: device}
	if g.stream, err = g.NewStream(); err != nil {
		return err
	}
	r.onRelease(func() error { return g.DestroyStream(g.stream) })
	if g.staging, _, err = r.pin(device, tileBytes); err != nil {
		return err
	}
	g.queue = r.Stream(uintptr(g.stream))
	r.gpu = g
	return nil
}

// pin returns pinned host memory, and its address on the device.
func (r *Rank) pin(device *cuda.Device, bytes int) ([]byte, cuda.Ptr, error) {
	b, err := unix.Mmap(-1, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, 0, fmt.Errorf("mapping %d bytes to pin: %w", bytes, err)
	}
	r.onRelease(func() error { return unix.Munmap(b) })
	ptr, err := device.Pin(b)
	if err == nil {
		r.onRelease(func() error { return device.Unpin(b) })
	}
	return b, ptr, err
}

// allocate returns page-aligned memory, from comm if mappable.
func (r *Rank) allocate(bytes int, mappable bool) (memory, error) {
	bytes = max(bytes, leastAllocation)
	switch {
	case r.gpu == nil && !mappable:
		return make(hostMemory, bytes), nil
	case r.gpu == nil:
		s, err := comm.Alloc[byte](r.Comm, bytes)
		if err != nil {
			return nil, err
		}
		r.onRelease(func() error { return comm.Free(s) })
		return hostMemory(s), nil
	case mappable:
		b, err := comm.AllocDevice(r.Comm, bytes, comm.TypeUint8)
		if err != nil {
			return nil, err
		}
		r.onRelease(func() error { return comm.FreeDevice(b) })
		return deviceMemory{r.gpu, cuda.Ptr(b.Pointer()), bytes}, nil
	}
	ptr, err := r.gpu.Alloc(bytes)
	if err != nil {
		return nil, err
	}
	r.onRelease(func() error { return r.gpu.Free(ptr) })
	return deviceMemory{r.gpu, ptr, bytes}, nil
}

func (r *Rank) onRelease(undo func() error) { r.undo = append(r.undo, undo) }

// release may wait for the whole device, so no rank of this process may be in a call.
func (r *Rank) release() error {
	var err error
	for _, undo := range slices.Backward(r.undo) {
		err = errors.Join(err, undo())
	}
	return err
}
