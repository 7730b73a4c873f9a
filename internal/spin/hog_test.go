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
	h.longYield(2*time.Second, true)
	expect("after proof", 2*time.Second+hoggedFor-1, true, true)
	expect("when waits yield again", 2*time.Second+hoggedFor, true, false)
}
