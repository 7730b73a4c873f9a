package topo

import (
	"cmp"
	"slices"

	"gonum.org/v1/gonum/graph"
	"gonum.org/v1/gonum/graph/traverse"
)

// PathType is the distance between two devices. Nearer is smaller.
type PathType int

// NCCL's path types. No path has type NVB or PXN, since no GPU forwards for
// another; they remain valid as levels.
const (
	Auto PathType = iota // as a level: the default
	LOC                  // the device itself
	NVL                  // NVLink, directly or through NVSwitch
	NVB                  // NVLink through another GPU
	C2C                  // a GPU's own link to its CPU
	PIX                  // one PCIe switch
	PXB                  // several PCIe switches
	P2C                  // C2C to the CPU, then PCIe
	PXN                  // a NIC through an NVLink neighbour
	PHB                  // a CPU's host bridge
	SYS                  // the interconnect between NUMA nodes
)

var pathNames = []string{"auto", "LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS"}

func (t PathType) String() string { return pathNames[t] }

// PathTypeNamed returns the path type that NCCL calls name.
func PathTypeNamed(name string) (PathType, bool) {
	i := slices.Index(pathNames, name)
	return PathType(max(i, 0)), i >= 0
}

// A Hop is a link crossed in one direction.
type Hop struct {
	Link *Link
	From *Node
	Cost float64 // bytes of the link's capacity used per byte of payload
}

// A Path is the way data takes between two devices.
type Path struct {
	// Type is the distance in the hardware, whether or not data is staged.
	Type PathType
	// Direct says that P2P or GPUDirect RDMA is possible and allowed. If not, data
	// is staged in host memory, and Hops lead there and on.
	Direct     bool
	Hops       []Hop
	GBps       float64 // with no other traffic; 0 from a device to itself
	Bottleneck *Link   // the first link that holds the path to GBps
}

// Reversed returns the path in the other direction.
func (p Path) Reversed() Path {
	hops := make([]Hop, 0, len(p.Hops))
	for _, h := range slices.Backward(p.Hops) {
		hops = append(hops, Hop{h.Link, h.Link.Other(h.From), h.Cost})
	}
	return newPath(p.Type, p.Direct, hops)
}

func newPath(t PathType, direct bool, hops []Hop) Path {
	p := Path{Type: t, Direct: direct, Hops: hops}
	for _, h := range hops {
		if gbps := h.Link.GBps / h.Cost; p.Bottleneck == nil || gbps < p.GBps {
			p.GBps, p.Bottleneck = gbps, h.Link
		}
	}
	return p
}

// GPUPath returns the path from one of the machine's GPUs to another.
func (m *Machine) GPUPath(from, to *GPU) Path {
	if from.Index > to.Index {
		return m.GPUPath(to, from).Reversed()
	}
	p := m.nvlinkPath(from.Node, to.Node)
	if p.Hops == nil {
		p = m.Route(from.Node, to.Node)
	}
	if p.Type != LOC && (p.Type > m.p2pLevel() || p.Type > C2C && (!from.P2P || !to.P2P)) {
		p = m.staged(p.Type, from.Node, to.Node)
	}
	if slices.ContainsFunc(p.Hops, func(h Hop) bool { return h.From.Kind == NUMAKind && h.From.numa.Vendor == vendorIntel }) {
		for i, h := range p.Hops {
			if h.Link.Kind == PCIe {
				p.Hops[i].Cost = intelP2PCost
			}
		}
	}
	return newPath(p.Type, p.Direct, p.Hops)
}

func (m *Machine) p2pLevel() PathType {
	if len(m.GPUs) <= 2 && m.NUMANodes[0].Vendor == vendorAMD {
		return cmp.Or(m.opts.P2PLevel, SYS)
	}
	return cmp.Or(m.opts.P2PLevel, PXB)
}

// NICPath returns the path from a GPU out through a NIC, its line included.
func (m *Machine) NICPath(from *GPU, to *NIC) Path {
	p := m.Route(from.Node, to.Node)
	if from.GDR && to.GDR && p.Type <= cmp.Or(m.opts.GDRLevel, P2C) {
		return p
	}
	return m.staged(p.Type, from.Node, to.Node)
}

// staged leads through the memory of the NUMA node above from.
func (m *Machine) staged(t PathType, from, to *Node) Path {
	memory := from.numa.Node
	return newPath(t, false, append(m.Route(from, memory).Hops, m.Route(memory, to).Hops...))
}

// nvlinkPath returns the faster of a direct link and the way through NVSwitch.
// It has no hops if there is neither.
func (m *Machine) nvlinkPath(from, to *Node) Path {
	var best Path
	for _, l := range from.Links {
		var hops []Hop
		switch peer := l.Other(from); {
		case l.Kind != NVLink || from == to:
		case peer == to:
			hops = []Hop{{l, from, 1}}
		case peer.Kind == NVSwitchKind:
			if down := to.linkTo(peer, NVLink); down != nil {
				hops = []Hop{{l, from, 1}, {down, peer, 1}}
			}
		}
		if p := newPath(NVL, true, hops); p.GBps > best.GBps {
			best = p
		}
	}
	return best
}

// Route returns the shortest way through PCIe switches and CPUs between two
// nodes of the PCIe tree, whatever the levels allow: from a NUMA node to a NIC,
// say, or between two NICs.
func (m *Machine) Route(from, to *Node) Path {
	arrivals := from.arrivals()
	hops := make([]Hop, 0, 8)
	for at := to; arrivals[at.id] != nil; {
		l := arrivals[at.id]
		at = l.Other(at)
		hops = append(hops, Hop{l, at, 1})
	}
	slices.Reverse(hops)
	return newPath(classify(hops), true, hops)
}

// explore searches breadth first from start, and returns the link by which it
// first reached each node.
func (m *Machine) explore(start *Node) []*Link {
	arrivals := make([]*Link, len(m.Nodes))
	search := traverse.BreadthFirst{Traverse: func(e graph.Edge) bool {
		from, to := m.Nodes[e.From().ID()], m.Nodes[e.To().ID()]
		if to == start || arrivals[to.id] != nil || to.Kind == NVSwitchKind ||
			from.Kind == GPUKind && (from != start || to.Kind == GPUKind) {
			return false
		}
		arrivals[to.id] = m.graph.fastest(from.ID(), to.ID())
		return true
	}}
	search.Walk(m.graph, start, nil)
	return arrivals
}

func classify(hops []Hop) PathType {
	var switches, pcie, ownLinks int // ownLinks are between a GPU and its CPU
	viaCPU := false
	for _, h := range hops {
		switch h.Link.Kind {
		case Interconnect:
			return SYS
		case ChipToChip, NVLink:
			ownLinks++
		case PCIe:
			pcie++
		case Line:
		}
		if h.From.Kind == SwitchKind {
			switches++
		}
		viaCPU = viaCPU || h.Link.A.Kind == NUMAKind || h.Link.B.Kind == NUMAKind
	}
	switch {
	case len(hops) == 0:
		return LOC
	case ownLinks == len(hops):
		return C2C
	case ownLinks > 0 && pcie > 0 && (hops[0].Link.Kind == ChipToChip || hops[len(hops)-1].Link.Kind == ChipToChip):
		return P2C
	case viaCPU:
		return PHB
	case switches > 1:
		return PXB
	}
	return PIX
}

// Uniform reports whether there are several GPUs and each addresses every other
// over NVLink at the same rate, as on NVSwitch or in a full mesh. Direct plans
// win there. gbps is what one GPU can send to all the others together.
func (m *Machine) Uniform() (gbps float64, ok bool) {
	if len(m.GPUs) < 2 {
		return 0, false
	}
	first := m.GPUPath(m.GPUs[0], m.GPUs[1])
	for i, from := range m.GPUs {
		for _, to := range m.GPUs[i+1:] {
			p := m.GPUPath(from, to)
			if p.Type != NVL || !p.Direct || p.GBps != first.GBps || len(p.Hops) != len(first.Hops) {
				return 0, false
			}
		}
	}
	if len(first.Hops) == 1 { // a mesh has a link for each peer
		return first.GBps * float64(len(m.GPUs)-1), true
	}
	return first.GBps, true
}
