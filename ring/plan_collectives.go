package ring

import (
	"slices"

	"github.com/goccl/goccl/plan"
)

// Lap returns a rank's share of an AllGather or a ReduceScatter in which each
// part goes once round a ring: from its owner, or to it. Each link carries all
// parts but one.
//
// It returns nil for another collective, or if the ring lacks the rank.
func Lap(c plan.Collective, rank int, ring []int) *plan.Plan {
	const name = "Ring"
	n, position := len(ring), slices.Index(ring, rank)
	if position < 0 || c != plan.AllGather && c != plan.ReduceScatter {
		return nil
	}
	if n == 1 {
		return plan.Alone(name)
	}
	prev, next, last := ring[(position+n-1)%n], ring[(position+1)%n], n-1
	// A chunk starts as the one before is half way round, so that two messages
	// are under way on each link.
	t := plan.Timetable{Period: n / 2}
	for stage := range n {
		var fan plan.Fan
		var step plan.Step
		if c == plan.AllGather {
			if stage < last {
				fan.Add(next, stage == last-1)
			}
			if step = plan.Spread(ring[(position-stage+n)%n], prev, fan); stage == 0 {
				step = plan.Source(rank, 0, fan)
			}
		} else {
			if stage > 0 {
				fan.Add(prev, stage == 1)
			}
			if step = plan.Fold(ring[(position+last-stage)%n], fan, next); stage == last {
				step = plan.Finish(rank, fan, plan.Fan{})
				step.Dsts[0].Block = 0
			}
		}
		t.Add(stage, stage, step)
	}
	return &plan.Plan{Name: name, Blocks: n, Hops: last, Channels: []plan.Channel{t.Channel()}}
}

// Chains returns a rank's share of a Broadcast or a Reduce along rings that are
// cut open at the root. Each becomes a channel with an equal part of the buffer,
// and is used in its own direction.
//
// It returns nil for another collective, if there is no ring, if their lengths
// differ or if one lacks the rank or the root.
func Chains(c plan.Collective, rank, root int, rings [][]int) *plan.Plan {
	const name = "Ring"
	if len(rings) == 0 || c != plan.Broadcast && c != plan.ReduceTo {
		return nil
	}
	n, away := len(rings[0]), 1 // the way from the root
	if c == plan.ReduceTo {
		away = -1
	}
	p := &plan.Plan{Name: name, Blocks: len(rings), Hops: n - 1}
	for i, ring := range rings {
		position, start := slices.Index(ring, rank), slices.Index(ring, root)
		if min(position, start) < 0 || len(ring) != n {
			return nil
		}
		limb := plan.Limb{Depth: (away*(position-start) + n) % n, Parent: ring[(position-away+n)%n]}
		if limb.Depth < n-1 {
			limb.Children.Add(ring[(position+away+n)%n], limb.Depth == n-2)
		}
		p.Channels = append(p.Channels, plan.Channel{limb.Step(c, i)})
	}
	if n == 1 {
		return plan.Alone(name)
	}
	return p
}
