package nvml_test

import (
	"fmt"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/topo/nvml"
)

func smi(args ...string) (string, error) {
	out, err := exec.Command("nvidia-smi", args...).Output()
	return regexp.MustCompile("\x1b\\[[0-9;]*m").ReplaceAllString(string(out), ""), err
}

func TestDetectionMatchesNvidiaSMI(t *testing.T) {
	if !nvml.Supported {
		t.Skip("built without NVML")
	}
	list, err := smi("--query-gpu=index,uuid,pci.bus_id,compute_cap,pcie.link.gen.max,pcie.link.width.max", "--format=csv,noheader")
	if err != nil {
		t.Skipf("no GPU: nvidia-smi: %v", err)
	}
	m, err := topo.Detect(topo.Options{GPUs: nvml.GPUs})
	if err != nil {
		t.Fatal(err)
	}
	t.Logf("nvidia-smi:\n%s\ndetected:\n%s\nnotes: %q", list, m.XML(), m.Notes)
	rows := strings.Split(strings.TrimSpace(list), "\n")
	if len(m.GPUs) != len(rows) {
		t.Fatalf("found %d GPUs, want %d", len(m.GPUs), len(rows))
	}
	for _, row := range rows {
		f := strings.Split(row, ", ")
		g := m.GPUByUUID(f[1])
		if g == nil || strconv.Itoa(g.Dev) != f[0] || fmt.Sprintf("%d.%d", g.SM/10, g.SM%10) != f[3] {
			t.Fatalf("%s is detected as %#v", row, g)
		}
		if strings.Contains(f[2], ":") && m.GPUByBusID(f[2]) != g {
			t.Errorf("%s has bus id %s", row, g.BusID)
		}
		// sysfs may know of a slower port above the GPU, but not of a faster link.
		gen, genErr := strconv.Atoi(f[4])
		width, widthErr := strconv.Atoi(f[5])
		if l := g.Uplink; genErr == nil && widthErr == nil && (l.Assumed || l.Gen > gen || l.Width > width) {
			t.Errorf("%s has %s", row, l.Spec())
		}
		checkNVLinks(t, g, f[1])
	}
	checkMatrix(t, m)
}

// checkNVLinks allows fewer links than nvidia-smi lists only where they may lead
// to GPUs out of sight.
func checkNVLinks(t *testing.T, g *topo.GPU, uuid string) {
	status, err := smi("nvlink", "--status", "-i", uuid)
	if err != nil {
		t.Logf("nvidia-smi nvlink: %v", err)
		return
	}
	want, got, switched := strings.Count(status, "GB/s"), 0, false
	for _, l := range g.Links {
		if l.Kind == topo.NVLink {
			got += l.Width
			switched = switched || l.Other(g.Node).Kind == topo.NVSwitchKind
		}
	}
	t.Logf("%v: %d NVLinks detected, %d active", g, got, want)
	if got > want || switched && got != want {
		t.Errorf("%v has %d NVLinks:\n%s", g, got, status)
	}
}

func checkMatrix(t *testing.T, m *topo.Machine) {
	matrix, err := smi("topo", "-m")
	if err != nil {
		t.Logf("nvidia-smi topo: %v", err)
		return
	}
	t.Logf("nvidia-smi topo -m:\n%s", matrix)
	for line := range strings.Lines(matrix) {
		var dev int
		if _, err := fmt.Sscanf(line, "GPU%d", &dev); err != nil {
			continue
		}
		for i, cell := range strings.Fields(line)[1 : 1+len(m.GPUs)] {
			p := m.GPUPath(m.GPUByDev(dev), m.GPUs[i])
			if (p.Type == topo.NVL) != strings.HasPrefix(cell, "NV") || p.Type == topo.NVL && cell != fmt.Sprint("NV", p.Bottleneck.Width) {
				t.Errorf("GPU %d to %v: got %v over %v, want %s", dev, m.GPUs[i], p.Type, p.Bottleneck, cell)
			}
		}
	}
}
