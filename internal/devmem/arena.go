package devmem

import (
	"errors"
	"sync"

	"github.com/goccl/goccl/internal/cuda"
)

// Arena cuts equal inboxes from one allocation, which it makes on first use.
// The driver hands out shareable memory only in units of about 2 MiB.
type Arena struct {
	device       *cuda.Device
	bytes, count int

	mu    sync.Mutex
	heap  *Heap
	block *block
	start int
	taken int
}

// NewArena returns an arena of count inboxes of the given size.
func NewArena(d *cuda.Device, bytes, count int) *Arena {
	return &Arena{device: d, bytes: bytes, count: count}
}

// NewArena is the function [NewArena], for an arena that may share its allocation.
func (h *Heap) NewArena(d *cuda.Device, bytes, count int) *Arena {
	return &Arena{device: d, bytes: bytes, count: count, heap: h}
}

// Take returns the allocation, and the offset of a zeroed inbox in it.
func (a *Arena) Take(stream cuda.Stream) (*cuda.Shared, int, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.taken == a.count {
		return nil, 0, errors.New("no inbox is left in device memory")
	}
	if a.block == nil {
		block, start, err := a.heap.cut(a.device, a.bytes*a.count)
		if err != nil {
			return nil, 0, err
		}
		a.block, a.start = block, start
	}
	offset := a.start + a.taken*a.bytes
	a.taken++
	if err := a.device.FillAsync(a.block.Ptr+cuda.Ptr(offset), 0, a.bytes, stream); err != nil {
		return nil, 0, err
	}
	return a.block.Shared, offset, a.device.Sync(stream)
}

// Close releases the allocation.
func (a *Arena) Close() error {
	if a.block == nil {
		return nil
	}
	return a.heap.release(a.block)
}
