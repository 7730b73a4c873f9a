package topo_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/topo/topotest"
)

func TestCorpusFilesLoad(t *testing.T) {
	type facts struct {
		gpus, nics int
		uniform    bool
		toNIC      topo.PathType // from GPU 0 to its nearest
	}
	for name, want := range map[string]facts{
		"amd-mi300-8p": {8, 8, true, topo.PXB}, "aws-g5": {8, 1, false, topo.PHB},
		"aws-p4d": {8, 4, true, topo.PIX}, "aws-p5": {8, 32, false, topo.PIX},
		"azure-nc96v4": {4, 1, false, topo.PHB}, "azure-ndv2": {8, 1, false, topo.PHB},
		"azure-ndv4": {8, 8, false, topo.PIX}, "azure-ndv5": {8, 8, false, topo.PIX},
		"dgx1-v100": {8, 3, false, topo.PHB}, "modal-b200-vm": {8, 13, true, topo.PHB},
		"oci-a100-flat": {8, 8, false, topo.PIX}, "oci-h100": {8, 16, true, topo.PIX},
		"pcie-4x4090-k8s": {4, 61, false, topo.SYS}, "pcie-8x3090-ib": {8, 1, false, topo.SYS},
	} {
		m := topotest.Load(t, topotest.Corpus(t, name+".xml")[0], topo.Options{})
		_, uniform := m.Uniform()
		equal(t, name, facts{len(m.GPUs), len(m.NICs), uniform, m.NICPath(m.GPUs[0], m.NearestNICs(m.GPUs[0])[0]).Type}, want)
		checkRoundTrip(t, m)
		checkPaths(t, m)
	}
}

// The two hosts number their GPUs differently, so rows are compared as sets.
func TestDGX1MatchesNvidiaSMI(t *testing.T) {
	m := topotest.Load(t, topotest.Corpus(t, "dgx1-v100.xml")[0], topo.Options{})
	rows := strings.Split(readText(t, topotest.Corpus(t, "dgx1-v100.smi.txt")[0]), "\n")[1:]
	for i, g := range m.GPUs {
		var got []string
		for _, peer := range m.GPUs {
			switch p := m.GPUPath(g, peer); p.Type {
			case topo.LOC:
				got = append(got, "X")
			case topo.NVL:
				got = append(got, fmt.Sprint("NV", p.Bottleneck.Width))
			default:
				got = append(got, p.Type.String())
			}
		}
		want := strings.Fields(rows[i])[1:9]
		prints(t, g.String(), slices.Sorted(slices.Values(got)), fmt.Sprint(slices.Sorted(slices.Values(want))))
	}
}

func TestCorpusSysfs(t *testing.T) {
	for _, c := range []struct{ archive, into, root, want string }{
		// Four sockets, and node -1 for eth0, whose node the kernel does not know.
		{"xeon-ib", "", "40intel64-2g2n4c+pci", "5 nodes, GPUs [], NICs [qib0 0000:43:00.0 5 ib0 0000:43:00.0 1.25 eth0 0000:02:00.0 0.125]"},
		{"pci-domain32", "", "2pa-pcidomain32bits", "1 nodes, GPUs [], NICs [ens3 0000:00:03.0 1.25]"},
		{"ghw-1gpu", "", "", "1 nodes, GPUs [0000:06:00.0], NICs []"},
		{"h100-class-infiniband", "sys/class/infiniband", "", "1 nodes, GPUs [], NICs [mlx5_0  50 mlx5_1  50 " +
			"mlx5_4  50 mlx5_5  50 mlx5_6  50 mlx5_7  50 mlx5_8  50 mlx5_9  50 mlx5_bond_0  25]"},
	} {
		archive := topotest.Corpus(t, c.archive+".sysfs.tar.gz")[0]
		h := fakeHost{topotest.Sysfs{T: t, Root: t.TempDir()}}
		into := filepath.Join(h.Root, c.into)
		h.Must(os.MkdirAll(into, 0o755))
		if out, err := exec.Command("tar", "-xzf", archive, "-C", into, "--exclude=memory[0-9]*").CombinedOutput(); err != nil {
			t.Fatalf("tar: %v\n%s", err, out)
		}
		h.Root = filepath.Join(h.Root, c.root)
		m := h.detect(topo.Options{GPUs: topo.SysfsGPUs(h.Root)})
		var gpus, nics []string
		for _, g := range m.GPUs {
			gpus = append(gpus, g.BusID)
		}
		for _, n := range m.NICs {
			nics = append(nics, fmt.Sprintf("%v %s %v", n, n.BusID, n.GBps))
		}
		equal(t, c.archive, fmt.Sprintf("%d nodes, GPUs %v, NICs %v", len(m.NUMANodes), gpus, nics), c.want)
	}
}
