package plan

// Parts returns a rank's share of the direct form of a [Collective.Parted]
// collective, in which each part goes straight to where it is wanted. Where all
// buffers are exposed, one step remains, or for AllToAll one for each part.
// The root's peers do its copying, as there are more of them.
//
// It returns nil for another collective, or unless the job has the rank and the root.
func Parts(c Collective, rank, size, root int) *Plan {
	const name = "Direct"
	if !c.Parted() || !within(size, rank, root) {
		return nil
	}
	if size == 1 {
		return Alone(name)
	}
	var steps Channel
	switch peers := peersAfter(rank, size); c {
	case AllGather:
		steps = append(steps, copyStep(rank, 0, Operand{Local, Input, 0}, Fan{Ends: peers}.destinations(rank)...))
		steps = appendLands(steps, peers, 1)
	case ReduceScatter:
		steps = append(appendLends(steps, peers), Step{
			Kind: Reduce, Block: rank, Lag: 1, Srcs: inRankOrder(rank, size, Input, rank), Dsts: []Operand{{Local, Output, 0}},
		})
	case AllToAll:
		steps = append(appendLends(steps, peers), keep(rank, 1))
		for i := range peers { // in the order in which they lend to this rank
			peer := peers[len(peers)-1-i]
			steps = append(steps, copyStep(peer, 1, Operand{peer, Input, rank}, Operand{Local, Output, peer}))
		}
	case Gather:
		if rank == root {
			steps = appendLands(Channel{copyStep(rank, 0, Operand{Local, Input, 0}, Operand{Local, Output, rank})}, peers, 0)
		} else {
			steps = Channel{copyStep(rank, 0, Operand{Local, Input, 0}, Operand{root, Output, rank})}
		}
	default:
		from := root
		if rank == root {
			steps, from = appendLends(steps, peers), Local
		}
		steps = append(steps, copyStep(rank, 0, Operand{from, Input, rank}, Operand{Local, Output, 0}))
	}
	return &Plan{Name: name, Blocks: size, Hops: 1, Channels: []Channel{steps}}
}

func within(size, rank, root int) bool { return min(rank, root) >= 0 && max(rank, root) < size }

func copyStep(block, lag int, src Operand, dsts ...Operand) Step {
	return Step{Kind: Copy, Block: block, Lag: lag, Srcs: []Operand{src}, Dsts: dsts}
}

// keep copies a block of the rank's Input to its Output.
func keep(block, lag int) Step {
	return copyStep(block, lag, Operand{Local, Input, block}, Operand{Local, Output, block})
}

// appendLends lends each peer the block of its number.
func appendLends(steps Channel, peers []int) Channel {
	for _, peer := range peers {
		steps = append(steps, Fold(peer, Fan{}, peer))
	}
	return steps
}

// appendLands lands from each peer the block of its number.
func appendLands(steps Channel, peers []int, lag int) Channel {
	for _, peer := range peers {
		steps = append(steps, Spread(peer, peer, Fan{}).lagging(lag))
	}
	return steps
}

func (s Step) lagging(lag int) Step {
	s.Lag = lag
	return s
}
