package engine

import (
	"sync/atomic"
	"time"
)

// backgroundNap is short beside the time that a socket's buffer lasts.
const backgroundNap = 200 * time.Microsecond

// Background paces queued calls on host memory where GOMAXPROCS leaves them no P of their
// own. A wait that polls, or sleeps in a system call, would keep the P from the caller;
// once it had lost it, it would get it back only at a preemption, some 10 ms later.
// A goroutine that a timer wakes runs at the very next switch.
//
// The zero value is for a rank that has a P to spare, and does nothing.
type Background struct {
	computing atomic.Bool
	hurry     chan struct{} // ends a nap
	timer     *time.Timer   // the worker's
}

// Enable comes before the first call.
func (b *Background) Enable() {
	b.hurry, b.timer = make(chan struct{}, 1), time.NewTimer(backgroundNap)
}

// Begin says that the caller goes on computing, and reports whether b is enabled.
func (b *Background) Begin() bool {
	b.computing.Store(b.hurry != nil)
	return b.hurry != nil
}

// End says that the caller waits for the calls, or that they are over.
func (b *Background) End() {
	if b.computing.Swap(false) {
		select {
		case b.hurry <- struct{}{}:
		default:
		}
	}
}

// nap leaves the P to the caller for a while, if that is computing, and reports whether it did.
func (b *Background) nap() bool {
	if !b.computing.Load() {
		return false
	}
	b.timer.Reset(backgroundNap)
	select {
	case <-b.timer.C:
	case <-b.hurry:
	}
	return true
}
