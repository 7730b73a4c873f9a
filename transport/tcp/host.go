// Package tcp links any two ranks through sockets.
//
// For host memory the calling goroutine polls the sockets itself. For device
// memory a relay mirrors the kernels' inboxes, which lie in pinned memory.
package tcp

import (
	"context"
	"encoding/binary"
	"errors"
	"time"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/transport"
)

// Transport implements transport.Transport.
type Transport struct{}

// Kind implements transport.Transport.
func (Transport) Kind() config.Transports { return config.TCP }

// A message is its tag and then its bytes: the tag fixes the length.
const (
	tagBytes = 8
	// headroom puts the tag just before a payload that starts on a cache line.
	headroom = 64
	// heldBytes is the size up to which copying a message costs less than a system call.
	heldBytes = 16 << 10
)

type hostLink struct {
	wire wire
	mem  []byte // the slots

	out      [plan.Depth][]byte // slots
	unsent   [plan.Depth][]byte // what is left of each, oldest at first
	first    int
	queued   int
	reserved int
	head     [tagBytes]byte // of a message sent from the caller's memory

	// Short messages gather in held, and come before those in the slots.
	held           []byte
	heldSent       int
	holding, holds bool // holds is about the reserved message

	in      []byte
	tag     [tagBytes]byte
	arrived int // bytes of the next message, tag included
}

// Host implements transport.Transport.
func (Transport) Host(ctx context.Context, p *transport.Pair, slotBytes int) (transport.Link, error) {
	wires, err := connect(ctx, p, 1)
	if err != nil {
		return nil, err
	}
	l := &hostLink{wire: wires[0]}
	stride := headroom + slotBytes
	if l.mem, err = hostmem.Private((plan.Depth + 2) * stride); err != nil {
		return nil, errors.Join(err, l.wire.close())
	}
	for i := range l.out {
		l.out[i] = l.mem[i*stride+headroom-tagBytes : (i+1)*stride]
	}
	l.in, l.held = l.mem[plan.Depth*stride:][:stride], l.mem[(plan.Depth+1)*stride:][:0]
	return l, nil
}

func (l *hostLink) Hold() { l.holding = true }

func (l *hostLink) Flush() (bool, error) {
	if l.holding = false; l.heldSent < len(l.held) {
		n, err := l.wire.send(nil, l.held[l.heldSent:])
		if l.heldSent += n; l.heldSent < len(l.held) {
			return false, err
		}
	}
	for l.queued > 0 {
		rest := &l.unsent[l.first]
		n, err := l.wire.send(nil, *rest)
		if *rest = (*rest)[n:]; len(*rest) > 0 {
			return false, err
		}
		l.first, l.queued = (l.first+1)%plan.Depth, l.queued-1
	}
	return true, nil
}

// idle reports whether every committed message has left.
func (l *hostLink) idle() bool { return l.queued == 0 && l.heldSent == len(l.held) }

func (l *hostLink) next() int { return (l.first + l.queued) % plan.Depth }

func (l *hostLink) Reserve(n int) ([]byte, error) {
	if l.heldSent == len(l.held) {
		l.held, l.heldSent = l.held[:0], 0
	}
	l.reserved = n
	if l.holds = l.holding && l.queued == 0 && n <= heldBytes && len(l.held)+tagBytes+n <= cap(l.held); l.holds {
		return l.held[len(l.held):cap(l.held)][tagBytes:][:n], nil
	}
	if _, err := l.Flush(); err != nil || l.queued == plan.Depth {
		return nil, err
	}
	if l.queued == 0 {
		l.first = 0 // the slot that is still in cache
	}
	return l.out[l.next()][tagBytes:][:n], nil
}

func (l *hostLink) Commit(tag uint64) error {
	if l.holds {
		l.held = binary.LittleEndian.AppendUint64(l.held, tag)[:len(l.held)+tagBytes+l.reserved]
	} else {
		l.enqueue(tag, 0)
	}
	if l.holds && l.holding {
		return nil
	}
	_, err := l.Flush()
	return err
}

func (l *hostLink) enqueue(tag uint64, sent int) {
	slot := l.out[l.next()]
	binary.LittleEndian.PutUint64(slot, tag)
	l.unsent[l.next()] = slot[sent : tagBytes+l.reserved]
	l.queued++
}

func (l *hostLink) Send(tag uint64, msg []byte) (bool, error) {
	room, err := l.Reserve(len(msg))
	if room == nil {
		return false, err
	}
	if l.holds {
		copy(room, msg)
		return true, l.Commit(tag)
	}
	sent := 0
	if l.idle() {
		binary.LittleEndian.PutUint64(l.head[:], tag)
		if sent, err = l.wire.send(l.head[:], msg); err != nil || sent == tagBytes+len(msg) {
			return err == nil, err
		}
	}
	from := max(0, sent-tagBytes)
	copy(room[from:], msg[from:])
	l.enqueue(tag, sent)
	return true, nil
}

// fill reads the next message into msg, and reports whether it is whole.
func (l *hostLink) fill(tag uint64, msg []byte) (bool, error) {
	if l.arrived < tagBytes+len(msg) {
		n, err := l.wire.receive(skip(l.tag[:], msg, l.arrived))
		if l.arrived += n; err != nil {
			return false, err
		}
	}
	if l.arrived >= tagBytes && binary.LittleEndian.Uint64(l.tag[:]) != tag {
		return false, transport.ErrTag
	}
	return l.arrived == tagBytes+len(msg), nil
}

func (l *hostLink) Peek(tag uint64, n int) ([]byte, error) {
	if whole, err := l.fill(tag, l.in[:n]); !whole {
		return nil, err
	}
	return l.in[:n], nil
}

func (l *hostLink) Release() { l.arrived = 0 }

func (l *hostLink) Receive(tag uint64, msg []byte) (bool, error) {
	whole, err := l.fill(tag, msg)
	if whole {
		l.Release()
	}
	return whole, err
}

func (l *hostLink) Sleep(e transport.Event, limit time.Duration) {
	if e == transport.Message || !l.idle() {
		l.wire.sleep(e == transport.Message, !l.idle(), limit)
	}
}

func (l *hostLink) Close() error { return errors.Join(l.wire.close(), hostmem.Unmap(l.mem)) }
