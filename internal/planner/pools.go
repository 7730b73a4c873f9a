package planner

import "github.com/goccl/goccl/kernels/gpu"

// A pool is links of one geometry, which all collectives share.
type pool struct {
	geometry gpu.Geometry
	peers    int
}

// The pools, by the plans that use them.
const (
	trunkPool   = iota // rings, trees and chains
	layeredPool        // hierarchical plans
	pairsPool          // direct plans
	poolCount
)

// divide shares the scratch out among the pools. There is always one with every
// pair, since some collectives have no other form.
func (p *Planner) divide(w widths) (pools [poolCount]pool) {
	m, others := &p.model, p.cluster.size-1
	trunk := max(trunkPeers, p.cluster.trunkPeers(w))
	if m.Reproducible {
		trunk += ringPeers
	}
	channels, layered, direct := 1, false, false
	for c := range p.collectives {
		for _, a := range p.collectives[c].algorithms {
			channels, layered = max(channels, a.channels), layered || a.pool == layeredPool
			direct = direct || c == 0 && a.pool == pairsPool
		}
	}
	fit := func(eighths, peers, channels int) pool {
		return pool{m.geometry(m.budget/8*eighths/max(1, peers), channels), peers}
	}
	switch dense := min(others, p.cluster.layeredPeers(w)); {
	case others <= trunk:
		all := fit(8, others, channels)
		return [poolCount]pool{all, all, all}
	case layered && !direct && dense < others:
		pools = [poolCount]pool{fit(3, trunk, channels), fit(3, dense, 1), fit(2, others, 1)}
	default:
		pairs := fit(4, others, 1)
		pools = [poolCount]pool{fit(4, trunk, channels), pairs, pairs}
	}
	peers := map[gpu.Geometry]int{} // pools of one geometry share their links
	for _, pool := range pools {
		peers[pool.geometry] += pool.peers
	}
	for i := range pools {
		pools[i].peers = min(others, peers[pools[i].geometry])
	}
	return pools
}
