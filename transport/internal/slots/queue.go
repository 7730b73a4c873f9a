// Package slots is the message queue in memory that both ends can reach. The
// p2p and shm transports differ only in where that memory comes from.
package slots

import (
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/transport"
)

const (
	line = 64
	// apart keeps words with different writers out of one prefetched pair of lines.
	apart = 2 * line
)

// header starts a slot. A short message fills the rest of its cache line, so
// it arrives with the flag that announces it.
type header struct {
	number   atomic.Uint32 // of the message, from 1; written last
	consumed uint32        // by the sender in the other direction: credit that costs no cache miss
	tag      uint64
}

const (
	headerBytes = int(unsafe.Sizeof(header{}))
	inlineBytes = line - headerBytes
)

// ledger starts one direction's memory.
type ledger struct {
	consumed atomic.Uint32 // by the receiver
	_        [apart - 4]byte
	// Set while the receiver sleeps for a message, or the sender for room.
	asleep [2]atomic.Uint32
	_      [apart - 8]byte
}

type direction struct {
	*ledger
	slots [plan.Depth][]byte
}

func stride(slotBytes int) int { return (slotBytes + line + apart - 1) &^ (apart - 1) }

func queueBytes(slotBytes int) int {
	return int(unsafe.Sizeof(ledger{})) + plan.Depth*stride(slotBytes)
}

func newDirection(mem []byte, slotBytes int) direction {
	d := direction{ledger: (*ledger)(unsafe.Pointer(&mem[0]))}
	for i := range d.slots {
		d.slots[i] = mem[int(unsafe.Sizeof(ledger{}))+i*stride(slotBytes):][:line+slotBytes]
	}
	return d
}

func (d *direction) header(number uint32) *header {
	return (*header)(unsafe.Pointer(unsafe.SliceData(d.slots[number%plan.Depth])))
}

func (d *direction) payload(number uint32, n int) []byte {
	start := line
	if n <= inlineBytes {
		start = headerBytes
	}
	return d.slots[number%plan.Depth][start : start+n]
}

// Queue implements transport.Queue.
type Queue struct {
	sent, received uint32
	credit         uint32 // our messages that the peer is known to have consumed
	in, out        direction
}

// Reserve implements transport.Queue.
func (q *Queue) Reserve(n int) ([]byte, error) {
	if q.sent-q.credit >= plan.Depth {
		if q.credit = q.out.consumed.Load(); q.sent-q.credit >= plan.Depth {
			return nil, nil
		}
	}
	return q.out.payload(q.sent+1, n), nil
}

// Commit implements transport.Queue.
func (q *Queue) Commit(tag uint64) error {
	q.sent++
	h := q.out.header(q.sent)
	h.consumed, h.tag = q.received, tag
	// The store is a full barrier: we see a sleeper, or it sees the message.
	h.number.Store(q.sent)
	if q.out.asleep[transport.Message].Load() != 0 {
		wake(&h.number)
	}
	return nil
}

// Peek implements transport.Queue.
func (q *Queue) Peek(tag uint64, n int) ([]byte, error) {
	h := q.in.header(q.received + 1)
	if h.number.Load() != q.received+1 {
		return nil, nil
	}
	if h.tag != tag {
		return nil, transport.ErrTag
	}
	if int32(h.consumed-q.credit) > 0 {
		q.credit = h.consumed
	}
	return q.in.payload(q.received+1, n), nil
}

// Release implements transport.Queue.
func (q *Queue) Release() {
	q.received++
	q.in.consumed.Store(q.received)
	if q.in.asleep[transport.Room].Load() != 0 {
		wake(&q.in.consumed)
	}
}

// Sleep implements transport.Queue.
func (q *Queue) Sleep(e transport.Event, limit time.Duration) {
	asleep, word, awaited := &q.in.asleep[e], &q.in.header(q.received+1).number, q.received+1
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
