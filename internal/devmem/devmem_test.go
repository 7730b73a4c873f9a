package devmem

import (
	"bytes"
	"errors"
	"testing"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/cuda/cudatest"
)

func openDevice(t *testing.T) *cuda.Device {
	cudatest.Require(t)
	d, err := cuda.Open(0)
	if err != nil {
		t.Fatal(err)
	}
	return d
}

func TestFreeTellsWatchersOnce(t *testing.T) {
	r, err := Alloc(openDevice(t), 1)
	if err != nil {
		t.Fatal(err)
	}
	base, told := r.Ptr, 0
	stop := r.OnFree(func() { told++ })
	r.OnFree(func() { t.Error("a stopped watcher was told") })()
	if Find(base) != r || !errors.Is(Free(base+1), ErrNotAllocated) {
		t.Error("a region is not known by its start alone")
	}
	if err := Free(base); err != nil {
		t.Fatal(err)
	}
	if stop(); Find(base) != nil || !errors.Is(Free(base), ErrNotAllocated) || told != 1 {
		t.Errorf("after Free the region is %v, and its watcher was told %d times", Find(base), told)
	}
}

func TestArenaHandsOutZeroedInboxes(t *testing.T) {
	const size, count = 4096, 3
	d := openDevice(t)
	arena := NewArena(d, size, count)
	for i := range count {
		shared, offset, err := arena.Take(0)
		if err != nil {
			t.Fatal(err)
		}
		got := make([]byte, size)
		if err := d.Read(got, shared.Ptr+cuda.Ptr(offset), 0); err != nil || offset != i*size || !bytes.Equal(got, make([]byte, size)) {
			t.Errorf("inbox %d, at %d, is not a fresh one: %v", i, offset, err)
		}
	}
	if _, _, err := arena.Take(0); err == nil {
		t.Error("the arena has more inboxes than it was given")
	}
	if err := arena.Close(); err != nil {
		t.Error(err)
	}
}
