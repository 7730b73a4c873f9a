package planner

import (
	"math"
	"math/bits"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/kernels"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
)

// alignBytes keeps two ranks from writing one cache line.
const alignBytes = 128

// Option is an algorithm that a job may use.
type Option struct {
	// Name is that of its plans.
	Name string
	// Plan builds a rank's share, which for a ring has steps for every rank.
	Plan func(rank int) *plan.Plan
	// Geometry is that of its links; on the host it has one lane and no lines.
	// All plans of one geometry have at most MaxPeers peers between them.
	Geometry gpu.Geometry
	MaxPeers int

	blocks, channels int
	deep             bool // on some rank the plan does not fit the one round of lines
	partial          bool // some rank sends partial results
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
	cluster *cluster
}

func newPlanner(m model) *Planner {
	c := &cluster{m.Hosts, m.wiring, m.Size()}
	p := &Planner{model: m, cluster: c}
	w := c.widths(m.maxChannels)
	algorithms := m.algorithms(w)
	pools := p.pools(algorithms, w)
	// Thin lanes spend their time on steps, so give up channels instead.
	for channels := max(w.rings, w.trees); channels > 1 && pools[0].geometry.SlotBytes < shortestChunk; {
		channels /= 2
		w = c.widths(channels)
		algorithms = m.algorithms(w)
		pools = p.pools(algorithms, w)
	}
	for _, a := range algorithms {
		pool := pools[0]
		if a.dense() {
			pool = pools[1]
		}
		o := Option{Geometry: pool.geometry, MaxPeers: pool.peers, channels: a.channels}
		o.Plan = func(rank int) *plan.Plan { return a.on(c)(rank) }
		// A sample cannot vouch for the hosts that it leaves out, nor for the widest steps.
		o.deep = a.layered && (len(c.kinds()) > sampleHosts || w.seats > directOnOneHost)
		p.price(&o, a)
		p.Options = append(p.Options, o)
	}
	return p
}

// A pool is links of one geometry.
type pool struct {
	geometry gpu.Geometry
	peers    int
}

// pools divides the scratch between the links of rings and trees, and those of
// the dense plans.
func (p *Planner) pools(algorithms []algorithm, w widths) [2]pool {
	m, others := &p.model, p.cluster.size-1
	channels, trunk, dense := 1, max(trunkPeers, p.cluster.trunkPeers(w)), 0
	for _, a := range algorithms {
		if channels = max(channels, a.channels); config.Direct.Has(a.id) {
			dense = others
		} else if a.layered {
			dense = max(dense, min(others, p.cluster.layeredPeers(w)))
		}
	}
	if others <= trunk {
		all := pool{m.geometry(m.budget/max(1, others), channels), others}
		return [2]pool{all, all}
	}
	pools := [2]pool{{m.geometry(m.budget/2/trunk, channels), trunk}, {m.geometry(m.budget/2/max(1, dense), 1), dense}}
	if pools[0].geometry == pools[1].geometry { // they share their links
		pools[0].peers = min(others, trunk+dense)
		pools[1] = pools[0]
	}
	return pools
}

// Choose returns the cheapest way to reduce count > 0 elements. It does not allocate.
func (p *Planner) Choose(count int, t kernels.Type, op kernels.Op) Choice {
	best := Choice{Seconds: math.Inf(1)}
	for option := range p.Options {
		if c := p.Tune(option, count, t, op); c.Seconds < best.Seconds {
			best = c
		}
	}
	return best
}

// Tune is Choose for one option.
func (p *Planner) Tune(option, count int, t kernels.Type, op kernels.Op) Choice {
	o, size, widen := &p.Options[option], t.Size(), 1
	if o.partial {
		widen = kernels.Accumulator(t, op).Size() / size
	}
	best := Choice{Seconds: math.Inf(1)}
	for protocol := range o.costs {
		// What lines cannot carry takes bulk, even against NCCL_PROTO.
		fits := widen == 1 && !o.deep
		if usable := p.model.protocols[protocol]; protocol == lines && (!usable || !fits) || protocol == bulk && !usable && fits {
			continue
		}
		if c := p.tune(o, protocol, count, size, widen); c.Seconds < best.Seconds {
			best = c
		}
	}
	best.Option = option
	return best
}

// tune picks the lanes and the chunk for one option and protocol.
func (p *Planner) tune(o *Option, protocol, count, size, widen int) Choice {
	best := Choice{Lines: protocol == lines, Seconds: math.Inf(1)}
	best.Shape = plan.NewShape(count, o.blocks, 0, alignBytes/size)
	blockBytes := min(count, best.Shape.BlockLen) * size

	room, share := o.Geometry.SlotBytes/widen, p.model.laneBytes
	if protocol == lines {
		room, share = o.Geometry.LineBytes/2, o.Geometry.LineBytes/2
	}
	best.Lanes = max(1, min(ceilDiv(blockBytes, share), o.Geometry.Lanes/o.channels))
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
