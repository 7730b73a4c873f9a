package planner

import (
	"cmp"
	"math"
	"strings"
	"testing"

	"github.com/goccl/goccl/kernels"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/topo/topotest"
)

func imagine(t testing.TB, m *topo.Machine, hosts int, env map[string]string) *Imagined {
	t.Helper()
	job, err := Imagine(m, hosts, settings(t, env))
	if err != nil {
		t.Fatal(err)
	}
	return job
}

func floats(count int) *Request {
	return &Request{Count: count, Type: kernels.Float32, Op: kernels.Sum}
}

func (i *Imagined) large() (algorithm string, busGBps float64) {
	c := i.Planner.Choose(floats(LargeBytes / 4))
	return c.Option.Name, i.BusGBps(LargeBytes, c.Seconds)
}

func TestPredictionsAreNearPublishedFigures(t *testing.T) {
	for _, c := range []struct {
		file        string
		hosts, gpus int
		published   float64
	}{
		{"dgx1-v100.xml", 1, 8, 134.6},
		{"oci-h100.xml", 1, 8, 370},
		{"oci-h100.xml", 10, 1, 48.9},
		{"oci-h100.xml", 10, 2, 97.9},
		{"oci-h100.xml", 10, 4, 196.3},
		{"oci-h100.xml", 10, 8, 320.5},
		{"pcie-8x3090-ib.xml", 4, 8, 4.03},
	} {
		m := topotest.Load(t, topotest.Corpus(t, c.file)[0], topo.Options{})
		m = topotest.Restrict(t, m, []int{0, 1, 2, 3, 4, 5, 6, 7}[:c.gpus]...)
		algorithm, predicted := imagine(t, m, c.hosts, nil).large()
		if t.Logf("%+v: predicted %.1f with %s", c, predicted, algorithm); math.Abs(predicted/c.published-1) > 0.25 {
			t.Errorf("%s is more than 25%% off", c.file)
		}
	}
}

func TestEveryCorpusFilePlans(t *testing.T) {
	for _, path := range topotest.Corpus(t, "*.xml") {
		if strings.HasSuffix(path, ".graph.xml") {
			continue
		}
		t.Run(path[strings.LastIndex(path, "/")+1:], func(t *testing.T) {
			for _, hosts := range []int{1, 3} {
				job := imagine(t, topotest.Load(t, path, topo.Options{}), hosts, nil)
				checkPlanner(t, cmp.Or(job.Sockets, job.Planner), ownLanes)
			}
		})
	}
}

func TestTheLinksDecide(t *testing.T) {
	for _, c := range []struct {
		machine     string
		hosts       int
		env         map[string]string
		algorithm   string
		least, most float64
	}{
		{topotest.Mesh, 1, nil, "Ring", 100, 120},
		{topotest.Mesh, 1, map[string]string{"NCCL_P2P_DISABLE": "1"}, "Ring", 9, 10},
		{topotest.Mesh, 1, map[string]string{"NCCL_ALGO": "TwoShot"}, "TwoShot", 5, 24},
		{topotest.SlowSlot, 1, nil, "TwoShot", 200, 240},
		{topotest.SlowSlot, 64, map[string]string{"NCCL_ALGO": "Ring", "GOCCL_HIERARCHICAL": "0"}, "Ring", 11, 12},
		// Two hosts exchange the buffer once, where a ring sends it twice.
		{topotest.SlowSlot, 2, map[string]string{"NCCL_ALGO": "Ring"}, "HierRing", 20, 22.5},
		{topotest.SlowSlot, 10_000, map[string]string{"NCCL_ALGO": "Tree", "GOCCL_HIERARCHICAL": "1"}, "HierTree", 11, 12},
	} {
		algorithm, predicted := imagine(t, fixture(t, c.machine), c.hosts, c.env).large()
		if algorithm != c.algorithm || predicted < c.least || predicted > c.most {
			t.Errorf("%+v: predicted %.1f with %s", c, predicted, algorithm)
		}
	}
}

// The first job that a sample stands for costs about what the last whole one does.
func TestSamplingKeepsThePrice(t *testing.T) {
	m := fixture(t, topotest.Mesh)
	whole, sampled := imagine(t, m, sampleHosts, nil), imagine(t, m, sampleHosts+1, nil)
	for option, o := range whole.Planner.Options(plan.AllReduce, 0) {
		if !whole.Planner.Serves(o, floats(1)) {
			continue
		}
		for _, count := range []int{256, LargeBytes / 4} {
			a, b := whole.Planner.Tune(o, floats(count)), sampled.Planner.Tune(sampled.Planner.Options(plan.AllReduce, 0)[option], floats(count))
			if ratio := b.Seconds / a.Seconds; ratio < 0.99 || ratio > 1.35 {
				t.Errorf("%s of %d elements takes %.2f times as long with one more host", o.Name, count, ratio)
			}
		}
	}
}

func BenchmarkPrice100000Ranks(b *testing.B) {
	m := fixture(b, topotest.Switched)
	for b.Loop() {
		imagine(b, m, 100_000/len(m.GPUs), nil).large()
	}
}
