package hostmem

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Region is an allocation that peers may map. Its file ends with one more
// page, in which they can see that it has been freed.
type Region struct {
	ID       uint64 // never 0, never reused
	File     *os.File
	mem      []byte
	size     int // as asked for
	detached atomic.Bool
	freed    atomic.Bool

	mu      sync.Mutex
	private []bool // by page, once detached
}

// ErrNotAllocated is Free's answer to memory that Alloc did not return.
var ErrNotAllocated = errors.New("the memory does not start an allocation of Alloc, or is already freed")

var (
	pageSize = os.Getpagesize()
	lastID   atomic.Uint64

	regionsMu sync.RWMutex
	regions   []*Region // by address
	// changes counts the changes to regions, so that a Finder can cache.
	changes atomic.Uint64
	// watchers are guarded by regionsMu, and only ever appended to.
	watchers []func(*Region)
)

// OnFree has f called for every region that is freed from now on, before its pages go.
func OnFree(f func(*Region)) {
	regionsMu.Lock()
	defer regionsMu.Unlock()
	watchers = append(watchers, f)
}

// Alloc returns size zeroed bytes, which stay valid until Free.
func Alloc(size int) ([]byte, error) {
	if size > math.MaxInt-2*pageSize {
		return nil, fmt.Errorf("%d bytes are more than the machine has", size)
	}
	file, err := NewFile(roundUp(size) + pageSize)
	if err != nil {
		return nil, err
	}
	mem, err := Map(file)
	if err != nil {
		file.Close()
		return nil, err
	}
	regionsMu.Lock()
	defer regionsMu.Unlock()
	at, _ := search(Address(mem))
	regions = slices.Insert(regions, at, &Region{ID: lastID.Add(1), File: file, mem: mem, size: size})
	changes.Add(1)
	return mem[:size:size], nil
}

// Free releases the allocation that b starts. Its pages go at once, although
// peers drop their mappings only later.
func Free(b []byte) error {
	regionsMu.Lock()
	at, found := search(Address(b))
	if !found {
		regionsMu.Unlock()
		return ErrNotAllocated
	}
	r := regions[at]
	regions = slices.Delete(regions, at, at+1)
	changes.Add(1)
	regionsMu.Unlock()

	if r.retire(); r.Detached() {
		detachments.Add(-1)
	}
	err := unix.Fallocate(int(r.File.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, int64(len(r.mem)-pageSize))
	return errors.Join(err, Unmap(r.mem), r.File.Close())
}

// retire tells all that map or have registered r's file to let go of it.
func (r *Region) retire() {
	regionsMu.RLock()
	tell := watchers
	regionsMu.RUnlock()
	for _, f := range tell {
		f(r)
	}
	r.freed.Store(true)
	freedWord(r.mem).Store(1)
}

func search(address uintptr) (int, bool) {
	return slices.BinarySearchFunc(regions, address, func(r *Region, a uintptr) int { return cmp.Compare(Address(r.mem), a) })
}

func roundUp(n int) int { return (n + pageSize - 1) &^ (pageSize - 1) }

func freedWord(mapping []byte) *atomic.Uint32 {
	return &As[atomic.Uint32](mapping[len(mapping)-pageSize:])[0]
}

// Data returns the part of a peer's mapped region that holds its elements.
func Data(mapping []byte) []byte { return mapping[:max(0, len(mapping)-pageSize)] }

// FreedByOwner reports whether a peer's mapped region has been freed.
func FreedByOwner(mapping []byte) bool {
	return len(mapping) < pageSize || freedWord(mapping).Load() != 0
}

// Bytes returns the pages that hold r's elements.
func (r *Region) Bytes() []byte { return Data(r.mem) }

// Freed reports whether r has been freed.
func (r *Region) Freed() bool { return r.freed.Load() }

// Detached reports whether peers no longer see all of r.
func (r *Region) Detached() bool { return r.detached.Load() }

// Offset returns where b, which lies in r, starts.
func (r *Region) Offset(b []byte) int { return int(Address(b) - Address(r.mem)) }

// Detach moves the pages under b, with their contents, to memory that no peer
// can write. A page moves only once: again, it would revert to what peers see.
func (r *Region) Detach(b []byte) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.detached.Swap(true) {
		r.private = make([]bool, len(r.mem)/pageSize)
		detachments.Add(1)
	}
	end := roundUp(r.Offset(b)+len(b)) / pageSize
	for page := r.Offset(b) / pageSize; page < end; page++ {
		first := page
		for ; page < end && !r.private[page]; page++ {
			r.private[page] = true
		}
		if page > first {
			if err := r.makePrivate(first*pageSize, page*pageSize); err != nil {
				return err
			}
		}
	}
	return nil
}

// makePrivate maps the same file privately and has every page copied, which
// loses nothing that other goroutines write meanwhile.
func (r *Region) makePrivate(start, end int) error {
	pages := r.mem[start:end]
	_, err := unix.MmapPtr(int(r.File.Fd()), int64(start), unsafe.Pointer(&pages[0]), uintptr(len(pages)),
		unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_FIXED)
	if err != nil {
		return fmt.Errorf("moving a buffer to fresh pages: %w", err)
	}
	words := As[atomic.Uint32](pages)
	for i := 0; i < len(words); i += pageSize / 4 {
		words[i].Add(0)
	}
	return nil
}

// Finder looks up regions. It takes no lock while successive buffers lie in
// the same region, or in the same gap between regions.
type Finder struct {
	changes    uint64
	start, end uintptr
	region     *Region
}

// Find returns the region that holds all of b, or nil.
func (f *Finder) Find(b []byte) *Region {
	address := Address(b)
	if address < f.start || address >= f.end || f.changes != changes.Load() {
		f.locate(address)
	}
	if f.region == nil || address+uintptr(len(b)) > f.end || f.region.Detached() {
		return nil
	}
	return f.region
}

func (f *Finder) locate(address uintptr) {
	regionsMu.RLock()
	defer regionsMu.RUnlock()
	*f = Finder{changes: changes.Load(), end: math.MaxUint}
	next, _ := search(address + 1)
	if next < len(regions) {
		f.end = Address(regions[next].mem)
	}
	if next == 0 {
		return
	}
	r := regions[next-1]
	f.start = Address(r.mem) + uintptr(len(r.mem))
	if address < f.start {
		f.start, f.end, f.region = Address(r.mem), f.start, r
	}
}
