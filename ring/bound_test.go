package ring_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"gonum.org/v1/gonum/mat"
	"gonum.org/v1/gonum/optimize/convex/lp"
	"gonum.org/v1/gonum/stat/combin"

	"github.com/goccl/goccl/ring"
	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/topo/topotest"
)

// everyRing lists all rings of the kind that opts asks for.
func everyRing(m *topo.Machine, opts ring.Options) []ring.Ring {
	var nics []*topo.NIC
	for _, nic := range m.NICs {
		if slices.ContainsFunc(m.GPUs, func(g *topo.GPU) bool { return slices.Contains(m.NearestNICs(g), nic) }) {
			nics = append(nics, nic)
		}
	}
	var rings []ring.Ring
	for _, order := range combin.Permutations(len(m.GPUs), len(m.GPUs)) {
		var gpus []*topo.GPU
		for _, i := range order {
			gpus = append(gpus, m.GPUs[i])
		}
		if !opts.MultiHost {
			if order[0] == 0 {
				rings = append(rings, ring.Ring{GPUs: gpus})
			}
			continue
		}
		for _, in := range nics {
			for _, out := range nics {
				if in == out || opts.CrossNIC != ring.CrossNever {
					rings = append(rings, ring.Ring{GPUs: gpus, In: in, Out: out})
				}
			}
		}
	}
	return rings
}

// optimum gives each ring a rate of its own and maximises their sum.
func optimum(t *testing.T, m *topo.Machine, rings []ring.Ring, rng *rand.Rand) float64 {
	var lanes []lane
	for _, l := range m.Links {
		lanes = append(lanes, lane{l, l.A}, lane{l, l.B})
	}
	a := mat.NewDense(len(lanes), len(rings)+len(lanes), nil)
	cost := make([]float64, len(rings)+len(lanes))
	for col, r := range rings {
		loads := map[lane]float64{}
		ringLoads(m, r, loads)
		for row, l := range lanes {
			a.Set(row, col, loads[l])
		}
		cost[col] = -1
	}
	var capacity []float64
	var slacks []int
	for row, l := range lanes {
		a.Set(row, len(rings)+row, 1)
		capacity = append(capacity, l.link.GBps*(1+1e-6*rng.Float64())) // ties stall the solver
		slacks = append(slacks, len(rings)+row)
	}
	least, _, err := lp.Simplex(cost, a, capacity, 1e-9, slacks)
	if err != nil {
		t.Fatal(err)
	}
	return -least
}

func TestBoundIsNeverBelowTheOptimumOverEveryRing(t *testing.T) {
	rng := rand.New(rand.NewPCG(7, 7))
	for range 120 {
		n := 2 + rng.IntN(3)
		host := topotest.Host{Switches: 1 + rng.IntN(n), GPUs: n, NICs: 1 + rng.IntN(3), GeForce: rng.IntN(4) == 0, Mesh: randomMesh(rng, n, 0)}
		for range rng.IntN(2 * n) {
			pair := rng.Perm(n)
			host.Mesh[pair[0]][pair[1]]++
			host.Mesh[pair[1]][pair[0]]++
		}
		opts := ring.Options{MixPCIe: true, MultiHost: rng.IntN(2) == 0, CrossNIC: ring.CrossNIC(rng.IntN(3))}
		m := topotest.Parse(t, host.XML(), topo.Options{P2PLevel: []topo.PathType{topo.Auto, topo.NVL, topo.SYS}[rng.IntN(3)]})
		p, took := pack(t, m, opts)
		if best := optimum(t, m, everyRing(m, opts), rng); !near(p.BoundGBps, best) || p.TotalGBps < 0.9*best {
			t.Errorf("%+v, %+v: %s; the optimum is %v", host, opts, describe(p, took), best)
		}
	}
}
