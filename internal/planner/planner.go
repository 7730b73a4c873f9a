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

// Messages over exposedBytes always follow an exchange of offers, and on the host
// those up to eagerBytes never do. Between the two the price decides, except where ranks
// share cores: there an offer and its return each cost a turn.
const (
	eagerBytes   = 8 << 10
	exposedBytes = 64 << 10
)

// Option is an algorithm that a job may use, for one collective and root.
type Option struct {
	// Name is that of its plans.
	Name string
	// ID is the same on all ranks, and differs between a planner's options.
	ID uint64
	// Plan builds a rank's share, which for a ring has steps for every rank.
	Plan func(rank int) *plan.Plan
	// Geometry is that of its links; on the host it has one lane and no lines.
	// All plans of one geometry have at most MaxPeers peers between them.
	Geometry gpu.Geometry
	MaxPeers int

	*tariff
}

// A tariff is what is known of an algorithm's plans. Those of root 0 stand for
// every root's.
type tariff struct {
	blocks, channels int
	deep             bool // on some rank the plan does not fit the one round of lines
	partial          bool // some rank may send partial results
	joins            bool // it narrows twice, which lines cannot
	lends            bool // exposed buffers save a copy
	// By protocol, and by log2 of how much wider partial results are.
	costs [protocols][4]plan.Cost
	// The costs of bulk if peers map the buffers, and the seconds that offers take.
	mapped [4]plan.Cost
	offers float64
}

// Request describes a call.
type Request struct {
	Collective plan.Collective
	Root       int // ignored unless the collective has one
	// Count is the elements in the longer buffer, and positive.
	Count int
	// Bounds gives the parts of an AllGather or ReduceScatter if they are unequal, as in [plan.Shape].
	Bounds []int
	// A collective that only copies has an unsigned type of its element's size, and Sum.
	Type kernels.Type
	Op   kernels.Op
}

// Choice says how one call runs.
type Choice struct {
	Option *Option
	Shape  plan.Shape
	Lanes  int // per channel
	Lines  bool
	// Expose says that the ranks offer each other their buffers. That saves copies,
	// but costs a round trip and makes a sender wait for its receiver.
	Expose bool
	// Seconds is the model's prediction.
	Seconds float64
}

// Planner chooses for one kind of memory. It is not safe for concurrent use.
type Planner struct {
	model       model
	cluster     *cluster
	pools       [poolCount]pool
	transfer    *Option
	collectives [plan.Collectives]struct {
		algorithms []algorithm
		options    map[int][]*Option // by root, from first use
	}
}

func newPlanner(m model) *Planner {
	m.keepToAllowance()
	p := &Planner{model: m, cluster: &cluster{m.Hosts, m.wiring, m.Size()}, transfer: m.transferOption()}
	for channels := m.maxChannels; ; {
		w := p.cluster.widths(channels)
		for c := range plan.Collectives {
			p.collectives[c].algorithms = m.algorithms(c, w)
		}
		// Thin lanes spend their time on steps, so give up channels instead.
		p.pools, channels = p.divide(w), max(w.rings, w.trees)/2
		if channels == 0 || p.pools[trunkPool].geometry.SlotBytes >= shortestChunk {
			return p
		}
	}
}

// Options returns what Choose picks from. The caller must not change them.
func (p *Planner) Options(c plan.Collective, root int) []*Option {
	if !c.Rooted() {
		root = 0
	}
	if options := p.collectives[c].options[root]; options != nil {
		return options
	}
	return p.addOptions(c, root)
}

func (p *Planner) addOptions(c plan.Collective, root int) (options []*Option) {
	known := &p.collectives[c]
	for i, a := range known.algorithms {
		o := &Option{
			ID: uint64(root)<<16 | uint64(c)<<8 | uint64(i), Geometry: p.pools[a.pool].geometry, MaxPeers: p.pools[a.pool].peers,
			Plan: func(rank int) *plan.Plan { return a.on(p.cluster, root)(rank) },
		}
		if root == 0 {
			p.priceOnce(o, c, a)
		} else {
			first := p.Options(c, 0)[i]
			o.Name, o.tariff = first.Name, first.tariff
		}
		options = append(options, o)
	}
	if known.options == nil {
		known.options = map[int][]*Option{}
	}
	known.options[root] = options
	return options
}

// Everyday returns the options that a warm-up should connect, in the same order
// on all ranks: those of the collectives without a root, and root 0's.
func (p *Planner) Everyday() (options []*Option) {
	for c := range plan.Collectives {
		options = append(options, p.Options(c, 0)...)
	}
	return options
}

// FusionBytes returns the scratch for packing a group's short calls.
func (p *Planner) FusionBytes() int { return p.model.fusionBytes }

// Choose returns the cheapest way to run a call. It allocates only the first
// time for a collective and root.
func (p *Planner) Choose(r *Request) Choice {
	best := Choice{Seconds: math.Inf(1)}
	for _, o := range p.Options(r.Collective, r.Root) {
		if !p.Serves(o, r) {
			continue
		}
		// An option that joins comes last.
		if c := p.Tune(o, r); c.Seconds < best.Seconds || o.joins && p.model.mustJoin() {
			best = c
		}
	}
	return best
}

// Tune is Choose for an option that serves the request.
func (p *Planner) Tune(o *Option, r *Request) Choice {
	size, widen := r.Type.Size(), 1
	if o.partial {
		widen = kernels.Accumulator(r.Type, r.Op).Size() / size
	}
	c, best := Choice{Option: o, Shape: r.shape(o.blocks)}, Choice{Seconds: math.Inf(1)}
	consider := func(lines, expose bool) {
		c.Lines, c.Expose = lines, expose
		if p.tune(&c, size, widen); c.Seconds < best.Seconds {
			best = c
		}
	}
	if p.model.device && widen == 1 && !o.deep && !o.joins {
		allowed := p.model.protocols(r.Collective)
		if allowed.Has(config.Lines) {
			consider(true, false)
		}
		if !allowed.Has(config.Bulk) {
			return best
		}
	}
	// What lines cannot carry takes bulk, even against NCCL_PROTO.
	mappable, message := o.lends && p.model.mappable, min(r.Count, c.Shape.BlockLen)*size
	// In an AllReduce no rank can run ahead, so nothing is lost by waiting for offers.
	if mappable && (p.model.device || message > p.model.eagerBytes || r.Collective == plan.AllReduce) {
		consider(false, true)
	}
	if !mappable || message <= exposedBytes {
		consider(false, false)
	}
	return best
}

// shape lacks only the chunk.
func (r *Request) shape(blocks int) plan.Shape {
	if !r.Collective.Parted() {
		return plan.NewShape(r.Count, blocks, 0, alignBytes/r.Type.Size())
	}
	s := plan.Shape{Count: r.Count, BlockLen: r.Count / blocks, Bounds: r.Bounds}
	for i := 1; i < len(r.Bounds); i++ {
		s.BlockLen = max(s.BlockLen, r.Bounds[i]-r.Bounds[i-1])
	}
	return s
}

// tune picks the lanes and the chunk of a choice, and prices it.
func (p *Planner) tune(c *Choice, size, widen int) {
	o, protocol := c.Option, bulk
	blockBytes, bytes := min(c.Shape.Count, c.Shape.BlockLen)*size, c.Shape.Count*size
	if c.Shape.Bounds != nil { // the longest part sets the pace
		bytes = blockBytes * o.blocks
	}
	room, share := o.Geometry.SlotBytes/widen, p.model.laneBytes
	if c.Lines {
		protocol, room, share = lines, o.Geometry.LineBytes/2, o.Geometry.LineBytes/2
	}
	c.Lanes, c.Seconds = max(1, min(ceilDiv(blockBytes, share), o.Geometry.Lanes/o.channels)), math.Inf(1)
	// Whole multiples of 16 bytes keep every chunk aligned.
	unit := max(16, min(alignBytes, room&-room))
	longest := min(room, p.model.chunkBytes, ceilDiv(ceilDiv(blockBytes, c.Lanes), unit)*unit)
	log := bits.Len(uint(widen)) - 1
	for chunk := longest; chunk == longest || chunk >= shortestChunk; chunk = chunk / 2 &^ (unit - 1) {
		seconds := o.costs[protocol][log].Seconds(bytes, chunk*c.Lanes)
		if c.Expose {
			seconds += o.offers + float64(p.model.mappedShare*(o.mapped[log].Seconds(bytes, chunk*c.Lanes)-seconds))
		}
		if seconds += p.model.fixed[protocol]; seconds >= c.Seconds {
			break
		}
		c.Seconds, c.Shape.ChunkLen = seconds, chunk/size
	}
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }
