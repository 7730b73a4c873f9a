package planner

import "github.com/goccl/goccl/kernels/gpu"

// HostScratchBytes is the most that a communicator takes for calls on host memory.
func HostScratchBytes() int {
	return hostScratch.budget + hostScratch.transferBudget + hostScratch.fusionBytes
}

// dividedFallback is the host memory that one of several communicators may take for each
// byte of device links. All their links together then fit what Split holds in reserve.
const dividedFallback = 0.25

// Fallback sizes a device link of which the host must hold so many copies. If that is more
// than was planned, the link keeps its slots, and so every plan, but has fewer lanes. It returns
// those, and the host memory that Footprint has not counted. Any goroutine may call it.
func (p *Planner) Fallback(g gpu.Geometry, copies int) (lanes, extraBytes int) {
	planned := p.model.hostCopies
	if copies <= planned {
		return g.Lanes, 0
	}
	share := dividedFallback
	if p.model.allowance == nil {
		share = float64(ScratchBytes-HostScratchBytes()) / float64(p.Footprint().Device)
	}
	lanes = int(float64(g.Lanes) * max(share, float64(planned)) / float64(copies))
	for c := range p.collectives {
		for _, a := range p.collectives[c].algorithms {
			if p.pools[a.pool].geometry == g {
				lanes = max(lanes, a.channels)
			}
		}
	}
	lanes = min(g.Lanes, max(1, lanes))
	return lanes, max(0, (copies*lanes-planned*g.Lanes)*g.LaneStride())
}
