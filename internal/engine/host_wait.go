package engine

import (
	"errors"
	"time"

	"github.com/goccl/goccl/internal/spin"
	"github.com/goccl/goccl/transport"
)

var errBlocked = errors.New("the call would have to wait")

func blocked(err error) bool { return err == errBlocked } //nolint:errorlint // it is never wrapped, and this is hot

// flushNap bounds a sleep on one link while another has data to push.
const flushNap = 100 * time.Microsecond

func (r *HostRoute) reserve(p *hostPeer, q transport.Queue, n int) ([]byte, error) {
	room, err := q.Reserve(n)
	if room == nil {
		return r.awaitRoom(p, q, n, err)
	}
	return room, nil
}

func (r *HostRoute) peek(p *hostPeer, q transport.Queue, n int) ([]byte, error) {
	msg, err := q.Peek(r.tag, n)
	if msg == nil {
		return r.awaitMessage(p, q, n, err)
	}
	return msg, nil
}

// awaitRoom follows a Reserve that returned nil and err.
func (r *HostRoute) awaitRoom(p *hostPeer, q transport.Queue, n int, err error) (room []byte, _ error) {
	spins := len(r.streams) == 0 && !r.polling
	for b := (spin.Backoff{Crowd: r.Crowd}); room == nil; room, err = q.Reserve(n) {
		if err == nil && spins && b.Spin() {
			continue
		}
		if err = r.pause(&b, p, q, transport.Room, err); err != nil {
			return nil, err
		}
	}
	return room, nil
}

// awaitMessage follows a Peek that returned nil and err.
func (r *HostRoute) awaitMessage(p *hostPeer, q transport.Queue, n int, err error) (msg []byte, _ error) {
	spins := len(r.streams) == 0 && !r.polling
	for b := (spin.Backoff{Crowd: r.Crowd}); msg == nil; msg, err = q.Peek(r.tag, n) {
		if err == nil && spins && b.Spin() {
			continue
		}
		if err = r.pause(&b, p, q, transport.Message, err); err != nil {
			return nil, err
		}
	}
	return msg, nil
}

// retry repeats an operation on a stream until it is done.
func (r *HostRoute) retry(p *hostPeer, e transport.Event, try func() (bool, error)) error {
	for b := (spin.Backoff{Crowd: r.Crowd}); ; {
		done, err := try()
		if done {
			return nil
		}
		if err = r.pause(&b, p, p.link, e, err); err != nil {
			return err
		}
	}
}

func (r *HostRoute) send(p *hostPeer, msg []byte, lend bool) error {
	if lend && p.nic != nil {
		return r.retry(p, transport.Room, func() (bool, error) { return p.nic.Lend(r.tag, msg) })
	}
	return r.retry(p, transport.Room, func() (bool, error) { return p.stream.Send(r.tag, msg) })
}

func (r *HostRoute) receive(p *hostPeer, msg []byte) error {
	return r.retry(p, transport.Message, func() (bool, error) { return p.stream.Receive(r.tag, msg) })
}

// flush hands all messages to the operating system, which needs no more calls.
func (r *HostRoute) flush() error {
	for _, p := range r.streams {
		if err := r.retry(p, transport.Room, p.stream.Flush); err != nil {
			return err
		}
	}
	return nil
}

// push moves all messages on without waiting, and reports whether all but p's have left.
func (r *HostRoute) push(p *hostPeer) (bool, error) {
	all := true
	for _, other := range r.streams {
		if flushed, err := other.stream.Flush(); err != nil {
			return false, &LinkError{other.Peer, err}
		} else if !flushed && other != p {
			all = false
		}
	}
	return all, nil
}

// pause follows a poll of q that failed, or a spell of polls that found nothing.
// One poll of a socket takes as long as a spell.
func (r *HostRoute) pause(b *spin.Backoff, p *hostPeer, q transport.Queue, e transport.Event, failure error) error {
	if failure != nil {
		return &LinkError{p.Peer, failure}
	}
	// What we wait for may depend on a message that has not left yet.
	pushed, err := r.push(p)
	if err != nil {
		return err
	}
	for _, partner := range r.partners {
		if partner.guard.Revoked() {
			return &LinkError{partner.Peer, ErrRevoked}
		}
	}
	if r.polling {
		return errBlocked
	}
	if err := r.ended(r.ctx); err != nil {
		return err
	}
	if r.transfers == nil && r.Background.nap() {
		r.Awaited.Store(int64(p.Peer))
		return nil
	}
	if nap := b.Yield(); nap > 0 {
		if r.transfers != nil {
			r.transfers.stalled(b.Waited)
			if err := r.orphaned(p.Peer, b.Waited); err != nil {
				return err
			}
		}
		r.Awaited.Store(int64(p.Peer))
		if !pushed {
			nap = min(nap, flushNap)
		}
		q.Sleep(e, nap)
	}
	return nil
}
