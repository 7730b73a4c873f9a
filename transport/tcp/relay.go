package tcp

import (
	"context"
	"errors"
	"math/bits"
	"sync/atomic"
	"time"

	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/internal/mirror"
)

// The machine's memory limits more than mostPumps for a rank.
const mostPumps = 8

// errGoodbye ends a flow that has sent or received its last frame.
var errGoodbye = errors.New("goodbye")

// A relay mirrors a kernel's writes to the peer. Its lanes are dealt to wires, so that several
// cores can copy for one link, and each wire has a sender and a receiver.
type relay struct {
	spec      *transport.DeviceSpec
	pair      *transport.Pair
	senders   []*sender
	receivers []*receiver
	pumps     []*pump       // one use for each flow
	ended     chan struct{} // gets a token from each flow
	closing   atomic.Bool
	// peerLeft excuses the senders: a peer that has finished needs no credit.
	peerLeft atomic.Bool
}

// A flow is one direction of a wire. Only its pump touches it.
type flow struct {
	relay *relay
	wire  wire
	pump  *pump
	ended bool
}

func (f *flow) endOn(err error) {
	if err == nil {
		return
	}
	r := f.relay
	if f.ended = true; errors.Is(err, errGoodbye) || r.closing.Load() || r.peerLeft.Load() {
		r.ended <- struct{}{}
		return
	}
	go func() { // the pump's other links do not wait for this
		r.spec.Broken(r.pair.Peer, err)
		r.ended <- struct{}{}
	}()
}

// Device implements transport.Transport.
func (Transport) Device(ctx context.Context, p *transport.Pair, spec *transport.DeviceSpec) (*transport.DeviceLink, error) {
	pair, most := *p, spec.Geometry.Lanes
	if spec.Gated {
		most = 1
	}
	pair.Feeders = min(most, pumpCount(p))
	wires, err := connect(ctx, &pair, most)
	if err != nil {
		return nil, err
	}
	r := &relay{spec: spec, pair: p, ended: make(chan struct{}, 2*len(wires))}
	link := &transport.DeviceLink{Wake: r.wake}
	in, out, err := spec.StandIns()
	if err == nil {
		err = link.PinInboxes(spec, in, out)
	}
	for _, w := range wires {
		link.OnClose(w.close)
	}
	if link.OnClose(r.leavePumps); err == nil {
		err = r.start(wires, in, out)
	}
	if err != nil {
		return nil, errors.Join(err, link.Close())
	}
	link.OnClose(r.finish)
	return link, nil
}

// pumpCount is a power of two, among which lanes divide evenly.
func pumpCount(p *transport.Pair) int {
	return 1 << (bits.Len(uint(max(1, min(mostPumps, p.Cores, p.Threads)))) - 1)
}

func (r *relay) start(wires []wire, in, out []byte) error {
	g, count := r.spec.Geometry, pumpCount(r.pair)
	crowd := r.pair.Crowd(count)
	scanner := mirror.NewScanner(g, out)
	for i, w := range wires {
		// Neighbouring peers, neighbouring wires and the two directions get different pumps.
		for _, shift := range []int{0, count / 2} {
			p, err := usePump(pumpKey{r.pair.Owner, (r.pair.Peer + i + shift) % count}, crowd)
			if err != nil {
				return err
			}
			r.pumps = append(r.pumps, p)
		}
		s, t := newSender(g, out, scanner.Share(i, len(wires))), &receiver{geometry: g, in: in}
		s.flow, t.flow = flow{relay: r, wire: w, pump: r.pumps[2*i]}, flow{relay: r, wire: w, pump: r.pumps[2*i+1]}
		r.senders, r.receivers = append(r.senders, s), append(r.receivers, t)
		s.pump.addSender(s)
		if err := t.pump.addReceiver(t); err != nil {
			return err
		}
	}
	return nil
}

func (r *relay) wake(lanes int) {
	for i, s := range r.senders[:min(lanes, len(r.senders))] {
		s.wakes.Add(1)
		s.pump.wake()
		r.receivers[i].pump.wake()
	}
}

// finish says goodbye, and waits until the peer has read it. Closing a socket that has
// unread credit would reset it, and lose the end of our last message.
func (r *relay) finish() error {
	r.closing.Store(true)
	r.wake(len(r.senders))
	limit := time.After(r.pair.Linger())
	for range cap(r.ended) {
		select {
		case <-r.ended:
		case <-limit:
			return nil
		}
	}
	return nil
}

func (r *relay) leavePumps() (err error) {
	for _, p := range r.pumps {
		p.drop(r)
		err = errors.Join(err, p.release())
	}
	return err
}
