package comm

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/internal/planner"
	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/topo/nvml"
)

// topology is what a rank knows of the hardware before it has a GPU.
type topology struct {
	// machine is the overlay, or else the host without its GPUs.
	machine *topo.Machine
	// wiring serves host memory, and under an overlay device memory too.
	wiring planner.Wiring
}

// survey comes before joining, so that a broken file is reported at once.
func survey(cfg *config.Config) (t topology, err error) {
	opts := planner.TopoOptions(cfg)
	if t.machine, err = topo.Detect(opts); err == nil && cfg.TopoOverlay != "" {
		t.machine, err = topo.Load(cfg.TopoOverlay, opts)
	}
	return t, err
}

// agreeOnHosts ends joining. On one host all memory is alike, and ranks need not talk.
func (c *Comm) agreeOnHosts(ctx context.Context) (err error) {
	t := &c.topology
	if err := c.placeRDMA(); err != nil {
		return err
	}
	if len(c.job.Hosts) == 1 && !c.job.Overlaid {
		return c.dump(t.machine.XML)
	}
	view := planner.View{XML: string(t.machine.XML()), NUMA: c.nodeOf(c.rank)}
	if c.job.Overlaid {
		host, seat := c.family.job.Place(c.family.rank)
		if ranks, gpus := len(c.family.job.Hosts[host]), len(t.machine.GPUs); ranks > gpus {
			return fmt.Errorf("GOCCL_TOPO_OVERLAY: a host has %d ranks, but %s has only %d GPUs", ranks, c.config.TopoOverlay, gpus)
		}
		view = planner.Overlay(t.machine)[seat]
	}
	t.wiring, err = c.agree(ctx, view)
	return err
}

// placeRDMA divides the nearest NICs among the host's ranks on our NUMA node.
func (c *Comm) placeRDMA() error {
	if c.wasSplitOff() { // it has its parent's
		return nil
	}
	if c.rdma.LinkBytes() > 0 && !c.job.Overlaid {
		host, _ := c.job.Place(c.rank)
		node := c.nodeOf(c.rank)
		rivals := slices.DeleteFunc(slices.Clone(c.job.Hosts[host]), func(rank int) bool { return c.nodeOf(rank) != node })
		c.rdma.PlaceHost(c.topology.machine, node, slices.Index(rivals, c.rank), len(rivals))
	}
	if len(c.job.Hosts) == 1 {
		return nil
	}
	return c.rdma.CheckFilter()
}

// nodeOf returns the NUMA node that a rank of our host is confined to, or -1.
func (c *Comm) nodeOf(rank int) int {
	cpus := &c.job.Members[rank].CPUs
	for _, node := range c.topology.machine.NUMANodes {
		outside := *cpus
		for _, cpu := range node.CPUs {
			outside.Clear(cpu)
		}
		if outside.Count() == 0 {
			return node.Number
		}
	}
	return -1
}

var nvmlGPUs = sync.OnceValues(nvml.GPUs)

// agreeOnGPUs returns the wiring for device memory, and the node of the rank's GPU.
func (c *Comm) agreeOnGPUs(ctx context.Context, own *cuda.Device, gpus []planner.GPU) (planner.Wiring, hostmem.Node, error) {
	oneGPU := !slices.ContainsFunc(gpus, func(g planner.GPU) bool { return g.UUID != gpus[0].UUID })
	alone := oneGPU && len(c.job.Hosts) == 1
	found, err := c.sightGPU(own, !c.job.Overlaid && (!alone || c.dumps()))
	if err != nil {
		return nil, hostmem.FirstTouch, err
	}
	m, g, described := found.machine, found.gpu, found.listed
	view, node := planner.View{XML: string(m.XML()), NUMA: g.NUMA().Number}, hostmem.OnNode(g.NUMA().Number)
	switch {
	case c.job.Overlaid:
		return c.topology.wiring, node, nil
	case alone:
		return nil, node, c.dump(m.XML)
	case described || c.config.TopoFile != "": // else NVLinks may exist unseen
		view.GPU = g.BusID
	}
	wiring, err := c.agree(ctx, view)
	return wiring, node, err
}

// sighting is the result of detectWith.
type sighting struct {
	machine *topo.Machine
	gpu     *topo.GPU
	listed  bool
}

// sightGPU looks at the host once for the whole family.
func (c *Comm) sightGPU(own *cuda.Device, withNVML bool) (s sighting, err error) {
	f := c.family
	f.sighting.Lock()
	defer f.sighting.Unlock()
	if s, known := f.sightings[withNVML]; known {
		return s, nil
	}
	var listed []topo.GPUInfo
	if withNVML {
		if listed, err = nvmlGPUs(); err != nil {
			c.log.Warn("NVML does not describe every GPU, so plans may miss some links", "cause", err)
		}
	}
	if s.machine, s.gpu, s.listed, err = detectWith(own, listed, planner.TopoOptions(c.config)); err == nil {
		if f.sightings[withNVML] = s; len(f.sightings) == 1 { // before any link reads it
			c.rdma.PlaceGPU(s.machine, s.gpu)
		}
	}
	return s, err
}

// detectWith describes the host with the listed GPUs and the rank's own, and says
// whether that was listed.
func detectWith(own *cuda.Device, listed []topo.GPUInfo, opts topo.Options) (m *topo.Machine, g *topo.GPU, wasListed bool, err error) {
	uuid := hex.EncodeToString(own.UUID[:])
	find := func() *topo.GPU {
		for _, g := range m.GPUs {
			if strings.HasSuffix(strings.ReplaceAll(g.UUID, "-", ""), uuid) {
				return g
			}
		}
		return m.GPUByBusID(own.BusID) // a MIG instance has a UUID of its own
	}
	opts.GPUs = func() ([]topo.GPUInfo, error) { return listed, nil }
	if m, err = topo.Detect(opts); err != nil {
		return nil, nil, false, err
	}
	if g = find(); g != nil {
		return m, g, true, nil
	}
	listed = append(slices.Clone(listed), topo.GPUInfo{Dev: own.Ordinal, BusID: own.BusID, UUID: "GPU-" + uuid, SM: 10*own.Major + own.Minor})
	if m, err = topo.Detect(opts); err != nil {
		return nil, nil, false, err
	}
	return m, find(), false, nil
}

func (c *Comm) dumps() bool {
	return c.config.TopoDumpFile != "" && c.config.TopoDumpRank == c.rank && !c.wasSplitOff()
}

func (c *Comm) dump(xml func() []byte) error {
	if !c.dumps() {
		return nil
	}
	if err := os.WriteFile(c.config.TopoDumpFile, xml(), 0o666); err != nil {
		return fmt.Errorf("NCCL_TOPO_DUMP_FILE: %w", err)
	}
	return nil
}

// agree takes three steps. Each host's first rank fuses its ranks' views and tells
// everyone the host's kind. The first host of each kind searches for its layout.
// Everyone gets those layouts.
func (c *Comm) agree(ctx context.Context, view planner.View) (planner.Wiring, error) {
	own, err := c.fuseViews(ctx, view)
	if err != nil {
		return nil, err
	}
	var kind, sent []byte
	if own != nil {
		kind = own.Kind()
	}
	kinds, err := c.plane.Gather(ctx, "topology/kinds", kind)
	if err != nil {
		return nil, err
	}
	if own != nil && slices.IndexFunc(kinds, func(k []byte) bool { return slices.Equal(k, kind) }) == c.rank {
		if err = own.Search(); err == nil {
			sent, err = json.Marshal(own)
		}
		if err != nil {
			return nil, err
		}
	}
	layouts, err := c.plane.Gather(ctx, "topology/layouts", sent)
	if err != nil {
		return nil, err
	}
	byKind := map[string]*planner.Layout{}
	for rank, text := range layouts {
		if len(text) == 0 {
			continue
		}
		l := new(planner.Layout)
		if err = json.Unmarshal(text, l); err == nil {
			err = l.Open()
		}
		if err != nil {
			return nil, fmt.Errorf("the topology from rank %d: %w", rank, err)
		}
		byKind[string(kinds[rank])] = l
	}
	wiring := make(planner.Wiring, len(c.job.Hosts))
	for host, ranks := range c.job.Hosts {
		wiring[host] = byKind[string(kinds[ranks[0]])]
		if alike := host > 0 && wiring[host] == wiring[host-1] && len(ranks) == len(c.job.Hosts[host-1]); alike {
			continue
		}
		if err := wiring[host].Check(c.job, host); err != nil {
			return nil, fmt.Errorf("the topology of rank %d's host: %w", ranks[0], err)
		}
	}
	return wiring, nil
}

// report is a rank's view, for its host's first rank.
type report struct {
	planner.View
	WantsWhole bool // to dump it
}

// fuseViews returns the host's unsearched layout on its first rank, and nil on the rest.
func (c *Comm) fuseViews(ctx context.Context, view planner.View) (*planner.Layout, error) {
	const topic = "topology/views"
	host, seat := c.job.Place(c.rank)
	ranks := c.job.Hosts[host]
	if seat > 0 {
		text, err := json.Marshal(report{view, c.dumps()})
		if err == nil {
			err = c.plane.Send(ctx, ranks[0], topic, text)
		}
		if err == nil && c.dumps() {
			text, err = c.plane.Recv(ctx, ranks[0], topic)
		}
		if err != nil {
			return nil, err
		}
		return nil, c.dump(func() []byte { return text })
	}
	views, dumpers := []planner.View{view}, []int(nil)
	for _, rank := range ranks[1:] {
		var r report
		text, err := c.plane.Recv(ctx, rank, topic)
		if err == nil {
			err = json.Unmarshal(text, &r)
		}
		if err != nil {
			return nil, err
		}
		if views = append(views, r.View); r.WantsWhole {
			dumpers = append(dumpers, rank)
		}
	}
	l, whole, err := planner.NewLayout(views, c.job.Rules(host), len(c.job.Hosts) > 1)
	if err != nil {
		return nil, err
	}
	for _, rank := range dumpers {
		if err := c.plane.Send(ctx, rank, topic, whole.XML()); err != nil {
			return nil, err
		}
	}
	return l, c.dump(whole.XML)
}
