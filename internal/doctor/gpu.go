package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/transport/p2p/probe"
)

// GPU is a device that CUDA shows this process.
type GPU struct {
	Name, BusID string
	DMABuf      bool
}

// GPUTest is the outcome of real transfers between all GPUs.
type GPUTest struct {
	GPUs []GPU // by ordinal
	// Outcomes[a][b] is that of a's kernel on b's memory, also where a is b.
	Outcomes [][]error
	// NoChild says why some probe could have no process of its own.
	NoChild error
}

// ErrNoPeerAccess is the outcome for a pair to which the driver offers no P2P.
var ErrNoPeerAccess = errors.New("the driver offers no peer access")

func testGPUs(ctx context.Context) (*GPUTest, error) {
	count, err := cuda.Count()
	if err != nil {
		return nil, err
	}
	t, devices := new(GPUTest), make([]*cuda.Device, count)
	for i := range devices {
		if devices[i], err = cuda.Open(i); err != nil {
			return nil, err
		}
		t.GPUs, t.Outcomes = append(t.GPUs, GPU{devices[i].Name, devices[i].BusID, devices[i].DMABuf}), append(t.Outcomes, make([]error, count))
	}
	// The probes from one GPU overlap, and so share a child process.
	var sources errgroup.Group
	var once sync.Once
	noChild := func(why error) { once.Do(func() { t.NoChild = why }) }
	sources.SetLimit(4)
	for a, from := range devices {
		sources.Go(func() error {
			var probes sync.WaitGroup
			for b, to := range devices {
				probes.Go(func() { t.Outcomes[a][b] = testPair(ctx, probe.Prober{Device: from, NoChild: noChild}, to) })
			}
			probes.Wait()
			return nil
		})
	}
	return t, sources.Wait()
}

func testPair(ctx context.Context, p probe.Prober, to *cuda.Device) error {
	if can, err := p.Device.CanAccess(to); !can {
		return cmp.Or(err, ErrNoPeerAccess)
	}
	return p.Test(ctx, to)
}

func (e *exam) checkGPUs(ctx context.Context) {
	if e.TestGPUs == nil {
		return
	}
	c := e.check("cuda")
	var err error
	switch e.gpus, err = outwait(ctx, func() (*GPUTest, error) { return e.TestGPUs(ctx) }); {
	case errors.Is(err, cuda.ErrNoDriver) && len(e.machine.GPUs) == 0:
		c.say(Note, fmt.Sprintf("no GPU, so only host memory is served (%v)", err), "")
	case errors.Is(err, cuda.ErrNoDriver):
		c.say(Warning, fmt.Sprintf("the host has %s, but this process can use none (%v)", Count(len(e.machine.GPUs), "GPU"), err),
			"Install NVIDIA's driver, give the container or the job its GPUs, check CUDA_VISIBLE_DEVICES, and build with cgo.")
	case err != nil:
		c.say(Fault, err.Error(), "See whether nvidia-smi works, and whether the GPU is full or taken. After a driver update, reboot. NVSwitch needs nvidia-fabricmanager.")
		return
	}
	seen := 0
	if e.gpus != nil {
		seen = len(e.gpus.GPUs)
		e.checkKernels(c)
		e.checkP2P()
	}
	if e.config.Device >= seen {
		e.check("settings").say(Fault, fmt.Sprintf("GOCCL_DEVICE=%d matches nothing: this process sees %s", e.config.Device, Count(seen, "GPU")),
			"Correct or unset it. GPUs count from 0, among those that CUDA_VISIBLE_DEVICES leaves.")
	}
}

func (e *exam) checkKernels(c check) {
	var working []string
	for i, g := range e.gpus.GPUs {
		name := fmt.Sprintf("GPU %d (%s, %s)", i, g.Name, g.BusID)
		if err := e.gpus.Outcomes[i][i]; err != nil {
			c.say(Fault, fmt.Sprintf("%s fails a copy within its own memory: %v", name, err),
				"The kernels need sm_70 and a driver for CUDA 12, or later ones. Look for Xid errors in dmesg, and for other work that fills the GPU.")
		} else {
			working = append(working, name)
		}
	}
	if working != nil {
		c.ok("kernels run on %s", some(working))
	}
}

// gpuPath is pathBetween for CUDA's ordinals.
func (e *exam) gpuPath(a, b int) (_ topo.Path, known bool) {
	return e.pathBetween(e.gpus.GPUs[a].BusID, e.gpus.GPUs[b].BusID)
}

// pathBetween returns the path between the GPUs at two bus ids, if the topology has both.
func (e *exam) pathBetween(a, b string) (_ topo.Path, known bool) {
	from, to := e.machine.GPUByBusID(a), e.machine.GPUByBusID(b)
	if from == nil || to == nil || from == to {
		return topo.Path{}, false
	}
	return e.machine.GPUPath(from, to), true
}

// triesP2P reports whether a job would.
func (e *exam) triesP2P(a, b int) bool {
	path, known := e.gpuPath(a, b)
	return e.config.Transports.Has(config.P2P) && (!known || path.Direct)
}

const p2pRemedy = "Act on the acs and iommu findings. If there are none, update the driver: some offer P2P on GeForce cards that have none. " +
	"Jobs send these pairs through host memory; NCCL_P2P_DISABLE=1 does that without a warning."

func (e *exam) checkP2P() {
	type outcome struct {
		level        Level
		text, remedy string
	}
	if len(e.gpus.GPUs) == 1 {
		e.check("p2p").ok("one GPU has no peer to test")
		return
	}
	if why := e.gpus.NoChild; why != nil {
		e.check("p2p").say(Note, fmt.Sprintf("probes get no process of their own (%v), so a job cannot end one that is stuck", why),
			"If a pair stalls, set NCCL_P2P_DISABLE=1. A second process needs the default compute mode and free GPU memory.")
	}
	pairs := map[outcome][]string{}
	for a, row := range e.gpus.Outcomes {
		for b, err := range row {
			if a == b || row[a] != nil {
				continue
			}
			_, broken := errors.AsType[probe.BrokenError](err)
			var o outcome
			switch {
			case err == nil:
				o = outcome{OK, fmt.Sprintf("a kernel loaded and stored %d MiB intact", probe.Bytes>>20), ""}
			case broken:
				o = outcome{Fault, "the driver offers P2P, but " + err.Error(), p2pRemedy}
			case errors.Is(err, ErrNoPeerAccess):
				o = outcome{Note, err.Error(), "See `nvidia-smi topo -p2p r`. GeForce cards, MIG instances and many virtual machines have none."}
			default:
				o = outcome{Fault, "P2P could not be tested: " + err.Error(), "Run again when the GPUs are idle and have free memory."}
			}
			if o.level == Fault && !e.triesP2P(a, b) {
				o.level, o.text = Warning, o.text+" (jobs do not try it here)"
			}
			pairs[o] = append(pairs[o], fmt.Sprintf("%d→%d", a, b))
		}
	}
	for _, o := range slices.SortedFunc(maps.Keys(pairs), func(a, b outcome) int { return cmp.Compare(a.text, b.text) }) {
		e.check("p2p").say(o.level, fmt.Sprintf("GPUs %s: %s", some(pairs[o]), o.text), o.remedy)
	}
}
