package kernels

import "math"

// A float8 describes an 8-bit floating-point format.
type float8 struct {
	fraction uint32  // bits
	bias     uint32  // of the exponent
	special  uint32  // the least magnitude that is not finite, as bits
	limit    float32 // where narrowing saturates
}

// float8Of returns the format of r's elements.
func float8Of(r *Reducer) float8 {
	if r.t == Float8E4M3 {
		return float8{fraction: 3, bias: 7, special: nan8, limit: 448}
	}
	f := float8{fraction: 2, bias: 15, special: 0x7c, limit: 57344}
	if r.acc == r.t { // Min and Max return a source as it is, and 2^16 has the bits of infinity
		f.limit = 0x1p16
	}
	return f
}

func (f float8) widen(b uint8) float32 {
	sign, magnitude := uint32(b&0x80)<<24, uint32(b&0x7f)
	bits := magnitude << (23 - f.fraction)
	switch {
	case magnitude >= f.special:
		bits |= inf32
	case magnitude >= 1<<f.fraction:
		bits += (127 - f.bias) << 23
	default: // zero or denormal
		spacing := math.Float32frombits((128 - f.bias - f.fraction) << 23)
		bits = math.Float32bits(float32(magnitude) * spacing)
	}
	return math.Float32frombits(sign | bits)
}

func (f float8) narrow(x float32) uint8 {
	b := math.Float32bits(x)
	sign, magnitude := b>>31<<7, b&^(1<<31)
	if magnitude > inf32 {
		return nan8
	}
	magnitude = min(magnitude, math.Float32bits(f.limit))
	leastExponent := 128 - f.bias
	exponent := max(magnitude>>23, leastExponent)
	// Just above anchor, float32 values are as far apart as the format's are
	// round x. The addition rounds, and leaves the significand in the low byte.
	anchor := math.Float32frombits((exponent + 23 - f.fraction) << 23)
	significand := math.Float32bits(math.Float32frombits(magnitude) + anchor)
	return uint8(sign + (exponent-leastExponent)<<f.fraction + significand)
}
