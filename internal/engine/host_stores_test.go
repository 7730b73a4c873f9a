package engine

import (
	"testing"
	"time"
)

// bypassed plays messages whose paces are given, and returns how many bypass the cache.
func bypassed(s *stores, cached, streamed time.Duration, messages int) (n int) {
	for range messages {
		bypass, note := s.trial()
		pace := cached
		if bypass {
			pace, n = streamed, n+1
		}
		if note != nil {
			*note = pace
		}
	}
	return n
}

func TestStoresFollowTheFasterWay(t *testing.T) {
	var s stores
	for _, phase := range []struct {
		name             string
		cached, streamed time.Duration
		want             int
	}{
		{"a shared cache", 30, 50, 0},
		{"a distant reader", 250, 50, trialEvery - 1},
		{"a slow source", 250, 200, 1},
		{"a shared cache again", 30, 50, 0},
	} {
		bypassed(&s, phase.cached, phase.streamed, 2*trialEvery)
		if got := bypassed(&s, phase.cached, phase.streamed, trialEvery); got != phase.want {
			t.Errorf("with %s, %d of %d messages bypass the cache, want %d", phase.name, got, trialEvery, phase.want)
		}
	}
}
