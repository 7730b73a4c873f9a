package tcp

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/internal/spin"
	"github.com/goccl/goccl/transport/internal/bell"
)

// pollFor covers the gap between two short calls. A pump that has slept is slow to wake.
const pollFor = 200 * time.Microsecond

// A pump is a goroutine that gives turns to senders and receivers, none of which ever
// waits. A rank has no more pumps than cores, however many links it has.
type pump struct {
	key   pumpKey
	users int // guarded by pumpsMu
	crowd spin.Crowd
	bell  *bell.Bell
	done  chan struct{}

	woken, asleep, stopping atomic.Bool

	mu        sync.Mutex // held for a whole round of turns
	senders   []*sender
	receivers map[int32]*receiver // by socket
	ready     []*receiver
	arrivals  [64]unix.EpollEvent
	buffer    [heldBytes]byte // for the receiver whose turn it is
}

type pumpKey struct{ owner, index int }

var (
	pumpsMu sync.Mutex
	pumps   = map[pumpKey]*pump{}
)

// usePump returns a pump that runs until each use has been released.
func usePump(key pumpKey, crowd spin.Crowd) (*pump, error) {
	pumpsMu.Lock()
	defer pumpsMu.Unlock()
	p := pumps[key]
	if p == nil {
		b, err := bell.New()
		if err != nil {
			return nil, err
		}
		p = &pump{key: key, crowd: crowd, bell: b, done: make(chan struct{}), receivers: map[int32]*receiver{}}
		pumps[key] = p
		go p.run()
	}
	p.users++
	return p, nil
}

func (p *pump) release() error {
	pumpsMu.Lock()
	defer pumpsMu.Unlock()
	if p.users--; p.users > 0 {
		return nil
	}
	delete(pumps, p.key)
	p.stopping.Store(true)
	p.wake()
	<-p.done
	return p.bell.Close()
}

func (p *pump) addSender(s *sender) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.senders = append(p.senders, s)
}

func (p *pump) addReceiver(r *receiver) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, fd := range r.wire.sockets() {
		p.receivers[int32(fd)], err = r, errors.Join(err, p.bell.WatchArrivals(fd))
	}
	// TLS may hold bytes that no socket shows.
	r.ready, p.ready = true, append(p.ready, r)
	p.wake()
	return err
}

// drop returns when the pump has let go of a relay's flows.
func (p *pump) drop(of *relay) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.senders = slices.DeleteFunc(p.senders, func(s *sender) bool { return s.relay == of })
	p.ready = slices.DeleteFunc(p.ready, func(r *receiver) bool { return r.relay == of })
	for _, r := range of.receivers {
		for _, fd := range r.wire.sockets() {
			delete(p.receivers, int32(fd))
		}
	}
}

// wake has the pump poll for a while. Either it sees woken, or we see that it is asleep.
func (p *pump) wake() {
	if p.woken.Store(true); p.asleep.Load() && p.asleep.Swap(false) {
		p.bell.Ring()
	}
}

func (p *pump) run() {
	defer close(p.done)
	for pace := (spin.Backoff{Crowd: p.crowd}); ; {
		woken := p.woken.Load() && p.woken.Swap(false)
		if p.stopping.Load() {
			return
		}
		moved, busy := p.round()
		switch {
		case moved || woken:
			pace = spin.Backoff{Crowd: p.crowd}
		case !busy && pace.Waited >= pollFor:
			p.sleep(time.Hour)
		default:
			if nap := pace.Yield(); nap > 0 {
				p.sleep(min(nap, time.Millisecond)) // a kernel cannot ring
			}
		}
	}
}

func (p *pump) sleep(limit time.Duration) {
	if p.asleep.Store(true); !p.woken.Load() {
		p.bell.Wait(limit)
	}
	p.asleep.Store(false)
	p.bell.Reset()
}

// round reports whether any bytes have moved, and whether a sender needs more turns.
func (p *pump) round() (moved, busy bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range p.senders {
		if !s.ended {
			sent, more, err := s.turn()
			moved, busy = moved || sent, busy || more
			s.endOn(err)
		}
	}
	for _, event := range p.bell.Arrivals(p.arrivals[:]) {
		if r := p.receivers[event.Fd]; r != nil && !r.ready && !r.ended {
			r.ready, p.ready = true, append(p.ready, r)
		}
	}
	p.ready = slices.DeleteFunc(p.ready, func(r *receiver) bool {
		received, err := r.turn(p.buffer[:])
		if errors.Is(err, errGoodbye) {
			r.relay.peerLeft.Store(true)
			r.wire.closeWrite()
		}
		r.endOn(err)
		moved, r.ready = moved || received, received && !r.ended
		return !r.ready
	})
	return moved, busy
}
