package ring

import (
	"cmp"
	"iter"
	"math"
	"slices"

	"github.com/goccl/goccl/topo"
)

// The words of ring packing:
//
//   - A lane is one direction of a link. Link i has lanes 2i (from A) and 2i+1.
//   - An arc is one step of a ring: from GPU to GPU, or between a GPU and the
//     network by way of one NIC. It puts a load on each lane of its path.
//   - A tour is the arcs of one ring, in order. It starts at GPU 0, or across
//     hosts at the network.

const (
	network = -1 // as an end of an arc
	epsilon = 1e-9
)

// A share is an amount for one lane: a load per byte, or a toll.
type share struct {
	lane   int
	amount float64
}

type arc struct {
	from, to int // GPU index or network
	nic      int // index in problem.nics, if either end is the network
	distance int // lower is nearer
	nvlink   bool
	loads    []share
}

type tour []*arc

// A problem is a machine reduced to what rings may use.
type problem struct {
	machine  *topo.Machine
	nics     []*topo.NIC // empty within one host
	capacity []float64   // GB/s by lane

	next           [][]*arc // to other GPUs, by GPU; nearest first
	entries, exits []*arc   // from and to the network; nearest first
	nvlinkOnly     bool
	sameNIC        bool
}

func newProblem(m *topo.Machine, opts Options) *problem {
	p := &problem{machine: m, next: make([][]*arc, len(m.GPUs)), sameNIC: opts.CrossNIC == CrossNever}
	for _, l := range m.Links {
		p.capacity = append(p.capacity, l.GBps, l.GBps)
	}
	for i, from := range m.GPUs {
		for j, to := range m.GPUs {
			if i != j {
				p.next[i] = append(p.next[i], newArc(i, j, 0, m.GPUPath(from, to)))
			}
		}
		slices.SortStableFunc(p.next[i], byDistance)
		if opts.MultiHost {
			p.nics = append(p.nics, m.NearestNICs(from)...)
		}
	}
	slices.SortFunc(p.nics, func(a, b *topo.NIC) int { return a.Index - b.Index })
	p.nics = slices.Compact(p.nics)
	for n, nic := range p.nics {
		for i, g := range m.GPUs {
			path := m.NICPath(g, nic)
			p.exits = append(p.exits, newArc(i, network, n, path))
			p.entries = append(p.entries, newArc(network, i, n, path.Reversed()))
		}
	}
	slices.SortStableFunc(p.entries, byDistance)
	slices.SortStableFunc(p.exits, byDistance)
	return p
}

func byDistance(a, b *arc) int { return cmp.Compare(a.distance, b.distance) }

func newArc(from, to, nic int, path topo.Path) *arc {
	a := &arc{from: from, to: to, nic: nic, distance: int(path.Type), nvlink: path.Type == topo.NVL && path.Direct}
	if !path.Direct {
		a.distance += int(topo.SYS)
	}
	a.loads = make([]share, len(path.Hops))
	for i, h := range path.Hops {
		a.loads[i] = share{laneOf(h.Link, h.From), h.Cost}
	}
	return a
}

func laneOf(l *topo.Link, from *topo.Node) int {
	if from == l.A {
		return 2 * l.Index
	}
	return 2*l.Index + 1
}

// link is the inverse of laneOf.
func (p *problem) link(lane int) (l *topo.Link, from *topo.Node) {
	if l = p.machine.Links[lane/2]; lane%2 == 0 {
		return l, l.A
	}
	return l, l.B
}

func (p *problem) multiHost() bool { return len(p.nics) > 0 }

// narrowed returns p with further restrictions.
func (p *problem) narrowed(nvlinkOnly, sameNIC bool) *problem {
	q := *p
	q.nvlinkOnly, q.sameNIC = nvlinkOnly, p.sameNIC || sameNIC
	if nvlinkOnly {
		q.next = make([][]*arc, len(p.next))
		for i, arcs := range p.next {
			q.next[i] = slices.DeleteFunc(slices.Clone(arcs), func(a *arc) bool { return !a.nvlink })
		}
	}
	return &q
}

// forbids reports whether a tour across hosts breaks p's restrictions.
func (p *problem) forbids(t tour) bool {
	return p.sameNIC && t[0].nic != t[len(t)-1].nic ||
		p.nvlinkOnly && slices.ContainsFunc(t[1:len(t)-1], func(a *arc) bool { return !a.nvlink })
}

func (p *problem) arcs() iter.Seq[*arc] {
	return func(yield func(*arc) bool) {
		for _, arcs := range append([][]*arc{p.entries, p.exits}, p.next...) {
			for _, a := range arcs {
				if !yield(a) {
					return
				}
			}
		}
	}
}

// loads returns each lane's load when every tour carries 1 GB/s.
func (p *problem) loads(tours []tour) []float64 {
	loads := make([]float64, len(p.capacity))
	for _, t := range tours {
		for _, a := range t {
			for _, s := range a.loads {
				loads[s.lane] += s.amount
			}
		}
	}
	return loads
}

// total returns the GB/s of tours that all run as fast as the fullest lane allows.
func (p *problem) total(tours []tour) float64 {
	if len(tours) == 0 {
		return 0
	}
	rate := math.Inf(1)
	for lane, load := range p.loads(tours) {
		if load > 0 {
			rate = min(rate, p.capacity[lane]/load)
		}
	}
	return rate * float64(len(tours))
}
