package kernels

import "math"

// The canonical NaNs.
const (
	nan8  = 1<<7 - 1
	nan16 = 1<<15 - 1
	nan32 = 1<<31 - 1
	nan64 = 1<<63 - 1
)

const (
	inf16 = 0x7c00
	inf32 = 0x7f800000

	float16Dropped = 23 - 10          // fraction bits that float32 has and float16 lacks
	float16Rebias  = (127 - 15) << 23 // difference of the exponent biases, in float32's position
)

func widenFloat16(h uint16) float32 {
	sign, magnitude := uint32(h&0x8000)<<16, uint32(h&0x7fff)
	switch {
	case magnitude >= inf16:
		magnitude = magnitude<<float16Dropped | inf32
	case magnitude >= 0x0400:
		magnitude = magnitude<<float16Dropped + float16Rebias
	default: // zero or denormal
		magnitude = math.Float32bits(float32(magnitude) * 0x1p-24)
	}
	return math.Float32frombits(sign | magnitude)
}

func narrowFloat16(f float32) uint16 {
	b := math.Float32bits(f)
	sign, magnitude := uint16(b>>16)&0x8000, b&^(1<<31)
	switch {
	case magnitude > inf32:
		return nan16
	case magnitude >= math.Float32bits(0x1p-14):
		return sign | uint16(min(shiftRounded(magnitude-float16Rebias, float16Dropped), inf16))
	}
	// Just above 0.5, float32 values are as far apart as float16 denormals, so
	// the addition does the rounding.
	return sign | uint16(math.Float32bits(math.Float32frombits(magnitude)+0.5))
}

func widenBFloat16(h uint16) float32 { return math.Float32frombits(uint32(h) << 16) }

func narrowBFloat16(f float32) uint16 {
	b := math.Float32bits(f)
	if b&^(1<<31) > inf32 {
		return nan16
	}
	return uint16(shiftRounded(b, 16))
}

// shiftRounded returns x / 2^n, rounded to nearest, ties to even.
func shiftRounded(x uint32, n uint) uint32 { return (x + 1<<(n-1) - 1 + x>>n&1) >> n }
