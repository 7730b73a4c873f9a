package spin

import (
	"math/rand/v2"
	"runtime"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// After turnsToMove yields in a row that ran another thread, and up to as many
	// again, a waiter moves. Chance keeps two that take turns from moving together.
	turnsToMove = 8
	// moveEvery bounds the cost where every core is taken.
	moveEvery = 5 * time.Millisecond
)

// turns finds pollers that take turns on one core although each could have its own.
// They are then many times slower, and the kernel can take 35 ms to part them.
type turns struct {
	inARow   atomic.Int32
	nextMove atomic.Int64 // since epoch
}

var processTurns turns

// yielded notes a yield, and reports whether the caller should move.
func (t *turns) yielded(start, took time.Duration) bool {
	// A poller that gets the core keeps it for spinFor.
	if took < spinFor {
		if t.inARow.Load() != 0 {
			t.inARow.Store(0)
		}
		return false
	}
	if start < time.Duration(t.nextMove.Load()) || t.inARow.Add(1) < turnsToMove+rand.Int32N(turnsToMove) { //nolint:gosec // it breaks a tie
		return false
	}
	t.inARow.Store(0)
	t.nextMove.Store(int64(start + moveEvery))
	return true
}

func currentCore() int {
	var core uint32
	_, _, _ = unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&core)), 0, 0)
	return int(core)
}

// moveOn puts the thread on the next core that it may use, which is likely to be
// near, and leaves it as free as it was. If that fails, it stays.
func moveOn() {
	runtime.LockOSThread() // nor does a new thread then inherit the narrow mask
	defer runtime.UnlockOSThread()
	var allowed, mask unix.CPUSet
	if unix.SchedGetaffinity(0, &allowed) != nil || allowed.Count() < 2 {
		return
	}
	const cores = 8 * int(unsafe.Sizeof(allowed))
	next := currentCore() + 1
	for !allowed.IsSet(next % cores) {
		next++
	}
	mask.Set(next % cores)
	// This returns once the thread has run there, so the runtime must know that it may block.
	_, _, _ = unix.Syscall(unix.SYS_SCHED_SETAFFINITY, 0, unsafe.Sizeof(mask), uintptr(unsafe.Pointer(&mask)))
	// The kernel remembers a mask, and one that only repeats the cgroup's would not grow with it.
	mask.Fill()
	if unix.SchedSetaffinity(0, &mask) != nil || unix.SchedGetaffinity(0, &mask) != nil || mask != allowed {
		_ = unix.SchedSetaffinity(0, &allowed)
	}
}
