package plan

// OneShot returns a rank's share of the all-reduce in which every rank sends
// its whole input to every other and reduces all inputs itself, in rank order.
// It takes one hop, so it suits small buffers. The input is copied, not lent:
// in place, a rank overwrites it while slower peers still need it.
//
// It returns nil unless 0 <= rank < size.
func OneShot(rank, size int) *Plan {
	const name = "OneShot"
	if rank < 0 || rank >= size {
		return nil
	}
	if size == 1 {
		return Alone(name)
	}
	return &Plan{Name: name, Blocks: 1, Hops: 1, Channels: []Channel{{
		{Kind: Copy, Srcs: []Operand{{Local, Input, 0}}, Dsts: appendPeers(nil, peersAfter(rank, size), NoBuffer, 0)},
		{Kind: Reduce, Srcs: inRankOrder(rank, size, NoBuffer, 0), Dsts: []Operand{{Local, Output, 0}}},
	}}}
}

// TwoShot returns a rank's share of the all-reduce in which rank r reduces
// block r of all inputs, in rank order, and hands the result to everyone. Where
// all buffers are exposed, that one step is all that remains.
//
// It returns nil unless 0 <= rank < size.
func TwoShot(rank, size int) *Plan {
	const name = "TwoShot"
	if rank < 0 || rank >= size {
		return nil
	}
	if size == 1 {
		return Alone(name)
	}
	peers := peersAfter(rank, size)
	steps := appendLends(make(Channel, 0, 2*size-1), peers)
	steps = append(steps, Step{
		Kind: Reduce, Block: rank, Lag: 1,
		Srcs: inRankOrder(rank, size, Input, rank), Dsts: Fan{Ends: peers}.destinations(rank),
	})
	steps = appendLands(steps, peers, 2)
	return &Plan{Name: name, Blocks: size, Hops: 2, Channels: []Channel{steps}}
}

// peersAfter lists the other ranks from rank+1 round to rank-1, so that ranks
// which walk their lists in step never all turn to the same peer.
func peersAfter(rank, size int) []int {
	peers := make([]int, size-1)
	for i := range peers {
		peers[i] = (rank + 1 + i) % size
	}
	return peers
}

// inRankOrder lists all ranks' inputs; lent is what the messages name.
func inRankOrder(rank, size int, lent Buffer, block int) []Operand {
	srcs := make([]Operand, size)
	for peer := range srcs {
		srcs[peer] = Operand{peer, lent, block}
	}
	srcs[rank] = Operand{Local, Input, block}
	return srcs
}
