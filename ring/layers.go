package ring

import (
	"math"
	"slices"

	"gonum.org/v1/gonum/floats"

	"github.com/goccl/goccl/topo"
)

// A layer is all the lanes that play one part, such as those from a PCIe switch
// up to a NUMA node, or from a GPU to the NVSwitch.
type layer struct {
	kind     topo.LinkKind
	from, to topo.NodeKind
}

// addLayers adds a proof with a toll of 1 on each layer. Unlike a cut it counts
// repeated crossings, and unlike relax it suits any number of GPUs.
func (b *bounds) addLayers() {
	var layers []layer
	var proofs []proof
	for lane, load := range b.lightest {
		if load == 0 {
			continue
		}
		link, from := b.p.link(lane)
		l := layer{link.Kind, from.Kind, link.Other(from).Kind}
		if !slices.Contains(layers, l) {
			layers, proofs = append(layers, l), append(proofs, proof{})
		}
		pr := &proofs[slices.Index(layers, l)]
		pr.tolls = append(pr.tolls, share{lane, 1})
	}
	tolls := make([]float64, len(b.lightest))
	for _, pr := range proofs {
		clear(tolls)
		for _, t := range pr.tolls {
			tolls[t.lane] = t.amount
		}
		pr.fare = max(b.p.leastFare(tolls, Identity(len(b.p.next))), b.p.leastFare(tolls, b.p.freeRegions(tolls)))
		if pr.fare > 0 {
			b.add(pr)
		}
	}
}

// freeRegions labels the GPUs so that those joined by a toll-free arc have the
// same label, which is the index of one of them.
func (p *problem) freeRegions(tolls []float64) []int {
	region := Identity(len(p.next))
	for _, arcs := range p.next {
		for _, a := range arcs {
			if keep, drop := region[a.from], region[a.to]; keep != drop && a.fare(tolls) == 0 {
				for gpu := range region {
					if region[gpu] == drop {
						region[gpu] = keep
					}
				}
			}
		}
	}
	return region
}

// leastFare returns no more than any tour pays. However the GPUs are divided into
// regions, a tour leaves each region at least once, at best by its cheapest arc.
// Across hosts, the last region may be left by the network alone, unless the
// tour also began there.
func (p *problem) leastFare(tolls []float64, region []int) float64 {
	regions := slices.Compact(slices.Sorted(slices.Values(region)))
	onward := make([]float64, len(region))
	if len(regions) > 1 {
		for _, r := range regions {
			onward[r] = noWay
		}
		for _, arcs := range p.next {
			for _, a := range arcs {
				if r := region[a.from]; r != region[a.to] && onward[r] > 0 {
					onward[r] = min(onward[r], a.fare(tolls))
				}
			}
		}
	}
	sum := floats.Sum(onward)
	if !p.multiHost() {
		return sum
	}
	entries, exits := p.gates(p.entries, tolls, region), p.gates(p.exits, tolls, region)
	fare := math.Inf(1)
	for _, first := range regions {
		for _, last := range regions {
			inside := sum
			if first != last {
				inside -= onward[last]
			}
			for i, in := range entries[first] {
				if f := in.fare + inside + exits[last][i].fare; f < fare {
					fare = f
				}
			}
		}
	}
	return fare
}

// noWay is the fare of an arc that does not exist. It exceeds any real fare, and
// unlike infinity can be subtracted again.
const noWay = 1e6
