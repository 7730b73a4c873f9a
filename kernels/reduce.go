package kernels

import (
	"math/bits"
	"unsafe"
)

// A Reducer applies one reduction to one element type. It is a plain value that
// any number of goroutines may use at once.
type Reducer struct {
	// The compiler keeps a struct in registers if it has at most 32 bytes and four
	// fields at each level. That makes NewReducer several times faster.
	kind
	shifts
	floatFinish
	magic uint64 // of an integer Avg's divider
}

type kind struct {
	t, acc Type
	op     uint8 // the Op's Kind
	kernel uint8 // position in the assembly's table, from 1; 0 selects portable Go
}

type shifts struct {
	shift, accShift     uint8 // log2 of the sizes of t and acc
	preShift, postShift uint8 // of an integer Avg's divider
}

type floatFinish struct {
	operand    float64 // Avg's divisor, which is ranks * scale, or a scaled sum's factor
	reciprocal float32 // 1 / divisor if that is a power of two, and so exact; else 0
	scale      float32 // AvgScale
}

// NewReducer returns the Reducer of op over elements of type t. Avg divides by
// ranks; the other reductions ignore it. If op does not support t, or Avg has no
// ranks, the result is the zero Reducer, which must not be used.
func NewReducer(t Type, op Op, ranks int) (r Reducer) {
	if !Supports(t, op) || op == Avg && ranks < 1 {
		return r
	}
	r.t, r.op, r.acc = t, uint8(op.Kind()), Accumulator(t, op)
	r.shift, r.accShift = log2Size(t), log2Size(r.acc)
	r.kernel = active.kernel(t, op.Kind())
	switch {
	case op < Avg:
	case op != Avg:
		r.operand = op.Factor()
	case t.Float():
		r.scale = AvgScale(t, ranks)
		r.operand = float64(ranks) * float64(r.scale)
		if ranks&(ranks-1) == 0 {
			r.reciprocal = 1 / float32(r.operand)
		}
	default:
		d := newDivider(uint64(ranks))
		r.magic, r.preShift, r.postShift = d.magic, d.preShift, d.postShift
	}
	return r
}

func log2Size(t Type) uint8 { return uint8(bits.TrailingZeros8(typeSizes[t])) }

// AvgScale returns what Avg multiplies a source of type t by on widening it:
// 2^-ceil(log2 ranks) for BFloat16, and 1 for every other type.
func AvgScale(t Type, ranks int) float32 {
	if t != BFloat16 || ranks <= 1 {
		return 1
	}
	return 1 / float32(uint64(1)<<bits.Len(uint(ranks-1)))
}

// A Pass is one sweep that combines its sources, element by element, and writes
// the result to each of its destinations.
type Pass struct {
	// Dsts and Srcs hold at least one buffer each, of at least Count elements
	// and of any alignment. A destination may be exactly the memory of a source
	// whose elements have the same size; buffers must not overlap otherwise.
	Dsts, Srcs [][]byte
	// Count is the number of elements.
	Count int
	// Wide is how many leading sources have the Accumulator type. The rest have
	// the Reducer's element type.
	Wide int
	// Partial stores the accumulator, in its own type. Otherwise the result is
	// finished: averaged or scaled, and narrowed to the element type.
	Partial bool
	// Streamed hints that this many leading destinations are large and will not
	// be read soon, so their stores may bypass the cache. They are fenced: a
	// later release store publishes them like any others.
	Streamed int
}

const (
	// smallBytes is the buffer size up to which alignment is not worth a second call.
	smallBytes = 8 << 10
	// pieceBytes is how much of each buffer one call of the assembly covers, if
	// there are at most pieceBuffers. Assembly cannot be preempted.
	pieceBytes   = 256 << 10
	pieceBuffers = 4
	lineBytes    = 64 // of a cache line
)

// Reduce runs p. It neither changes nor keeps p, and does not allocate.
func (r *Reducer) Reduce(p *Pass) {
	count := uint(p.Count)
	if count == 0 {
		return
	}
	if len(p.Srcs) == 0 || len(p.Dsts) == 0 {
		panic("kernels: Pass lacks a source or a destination")
	}
	for i, src := range p.Srcs {
		if uint(len(src))>>r.shiftOf(i < p.Wide) < count {
			panic("kernels: a source is shorter than Pass.Count")
		}
	}
	for _, dst := range p.Dsts {
		if uint(len(dst))>>r.shiftOf(p.Partial) < count {
			panic("kernels: a destination is shorter than Pass.Count")
		}
	}
	if r.kernel == 0 {
		r.reducePortable(p)
		return
	}
	r.tellRaceDetector(p)
	if p.Streamed <= 0 && count<<r.shiftOf(true) <= smallBytes {
		reduceVector(r, p, 0, p.Count, 0)
		return
	}
	r.reduceLarge(p)
}

// reduceLarge runs p in pieces that start on the cache lines of the first
// destination, if its elements allow. Non-temporal stores need that, and
// ordinary ones are faster for it.
func (r *Reducer) reduceLarge(p *Pass) {
	const grain = 512 // elements; a multiple of every kernel's block
	crowd := bits.Len(uint(len(p.Srcs)+len(p.Dsts)-1) / pieceBuffers)
	step := max(pieceBytes>>r.shiftOf(true)>>crowd, grain)
	streamed := min(max(p.Streamed, 0), len(p.Dsts))

	from := min(bytesToLine(p.Dsts[0])>>r.shiftOf(p.Partial), p.Count)
	if from > 0 {
		reduceVector(r, p, 0, from, 0)
	}
	for ; from < p.Count; from += step {
		r.reducePiece(p, from, min(from+step, p.Count), streamed)
	}
}

// reducePiece exists for its prologue, where the scheduler can stop the goroutine.
//
//go:noinline
func (r *Reducer) reducePiece(p *Pass, from, to, streamed int) {
	reduceVector(r, p, from, to, streamed)
}

// bytesToLine returns the distance from the start of b to the next cache line.
func bytesToLine(b []byte) int {
	return int(-uintptr(unsafe.Pointer(unsafe.SliceData(b))) % lineBytes)
}

// shiftOf returns log2 of the size of an accumulator, if wide, or else of an element.
func (r *Reducer) shiftOf(wide bool) uint8 {
	if wide {
		return r.accShift & 3
	}
	return r.shift & 3
}

// srcType returns the element type of p.Srcs[i].
func (r *Reducer) srcType(p *Pass, i int) Type {
	if i < p.Wide {
		return r.acc
	}
	return r.t
}

// dstType returns the element type of p.Dsts.
func (r *Reducer) dstType(p *Pass) Type {
	if p.Partial {
		return r.acc
	}
	return r.t
}
