package engine

import (
	"time"

	"github.com/goccl/goccl/internal/spin"
	"github.com/goccl/goccl/transport"
)

// flushNap bounds a sleep on one link while another has data to push.
const flushNap = 100 * time.Microsecond

func (h *Host) reserve(p *hostPeer, q transport.Queue, n int) ([]byte, error) {
	room, err := q.Reserve(n)
	if room == nil {
		return h.awaitRoom(p, q, n, err)
	}
	return room, nil
}

func (h *Host) peek(p *hostPeer, q transport.Queue, n int) ([]byte, error) {
	msg, err := q.Peek(h.tag, n)
	if msg == nil {
		return h.awaitMessage(p, q, n, err)
	}
	return msg, nil
}

// awaitRoom follows a Reserve that returned nil and err.
func (h *Host) awaitRoom(p *hostPeer, q transport.Queue, n int, err error) (room []byte, _ error) {
	sockets := len(h.route.streams) > 0
	for b := (spin.Backoff{Crowd: h.Crowd}); room == nil; room, err = q.Reserve(n) {
		if err == nil && !sockets && b.Spin() {
			continue
		}
		if err = h.pause(&b, p, q, transport.Room, err); err != nil {
			return nil, err
		}
	}
	return room, nil
}

// awaitMessage follows a Peek that returned nil and err.
func (h *Host) awaitMessage(p *hostPeer, q transport.Queue, n int, err error) (msg []byte, _ error) {
	sockets := len(h.route.streams) > 0
	for b := (spin.Backoff{Crowd: h.Crowd}); msg == nil; msg, err = q.Peek(h.tag, n) {
		if err == nil && !sockets && b.Spin() {
			continue
		}
		if err = h.pause(&b, p, q, transport.Message, err); err != nil {
			return nil, err
		}
	}
	return msg, nil
}

// retry repeats an operation on a stream until it is done.
func (h *Host) retry(p *hostPeer, e transport.Event, try func() (bool, error)) error {
	for b := (spin.Backoff{Crowd: h.Crowd}); ; {
		done, err := try()
		if done {
			return nil
		}
		if err = h.pause(&b, p, p.link, e, err); err != nil {
			return err
		}
	}
}

func (h *Host) send(p *hostPeer, msg []byte) error {
	return h.retry(p, transport.Room, func() (bool, error) { return p.stream.Send(h.tag, msg) })
}

func (h *Host) receive(p *hostPeer, msg []byte) error {
	return h.retry(p, transport.Message, func() (bool, error) { return p.stream.Receive(h.tag, msg) })
}

// flush hands all messages to the operating system, which needs no more calls.
func (h *Host) flush() error {
	for _, p := range h.route.streams {
		if err := h.retry(p, transport.Room, p.stream.Flush); err != nil {
			return err
		}
	}
	return nil
}

// pause follows a poll of q that failed, or a spell of polls that found nothing.
// One poll of a socket takes as long as a spell.
func (h *Host) pause(b *spin.Backoff, p *hostPeer, q transport.Queue, e transport.Event, failure error) error {
	if failure != nil {
		return &LinkError{p.Peer, failure}
	}
	// What we wait for may depend on a message that has not left yet.
	longest := spin.Nap
	for _, other := range h.route.streams {
		if flushed, err := other.stream.Flush(); err != nil {
			return &LinkError{other.Peer, err}
		} else if !flushed && other != p {
			longest = flushNap
		}
	}
	if err := h.ended(h.ctx); err != nil {
		return err
	}
	for _, partner := range h.route.partners {
		if partner.guard.Revoked() {
			return &LinkError{partner.Peer, ErrRevoked}
		}
	}
	if nap := b.Yield(); nap > 0 {
		h.Awaited.Store(int64(p.Peer))
		q.Sleep(e, min(nap, longest))
	}
	return nil
}
