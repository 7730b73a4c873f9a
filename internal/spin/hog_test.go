package spin

import (
	"testing"
	"time"
)

func TestOnlyAProvenHogSendsWaitsToSleep(t *testing.T) {
	var h hogs
	expect := func(what string, now time.Duration, suspected, present bool) {
		t.Helper()
		if h.suspected(now) != suspected || h.present(now) != present {
			t.Errorf("%s: suspected is %v and present is %v", what, h.suspected(now), h.present(now))
		}
	}
	expect("at first", time.Second, false, false)
	h.longYield(time.Second, false)
	expect("after one long yield", time.Second+hoggedAfter, true, false)
	expect("when no other has followed", time.Second+suspectedFor, false, false)
	now := 2 * time.Second
	for _, spell := range []time.Duration{firstSpell, 4 * firstSpell, 16 * firstSpell, longestSpell, longestSpell} {
		h.longYield(now, true)
		now += spell
		expect("after proof", now-1, true, true)
		expect("when waits yield again", now, true, false)
	}
	h.longYield(now+time.Second, true)
	expect("after a spell for new work", now+time.Second+firstSpell, true, false)
}
