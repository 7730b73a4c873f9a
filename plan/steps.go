package plan

import "slices"

// Fan lists the peers on one side of a step.
type Fan struct {
	// Relays do work of their own on the chunk: they send partial results, or
	// pass the finished result on.
	Relays []int
	// Ends only lend their input, or only land the result.
	Ends []int
}

// Add puts a peer among the ends or the relays.
func (f *Fan) Add(peer int, end bool) {
	if end {
		f.Ends = append(f.Ends, peer)
	} else {
		f.Relays = append(f.Relays, peer)
	}
}

func (f Fan) size() int { return len(f.Relays) + len(f.Ends) }

// sources puts the relays first, as wide operands must lead.
func (f Fan) sources(block int) []Operand {
	srcs := appendPeers(make([]Operand, 0, f.size()+1), f.Relays, NoBuffer, 0)
	srcs = append(srcs, Operand{Local, Input, block})
	return appendPeers(srcs, f.Ends, Input, block)
}

func (f Fan) destinations(block int) []Operand {
	dsts := append(make([]Operand, 0, f.size()+1), Operand{Local, Output, block})
	return appendPeers(appendPeers(dsts, f.Relays, NoBuffer, 0), f.Ends, Output, block)
}

func appendPeers(operands []Operand, peers []int, buffer Buffer, block int) []Operand {
	for _, peer := range peers {
		operands = append(operands, Operand{peer, buffer, block})
	}
	return operands
}

// Fold returns the step that adds the rank's input to what comes in and sends
// the partial result to a peer. If nothing comes in, that is a [Lend].
func Fold(block int, in Fan, to int) Step {
	step := Step{Kind: Lend, Block: block, Srcs: in.sources(block), Dsts: []Operand{{Peer: to}}}
	if in.size() > 0 {
		step.Kind, step.Wide, step.Partial = Reduce, len(in.Relays), true
	}
	return step
}

// Finish returns the step that adds the rank's input to what comes in, keeps
// the finished result and sends it out.
func Finish(block int, in, out Fan) Step {
	return Step{Kind: Reduce, Block: block, Srcs: in.sources(block), Dsts: out.destinations(block), Wide: len(in.Relays)}
}

// Spread returns the step that keeps the finished result from a peer and sends
// it out. If nothing goes out, that is a [Land].
func Spread(block, from int, out Fan) Step {
	step := Step{Kind: Land, Block: block, Srcs: []Operand{{Peer: from}}, Dsts: out.destinations(block)}
	if out.size() > 0 {
		step.Kind = Copy
	}
	return step
}

// Source returns the step that starts a block on its way: it copies a block of
// the rank's input to its output, and sends it out.
func Source(block, inputBlock int, out Fan) Step {
	return copyStep(block, 0, Operand{Local, Input, inputBlock}, out.destinations(block)...)
}

// Alone returns any collective of a job of one rank: a copy.
func Alone(name string) *Plan {
	return &Plan{Name: name, Blocks: 1, Channels: []Channel{{keep(0, 0)}}}
}

// Peers returns, sorted, the ranks that the plan sends to or receives from.
func (p *Plan) Peers() []int {
	var peers []int
	seen := map[int]bool{Local: true}
	note := func(operands []Operand) {
		for _, o := range operands {
			if !seen[o.Peer] {
				seen[o.Peer] = true
				peers = append(peers, o.Peer)
			}
		}
	}
	for _, channel := range p.Channels {
		for i := range channel {
			note(channel[i].Srcs)
			note(channel[i].Dsts)
		}
	}
	slices.Sort(peers)
	return peers
}
