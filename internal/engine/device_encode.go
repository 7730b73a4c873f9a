package engine

import (
	"slices"

	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
)

// encode returns a plan's code, the distance between its channels, and the
// most operands that a kernel binds at once: a wave's, or with lines a round's.
func encode(p *plan.Plan, row func(peer int) int, lines bool) (code []byte, stride, widest int) {
	var programs [][]byte
	for _, channel := range p.Channels {
		if lines { // the order in which one chunk meets the steps
			channel = slices.SortedStableFunc(slices.Values(channel), func(a, b plan.Step) int { return a.Lag - b.Lag })
		}
		programs = append(programs, encodeChannel(channel, row))
		stride = max(stride, (len(programs[len(programs)-1])+15)&^15)
		bound := 0
		for i, end := range channel.Waves() {
			bound += len(channel[i].Srcs) + len(channel[i].Dsts)
			if widest = max(widest, bound); !lines && end == i+1 {
				bound = 0
			}
		}
	}
	code = make([]byte, stride*len(programs))
	for i, program := range programs {
		copy(code[i*stride:], program)
	}
	return code, stride, widest
}

func encodeChannel(channel plan.Channel, row func(peer int) int) []byte {
	var steps []gpu.Step
	var operands []gpu.Operand
	type queue struct {
		link     int32
		outgoing uint8
	}
	messages := map[queue]uint8{}
	first := 0 // of the wave
	for index, end := range channel.Waves() {
		s := channel[index]
		steps = append(steps, gpu.Step{
			Kind: uint16(s.Kind), Lag: uint32(s.Lag), FirstOperand: uint32(len(operands)),
			Srcs: uint32(len(s.Srcs)), Dsts: uint32(len(s.Dsts)), Wide: uint32(s.Wide),
			Partial: uint8(word(s.Partial)), Joins: uint8(word(s.Joins)), Wave: uint16(end - index),
		})
		for i, o := range slices.Concat(s.Srcs, s.Dsts) {
			q := queue{-1, uint8(word(i >= len(s.Srcs)))}
			if o.Peer != plan.Local {
				q.link = int32(row(o.Peer))
			}
			// A NIC may take the message straight from the local chunk, or put it there.
			if s.Kind == plan.Lend && o.Buffer == plan.NoBuffer {
				o.Block = s.Srcs[0].Block
			} else if s.Kind == plan.Land && o.Buffer == plan.NoBuffer {
				o.Block = s.Dsts[0].Block
			}
			operands = append(operands, gpu.Operand{
				Link: q.link, Block: uint32(o.Block), StepBlock: uint32(s.Block), Buffer: uint8(o.Buffer), Outgoing: q.outgoing, Ordinal: messages[q],
			})
			if messages[q]++; o.Peer != plan.Local && i < len(s.Srcs) {
				steps[first].Heeded = uint16(len(operands) - int(steps[first].FirstOperand))
			}
		}
		if end == index+1 {
			first = end
		}
	}
	for i, o := range operands {
		operands[i].PerRound = messages[queue{o.Link, o.Outgoing}]
	}
	mergedFirst, mergedEnd := merged(channel)
	var links []gpu.Partner
	for _, p := range partners(channel) {
		links = append(links, gpu.Partner{Link: uint32(row(p.peer)), Lends: mask(p.lends), Borrows: mask(p.borrows)})
	}
	head := []gpu.Program{{
		Steps: uint32(len(steps)), Operands: uint32(len(operands)), Partners: uint32(len(links)),
		MaxLag: uint32(channel.MaxLag()), MergedFirst: uint32(mergedFirst), MergedEnd: uint32(mergedEnd),
	}}
	return slices.Concat(hostmem.AsBytes(head), hostmem.AsBytes(steps), hostmem.AsBytes(operands), hostmem.AsBytes(links))
}

// merged returns the steps that remain with all buffers exposed, if they are
// adjacent, send no message, and write different blocks and read none of Output. Otherwise end is 0.
func merged(channel plan.Channel) (first, end int) {
	used := map[plan.Operand]bool{}
	for i, s := range channel {
		if s.Kind == plan.Lend || s.Kind == plan.Land {
			continue
		}
		if end == 0 {
			first, end = i, i
		}
		if i != end || used[s.Dsts[0]] || slices.ContainsFunc(s.Srcs, func(o plan.Operand) bool { return o.Buffer == plan.Output }) ||
			slices.ContainsFunc(slices.Concat(s.Srcs, s.Dsts), func(o plan.Operand) bool { return !lends(s, o) }) {
			return 0, 0
		}
		used[s.Dsts[0]], end = true, i+1
	}
	return first, end
}

func word(b bool) uint32 {
	if b {
		return 1
	}
	return 0
}

func mask(buffers [3]bool) uint16 {
	return uint16(word(buffers[plan.Input])<<plan.Input | word(buffers[plan.Output])<<plan.Output)
}
