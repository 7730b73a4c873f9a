package plan

import "slices"

// Direct returns a rank's share of the hierarchical all-reduce that sends only
// the element type between hosts, at the price of narrowing twice.
//
// A shard has a block for each host. On every host the shard's owner finishes
// the host's inputs, and sends each block of that to the owner on the block's
// host, whose own waits in its Output. That owner joins them in host order, and
// sends the result to the other owners. Each spreads it inside its host.
//
// It returns nil if the hierarchy lacks the rank, or has only one host.
func (h *Hierarchy) Direct(rank int) *Plan {
	hosts := len(h.hosts)
	if rank < 0 || rank >= len(h.hostOf) || hosts == 1 {
		return nil
	}
	var links [][2]int
	hops := 2
	for a := range hosts {
		hops = max(hops, 2+2*h.LocalHops(a))
		for b := range a {
			links = append(links, [2]int{a, b})
		}
	}
	host := h.hostOf[rank]
	me := slices.Index(h.hosts[host], rank)
	locals := slices.Concat(h.hosts[host][me+1:], h.hosts[host][:me])
	turns, rounds, phases := h.takeTurns(links)

	// Ticks are as in a [composer]. A message between hosts is read one round
	// after it is written, and a queue gets two in a round.
	places := 2 * hosts
	table := Timetable{Period: 2 * phases * rounds * places}
	for shard, owners := range h.owners {
		turn, owner := turns[shard], owners[host]
		for place, step := range h.directSteps(shard, host, locals) {
			tick := 2*(phases*(place+(turn.round+step.Lag)*places)+turn.phase) + 1
			switch {
			case owner == rank:
				table.Add(tick, 0, step)
			case place < hosts:
				table.Add(tick-1, 0, Fold(step.Block, Fan{}, owner))
			default:
				table.Add(tick+1, 1, Spread(step.Block, owner, Fan{}))
			}
		}
	}
	return &Plan{Name: "HierDirect", Blocks: len(h.owners) * hosts, Hops: hops, Channels: []Channel{table.Channel()}}
}

// directSteps returns what a shard's owner on a host does: for each host a step
// that reads inputs, and then for each host a step that writes outputs. Each
// host starts with the next, so that they never all turn to the same one.
func (h *Hierarchy) directSteps(shard, host int, locals []int) []Step {
	owners, first := h.owners[shard], shard*len(h.hosts)
	others, own := peersAfter(host, len(h.hosts)), first+host
	inside, everyone := Fan{Ends: locals}, Fan{}
	var steps []Step
	for _, other := range others {
		steps = append(steps, Step{Kind: Reduce, Block: first + other, Srcs: inside.sources(first + other), Dsts: []Operand{{Peer: owners[other]}}})
		everyone.Add(owners[other], h.LocalHops(other) == 0)
	}
	everyone.Ends = append(everyone.Ends, locals...)
	results := appendPeers(nil, owners, NoBuffer, 0)
	results[host] = Operand{Local, Output, own}
	steps = append(steps,
		Finish(own, inside, Fan{}),
		Step{Kind: Reduce, Joins: true, Block: own, Lag: 1, Srcs: results, Dsts: everyone.destinations(own)})
	for _, other := range slices.Backward(others) {
		step := Spread(first+other, owners[other], inside)
		step.Lag = 2
		steps = append(steps, step)
	}
	return steps
}
