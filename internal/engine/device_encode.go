package engine

import (
	"slices"

	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
)

// encode returns a plan's code, the distance between its channels, and the
// number of operands of its widest step.
func encode(p *plan.Plan, set *linkSet) (code []byte, stride, widest int) {
	var programs [][]byte
	for _, channel := range p.Channels {
		programs = append(programs, encodeChannel(channel, set))
		stride = max(stride, (len(programs[len(programs)-1])+15)&^15)
		for _, step := range channel {
			widest = max(widest, len(step.Srcs)+len(step.Dsts))
		}
	}
	code = make([]byte, stride*len(programs))
	for i, program := range programs {
		copy(code[i*stride:], program)
	}
	return code, stride, widest
}

func encodeChannel(channel plan.Channel, set *linkSet) []byte {
	var steps []gpu.Step
	var operands []gpu.Operand
	for _, s := range channel {
		steps = append(steps, gpu.Step{
			Kind: uint32(s.Kind), Block: uint32(s.Block), Lag: uint32(s.Lag), FirstOperand: uint32(len(operands)),
			Srcs: uint32(len(s.Srcs)), Dsts: uint32(len(s.Dsts)), Wide: uint32(s.Wide), Partial: word(s.Partial),
		})
		for _, o := range slices.Concat(s.Srcs, s.Dsts) {
			link := -1
			if o.Peer != plan.Local {
				link = set.byID[o.Peer].index
			}
			operands = append(operands, gpu.Operand{Link: int32(link), Buffer: uint32(o.Buffer), Block: uint32(o.Block)})
		}
	}
	var links []uint32
	for _, peer := range partners(channel) {
		links = append(links, uint32(set.byID[peer].index))
	}
	head := []gpu.Program{{
		Steps: uint32(len(steps)), Operands: uint32(len(operands)), Partners: uint32(len(links)),
		MaxLag: uint32(channel.MaxLag()), Mergeable: word(mergeable(channel)),
	}}
	return slices.Concat(hostmem.AsBytes(head), hostmem.AsBytes(steps), hostmem.AsBytes(operands), hostmem.AsBytes(links))
}

// mergeable reports whether, with all buffers exposed, the steps that remain
// send no message and work on different blocks.
func mergeable(channel plan.Channel) bool {
	used := map[int]bool{}
	for _, s := range channel {
		if s.Kind == plan.Lend || s.Kind == plan.Land {
			continue
		}
		if used[s.Block] || slices.ContainsFunc(slices.Concat(s.Srcs, s.Dsts), func(o plan.Operand) bool { return !lends(s, o) }) {
			return false
		}
		used[s.Block] = true
	}
	return true
}

func word(b bool) uint32 {
	if b {
		return 1
	}
	return 0
}
