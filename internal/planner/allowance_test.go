package planner

import (
	"testing"

	"github.com/goccl/goccl/kernels"
	"github.com/goccl/goccl/plan"
)

func TestPlannersKeepToAnAllowance(t *testing.T) {
	for _, size := range []int{1, 2, 3, 8, 24} {
		whole := oneHost(t, size, nil, false)
		for _, bytes := range []int{0, 16 << 10, 1 << 20, ScratchBytes / 6} {
			j := whole.Within(Allowance{bytes, bytes, 2})
			// Links are whole pages, and long arenas whole granules.
			slack := 3 * size * (2*pageBytes + min(bytes/64, hostHeaderBytes))
			host, device := ForHost(j, nil), ownGPUs(j)
			if f := host.Footprint(); f.Host > bytes+slack || f.Device != 0 {
				t.Errorf("%d ranks with %d bytes on the host take %+v", size, bytes, f)
			}
			if f := device.Footprint(); f.Device > bytes+min(bytes, 2*granuleBytes)+slack || f.Host != 0 {
				t.Errorf("%d ranks with %d bytes on the device take %+v", size, bytes, f)
			}
			for c := range plan.Collectives {
				for _, p := range []*Planner{host, device} {
					choice := p.Choose(&Request{Collective: c, Count: size << 16, Type: kernels.BFloat16, Op: kernels.Sum})
					if choice.Shape.ChunkLen < 1 || choice.Lanes > 2 {
						t.Errorf("%d ranks with %d bytes choose %+v for %v", size, bytes, choice, c)
					}
				}
			}
		}
	}
}
