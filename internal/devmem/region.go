// Package devmem provides device memory that other processes can map: its own,
// and what others have allocated and registered. The driver keeps the former
// alive until its last mapping has gone, so neither end can pull it from under
// the other's kernel.
package devmem

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"

	"github.com/goccl/goccl/internal/cuda"
)

// Region is an allocation that peers may map.
type Region struct {
	ID   uint64 // never reused
	Ptr  cuda.Ptr
	Size int
	// Peers map Shared or, if that is nil, open Handle.
	Shared *cuda.Shared
	Handle cuda.IPCHandle

	bufferID uint64 // the driver's, if the memory is registered
	spans    []*Span

	mu       sync.Mutex
	watchers map[*func()]struct{}
}

func newRegion(ptr cuda.Ptr, size int, shared *cuda.Shared) *Region {
	return &Region{ID: lastID.Add(1), Ptr: ptr, Size: size, Shared: shared, watchers: map[*func()]struct{}{}}
}

// Legacy reports whether r goes by its Handle, which only other processes can open.
func (r *Region) Legacy() bool { return r.Shared == nil }

// ErrNotAllocated is Free's answer to memory that Alloc did not return.
var ErrNotAllocated = errors.New("the buffer does not start an allocation of AllocDevice, or is already freed")

var (
	lastID, frees atomic.Uint64
	regionsMu     sync.RWMutex
	regions       = map[cuda.Ptr]*Region{}
)

// Alloc returns at least size bytes, which stay valid until Free.
func Alloc(d *cuda.Device, size int) (*Region, error) {
	shared, err := d.NewShared(size)
	if err != nil {
		return nil, err
	}
	r := newRegion(shared.Ptr, shared.Size, shared)
	regionsMu.Lock()
	defer regionsMu.Unlock()
	regions[r.Ptr] = r
	return r, nil
}

// Find returns the region of Alloc that starts at base, or nil.
func Find(base cuda.Ptr) *Region {
	regionsMu.RLock()
	defer regionsMu.RUnlock()
	return regions[base]
}

// Frees counts the calls of Free.
func Frees() uint64 { return frees.Load() }

// Free releases the region that starts at base.
func Free(base cuda.Ptr) error {
	regionsMu.Lock()
	r := regions[base]
	delete(regions, base)
	frees.Add(1)
	regionsMu.Unlock()
	if r == nil {
		return ErrNotAllocated
	}
	return r.release()
}

func (r *Region) release() error {
	r.mu.Lock()
	watchers := r.watchers
	r.watchers = nil
	r.mu.Unlock()
	var told sync.WaitGroup // each may wait for a peer
	for f := range watchers {
		told.Go(*f)
	}
	if told.Wait(); r.Legacy() {
		return nil
	}
	return r.Shared.Close()
}

// OnFree has f called when r is freed, unless stop is called first.
func (r *Region) OnFree(f func()) (stop func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.watchers != nil {
		r.watchers[&f] = struct{}{}
	}
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.watchers, &f)
	}
}

// Export returns a file that another process can pass to Import.
func Export(s *cuda.Shared) (*os.File, error) {
	fd, err := s.Export()
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), "goccl device memory"), nil
}

// Import maps what a peer exported, and closes the file.
func Import(d *cuda.Device, file *os.File, size int) (*cuda.Shared, error) {
	defer file.Close()
	return d.Import(int(file.Fd()), size)
}
