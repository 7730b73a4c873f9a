package hostmem

import (
	"bytes"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// allocate returns memory, its region, and a peer's mapping of it.
func allocate(t *testing.T, size int) (mem []byte, r *Region, peer []byte) {
	t.Helper()
	mem, err := Alloc(size)
	must(t, err)
	r = new(Finder).Find(mem)
	peer, err = Map(r.File)
	must(t, err)
	t.Cleanup(func() {
		if must(t, Unmap(peer)); !r.Freed() {
			must(t, Free(mem))
		}
	})
	return mem, r, peer
}

func TestPeerSharesZeroedMemory(t *testing.T) {
	for _, size := range []int{1, pageSize - 1, pageSize, pageSize + 1, 4<<20 + 1} {
		mem, r, peer := allocate(t, size)
		if cap(mem) != size || !bytes.Equal(mem, make([]byte, size)) {
			t.Fatalf("asked for %d zeroed bytes, got %d", size, cap(mem))
		}
		copy(mem, bytes.Repeat([]byte{0xff}, size))
		if !bytes.Equal(Data(peer)[:size], mem) || FreedByOwner(peer) {
			t.Errorf("%d bytes: the peer sees something else", size)
		}
		if r.File.Truncate(0) == nil {
			t.Error("a peer can shrink the file under our mapping")
		}
	}
}

func TestFreeReturnsPagesThatAPeerStillMaps(t *testing.T) {
	mem, r, peer := allocate(t, 8<<20)
	fd, err := unix.Dup(int(r.File.Fd()))
	must(t, err)
	defer unix.Close(fd)
	for _, wrong := range [][]byte{nil, mem[1:], make([]byte, 8), peer} {
		if err := Free(wrong); !errors.Is(err, ErrNotAllocated) {
			t.Errorf("freeing other memory gave %v", err)
		}
	}
	must(t, Free(mem[:0]))
	var stat unix.Stat_t
	if must(t, unix.Fstat(fd, &stat)); stat.Blocks*512 > 2<<20 || !FreedByOwner(peer) || !r.Freed() {
		t.Errorf("%d bytes remain; the peer knows of Free: %v", stat.Blocks*512, FreedByOwner(peer))
	}
	if err := Free(mem); !errors.Is(err, ErrNotAllocated) {
		t.Errorf("freeing twice gave %v", err)
	}
}

func TestHugeSizesAreRefused(t *testing.T) {
	for _, size := range []int{1 << 50, math.MaxInt - pageSize, math.MaxInt} {
		if _, err := Alloc(size); err == nil || !strings.Contains(err.Error(), "more than the machine has") {
			t.Errorf("%d bytes: %v", size, err)
		}
	}
}

// Plain mappings come between the regions, and take the addresses of freed ones.
func TestCachingFinderFollowsChanges(t *testing.T) {
	type mapping struct {
		mem       []byte
		allocated bool
	}
	release := func(m mapping) error {
		if m.allocated {
			return Free(m.mem)
		}
		return Unmap(m.mem)
	}
	random := rand.New(rand.NewPCG(1, 2))
	var live []mapping
	var finder Finder
	for range 1000 {
		m, obtain := mapping{allocated: random.IntN(2) == 0}, Private
		if m.allocated {
			obtain = Alloc
		}
		var err error
		m.mem, err = obtain(1 + random.IntN(3*pageSize))
		must(t, err)
		if live = append(live, m); len(live) > 6 {
			i := random.IntN(len(live))
			must(t, release(live[i]))
			live = slices.Delete(live, i, i+1)
		}
		for _, i := range random.Perm(len(live)) {
			m := live[i]
			from := random.IntN(len(m.mem))
			if r := finder.Find(m.mem[from:]); (r != nil) != m.allocated || r != nil && (r.Freed() || r.Offset(m.mem[from:]) != from) {
				t.Fatalf("allocated: %v; found %+v", m.allocated, r)
			}
		}
	}
	for _, m := range live {
		must(t, release(m))
	}
}

func TestDetachKeepsContentsAndShutsPeersOut(t *testing.T) {
	mem, r, peer := allocate(t, 8*pageSize)
	want := make([]byte, len(mem))
	for round, pages := range [][2]int{{2, 3}, {5, 6}, {1, 7}, {1, 7}} {
		for i := range want {
			want[i] = byte(i%251 + round)
		}
		copy(mem, want)
		from, to := pages[0]*pageSize+1, pages[1]*pageSize-1
		must(t, r.Detach(mem[from:to]))
		if clear(peer[from:to]); !bytes.Equal(mem, want) {
			t.Fatalf("detaching pages %v changed the memory", pages)
		}
	}
	if new(Finder).Find(mem[:1]) != nil {
		t.Error("a detached region is still offered")
	}
}

func TestDetachLosesNoConcurrentWrite(t *testing.T) {
	mem, r, _ := allocate(t, 256*pageSize)
	counters := As[uint64](mem)
	detached := make(chan error, 1)
	go func() { detached <- r.Detach(mem) }()
	var rounds uint64
	for ; len(detached) == 0; rounds++ {
		for i := 1; i < len(counters); i += pageSize / 8 {
			counters[i]++
		}
	}
	must(t, <-detached)
	for i := 1; i < len(counters); i += pageSize / 8 {
		if counters[i] != rounds {
			t.Fatalf("counter %d is %d after %d rounds", i, counters[i], rounds)
		}
	}
}
