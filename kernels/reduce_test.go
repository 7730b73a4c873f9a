package kernels

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// checkRandomPass runs count elements with every other choice made at random.
func checkRandomPass(t *testing.T, rng *rand.Rand, j job, count, maxBuffers int) {
	t.Helper()
	p := Pass{Count: count, Partial: rng.IntN(2) == 0}
	srcs, dsts := 1+rng.IntN(maxBuffers), 1+rng.IntN(maxBuffers)
	p.Wide, p.Streamed = rng.IntN(2)*rng.IntN(srcs+2), rng.IntN(2)*rng.IntN(dsts+2)
	var buffers []guarded
	shared := 8 * rng.IntN(8)
	allocate := func(of Type) []byte {
		offset := []int{shared, shared, rng.IntN(lineBytes)}[rng.IntN(3)]
		buffers = append(buffers, newGuarded(count*of.Size(), offset))
		return buffers[len(buffers)-1].data
	}
	var originals [][]byte
	for s := range srcs {
		src := allocate(j.typeIf(s < p.Wide))
		fillRandom(rng, src, j.typeIf(s < p.Wide))
		p.Srcs, originals = append(p.Srcs, src), append(originals, bytes.Clone(src))
	}
	for range dsts {
		p.Dsts = append(p.Dsts, allocate(j.typeIf(p.Partial)))
	}
	inPlace := rng.IntN(2 * srcs)
	if inPlace < srcs && j.typeIf(inPlace < p.Wide) == j.typeIf(p.Partial) {
		p.Dsts[rng.IntN(dsts)] = p.Srcs[inPlace]
	}

	j.check(t, &p)
	for s, src := range p.Srcs {
		if s != inPlace && !bytes.Equal(src, originals[s]) {
			t.Fatalf("%v, count %d: source %d was written", j, count, s)
		}
	}
	for _, b := range buffers {
		if !b.intact() {
			t.Fatalf("%v, count %d: wrote outside a buffer", j, count)
		}
	}
}

func TestRandomPasses(t *testing.T) {
	eachTier(t, func(t *testing.T) {
		rng := rand.New(rand.NewPCG(1, uint64(active)))
		for typ, op := range reductions() {
			for round := range 40 {
				j := job{typ, op, 1 + rng.IntN(1<<rng.IntN(18))}
				checkRandomPass(t, rng, j, rng.IntN([]int{5, 70, 300, 700}[round%4]), 2+round%8)
			}
		}
	})
}

func TestPassesOfSeveralPieces(t *testing.T) {
	eachTier(t, func(t *testing.T) {
		rng := rand.New(rand.NewPCG(2, uint64(active)))
		for _, j := range []job{{Float32, Sum, 2}, {BFloat16, Avg, 3}, {Int16, Avg, 5}, {Float64, Max, 2}} {
			checkRandomPass(t, rng, j, pieceBytes/j.typeIf(true).Size()+333, 2)
		}
		checkRandomPass(t, rng, job{Float32, Avg, 100}, 5000, 100)
	})
}

// fenced returns a page that lies between two inaccessible ones.
func fenced(t *testing.T) []byte {
	page := os.Getpagesize()
	all, err := unix.Mmap(-1, 0, 3*page, unix.PROT_NONE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := unix.Munmap(all); err != nil {
			t.Error(err)
		}
	})
	if err := unix.Mprotect(all[page:2*page], unix.PROT_READ|unix.PROT_WRITE); err != nil {
		t.Fatal(err)
	}
	return all[page : 2*page]
}

// Guard bytes cannot show a stray read; a fault does.
func TestNothingIsReadPastTheEnd(t *testing.T) {
	src, dst := fenced(t), fenced(t)
	fillRandom(rand.New(rand.NewPCG(3, 0)), src, Uint8)
	eachTier(t, func(t *testing.T) {
		for typ, op := range reductions() {
			j := job{typ, op, 3}
			for count := 1; count < 300; count += 1 + count/6 {
				last := func(b []byte, wide bool) []byte { return b[len(b)-count*j.typeIf(wide).Size():] }
				for wide := range 3 {
					j.check(t, &Pass{
						Dsts: [][]byte{last(dst, wide == 1)}, Srcs: [][]byte{last(src, wide > 0), last(src, wide > 1)},
						Count: count, Wide: wide, Partial: wide == 1,
					})
				}
			}
		}
	})
}

func TestCopy(t *testing.T) {
	eachTier(t, func(t *testing.T) {
		rng := rand.New(rand.NewPCG(4, 0))
		for _, size := range []int{0, 1, 63, smallBytes - 1, smallBytes, smallBytes + 1, 2*pieceBytes + 77} {
			want := make([]byte, size)
			fillRandom(rng, want, Uint8)
			for round := range 12 {
				src := newGuarded(size, rng.IntN(lineBytes))
				copy(src.data, want)
				buffers, dsts := []guarded{src}, [][]byte{}
				for d := range round % 4 {
					buffers = append(buffers, newGuarded(size, round+d/2))
					dsts = append(dsts, buffers[d+1].data[:size+1]) // longer than src, into the guard
				}
				if round >= 8 {
					dsts = append(dsts, src.data)
				}
				Copy(dsts, src.data, round%3)
				for i, b := range buffers {
					if !bytes.Equal(b.data, want) || !b.intact() {
						t.Fatalf("%d bytes, round %d: buffer %d or its guard is wrong", size, round, i)
					}
				}
			}
		}
	})
}

func TestNoAllocation(t *testing.T) {
	a, b := make([]byte, 4*smallBytes), make([]byte, 4*smallBytes)
	eachTier(t, func(t *testing.T) {
		for typ, op := range reductions() {
			allocs := testing.AllocsPerRun(2, func() {
				for _, count := range []int{2, len(a) / 8} {
					r := NewReducer(typ, op, 3)
					r.Reduce(&Pass{Dsts: [][]byte{a}, Srcs: [][]byte{a, b}, Count: count})
					Copy([][]byte{a}, b[:8*count], 1)
				}
			})
			if allocs != 0 {
				t.Errorf("%v %v allocates %v times", typ, op, allocs)
			}
		}
	})
}

func TestMisusePanicsBeforeWriting(t *testing.T) {
	eachTier(t, func(t *testing.T) {
		dst, src := make([]byte, 8), bytes.Repeat([]byte{1}, 8)
		dsts, srcs := [][]byte{dst}, [][]byte{src}
		reduce := func(j job, p Pass) func() {
			r := NewReducer(j.t, j.op, j.ranks)
			return func() { r.Reduce(&p) }
		}
		sum, valid := job{Float16, Sum, 2}, Pass{Dsts: dsts, Srcs: srcs, Count: 4}
		for name, misuse := range map[string]func(){
			"no source":         reduce(sum, Pass{Dsts: dsts, Count: 1}),
			"no destination":    reduce(sum, Pass{Srcs: srcs, Count: 1}),
			"negative count":    reduce(sum, Pass{Dsts: dsts, Srcs: srcs, Count: -1}),
			"short source":      reduce(sum, Pass{Dsts: dsts, Srcs: [][]byte{src, src[:7]}, Count: 4}),
			"short wide source": reduce(sum, Pass{Dsts: dsts, Srcs: srcs, Count: 4, Wide: 1}),
			"short partial":     reduce(sum, Pass{Dsts: dsts, Srcs: srcs, Count: 4, Partial: true}),
			"no type":           reduce(job{typeEnd, Sum, 2}, valid),
			"no op":             reduce(job{Float16, 0, 2}, valid),
			"unsupported op":    reduce(job{Float16, Xor, 2}, valid),
			"no ranks":          reduce(job{Float16, Avg, 0}, valid),
			"short copy":        func() { Copy([][]byte{dst, dst[:7]}, src, 0) },
		} {
			t.Run(name, func(t *testing.T) {
				defer func() {
					if cause := fmt.Sprint(recover()); !strings.HasPrefix(cause, "kernels: ") {
						t.Errorf("panic %q does not come from a check", cause)
					}
					if !bytes.Equal(dst, make([]byte, 8)) {
						t.Errorf("destination was written: %x", dst)
					}
				}()
				misuse()
			})
		}
	})
}
