package spin

import (
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// A yield that lasts hoggedAfter may have given the core to other work for a whole time
	// slice. For a spell, waits then poll for hoggedSpin and go straight to sleep,
	// from which the scheduler wakes them ahead of that work.
	hoggedAfter, hoggedSpin = 500 * time.Microsecond, 64 * time.Microsecond
	// Spells grow while the work stays. It may have been a peer that was briefly busy on our core.
	firstSpell, longestSpell = 4 * time.Millisecond, 256 * time.Millisecond
	// Ranks that sleep by turns are a hundred times slower, so it takes proof: a second such
	// yield within suspectedFor, in which another thread ran. A hypervisor's pause is none.
	suspectedFor = 20 * time.Millisecond
)

// hogs tracks work that keeps a core once it has it. Times are since epoch.
type hogs struct{ suspectedUntil, presentUntil, spell atomic.Int64 }

var processHogs hogs

func (h *hogs) suspected(now time.Duration) bool { return int64(now) < h.suspectedUntil.Load() }

func (h *hogs) present(now time.Duration) bool { return int64(now) < h.presentUntil.Load() }

// longYield notes one that has just ended.
func (h *hogs) longYield(now time.Duration, proven bool) {
	if proven {
		spell := firstSpell
		if h.present(now - suspectedFor) {
			spell = min(longestSpell, max(spell, 4*time.Duration(h.spell.Load())))
		}
		now += spell
		h.spell.Store(int64(spell))
		h.presentUntil.Store(int64(now))
	}
	h.suspectedUntil.Store(int64(now + suspectedFor))
}

// switches returns how often the thread has lost its core to another.
func switches() int64 {
	var usage unix.Rusage
	_ = unix.Getrusage(unix.RUSAGE_THREAD, &usage) // its arguments are valid
	return usage.Nivcsw
}
