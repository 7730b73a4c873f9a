package main

import (
	"fmt"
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
	// A step emits an operation on all of a round's accumulators.
	step func(accs []vector)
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

// constants are the read-only words that kernels load.
var constants []uint64

func emitConstants() {
	asm.StaticGlobal("constants")
	asm.DataAttributes(attr.RODATA | attr.NOPTR)
	for _, c := range constants {
		asm.AppendDatum(operand.U64(c))
	}
}

// A machine hands out one kernel's vector registers and labels, and hides where the tiers differ.
type machine struct {
	tier
	used   int
	temps  [4]vector // free between any two of a kernel's operations
	labels int
	cold   []func() // emit what lies after the function's return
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
	return m.broadcast(repeated(size, value))
}

// repeated returns a constant word with value in every lane of the given size.
func repeated(size int, value uint64) operand.Mem { return intern(fillWord(size, value)) }

// inMemory is constant, for a kernel that is short of registers.
func (m *machine) inMemory(size int, value uint64) operand.Mem {
	return intern(slices.Repeat([]uint64{fillWord(size, value)}, m.bytes/8)...)
}

func fillWord(size int, value uint64) uint64 {
	for ; size < 8; size *= 2 {
		value |= value << (8 * size)
	}
	return value
}

// table returns a new register of 16-bit lanes, each set to lane of its position.
func (m *machine) table(lane func(int) int) vector {
	words := make([]uint64, m.bytes/8)
	for i := range m.bytes / 2 {
		words[i/4] |= uint64(lane(i)) << (i % 4 * 16)
	}
	v := m.allocate()
	asm.VMOVUPS(intern(words...), v)
	return v
}

// intern returns where words lie among the constants, adding them if need be.
func intern(words ...uint64) operand.Mem {
	for i := range len(constants) - len(words) + 1 {
		if slices.Equal(constants[i:i+len(words)], words) {
			return static("constants").Offset(8 * i)
		}
	}
	constants = append(constants, words...)
	return intern(words...)
}

// newLabel returns a label that the kernel does not have yet.
func (m *machine) newLabel(name string) operand.LabelRef {
	m.labels++
	return operand.LabelRef(fmt.Sprint(name, m.labels))
}

// detour takes the branch to code that lies out of the way, and then comes back.
func (m *machine) detour(name string, branch func(operand.Op), emit func()) {
	there, back := m.newLabel(name), m.newLabel("back")
	branch(there)
	asm.Label(string(back))
	m.cold = append(m.cold, func() {
		asm.Label(string(there))
		emit()
		asm.JMP(back)
	})
}

// each makes a step of an operation on one vector.
func each(emit func(vector)) step {
	return func(accs []vector) {
		for _, acc := range accs {
			emit(acc)
		}
	}
}

// then makes a step of two.
func (first step) then(second step) step {
	return func(accs []vector) {
		first(accs)
		second(accs)
	}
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
