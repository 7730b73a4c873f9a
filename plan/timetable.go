package plan

import (
	"cmp"
	"slices"
)

// Timetable derives a channel's lags and step order from a clock that all
// ranks imagine they share. Nothing waits for that clock; it is the proof that
// some schedule exists.
//
// If every message from one rank to another is read the same number of ticks
// after it was written, and both ends order the messages of one tick alike,
// the queue's order agrees at both ends. If the queue is also sent at most
// [Depth] messages from the tick that writes one to the tick that reads it,
// nothing deadlocks. Skipping steps only takes messages away, so both hold for
// every count and exposure.
type Timetable struct {
	// Period is the number of ticks from one chunk to the next.
	Period int
	Slots  []Slot
}

// Slot is a step with its place in a [Timetable].
type Slot struct {
	// Tick is when the step handles chunk 0.
	Tick int
	// Order ranks the steps that fall on one tick. Ties keep their order.
	Order int
	Step  Step
}

// Add schedules a step.
func (t *Timetable) Add(tick, order int, step Step) {
	t.Slots = append(t.Slots, Slot{tick, order, step})
}

// Channel returns the loop body that runs one period.
func (t *Timetable) Channel() Channel {
	type key struct{ phase, order, slot int }
	keys := make([]key, len(t.Slots))
	for i := range t.Slots {
		keys[i] = key{t.Slots[i].Tick % t.Period, t.Slots[i].Order, i}
	}
	slices.SortFunc(keys, func(a, b key) int {
		return cmp.Or(a.phase-b.phase, a.order-b.order, a.slot-b.slot)
	})
	steps := make(Channel, len(keys))
	for i, k := range keys {
		steps[i] = t.Slots[k.slot].Step
		steps[i].Lag = t.Slots[k.slot].Tick / t.Period
	}
	return steps
}
