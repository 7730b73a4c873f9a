package engine

import (
	"context"

	"github.com/goccl/goccl/internal/spin"
	"github.com/goccl/goccl/plan"
)

// In a convoy, later calls send before earlier ones have received. They then share one trip
// over the network, or one turn on a crowded core. Every link carries the same messages
// in the same order as without it, so a rank need not know which calls its peers convoy.

// noOpening marks a plan that sends what depends on a message.
const noOpening = -1

// opening returns how many of a plan's first steps do all its sending and no receiving.
func opening(p *plan.Plan) int {
	if len(p.Channels) != 1 {
		return noOpening
	}
	n, waits := 0, false
	for i, s := range p.Channels[0] {
		if waits = waits || s.Lag > 0 || anyRemote(s.Srcs); anyRemote(s.Dsts) {
			if n = i + 1; waits {
				return noOpening
			}
		}
	}
	return n
}

func anyRemote(operands []plan.Operand) bool {
	for _, o := range operands {
		if o.Peer != plan.Local {
			return true
		}
	}
	return false
}

// Trip is a call of a convoy, with the arguments of Run.
type Trip struct {
	Call     *HostCall
	Seq      uint64
	Dst, Src []byte
}

// Follows reports whether c can be in a convoy that starts with first, which may be itself.
func (c *HostCall) Follows(first *HostCall) bool {
	return c.route == first.route && c.route.opening != noOpening && c.chunks == 1 && !c.Expose
}

// Convoy is Run for several calls, of which none writes what another uses.
func (h *Host) Convoy(ctx context.Context, trips []Trip) (err error) {
	r := trips[0].Call.route
	board := func(t *Trip) { r.start(ctx, t.Call, t.Call.Tag+t.Seq*golden, t.Dst, t.Src) }
	opened, step := 0, 0
	for i := 0; i < len(trips) && err == nil; i++ {
		spin.Publish64(&h.Ahead, uint64(len(trips)-1-i))
		if opened < len(trips) {
			for r.hold(); opened < len(trips) && err == nil; {
				// A later call must not wait for room, since the peer may be waiting for us to receive.
				board(&trips[opened])
				r.polling = opened > i
				if step, err = r.open(trips[opened].Call, step); err == nil {
					opened, step = opened+1, 0
				}
			}
			if r.polling = false; err == nil || blocked(err) {
				_, err = r.push(nil)
			}
		}
		if err == nil {
			board(&trips[i])
			r.step, r.followed = r.opening, i < len(trips)-1
			err = r.resume(trips[i].Call)
		}
	}
	r.followed = false
	spin.Publish64(&h.Ahead, 0)
	return r.finish(err)
}

// open runs the opening of the call in hand from a step on, and returns where it stopped.
func (r *HostRoute) open(c *HostCall, step int) (int, error) {
	for ; step < r.opening; step++ {
		s := &r.channels[0].steps[step]
		if n := c.Shape.Len(s.block, 0); n > 0 {
			if err := r.runStep(c, s, 0, n); err != nil {
				return step, err
			}
		}
	}
	return step, nil
}

// hold lets short messages gather until the next push.
func (r *HostRoute) hold() {
	for _, p := range r.streams {
		if p.holder != nil {
			p.holder.Hold()
		}
	}
}
