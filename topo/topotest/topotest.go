// Package topotest makes machines for tests.
package topotest

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/goccl/goccl/topo"
)

// Corpus returns the paths of the files of real machines that match a pattern,
// and skips the test if GOCCL_TOPOLOGY_CORPUS names no directory of them.
func Corpus(t testing.TB, pattern string) []string {
	t.Helper()
	dir := os.Getenv("GOCCL_TOPOLOGY_CORPUS")
	if dir == "" {
		t.Skip("GOCCL_TOPOLOGY_CORPUS is not set")
	}
	paths, err := filepath.Glob(filepath.Join(dir, pattern))
	if len(paths) == 0 {
		t.Fatalf("no %s in %s (%v)", pattern, dir, err)
	}
	return paths
}

// Load is [topo.Load] for a file that must be valid.
func Load(t testing.TB, path string, opts topo.Options) *topo.Machine {
	t.Helper()
	m, err := topo.Load(path, opts)
	if err != nil {
		t.Fatal(err)
	}
	return m
}

// Parse is [topo.Parse] for text that must be valid.
func Parse(t testing.TB, xml string, opts topo.Options) *topo.Machine {
	t.Helper()
	m, err := topo.Parse("test.xml", []byte(xml), opts)
	if err != nil {
		t.Fatal(err)
	}
	return m
}

// Restrict is [topo.Machine.Restrict] for GPUs that must exist.
func Restrict(t testing.TB, m *topo.Machine, devs ...int) *topo.Machine {
	t.Helper()
	m, err := m.Restrict(devs...)
	if err != nil {
		t.Fatal(err)
	}
	return m
}

// A Host is a regular machine: two Skylake sockets that share the switches, which
// share the GPUs and NICs. PCIe is Gen4 x16 (24 GB/s), an NVLink 20 GB/s and a NIC
// 100 Gb/s.
type Host struct {
	Switches, GPUs, NICs int
	Mesh                 [][]int // NVLinks between each two GPUs
	SwitchLinks          int     // NVLinks from each GPU to the NVSwitch
	GeForce              bool    // no P2P over PCIe and no GPUDirect RDMA
}

// XML returns the host's topology file.
func (h Host) XML() string {
	var b strings.Builder
	const pci = `<pci busid="%04x:%02x:00.0" link_speed="16 GT/s" link_width="16">`
	b.WriteString("<system version=\"1\">\n")
	for s := range h.Switches {
		fmt.Fprintf(&b, `<cpu numaid="%d" vendor="GenuineIntel" familyid="6" modelid="85">`+pci+"\n", 2*s/h.Switches, s, 1)
		for g := range h.GPUs {
			if g*h.Switches/h.GPUs == s {
				fmt.Fprintf(&b, pci+"%s</pci>\n", g, 2, h.gpu(g))
			}
		}
		for n := range h.NICs {
			if n*h.Switches/h.NICs == s {
				fmt.Fprintf(&b, pci+`<nic><net name="mlx5_%d" speed="100000" port="1" gdr="1"/></nic></pci>`+"\n", n, 3, n)
			}
		}
		b.WriteString("</pci></cpu>\n")
	}
	return b.String() + "</system>\n"
}

func (h Host) gpu(dev int) string {
	xml := fmt.Sprintf(`<gpu dev="%d" sm="80" gdr="%d">`, dev, map[bool]int{false: 1}[h.GeForce])
	if h.SwitchLinks > 0 {
		xml += fmt.Sprintf(`<nvlink count="%d" tclass="0x068000"/>`, h.SwitchLinks)
	}
	for peer := range h.Mesh {
		if count := h.Mesh[dev][peer]; count > 0 {
			xml += fmt.Sprintf(`<nvlink target="%04x:02:00.0" count="%d"/>`, peer, count)
		}
	}
	return xml + "</gpu>"
}
