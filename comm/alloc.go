package comm

import (
	"errors"
	"fmt"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/devmem"
	"github.com/goccl/goccl/internal/hostmem"
)

func (c *Comm) checkAlloc(count int) error {
	if c == nil || c.size == 0 {
		return errNilComm
	}
	if uint(count) > maxCount {
		return refuse(fmt.Sprintf("cannot allocate a count of %d", count))
	}
	if err := c.Err(); errors.Is(err, ErrClosed) {
		return err
	}
	return nil
}

// Alloc returns count zeroed elements of host memory that other processes can
// map, so that calls on any part of it need no staging. Ranks may mix it freely
// with ordinary memory, and need not call Alloc together.
//
// The garbage collector does not manage it. It is valid until [Free], also
// after Shrink or Close, and works with any communicator.
//
// If a call fails while a frozen peer may still write its dst, the allocation is
// taken out of shared memory. Calls on it are then staged, until a collective has
// the whole of it as a buffer.
func Alloc[T Number](c *Comm, count int) ([]T, error) {
	if err := c.checkAlloc(count); err != nil {
		return nil, err
	}
	if count == 0 {
		return []T{}, nil
	}
	mem, err := hostmem.Alloc(count * Slice[T](nil).Type().Size())
	if err != nil {
		return nil, fmt.Errorf("goccl: Alloc: %w", err)
	}
	return hostmem.As[T](mem), nil
}

// Free releases what [Alloc] returned. No call may be using it.
func Free[T Number](s []T) error {
	if cap(s) == 0 {
		return nil
	}
	return freed(hostmem.Free(hostmem.AsBytes(s)), hostmem.ErrNotAllocated)
}

// AllocDevice is [Alloc] for memory on the rank's GPU. Its contents are
// undefined, and it takes a multiple of about 2 MiB: cut small buffers from one
// allocation with [Buffer.Range].
func AllocDevice(c *Comm, count int, t DataType) (Buffer, error) {
	if err := c.checkAlloc(count); err != nil {
		return Buffer{}, err
	}
	if !t.Valid() {
		return Buffer{}, refuse(fmt.Sprintf("the element %v is unknown", t))
	}
	own, err := c.openGPU(-1)
	if err != nil {
		return Buffer{}, fmt.Errorf("goccl: AllocDevice: %w", err)
	}
	if count == 0 {
		return Device(uintptr(0), 0, t), nil
	}
	region, err := devmem.Alloc(own.Device, count*t.Size())
	if err != nil {
		return Buffer{}, fmt.Errorf("goccl: AllocDevice: %w", err)
	}
	return Device(region.Ptr, count, t), nil
}

// FreeDevice releases what [AllocDevice] returned. No call, queued call or
// graph may be using it.
func FreeDevice(b Buffer) error {
	if b.OnDevice() && b.address == 0 {
		return nil
	}
	return freed(devmem.Free(cuda.Ptr(b.address)), devmem.ErrNotAllocated)
}

func freed(err, notAllocated error) error {
	if errors.Is(err, notAllocated) {
		return refuse(err.Error())
	} else if err != nil {
		return fmt.Errorf("goccl: freeing memory: %w", err)
	}
	return nil
}
