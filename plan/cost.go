package plan

// LinkRate describes the way to a peer. Times are in seconds, and rates in
// bytes per second.
type LinkRate struct {
	Latency   float64
	Message   float64 // what one message costs the rank at either end
	Bandwidth float64
	// Port groups the links that share their Bandwidth.
	Port int
	// Mapped says that buffers are exposed, so Lend and Land send nothing.
	Mapped bool
}

// Rates describes a rank's hardware.
type Rates struct {
	Step   float64 // what one step costs
	Memory float64 // bytes read plus written
	Link   func(peer int) LinkRate
}

// Cost is the price of a plan, as a function of its shape.
type Cost struct {
	blocks, hops, maxLag int
	latency              float64 // of a hop
	perRound             float64 // one chunk of every block, whatever its length
	perByte              float64 // of the buffer
	perWireByte          float64 // of one message on the slowest link
}

// Price walks a rank's plan. Wide partial results are widen times the size of
// the elements.
func (p *Plan) Price(r Rates, widen int) Cost {
	c := Cost{blocks: p.Blocks, hops: p.Hops}
	type direction struct {
		port int
		out  bool
	}
	wire, touched := map[direction]float64{}, 0.0
	for _, channel := range p.Channels {
		c.maxLag = max(c.maxLag, channel.MaxLag())
		for _, s := range channel {
			skipped := s.Kind == Lend && r.Link(s.Dsts[0].Peer).Mapped || s.Kind == Land && r.Link(s.Srcs[0].Peer).Mapped
			if !skipped {
				c.perRound += r.Step
			}
			s.eachOperand(func(o Operand, out, wide bool) {
				width := 1.0
				if wide {
					width = float64(widen)
				}
				if !skipped {
					touched += width
				}
				if o.Peer == Local {
					return
				}
				link := r.Link(o.Peer)
				wire[direction{link.Port, out}] += width / link.Bandwidth
				c.latency, c.perWireByte = max(c.latency, link.Latency), max(c.perWireByte, 1/link.Bandwidth)
				if !skipped && (!link.Mapped || o.Buffer == NoBuffer) {
					c.perRound += link.Message
				}
			})
		}
	}
	for _, seconds := range wire {
		c.perByte = max(c.perByte, seconds)
	}
	c.perByte = (c.perByte + touched/r.Memory) / float64(p.Blocks)
	return c
}

func (s *Step) eachOperand(f func(o Operand, out, wide bool)) {
	for i, o := range s.Srcs {
		f(o, false, i < s.Wide)
	}
	for _, o := range s.Dsts {
		f(o, true, s.Partial)
	}
}

// Max returns the price of a plan whose ranks have prices c and other.
func (c Cost) Max(other Cost) Cost {
	c.maxLag, c.latency = max(c.maxLag, other.maxLag), max(c.latency, other.latency)
	c.perRound, c.perByte = max(c.perRound, other.perRound), max(c.perByte, other.perByte)
	c.perWireByte = max(c.perWireByte, other.perWireByte)
	return c
}

// Seconds predicts the time for a buffer of which a round takes chunkBytes
// from each block.
func (c *Cost) Seconds(bytes, chunkBytes int) float64 {
	blockBytes := (bytes + c.blocks - 1) / c.blocks
	rounds := max(1, (blockBytes+chunkBytes-1)/chunkBytes)
	work := c.perRound + float64(bytes)*c.perByte/float64(rounds)
	// The first chunk passes every hop in turn. Later ones wait only for the
	// hops that no lag hides.
	first := float64(c.hops)*c.latency + max(work, float64(c.hops*min(blockBytes, chunkBytes))*c.perWireByte)
	return first + float64(rounds-1)*(work+float64(max(0, c.hops-c.maxLag))*c.latency)
}
