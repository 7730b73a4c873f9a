package ib

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/spin"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/internal/mirror"
)

// relay makes each write of our kernel a note, and shows it those of the peer's. The
// NIC takes payloads straight from where the kernel has left them, while the kernel
// fills the next slots.
type relay struct {
	channel
	spec     *transport.DeviceSpec
	scanner  *mirror.Scanner
	pinned   []byte   // the inbox and its gates; an inbox on the GPU takes the place of all but those
	outPtr   cuda.Ptr // out, as the kernel sees it
	lanes    []loans
	messages struct{ sent, received uint64 }
	needed   uint64 // the last note that is more than credit

	woken, asleep, closing, withdrawn atomic.Bool
	done                              chan struct{}
}

// Device implements transport.Transport.
func (t *Transport) Device(ctx context.Context, p *transport.Pair, spec *transport.DeviceSpec) (_ *transport.DeviceLink, err error) {
	r := &relay{spec: spec, done: make(chan struct{})}
	if r.pinned, r.out, err = spec.StandIns(); err != nil {
		return nil, err
	}
	link := &transport.DeviceLink{Flags: gpu.NIC, Wake: func(int) { r.wake() }}
	if err := link.PinInboxes(spec, r.pinned, r.out); err != nil {
		return nil, errors.Join(err, link.Close())
	}
	r.Transport, r.in, r.deliver = t, hostInbox(r.pinned[:spec.Geometry.Bytes()]), r.take
	r.scanner, r.outPtr = mirror.NewScanner(spec.Geometry, r.out), link.Out
	for lane := range spec.Geometry.Lanes {
		r.lanes = append(r.lanes, loans{Inbox: spec.Geometry.Inbox(r.out, lane)})
	}
	if r.gpu = t.tryGPUDirect(spec, link.Out); r.gpu != nil {
		link.In, r.in, link.Lend, link.Withdraw = r.gpu.ptr, r.gpu.inbox, r.lend, r.withdraw
		if link.OnClose(r.gpu.close); r.gpu.outbox != 0 {
			link.Outbox = distance(link.Out, r.gpu.outbox)
		}
	} else if refusal := t.direct.refusal.Load(); refusal != nil {
		return nil, errors.Join(*refusal, link.Close())
	}
	if err := r.open(ctx, p, t.gpu, mirror.Window(spec.Geometry)+outputWindow*len(r.lanes)); err != nil {
		return nil, errors.Join(err, link.Close())
	}
	go func() {
		defer close(r.done)
		err := r.run()
		if err == nil {
			return
		}
		if r.recall(); !errors.Is(err, errLeft) && !errors.Is(err, errWithdrawn) && !r.closing.Load() {
			spec.Broken(p.Peer, err)
		}
	}()
	link.OnClose(r.finish)
	return link, nil
}

func (r *relay) wake() {
	if r.woken.Store(true); r.asleep.Load() {
		r.bell.Ring()
	}
}

func (r *relay) take(h *header, payload []byte) error {
	if h.kind == noteOutput {
		if int(h.index) >= len(r.lanes) {
			return fmt.Errorf("an output for lane %d of %d", h.index, len(r.lanes))
		}
		r.lanes[h.index].theirs = *h
		return nil
	}
	w := mirror.Write{Kind: uint32(h.kind), Index: h.index, Value: h.value, Length: h.length}
	offset, _, err := w.Payload(r.spec.Geometry)
	if err == nil && h.aimed {
		w.Value, err = r.land(w)
	}
	if w.Kind == mirror.Message {
		r.messages.received++
	}
	switch {
	case err != nil:
		return err
	case r.gpu != nil:
		return r.gpu.take(w, offset, payload)
	case w.Lines():
		mirror.StoreLines(r.pinned[offset:], payload)
	default:
		copy(r.pinned[offset:], payload)
	}
	w.Apply(r.spec.Geometry, r.pinned)
	return nil
}

func (r *relay) emit(w mirror.Write, offset, bytes int) {
	h := header{kind: uint16(w.Kind), index: w.Index, value: w.Value, length: w.Length, at: uint64(offset), size: uint32(bytes)}
	var d detour
	if w.Kind == mirror.Message {
		l := &r.lanes[w.Index]
		if !w.Lines() && r.err == nil {
			d, r.err = r.follow(l, &h)
		}
		l.messages, l.lastNote = l.messages+1, r.sent+1
		r.messages.sent++
	}
	if r.err != nil {
		return
	}
	if r.queue(h, d); w.Kind != mirror.Credit {
		r.needed = r.sent
	}
}

// turn reports whether there was anything to move, and whether the peer has all that it needs.
func (r *relay) turn() (moved, settled bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	before := r.sent
	if r.withdrawn.Load() {
		return false, false, errWithdrawn
	} else if r.err == nil {
		err = cmp.Or(r.expose(), r.scanner.Scan(r.emit))
	}
	if moved = r.sent != before; moved {
		r.ship()
	}
	moved = r.poll() || moved
	if r.gpu != nil {
		r.giveBack()
		err = errors.Join(err, r.gpu.publish(r.rails, r.pinned))
	}
	if err == nil && !moved {
		err = r.err
	}
	return moved, r.settled >= r.needed, err
}

func (r *relay) run() error {
	fresh := spin.Backoff{Crowd: r.pair.Crowd(1)}
	pace := fresh
	var closedAt time.Time
	for {
		// Read before the scan: what was written until then is shipped.
		r.woken.Store(false)
		busy, closing := r.spec.Busy(), r.closing.Load()
		if closing && closedAt.IsZero() {
			closedAt = time.Now()
		}
		moved, settled, err := r.turn()
		switch {
		case err != nil, closing && (settled || time.Since(closedAt) > r.pair.Linger()):
			return err
		case moved:
			pace = fresh
		case closing:
			r.rest(watchEvery)
		case !busy: // so a port may flap unseen
			r.rest(time.Hour)
			pace = fresh
		case !pace.Spin():
			if nap := pace.Yield(); nap > 0 {
				r.rest(min(nap, time.Millisecond)) // a kernel cannot ring
			}
		}
	}
}

func (r *relay) rest(limit time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	// Either wake sees that we are asleep, and rings, or we see that it has come.
	r.asleep.Store(true)
	defer r.asleep.Store(false)
	r.sleep(limit, func() bool {
		return r.woken.Load() || r.err != nil || r.gpu != nil && r.gpu.due(r.rails) || r.closing.Load() && r.settled >= r.needed
	})
}

// finish ships what is left, and closes the channel.
func (r *relay) finish() error {
	r.closing.Store(true)
	r.wake()
	<-r.done
	r.standby.leave()
	err := r.close()
	r.logClosed(r.messages.sent, r.messages.received)
	return err
}
