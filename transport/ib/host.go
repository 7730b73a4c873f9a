package ib

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/internal/verbs"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/transport"
)

// Every note of a host link carries credit: the messages that its sender has released.
const (
	noteMessage = iota // value: tag; length: the offset, if it is aimed
	noteCredit
	noteTarget // value: tag; exposed, length and keys: a buffer; index: the moves so far
)

const (
	// The peer has yet to accept at most Depth messages, Depth notes that raise its
	// credit, and Depth+1 targets, since a message must come between two.
	hostWindow = 3*plan.Depth + 1
	// A message of promptBytes is worth a note of credit. That of shorter ones rides on
	// the next message, while the ends send by turns.
	promptBytes = 8 << 10
	// Below directBytes a copy costs less than finding the keys.
	directBytes = 16 << 10
)

type arrival struct {
	tag   uint64
	data  []byte
	aimed bool
}

// hostLink implements transport.Link, Stream and Direct.
type hostLink struct {
	channel
	mem       []byte // the inbox, and then the outbox
	slotBytes int

	// These count messages.
	committed, credit       uint64
	arrived, released, told uint64
	arrivals                [plan.Depth]arrival
	lastMessage             uint64 // its note

	// The ends have sent by turns that many times, and we had committed answered at the last.
	turns, answered uint64

	reserved int
	aim      int    // for the next message, or -1
	target   header // the peer's latest
	exposed  struct {
		tag, after uint64 // after that many messages
		mem        []byte
		region     *hostmem.Region
	}
	sources, targets hostmem.Finder
}

// Host implements transport.Transport.
func (t *Transport) Host(ctx context.Context, p *transport.Pair, slotBytes int) (_ transport.Link, err error) {
	l := &hostLink{slotBytes: slotBytes, aim: -1}
	size := plan.Depth * slotBytes
	if l.mem, err = hostmem.Private(2 * size); err != nil {
		return nil, err
	}
	l.Transport, l.in, l.out, l.deliver = t, hostInbox(l.mem[:size]), l.mem[size:], l.take
	if err := l.open(ctx, p, t.host, hostWindow); err != nil {
		return nil, errors.Join(err, hostmem.Unmap(l.mem))
	}
	return l, nil
}

func (l *hostLink) take(h *header, payload []byte) error {
	l.credit = h.credit
	switch h.kind {
	case noteTarget:
		l.target = *h
	case noteMessage:
		a := arrival{h.value, l.mem[h.at:][:h.size], h.aimed}
		if e := &l.exposed; h.aimed {
			if h.value != e.tag || h.length > uint64(len(e.mem)) || uint64(h.size) > uint64(len(e.mem))-h.length {
				return fmt.Errorf("a message was aimed at %d, outside the exposed buffer", h.length)
			}
			a.data = e.mem[h.length:][:h.size]
			l.landed++
		}
		copy(a.data, payload)
		l.arrivals[l.arrived%plan.Depth] = a
		l.arrived++
	}
	return nil
}

func (l *hostLink) post(h header, d detour) {
	h.credit, l.told = l.released, l.released
	l.queue(h, d)
	l.ship()
}

// repay sends credit if the peer may have run out, or if asked to.
func (l *hostLink) repay(promptly bool) {
	if l.told < l.released && (promptly || l.arrived-l.told == plan.Depth) && l.err == nil {
		l.post(header{kind: noteCredit}, detour{})
	}
}

func (l *hostLink) hasRoom() bool { return l.committed-l.credit < plan.Depth }

func (l *hostLink) nextSlot() int { return int(l.committed%plan.Depth) * l.slotBytes }

func (l *hostLink) Reserve(n int) ([]byte, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.hasRoom() {
		l.poll()
		l.repay(false)
	}
	if l.err != nil || !l.hasRoom() {
		return nil, l.err
	}
	l.reserved = n
	return l.out[l.nextSlot():][:n], nil
}

func (l *hostLink) Commit(tag uint64) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.commit(tag, detour{})
}

func (l *hostLink) commit(tag uint64, d detour) error {
	h := header{kind: noteMessage, value: tag, at: uint64(l.nextSlot()), size: uint32(l.reserved), inBody: l.reserved <= bodyBytes}
	if l.aim >= 0 && l.reserved >= directBytes && l.target.value != tag {
		l.poll() // a rank that only sends may not have looked since its last call
	}
	if t := &l.target; l.aim >= 0 && !h.inBody && t.value == tag && t.index == l.moves && uint64(l.aim+l.reserved) <= t.length {
		h.aimed, h.length = true, uint64(l.aim)
		d.target, d.targetKeys = t.exposed+h.length, t.keys
	}
	l.post(h, d)
	l.committed, l.lastMessage, l.aim = l.committed+1, l.sent, -1
	return l.err
}

func (l *hostLink) Send(tag uint64, msg []byte) (bool, error) {
	room, err := l.Reserve(len(msg))
	if room == nil {
		return false, err
	}
	copy(room, msg)
	err = l.Commit(tag)
	return err == nil, err
}

func (l *hostLink) Lend(tag uint64, msg []byte) (bool, error) {
	region := l.sources.Find(msg)
	if region == nil || len(msg) < directBytes {
		return l.Send(tag, msg)
	}
	room, err := l.Reserve(len(msg))
	if room == nil {
		return false, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	var d detour
	if local, _, ok := l.register(region); ok {
		d = detour{source: msg, sourceKeys: local}
		l.lent++
	} else {
		copy(room, msg)
	}
	err = l.commit(tag, d)
	return err == nil, err
}

func (l *hostLink) register(region *hostmem.Region) (local, remote keys, ok bool) {
	return l.rails.keys(func(n *nic) *verbs.MR { return n.region(region) })
}

func (l *hostLink) Expose(tag uint64, dst []byte) {
	region := l.targets.Find(dst)
	if region == nil || len(dst) < directBytes {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	e := &l.exposed
	if e.mem != nil && e.after == l.released {
		return // the window has no room for targets that nothing follows
	}
	if _, remote, ok := l.register(region); ok {
		e.tag, e.after, e.mem, e.region = tag, l.released, dst, region
		l.post(header{kind: noteTarget, value: tag, exposed: uint64(hostmem.Address(dst)), length: uint64(len(dst)), keys: remote, index: l.moves}, detour{})
	}
}

func (l *hostLink) Aim(offset int) { l.aim = offset }

func (l *hostLink) Withdraw() { l.stop() }

func (l *hostLink) Peek(tag uint64, n int) ([]byte, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.arrived == l.released {
		if l.poll(); l.arrived == l.released {
			return nil, l.err
		}
	}
	a := &l.arrivals[l.released%plan.Depth]
	switch {
	case a.tag != tag || len(a.data) != n:
		return nil, transport.ErrTag
	case a.aimed && l.exposed.region.Detached():
		return nil, errors.New("a failure of another communicator moved the buffer to fresh pages during the call")
	}
	return a.data, nil
}

func (l *hostLink) Release() {
	l.mu.Lock()
	defer l.mu.Unlock()
	size := len(l.arrivals[l.released%plan.Depth].data)
	if l.released++; l.committed == l.answered {
		l.turns = 0
	}
	l.answered, l.turns = l.committed, l.turns+1
	l.repay(size >= promptBytes || l.turns < 3)
}

func (l *hostLink) Receive(tag uint64, msg []byte) (bool, error) {
	data, err := l.Peek(tag, len(msg))
	if data == nil {
		return false, err
	}
	if &data[0] != &msg[0] {
		copy(msg, data)
	}
	l.Release()
	return true, nil
}

// Flush waits for the peer's NIC: a message that has only been posted would die with our process.
func (l *hostLink) Flush() (bool, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.poll()
	l.repay(false)
	flushed, err := l.reached(l.lastMessage)
	if flushed {
		l.returned = l.lastMessage
	}
	return flushed, err
}

func (l *hostLink) Sleep(e transport.Event, limit time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sleep(limit, func() bool {
		if e == transport.Message {
			return l.arrived > l.released || l.err != nil
		}
		// Room is also the event of one who waits for Flush.
		return l.hasRoom() && l.settled >= l.lastMessage || l.err != nil
	})
	l.repay(false)
}

func (l *hostLink) Close() error {
	l.standby.leave()
	err := errors.Join(l.close(), hostmem.Unmap(l.mem))
	l.logClosed(l.committed, l.arrived)
	return err
}
