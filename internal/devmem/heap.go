package devmem

import (
	"sync"

	"github.com/goccl/goccl/internal/cuda"
)

// heapBlockBytes is the least shareable memory that the driver hands out.
const heapBlockBytes = 2 << 20

// Heap lets short arenas on one device share an allocation. It never uses a
// range twice, since a peer's kernel may write an inbox after its owner has
// closed. An allocation goes with the last of its arenas.
type Heap struct {
	mu      sync.Mutex
	filling *block
}

type block struct {
	*cuda.Shared
	used, arenas int
}

// cut returns room for an arena. A nil heap gives each its own allocation.
func (h *Heap) cut(d *cuda.Device, bytes int) (b *block, offset int, err error) {
	if h == nil || bytes > heapBlockBytes/2 {
		shared, err := d.NewShared(bytes)
		return &block{Shared: shared}, 0, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.filling == nil || h.filling.used+bytes > heapBlockBytes {
		shared, err := d.NewShared(heapBlockBytes)
		if err != nil {
			return nil, 0, err
		}
		h.filling = &block{Shared: shared}
	}
	const align = 256
	b, offset = h.filling, h.filling.used
	b.used, b.arenas = offset+(bytes+align-1)&^(align-1), b.arenas+1
	return b, offset, nil
}

func (h *Heap) release(b *block) error {
	if h != nil {
		h.mu.Lock()
		b.arenas--
		inUse := b.arenas > 0
		if !inUse && h.filling == b {
			h.filling = nil
		}
		if h.mu.Unlock(); inUse {
			return nil
		}
	}
	return b.Close()
}
