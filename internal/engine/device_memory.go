package engine

import (
	"slices"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/kernels/gpu"
)

// SharedSlabBytes is the unit in which one of many engines allocates code and tables.
const SharedSlabBytes = 8 << 10

// slab is the unused end of the latest allocation for code and tables.
type slab struct {
	next cuda.Ptr
	left int
}

// Reserve returns device memory that lasts until Close.
func (d *Device) Reserve(bytes int) (cuda.Ptr, error) {
	const align = 256
	slabBytes := 256 << 10
	if d.Heap != nil { // one of many engines
		slabBytes = SharedSlabBytes
	}
	if bytes = (bytes + align - 1) &^ (align - 1); bytes > d.slab.left {
		ptr, err := d.GPU.Alloc(max(bytes, slabBytes))
		if err != nil {
			return 0, err
		}
		d.onClose(func() error { return d.GPU.Free(ptr) })
		d.slab = slab{ptr, max(bytes, slabBytes)}
	}
	ptr := d.slab.next
	d.slab = slab{ptr + cuda.Ptr(bytes), d.slab.left - bytes}
	return ptr, nil
}

// upload copies data to memory from Reserve.
func (d *Device) upload(data []byte) (cuda.Ptr, error) {
	ptr, err := d.Reserve(len(data))
	if err != nil {
		return 0, err
	}
	return ptr, d.GPU.Write(ptr, data, d.setUp)
}

// tables hold the lists that vary from call to call. Calls run one after
// another, so a write on a call's own stream disturbs none. Training repeats
// its calls, so the last few lists are kept.
type tables struct {
	kept   [16]table
	oldest int
	// Replays write this one at times unknown to the host.
	captured table
	put      gpu.PutArgs
}

type table struct {
	ptr   cuda.Ptr
	room  int
	words []uint64
}

// table returns the address of words, for the next launch.
func (d *Device) table(words []uint64) (_ uint64, err error) {
	ts := &d.tables
	t := &ts.captured
	if !d.capturing {
		if i := slices.IndexFunc(ts.kept[:], func(t table) bool { return slices.Equal(t.words, words) }); i >= 0 {
			return uint64(ts.kept[i].ptr), nil
		}
		t, ts.oldest = &ts.kept[ts.oldest], (ts.oldest+1)%len(ts.kept)
	}
	if t.words = append(t.words[:0], words...); t.room < len(words) {
		t.room = 2 * len(words)
		if t.ptr, err = d.Reserve(8 * t.room); err != nil {
			return 0, err
		}
	}
	for done := 0; done < len(words) && err == nil; done += int(ts.put.Count) {
		ts.put.To, ts.put.Count = uint64(t.ptr)+8*uint64(done), uint64(copy(ts.put.Words[:], words[done:]))
		err = d.GPU.Launch(d.GPU.functions[gpu.PutKernel], 1, gpu.Threads, 0, d.on, gpu.Bytes(&ts.put))
	}
	return uint64(t.ptr), err
}
