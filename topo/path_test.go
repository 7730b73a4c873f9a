package topo_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	graphtopo "gonum.org/v1/gonum/graph/topo"

	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/topo/topotest"
)

// checkPaths checks that every path is an unbroken walk between its ends.
func checkPaths(t testing.TB, m *topo.Machine) {
	t.Helper()
	check := func(p topo.Path, from, to *topo.Node) {
		at := from
		for _, h := range p.Hops {
			if h.From != at || at != from && at.Kind == topo.GPUKind || p.GBps <= 0 || p.GBps > h.Link.GBps {
				t.Fatalf("the path from %v to %v breaks at %v: %+v", from, to, at, p)
			}
			at = h.Link.Other(at)
		}
		if at != to {
			t.Fatalf("the path from %v to %v ends at %v", from, to, at)
		}
	}
	for _, g := range m.GPUs {
		for _, peer := range m.GPUs {
			check(m.GPUPath(g, peer), g.Node, peer.Node)
		}
		for _, nic := range m.NICs {
			check(m.NICPath(g, nic), g.Node, nic.Node)
			check(m.NICPath(g, nic).Reversed(), nic.Node, g.Node)
		}
		if len(m.NICs) > 0 && len(m.NearestNICs(g)) == 0 {
			t.Fatalf("%v has no NIC", g)
		}
	}
}

func describePath(p topo.Path) string {
	return fmt.Sprintf("%v direct=%v %.4g", p.Type, p.Direct, p.GBps)
}

func TestPathTypesAndLevels(t *testing.T) {
	pcieOnly := strings.ReplaceAll(readText(t, sixteenGPUs), `count="6"`, `count="0"`)
	for _, c := range []struct {
		level    topo.PathType
		to       int
		gpu, nic string
	}{
		{topo.Auto, 0, "LOC direct=true 0", "PIX direct=true 12"},
		{topo.Auto, 1, "PIX direct=true 12", "PIX direct=true 12"},
		{topo.Auto, 2, "PXB direct=true 12", "PXB direct=true 12"},
		{topo.Auto, 4, "PHB direct=false 10", "PHB direct=false 12"},
		{topo.Auto, 8, "SYS direct=false 10", "SYS direct=false 10"},
		{topo.LOC, 1, "PIX direct=false 10", "PIX direct=false 12"},
		{topo.PIX, 2, "PXB direct=false 10", "PXB direct=false 12"},
		{topo.PHB, 4, "PHB direct=true 10", "PHB direct=true 12"},
		{topo.SYS, 8, "SYS direct=true 10", "SYS direct=true 10"},
	} {
		m := topotest.Parse(t, pcieOnly, topo.Options{P2PLevel: c.level, GDRLevel: c.level})
		what := fmt.Sprintf("level %v, to GPU %d", c.level, c.to)
		equal(t, what, describePath(m.GPUPath(m.GPUs[0], m.GPUs[c.to])), c.gpu)
		equal(t, what+"'s NIC", describePath(m.NICPath(m.GPUs[0], m.NICs[c.to/2])), c.nic)
		checkPaths(t, m)
	}
}

func TestPathTypeNamed(t *testing.T) {
	for want := topo.LOC; want <= topo.SYS; want++ {
		got, ok := topo.PathTypeNamed(want.String())
		equal(t, "name", got == want && ok, true)
	}
	got, ok := topo.PathTypeNamed("")
	equal(t, "no name", got == topo.Auto && !ok, true)
}

func TestSlowSlotIsNamed(t *testing.T) {
	m := topotest.Load(t, slowSlot, topo.Options{})
	why, _ := m.NICs[0].Throttled()
	equal(t, "reason", why, "mlx5_0 can carry 25 GB/s but sits behind PCIe Gen3 x16, 12 GB/s")
	_, throttled := topotest.Load(t, sixteenGPUs, topo.Options{}).NICs[0].Throttled()
	equal(t, "100 Gb/s in Gen3 x16 is throttled", throttled, false)
	prints(t, "bottleneck", m.NICPath(m.GPUs[7], m.NICs[0]).Bottleneck, "NUMA node 0 to NUMA node 1 (CPU interconnect, 10 GB/s)")
}

func TestLookups(t *testing.T) {
	m := topotest.Restrict(t, topotest.Load(t, slowSlot, topo.Options{}), 7, 2)
	g := m.GPUByDev(7)
	equal(t, "index", g.Index, 1)
	for _, id := range []string{"0000:b3:00.0", "00000000:B3:00.0", "b3:00.0"} {
		equal(t, id, m.GPUByBusID(id), g)
	}
	equal(t, "absent", m.GPUByDev(0) == nil && m.GPUByBusID("x") == nil && m.GPUByUUID("") == nil && m.NUMAOfCPU(48) == nil, true)
	equal(t, "NUMA node", g.NUMA(), m.NUMAOfCPU(24))
	prints(t, "CPUs", []int{g.NUMA().CPUs[0], len(g.NUMA().CPUs)}, "[24 24]")
	equal(t, "components", len(graphtopo.ConnectedComponents(m.Graph())), 1)
	gbps, _ := m.Graph().Weight(g.ID(), g.Uplink.B.ID())
	equal(t, "weight", gbps, 12)
	for want, devs := range map[string][]int{"no GPU 0: the machine has [2 7]": {0}, "GPU 2 is listed twice": {2, 2}} {
		_, err := m.Restrict(devs...)
		prints(t, "Restrict", err, want)
	}
}

func TestUniform(t *testing.T) {
	for want, host := range map[string]topotest.Host{
		"240 true":         {GPUs: 4, SwitchLinks: 12},
		"80 true":          {GPUs: 3, Mesh: [][]int{{0, 2, 2}, {2, 0, 2}, {2, 2, 0}}},
		"0 false (uneven)": {GPUs: 3, Mesh: [][]int{{0, 2, 2}, {2, 0, 1}, {2, 1, 0}}},
		"0 false (sparse)": {GPUs: 3, Mesh: [][]int{{0, 2, 2}, {2, 0, 0}, {2, 0, 0}}},
		"0 false (PCIe)":   {GPUs: 3},
	} {
		host.Switches = 1
		want, _, _ = strings.Cut(want, " (")
		equal(t, "uniform", fmt.Sprint(topotest.Parse(t, host.XML(), topo.Options{}).Uniform()), want)
	}
	_, ok := topotest.Load(t, slowSlot, topo.Options{P2PLevel: topo.LOC}).Uniform()
	equal(t, "uniform without P2P", ok, false)
}

func TestNearestNICsAreSpread(t *testing.T) {
	for want, host := range map[string]topotest.Host{
		"[[mlx5_0] [mlx5_0] [mlx5_1] [mlx5_1]]": {Switches: 1, GPUs: 4, NICs: 2},
		"[[mlx5_0 mlx5_1] [mlx5_2 mlx5_3]]":     {Switches: 1, GPUs: 2, NICs: 4},
		"[[mlx5_0] [mlx5_1] [mlx5_2] [mlx5_2]]": {Switches: 2, GPUs: 4, NICs: 3},
	} {
		m := topotest.Parse(t, host.XML(), topo.Options{})
		var got [][]*topo.NIC
		for _, g := range m.GPUs {
			got = append(got, m.NearestNICs(g))
		}
		prints(t, "shares", got, want)
	}
}

// oddMachine has the rarer parts of the format.
const oddMachine = `<system version="1"><cpu numaid="0" arch="arm64">
<pci busid="01:00.0"><gpu dev="0" sm="90"><c2c count="10" bw="44712"/></gpu></pci>
<pci busid="10:00.0" vendor="0x1000" device="0xc030" subsystem_vendor="0x1000" subsystem_device="0x0072" link_width="4">
  <pcilink target="20:00.0"/>
  <pci busid="11:00.0" vendor="0x1000" device="0xc030" subsystem_vendor="0x1000" subsystem_device="0x1003">
    <pci busid="12:00.0"><gpu dev="1"><nvlink target="21:00.0" count="4"/></gpu></pci>
  </pci>
  <pci busid="13:00.0"><nic><net name="mlx5_0" port="1" speed="50000" gdr="1"/></nic></pci>
  <pci busid="13:00.1"><nic><net name="mlx5_1" port="2" speed="50000" gdr="1"/></nic></pci>
</pci>
<pci busid="20:00.0"><pci busid="21:00.0"><gpu dev="2"><nvlink target="12:00.0" count="2"/></gpu></pci></pci>
<pci busid="30:00.0"><nic><net name="eth0" port="0" speed="1000"/></nic></pci>
<nic><net name="docker0" port="0" speed="10000"/></nic>
</cpu></system>`

func TestRarerLinks(t *testing.T) {
	m := topotest.Parse(t, oddMachine, topo.Options{})
	checkPaths(t, m)
	equal(t, "C2C", describePath(m.NICPath(m.GPUs[0], m.NICs[0])), "P2C direct=true 3")
	equal(t, "to memory", describePath(m.Route(m.GPUs[0].Node, m.NUMANodes[0].Node)), "C2C direct=true 447.1")
	equal(t, "one Broadcom chip", describePath(m.NICPath(m.GPUs[1], m.NICs[0])), "PIX direct=true 6.25")
	equal(t, "joined switches", m.NICPath(m.GPUs[2], m.NICs[0]).Type, topo.PXB)
	equal(t, "ends that disagree", describePath(m.GPUPath(m.GPUs[1], m.GPUs[2])), "NVL direct=true 40")
	equal(t, "two functions share a slot", m.NICs[0].PCIe, m.NICs[1].PCIe)
	prints(t, "best", m.BestNICs(m.NUMANodes[0].Node), "[mlx5_0 mlx5_1]")
	m = topotest.Parse(t, oddMachine, topo.Options{KeepRDMA: func(string, int) bool { return false }})
	prints(t, "best without RDMA", m.NearestNICs(m.GPUs[0]), "[eth0]")
}

func TestFuseViewsOfOneGPUAndNICEach(t *testing.T) {
	whole := topotest.Load(t, sixteenGPUs, topo.Options{})
	var views []*topo.Machine
	for dev := range 16 {
		own := func(device string, _ int) bool { return device == fmt.Sprint("mlx5_", dev/2) }
		view := topotest.Restrict(t, topotest.Load(t, sixteenGPUs, topo.Options{KeepRDMA: own}), dev)
		// In a container of its own, every GPU is number 0.
		sent := strings.Replace(string(view.XML()), fmt.Sprintf(`<gpu dev="%d"`, dev), `<gpu dev="0"`, 1)
		views = append(views, topotest.Parse(t, sent, topo.Options{}))
	}
	sorted := func(m *topo.Machine) string {
		return strings.Join(slices.Sorted(strings.Lines(summary(m))), "")
	}
	equal(t, "fused", sorted(topo.Fuse(views[0], views[1:]...)), sorted(whole))
	equal(t, "fused with itself", summary(topo.Fuse(whole, whole)), summary(whole))
}
