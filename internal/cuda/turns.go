package cuda

import (
	"sync/atomic"
	"time"
)

// Freeing, pinning and loading may wait for the kernels that run, and meanwhile keep
// other threads from launching. If a running kernel waits for one of those launches,
// that is a deadlock. So such calls and such launches take turns.
//
// turns is the number of series of launches, or minus the number of such calls.
type turns struct{ atomic.Int32 }

func (t *turns) tryEnter(side int32) bool {
	now := t.Load()
	return now*side >= 0 && t.CompareAndSwap(now, now+side)
}

// TryBeginLaunches holds off the calls that may wait for kernels, until EndLaunches.
// It reports false if one of them is under way.
func (d *Device) TryBeginLaunches() bool { return d.turns.tryEnter(+1) }

// EndLaunches follows a TryBeginLaunches that returned true.
func (d *Device) EndLaunches() { d.turns.Add(-1) }

// callBetweenLaunches is call for a function that may wait for kernels.
func (d *Device) callBetweenLaunches(s *symbol, args ...arg) error {
	for !d.turns.tryEnter(-1) {
		time.Sleep(10 * time.Microsecond)
	}
	defer d.turns.Add(1)
	return d.call(s, args...)
}
