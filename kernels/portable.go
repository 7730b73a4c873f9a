package kernels

import (
	"math"
	"unsafe"
)

type number interface {
	int8 | uint8 | int16 | uint16 | int32 | uint32 | int64 | uint64 | float32 | float64
}

// blockElems is how many accumulators portable Go holds at a time.
const blockElems = 64

// reducePortable runs p without assembly.
func (r *Reducer) reducePortable(p *Pass) {
	switch r.acc {
	case Int8:
		reduceIn[int8](r, p, r.acc)
	case Uint8:
		reduceIn[uint8](r, p, r.acc)
	case Int16:
		reduceIn[int16](r, p, r.acc)
	case Uint16:
		reduceIn[uint16](r, p, r.acc)
	case Int32:
		reduceIn[int32](r, p, r.acc)
	case Uint32:
		reduceIn[uint32](r, p, r.acc)
	case Int64:
		reduceIn[int64](r, p, r.acc)
	case Uint64:
		reduceIn[uint64](r, p, r.acc)
	case Float8E4M3, Float8E5M2, Float16, BFloat16, Float32: // Min and Max lose nothing by widening
		reduceIn[float32](r, p, Float32)
	case Float64:
		reduceIn[float64](r, p, r.acc)
	default:
		panic("kernels: Reducer has no valid type, reduction or rank count")
	}
}

// reduceIn computes in Go type A, whose Type is work. It reads a block of every
// source before it writes that block of any destination.
func reduceIn[A number](r *Reducer, p *Pass, work Type) {
	var accBlock, widenedBlock [blockElems]A
	out := r.dstType(p)
	for from := 0; from < p.Count; from += blockElems {
		n := min(blockElems, p.Count-from)
		acc := accBlock[:n]
		for i, src := range p.Srcs {
			t := r.srcType(p, i)
			src = window(src, t, from, n)
			values := widenedBlock[:n]
			if t == work {
				values = view[A](src)
			} else {
				widen(r, values, src, t)
			}
			if i == 0 {
				copy(acc, values)
			} else {
				combine(Op(r.op), acc, values)
			}
		}
		if !p.Partial {
			finish(r, acc)
		}
		result := window(p.Dsts[0], out, from, n)
		if out == work && !out.Float() {
			copy(view[A](result), acc)
		} else {
			narrow(r, result, acc, out)
		}
		for _, dst := range p.Dsts[1:] {
			copy(window(dst, out, from, n), result)
		}
	}
}

// window returns n elements of type t, starting at element from of b.
func window(b []byte, t Type, from, n int) []byte { return b[from*t.Size() : (from+n)*t.Size()] }

// view reinterprets b. It need not be aligned: amd64 and arm64 do not mind.
func view[T number](b []byte) []T {
	var elem T
	if len(b) < int(unsafe.Sizeof(elem)) { // a pointer to it would reach past b
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/int(unsafe.Sizeof(elem)))
}

func bytesOf[T number](s []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(s[0])))
}

func convert[To, From number](dst []To, src []From) {
	dst = dst[:len(src)]
	for i, v := range src {
		dst[i] = To(v)
	}
}

// widen converts src, whose type t is narrower than A.
func widen[A number](r *Reducer, dst []A, src []byte, t Type) {
	switch t {
	case Int8:
		convert(dst, view[int8](src))
	case Uint8:
		convert(dst, src)
	case Int16:
		convert(dst, view[int16](src))
	case Uint16:
		convert(dst, view[uint16](src))
	case Int32:
		convert(dst, view[int32](src))
	case Uint32:
		convert(dst, view[uint32](src))
	case Float16:
		for i, h := range view[uint16](src) {
			dst[i] = A(widenFloat16(h))
		}
	case Float8E4M3, Float8E5M2:
		format := float8Of(r)
		for i, b := range src {
			dst[i] = A(format.widen(b))
		}
	default:
		scale := float32(1)
		if Op(r.op) == Avg {
			scale = r.scale
		}
		for i, h := range view[uint16](src) {
			// The explicit conversion forbids fusing the product with a sum.
			dst[i] = A(widenBFloat16(h) * scale)
		}
	}
}

// combine folds values into acc. Go's min and max treat NaN and -0 as required.
func combine[A number](op Op, acc, values []A) {
	acc = acc[:len(values)]
	switch op {
	case Prod:
		for i, v := range values {
			acc[i] *= v
		}
	case Min:
		for i, v := range values {
			acc[i] = min(acc[i], v)
		}
	case Max:
		for i, v := range values {
			acc[i] = max(acc[i], v)
		}
	case And, Or, Xor:
		a, b := bytesOf(acc), bytesOf(values)
		combineBits(op, view[uint64](a), view[uint64](b))
		combineBits(op, a[len(a)&^7:], b[len(a)&^7:])
	default:
		for i, v := range values {
			acc[i] += v
		}
	}
}

func combineBits[U uint8 | uint64](op Op, acc, values []U) {
	acc = acc[:len(values)]
	for i, v := range values {
		switch op {
		case And:
			acc[i] &= v
		case Or:
			acc[i] |= v
		default:
			acc[i] ^= v
		}
	}
}

// finish does what a reduction does to the whole sum.
func finish[A number](r *Reducer, acc []A) {
	switch Op(r.op) {
	case Avg:
		average(r, acc)
	case Scaled:
		factor := A(r.operand)
		for i := range acc {
			acc[i] *= factor
		}
	}
}

func average[A number](r *Reducer, acc []A) {
	byRanks := divider{r.magic, r.preShift, r.postShift}
	switch r.acc {
	case Int64:
		for i, v := range acc {
			acc[i] = A(byRanks.signed(int64(v)))
		}
	case Uint64:
		for i, v := range acc {
			acc[i] = A(byRanks.unsigned(uint64(v)))
		}
	default:
		divisor := A(r.operand)
		for i := range acc {
			acc[i] /= divisor
		}
	}
}

// narrow stores acc as type t, a float or an integer of up to 32 bits, and makes
// NaNs canonical.
func narrow[A number](r *Reducer, dst []byte, acc []A, t Type) {
	switch t {
	case Float8E4M3, Float8E5M2:
		format := float8Of(r)
		for i := range dst {
			dst[i] = format.narrow(float32(acc[i]))
		}
	case Float16:
		for i, out := 0, view[uint16](dst); i < len(out); i++ {
			out[i] = narrowFloat16(float32(acc[i]))
		}
	case BFloat16:
		for i, out := 0, view[uint16](dst); i < len(out); i++ {
			out[i] = narrowBFloat16(float32(acc[i]))
		}
	case Float32:
		storeCanonical(view[float32](dst), acc, math.Float32frombits(nan32))
	case Float64:
		storeCanonical(view[float64](dst), acc, math.Float64frombits(nan64))
	case Int8, Uint8:
		convert(dst, acc)
	case Int16, Uint16:
		convert(view[uint16](dst), acc)
	default:
		convert(view[uint32](dst), acc)
	}
}

func storeCanonical[F float32 | float64, A number](dst []F, acc []A, nan F) {
	dst = dst[:len(acc)]
	for i, v := range acc {
		dst[i] = F(v)
		if v != v { // true of NaN alone
			dst[i] = nan
		}
	}
}
