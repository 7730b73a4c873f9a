// Package ring packs rings into a machine's links and turns rings into plans.
// It does no I/O.
//
// A ring of n ranks cuts its part of the buffer into n blocks. Each block goes
// round in 2n-1 stages: it gathers every input on its first lap, is finished
// at stage n-1, and leaves the result behind on its second.
//
//	stage   0        1        2        3        4
//	rank    a ─────▶ b ═════▶ c ─────▶ a ─────▶ b      ═▶ a partial result
//	        lend     reduce   finish   copy     land
//
// Each link carries 2(n-1)/n of the ring's part.
package ring

import (
	"slices"

	"github.com/goccl/goccl/plan"
)

// Identity returns the ring that visits the ranks in order.
func Identity(size int) []int {
	ring := make([]int, max(size, 0))
	for i := range ring {
		ring[i] = i
	}
	return ring
}

// AllReduce returns a rank's share of the all-reduce over the given rings. Each
// is an order of all ranks, and becomes a channel with an equal part of the
// buffer.
//
// It returns nil if there is no ring, if their lengths differ or if one lacks
// the rank.
func AllReduce(rank int, rings [][]int) *plan.Plan {
	const name = "Ring"
	if len(rings) == 0 {
		return nil
	}
	size := len(rings[0])
	p := &plan.Plan{Name: name, Blocks: len(rings) * size, Hops: 2 * (size - 1)}
	for i, ring := range rings {
		position := slices.Index(ring, rank)
		if position < 0 || len(ring) != size {
			return nil
		}
		p.Channels = append(p.Channels, timetable(ring, position, i*size).Channel())
	}
	if size == 1 {
		return plan.Alone(name)
	}
	return p
}

// timetable runs stage k at tick k. A chunk starts its first lap as the one
// before starts its second, so two messages are always under way on each link:
// one travels while the other is reduced.
func timetable(ring []int, position, firstBlock int) *plan.Timetable {
	n := len(ring)
	prev, next := ring[(position+n-1)%n], ring[(position+1)%n]
	finish, last := n-1, 2*(n-1)
	t := &plan.Timetable{Period: max(n-1, 1), Slots: make([]plan.Slot, 0, last+1)}
	for stage := 0; stage <= last; stage++ {
		// The rank at position b finishes block b.
		block := firstBlock + (position+finish-stage+n)%n
		var in, out plan.Fan
		if stage > 0 && stage <= finish {
			in.Add(prev, stage == 1)
		}
		if stage >= finish && stage < last {
			out.Add(next, stage == last-1)
		}
		switch {
		case stage < finish:
			t.Add(stage, stage, plan.Fold(block, in, next))
		case stage == finish:
			t.Add(stage, stage, plan.Finish(block, in, out))
		default:
			t.Add(stage, stage, plan.Spread(block, prev, out))
		}
	}
	return t
}
