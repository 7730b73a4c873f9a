package planner

import (
	"slices"
	"testing"
)

func TestAllLinksCanFallBackWithinTheHostsScratch(t *testing.T) {
	for _, size := range []int{2, 3, 4, 8, 16, 64} {
		p := ownGPUs(oneHost(t, size, nil, false))
		for copies := 1; copies <= 2; copies++ {
			total := HostScratchBytes()
			for _, set := range append(slices.Compact(slices.Clone(p.pools[:])), pool{p.transfer.Geometry, p.transfer.MaxPeers}) {
				lanes, extra := p.Fallback(set.geometry, copies)
				if total += set.peers * extra; lanes < 1 || extra != copies*lanes*set.geometry.LaneStride() {
					t.Errorf("%d copies of %+v get %d lanes, in %d bytes", copies, set.geometry, lanes, extra)
				}
			}
			if total > ScratchBytes {
				t.Errorf("%d ranks with %d copies of each link hold %d bytes", size, copies, total)
			}
		}
	}
}
