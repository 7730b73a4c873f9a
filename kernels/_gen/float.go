package main

import "github.com/mmcloughlin/avo/operand"

func (m *machine) floatKernel(e element, op string) kernel {
	if op == "min" || op == "max" {
		if e.size == 2 {
			return m.halfExtreme(e, op)
		}
		return m.floatExtreme(e.size, op)
	}
	k := kernel{size: e.size, accSize: max(e.size, 4)}
	k.leave = m.replaceNaN(k.accSize, signBit(k.accSize)-1)
	k.combine = binary(bySize{4: asm.VADDPS, 8: asm.VADDPD}[k.accSize])
	switch {
	case op == "prod":
		k.combine = binary(floatMultiply(k.accSize))
	case op == "avg":
		k.average = m.floatDivide(k.accSize)
	case e.name == "float32": // the hottest loop earns its extra length
		k.unroll = 8
	}
	switch e.name {
	case "float16":
		k.enter = func(src operand.Op, dst vector) { asm.VCVTPH2PS(src, dst) }
		k.narrow = func(acc vector) {
			const nearestEven = operand.U8(0)
			k.leave(acc) // the canonical NaN narrows to the canonical NaN
			asm.VCVTPS2PH(nearestEven, acc, low(acc, m.bytes/2))
		}
	case "bfloat16":
		k.enter, k.narrow = m.widenBFloat16(op == "avg"), m.narrowBFloat16()
	}
	return k
}

func floatMultiply(size int) instruction { return bySize{4: asm.VMULPS, 8: asm.VMULPD}[size] }

// replaceNaN returns an operation that sets every NaN to the given bits.
func (m *machine) replaceNaN(size int, bits uint64) func(vector) {
	const unordered = operand.U8(3)
	nan, compare := m.constant(size, bits), bySize{4: asm.VCMPPS, 8: asm.VCMPPD}[size]
	return func(x vector) {
		m.replaceWhere(size, x, nan, func(isNaN operand.Op) { compare(unordered, x, x, isNaN) })
	}
}

// floatDivide divides by the Reducer's divisor, or multiplies where that is the same.
func (m *machine) floatDivide(size int) func(string, []vector) {
	divisor, reciprocal := m.floatField("divisor", size), m.floatField("reciprocal", size)
	return func(prefix string, accs []vector) {
		divide, done := prefix+"_divide", prefix+"_divided"
		asm.CMPB(reducerField("powerOfTwo"), operand.U8(0))
		asm.JEQ(operand.LabelRef(divide))
		for _, acc := range accs {
			floatMultiply(size)(reciprocal, acc, acc)
		}
		asm.JMP(operand.LabelRef(done))
		asm.Label(divide)
		for _, acc := range accs {
			bySize{4: asm.VDIVPS, 8: asm.VDIVPD}[size](divisor, acc, acc)
		}
		asm.Label(done)
	}
}

// floatField broadcasts a float64 field of the Reducer as floats of the given size.
func (m *machine) floatField(name string, size int) vector {
	v := m.broadcast(reducerField(name))
	if size == 4 {
		x := low(v, 16)
		asm.VCVTSD2SS(x, x, x)
		asm.VBROADCASTSS(x, v)
	}
	return v
}

func (m *machine) widenBFloat16(scaled bool) func(operand.Op, vector) {
	var scale vector
	if scaled {
		scale = m.allocate()
		asm.VBROADCASTSS(reducerField("scale"), scale)
	}
	return func(src operand.Op, dst vector) {
		asm.VPMOVZXWD(src, dst)
		asm.VPSLLD(operand.U8(16), dst, dst)
		if scaled {
			asm.VMULPS(scale, dst, dst)
		}
	}
}

// narrowBFloat16 rounds with integers: VCVTNEPS2BF16 would flush denormals.
func (m *machine) narrowBFloat16() func(vector) {
	canonical := m.replaceNaN(4, 0x7fff0000) // rounding does not carry out of this one
	one, belowHalf := m.constant(4, 1), m.constant(4, 0x7fff)
	return func(acc vector) {
		odd := m.temps[0]
		canonical(acc)
		asm.VPSRLD(operand.U8(16), acc, odd)
		asm.VANDPS(one, odd, odd)
		asm.VPADDD(belowHalf, acc, acc)
		asm.VPADDD(odd, acc, acc)
		asm.VPSRLD(operand.U8(16), acc, acc)
		if m.avx512() {
			asm.VPMOVDW(acc, low(acc, 32))
			return
		}
		lower, upper := low(acc, 16), low(m.temps[0], 16)
		asm.VEXTRACTI128(operand.U8(1), acc, upper)
		asm.VPACKUSDW(upper, lower, lower)
	}
}

// floatExtreme is min or max of float32 or float64. The hardware's minimum
// returns its second operand for a NaN or two zeros, so the OR of both orders
// keeps any NaN and prefers -0. The maximum is the minimum with signs flipped.
func (m *machine) floatExtreme(size int, op string) kernel {
	minimum := bySize{4: asm.VMINPS, 8: asm.VMINPD}[size]
	canonical := m.replaceNaN(size, signBit(size)-1)
	k := kernel{size: size, accSize: size, leave: canonical}
	k.combine = func(src operand.Op, acc vector) {
		x, other := inRegister(src, m.temps[1]), m.temps[0]
		minimum(acc, x, other)
		minimum(x, acc, acc)
		asm.VORPS(other, acc, acc)
	}
	if op == "max" {
		m.flipSigns(&k)
		flipBack := k.leave
		k.leave = func(acc vector) {
			flipBack(acc)
			canonical(acc)
		}
	}
	return k
}

// halfExtreme is min or max of 16-bit floats, compared as int16 keys. Inverting
// the magnitude of negative numbers puts them in order, with NaNs at both ends.
// An offset then wraps the NaNs of the losing end round to the winning one.
func (m *machine) halfExtreme(e element, op string) kernel {
	nansPerSign := uint64(1)<<e.fraction - 1
	offset := m.constant(2, nansPerSign)
	nan, infinity := m.constant(2, 0x7fff), m.constant(2, 0x7fff-nansPerSign)
	wrap, unwrap := asm.VPADDW, asm.VPSUBW
	if op == "max" {
		wrap, unwrap = unwrap, wrap
	}
	invertNegative := func(x operand.Op, dst vector) {
		flips := m.temps[0]
		asm.VPSRAW(operand.U8(15), x, flips)
		asm.VANDPS(nan, flips, flips)
		asm.VXORPS(flips, x, dst)
	}
	return kernel{
		size: 2, accSize: 2,
		enter: func(src operand.Op, dst vector) {
			invertNegative(inRegister(src, dst), dst)
			wrap(offset, dst, dst)
		},
		combine: binary(extreme(op, 2, true)),
		leave: func(acc vector) {
			magnitude := m.temps[1]
			unwrap(offset, acc, acc)
			invertNegative(acc, acc)
			asm.VANDPS(nan, acc, magnitude)
			m.replaceWhere(2, acc, nan, func(isNaN operand.Op) { asm.VPCMPGTW(infinity, magnitude, isNaN) })
		},
	}
}
