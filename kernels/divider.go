package kernels

import "math/bits"

// A divider divides 64-bit integers by a fixed number with a multiplication and
// two shifts (Granlund and Montgomery, "Division by Invariant Integers using
// Multiplication", 1994, section 4). The assembly does the same in every lane.
type divider struct {
	magic               uint64
	preShift, postShift uint8
}

// newDivider returns the divider by d, which is from 1 to 2^63.
func newDivider(d uint64) divider {
	log := uint8(bits.Len64(d - 1))
	magic, _ := bits.Div64(1<<log-d, 0, d)
	pre := min(log, 1)
	return divider{magic: magic + 1, preShift: pre, postShift: log - pre}
}

func (d divider) unsigned(n uint64) uint64 {
	high, _ := bits.Mul64(d.magic, n)
	return (high + (n-high)>>(d.preShift&63)) >> (d.postShift & 63)
}

// signed truncates toward zero.
func (d divider) signed(n int64) int64 {
	sign := n >> 63
	return (int64(d.unsigned(uint64((n^sign)-sign))) ^ sign) - sign
}
