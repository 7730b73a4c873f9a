package engine

import (
	"context"
	"errors"

	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/kernels"
	"github.com/goccl/goccl/plan"
)

// streamBytes is the size from which an output that is not also the input
// bypasses the cache: together they would no longer fit in it.
const streamBytes = 12 << 20

// HostCall is a Call made ready to run any number of times.
type HostCall struct {
	Call
	route          *HostRoute
	reducers       [2]kernels.Reducer // the second is for steps that join
	size, wideSize int
	chunks         int
}

// Prepare binds a call to the route.
func (r *HostRoute) Prepare(c Call) HostCall {
	size, join := c.Type.Size(), kernels.Sum
	if c.Op == kernels.Prod {
		join = kernels.Prod
	}
	return HostCall{
		Call: c, route: r, reducers: [2]kernels.Reducer{kernels.NewReducer(c.Type, c.Op, r.Size), kernels.NewReducer(c.Type, join, r.Size)},
		size: size, wideSize: kernels.Accumulator(c.Type, c.Op).Size(), chunks: c.Shape.Chunks(),
	}
}

// Run does call number seq. A buffer that the rank's plan does not use may be
// nil. When Run returns, with an error too, no peer will touch the buffers
// again. After an error the engine can only be closed.
func (c *HostCall) Run(ctx context.Context, seq uint64, dst, src []byte) error {
	r := c.route
	r.start(ctx, c, c.tag(seq), dst, src)
	r.expose(dst)
	return r.finish(r.resume(c))
}

func (c *HostCall) tag(seq uint64) uint64 { return c.Tag + seq*golden }

func (r *HostRoute) expose(dst []byte) {
	for _, nic := range r.landers {
		nic.Expose(r.tag, dst)
	}
}

func (r *HostRoute) start(ctx context.Context, c *HostCall, tag uint64, dst, src []byte) {
	r.ctx, r.tag, r.progress, r.partners = ctx, tag, progress{}, r.mappers[:0]
	r.own[plan.Input], r.own[plan.Output] = src, dst
	if c.Expose {
		r.partners = r.mappers
	}
	r.stream = c.Shape.Count*c.size >= streamBytes && (len(dst) != len(src) || hostmem.Address(dst) != hostmem.Address(src))
}

func (r *HostRoute) finish(err error) error {
	if err != nil {
		err = r.reclaim(err)
	}
	// The caller's memory is not ours to keep alive.
	r.ctx, r.own[plan.Input], r.own[plan.Output] = nil, nil, nil
	for i := 0; i < len(r.operands); i++ { // clear would cost a tenth of a small call
		r.operands[i] = nil
	}
	return err
}

// resume runs the call from where it last stopped.
func (r *HostRoute) resume(c *HostCall) error {
	if r.offered < len(r.partners) {
		if err := r.offer(); err != nil {
			return err
		}
	}
	for ; r.channel < len(r.channels); r.channel++ {
		if err := r.runChannel(c, &r.channels[r.channel]); err != nil {
			return err
		}
	}
	if len(r.streams) > 0 && !r.followed {
		if err := r.flush(); err != nil {
			return err
		}
	}
	if len(r.partners) > 0 {
		return r.settle()
	}
	return nil
}

func (r *HostRoute) runChannel(c *HostCall, channel *hostChannel) error {
	for round, i := r.round, r.step; round < c.chunks+channel.maxLag; round, i = round+1, 0 {
		for ; i < len(channel.steps); i++ {
			s := &channel.steps[i]
			chunk := round - s.lag
			if uint(chunk) >= uint(c.chunks) || *s.skip {
				continue
			}
			if n := c.Shape.Len(s.block, chunk); n > 0 {
				if err := r.runStep(c, s, chunk, n); err != nil {
					r.round, r.step = round, i
					return err
				}
			}
		}
		// A call on lent buffers never waits, so it looks here.
		if round%16 == 15 {
			if err := r.ended(r.ctx); err != nil {
				return err
			}
		}
		if r.polling && round+1 < c.chunks {
			r.round, r.step = round+1, 0
			return errBlocked
		}
	}
	r.round, r.step = 0, 0
	return nil
}

var errShortLoan = errors.New("the peer has lent a buffer that is too short for the call")

// direct reports whether an operand is memory at hand and not a message.
func (o *hostOperand) direct() bool { return *o.buffer != nil }

// holds reports whether a peer has lent enough for a chunk of a direct operand.
func (o *hostOperand) holds(c *HostCall, chunk, bytes int) bool {
	return o.peer == nil || c.Shape.Offset(o.block, chunk)*c.size+bytes <= len(*o.buffer)
}

// memory returns a chunk of a direct operand.
func (o *hostOperand) memory(c *HostCall, chunk, bytes int) []byte {
	offset := c.Shape.Offset(o.block, chunk) * c.size
	return (*o.buffer)[offset : offset+bytes]
}

// aim comes before an outgoing message.
func (o *hostOperand) aim(c *HostCall, chunk int) {
	if o.aimed {
		o.peer.nic.Aim(c.Shape.Offset(o.block, chunk) * c.size)
	}
}

// runStep runs one step on n elements, and changes nothing until it has all its
// operands. A small call is little more than this, so it tries each link itself
// before it calls what waits.
func (r *HostRoute) runStep(c *HostCall, s *hostStep, chunk, n int) (err error) {
	if r.accepted < len(r.partners) && s.kind != plan.Lend {
		if err := r.accept(); err != nil {
			return err
		}
	}
	narrow := n * c.size
	if s.streams {
		return r.streamStep(c, s, chunk, narrow)
	}
	p := &r.pass
	srcs, dsts := r.srcs[:len(s.srcs)], r.dsts[:len(s.dsts)]
	streamed, bytes := 0, narrow
	if s.partial {
		bytes = n * c.wideSize
	}
	for i := range s.dsts {
		o := &s.dsts[i]
		if o.direct() {
			if !o.holds(c, chunk, bytes) {
				return &LinkError{o.peer.Peer, errShortLoan}
			}
			if dsts[i] = o.memory(c, chunk, bytes); r.stream && streamed == i {
				streamed++
			}
			continue
		}
		o.aim(c, chunk)
		if dsts[i], err = o.peer.link.Reserve(bytes); dsts[i] == nil {
			if dsts[i], err = r.awaitRoom(o.peer, o.peer.link, bytes, err); err != nil {
				return err
			}
		}
	}
	p.Dsts, p.Srcs, p.Count, p.Wide, p.Partial, p.Streamed = dsts, srcs, n, s.wide, s.partial, streamed
	for i := range s.srcs {
		o := &s.srcs[i]
		if bytes = narrow; i < s.wide {
			bytes = n * c.wideSize
		}
		if o.direct() {
			if !o.holds(c, chunk, bytes) {
				return &LinkError{o.peer.Peer, errShortLoan}
			}
			srcs[i] = o.memory(c, chunk, bytes)
			continue
		}
		if srcs[i], err = o.peer.link.Peek(r.tag, bytes); srcs[i] == nil {
			if srcs[i], err = r.awaitMessage(o.peer, o.peer.link, bytes, err); err != nil {
				return err
			}
		}
	}
	switch {
	// A lone rank's plan is a copy, which a scaled sum must still multiply.
	case s.kind == plan.Reduce || r.Size == 1 && c.Op.Kind() == kernels.Scaled:
		c.reducers[s.reducer&1].Reduce(p)
	case narrow >= timedBytes:
		copyLong(s, dsts, srcs[0], streamed)
	case hostmem.Address(dsts[0]) != hostmem.Address(srcs[0]):
		kernels.Copy(dsts, srcs[0], streamed)
	case len(dsts) > 1: // in place, our own part is there already
		kernels.Copy(dsts[1:], srcs[0], streamed-1)
	}
	return r.publish(s, dsts, srcs)
}

// publish frees a step's incoming messages and sends its outgoing ones.
func (r *HostRoute) publish(s *hostStep, dsts, srcs [][]byte) error {
	for i := range srcs {
		o := &s.srcs[i]
		if o.peer == nil {
			continue
		}
		count(&o.peer.meter.read, len(srcs[i]))
		if !o.direct() {
			o.peer.link.Release()
		} else if o.peer.guard.Revoked() {
			// Its owner may have reused the buffer, so the result goes no further.
			return &LinkError{o.peer.Peer, ErrRevoked}
		}
	}
	for i := range s.dsts {
		o := &s.dsts[i]
		if o.peer == nil {
			continue
		}
		count(&o.peer.meter.written, len(dsts[i]))
		if !o.direct() {
			if err := o.peer.link.Commit(r.tag); err != nil {
				return &LinkError{o.peer.Peer, err}
			}
		}
	}
	return nil
}

// streamStep does a plain copy between memory and a socket without a slot.
func (r *HostRoute) streamStep(c *HostCall, s *hostStep, chunk, bytes int) (err error) {
	if src, dst := &s.srcs[0], &s.dsts[0]; src.peer == nil {
		dst.aim(c, chunk)
		if err = r.send(dst.peer, src.memory(c, chunk, bytes), s.kind == plan.Lend); err == nil {
			count(&dst.peer.meter.written, bytes)
		}
	} else if err = r.receive(src.peer, dst.memory(c, chunk, bytes)); err == nil {
		count(&src.peer.meter.read, bytes)
	}
	return err
}
