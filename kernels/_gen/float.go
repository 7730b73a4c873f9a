package main

import (
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

func (m *machine) floatKernel(e element, op string) kernel {
	if op == "min" || op == "max" {
		if e.size <= 2 {
			return m.shortExtreme(e, op)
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
		k.finish = m.floatDivide(k.accSize)
	case op == "scaled":
		factor := m.floatOperand(k.accSize)
		k.finish = each(func(acc vector) { floatMultiply(k.accSize)(factor, acc, acc) })
	case e.name == "float32":
		k.hot = true
	}
	switch e.name {
	case "float8e4m3", "float8e5m2":
		k.enter, k.narrow = m.widenFloat8(e), m.narrowFloat8(e)
	case "float16":
		k.enter = func(src operand.Op, dst vector) { asm.VCVTPH2PS(src, dst) }
		k.narrow = k.leave.then(each(func(acc vector) { // the canonical NaN stays canonical
			const nearestEven = operand.U8(0)
			asm.VCVTPS2PH(nearestEven, acc, low(acc, m.bytes/2))
		}))
	case "bfloat16":
		k.enter, k.narrow = m.widenBFloat16(op == "avg"), m.narrowBFloat16()
	}
	return k
}

func floatMultiply(size int) instruction { return bySize{4: asm.VMULPS, 8: asm.VMULPD}[size] }

// replaceNaN sets every NaN to the given bits. NaNs are rare, so a block only
// looks for one, with a comparison for every two vectors.
func (m *machine) replaceNaN(size int, bits uint64) step {
	const unordered = operand.U8(3)
	nan, compare := m.temps[2], bySize{4: asm.VCMPPS, 8: asm.VCMPPD}[size]
	replace := func(accs []vector) {
		asm.VPBROADCASTQ(repeated(size, bits), nan)
		for _, x := range accs {
			m.replaceWhere(size, x, nan, func(isNaN operand.Op) { compare(unordered, x, x, isNaN) })
		}
	}
	return func(accs []vector) {
		if len(accs) == 1 {
			replace(accs)
			return
		}
		var found, more operand.Op = m.temps[0], m.temps[1]
		if m.avx512() {
			found, more = reg.K2, reg.K3
		}
		compare(unordered, accs[0], accs[1], found)
		for i := 2; i < len(accs); i += 2 {
			compare(unordered, accs[i], accs[i+1], more)
			switch {
			case !m.avx512():
				asm.VORPS(more, found, found)
			case i+2 < len(accs):
				asm.KORW(more, found, found)
			}
		}
		if m.avx512() {
			asm.KORTESTW(more, found)
		} else {
			asm.VTESTPS(found, found)
		}
		m.detour("nan", asm.JNE, func() { replace(accs) })
	}
}

func finishField(name string) operand.Mem { return reducerField("floatFinish+floatFinish_" + name) }

// floatOperand returns a new register with the Reducer's divisor or factor in every lane.
func (m *machine) floatOperand(size int) vector {
	v := m.broadcast(finishField("operand"))
	if x := low(v, 16); size == 4 {
		asm.VCVTSD2SS(x, x, x)
		asm.VBROADCASTSS(x, v)
	}
	return v
}

// floatDivide divides by the Reducer's divisor, or multiplies if it has a reciprocal.
func (m *machine) floatDivide(size int) step {
	divisor, reciprocal := m.floatOperand(size), m.allocate()
	asm.VBROADCASTSS(finishField("reciprocal"), reciprocal)
	if size == 8 {
		asm.VCVTPS2PD(low(reciprocal, m.bytes/2), reciprocal)
	}
	return func(accs []vector) {
		divide, done := m.newLabel("divide"), m.newLabel("divided")
		asm.CMPL(finishField("reciprocal"), operand.U8(0))
		asm.JEQ(divide)
		for _, acc := range accs {
			floatMultiply(size)(reciprocal, acc, acc)
		}
		asm.JMP(done)
		asm.Label(string(divide))
		for _, acc := range accs {
			bySize{4: asm.VDIVPS, 8: asm.VDIVPD}[size](divisor, acc, acc)
		}
		asm.Label(string(done))
	}
}

func (m *machine) widenBFloat16(scaled bool) func(operand.Op, vector) {
	spread := m.spreadWords()
	if !scaled {
		return spread
	}
	scale := m.allocate()
	asm.VBROADCASTSS(finishField("scale"), scale)
	return func(src operand.Op, dst vector) {
		spread(src, dst)
		asm.VMULPS(scale, dst, dst)
	}
}

// spreadWords moves 16-bit words to the upper halves of zeroed 32-bit lanes, in one shuffle.
func (m *machine) spreadWords() func(operand.Op, vector) {
	if m.avx512() {
		order := m.table(func(i int) int { return i / 2 })
		asm.KMOVD(intern(0xaaaaaaaa), reg.K4)
		return func(src operand.Op, dst vector) {
			inRegister(src, low(dst, 32))
			asm.VPERMW_Z(dst, order, reg.K4, dst)
		}
	}
	order := m.table(func(i int) int {
		if i%2 == 0 {
			return 0x8080 // zero
		}
		return wordShuffle(i / 2)
	})
	return func(src operand.Op, dst vector) {
		if operand.IsMem(src) {
			asm.VBROADCASTI128(src, dst)
		}
		asm.VPSHUFB(order, dst, dst)
	}
}

// wordShuffle returns the two indices with which VPSHUFB picks a 16-bit word.
func wordShuffle(word int) int { return 2*word | (2*word+1)<<8 }

// narrowBFloat16 rounds with integers: VCVTNEPS2BF16 would flush denormals.
func (m *machine) narrowBFloat16() step {
	canonical := m.replaceNaN(4, 0x7fff0000) // rounding does not carry out of this one
	one, belowHalf := m.constant(4, 1), m.constant(4, 0x7fff)
	upperWords := m.table(func(i int) int {
		if m.avx512() {
			return 2*i + 1
		}
		return wordShuffle(i%4*2 + 1)
	})
	return canonical.then(each(func(acc vector) {
		odd := m.temps[0]
		asm.VPSRLD(operand.U8(16), acc, odd)
		asm.VANDPS(one, odd, odd)
		asm.VPADDD(belowHalf, acc, acc)
		asm.VPADDD(odd, acc, acc)
		if m.avx512() {
			asm.VPERMW(acc, upperWords, acc)
			return
		}
		asm.VPSHUFB(upperWords, acc, acc)
		asm.VPERMQ(operand.U8(0b10_00), acc, acc)
	}))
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
		k.leave = k.leave.then(canonical)
	}
	return k
}

// shortExtreme is min or max of 8- or 16-bit floats, compared as signed keys.
// Inverting the magnitude of negative numbers puts them in order, with NaNs at
// both ends. An offset then wraps the NaNs of the losing end round to the winning one.
func (m *machine) shortExtreme(e element, op string) kernel {
	size, nansPerSign := e.size, uint64(1)<<e.fraction-1
	if e.e4m3() {
		nansPerSign = 1
	}
	offset := m.constant(size, nansPerSign)
	nan, lastNumber := m.constant(size, signBit(size)-1), m.constant(size, signBit(size)-1-nansPerSign)
	wrap, unwrap := bySize{1: asm.VPADDB, 2: asm.VPADDW}[size], bySize{1: asm.VPSUBB, 2: asm.VPSUBW}[size]
	greater := bySize{1: asm.VPCMPGTB, 2: asm.VPCMPGTW}[size]
	if op == "max" {
		wrap, unwrap = unwrap, wrap
	}
	invertNegative := func(x operand.Op, dst vector) {
		flips := m.temps[0]
		if size == 1 { // bytes have no shift, but a shuffle gives 0 for a negative index
			asm.VPSHUFB(x, nan, flips)
			asm.VXORPS(nan, flips, flips)
		} else {
			asm.VPSRAW(operand.U8(15), x, flips)
			asm.VANDPS(nan, flips, flips)
		}
		asm.VXORPS(flips, x, dst)
	}
	return kernel{
		size: size, accSize: size,
		enter: func(src operand.Op, dst vector) {
			invertNegative(inRegister(src, dst), dst)
			wrap(offset, dst, dst)
		},
		combine: binary(extreme(op, size, true)),
		leave: each(func(acc vector) {
			magnitude := m.temps[1]
			unwrap(offset, acc, acc)
			invertNegative(acc, acc)
			asm.VANDPS(nan, acc, magnitude)
			m.replaceWhere(size, acc, nan, func(isNaN operand.Op) { greater(lastNumber, magnitude, isNaN) })
		}),
	}
}
