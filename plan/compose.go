package plan

import "slices"

// Across is an all-reduce between hosts, for [Hierarchy.Compose].
type Across struct {
	// Name and Hops are those of the composed plan.
	Name string
	Hops int
	// Blocks is the number of blocks in one shard.
	Blocks int
	// Links lists the pairs of hosts that exchange messages, in either order.
	Links [][2]int
	// Timetable returns a host's share, made of [Fold], [Finish] and [Spread]
	// steps whose peers are hosts. Every message takes one tick. On one tick at
	// most two go to one host, two steps read Input and two write Output.
	Timetable func(host int) *Timetable
}

// Compose returns a rank's share of the hierarchical all-reduce: a direct
// reduce-scatter inside each host, an all-reduce of each shard between its
// owners, and a direct all-gather inside each host.
//
// The three are fused, so they overlap and need no scratch buffer. Where an
// owner would read its input it also reads those of its host's other ranks, and
// where it would write its output it also writes theirs. All shards share one
// channel, so that all owners are at work at once on a CPU too.
//
// It returns nil if the hierarchy lacks the rank.
func (h *Hierarchy) Compose(rank int, across Across) *Plan {
	if rank < 0 || rank >= len(h.hostOf) {
		return nil
	}
	if len(h.hostOf) == 1 {
		return Alone(across.Name)
	}
	host := h.hostOf[rank]
	ranks := h.hosts[host]
	me := slices.Index(ranks, rank)
	c := composer{Hierarchy: h, locals: slices.Concat(ranks[me+1:], ranks[:me])}

	flat := across.Timetable(host)
	for i := range flat.Slots {
		c.landOrder = max(c.landOrder, flat.Slots[i].Order+1)
	}
	turns, rounds, phases := h.takeTurns(across.Links)
	c.table.Period = 2 * phases * rounds * flat.Period
	c.table.Slots = make([]Slot, 0, len(h.owners)*(len(flat.Slots)+2))
	for i := range h.owners {
		// Each rank starts at another shard, and so with another owner.
		shard := (me + 1 + i) % len(h.owners)
		turn := turns[shard]
		for _, slot := range flat.Slots {
			slot.Tick = 2*(phases*(slot.Tick+turn.round*flat.Period)+turn.phase) + 1
			slot.Step.Block += shard * across.Blocks
			if owner := h.owners[shard][host]; owner == rank {
				c.table.Add(slot.Tick, slot.Order, c.fuse(slot.Step, h.owners[shard]))
			} else {
				c.serve(slot, owner)
			}
		}
	}
	return &Plan{
		Name: across.Name, Blocks: len(h.owners) * across.Blocks, Hops: across.Hops,
		Channels: []Channel{c.table.Channel()},
	}
}

// composer builds one rank's timetable. Owners work on odd ticks, with lends on
// the tick before and lands on the tick after. So a queue inside a host gets at
// most two messages a tick, each of which takes one tick.
type composer struct {
	*Hierarchy
	locals    []int // the host's other ranks
	landOrder int   // puts lands, which wait for peers, after lends, which peers wait for
	table     Timetable
}

// fuse turns a host's step into that of the shard's owner.
func (c *composer) fuse(step Step, owners []int) Step {
	in, out := c.fan(step.Srcs, owners), c.fan(step.Dsts, owners)
	switch {
	case !step.keepsResult():
		return Fold(step.Block, in, owners[step.Dsts[0].Peer])
	case !step.addsInput():
		return Spread(step.Block, owners[step.Srcs[0].Peer], out)
	}
	return Finish(step.Block, in, out)
}

// fan lists the owners on the operands' hosts, and the local ranks. A host that
// would only lend or land becomes a relay once it has other ranks to serve.
func (c *composer) fan(operands []Operand, owners []int) Fan {
	var fan Fan
	for _, o := range operands {
		if o.Peer != Local {
			fan.Add(owners[o.Peer], o.Buffer != NoBuffer && c.LocalHops(o.Peer) == 0)
		}
	}
	fan.Ends = append(fan.Ends, c.locals...)
	return fan
}

// serve adds the other ends of the messages between an owner's step and this rank.
func (c *composer) serve(slot Slot, owner int) {
	if slot.Step.addsInput() {
		c.table.Add(slot.Tick-1, slot.Order, Fold(slot.Step.Block, Fan{}, owner))
	}
	if slot.Step.keepsResult() {
		c.table.Add(slot.Tick+1, c.landOrder+slot.Order, Spread(slot.Step.Block, owner, Fan{}))
	}
}

// addsInput reports whether the step is a [Fold] or a [Finish].
func (s Step) addsInput() bool { return s.Kind == Lend || s.Kind == Reduce }

// keepsResult reports whether the step is a [Finish] or a [Spread].
func (s Step) keepsResult() bool { return s.Kind != Lend && !s.Partial }

// turn keeps a shard from overfilling queues that it shares with others.
type turn struct {
	// round separates shards that share a queue between hosts: they follow each
	// other a period apart, as chunks do.
	round int
	// phase separates the shards of a round that share an owner, and so its
	// queues inside the host. It divides a tick, so their messages between
	// hosts are still under way together.
	phase int
}

// takeTurns returns each shard's turn. Where no rank owns two shards, there is
// one round of one phase.
func (h *Hierarchy) takeTurns(links [][2]int) (turns []turn, rounds, phases int) {
	turns = make([]turn, len(h.owners))
	queues, ranks := newBookings(), newBookings()
	var needs [][2]int
	for shard, owners := range h.owners {
		needs = needs[:0]
		for _, link := range links {
			a, b := owners[link[0]], owners[link[1]]
			needs = append(needs, [2]int{min(a, b), max(a, b)})
		}
		round := queues.book(needs)
		needs = needs[:0]
		for _, owner := range owners {
			needs = append(needs, [2]int{owner, round})
		}
		turns[shard] = turn{round, ranks.book(needs)}
		rounds, phases = max(rounds, round+1), max(phases, turns[shard].phase+1)
	}
	return turns, rounds, phases
}

// bookings hands out the earliest turn at which a set of resources is free.
type bookings struct {
	// firstFree holds each resource's earliest free turn, and later the turns
	// taken beyond it.
	firstFree map[[2]int]int
	later     map[booking]bool
}

type booking struct {
	resource [2]int
	turn     int
}

func newBookings() bookings { return bookings{map[[2]int]int{}, map[booking]bool{}} }

func (b bookings) book(resources [][2]int) int {
	turn := 0
	for _, r := range resources {
		turn = max(turn, b.firstFree[r])
	}
	for slices.ContainsFunc(resources, func(r [2]int) bool { return b.later[booking{r, turn}] }) {
		turn++
	}
	for _, r := range resources {
		free := b.firstFree[r]
		if free < turn {
			b.later[booking{r, turn}] = true
			continue
		}
		for free == turn || b.later[booking{r, free}] {
			free++
		}
		b.firstFree[r] = free
	}
	return turn
}
