package plan

// Ranks on different processors must reach the same price, so every product
// that feeds a sum is converted: that keeps the compiler from fusing the two.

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
	// Remote says that the peer is on another host.
	Remote bool
}

// Rates describes a rank's hardware.
type Rates struct {
	Step   float64 // what one step costs
	Memory float64 // bytes read plus written
	// Waves says that a whole wave costs one Step. See [Channel.Waves].
	Waves bool
	Link  func(peer int) LinkRate
	// Overlap says that the rank works in independent lanes, as a GPU does, and
	// that its links are hardware of their own. Channels then run side by side,
	// and one lane's steps and waits hide behind the others' transfers.
	Overlap bool
}

// unhidden is the share of the shorter of two overlapping times that still shows.
const unhidden = 0.125

// hop is the worst link of a kind.
type hop struct{ latency, perByte float64 }

func (h hop) max(other hop) hop {
	return hop{max(h.latency, other.latency), max(h.perByte, other.perByte)}
}

// Cost is the price of a plan, as a function of its shape.
type Cost struct {
	blocks, hops, maxLag int
	local, remote        hop
	remoteShare          float64 // of the hops
	perRound             float64 // one chunk of every block, whatever its length
	wire, memory         float64 // per byte of the buffer
	overlap              bool
}

// Price walks a rank's plan. Wide partial results are widen times the size of
// the elements.
func (p *Plan) Price(r Rates, widen int) Cost {
	c := Cost{blocks: p.Blocks, hops: p.Hops, overlap: r.Overlap}
	type direction struct {
		port int
		out  bool
	}
	wire, touched := map[direction]float64{}, 0.0
	for _, channel := range p.Channels {
		c.maxLag = max(c.maxLag, channel.MaxLag())
		perRound, paid := 0.0, false
		for i, end := range channel.Waves() {
			s := &channel[i]
			skipped := s.Kind == Lend && r.Link(s.Dsts[0].Peer).Mapped || s.Kind == Land && r.Link(s.Srcs[0].Peer).Mapped
			if !skipped && !paid {
				perRound += r.Step
			}
			paid = (paid || !skipped) && r.Waves && end > i+1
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
				c.note(link)
				if !skipped && (!link.Mapped || o.Buffer == NoBuffer) {
					perRound += link.Message
				}
			})
		}
		if r.Overlap {
			c.perRound = max(c.perRound, perRound)
		} else {
			c.perRound += perRound
		}
	}
	for _, seconds := range wire {
		c.wire = max(c.wire, seconds/float64(p.Blocks))
	}
	c.memory = touched / r.Memory / float64(p.Blocks)
	return c
}

func (c *Cost) note(link LinkRate) {
	worst := &c.local
	if link.Remote {
		worst = &c.remote
	}
	*worst = worst.max(hop{link.Latency, 1 / link.Bandwidth})
}

func (s *Step) eachOperand(f func(o Operand, out, wide bool)) {
	for i, o := range s.Srcs {
		f(o, false, i < s.Wide)
	}
	for _, o := range s.Dsts {
		f(o, true, s.Partial)
	}
}

// A Flow is what one channel sends to a peer, or takes from it, in blocks.
type Flow struct {
	Channel, Peer int
	Out           bool
	Narrow, Wide  int
}

// Flows returns a rank's traffic, in order of first use.
func (p *Plan) Flows() []Flow {
	var flows []Flow
	index := map[Flow]int{}
	for i, channel := range p.Channels {
		for _, s := range channel {
			s.eachOperand(func(o Operand, out, wide bool) {
				if o.Peer == Local {
					return
				}
				key := Flow{Channel: i, Peer: o.Peer, Out: out}
				at, known := index[key]
				if !known {
					at, index[key], flows = len(flows), len(flows), append(flows, key)
				}
				if wide {
					flows[at].Wide++
				} else {
					flows[at].Narrow++
				}
			})
		}
	}
	return flows
}

// Max returns the price of a plan whose ranks have prices c and other.
func (c Cost) Max(other Cost) Cost {
	c.maxLag, c.perRound = max(c.maxLag, other.maxLag), max(c.perRound, other.perRound)
	c.local, c.remote = c.local.max(other.local), c.remote.max(other.remote)
	if c.overlap = c.overlap || other.overlap; c.overlap {
		c.wire, c.memory = max(c.wire, other.wire), max(c.memory, other.memory)
	} else if other.wire+other.memory > c.wire+c.memory {
		c.wire, c.memory = other.wire, other.memory
	}
	return c
}

// Sharing returns the price if a link that several ranks use is busy for the
// given seconds per byte of the buffer.
func (c Cost) Sharing(perByte float64) Cost {
	c.wire = max(c.wire, perByte)
	return c
}

// Spanning returns the price of the same algorithm with the given blocks and
// hops, of which remoteHops lead to another host. So a plan for a few hosts
// prices one for many: a round grows with the blocks or, where their number is
// fixed, the pipeline deepens with the hops.
func (c Cost) Spanning(blocks, hops, remoteHops int) Cost {
	if blocks == c.blocks {
		c.maxLag += hops - c.hops
	}
	c.perRound *= float64(blocks) / float64(c.blocks)
	c.blocks, c.hops, c.remoteShare = blocks, hops, min(1, float64(remoteHops)/float64(max(1, hops)))
	return c
}

// OneWay returns the price of a plan in which no rank waits for what it has sent
// to come round, so that the queues hide every hop without any lag.
func (c Cost) OneWay() Cost {
	c.maxLag = max(c.maxLag, c.hops)
	return c
}

// Seconds predicts the time for a buffer of which a round takes chunkBytes
// from each block.
func (c *Cost) Seconds(bytes, chunkBytes int) float64 {
	blockBytes := (bytes + c.blocks - 1) / c.blocks
	rounds := max(1, (blockBytes+chunkBytes-1)/chunkBytes)
	roundBytes := float64(bytes) / float64(rounds)
	latency := c.local.latency + float64(c.remoteShare*(c.remote.latency-c.local.latency))
	perHopByte := c.local.perByte + float64(c.remoteShare*(c.remote.perByte-c.local.perByte))
	wire, work := float64(roundBytes*c.wire), c.perRound+float64(roundBytes*c.memory)
	// The first chunk passes every hop in turn. Later ones wait only for the
	// hops that no lag hides.
	first := float64(float64(c.hops)*latency) + max(c.both(wire, work), float64(float64(c.hops*min(blockBytes, chunkBytes))*perHopByte))
	waits := float64(max(0, c.hops-c.maxLag))
	if c.overlap { // a lane has a chunk under way for each lag
		waits = float64(c.hops) / float64(max(1, c.maxLag))
	}
	later := c.both(wire, work+float64(waits*latency))
	return first + float64(float64(rounds-1)*later)
}

func (c *Cost) both(wire, work float64) float64 {
	if c.overlap {
		return max(wire, work) + float64(unhidden*min(wire, work))
	}
	return wire + work
}
