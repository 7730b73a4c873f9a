// Package slots is the message queue in memory that both ends can reach. The
// p2p and shm transports differ only in where that memory comes from.
package slots

import (
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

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

// ledger starts one direction's memory. Its buffers follow: one for each slot,
// and then its half of the roving ones.
type ledger struct {
	// Set while the receiver sleeps for a message, or the sender for room. They
	// come first because they rarely change, and Go's nil checks load the first byte.
	asleep   [2]atomic.Uint32
	_        [apart - 8]byte
	consumed atomic.Uint32 // by the receiver
	_        [apart - 4]byte
	slots    [plan.Depth]slot
}

// roving is the number of buffers that belong to whichever end read them last.
// Their lines are still in its cache, so writing them asks nothing of the other
// core, and that halves the cost of a message. Where traffic runs one way they
// gather at the receiver, and the slots' own buffers serve.
const roving = 2 * plan.Depth

type direction struct {
	*ledger
	buffers [plan.Depth][]byte
}

func bufferBytes(slotBytes int) int {
	if slotBytes <= inlineBytes {
		return 0
	}
	return (slotBytes + apart - 1) &^ (apart - 1)
}

func queueBytes(slotBytes int) int {
	return int(unsafe.Sizeof(ledger{})) + (plan.Depth+roving/2)*bufferBytes(slotBytes)
}

// Queue implements transport.Queue.
type Queue struct {
	sent, received uint32
	credit         uint32 // our messages that the peer is known to have consumed
	reserved       uint16 // slot.buffer of the next message
	held           int
	holding        [roving]uint16 // the latest read last
	in, out        direction
	roving         [roving][]byte
}

// newQueue lays a queue over both directions' memory. One end must lead.
func newQueue(in, out []byte, slotBytes int, leads bool) Queue {
	q := Queue{held: roving / 2}
	size, first := bufferBytes(slotBytes), 0
	if leads {
		first = roving / 2
	}
	lay := func(d *direction, mem []byte, first int) {
		d.ledger, mem = (*ledger)(unsafe.Pointer(&mem[0])), mem[unsafe.Sizeof(ledger{}):]
		for i := range plan.Depth + roving/2 {
			if buffer := mem[i*size:][:size:size]; i < plan.Depth {
				d.buffers[i] = buffer
			} else {
				q.roving[first+i-plan.Depth] = buffer
			}
		}
	}
	lay(&q.in, in, first)
	lay(&q.out, out, roving/2-first)
	for i := range q.held {
		q.holding[i] = uint16(1 + first + i)
	}
	return q
}

func (q *Queue) payload(d *direction, number uint32, buffer uint16, n int) []byte {
	switch {
	case n <= inlineBytes:
		return d.slots[number%plan.Depth].inline[:n]
	case buffer == 0:
		return d.buffers[number%plan.Depth][:n]
	}
	return q.roving[(buffer-1)%roving][:n]
}

// Reserve implements transport.Queue.
func (q *Queue) Reserve(n int) ([]byte, error) {
	if q.sent-q.credit >= plan.Depth {
		if q.credit = q.out.consumed.Load(); q.sent-q.credit >= plan.Depth {
			return nil, nil
		}
	}
	if n > inlineBytes && q.reserved == 0 && q.held > 0 {
		q.held--
		q.reserved = q.holding[q.held]
	}
	return q.payload(&q.out, q.sent+1, q.reserved, n), nil
}

// Commit implements transport.Queue.
func (q *Queue) Commit(tag uint64) error {
	q.sent++
	s := &q.out.slots[q.sent%plan.Depth]
	s.consumed, s.buffer, s.tag, q.reserved = uint16(q.received), q.reserved, tag, 0
	// A peer that falls asleep unseen just now finds the message when the
	// kernel looks at the word again, or at worst when its sleep ends.
	spin.Publish(&s.number, q.sent)
	if q.out.asleep[transport.Message].Load() != 0 {
		wake(&s.number)
	}
	return nil
}

// Peek implements transport.Queue.
func (q *Queue) Peek(tag uint64, n int) ([]byte, error) {
	number := q.received + 1
	s := &q.in.slots[number%plan.Depth]
	if s.number.Load() != number {
		return nil, nil
	}
	if s.tag != tag {
		return nil, transport.ErrTag
	}
	if news := int16(s.consumed - uint16(q.credit)); news > 0 {
		q.credit += uint32(news)
	}
	return q.payload(&q.in, number, s.buffer, n), nil
}

// Release implements transport.Queue.
func (q *Queue) Release() {
	q.received++
	if buffer := q.in.slots[q.received%plan.Depth].buffer; buffer != 0 && q.held < roving {
		q.holding[q.held] = buffer
		q.held++
	}
	spin.Publish(&q.in.consumed, q.received)
	if q.in.asleep[transport.Room].Load() != 0 {
		wake(&q.in.consumed)
	}
}

// Sleep implements transport.Queue.
func (q *Queue) Sleep(e transport.Event, limit time.Duration) {
	asleep, word, awaited := &q.in.asleep[e], &q.in.slots[(q.received+1)%plan.Depth].number, q.received+1
	if e == transport.Room {
		asleep, word, awaited = &q.out.asleep[e], &q.out.consumed, q.sent-plan.Depth+1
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
