package ring_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/goccl/goccl/ring"
	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/topo/topotest"
)

type lane struct {
	link *topo.Link
	from *topo.Node
}

// ringLoads walks a ring's paths and adds the load of 1 GB/s to loads.
func ringLoads(m *topo.Machine, r ring.Ring, loads map[lane]float64) {
	var paths []topo.Path
	first, last := r.GPUs[0], r.GPUs[len(r.GPUs)-1]
	for i := range len(r.GPUs) - 1 {
		paths = append(paths, m.GPUPath(r.GPUs[i], r.GPUs[i+1]))
	}
	if r.In != nil {
		paths = append(paths, m.NICPath(first, r.In).Reversed(), m.NICPath(last, r.Out))
	} else {
		paths = append(paths, m.GPUPath(last, first))
	}
	for _, p := range paths {
		for _, h := range p.Hops {
			loads[lane{h.Link, h.From}] += h.Cost
		}
	}
}

func near(a, b float64) bool { return math.Abs(a-b) <= 1e-5*max(a, b) }

// pack packs rings and checks everything that any packing promises.
func pack(t testing.TB, m *topo.Machine, opts ring.Options) (*ring.Packing, time.Duration) {
	t.Helper()
	start := time.Now()
	p, err := ring.Pack(m, opts)
	took := time.Since(start)
	if err != nil {
		t.Fatal(err)
	}
	if n := len(p.Rings); n < 1 || n > ring.MaxRings || !near(p.TotalGBps, float64(n)*p.RingGBps) || p.TotalGBps > p.BoundGBps {
		t.Fatalf("%d rings of %v GB/s make %v, with a bound of %v", n, p.RingGBps, p.TotalGBps, p.BoundGBps)
	}
	loads := map[lane]float64{}
	for i, r := range p.Rings {
		order := slices.Sorted(slices.Values(p.Orders()[i]))
		if len(order) != len(m.GPUs) || len(slices.Compact(order)) != len(m.GPUs) {
			t.Fatalf("ring %v does not visit each GPU once", r.GPUs)
		}
		if (r.In != nil) != opts.MultiHost || opts.CrossNIC == ring.CrossNever && r.In != r.Out {
			t.Fatalf("a ring goes from %v to %v with %+v", r.In, r.Out, opts)
		}
		ringLoads(m, r, loads)
	}
	if len(loads) != len(p.Loads) || len(loads) > 0 && len(p.Limits) == 0 {
		t.Fatalf("rings use %d lanes; the packing lists %d, and %d limits", len(loads), len(p.Loads), len(p.Limits))
	}
	for _, l := range p.Loads {
		if want := loads[lane{l.Link, l.From}] * p.RingGBps; !near(l.GBps, want) || want > l.Link.GBps*(1+1e-6) {
			t.Fatalf("%v carries %v GB/s, listed as %v", l.Link, want, l.GBps)
		}
	}
	return p, took
}

func describe(p *ring.Packing, took time.Duration) string {
	return fmt.Sprintf("%2d rings of %6.2f = %6.1f GB/s, bound %6.1f (%5.1f%%), %v",
		len(p.Rings), p.RingGBps, p.TotalGBps, p.BoundGBps, 100*p.TotalGBps/p.BoundGBps, took.Round(100*time.Microsecond))
}

// randomMesh lays random Hamiltonian cycles over each other. Each carries a ring
// in both directions, and together they fill every NVLink.
func randomMesh(rng *rand.Rand, gpus, cycles int) [][]int {
	mesh := slices.Collect(slices.Chunk(make([]int, gpus*gpus), gpus))
	for range cycles {
		order := rng.Perm(gpus)
		for i, a := range order {
			b := order[(i+1)%gpus]
			mesh[a][b]++
			mesh[b][a]++
		}
	}
	return mesh
}

func TestPackFindsTheOptimumOnRandomMeshes(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 3))
	var slowest time.Duration
	for gpus := 4; gpus <= 16; gpus++ {
		for _, cycles := range []int{1, 2, 3, 4, 6, 9} {
			for range 3 {
				host := topotest.Host{Switches: 2, GPUs: gpus, Mesh: randomMesh(rng, gpus, cycles)}
				p, took := pack(t, topotest.Parse(t, host.XML(), topo.Options{}), ring.Options{})
				if want := 40 * float64(cycles); !near(p.TotalGBps, want) || !near(p.BoundGBps, want) || !p.NVLinkOnly {
					t.Errorf("%d cycles over %d GPUs: %s, want %v\n%v", cycles, gpus, describe(p, took), want, host.Mesh)
				}
				slowest = max(slowest, took)
			}
		}
	}
	t.Log("slowest:", slowest)
}

func TestPackKnownMachines(t *testing.T) {
	across := ring.Options{MultiHost: true}
	never := ring.Options{MultiHost: true, CrossNIC: ring.CrossNICSetting(0)}
	ownNICs := topotest.Host{Switches: 8, GPUs: 8, NICs: 8, SwitchLinks: 12}
	for _, c := range []struct {
		name   string
		file   string
		host   topotest.Host
		levels topo.Options
		opts   ring.Options
		rings  int // 0: any
		gbps   float64
		limit  string
	}{
		{name: "NVSwitch", file: "nvswitch16-8nic.xml", rings: 1, gbps: 120, limit: "NVLink x6"},
		{name: "a ring per NIC", file: "nvswitch16-8nic.xml", opts: never, rings: 8, gbps: 96, limit: "PCIe Gen3 x16"},
		{name: "slow slot", file: "a100x8-1nic-gen3.xml", opts: across, rings: 1, gbps: 12, limit: "NIC mlx5_0 to PCIe switch"},
		{name: "P2P off", file: "a100x8-1nic-gen3.xml", levels: topo.Options{P2PLevel: topo.LOC}, rings: 1, gbps: 12 / 2.4, limit: "to NUMA node 0"},
		{name: "GDR off", file: "nvswitch16-8nic.xml", levels: topo.Options{GDRLevel: topo.LOC}, opts: across, gbps: 24, limit: "to NUMA node"},
		{name: "crossing NICs", host: ownNICs, opts: across, rings: 8, gbps: 100, limit: "100 Gb/s line"},
		{name: "two sockets", host: topotest.Host{Switches: 2, GPUs: 8}, rings: 1, gbps: 10, limit: "CPU interconnect"},
		{name: "one switch", host: topotest.Host{Switches: 1, GPUs: 4}, rings: 1, gbps: 24, limit: "PCIe Gen4 x16"},
		{name: "staged", host: topotest.Host{Switches: 1, GPUs: 4, GeForce: true}, rings: 1, gbps: 5, limit: "to NUMA node 0"},
		{name: "two GPUs", host: topotest.Host{Switches: 1, GPUs: 2, Mesh: [][]int{{0, 4}, {4, 0}}}, rings: 1, gbps: 80, limit: "NVLink x4"},
		{name: "one GPU, two NICs", host: topotest.Host{Switches: 1, GPUs: 1, NICs: 2}, opts: across, rings: 2, gbps: 24, limit: "GPU 0 to"},
		{name: "64 on NVSwitch", host: topotest.Host{Switches: 16, GPUs: 64, SwitchLinks: 18}, rings: 1, gbps: 360, limit: "NVSwitch"},
		{name: "64 on PCIe", host: topotest.Host{Switches: 16, GPUs: 64}, rings: 1, gbps: 10, limit: "CPU interconnect"},
		{name: "300 ports", host: topotest.Host{Switches: 16, GPUs: 64, NICs: 300, SwitchLinks: 18}, opts: across, gbps: 360, limit: "NVSwitch"},
	} {
		t.Run(c.name, func(t *testing.T) {
			var m *topo.Machine
			if c.file != "" {
				m = topotest.Load(t, "../topo/topotest/testdata/"+c.file, c.levels)
			} else {
				m = topotest.Parse(t, c.host.XML(), c.levels)
			}
			p, took := pack(t, m, c.opts)
			t.Log(describe(p, took))
			if c.rings != 0 && len(p.Rings) != c.rings || !near(p.TotalGBps, c.gbps) || p.TotalGBps < 0.95*p.BoundGBps {
				t.Errorf("want %d rings and %v GB/s, near the bound", c.rings, c.gbps)
			}
			if limits := fmt.Sprint(p.Limits); !strings.Contains(limits, c.limit) {
				t.Errorf("limits are %.300s, want %q", limits, c.limit)
			}
		})
	}
}

func TestPackKeepsToOneNICAndNVLinkWhenThatIsFree(t *testing.T) {
	m := topotest.Load(t, "../topo/topotest/testdata/nvswitch16-8nic.xml", topo.Options{})
	p, _ := pack(t, m, ring.Options{MultiHost: true})
	for _, r := range p.Rings {
		if r.In != r.Out || m.NICPath(r.GPUs[0], r.In).Type != topo.PIX {
			t.Errorf("ring %v goes from %v to %v", r.GPUs, r.In, r.Out)
		}
	}
}

func TestPackIsDeterministic(t *testing.T) {
	xml := topotest.Host{Switches: 4, GPUs: 10, NICs: 3, Mesh: randomMesh(rand.New(rand.NewPCG(5, 5)), 10, 3)}.XML()
	for _, opts := range []ring.Options{{}, {MixPCIe: true}, {MultiHost: true}} {
		first, _ := pack(t, topotest.Parse(t, xml, topo.Options{}), opts)
		again, _ := pack(t, topotest.Parse(t, xml, topo.Options{}), opts)
		if !reflect.DeepEqual(first.Orders(), again.Orders()) || first.BoundGBps != again.BoundGBps {
			t.Errorf("%+v gave %v, then %v", opts, first.Orders(), again.Orders())
		}
	}
}

func TestPackDegenerateMachines(t *testing.T) {
	m := topotest.Load(t, "../topo/topotest/testdata/a100x8-1nic-gen3.xml", topo.Options{KeepRDMA: func(string, int) bool { return false }})
	if p, _ := pack(t, topotest.Restrict(t, m, 5), ring.Options{}); p.Rings[0].GPUs[0].Dev != 5 || p.TotalGBps != 0 {
		t.Errorf("a lone GPU gave %+v", p)
	}
	for want, call := range map[string]func() (*ring.Packing, error){
		"no NIC":   func() (*ring.Packing, error) { return ring.Pack(m, ring.Options{MultiHost: true}) },
		"no GPU":   func() (*ring.Packing, error) { return ring.Pack(topotest.Restrict(t, m), ring.Options{}) },
		"CrossNIC": func() (*ring.Packing, error) { return ring.Pack(m, ring.Options{CrossNIC: 7}) },
	} {
		if _, err := call(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func FuzzPack(f *testing.F) {
	f.Add(topotest.Host{Switches: 2, GPUs: 4, NICs: 2, SwitchLinks: 2}.XML())
	f.Add(topotest.Host{Switches: 3, GPUs: 3, NICs: 4, Mesh: [][]int{{0, 2, 0}, {2, 0, 1}, {0, 1, 0}}}.XML())
	f.Add(topotest.Host{Switches: 2, GPUs: 5, NICs: 1, GeForce: true}.XML())
	f.Fuzz(func(t *testing.T, xml string) {
		m, err := topo.Parse("fuzz.xml", []byte(xml), topo.Options{})
		if err != nil || len(m.GPUs) == 0 {
			return
		}
		pack(t, m, ring.Options{})
		pack(t, m, ring.Options{MultiHost: len(m.NICs) > 0})
	})
}
