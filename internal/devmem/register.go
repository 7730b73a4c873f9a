package devmem

import (
	"errors"
	"slices"

	"github.com/goccl/goccl/internal/cuda"
)

// registered holds the regions of others' memory, by the start of their
// allocation or reservation. regionsMu guards it, and each region's spans.
var registered = map[cuda.Ptr][]*Region{}

// Span is a registered range of a region. Only calls on a span use the region,
// so that its end pulls no mapping from under a call on a neighbour.
type Span struct {
	region *Region
	base   cuda.Ptr // the key in registered
	ptr    cuda.Ptr
	size   int
}

func within(ptr cuda.Ptr, size int, outer cuda.Ptr, outerSize int) bool {
	return ptr >= outer && int(ptr-outer)+size <= outerSize
}

// Register lets peers map a range, which info describes, of memory that Alloc
// did not return. The result is nil if the driver cannot export it.
func Register(d *cuda.Device, info *cuda.Info, ptr cuda.Ptr, size int) (*Span, error) {
	if err := dropStale(info.Base); err != nil || info.Host || info.Managed {
		return nil, err
	}
	regionsMu.Lock()
	defer regionsMu.Unlock()
	list := registered[info.Base]
	i := slices.IndexFunc(list, func(r *Region) bool { return r.bufferID == info.BufferID && within(ptr, size, r.Ptr, r.Size) })
	if i < 0 {
		r := adopt(d, info, ptr)
		if r == nil {
			return nil, nil
		}
		if !within(ptr, size, r.Ptr, r.Size) { // it spans several mappings
			return nil, r.release()
		}
		i, list = len(list), append(list, r)
		registered[info.Base] = list
	}
	s := &Span{list[i], info.Base, ptr, size}
	s.region.spans = append(s.region.spans, s)
	return s, nil
}

// adopt returns the allocation or mapping at ptr, or nil if it cannot be exported.
func adopt(d *cuda.Device, info *cuda.Info, ptr cuda.Ptr) *Region {
	var r *Region
	if info.Plain {
		handle, err := d.ExportIPC(info.Base)
		if err != nil {
			return nil
		}
		r = newRegion(info.Base, info.Size, nil)
		r.Handle = handle
	} else {
		shared, err := d.Retain(ptr)
		if err != nil {
			return nil
		}
		r = newRegion(shared.Ptr, shared.Size, shared)
	}
	r.bufferID = info.BufferID
	return r
}

// dropStale releases the regions at base whose memory was freed while registered.
func dropStale(base cuda.Ptr) (err error) {
	regionsMu.RLock()
	list := slices.Clone(registered[base])
	regionsMu.RUnlock()
	for _, r := range list {
		if r.Stale() {
			regionsMu.Lock()
			last := unlist(base, r)
			regionsMu.Unlock()
			if last {
				err = errors.Join(err, r.release())
			}
		}
	}
	return err
}

// unlist reports whether r was listed. The caller holds regionsMu.
func unlist(base cuda.Ptr, r *Region) bool {
	list := registered[base]
	i := slices.Index(list, r)
	if i < 0 {
		return false
	}
	if registered[base] = slices.Delete(list, i, i+1); len(list) == 1 {
		delete(registered, base)
	}
	return true
}

// Stale reports whether r's owner has freed it unseen.
func (r *Region) Stale() bool {
	if r.bufferID == 0 {
		return false
	}
	info, err := cuda.PointerInfo(r.Ptr)
	return err != nil || info.BufferID != r.bufferID
}

// Close ends the registration. The region's last one has the peers unmap it.
func (s *Span) Close() error {
	r := s.region
	regionsMu.Lock()
	r.spans = slices.DeleteFunc(r.spans, func(other *Span) bool { return other == s })
	last := len(r.spans) == 0 && unlist(s.base, r)
	regionsMu.Unlock()
	if !last {
		return nil
	}
	return r.release()
}

// Locate returns the region through which peers may reach a buffer, or nil.
// info describes the buffer's allocation, or any mapping in its reservation.
func Locate(info *cuda.Info, ptr cuda.Ptr, size int) *Region {
	regionsMu.RLock()
	defer regionsMu.RUnlock()
	if r := regions[info.Base]; r != nil {
		return r
	}
	for _, r := range registered[info.Base] {
		for _, s := range r.spans {
			if within(ptr, size, s.ptr, s.size) && (r.bufferID == info.BufferID || !r.Stale()) {
				return r
			}
		}
	}
	return nil
}
