package ring

import (
	"cmp"
	"slices"
)

// Budgets, in arcs examined.
const (
	glanceSteps = 8_000     // per target, on top of one descent for each ring
	effortSteps = 250_000   // per target, in the second round
	roundSteps  = 1_000_000 // per round
	meshSteps   = 5_000_000 // for the best target on NVLink alone
)

// worth ranks packings. Each ring costs buffers and small chunks, so it must add
// a little bandwidth to be worth having.
func worth(gbps float64, rings int) float64 { return gbps * (1 - 0.001*float64(rings)) }

// A target is a number of rings at a rate that the bounds do not rule out.
type target struct {
	rate  float64
	rings int
}

func (t target) worth() float64 { return worth(t.rate*float64(t.rings), t.rings) }

// search returns the best tours it finds, and does not try for a total under
// floor. Only a problem restricted to NVLink can have none.
//
// It starts from one ring that always goes to the nearest GPU. It then tries to
// fill each target, best first: all of them briefly, then the best at length.
func search(p *problem, b *bounds, floor float64) []tour {
	if b.gbps == 0 || b.gbps < floor {
		return nil
	}
	f := newFiller(p)
	best := f.fill(target{epsilon, 1}, nil, glanceSteps)
	bestWorth := worth(p.total(best), 1)
	if p.total(best) >= b.gbps*(1-epsilon) {
		return best
	}
	hint := b.relax()
	targets := b.targets(floor)
	descent := len(p.next) * (len(p.next) + len(p.nics))
	rounds := []int{glanceSteps, effortSteps}
	if p.nvlinkOnly && !p.multiHost() {
		// A mesh is usually built so that rings fill it exactly, and the last is the hardest.
		rounds = append(rounds, meshSteps)
	}
	for _, steps := range rounds {
		end := f.steps + roundSteps + 2*MaxRings*descent
		for _, t := range targets {
			if t.worth() <= bestWorth*(1+epsilon) || f.steps >= end {
				break
			}
			tours := f.fill(t, hint, steps+t.rings*descent)
			if w := worth(p.total(tours), len(tours)); w > bestWorth*(1+epsilon) {
				best, bestWorth = tours, w
			}
		}
	}
	return best
}

// targets lists the rates at which a whole number of rings fills a lane or the
// bound, most promising first.
func (b *bounds) targets(floor float64) []target {
	if b.gbps == 0 {
		return nil
	}
	wholes := []float64{b.gbps}
	for lane, load := range b.lightest {
		if load > 0 {
			wholes = append(wholes, b.capacity(lane)/load, b.capacity(lane)/b.heaviest[lane])
		}
	}
	slices.Sort(wholes)
	var rates []float64
	for _, whole := range slices.Compact(wholes) {
		for parts := 1; parts <= MaxRings; parts++ {
			rates = append(rates, whole/float64(parts))
		}
	}
	slices.Sort(rates)
	var targets []target
	for _, rate := range slices.CompactFunc(rates, func(x, y float64) bool { return max(x, y) < min(x, y)*(1+epsilon) }) {
		if t := (target{rate, b.mostRings(rate)}); t.rings > 0 && rate*float64(t.rings) >= floor {
			targets = append(targets, t)
		}
	}
	slices.SortStableFunc(targets, func(x, y target) int { return cmp.Compare(y.worth(), x.worth()) })
	return targets
}
