package kernels

import (
	"bytes"
	"iter"
	"math"
	"math/rand/v2"
	"testing"
)

// eachTier runs f with each tier that this CPU has as the active one.
func eachTier[T interface{ Run(string, func(T)) bool }](t T, f func(T)) {
	best := active
	defer func() { active = best }()
	for active = tierGo; active <= best; active++ {
		t.Run(Tier(), f)
	}
}

// reductions yields every type with every op that supports it.
func reductions() iter.Seq2[Type, Op] {
	return func(yield func(Type, Op) bool) {
		for _, t := range Types() {
			for _, op := range Ops() {
				if op == Scaled {
					op = ScaledSum(-0.3) // no type holds this exactly
				}
				if Supports(t, op) && !yield(t, op) {
					return
				}
			}
		}
	}
}

// A guarded buffer lies between bytes that nothing may write.
type guarded struct{ before, data, after []byte }

const guardByte = 0xa5

// newGuarded returns size bytes that start offset bytes into a cache line.
func newGuarded(size, offset int) guarded {
	all := bytes.Repeat([]byte{guardByte}, size+offset+4*lineBytes)
	start := bytesToLine(all) + lineBytes + offset
	return guarded{all[:start], all[start : start+size], all[start+size:]}
}

func (g guarded) intact() bool {
	guard := []byte{guardByte}
	return bytes.Count(g.before, guard) == len(g.before) && bytes.Count(g.after, guard) == len(g.after)
}

// specialBits returns the values of t at which arithmetic goes wrong.
func specialBits(t Type) []uint64 {
	sign := uint64(1) << (8*t.Size() - 1)
	if !t.Float() {
		return []uint64{0, 1, 2, 3, sign - 1, sign, sign + 1, math.MaxUint64 - 1, math.MaxUint64}
	}
	if t.Size() == 1 {
		return []uint64{0, 1, 7, 8, 0x38, 0x3c, 0x7b, 0x7c, 0x7d, 0x7e, 0x7f, 0x80, 0x81, 0xb8, 0xfb, 0xfc, 0xfd, 0xfe, 0xff}
	}
	one, inf := fromFloat(t, 1), fromFloat(t, math.Inf(1))
	leastNormal := inf & -inf
	var all []uint64
	for _, b := range []uint64{0, 1, leastNormal - 1, leastNormal, one, one + 1, inf - 1, inf, inf + 1, sign - 1} {
		all = append(all, b, b|sign)
	}
	return all
}

// fillRandom mixes special values, arbitrary bits and floats of similar size.
func fillRandom(rng *rand.Rand, b []byte, t Type) {
	special := specialBits(t)
	for i := range len(b) / t.Size() {
		bits := rng.Uint64()
		switch kind := rng.IntN(16); {
		case kind == 0:
			bits = special[rng.IntN(len(special))]
		case kind > 2 && t.Float():
			bits = fromFloat(t, float64(float32(rng.NormFloat64()))) ^ bits&1
		}
		putBits(b, t, i, bits)
	}
}

// check runs p and compares every destination with the reference.
func (j job) check(t *testing.T, p *Pass) {
	t.Helper()
	want, out := j.reference(p), j.typeIf(p.Partial)
	r := NewReducer(j.t, j.op, j.ranks)
	r.Reduce(p)
	for d, dst := range p.Dsts {
		if bytes.Equal(dst[:len(want)], want) {
			continue
		}
		i := 0
		for getBits(dst, out, i) == getBits(want, out, i) {
			i++
		}
		t.Fatalf("%v %v of %d sources, %d ranks, Wide %d, Partial %t, Streamed %d: destination %d, element %d of %d is %#x, want %#x",
			j.t, j.op, len(p.Srcs), j.ranks, p.Wide, p.Partial, p.Streamed, d, i, p.Count, getBits(dst, out, i), getBits(want, out, i))
	}
}

// checkValues reduces sources given as bits, of which wide have the accumulator
// type, to a partial and to a finished result.
func (j job) checkValues(t *testing.T, wide int, sources ...[]uint64) {
	t.Helper()
	p := Pass{Count: len(sources[0]), Wide: wide}
	for s, values := range sources {
		p.Srcs = append(p.Srcs, encode(j.typeIf(s < wide), values...))
	}
	p.Dsts = [][]byte{make([]byte, p.Count*j.typeIf(true).Size())}
	for _, p.Partial = range []bool{false, true} {
		j.check(t, &p)
	}
}

func encode(t Type, values ...uint64) []byte {
	b := make([]byte, len(values)*t.Size())
	for i, bits := range values {
		putBits(b, t, i, bits)
	}
	return b
}
