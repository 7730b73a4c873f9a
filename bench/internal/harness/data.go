package harness

import (
	"bytes"
	"encoding/binary"
	"math"

	"github.com/x448/float16"

	"github.com/goccl/goccl/comm"
)

// period is the number of elements after which inputs repeat, so that filling
// and checking are block copies and compares. It is prime, so that a chunk put
// at the wrong offset does not match.
const period = 8191

// MulSum is the scaled sum that the harness can check. Its factor keeps results exact.
var MulSum = comm.ScaledSum(0.5)

// data defines every rank's input, such that the reduction is exact in any order.
type data struct {
	typ   comm.DataType
	op    comm.Op // zero if the inputs are only moved
	ranks int
	seed  uint64
}

// elements returns at most one period of rank's input, or of the Reduced
// inputs, from element origin on.
func (d data) elements(rank, origin, count int) []byte {
	count = min(count, period)
	size := d.typ.Size()
	out := make([]byte, count*size+8)
	for i := range count {
		binary.LittleEndian.PutUint64(out[i*size:], d.bits(rank, (origin+i)%period))
	}
	return out[:count*size]
}

func (d data) bits(rank, index int) uint64 {
	switch {
	case d.op == 0:
		return d.random(rank, index) >> (64 - 8*d.typ.Size())
	case d.typ.Float() && rank == Reduced:
		return floatBits(d.typ, reduce(d, d.float, index))
	case d.typ.Float():
		return floatBits(d.typ, d.float(rank, index))
	case rank != Reduced:
		return d.unsigned(rank, index)
	case d.typ.Signed():
		return uint64(reduce(d, d.signed, index))
	}
	return reduce(d, d.unsigned, index)
}

func reduce[T int64 | uint64 | float64](d data, input func(rank, index int) T, index int) T {
	result := input(0, index)
	for rank := 1; rank < d.ranks; rank++ {
		switch x := input(rank, index); d.op {
		case comm.Prod:
			result *= x
		case comm.Min:
			result = min(result, x)
		case comm.Max:
			result = max(result, x)
		default:
			result += x
		}
	}
	switch d.op {
	case comm.Avg:
		result /= T(d.ranks)
	case MulSum:
		result /= 2
	}
	return result
}

func (d data) random(rank, index int) uint64 {
	const golden = 0x9e3779b97f4a7c15
	x := (d.seed<<40 + uint64(rank+1)*period + uint64(index)) * golden
	x = (x ^ x>>32) * golden
	return (x ^ x>>29) * golden
}

// unsigned returns an integer input, extended to 64 bits by its type's sign.
func (d data) unsigned(rank, index int) uint64 {
	width := 8 * d.typ.Size()
	if d.op == comm.Avg {
		width = min(width, 40) // the sum must not wrap
	}
	x := d.random(rank, index) >> (64 - width)
	if d.typ.Signed() {
		x = uint64(int64(d.random(rank, index)) >> (64 - width))
	}
	if d.op == comm.Prod {
		x |= 1 // even factors would wrap to zero
	}
	return x
}

func (d data) signed(rank, index int) int64 { return int64(d.unsigned(rank, index)) }

// float returns a small integer. Where the type cannot hold a contribution from
// every rank, the ranks take turns from element to element.
func (d data) float(rank, index int) float64 {
	x := d.random(rank, index)
	turn := int((d.random(Reduced, index)>>32 + uint64(rank)) % uint64(d.ranks))
	sign := 1 - 2*float64(x>>63)
	pick := func(most int) float64 { return float64(1 + x<<1>>11%uint64(most)) }
	exact := 1 << precision(d.typ) // integers up to here are exact
	switch d.op {
	case comm.Min, comm.Max:
		return sign * pick(exact)
	case comm.Prod:
		if turn >= 4 { // 4^4 is exact in every type of 16 bits or more
			return sign
		}
		if turn > 0 && d.typ.Size() == 1 { // there is room for one factor of 3
			return sign * pick(2)
		}
		return sign * (1 + pick(3))
	case comm.Avg:
		sign = 1 // cancellation would magnify the rounding of partial averages
	}
	contributors := min(d.ranks, max(exact/8, 4))
	if turn >= contributors {
		return 0
	}
	return sign * pick(exact/contributors)
}

// precision returns the bits in a significand.
func precision(t comm.DataType) int {
	switch t {
	case comm.TypeFloat8E5M2:
		return 3
	case comm.TypeFloat8E4M3:
		return 4
	case comm.TypeBFloat16:
		return 8
	case comm.TypeFloat16:
		return 11
	case comm.TypeFloat32:
		return 24
	}
	return 53
}

func floatBits(t comm.DataType, x float64) uint64 {
	single := uint64(math.Float32bits(float32(x)))
	switch t {
	case comm.TypeFloat8E4M3, comm.TypeFloat8E5M2:
		return float8Bits(precision(t)-1, x)
	case comm.TypeBFloat16:
		return (single + 0x7fff + single>>16&1) >> 16
	case comm.TypeFloat16:
		return uint64(float16.Fromfloat32(float32(x)).Bits())
	case comm.TypeFloat32:
		return single
	}
	return math.Float64bits(x)
}

// float8Bits rounds x, which must be in range, to a float of 8 bits with a fraction of the given width.
func float8Bits(fraction int, x float64) uint64 {
	lowest := 2 - 1<<(6-fraction) // the exponent of the least normal number
	exponent := max(math.Ilogb(x), lowest)
	significand := math.RoundToEven(math.Ldexp(math.Abs(x), fraction-exponent))
	return math.Float64bits(x)>>63<<7 | (uint64(exponent-lowest)<<fraction + uint64(significand))
}

// slack returns by how many units in the last place rank's elements may be off.
func (d data) slack(rank int) uint64 {
	if rank == Reduced && d.op == comm.Avg && d.typ.Float() {
		return 2
	}
	return 0
}

// countWrong returns the elements of got that differ from want by more than slack.
func countWrong(got, want []byte, size int, slack uint64) int {
	if bytes.Equal(got, want) {
		return 0
	}
	wrong := 0
	for at := 0; at < len(want); at += size {
		g, w := element(got[at:], size), element(want[at:], size)
		if max(g, w)-min(g, w) > slack {
			wrong++
		}
	}
	return wrong
}

func element(b []byte, size int) uint64 {
	switch size {
	case 1:
		return uint64(b[0])
	case 2:
		return uint64(binary.LittleEndian.Uint16(b))
	case 4:
		return uint64(binary.LittleEndian.Uint32(b))
	}
	return binary.LittleEndian.Uint64(b)
}
