package engine

import (
	"context"

	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/kernels"
	"github.com/goccl/goccl/plan"
)

// streamBytes is the size from which an output that is not also the input
// bypasses the cache: together they would no longer fit in it.
const streamBytes = 8 << 20

// HostCall is a Call made ready to run any number of times.
type HostCall struct {
	Call
	route          *HostRoute
	reducer        kernels.Reducer
	size, wideSize int
	chunks         int
}

// Prepare binds a call to a route.
func (h *Host) Prepare(r *HostRoute, c Call) HostCall {
	return HostCall{
		Call: c, route: r, reducer: kernels.NewReducer(c.Type, c.Op, h.Size),
		size: c.Type.Size(), wideSize: kernels.Accumulator(c.Type, c.Op).Size(), chunks: c.Shape.Chunks(),
	}
}

// Run does call number seq. When it returns, with an error too, no peer will
// touch the buffers again. After an error the engine can only be closed.
func (h *Host) Run(ctx context.Context, c *HostCall, seq uint64, dst, src []byte) error {
	const golden = 0x9e3779b97f4a7c15
	r := c.route
	h.ctx, h.route, h.tag = ctx, r, c.Tag+seq*golden
	h.own[plan.Input], h.own[plan.Output] = src, dst
	h.stream = len(dst) >= streamBytes && hostmem.Address(dst) != hostmem.Address(src)
	err := h.run(c)
	if err != nil {
		err = h.reclaim(err)
	}
	// The caller's memory is not ours to keep alive.
	h.ctx, h.own = nil, side{}
	clear(r.srcs)
	clear(r.dsts)
	return err
}

func (h *Host) run(c *HostCall) error {
	r := c.route
	if len(r.partners) > 0 {
		if err := h.offer(); err != nil {
			return err
		}
	}
	for i := range r.channels {
		if err := h.runChannel(c, &r.channels[i]); err != nil {
			return err
		}
	}
	if len(r.streams) > 0 {
		if err := h.flush(); err != nil {
			return err
		}
	}
	if len(r.partners) > 0 {
		return h.settle()
	}
	return nil
}

func (h *Host) runChannel(c *HostCall, channel *hostChannel) error {
	for round := range c.chunks + channel.maxLag {
		for i := range channel.steps {
			s := &channel.steps[i]
			chunk := round - s.lag
			if uint(chunk) >= uint(c.chunks) || s.skipped() {
				continue
			}
			if n := c.Shape.Len(s.block, chunk); n > 0 {
				if err := h.step(c, s, chunk, n); err != nil {
					return err
				}
			}
		}
		// A call on lent buffers never waits, so it looks here.
		if round%16 == 15 {
			if err := h.ended(h.ctx); err != nil {
				return err
			}
		}
	}
	return nil
}

// skipped reports whether the peer does the step's work on our buffer.
func (s *hostStep) skipped() bool {
	return s.kind == plan.Lend && s.dsts[0].peer.lent[plan.Input] || s.kind == plan.Land && s.srcs[0].peer.lent[plan.Output]
}

// direct reports whether an operand is memory at hand and not a message.
func (o *hostOperand) direct() bool { return o.side[o.buffer] != nil }

func (o *hostOperand) memory(c *HostCall, chunk, bytes int) []byte {
	return o.side[o.buffer][c.Shape.Offset(o.block, chunk)*c.size:][:bytes]
}

func (h *Host) step(c *HostCall, s *hostStep, chunk, n int) (err error) {
	if h.pending && s.kind != plan.Lend {
		if err := h.accept(); err != nil {
			return err
		}
	}
	narrow := n * c.size
	if len(h.route.streams) > 0 && s.kind != plan.Reduce && len(s.dsts) == 1 {
		if done, err := h.streamStep(c, s, chunk, narrow); done {
			return err
		}
	}
	srcs, dsts := h.route.srcs[:len(s.srcs)], h.route.dsts[:len(s.dsts)]
	streamed, bytes := 0, narrow
	if s.partial {
		bytes = n * c.wideSize
	}
	for i := range s.dsts {
		if o := &s.dsts[i]; o.direct() {
			if dsts[i] = o.memory(c, chunk, bytes); h.stream && streamed == i {
				streamed++
			}
		} else if dsts[i], err = h.reserve(o.peer, o.peer.link, bytes); err != nil {
			return err
		}
	}
	for i := range s.srcs {
		if bytes = narrow; i < s.wide {
			bytes = n * c.wideSize
		}
		if o := &s.srcs[i]; o.direct() {
			srcs[i] = o.memory(c, chunk, bytes)
		} else if srcs[i], err = h.peek(o.peer, o.peer.link, bytes); err != nil {
			return err
		}
	}
	if s.kind == plan.Reduce {
		p := &h.pass
		p.Dsts, p.Srcs, p.Count, p.Wide, p.Partial, p.Streamed = dsts, srcs, n, s.wide, s.partial, streamed
		c.reducer.Reduce(p)
	} else {
		kernels.Copy(dsts, srcs[0], streamed)
	}
	return h.publish(s, dsts, srcs)
}

// publish frees a step's incoming messages and sends its outgoing ones.
func (h *Host) publish(s *hostStep, dsts, srcs [][]byte) error {
	for i := range s.srcs {
		o := &s.srcs[i]
		if o.peer == nil {
			continue
		}
		o.peer.Read += uint64(len(srcs[i]))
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
		o.peer.Written += uint64(len(dsts[i]))
		if !o.direct() {
			if err := o.peer.link.Commit(h.tag); err != nil {
				return &LinkError{o.peer.Peer, err}
			}
		}
	}
	return nil
}

// streamStep does a plain copy between memory and a socket without a slot. It
// returns false if the step is not one.
func (h *Host) streamStep(c *HostCall, s *hostStep, chunk, bytes int) (bool, error) {
	src, dst := &s.srcs[0], &s.dsts[0]
	switch {
	case src.peer == nil && dst.peer != nil && dst.peer.stream != nil:
		dst.peer.Written += uint64(bytes)
		return true, h.send(dst.peer, src.memory(c, chunk, bytes))
	case dst.peer == nil && src.peer != nil && src.peer.stream != nil:
		src.peer.Read += uint64(bytes)
		return true, h.receive(src.peer, dst.memory(c, chunk, bytes))
	}
	return false, nil
}
