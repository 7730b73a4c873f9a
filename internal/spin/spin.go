// Package spin paces a goroutine that polls memory.
package spin

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// pollsPerClock keeps the clock, which is slower than a poll, out of short waits.
	pollsPerClock = 128
	// spinFor is what a wait loses when another load has put the peer on our core.
	spinFor = 3 * time.Microsecond
	// yieldFor covers the time that a peer takes over a chunk. Waking from
	// sleep costs tens of microseconds.
	yieldFor = 2 * time.Millisecond
	// Nap is the longest sleep, and so the delay in noticing an ended context.
	Nap = 10 * time.Millisecond
)

var epoch = time.Now()

// Crowd says who may need our core to make progress.
type Crowd struct {
	Threads    bool // the machine has more ranks than cores
	Goroutines bool // the process has more ranks than GOMAXPROCS
}

// Backoff paces one wait: it spins, then yields, then sleeps. Where there is a
// crowd, it does not spin.
type Backoff struct {
	Crowd Crowd
	polls int
	start time.Duration
	// Waited is about how long the wait has lasted.
	Waited time.Duration
}

// Spin reports whether the caller should simply poll again.
func (b *Backoff) Spin() bool {
	b.polls++
	return b.polls%pollsPerClock != 0 && b.Waited < spinFor && b.Crowd == Crowd{}
}

// Yield follows a Spin that returned false. It offers the core to others, and
// returns how long the caller should sleep, or 0.
func (b *Backoff) Yield() time.Duration {
	now := time.Since(epoch)
	if b.start == 0 {
		b.start = now
	}
	b.Waited = now - b.start
	if b.Waited >= yieldFor {
		return min(b.Waited/64, Nap)
	}
	alone := b.Crowd == Crowd{}
	if alone && processHogs.present(now) {
		if b.Waited < hoggedSpin {
			return 0
		}
		return hoggedSpin
	}
	long := b.Waited >= spinFor
	// Gosched wakes idle threads, which is wasted unless goroutines are waiting.
	if b.Crowd.Goroutines || b.Waited >= yieldFor/4 {
		runtime.Gosched()
	}
	if alone && long {
		yieldOwnCore(now)
	} else if b.Crowd.Threads && !b.Crowd.Goroutines || long {
		yield()
	}
	return 0
}

func yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// yieldOwnCore acts on who else gets a core that should be ours alone.
func yieldOwnCore(start time.Duration) {
	watched, before := processHogs.suspected(start), int64(0)
	if watched {
		before = switches()
	}
	yield()
	if end := time.Since(epoch); end-start > hoggedAfter {
		processHogs.longYield(end, watched && switches() != before)
	} else if processTurns.yielded(start, end-start) {
		moveOn()
	}
}

// Pause is a whole turn of a wait that nothing can wake.
func (b *Backoff) Pause() {
	if b.Spin() {
		return
	}
	// Go's timers would round a short sleep up to a millisecond.
	if nap := b.Yield(); nap > 0 {
		duration := unix.NsecToTimespec(int64(min(nap, time.Millisecond)))
		_ = unix.Nanosleep(&duration, nil) // a signal only ends it early
	}
}
