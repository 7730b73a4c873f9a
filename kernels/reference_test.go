package kernels

import (
	"encoding/binary"
	"math"
	"sort"

	"github.com/x448/float16"
)

// The reference is slow and obvious, and shares no arithmetic with the package.
// It holds an element as its bits in a uint64.

func getBits(b []byte, t Type, i int) uint64 {
	var word [8]byte
	copy(word[:], b[i*t.Size():(i+1)*t.Size()])
	return binary.LittleEndian.Uint64(word[:])
}

func putBits(b []byte, t Type, i int, bits uint64) {
	var word [8]byte
	binary.LittleEndian.PutUint64(word[:], bits)
	copy(b[i*t.Size():(i+1)*t.Size()], word[:])
}

func float8Value(t Type, bits uint64) float64 {
	sign, exponent, fraction, bias := 1-2*float64(bits>>7&1), int(bits>>2&31), float64(bits&3)/4, 15
	if t == Float8E4M3 {
		exponent, fraction, bias = int(bits>>3&15), float64(bits&7)/8, 7
	}
	switch {
	case bits&0x7f == 0x7f, exponent == 31 && fraction != 0:
		return math.NaN()
	case exponent == 31:
		return sign * math.Inf(1)
	case exponent == 0:
		return sign * math.Ldexp(fraction, 1-bias)
	}
	return sign * math.Ldexp(1+fraction, exponent-bias)
}

// nearestFloat8 searches the finite values for the one that is closest to x.
func nearestFloat8(t Type, x float64) uint64 {
	largest := 0x7b
	if t == Float8E4M3 {
		largest = 0x7e
	}
	bits := uint64(sort.Search(largest, func(i int) bool {
		halfway := (float8Value(t, uint64(i)) + float8Value(t, uint64(i+1))) / 2
		return math.Abs(x) < halfway || math.Abs(x) == halfway && i%2 == 0
	}))
	if math.Signbit(x) {
		bits |= 0x80
	}
	return bits
}

func toFloat(t Type, bits uint64) float64 {
	switch t {
	case Float8E4M3, Float8E5M2:
		return float8Value(t, bits)
	case Float16:
		return float64(float16.Frombits(uint16(bits)).Float32())
	case BFloat16:
		return float64(math.Float32frombits(uint32(bits) << 16))
	case Float32:
		return float64(math.Float32frombits(uint32(bits)))
	}
	return math.Float64frombits(bits)
}

// fromFloat rounds x, which must be a float32 if t is a 16-bit type.
func fromFloat(t Type, x float64) uint64 {
	switch {
	case math.IsNaN(x):
		return 1<<(8*t.Size()-1) - 1
	case t.Size() == 1:
		return nearestFloat8(t, x)
	case t == Float16:
		return uint64(float16.Fromfloat32(float32(x)).Bits())
	case t == BFloat16:
		_, exponent := math.Frexp(x)
		spacing := math.Ldexp(1, max(exponent, -125)-8)
		return uint64(math.Float32bits(float32(math.RoundToEven(x/spacing)*spacing)) >> 16)
	case t == Float32:
		return uint64(math.Float32bits(float32(x)))
	}
	return math.Float64bits(x)
}

// A job is what NewReducer takes.
type job struct {
	t     Type
	op    Op
	ranks int
}

// typeIf returns the accumulator type if wide, or else the element type.
func (j job) typeIf(wide bool) Type {
	if wide {
		return Accumulator(j.t, j.op)
	}
	return j.t
}

// reference returns what each destination of p should hold.
func (j job) reference(p *Pass) []byte {
	out := j.typeIf(p.Partial)
	want := make([]byte, p.Count*out.Size())
	for i := range p.Count {
		if !j.t.Float() {
			putBits(want, out, i, j.referenceInteger(p, i))
			continue
		}
		x := j.referenceFloat(p, i)
		bits := fromFloat(out, x)
		if out == Float8E5M2 && math.IsInf(x, 0) && (j.op == Min || j.op == Max) {
			bits++ // from the largest finite value to infinity
		}
		putBits(want, out, i, bits)
	}
	return want
}

// referenceFloat computes in float64 and rounds each step to the accumulator.
// For float32 operands that gives the correctly rounded float32 result.
func (j job) referenceFloat(p *Pass, i int) (acc float64) {
	round := func(x float64) float64 { return toFloat(j.typeIf(true), fromFloat(j.typeIf(true), x)) }
	scale := 1.0
	for j.t == BFloat16 && j.op == Avg && scale*float64(j.ranks) > 1 {
		scale /= 2
	}
	for s, src := range p.Srcs {
		t := j.typeIf(s < p.Wide)
		x := toFloat(t, getBits(src, t, i))
		if s >= p.Wide && scale != 1 {
			x = round(x * scale)
		}
		switch {
		case s == 0:
			acc = x
		case math.IsNaN(acc) || math.IsNaN(x):
			acc = math.NaN()
		case j.op == Min:
			acc = math.Min(acc, x)
		case j.op == Max:
			acc = math.Max(acc, x)
		case j.op == Prod:
			acc = round(acc * x)
		default:
			acc = round(acc + x)
		}
	}
	if j.op == Avg && !p.Partial {
		acc = round(acc / (float64(j.ranks) * scale))
	}
	if j.op.Kind() == Scaled && !p.Partial {
		acc = round(acc * round(j.op.Factor()))
	}
	return acc
}

func (j job) referenceInteger(p *Pass, i int) (acc uint64) {
	less := func(a, b uint64) bool {
		if j.t.Signed() {
			return int64(a) < int64(b)
		}
		return a < b
	}
	for s, src := range p.Srcs {
		t := j.typeIf(s < p.Wide)
		x := getBits(src, t, i)
		if unused := 64 - 8*t.Size(); t.Signed() {
			x = uint64(int64(x<<unused) >> unused)
		}
		switch {
		case s == 0, j.op == Min && less(x, acc), j.op == Max && less(acc, x):
			acc = x
		case j.op == Prod:
			acc *= x
		case j.op == Sum, j.op == Avg:
			acc += x
		case j.op == And:
			acc &= x
		case j.op == Or:
			acc |= x
		case j.op == Xor:
			acc ^= x
		}
	}
	switch {
	case j.op != Avg || p.Partial:
		return acc
	case j.t == Uint64:
		return acc / uint64(j.ranks)
	}
	return uint64(int64(acc) / int64(j.ranks))
}
