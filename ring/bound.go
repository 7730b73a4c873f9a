package ring

import (
	"math"
	"slices"
)

// A proof bounds every packing from above. Charge a toll per byte on some lanes.
// If each ring pays at least fare, and full lanes collect the sum of toll times
// capacity, then all rings together carry at most that sum divided by fare.
//
// A cut is the simplest case: a toll of 1 on the lanes that leave a part of the
// machine, which every ring must leave at least once.
type proof struct {
	tolls []share
	fare  float64
}

func (pr proof) limit(capacity func(lane int) float64) float64 {
	sum := 0.0
	for _, t := range pr.tolls {
		sum += t.amount * capacity(t.lane)
	}
	return sum / pr.fare
}

// bounds holds the proofs found for one problem.
type bounds struct {
	p *problem
	// lightest and heaviest are the extreme loads that any arc puts on each lane;
	// 0 if no arc uses it.
	lightest, heaviest []float64
	proofs             []proof
	tightest           proof // of equals, the first
	gbps               float64
}

// newBounds tries the cuts that are easiest to explain first.
func newBounds(p *problem) *bounds {
	lanes := len(p.capacity)
	b := &bounds{p: p, lightest: make([]float64, lanes), heaviest: make([]float64, lanes), gbps: math.Inf(1)}
	leaving, arriving := make([][]*arc, len(p.next)+1), make([][]*arc, len(p.next)+1)
	for a := range p.arcs() {
		leaving[a.from-network] = append(leaving[a.from-network], a)
		arriving[a.to-network] = append(arriving[a.to-network], a)
		for _, s := range a.loads {
			if b.lightest[s.lane] == 0 || s.amount < b.lightest[s.lane] {
				b.lightest[s.lane] = s.amount
			}
			b.heaviest[s.lane] = max(b.heaviest[s.lane], s.amount)
		}
	}
	if !p.multiHost() {
		leaving, arriving = leaving[1:], arriving[1:]
	}
	for _, arcs := range leaving {
		var first []int
		for _, a := range arcs {
			first = append(first, a.loads[0].lane)
		}
		b.addCut(first)
	}
	b.addUnavoidable(leaving)
	b.addUnavoidable(arriving)
	b.addMinCuts()
	b.addLayers()
	return b
}

func (b *bounds) capacity(lane int) float64 { return b.p.capacity[lane] }

func (b *bounds) add(pr proof) {
	b.proofs = append(b.proofs, pr)
	if gbps := pr.limit(b.capacity); gbps < b.gbps*(1-epsilon) {
		b.gbps, b.tightest = gbps, pr
	}
}

// addCut takes lanes of which every ring crosses at least one.
func (b *bounds) addCut(lanes []int) {
	slices.Sort(lanes)
	cut := proof{fare: 1}
	for _, lane := range slices.Compact(lanes) {
		cut.tolls = append(cut.tolls, share{lane, 1 / b.lightest[lane]})
	}
	b.add(cut)
}

// addUnavoidable takes groups of arcs such that a ring has one arc of each. A
// lane that all arcs of a group use is loaded once for that group, so a switch's
// uplink counts once for each GPU below it that must stage through the host.
func (b *bounds) addUnavoidable(groups [][]*arc) {
	fares := make([]float64, len(b.p.capacity))
	for _, arcs := range groups {
		if len(arcs) == 0 {
			continue
		}
		for _, candidate := range arcs[0].loads {
			least := candidate.amount
			for _, a := range arcs {
				i := slices.IndexFunc(a.loads, func(s share) bool { return s.lane == candidate.lane })
				if i < 0 {
					least = 0
					break
				}
				least = min(least, a.loads[i].amount)
			}
			fares[candidate.lane] += least
		}
	}
	for lane, fare := range fares {
		if fare > 0 {
			b.add(proof{[]share{{lane, 1}}, fare})
		}
	}
}

// mostRings bounds the number of rings at a rate. It is stricter than gbps/rate,
// because a lane holds only whole rings.
func (b *bounds) mostRings(rate float64) int {
	room := func(lane int) float64 {
		rings := b.p.capacity[lane] / rate
		if load := b.lightest[lane]; load == b.heaviest[lane] {
			return math.Floor(rings/load+epsilon) * load
		}
		return rings
	}
	most := float64(MaxRings)
	for _, pr := range b.proofs {
		most = min(most, pr.limit(room))
	}
	return int(most + 1e-6)
}
