package spin

import (
	"runtime"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func movesAmong(t *turns, yields int, start time.Duration, took ...time.Duration) (moves int) {
	for i := range yields {
		if t.yielded(start, took[i%len(took)]) {
			moves++
		}
	}
	return moves
}

func TestOnlyTurnsInARowMoveAWaiter(t *testing.T) {
	var waiter turns
	for _, c := range []struct {
		what  string
		start time.Duration
		took  []time.Duration
		want  int
	}{
		{"alone on a core", 0, []time.Duration{spinFor / 10}, 0},
		{"now and then interrupted", 0, []time.Duration{spinFor, spinFor, spinFor / 10}, 0},
		{"taking turns", 0, []time.Duration{spinFor}, 1},
		{"just moved", moveEvery - 1, []time.Duration{spinFor}, 0},
		{"later", moveEvery, []time.Duration{spinFor}, 1},
	} {
		if got := movesAmong(&waiter, 99, c.start, c.took...); got != c.want {
			t.Errorf("%s: %d moves, want %d", c.what, got, c.want)
		}
	}
}

func affinity(t *testing.T) (mask unix.CPUSet) {
	t.Helper()
	if err := unix.SchedGetaffinity(0, &mask); err != nil {
		t.Fatal(err)
	}
	return mask
}

func TestAMoveChangesTheCoreAndKeepsTheAffinity(t *testing.T) {
	runtime.LockOSThread() // the thread ends with the test
	allowed := affinity(t)
	if allowed.Count() < 2 {
		t.Skip("a second core is absent")
	}
	moved := 0
	for range 100 {
		before := currentCore()
		if moveOn(); currentCore() != before {
			moved++
		}
	}
	// The kernel is free to move it back at once.
	if moved < 10 || affinity(t) != allowed {
		t.Errorf("%d of 100 moves changed the core, and the affinity went from %x to %x", moved, allowed, affinity(t))
	}

	var bound unix.CPUSet
	bound.Set(currentCore())
	if err := unix.SchedSetaffinity(0, &bound); err != nil {
		t.Fatal(err)
	}
	if moveOn(); affinity(t) != bound || !bound.IsSet(currentCore()) {
		t.Errorf("a thread bound to %x is on core %d, with affinity %x", bound, currentCore(), affinity(t))
	}
}
