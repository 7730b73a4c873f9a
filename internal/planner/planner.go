package planner

import (
	"math"
	"math/bits"
	"slices"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/kernels"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/ring"
	"github.com/goccl/goccl/tree"
)

const (
	// Direct plans link every pair, so unless forced they stop at these sizes.
	directOnOneHost   = 64
	directAcrossHosts = 16
	// trunkPeers is the most neighbours that a ring and a double tree give a rank.
	trunkPeers = 2 + 2*4
	// alignBytes keeps two ranks from writing one cache line.
	alignBytes = 128
)

// Option is an algorithm that a job may use.
type Option struct {
	// Plan is this rank's share.
	Plan *plan.Plan
	// Geometry is that of its links; on the host it has one lane and no lines.
	// All plans of one geometry have at most MaxPeers peers between them.
	Geometry gpu.Geometry
	MaxPeers int

	deep    bool // on some rank the plan does not fit the one round of lines
	partial bool // some rank sends partial results
	// By protocol, and by log2 of how much wider partial results are.
	costs [protocols][4]plan.Cost
}

// Choice says how one call runs.
type Choice struct {
	Option int // index into Options
	Shape  plan.Shape
	Lanes  int // per channel
	Lines  bool
	// Seconds is the model's prediction.
	Seconds float64
}

// Planner chooses for one kind of memory.
type Planner struct {
	Options []Option
	model   model
}

type algorithm struct {
	id    config.Algorithms
	build func(rank int) *plan.Plan
}

func (j *Job) algorithms() []algorithm {
	size := j.Size()
	hosts := j.Hosts
	if len(hosts) == 1 { // a tree is shallower than a chain
		hosts = slices.Collect(slices.Chunk(hosts[0], 1))
	}
	all := []algorithm{
		{config.OneShot, func(rank int) *plan.Plan { return plan.OneShot(rank, size) }},
		{config.TwoShot, func(rank int) *plan.Plan { return plan.TwoShot(rank, size) }},
		{config.Ring, func(rank int) *plan.Plan { return ring.AllReduce(rank, [][]int{slices.Concat(j.Hosts...)}) }},
		{config.Tree, func(rank int) *plan.Plan { return tree.AllReduce(rank, [2][][]int{hosts, hosts}) }},
	}
	allowed := j.Algorithms
	if allowed&^config.Direct != 0 && (size > directOnOneHost || size > directAcrossHosts && len(j.Hosts) > 1) {
		allowed &^= config.Direct
	}
	return slices.DeleteFunc(all, func(a algorithm) bool { return !allowed.Has(a.id) })
}

func newPlanner(j *Job, rank int, m model) *Planner {
	p := &Planner{model: m}
	for _, a := range j.algorithms() {
		o := Option{Plan: a.build(rank), MaxPeers: j.Size() - 1}
		budget := m.budget
		if o.MaxPeers > trunkPeers {
			if budget /= 2; !config.Direct.Has(a.id) {
				o.MaxPeers = trunkPeers
			}
		}
		o.Geometry = m.geometry(budget / max(1, o.MaxPeers))
		// These ranks include a tree's root and an inner node.
		for _, sample := range slices.Compact([]int{0, j.Hosts[len(j.Hosts)/2][0], j.Size() / 2, j.Size() - 1}) {
			o.price(a.build(sample), func(protocol int) plan.Rates { return m.rates(sample, protocol) })
		}
		p.Options = append(p.Options, o)
	}
	// Plans whose links turn out alike share them.
	for i := range p.Options {
		for _, other := range p.Options {
			if o := &p.Options[i]; o.Geometry == other.Geometry {
				o.MaxPeers = max(o.MaxPeers, other.MaxPeers)
			}
		}
	}
	return p
}

func (o *Option) price(sample *plan.Plan, rates func(protocol int) plan.Rates) {
	o.deep = o.deep || !sample.FitsOneRound()
	o.partial = o.partial || slices.ContainsFunc(slices.Concat(sample.Channels...), func(s plan.Step) bool { return s.Partial || s.Wide > 0 })
	for protocol := range o.costs {
		for log := range o.costs[protocol] {
			o.costs[protocol][log] = sample.Price(rates(protocol), 1<<log).Max(o.costs[protocol][log])
		}
	}
}

// Choose returns the cheapest way to reduce count > 0 elements. It does not allocate.
func (p *Planner) Choose(count int, t kernels.Type, op kernels.Op) Choice {
	best := Choice{Seconds: math.Inf(1)}
	size := t.Size()
	for i := range p.Options {
		o := &p.Options[i]
		widen := 1
		if o.partial {
			widen = kernels.Accumulator(t, op).Size() / size
		}
		for protocol := range o.costs {
			// What lines cannot carry takes bulk, even against NCCL_PROTO.
			fits := widen == 1 && !o.deep
			if usable := p.model.protocols[protocol]; protocol == lines && !(usable && fits) || protocol == bulk && !usable && fits {
				continue
			}
			if c := p.tune(o, protocol, count, size, widen); c.Seconds < best.Seconds {
				best, best.Option = c, i
			}
		}
	}
	return best
}

// tune picks the lanes and the chunk for one option and protocol.
func (p *Planner) tune(o *Option, protocol, count, size, widen int) Choice {
	best := Choice{Lines: protocol == lines, Seconds: math.Inf(1)}
	best.Shape = plan.NewShape(count, o.Plan.Blocks, 0, alignBytes/size)
	blockBytes := min(count, best.Shape.BlockLen) * size

	room, share := o.Geometry.SlotBytes/widen, p.model.laneBytes
	if protocol == lines {
		room, share = o.Geometry.LineBytes/2, o.Geometry.LineBytes/2
	}
	best.Lanes = max(1, min(ceilDiv(blockBytes, share), o.Geometry.Lanes/len(o.Plan.Channels)))
	// Whole multiples of 16 bytes keep every chunk aligned.
	unit := max(16, min(alignBytes, room&-room))
	longest := min(room, p.model.chunkBytes, ceilDiv(ceilDiv(blockBytes, best.Lanes), unit)*unit)
	cost := &o.costs[protocol][bits.Len(uint(widen))-1]
	for chunk := longest; chunk == longest || chunk >= shortestChunk; chunk = chunk / 2 &^ (unit - 1) {
		seconds := p.model.fixed[protocol] + cost.Seconds(count*size, chunk*best.Lanes)
		if seconds >= best.Seconds {
			break
		}
		best.Seconds, best.Shape.ChunkLen = seconds, chunk/size
	}
	return best
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }
