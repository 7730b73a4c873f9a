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

	mu     sync.Mutex
	shared *cuda.Shared
	taken  int
}

// NewArena returns an arena of count inboxes of the given size.
func NewArena(d *cuda.Device, bytes, count int) *Arena {
	return &Arena{device: d, bytes: bytes, count: count}
}

// Take returns the allocation, and the offset of a zeroed inbox in it.
func (a *Arena) Take(stream cuda.Stream) (*cuda.Shared, int, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.taken == a.count {
		return nil, 0, errors.New("no inbox is left in device memory")
	}
	if a.shared == nil {
		shared, err := a.device.NewShared(a.bytes * a.count)
		if err != nil {
			return nil, 0, err
		}
		a.shared = shared
	}
	offset := a.taken * a.bytes
	a.taken++
	if err := a.device.FillAsync(a.shared.Ptr+cuda.Ptr(offset), 0, a.bytes, stream); err != nil {
		return nil, 0, err
	}
	return a.shared, offset, a.device.Sync(stream)
}

// Close releases the allocation.
func (a *Arena) Close() error {
	if a.shared == nil {
		return nil
	}
	return a.shared.Close()
}
