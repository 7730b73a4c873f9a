package planner

import (
	"encoding/binary"
	"slices"
	"testing"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/kernels"
	"github.com/goccl/goccl/plan"
)

// oneHost is a job of a process and a core for each rank.
func oneHost(t *testing.T, size int, env map[string]string, reproducible bool) *Job {
	members := slices.Repeat([]Member{MemberOf(settings(t, env))}, size)
	for rank := range members {
		members[rank].Process = uint64(rank)
		members[rank].CPUs.Set(rank)
	}
	members[size/2].Reproducible = reproducible
	j, err := NewJob(members)
	if err != nil {
		t.Fatal(err)
	}
	return j
}

func ownGPUs(j *Job) *Planner {
	gpus := make([]GPU, j.Size())
	for rank := range gpus {
		gpus[rank].ResidentBlocks = 132
		binary.LittleEndian.PutUint64(gpus[rank].UUID[:], uint64(rank))
	}
	return ForDevice(j, gpus, nil)
}

func names(options []*Option) (all []string) {
	for _, o := range options {
		all = append(all, o.Name)
	}
	return all
}

func TestSettingsAndSizeLeaveTheseForms(t *testing.T) {
	for _, c := range []struct {
		algo         string
		size         int
		reproducible bool
		kind         plan.Collective
		want         []string
	}{
		{"Ring", 4, false, plan.Broadcast, []string{"Ring"}},
		{"Ring", 4, false, plan.AllToAll, []string{"Direct"}},
		{"Tree", 4, false, plan.AllGather, []string{"Direct", "Ring"}},
		{"Ring;Reduce:TwoShot", 4, false, plan.ReduceTo, []string{"Relayed", "TwoShot"}},
		{"ReduceScatter:OneShot", 4, false, plan.ReduceScatter, []string{"Direct"}},
		{"", 70, false, plan.Broadcast, []string{"Ring", "Tree"}},
		{"", 70, false, plan.Gather, []string{"Direct"}},
		{"", 4, true, plan.AllReduce, []string{"OneShot", "TwoShot"}},
		{"Tree", 4, true, plan.ReduceScatter, []string{"Chain"}},
		{"Tree", 4, true, plan.Broadcast, []string{"Tree"}},
		{"", 70, true, plan.ReduceTo, []string{"Chain"}},
	} {
		p := ForHost(oneHost(t, c.size, map[string]string{"NCCL_ALGO": c.algo}, c.reproducible), nil)
		if got := names(p.Options(c.kind, 1)); !slices.Equal(got, c.want) {
			t.Errorf("%+v: got %v", c, got)
		}
	}
	if config.Collectives != int(plan.ReduceScatter)+1 {
		t.Error("the settings are not for the first collectives")
	}
}

func TestOptionsAreStableAndEverydayHasRootZeros(t *testing.T) {
	p := ForHost(oneHost(t, 4, nil, false), nil)
	for kind := range plan.Collectives {
		for root := range 2 {
			r := Request{Collective: kind, Root: root, Count: 4000, Type: kernels.Uint8, Op: kernels.Sum}
			o := p.Choose(&r).Option
			if o != p.Choose(&r).Option || slices.Contains(p.Everyday(), o) != (root == 0 || !kind.Rooted()) {
				t.Errorf("%v with root %d", kind, root)
			}
		}
	}
}

func TestOnlyLargeCallsExpose(t *testing.T) {
	for _, size := range []int{2, 8} {
		j := oneHost(t, size, nil, false)
		for _, p := range []*Planner{ForHost(j, nil), ownGPUs(j)} {
			for kind := range plan.Collectives {
				r := Request{Collective: kind, Count: 1024, Type: kernels.Float32, Op: kernels.Sum}
				small := p.Choose(&r)
				r.Count = 64 << 20
				inLines := p.model.device && (kind != plan.AllToAll || size == 2) // bulk takes its many steps in two waves
				if large := p.Choose(&r); small.Expose || small.Lines != inLines || !large.Expose {
					t.Errorf("%v on %d ranks: %+v and %+v", kind, size, small, large)
				}
			}
			if eager := map[bool]int{false: 32 << 10, true: 256 << 10}[p.model.device]; p.Transfer(eager/4, 4).Expose || !p.Transfer(eager/4+1, 4).Expose {
				t.Errorf("transfers are not eager up to %d bytes", eager)
			}
		}
	}
}

func TestUnequalPartsShapeTheCall(t *testing.T) {
	bounds := []int{0, 0, 70001, 70004}
	c := ownGPUs(oneHost(t, 3, nil, false)).Choose(&Request{Collective: plan.AllGather, Count: 70004, Bounds: bounds, Type: kernels.Uint8, Op: kernels.Sum})
	plans := []*plan.Plan{c.Option.Plan(0), c.Option.Plan(1), c.Option.Plan(2)}
	if err := plan.Verify(plans, c.Shape, plan.VerifyOptions{Collective: plan.AllGather}); err != nil || !slices.Equal(c.Shape.Bounds, bounds) {
		t.Errorf("%+v: %v", c.Shape, err)
	}
}

// scratchBytes adds up all of a rank's links, as if every one were made.
func scratchBytes(p *Planner) int {
	total := 0
	for _, pool := range slices.Compact(append(p.pools[:], pool{p.transfer.Geometry, p.transfer.MaxPeers})) {
		if p.model.device {
			total += pool.peers * pool.geometry.Bytes()
		} else {
			total += pool.peers * 2 * plan.Depth * pool.geometry.SlotBytes
		}
	}
	return total
}

func TestScratchStaysWithinItsBounds(t *testing.T) {
	const limit = 64 << 20
	for _, size := range []int{1, 2, 3, 8, 12, 64, 100, 1024} {
		for _, c := range []struct {
			env    map[string]string
			onHost int // copies of the device's links
		}{{nil, 0}, {map[string]string{"NCCL_P2P_DISABLE": "1"}, 1}, {map[string]string{"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}, 2}} {
			j := oneHost(t, size, c.env, false)
			host, device := ForHost(j, nil), ownGPUs(j)
			if n := scratchBytes(host) + host.FusionBytes() + c.onHost*scratchBytes(device); n > limit {
				t.Errorf("%d ranks with %v take %d bytes on the host", size, c.env, n)
			}
			if n := scratchBytes(device) + device.FusionBytes(); n > limit {
				t.Errorf("%d ranks with %v take %d bytes on the device", size, c.env, n)
			}
		}
	}
}

func TestTransfersFitTheirLinks(t *testing.T) {
	for _, size := range []int{1, 2, 8, 1024} {
		j := oneHost(t, size, nil, false)
		for _, p := range []*Planner{ForHost(j, nil), ownGPUs(j)} {
			for count := 0; count < 1<<34; count = 13*count + 1 {
				c := p.Transfer(count, 8)
				g, laneBytes := c.Option.Geometry, 64<<10
				if p.model.device && p.model.mappable && !c.Expose {
					laneBytes = 16 << 10
				}
				if c.Shape.Count != count || c.Shape.ChunkLen < 1 || 8*c.Shape.ChunkLen > g.SlotBytes || g.LineBytes != 0 ||
					c.Lanes != max(1, min(g.Lanes, ceilDiv(8*count, laneBytes))) || g.Lanes > ownLanes || c.Option.MaxPeers != 2*(size-1) {
					t.Errorf("%d elements among %d ranks: %+v on %+v", count, size, c, c.Option)
				}
			}
		}
	}
}
