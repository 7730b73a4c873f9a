package engine

import (
	"context"

	"github.com/goccl/goccl/internal/hostmem"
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

// ConvoyCalls bounds the search for calls that use each other's buffers, which is quadratic.
const ConvoyCalls = 16

// Convoy is calls that are under way together. Until it is empty, the engine must do nothing else.
type Convoy struct {
	trips                 [ConvoyCalls]trip // a ring
	ended, opened, joined uint
	failure               error // that Try has met
}

type trip struct {
	call     *HostCall
	tag      uint64
	dst, src []byte
	progress
}

func (v *Convoy) trip(n uint) *trip { return &v.trips[n%ConvoyCalls] }

// Empty reports whether every call has ended.
func (v *Convoy) Empty() bool { return v.ended == v.joined }

// Admits reports whether a call may begin now. An empty convoy admits any.
func (v *Convoy) Admits(c *HostCall, dst, src []byte) bool {
	for n := v.ended; n != v.joined; n++ {
		t := v.trip(n)
		if t.call.route != c.route || !t.call.Convoys() || !c.Convoys() || overlap(dst, t.dst) || overlap(dst, t.src) || overlap(src, t.dst) {
			return false
		}
	}
	return v.joined-v.ended < ConvoyCalls && v.failure == nil
}

func overlap(a, b []byte) bool {
	distance := hostmem.Address(b) - hostmem.Address(a)
	return distance < uintptr(len(a)) || -distance < uintptr(len(b))
}

// Convoys reports whether a call can be under way beside others.
func (c *HostCall) Convoys() bool { return c.route.opening != noOpening && c.chunks == 1 && !c.Expose }

// OverSockets reports whether some of a call's messages cost a system call.
func (c *HostCall) OverSockets() bool { return len(c.route.streams) > 0 }

// Add takes a call that Admits has allowed, with the arguments of [HostCall.Run].
func (v *Convoy) Add(c *HostCall, seq uint64, dst, src []byte) {
	t := v.trip(v.joined)
	t.call, t.tag, t.dst, t.src, t.progress = c, c.tag(seq), dst, src, progress{}
	v.joined++
}

// Run ends the calls, and promises what [HostCall.Run] does.
func (v *Convoy) Run(ctx context.Context) error {
	if v.Empty() {
		return nil
	}
	r, err := v.trip(v.ended).call.route, v.failure
	if err == nil {
		err = v.advance(ctx, false)
	}
	if err != nil {
		err, *v = r.finish(err), Convoy{}
	}
	return err
}

// Try does what needs no wait, or with patience none that outlasts a spin. It reports whether the
// peers have all that they need of the calls. A failure is left for Run to return.
func (v *Convoy) Try(patience bool) (delivered bool) {
	if v.Empty() || v.failure != nil {
		return v.failure == nil
	}
	c, ctx := v.trip(v.ended).call, context.Background()
	r, err := c.route, v.advance(ctx, true)
	for b := (spin.Backoff{Crowd: r.Crowd}); blocked(err) && patience && len(r.streams) == 0 && b.Spin(); {
		err = v.advance(ctx, true)
	}
	if !blocked(err) {
		v.failure = err
		return err == nil
	}
	delivered, v.failure = r.push(nil)
	return delivered && v.opened == v.joined && c.Convoys()
}

func (v *Convoy) advance(ctx context.Context, polling bool) (err error) {
	r := v.trip(v.ended).call.route
	for err == nil && !v.Empty() {
		spin.Publish64(&r.Ahead, uint64(v.joined-v.ended-1))
		if v.opened != v.joined {
			if err = v.open(ctx, r, polling); err != nil {
				break
			}
		}
		t := v.trip(v.ended)
		r.board(ctx, t)
		r.polling, r.followed = polling, v.ended+1 != v.joined
		if err = r.resume(t.call); err != nil {
			t.progress = r.progress
			break
		}
		t.dst, t.src, v.ended = nil, nil, v.ended+1
	}
	if r.polling, r.followed = false, false; err == nil {
		return r.finish(nil)
	}
	return err
}

// open sends as much as there is room for. It is blocked only if that is not all of the first call's.
func (v *Convoy) open(ctx context.Context, r *HostRoute, polling bool) (err error) {
	if v.opened+1 != v.joined {
		r.hold()
	}
	for err == nil && v.opened != v.joined {
		t := v.trip(v.opened)
		r.board(ctx, t)
		r.expose(t.dst)
		// A later call must not wait for room, since the peer may be waiting for us to receive.
		if r.polling = polling || v.opened != v.ended; t.call.Convoys() {
			err = t.open(r)
		}
		if err == nil {
			v.opened++
		}
	}
	if err == nil || blocked(err) && v.opened != v.ended {
		_, err = r.push(nil)
	}
	return err
}

func (t *trip) open(r *HostRoute) error {
	for ; t.step < r.opening; t.step++ {
		s := &r.channels[0].steps[t.step]
		if n := t.call.Shape.Len(s.block, 0); n > 0 {
			if err := r.runStep(t.call, s, 0, n); err != nil {
				return err
			}
		}
	}
	return nil
}

func (r *HostRoute) board(ctx context.Context, t *trip) {
	r.start(ctx, t.call, t.tag, t.dst, t.src)
	r.progress = t.progress
}

// hold lets short messages gather until the next push.
func (r *HostRoute) hold() {
	for _, p := range r.streams {
		if p.holder != nil {
			p.holder.Hold()
		}
	}
}
