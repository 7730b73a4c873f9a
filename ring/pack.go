package ring

import (
	"errors"
	"fmt"
	"slices"

	"github.com/goccl/goccl/topo"
)

// MaxRings is the most rings that Pack returns.
const MaxRings = 32

// CrossNIC says whether a ring may leave a host by another NIC than it entered.
type CrossNIC int

// The meanings of NCCL_CROSS_NIC. The zero value is NCCL's default.
const (
	CrossIfFaster CrossNIC = iota // NCCL_CROSS_NIC=2
	CrossNever                    // NCCL_CROSS_NIC=0
	CrossFreely                   // NCCL_CROSS_NIC=1
)

// CrossNICSetting converts a value of NCCL_CROSS_NIC.
func CrossNICSetting(value int) CrossNIC {
	return map[int]CrossNIC{0: CrossNever, 1: CrossFreely, 2: CrossIfFaster}[value]
}

// Options say which rings Pack looks for.
type Options struct {
	// MultiHost asks for this host's part of rings through many hosts: in by a
	// NIC, through every GPU, out by a NIC. Only the GPUs' nearest NICs are used.
	MultiHost bool
	CrossNIC  CrossNIC
	// MixPCIe lets rings within one host use PCIe even where NVLink alone closes
	// a ring. Otherwise they do not, because such a hop is usually staged through
	// host memory and its latency would hold up every collective.
	MixPCIe bool
}

// A Ring visits every GPU once. Data flows from each GPU to the next, and from
// the last to the first: directly, or over the network if In and Out are set.
type Ring struct {
	GPUs    []*topo.GPU
	In, Out *topo.NIC
}

// A Load is the traffic that all rings together put on one direction of a link.
type Load struct {
	Link *topo.Link
	From *topo.Node
	GBps float64 // of Link.GBps, protocol overhead included
}

// A Packing is a set of rings that run at the same time and the same rate. The
// rates of a lone GPU on a lone host are zero: its ring crosses no link.
type Packing struct {
	Rings     []Ring
	RingGBps  float64
	TotalGBps float64 // the predicted bus bandwidth of a large ring collective
	// BoundGBps is a total that no rings of the kind asked for can exceed, even if
	// there were any number of them, each at its own rate.
	BoundGBps float64
	// Limits are the links whose capacity sets BoundGBps.
	Limits []*topo.Link
	// NVLinkOnly says that the rings and the bound leave PCIe out; see MixPCIe.
	NVLinkOnly bool
	Loads      []Load
}

// Orders returns each ring as indices into the machine's GPUs.
func (p *Packing) Orders() [][]int {
	orders := make([][]int, len(p.Rings))
	for i, r := range p.Rings {
		for _, g := range r.GPUs {
			orders[i] = append(orders[i], g.Index)
		}
	}
	return orders
}

// Pack fits rings into a machine's links. It counts steps, not time, so a given
// build always finds the same rings for the same machine.
func Pack(m *topo.Machine, opts Options) (*Packing, error) {
	switch {
	case opts.CrossNIC < CrossIfFaster || opts.CrossNIC > CrossFreely:
		return nil, fmt.Errorf("pack rings: unknown CrossNIC %d", opts.CrossNIC)
	case len(m.GPUs) == 0:
		return nil, errors.New("pack rings: the machine has no GPU")
	case opts.MultiHost && len(m.NICs) == 0:
		return nil, errors.New("pack rings across hosts: the machine has no NIC")
	case opts.MultiHost:
		return packAcrossHosts(newProblem(m, opts), opts.CrossNIC), nil
	case len(m.GPUs) == 1:
		return &Packing{Rings: []Ring{{GPUs: slices.Clone(m.GPUs)}}}, nil
	}
	p := newProblem(m, opts)
	if nvlink := p.narrowed(true, false); !opts.MixPCIe {
		b := newBounds(nvlink)
		if tours := search(nvlink, b, 0); len(tours) > 0 {
			packing := p.packing(tours, b)
			packing.NVLinkOnly = true
			return packing, nil
		}
	}
	b := newBounds(p)
	return p.packing(search(p, b, 0), b), nil
}

// packAcrossHosts packs with all the freedom allowed, then gives up PCIe hops
// between GPUs and the crossing of NICs where that costs next to nothing.
func packAcrossHosts(p *problem, cross CrossNIC) *Packing {
	const nearlyAll = 0.98
	b := newBounds(p)
	tours := search(p, b, 0)
	floor := nearlyAll * p.total(tours)

	var plainer []*problem
	if cross == CrossIfFaster {
		plainer = append(plainer, p.narrowed(true, true), p.narrowed(false, true))
	}
	for _, q := range append(plainer, p.narrowed(true, false)) {
		if !slices.ContainsFunc(tours, q.forbids) {
			break
		}
		if found := search(q, newBounds(q), floor); q.total(found) >= floor {
			tours = found
			break
		}
	}
	return p.packing(tours, b)
}

func (p *problem) packing(tours []tour, b *bounds) *Packing {
	out := &Packing{TotalGBps: p.total(tours), BoundGBps: b.gbps}
	out.RingGBps = out.TotalGBps / float64(len(tours))
	out.BoundGBps = max(out.BoundGBps, min(out.TotalGBps, b.gbps*(1+epsilon))) // rounding
	for _, t := range tours {
		var r Ring
		for _, a := range t {
			if a.from == network {
				r.In = p.nics[a.nic]
				continue
			}
			r.GPUs = append(r.GPUs, p.machine.GPUs[a.from])
			if a.to == network {
				r.Out = p.nics[a.nic]
			}
		}
		out.Rings = append(out.Rings, r)
	}
	for lane, load := range p.loads(tours) {
		if load > 0 {
			link, from := p.link(lane)
			out.Loads = append(out.Loads, Load{link, from, load * out.RingGBps})
		}
	}
	for _, toll := range b.tightest.tolls {
		if link, _ := p.link(toll.lane); !slices.Contains(out.Limits, link) {
			out.Limits = append(out.Limits, link)
		}
	}
	return out
}
