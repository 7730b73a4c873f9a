package main

import (
	"fmt"

	"github.com/mmcloughlin/avo/attr"
	"github.com/mmcloughlin/avo/ir"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// The general registers. Those from srcs on point into the Pass's arrays of
// slice headers.
var (
	reducer, thePass = reg.R8, reg.R9
	index, limit     = reg.RSI, reg.RDI // elements: the next to do, and the end
	buffer, scratch  = reg.RAX, reg.RCX
	cursor           = reg.RBX // the slice header of buffer
	gap              = reg.R15 // elements between the halves of a split round

	srcs, wideEnd, srcsEnd     = reg.R10, reg.RDX, reg.R11
	dsts, streamedEnd, dstsEnd = reg.R12, reg.R13, reg.R14
)

const (
	headerBytes = 24 // of a slice
	lenOffset   = 8  // in a slice header
	lineBytes   = 64 // of a cache line

	blockVectors = 4
	longVectors  = 8
)

// A kernel is what differs between one type and reduction and the next. The
// function that makes one also emits the loading of its constants.
type kernel struct {
	size, accSize int  // bytes in an element and in its accumulator
	hot           bool // worth a loop of long blocks

	// enter turns a source that is not wide into accumulators; nil if it is that
	// already. src is memory or the low part of dst.
	enter   func(src operand.Op, dst vector)
	combine func(x operand.Op, acc vector)
	// finish, if not nil, averages or scales a result that is not partial.
	finish step
	// narrow packs finished elements into the low bytes; nil if size is accSize.
	narrow step
	// leave, if not nil, readies for memory the accumulators that were not narrowed.
	leave step
}

// binary makes a combine of one instruction.
func binary(op instruction) func(operand.Op, vector) {
	return func(x operand.Op, acc vector) { op(x, acc, acc) }
}

// A shape is how many elements one round of a loop takes.
type shape string

const (
	long   shape = "long"   // longVectors whole vectors, never streamed
	block  shape = "block"  // blockVectors whole vectors
	whole  shape = "vector" // one whole vector
	masked shape = "masked" // up to one vector, as K1 says (AVX-512)
	single shape = "single" // one element (AVX2)
)

// A loop emits a kernel for one shape.
type loop struct {
	*machine
	kernel
	shape  shape
	split  bool // the second half of accs lies gap further on
	accs   []vector
	loaded vector // a source on its way to combine
}

// emitKernel writes a function that works through blocks, then through the rest.
func emitKernel(name string, t tier, e element, op string) {
	asm.Function(name)
	asm.Attributes(attr.NOSPLIT)
	l := &loop{machine: newMachine(t)}
	if e.fraction == 0 {
		l.kernel = l.integerKernel(e, op)
	} else {
		l.kernel = l.floatKernel(e, op)
	}
	l.loaded = l.temps[3] // enter and combine leave this one alone
	for len(l.accs) < blockVectors || l.hot && len(l.accs) < longVectors {
		l.accs = append(l.accs, l.allocate())
	}
	if l.widens() {
		asm.MOVQ(passField("Wide"), scratch)
		asm.CMPQ(scratch, passField("Srcs").Offset(lenOffset))
		asm.CMOVQGT(passField("Srcs").Offset(lenOffset), scratch)
		pointPast(srcs, wideEnd)
	}

	if l.hot { // long blocks are faster in the cache, and slower from DRAM
		asm.CMPQ(streamedEnd, dsts)
		asm.JNE(operand.LabelRef(long + "_end"))
		l.emitFixed(long, longVectors*l.lanes())
	}
	l.accs = l.accs[:blockVectors]
	l.emitFixed(block, len(l.accs)*l.lanes())
	l.accs = l.accs[:1]
	if l.avx512() {
		l.emitMasked()
	} else {
		l.emitFixed(whole, l.lanes())
		l.emitFixed(single, 1)
	}
	asm.VZEROUPPER()
	asm.CMPQ(streamedEnd, dsts)
	asm.JNE(operand.LabelRef("fence"))
	asm.RET()
	asm.Label("fence")
	asm.SFENCE()
	asm.RET()
	for _, emit := range l.cold {
		emit()
	}
}

func (l *loop) lanes() int   { return l.bytes / l.accSize }
func (l *loop) widens() bool { return l.size != l.accSize }

func (l *loop) ref(name string) operand.LabelRef {
	return operand.LabelRef(fmt.Sprintf("%s_%s", l.shape, name))
}

func (l *loop) label(name string) { asm.Label(string(l.ref(name))) }

// emitFixed takes stride elements a round, while that many are left.
func (l *loop) emitFixed(s shape, stride int) {
	l.shape = s
	if l.split = stride*l.size%(2*lineBytes) == 0 && len(l.accs) > 1; l.split {
		l.emitSplit(stride)
		return
	}
	compareNext := func() {
		asm.LEAQ(operand.Mem{Base: index, Disp: stride}, scratch)
		asm.CMPQ(scratch, limit)
	}
	compareNext()
	asm.JGT(l.ref("end"))
	l.label("loop")
	l.emitRound()
	asm.MOVQ(scratch, index)
	compareNext()
	asm.JLE(l.ref("loop"))
	l.label("end")
}

// emitSplit is emitFixed through both halves of the range at once. The hardware
// then prefetches two streams of each buffer, and keeps more misses in flight.
func (l *loop) emitSplit(stride int) {
	asm.MOVQ(limit, gap)
	asm.SUBQ(index, gap)
	asm.ANDQ(operand.I32(-stride), gap)
	asm.JEQ(l.ref("end"))
	asm.SHRQ(operand.U8(1), gap)
	asm.LEAQ(operand.Mem{Base: index, Index: gap, Scale: 1}, scratch)
	l.label("loop")
	l.emitRound()
	asm.ADDQ(operand.U32(stride/2), index)
	asm.CMPQ(index, scratch)
	asm.JNE(l.ref("loop"))
	asm.ADDQ(gap, index)
	l.label("end")
}

// emitMasked takes all that is left, which must be under 256 elements: BZHI
// reads one byte of the count.
func (l *loop) emitMasked() {
	l.shape, l.split = masked, false
	asm.CMPQ(index, limit)
	asm.JGE(l.ref("end"))
	l.label("loop")
	asm.MOVQ(limit, scratch)
	asm.SUBQ(index, scratch)
	asm.MOVQ(operand.U64(^uint64(0)>>(64-l.lanes())), buffer)
	asm.BZHIQ(scratch, buffer, buffer)
	asm.KMOVQ(buffer, reg.K1)
	l.emitRound()
	asm.ADDQ(operand.U8(l.lanes()), index)
	asm.CMPQ(index, limit)
	asm.JLT(l.ref("loop"))
	l.label("end")
}

// emitRound reads every source at index, then writes every destination. It
// leaves scratch alone.
func (l *loop) emitRound() {
	l.emitSources()
	if l.finish != nil || l.widens() {
		asm.CMPB(passField("Partial"), operand.U8(0))
		asm.JNE(l.ref("leave"))
	}
	if l.finish != nil {
		l.finish(l.accs)
	}
	if l.widens() {
		l.narrow(l.accs)
		l.emitStores("narrow", l.size)
		asm.JMP(l.ref("stored"))
	}
	l.label("leave")
	if l.leave != nil {
		l.leave(l.accs)
	}
	l.emitStores("store", l.accSize)
	if l.widens() {
		l.label("stored")
	}
}

func (l *loop) emitSources() {
	asm.MOVQ(srcs, cursor)
	if l.widens() {
		asm.CMPQ(cursor, wideEnd)
		asm.JGE(l.ref("first"))
		l.emitFirst(l.accSize, nil)
		l.emitOthers("wide", wideEnd, l.accSize, nil)
		asm.JMP(l.ref("others"))
		l.label("first")
	}
	l.emitFirst(l.size, l.enter)
	l.label("others")
	l.emitOthers("src", srcsEnd, l.size, l.enter)
}

// emitFirst starts the accumulators from the source at cursor.
func (l *loop) emitFirst(size int, enter func(operand.Op, vector)) {
	at := l.open(size)
	for i, acc := range l.accs {
		src := l.read(at(i), size, acc)
		if enter != nil {
			enter(src, acc)
		} else {
			inRegister(src, acc)
		}
	}
	asm.ADDQ(operand.U8(headerBytes), cursor)
}

// emitOthers combines the sources from cursor to end.
func (l *loop) emitOthers(name string, end reg.Register, size int, enter func(operand.Op, vector)) {
	asm.CMPQ(cursor, end)
	asm.JEQ(l.ref(name + "_end"))
	l.label(name)
	at := l.open(size)
	for i, acc := range l.accs {
		src := l.read(at(i), size, l.loaded)
		if enter != nil {
			enter(src, l.loaded)
			src = l.loaded
		}
		l.combine(src, acc)
	}
	l.repeatUntil(end, name)
	l.label(name + "_end")
}

// emitStores writes the accumulators' low bytes to every destination.
func (l *loop) emitStores(name string, size int) {
	bytes := size * l.lanes()
	asm.MOVQ(dsts, cursor)
	l.label(name)
	at := l.open(size)
	streams := l.shape == block && bytes*len(l.accs)%lineBytes == 0
	if streams {
		l.emitStream(name, bytes, at)
	}
	for i, acc := range l.accs {
		switch l.shape {
		case masked:
			maskedMove(size)(low(acc, bytes), reg.K1, at(i))
		case single:
			storeLow(acc, size, at(i))
		default:
			storeLow(acc, bytes, at(i))
		}
	}
	if streams {
		l.label(name + "_next")
	}
	l.repeatUntil(dstsEnd, name)
}

// emitStream diverts a streamed destination to non-temporal stores, provided
// that they fill whole cache lines.
func (l *loop) emitStream(name string, bytes int, at func(int) operand.Mem) {
	stream, cached, next, accs := l.ref(name+"_stream"), l.ref(name+"_cached"), l.ref(name+"_next"), l.accs
	asm.CMPQ(cursor, streamedEnd)
	asm.JLT(stream)
	asm.Label(string(cached))
	l.cold = append(l.cold, func() {
		asm.Label(string(stream))
		asm.TESTB(operand.U8(lineBytes-1), buffer.As8())
		asm.JNE(cached)
		for i, acc := range accs {
			asm.VMOVNTPS(low(acc, bytes), at(i))
		}
		asm.JMP(next)
	})
}

func (l *loop) repeatUntil(end reg.Register, label string) {
	asm.ADDQ(operand.U8(headerBytes), cursor)
	asm.CMPQ(cursor, end)
	asm.JNE(l.ref(label))
}

// open finds index in the buffer at cursor, and returns where each of the
// round's vectors lies.
func (l *loop) open(size int) func(int) operand.Mem {
	asm.MOVQ(operand.Mem{Base: cursor}, buffer)
	first := operand.Mem{Base: buffer, Index: index, Scale: uint8(size)}
	if len(l.accs) > 1 {
		asm.LEAQ(first, buffer)
		first = operand.Mem{Base: buffer}
	}
	split, half := l.split, len(l.accs)/2
	return func(i int) operand.Mem {
		if split && i >= half {
			return operand.Mem{Base: buffer, Index: gap, Scale: uint8(size), Disp: (i - half) * size * l.lanes()}
		}
		return first.Offset(i * size * l.lanes())
	}
}

// read returns an operand for the elements at src. Less than a whole vector is
// loaded into spare, so that no byte beyond it is touched.
func (l *loop) read(src operand.Mem, size int, spare vector) operand.Op {
	spare = low(spare, size*l.lanes())
	switch l.shape {
	case masked:
		zeroingMove(size)(src, reg.K1, spare)
	case single:
		bySize{1: asm.VPBROADCASTB, 2: asm.VPBROADCASTW, 4: asm.VPBROADCASTD, 8: asm.VPBROADCASTQ}[size](src, spare)
	default:
		return src
	}
	return spare
}

// pointPast sets end to the slice header that lies scratch headers after first.
func pointPast(first, end reg.Register) {
	asm.LEAQ(operand.Mem{Base: scratch, Index: scratch, Scale: 2}, scratch)
	asm.LEAQ(operand.Mem{Base: first, Index: scratch, Scale: headerBytes / 3}, end)
}

// jumpTo leaves the function for the address in target. avo knows only jumps to labels.
func jumpTo(target reg.Register) {
	asm.Instruction(&ir.Instruction{Opcode: "JMP", Operands: []operand.Op{target}, IsTerminal: true})
}
