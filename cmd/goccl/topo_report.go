package main

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/planner"
	"github.com/goccl/goccl/kernels"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/ring"
	"github.com/goccl/goccl/topo"
)

// topoReport is what `goccl topo` finds. Its exported fields are the JSON, in
// which GPUs go by their dev numbers and bandwidths are GB/s.
type topoReport struct {
	Source string      `json:"source"`
	Nodes  int         `json:"nodes"`
	GPUs   []reportGPU `json:"gpus"`
	NICs   []reportNIC `json:"nics"`

	Rings     []reportRing `json:"rings"`
	RingsGBps float64      `json:"rings_gbps"`
	BoundGBps float64      `json:"bound_gbps"`
	// Chains are a host's parts of the trees.
	Chains [][]int `json:"tree_chains"`

	// Predicted is always true: nothing below is measured.
	Predicted bool    `json:"predicted"`
	Algorithm string  `json:"algorithm,omitempty"`
	BusGBps   float64 `json:"busbw_gbps"`
	// TCPBusGBps is set where BusGBps takes RDMA for granted.
	TCPBusGBps  float64       `json:"tcp_busbw_gbps,omitempty"`
	ByAlgorithm []reportPrice `json:"by_algorithm"`
	BySize      []reportPrice `json:"by_size"`
	Limit       string        `json:"limit,omitempty"`
	Notes       []string      `json:"notes"`

	machine *topo.Machine
	limits  []*topo.Link
}

type reportGPU struct {
	Dev   int    `json:"dev"`
	BusID string `json:"busid"`
	NUMA  int    `json:"numa"`
}

type reportNIC struct {
	Name string  `json:"name"`
	RDMA bool    `json:"rdma"`
	GBps float64 `json:"gbps"`
	NUMA int     `json:"numa"`
}

type reportRing struct {
	GPUs []int   `json:"gpus"`
	GBps float64 `json:"gbps"`
	In   string  `json:"in,omitempty"`
	Out  string  `json:"out,omitempty"`
}

// reportPrice is an AllReduce of float32.
type reportPrice struct {
	Bytes      int     `json:"bytes"`
	Algorithm  string  `json:"algorithm"`
	Protocol   string  `json:"protocol"`
	ChunkBytes int     `json:"chunk_bytes"`
	Micros     float64 `json:"time_us"`
	BusGBps    float64 `json:"busbw_gbps"`
}

func newTopoReport(source string, m *topo.Machine, nodes int, cfg *config.Config) (*topoReport, error) {
	r := &topoReport{
		Source: source, Nodes: nodes, Predicted: true, Notes: append([]string{}, m.Notes...), machine: m,
		GPUs: []reportGPU{}, NICs: []reportNIC{}, Rings: []reportRing{}, Chains: [][]int{},
		ByAlgorithm: []reportPrice{}, BySize: []reportPrice{},
	}
	for _, g := range m.GPUs {
		r.GPUs = append(r.GPUs, reportGPU{g.Dev, g.BusID, g.NUMA().Number})
	}
	for _, n := range m.NICs {
		r.NICs = append(r.NICs, reportNIC{n.String(), n.RDMA, n.GBps, n.NUMA().Number})
	}
	if len(m.GPUs) == 0 {
		return r, nil
	}
	packing, err := ring.Pack(m, ring.Options{MultiHost: nodes > 1, CrossNIC: ring.CrossNICSetting(cfg.CrossNIC)})
	if err != nil {
		return nil, err
	}
	if r.addRings(packing); nodes*len(m.GPUs) == 1 {
		return r, nil
	}
	job, err := planner.Imagine(m, nodes, cfg)
	if err != nil {
		return nil, fmt.Errorf("--nodes: %w", err)
	}
	r.addPredictions(job)
	r.explainLimit(packing)
	return r, nil
}

func (r *topoReport) addRings(p *ring.Packing) {
	r.RingsGBps, r.BoundGBps = significant(p.TotalGBps), significant(p.BoundGBps)
	for _, found := range p.Rings {
		// A rate is not rounded, so that the rings add up to what their links hold.
		entry := reportRing{GBps: p.RingGBps}
		if found.In != nil {
			entry.In, entry.Out = found.In.String(), found.Out.String()
		}
		for _, g := range found.GPUs {
			entry.GPUs = append(entry.GPUs, g.Dev)
		}
		r.Rings = append(r.Rings, entry)
	}
}

func (r *topoReport) addPredictions(job *planner.Imagined) {
	const t, op = kernels.Float32, kernels.Sum
	large := planner.LargeBytes / t.Size()
	request := func(count int) *planner.Request { return &planner.Request{Count: count, Type: t, Op: op} }
	price := func(c planner.Choice) reportPrice {
		bytes := c.Shape.Count * t.Size()
		return reportPrice{
			bytes, c.Option.Name, map[bool]string{true: "LL", false: "Simple"}[c.Lines],
			c.Shape.ChunkLen * t.Size(), significant(c.Seconds * 1e6), significant(job.BusGBps(bytes, c.Seconds)),
		}
	}
	for count := 2; count <= large; count *= 2 {
		r.BySize = append(r.BySize, price(job.Planner.Choose(request(count))))
	}
	for _, option := range job.Planner.Options(plan.AllReduce, 0) {
		if job.Planner.Serves(option, request(large)) {
			r.ByAlgorithm = append(r.ByAlgorithm, price(job.Planner.Tune(option, request(large))))
		}
	}
	best := r.BySize[len(r.BySize)-1]
	r.Algorithm, r.BusGBps = best.Algorithm, best.BusGBps
	if job.Sockets != nil {
		r.TCPBusGBps = price(job.Sockets.Choose(request(large))).BusGBps
	}
	for _, seats := range job.Layout.Chains {
		var devs []int
		for _, seat := range seats {
			devs = append(devs, r.GPUs[seat].Dev)
		}
		r.Chains = append(r.Chains, devs)
	}
}

// significant keeps four digits, which is more than any prediction deserves.
func significant(x float64) float64 {
	x, _ = strconv.ParseFloat(strconv.FormatFloat(x, 'e', 3, 64), 64)
	return x
}

// explainLimit names the links that bound the rings. A NIC in too slow a slot
// comes first, since that is what an owner can mend.
func (r *topoReport) explainLimit(p *ring.Packing) {
	r.limits = p.Limits
	var slow []string
	var slots []*topo.Link
	for _, nic := range r.machine.NICs {
		why, throttled := nic.Throttled()
		full := slices.ContainsFunc(p.Loads, func(l ring.Load) bool { return l.Link == nic.PCIe && l.GBps > 0.99*l.Link.GBps })
		if throttled && full {
			slow, slots = append(slow, why), append(slots, nic.PCIe)
		} else if throttled {
			r.Notes = append(r.Notes, why)
		}
	}
	if slow != nil {
		if r.Limit, r.limits = slow[0], slots; len(slow) > 1 {
			r.Limit += fmt.Sprintf("; %d NICs are held back by their slots", len(slow))
		}
		return
	}
	r.Limit = describeLinks(p.Limits)
	// Say why the links' own rates do not add up to the bound.
	switch crossings := totalGBps(p.Limits) / p.BoundGBps; {
	case r.stages(p):
		r.Limit += "; some hops go through host memory, for want of P2P or GPUDirect RDMA, and cross PCIe links more than once"
	case crossings < 0.99:
		r.Limit += "; that is the rate each way, and rings run both ways"
	case crossings > 1.5:
		r.Limit += fmt.Sprintf("; each ring makes about %.0f such crossings", crossings)
	}
}

func (r *topoReport) stages(p *ring.Packing) bool {
	m := r.machine
	return slices.ContainsFunc(p.Limits, func(l *topo.Link) bool { return l.Kind == topo.PCIe }) &&
		slices.ContainsFunc(p.Rings, func(found ring.Ring) bool {
			for i, g := range found.GPUs[1:] {
				if !m.GPUPath(found.GPUs[i], g).Direct {
					return true
				}
			}
			return found.In != nil && !m.NICPath(found.GPUs[0], found.In).Direct
		})
}

func totalGBps(links []*topo.Link) (total float64) {
	for _, l := range links {
		total += l.GBps
	}
	return total
}

func describeLinks(links []*topo.Link) string {
	const mostNamed = 3
	total := totalGBps(links)
	if len(links) > 1 {
		for _, end := range []*topo.Node{links[0].A, links[0].B} {
			if !slices.ContainsFunc(links, func(l *topo.Link) bool { return l.A != end && l.B != end || l.Kind != links[0].Kind }) {
				return fmt.Sprintf("every ring must cross one of the %d %v connections of %v, which carry %s GB/s together", len(links), links[0].Kind, end, number(total))
			}
		}
	}
	var names []string
	for _, l := range links[:min(len(links), mostNamed)] {
		if l.Kind == topo.Line {
			names = append(names, fmt.Sprintf("the port %v", l))
		} else {
			names = append(names, fmt.Sprintf("the link from %v", l))
		}
	}
	if len(links) == 1 {
		return "every ring must cross " + names[0]
	}
	if len(links) > mostNamed {
		names = append(names[:2], fmt.Sprintf("%d more", len(links)-2))
	}
	return fmt.Sprintf("every ring must cross one of %d links, which carry %s GB/s together: %s and %s",
		len(links), number(total), strings.Join(names[:len(names)-1], ", "), names[len(names)-1])
}
