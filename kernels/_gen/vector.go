package main

import (
	"slices"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

type (
	// An instruction takes its operands in Go's order: sources, then destination.
	instruction = func(...operand.Op)
	// bySize picks an instruction by the bytes in a lane.
	bySize = map[int]instruction
	vector = reg.Physical
)

var vectors = [...]vector{
	reg.Z0, reg.Z1, reg.Z2, reg.Z3, reg.Z4, reg.Z5, reg.Z6, reg.Z7,
	reg.Z8, reg.Z9, reg.Z10, reg.Z11, reg.Z12, reg.Z13, reg.Z14, reg.Z15,
}

// low returns the narrowest part of v that holds so many bytes.
func low(v vector, bytes int) vector {
	spec := reg.S128
	switch bytes {
	case 32:
		spec = reg.S256
	case 64:
		spec = reg.S512
	}
	return reg.LookupID(v.ID(), spec)
}

// constants are the 64-bit patterns that kernels broadcast.
var constants []uint64

func emitConstants() {
	asm.StaticGlobal("constants")
	asm.DataAttributes(attr.RODATA | attr.NOPTR)
	for _, c := range constants {
		asm.AppendDatum(operand.U64(c))
	}
}

// A machine hands out one kernel's vector registers, and hides where the tiers differ.
type machine struct {
	tier
	used  int
	temps [4]vector // free between any two of a kernel's operations
}

func newMachine(t tier) *machine {
	m := &machine{tier: t}
	for i := range m.temps {
		m.temps[i] = m.allocate()
	}
	return m
}

func (m *machine) avx512() bool { return m.bytes == 64 }

func (m *machine) allocate() vector {
	m.used++
	return low(vectors[m.used-1], m.bytes)
}

// broadcast returns a new register with the 8 bytes at src in every lane.
func (m *machine) broadcast(src operand.Mem) vector {
	v := m.allocate()
	asm.VPBROADCASTQ(src, v)
	return v
}

// constant returns a new register with value in every lane of the given size.
func (m *machine) constant(size int, value uint64) vector {
	for ; size < 8; size *= 2 {
		value |= value << (8 * size)
	}
	if !slices.Contains(constants, value) {
		constants = append(constants, value)
	}
	return m.broadcast(static("constants").Offset(8 * slices.Index(constants, value)))
}

// replaceWhere sets the lanes of x for which compare holds to those of value.
// It hands compare the register for its result, and may overwrite temps[0].
func (m *machine) replaceWhere(size int, x, value vector, compare func(result operand.Op)) {
	if m.avx512() {
		compare(reg.K2)
		maskedMove(size)(value, reg.K2, x)
		return
	}
	compare(m.temps[0])
	asm.VPBLENDVB(m.temps[0], value, x, x)
}

func maskedMove(size int) instruction {
	return bySize{1: asm.VMOVDQU8, 2: asm.VMOVDQU16, 4: asm.VMOVDQU32, 8: asm.VMOVDQU64}[size]
}

func zeroingMove(size int) func(src, mask, dst operand.Op) {
	return map[int]func(_, _, _ operand.Op){
		1: asm.VMOVDQU8_Z, 2: asm.VMOVDQU16_Z, 4: asm.VMOVDQU32_Z, 8: asm.VMOVDQU64_Z,
	}[size]
}

// inRegister returns x itself if it is a register, or else loads it into spare.
func inRegister(x operand.Op, spare vector) operand.Op {
	if operand.IsMem(x) {
		asm.VMOVUPS(x, spare)
		return spare
	}
	return x
}

// storeLow stores the first bytes of v.
func storeLow(v vector, bytes int, dst operand.Mem) {
	v = low(v, bytes)
	switch bytes {
	case 1:
		asm.VPEXTRB(operand.U8(0), v, dst)
	case 2:
		asm.VPEXTRW(operand.U8(0), v, dst)
	case 4:
		asm.VMOVSS(v, dst)
	case 8:
		asm.VMOVSD(v, dst)
	default:
		asm.VMOVUPS(v, dst)
	}
}

// signBit returns the highest bit of a lane of the given size.
func signBit(size int) uint64 { return 1 << (8*size - 1) }
