package ring_test

import (
	"math"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/goccl/goccl/ring"
	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/topo/topotest"
)

const aim = 0.95 // of the bound

func corpusMachine(t *testing.T, name string) *topo.Machine {
	return topotest.Load(t, topotest.Corpus(t, name)[0], topo.Options{})
}

func TestCorpusReachesItsBounds(t *testing.T) {
	for _, path := range topotest.Corpus(t, "*.xml") {
		if strings.HasSuffix(path, ".graph.xml") {
			continue
		}
		m := topotest.Load(t, path, topo.Options{})
		for i, opts := range []ring.Options{{}, {MultiHost: true}, {MultiHost: true, CrossNIC: ring.CrossNever}} {
			p, took := pack(t, m, opts)
			t.Logf("%-20s %-8s %s", filepath.Base(path), []string{"one host", "many", "same NIC"}[i], describe(p, took))
			if p.TotalGBps < aim*p.BoundGBps {
				t.Errorf("%s with %+v misses the aim", filepath.Base(path), opts)
			}
		}
	}
}

func TestDGX1HasSixRings(t *testing.T) {
	if p, took := pack(t, corpusMachine(t, "dgx1-v100.xml"), ring.Options{}); len(p.Rings) != 6 || !near(p.TotalGBps, 120) {
		t.Error(describe(p, took))
	}
}

func TestDGX1SubsetsReachTheirBounds(t *testing.T) {
	dgx := corpusMachine(t, "dgx1-v100.xml")
	for _, opts := range []ring.Options{{}, {MixPCIe: true}} {
		worst, exact, subsets, slowest := 1.0, 0, 0, time.Duration(0)
		for set := range 1 << 8 {
			var devs []int
			for dev := range 8 {
				if set>>dev&1 == 1 {
					devs = append(devs, dev)
				}
			}
			if len(devs) < 2 {
				continue
			}
			p, took := pack(t, topotest.Restrict(t, dgx, devs...), opts)
			if p.TotalGBps < aim*p.BoundGBps {
				t.Errorf("GPUs %v with %+v: %s", devs, opts, describe(p, took))
			}
			if subsets++; near(p.TotalGBps, p.BoundGBps) {
				exact++
			}
			worst, slowest = min(worst, p.TotalGBps/p.BoundGBps), max(slowest, took)
		}
		t.Logf("%+v: %d of %d subsets meet the bound, the worst has %.1f%%, the slowest took %v", opts, exact, subsets, 100*worst, slowest)
	}
}

func TestTotalsAreNearPublishedBusBandwidths(t *testing.T) {
	for _, c := range []struct {
		file      string
		devs      []int
		multiHost bool
		published float64
	}{
		{"dgx1-v100.xml", nil, false, 134.6},
		{"oci-h100.xml", nil, false, 370},
		{"oci-h100.xml", []int{0}, true, 48.9},
		{"oci-h100.xml", []int{0, 1}, true, 97.9},
		{"oci-h100.xml", []int{0, 1, 2, 3}, true, 196.3},
		{"oci-h100.xml", nil, true, 320.5},
		{"pcie-8x3090-ib.xml", nil, true, 4.03},
	} {
		m := corpusMachine(t, c.file)
		if c.devs != nil {
			m = topotest.Restrict(t, m, c.devs...)
		}
		p, took := pack(t, m, ring.Options{MultiHost: c.multiHost})
		t.Logf("%s, %d GPUs: %s; published %v", c.file, len(m.GPUs), describe(p, took), c.published)
		if math.Abs(p.TotalGBps/c.published-1) > 0.25 {
			t.Errorf("%s is more than 25%% off", c.file)
		}
	}
}
