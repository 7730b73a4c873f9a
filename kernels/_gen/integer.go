package main

import "github.com/mmcloughlin/avo/operand"

func (m *machine) integerKernel(e element, op string) kernel {
	k := kernel{size: e.size, accSize: e.size}
	switch {
	case op == "sum":
		k.combine = binary(bySize{1: asm.VPADDB, 2: asm.VPADDW, 4: asm.VPADDD, 8: asm.VPADDQ}[e.size])
	case op == "prod":
		k.combine = m.multiply(e.size)
	case bitwise(op) != nil:
		k.combine = binary(bitwise(op))
	case op == "avg":
		k.accSize, k.combine = 8, binary(asm.VPADDQ)
		k.finish = each(m.divide(e.signed || e.size < 8))
		if e.size < 8 {
			k.enter, k.narrow = extend(e), each(m.truncate(e.size))
		}
	case e.size == 8 && !m.avx512():
		k.combine = m.extreme64(op)
		if !e.signed { // only the signed comparison exists
			m.flipSigns(&k)
		}
	default:
		k.combine = binary(extreme(op, e.size, e.signed))
	}
	return k
}

// bitwise returns the instruction for and, or or xor, and nil for other reductions.
func bitwise(op string) instruction {
	return map[string]instruction{"and": asm.VANDPS, "or": asm.VORPS, "xor": asm.VXORPS}[op]
}

// extreme returns the instruction for min or max.
func extreme(op string, size int, signed bool) instruction {
	switch {
	case op == "min" && signed:
		return bySize{1: asm.VPMINSB, 2: asm.VPMINSW, 4: asm.VPMINSD, 8: asm.VPMINSQ}[size]
	case op == "min":
		return bySize{1: asm.VPMINUB, 2: asm.VPMINUW, 4: asm.VPMINUD, 8: asm.VPMINUQ}[size]
	case signed:
		return bySize{1: asm.VPMAXSB, 2: asm.VPMAXSW, 4: asm.VPMAXSD, 8: asm.VPMAXSQ}[size]
	}
	return bySize{1: asm.VPMAXUB, 2: asm.VPMAXUW, 4: asm.VPMAXUD, 8: asm.VPMAXUQ}[size]
}

// extreme64 is min or max of int64, which AVX2 lacks.
func (m *machine) extreme64(op string) func(operand.Op, vector) {
	return func(src operand.Op, acc vector) {
		x, better := inRegister(src, m.temps[1]), m.temps[0]
		if op == "min" {
			asm.VPCMPGTQ(x, acc, better)
		} else {
			asm.VPCMPGTQ(acc, x, better)
		}
		asm.VBLENDVPD(better, x, acc, acc)
	}
}

// flipSigns makes k work on elements whose highest bit is inverted.
func (m *machine) flipSigns(k *kernel) {
	sign := m.constant(k.size, signBit(k.size))
	k.enter = func(src operand.Op, dst vector) { asm.VXORPS(src, sign, dst) }
	k.leave = each(func(acc vector) { asm.VXORPS(acc, sign, acc) })
}

func (m *machine) multiply(size int) func(operand.Op, vector) {
	a, b := m.temps[0], m.temps[1]
	switch {
	case size == 1: // as words: the even bytes, and the odd ones
		even := m.constant(2, 0x00ff)
		return func(x operand.Op, acc vector) {
			asm.VPSRLW(operand.U8(8), acc, a)
			asm.VANDNPS(x, even, b)
			asm.VPMULLW(a, b, a)
			asm.VPMULLW(x, acc, acc)
			asm.VANDPS(even, acc, acc)
			asm.VORPS(a, acc, acc)
		}
	case size == 8 && !m.avx512(): // from 32-bit halves
		return func(src operand.Op, acc vector) {
			x := inRegister(src, m.temps[2])
			asm.VPSRLQ(operand.U8(32), acc, a)
			asm.VPSRLQ(operand.U8(32), x, b)
			asm.VPMULUDQ(x, a, a)
			asm.VPMULUDQ(acc, b, b)
			asm.VPADDQ(a, b, a)
			asm.VPSLLQ(operand.U8(32), a, a)
			asm.VPMULUDQ(x, acc, acc)
			asm.VPADDQ(a, acc, acc)
		}
	}
	return binary(bySize{2: asm.VPMULLW, 4: asm.VPMULLD, 8: asm.VPMULLQ}[size])
}

// extend widens integers to 64 bits.
func extend(e element) func(operand.Op, vector) {
	move := bySize{1: asm.VPMOVZXBQ, 2: asm.VPMOVZXWQ, 4: asm.VPMOVZXDQ}[e.size]
	if e.signed {
		move = bySize{1: asm.VPMOVSXBQ, 2: asm.VPMOVSXWQ, 4: asm.VPMOVSXDQ}[e.size]
	}
	return func(src operand.Op, dst vector) { move(src, dst) }
}

// truncate packs the low size bytes of each 64-bit lane.
func (m *machine) truncate(size int) func(vector) {
	if m.avx512() {
		pack := bySize{1: asm.VPMOVQB, 2: asm.VPMOVQW, 4: asm.VPMOVQD}[size]
		return func(acc vector) { pack(acc, low(acc, 8*size)) }
	}
	var order vector // of the bytes to keep from four 32-bit lanes
	if size < 4 {
		order = low(m.constant(8, map[int]uint64{1: 0x0c080400, 2: 0x0d0c0908_05040100}[size]), 16)
	}
	return func(acc vector) {
		lower, upper := low(acc, 16), low(m.temps[0], 16)
		asm.VEXTRACTI128(operand.U8(1), acc, upper)
		asm.VSHUFPS(operand.U8(0b10_00_10_00), upper, lower, lower)
		if order != nil {
			asm.VPSHUFB(order, lower, lower)
		}
	}
}

// divide is package kernels' divider, in every 64-bit lane.
func (m *machine) divide(signed bool) func(vector) {
	magicLow, magicHigh := m.broadcast(reducerField("magic")), m.allocate()
	asm.VPSRLQ(operand.U8(32), magicLow, magicHigh)
	preShift, postShift := m.shiftCount("preShift"), m.shiftCount("postShift")
	lowHalf := m.constant(8, 1<<32-1)
	sign := m.temps[3]
	applySign := func(n vector) {
		asm.VXORPS(sign, n, n)
		asm.VPSUBQ(sign, n, n)
	}
	return func(n vector) {
		if signed {
			m.spreadSign(n, sign)
			applySign(n)
		}
		high := m.multiplyHigh(n, magicLow, magicHigh, lowHalf)
		asm.VPSUBQ(high, n, n)
		asm.VPSRLVQ(preShift, n, n)
		asm.VPADDQ(high, n, n)
		asm.VPSRLVQ(postShift, n, n)
		if signed {
			applySign(n)
		}
	}
}

// shiftCount returns a new register with one of the Reducer's shifts in every 64-bit lane.
func (m *machine) shiftCount(name string) vector {
	v := m.allocate()
	asm.VPBROADCASTB(reducerField("shifts+shifts_"+name), v)
	asm.VPSRLQ(operand.U8(56), v, v)
	return v
}

// spreadSign fills each 64-bit lane of dst with the sign of n's.
func (m *machine) spreadSign(n, dst vector) {
	if m.avx512() {
		asm.VPSRAQ(operand.U8(63), n, dst)
		return
	}
	asm.VPXOR(dst, dst, dst)
	asm.VPCMPGTQ(n, dst, dst)
}

// multiplyHigh returns the upper 64 bits of n times a factor given as halves.
// It uses the first three temps.
func (m *machine) multiplyHigh(n, factorLow, factorHigh, lowHalf vector) vector {
	high, middle, term := m.temps[0], m.temps[1], m.temps[2]
	half := operand.U8(32)
	asm.VPMULUDQ(factorLow, n, middle)
	asm.VPSRLQ(half, middle, middle)
	asm.VPSRLQ(half, n, high)
	asm.VPMULUDQ(factorLow, high, term)
	asm.VPADDQ(term, middle, middle)
	asm.VPMULUDQ(factorHigh, high, high)
	asm.VPSRLQ(half, middle, term)
	asm.VPADDQ(term, high, high)
	asm.VANDPS(lowHalf, middle, middle)
	asm.VPMULUDQ(factorHigh, n, term)
	asm.VPADDQ(term, middle, middle)
	asm.VPSRLQ(half, middle, middle)
	asm.VPADDQ(middle, high, high)
	return high
}
