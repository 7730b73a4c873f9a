package main

import (
	"math"

	"github.com/mmcloughlin/avo/operand"
)

// e4m3 has no infinity, and only one NaN of each sign.
func (e element) e4m3() bool { return e.size == 1 && e.fraction == 3 }

// float8Bias returns the exponent bias of an 8-bit format.
func (e element) float8Bias() int { return 1<<(6-e.fraction) - 1 }

// float8AsSingle returns the float32 bits of a normal magnitude, read as if all were finite.
func (e element) float8AsSingle(magnitude int) uint64 {
	return uint64(magnitude<<(23-e.fraction) + (127-e.float8Bias())<<23)
}

// widenFloat8 goes by way of float16. E5M2 is its upper byte; E4M3 fits one bit
// lower, where it is read as 2^8 times too small.
func (m *machine) widenFloat8(e element) func(operand.Op, vector) {
	return func(src operand.Op, dst vector) {
		words, carry := low(dst, m.bytes/2), low(m.temps[0], m.bytes/2)
		asm.VPMOVSXBW(src, words)
		asm.VPSLLW(operand.U8(10-e.fraction), words, words)
		if !e.e4m3() {
			asm.VCVTPH2PS(words, dst)
			return
		}
		// The exponent's top bit holds a copy of the sign. It is to be set for NaN
		// alone, the only magnitude whose successor carries into it.
		asm.VPADDW(m.inMemory(2, 0x0080), words, carry)
		asm.VANDPS(m.inMemory(2, 0x4000), carry, carry)
		asm.VXORPS(carry, words, words)
		asm.VCVTPH2PS(words, dst)
		asm.VMULPS(m.inMemory(4, uint64(math.Float32bits(0x1p8))), dst, dst)
	}
}

// narrowFloat8 is package kernels' float8.narrow, in every lane.
func (m *machine) narrowFloat8(e element) step {
	largest := e.float8AsSingle(0x7b)
	if e.e4m3() {
		largest = e.float8AsSingle(0x7e)
	}
	upper, lower := m.constant(4, largest), m.constant(4, largest|signBit(4))
	saturate := each(func(acc vector) { // in this order, NaN passes
		asm.VMINPS(acc, upper, acc)
		asm.VMAXPS(acc, lower, acc)
	})
	dropped, leastExponent := 23-e.fraction, 128-e.float8Bias()
	// The anchor's low byte takes away the least exponent. It is even, so ties are unaffected.
	toAnchor := uint64(dropped<<23 | -leastExponent<<e.fraction&0xff)
	return saturate.then(m.replaceNaN(4, e.float8AsSingle(0x7f))).then(each(func(acc vector) {
		sign, exponent, anchor := m.temps[0], m.temps[1], m.temps[2]
		asm.VPSRLD(operand.U8(31), acc, sign)
		asm.VPSLLD(operand.U8(7), sign, sign)
		asm.VANDPS(m.inMemory(4, 0xff<<23), acc, exponent)
		asm.VPMAXSD(m.inMemory(4, uint64(leastExponent<<23)), exponent, exponent)
		asm.VPADDD(m.inMemory(4, toAnchor), exponent, anchor)
		asm.VANDPS(m.inMemory(4, signBit(4)-1), acc, acc)
		asm.VADDPS(anchor, acc, acc)
		asm.VPSRLD(operand.U8(dropped), exponent, exponent)
		asm.VPADDD(sign, exponent, exponent)
		asm.VPADDD(exponent, acc, acc)
		m.packLowBytes(acc)
	}))
}

// packLowBytes gathers the low byte of each 32-bit lane.
func (m *machine) packLowBytes(v vector) {
	lower, upper := low(v, 16), low(m.temps[0], 16)
	if m.avx512() {
		asm.VPMOVDB(v, lower)
		return
	}
	asm.VPSHUFB(m.inMemory(4, 0x0c080400), v, v)
	asm.VEXTRACTI128(operand.U8(1), v, upper)
	asm.VPUNPCKLDQ(upper, lower, lower)
}
