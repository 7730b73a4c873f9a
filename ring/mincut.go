package ring

import "github.com/goccl/goccl/topo"

// addMinCuts adds the narrowest cut that parts the GPUs from the network or from
// each other. Every such cut parts GPU 0 from something, so one maximum flow per
// GPU finds it.
func (b *bounds) addMinCuts() {
	gpus := b.p.machine.GPUs
	if b.p.multiHost() {
		ports := map[*topo.Node]bool{}
		for _, nic := range b.p.nics {
			ports[nic.Node] = true
		}
		b.addMinCut(gpus[0].Node, ports, nil)
		// Between two GPUs a ring may also go round by the network.
		for _, g := range gpus[1:] {
			b.addMinCut(g.Node, ports, gpus[0].Node)
		}
		return
	}
	for _, g := range gpus[1:] {
		b.addMinCut(g.Node, nil, gpus[0].Node)
	}
}

// addMinCut adds the narrowest cut with source on one side, and the ports and
// sink on the other, if it tightens the bound. It uses Edmonds and Karp's method.
func (b *bounds) addMinCut(source *topo.Node, ports map[*topo.Node]bool, sink *topo.Node) {
	p := b.p
	spare := make([]float64, len(p.capacity))
	for lane, load := range b.lightest {
		if load > 0 {
			spare[lane] = p.capacity[lane] / load
		}
	}
	arrival := make([]*topo.Link, len(p.machine.Nodes))
	for flow := 0.0; flow < b.gbps*(1-epsilon); {
		reached, end := flood(source, spare, arrival, func(n *topo.Node) bool { return n == sink || ports[n] })
		if end == nil {
			var cut []int
			for _, n := range reached {
				for _, l := range n.Links {
					if peer := l.Other(n); peer != source && arrival[peer.ID()] == nil && b.lightest[laneOf(l, n)] > 0 {
						cut = append(cut, laneOf(l, n))
					}
				}
			}
			b.addCut(cut)
			return
		}
		var lanes []int
		extra := b.gbps
		for n := end; n != source; {
			l := arrival[n.ID()]
			n = l.Other(n)
			lanes = append(lanes, laneOf(l, n))
			extra = min(extra, spare[laneOf(l, n)])
		}
		for _, lane := range lanes {
			spare[lane] -= extra
			spare[lane^1] += extra
		}
		flow += extra
	}
}

// flood searches breadth first along lanes with spare capacity until it meets a
// goal. It records in arrival the link that led to each node.
func flood(source *topo.Node, spare []float64, arrival []*topo.Link, goal func(*topo.Node) bool) (reached []*topo.Node, end *topo.Node) {
	clear(arrival)
	reached = []*topo.Node{source}
	for i := 0; i < len(reached); i++ {
		for _, l := range reached[i].Links {
			peer := l.Other(reached[i])
			if peer == source || arrival[peer.ID()] != nil || spare[laneOf(l, reached[i])] <= epsilon {
				continue
			}
			arrival[peer.ID()] = l
			if goal(peer) {
				return reached, peer
			}
			reached = append(reached, peer)
		}
	}
	return reached, nil
}
