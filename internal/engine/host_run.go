package engine

import (
	"context"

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
	route                  *HostRoute
	reducer                kernels.Reducer
	size, wideSize         int
	chunks                 int
	blockBytes, chunkBytes int
}

// Prepare binds a call to a route.
func (h *Host) Prepare(r *HostRoute, c Call) HostCall {
	return HostCall{
		Call: c, route: r, reducer: kernels.NewReducer(c.Type, c.Op, h.Size),
		size: c.Type.Size(), wideSize: kernels.Accumulator(c.Type, c.Op).Size(), chunks: c.Shape.Chunks(),
		blockBytes: c.Shape.BlockLen * c.Type.Size(), chunkBytes: c.Shape.ChunkLen * c.Type.Size(),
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
	h.ctx, h.own[plan.Input], h.own[plan.Output] = nil, nil, nil
	for i := 0; i < len(r.operands); i++ { // clear would cost a tenth of a small call
		r.operands[i] = nil
	}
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
			if uint(chunk) >= uint(c.chunks) || *s.skip {
				continue
			}
			if n := c.Shape.Len(s.block, chunk); n > 0 {
				if err := h.step(c, s, chunk*c.chunkBytes, n); err != nil {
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

// direct reports whether an operand is memory at hand and not a message.
func (o *hostOperand) direct() bool { return *o.buffer != nil }

// memory returns the bytes at an offset within a direct operand's block.
func (o *hostOperand) memory(c *HostCall, offset, bytes int) []byte {
	offset += o.block * c.blockBytes
	return (*o.buffer)[offset : offset+bytes]
}

// step runs one step on n elements. A small call is little more than this, so
// it tries each link itself before it calls what waits.
func (h *Host) step(c *HostCall, s *hostStep, offset, n int) (err error) {
	if h.pending && s.kind != plan.Lend {
		if err := h.accept(); err != nil {
			return err
		}
	}
	narrow := n * c.size
	if s.streams {
		return h.streamStep(c, s, offset, narrow)
	}
	p := &h.pass
	srcs, dsts := c.route.srcs[:len(s.srcs)], c.route.dsts[:len(s.dsts)]
	streamed, bytes := 0, narrow
	if s.partial {
		bytes = n * c.wideSize
	}
	for i := range s.dsts {
		o := &s.dsts[i]
		if o.direct() {
			if dsts[i] = o.memory(c, offset, bytes); h.stream && streamed == i {
				streamed++
			}
			continue
		}
		if dsts[i], err = o.peer.link.Reserve(bytes); dsts[i] == nil {
			if dsts[i], err = h.awaitRoom(o.peer, o.peer.link, bytes, err); err != nil {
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
			srcs[i] = o.memory(c, offset, bytes)
			continue
		}
		if srcs[i], err = o.peer.link.Peek(h.tag, bytes); srcs[i] == nil {
			if srcs[i], err = h.awaitMessage(o.peer, o.peer.link, bytes, err); err != nil {
				return err
			}
		}
	}
	// A lone rank's plan is a copy, which a scaled sum must still multiply.
	if s.kind == plan.Reduce || h.Size == 1 && c.Op.Kind() == kernels.Scaled {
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

// streamStep does a plain copy between memory and a socket without a slot.
func (h *Host) streamStep(c *HostCall, s *hostStep, offset, bytes int) error {
	src, dst := &s.srcs[0], &s.dsts[0]
	if src.peer == nil {
		dst.peer.Written += uint64(bytes)
		return h.send(dst.peer, src.memory(c, offset, bytes))
	}
	src.peer.Read += uint64(bytes)
	return h.receive(src.peer, dst.memory(c, offset, bytes))
}
