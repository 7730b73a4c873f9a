package plan

import "slices"

// The direct forms of Broadcast and Reduce. Each builder returns a rank's share,
// or nil unless the job has the rank and the root.

// Push is the broadcast in which the root writes to everyone in one step.
func Push(rank, size, root int) *Plan {
	return star("Push", rank, size, root, func(peers []int) Channel {
		if rank == root {
			return Channel{Source(0, 0, Fan{Ends: peers})}
		}
		return Channel{Spread(0, root, Fan{})}
	})
}

// Pull is the broadcast in which everyone reads the root's input.
func Pull(rank, size, root int) *Plan {
	return star("Pull", rank, size, root, func(peers []int) Channel {
		if rank != root {
			return Channel{copyStep(0, 0, Operand{root, Input, 0}, Operand{Local, Output, 0})}
		}
		var steps Channel
		for _, peer := range peers {
			steps = append(steps, Fold(0, Fan{}, peer))
		}
		return append(steps, keep(0, 0))
	})
}

// Collect is the reduce in which the root combines all inputs, in rank order.
func Collect(rank, size, root int) *Plan {
	return star("OneShot", rank, size, root, func([]int) Channel {
		if rank != root {
			return Channel{Fold(0, Fan{}, root)}
		}
		return Channel{{Kind: Reduce, Srcs: inRankOrder(rank, size, Input, 0), Dsts: []Operand{{Local, Output, 0}}}}
	})
}

// star returns a plan of one block and one hop.
func star(name string, rank, size, root int, steps func(peers []int) Channel) *Plan {
	if !within(size, rank, root) {
		return nil
	}
	if size == 1 {
		return Alone(name)
	}
	return &Plan{Name: name, Blocks: 1, Hops: 1, Channels: []Channel{steps(peersAfter(rank, size))}}
}

// Shards says which ranks each work on an equal part of a rooted collective.
type Shards bool

const (
	// AmongOthers spares the root, whose links then carry the buffer just once.
	AmongOthers Shards = false
	// AmongAll puts every rank to work, which suits few ranks that share memory.
	AmongAll Shards = true
)

// owners lists the ranks that have a block. The root's is the last.
func (s Shards) owners(size, root int) []int {
	if s == AmongAll {
		return append(peersAfter(root, size), root)
	}
	return peersAfter(root, size)
}

// plan gives steps the rank's own block, or -1, and the other blocks in the order
// that keeps ranks from all turning to the same peer.
func (s Shards) plan(rank, size, root, hops int, steps func(owners []int, own int, others []int) Channel) *Plan {
	name := "Relayed"
	if s == AmongAll {
		name = "TwoShot"
	}
	if !within(size, rank, root) {
		return nil
	}
	if size == 1 {
		return Alone(name)
	}
	owners := s.owners(size, root)
	own := slices.Index(owners, rank)
	others := peersAfter(own, len(owners))
	if own < 0 {
		others = append(others, len(owners)-1)
	}
	return &Plan{Name: name, Blocks: len(owners), Hops: hops, Channels: []Channel{steps(owners, own, others)}}
}

// Broadcast has each owner fetch its block from the root and hand it to everyone else.
func (s Shards) Broadcast(rank, size, root int) *Plan {
	return s.plan(rank, size, root, min(2, size-1), func(owners []int, own int, others []int) (steps Channel) {
		receivers := Fan{Ends: slices.DeleteFunc(peersAfter(rank, size), func(peer int) bool { return peer == root })}
		if rank != root {
			steps = Channel{copyStep(own, 1, Operand{root, Input, own}, receivers.destinations(own)...)}
			for _, block := range others {
				steps = append(steps, Spread(block, owners[block], Fan{}).lagging(2))
			}
			return steps
		}
		for _, block := range others {
			steps = append(steps, Fold(block, Fan{}, owners[block]))
		}
		if own >= 0 {
			steps = append(steps, Source(own, own, receivers).lagging(1))
		}
		for _, block := range others {
			steps = append(steps, keep(block, 1))
		}
		return steps
	})
}

// Reduce has each owner combine its block of all inputs, in rank order, into
// the root's output.
func (s Shards) Reduce(rank, size, root int) *Plan {
	return s.plan(rank, size, root, 2, func(owners []int, own int, others []int) (steps Channel) {
		for _, block := range others {
			steps = append(steps, Fold(block, Fan{}, owners[block]))
		}
		dst := Operand{root, Output, own}
		if rank == root {
			dst.Peer = Local
		}
		if own >= 0 {
			steps = append(steps, Step{Kind: Reduce, Block: own, Lag: 1, Srcs: inRankOrder(rank, size, Input, own), Dsts: []Operand{dst}})
		}
		if rank == root {
			for _, block := range others {
				steps = append(steps, Spread(block, owners[block], Fan{}).lagging(2))
			}
		}
		return steps
	})
}

// Limb is a rank's place in a tree that hangs from the root of a collective.
type Limb struct {
	Depth    int // 0 at the root
	Parent   int // unless at the root
	Children Fan
}

// Step returns the rank's one step for a block of a Broadcast or a Reduce.
func (l Limb) Step(c Collective, block int) Step {
	switch {
	case c == Broadcast && l.Depth == 0:
		return Source(block, block, l.Children)
	case c == Broadcast:
		return Spread(block, l.Parent, l.Children)
	case l.Depth == 0:
		return Finish(block, l.Children, Fan{})
	}
	return Fold(block, l.Children, l.Parent)
}
