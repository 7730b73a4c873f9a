package comm

import (
	"cmp"
	"fmt"
	"slices"
)

// extent is the addresses of a buffer of a group's call.
type extent struct {
	from, to uintptr
	call     int
}

// footprint is the memory that a group uses. It is kept from group to group.
type footprint struct{ writes, reads []extent }

func appendExtent(list []extent, b *Buffer, call int) []extent {
	if b.count == 0 {
		return list
	}
	return append(list, extent{b.Pointer(), b.Pointer() + uintptr(b.size()), call})
}

// gather takes calls that have been vetted and paired, and sorts their buffers.
func (f *footprint) gather(calls []Call, self int) {
	f.writes, f.reads = f.writes[:0], f.reads[:0]
	for i := range calls {
		switch k := &calls[i]; {
		case k.kind == kindSend && k.rank == self: // its Recv has both buffers
		case k.dst != k.src:
			f.writes, f.reads = appendExtent(f.writes, &k.dst, i), appendExtent(f.reads, &k.src, i)
		case k.kind == kindBroadcast: // on the root
			f.reads = appendExtent(f.reads, &k.src, i)
		default:
			f.writes = appendExtent(f.writes, &k.dst, i)
		}
	}
	byStart := func(a, b extent) int { return cmp.Compare(a.from, b.from) }
	slices.SortFunc(f.writes, byStart)
	slices.SortFunc(f.reads, byStart)
}

func (k *Call) mayWrite(other *Call) bool {
	return overlap(&k.dst, &other.dst, neverInPlace) || overlap(&k.dst, &other.src, neverInPlace)
}

// check refuses a group in which one call writes what another uses. Its calls may
// be fused or run side by side, so the result would depend on sizes and timing.
func (f *footprint) check(calls []Call, self int) error {
	// A Send with a Recv is common, and too quick to pay for sorting.
	if len(calls) < 2 || len(calls) == 2 && !calls[0].mayWrite(&calls[1]) && !calls[1].mayWrite(&calls[0]) {
		return nil
	}
	f.gather(calls, self)
	clash := func(write, other extent, name string) error {
		return refuse(fmt.Sprintf("%v: dst overlaps the %s of call %d; a group's calls need buffers of their own (call %d of the group)",
			calls[write.call].kind, name, other.call, write.call))
	}
	writes := f.writes
	for i := 1; i < len(writes); i++ {
		if writes[i].from < writes[i-1].to {
			return clash(writes[i], writes[i-1], "dst")
		}
	}
	for _, read := range f.reads {
		for len(writes) > 0 && writes[0].to <= read.from {
			writes = writes[1:]
		}
		for i := 0; i < len(writes) && writes[i].from < read.to; i++ {
			if writes[i].call != read.call {
				return clash(writes[i], read, "src")
			}
		}
	}
	return nil
}
