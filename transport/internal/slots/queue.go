// Package slots is the message queue in memory that both ends can reach. The
// p2p and shm transports differ only in where that memory comes from.
package slots

import (
	"math/bits"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/internal/spin"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/transport"
)

// apart keeps words with different writers out of one prefetched pair of cache lines.
const apart = 128

// slot announces a message. A short one fills the rest of its cache line, and
// so arrives with it.
type slot struct {
	number   atomic.Uint32 // of the message, from 1; written last
	consumed uint16        // by the sender in the other direction: credit that costs no cache miss
	buffer   uint16        // 1 + the roving buffer that holds the message, or 0
	tag      uint64
	inline   [inlineBytes]byte
}

const inlineBytes = apart - 16

// ledger starts one direction's memory. Its slots follow, then its ring, and then
// its half of the roving buffers.
type ledger struct {
	// Set while the receiver sleeps for a message, or the sender for room. They
	// come first because they rarely change, and Go's nil checks load the first byte.
	asleep   [2]atomic.Uint32
	_        [apart - 8]byte
	consumed atomic.Uint32 // by the receiver
	_        [apart - 4]byte
}

const (
	// roving is the number of buffers that belong to whichever end read them last.
	// Their lines are still in its cache, so writing them asks nothing of the other
	// core, and that halves the cost of a message. Where traffic runs one way they
	// gather at the receiver, and the ring serves.
	roving = 2 * plan.Depth
	// A message does not wrap round the ring, which can waste the room of one.
	ringBuffers = plan.Depth + 1
	// maxSlots lets a sender of short messages run far ahead, which saves
	// switches between ranks that share a core.
	maxSlots = 128
)

type direction struct {
	*ledger
	slots []slot // a power of two
	ring  []byte
	// Where in the ring the last message ended, and where the one in hand does.
	end, nextEnd int
}

func padded(n int) int { return (n + apart - 1) &^ (apart - 1) }

func layout(slotBytes int) (slots, bufferBytes int) {
	if slotBytes <= inlineBytes {
		return plan.Depth, 0
	}
	return min(maxSlots, plan.Depth<<bits.Len(uint(slotBytes>>12))), padded(slotBytes)
}

func queueBytes(slotBytes int) int {
	slots, size := layout(slotBytes)
	return int(unsafe.Sizeof(ledger{})) + slots*apart + (ringBuffers+roving/2)*size
}

func (d *direction) slot(number uint32) *slot { return &d.slots[int(number)&(len(d.slots)-1)] }

// place returns the ring's room for the next message. Both ends work it out alike.
func (d *direction) place(n int) []byte {
	start := d.end
	if start+n > len(d.ring) {
		start = 0
	}
	d.nextEnd = start + padded(n)
	return d.ring[start : start+n]
}

// Queue implements transport.Queue.
type Queue struct {
	sent, received uint32
	credit         uint32 // our messages that the peer is known to have consumed
	advance        uint32 // how far the next message moves the ring on
	reserved       uint16 // slot.buffer of the next message
	held           int
	holding        [roving]uint16 // the latest read last
	in, out        direction
	roving         [roving][]byte
	// spent[n] is how far the outgoing ring had advanced, over all its laps, after message n.
	spent [2 * maxSlots]uint32
}

// newQueue lays a queue over both directions' memory. One end must lead.
func newQueue(in, out []byte, slotBytes int, leads bool) Queue {
	q := Queue{held: roving / 2}
	slots, size := layout(slotBytes)
	first := 0
	if leads {
		first = roving / 2
	}
	lay := func(d *direction, mem []byte, first int) {
		d.ledger, mem = (*ledger)(unsafe.Pointer(&mem[0])), mem[unsafe.Sizeof(ledger{}):]
		d.slots, mem = hostmem.As[slot](mem[:slots*apart]), mem[slots*apart:]
		d.ring = mem[:ringBuffers*size]
		for i := range roving / 2 {
			q.roving[first+i] = mem[(ringBuffers+i)*size:][:size:size]
		}
	}
	lay(&q.in, in, first)
	lay(&q.out, out, roving/2-first)
	for i := range q.held {
		q.holding[i] = uint16(1 + first + i)
	}
	return q
}

// full goes by the credit that is known.
func (q *Queue) full() bool {
	return q.sent-q.credit >= uint32(len(q.out.slots)) ||
		q.spent[uint8(q.sent)]-q.spent[uint8(q.credit)]+q.advance > uint32(len(q.out.ring))
}

// Reserve implements transport.Queue.
func (q *Queue) Reserve(n int) (room []byte, _ error) {
	if n > inlineBytes && q.reserved == 0 && q.held > 0 {
		q.held--
		q.reserved = q.holding[q.held]
	}
	out := &q.out
	switch q.advance, out.nextEnd = 0, out.end; {
	case n <= inlineBytes:
		room = out.slot(q.sent + 1).inline[:n]
	case q.reserved != 0:
		room = q.roving[q.reserved-1][:n]
	default:
		if room, q.advance = out.place(n), uint32(padded(n)); out.nextEnd != out.end+padded(n) {
			q.advance += uint32(len(out.ring) - out.end)
		}
	}
	if q.full() {
		if q.credit = out.consumed.Load(); q.full() {
			return nil, nil
		}
	}
	return room, nil
}

// Commit implements transport.Queue.
func (q *Queue) Commit(tag uint64) error {
	q.spent[uint8(q.sent+1)], q.out.end = q.spent[uint8(q.sent)]+q.advance, q.out.nextEnd
	q.sent++
	s := q.out.slot(q.sent)
	s.consumed, s.buffer, s.tag, q.reserved = uint16(q.received), q.reserved, tag, 0
	// A peer that falls asleep unseen just now finds the message when the
	// kernel looks at the word again, or at worst when its sleep ends.
	spin.Publish(&s.number, q.sent)
	if q.out.asleep[transport.Message].Load() != 0 {
		wake(&s.number)
	}
	// A sender that runs ahead has nothing else to wait for than the next lines.
	if ahead := int(q.sent - q.credit); ahead > plan.Depth && ahead+plan.Depth < len(q.out.slots) {
		spin.Claim(&q.out.slot(q.sent + plan.Depth).number)
	}
	return nil
}

// Peek implements transport.Queue.
func (q *Queue) Peek(tag uint64, n int) ([]byte, error) {
	number := q.received + 1
	s := q.in.slot(number)
	if s.number.Load() != number {
		return nil, nil
	}
	if s.tag != tag {
		return nil, transport.ErrTag
	}
	if news := int16(s.consumed - uint16(q.credit)); news > 0 {
		q.credit += uint32(news)
	}
	switch {
	case n <= inlineBytes:
		return s.inline[:n], nil
	case s.buffer != 0:
		return q.roving[(s.buffer-1)%roving][:n], nil
	}
	return q.in.place(n), nil
}

// Release implements transport.Queue.
func (q *Queue) Release() {
	q.received, q.in.end = q.received+1, q.in.nextEnd
	if buffer := q.in.slot(q.received).buffer; buffer != 0 && q.held < roving {
		q.holding[q.held] = 1 + (buffer-1)%roving
		q.held++
	}
	spin.Publish(&q.in.consumed, q.received)
	if q.in.asleep[transport.Room].Load() != 0 {
		wake(&q.in.consumed)
	}
}

// Sleep implements transport.Queue.
func (q *Queue) Sleep(e transport.Event, limit time.Duration) {
	asleep, word, awaited := &q.in.asleep[e], &q.in.slot(q.received+1).number, q.received+1
	if e == transport.Room {
		asleep, word, awaited = &q.out.asleep[e], &q.out.consumed, q.credit+1
	}
	asleep.Store(1)
	if seen := word.Load(); int32(seen-awaited) < 0 {
		timeout := unix.NsecToTimespec(int64(limit))
		// Every outcome means the same to the caller: look again.
		_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), futexWait, uintptr(seen), uintptr(unsafe.Pointer(&timeout)), 0, 0)
	}
	asleep.Store(0)
}

const futexWait, futexWake = 0, 1

func wake(word *atomic.Uint32) {
	_, _, _ = unix.RawSyscall(unix.SYS_FUTEX, uintptr(unsafe.Pointer(word)), futexWake, 1)
}
