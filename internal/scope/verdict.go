package scope

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/goccl/goccl/internal/control"
)

// hearingLimit is how long members wait for the first of them to choose among the causes.
// If that one is frozen or cut off, each takes the best that it has heard by then.
const hearingLimit = 500 * time.Millisecond

// hearing is the members' agreement on why their scope has failed.
type hearing struct {
	over chan struct{}

	mu      sync.Mutex
	verdict control.Verdict // fixed once over is closed
	timer   *time.Timer     // nil until the scope fails
	ended   bool
}

// Verdict waits, for half a second at most, until the members of a failed scope agree on
// the cause. It always returns the same, and false if the hearing was adjourned without one.
func (s *Scope) Verdict() (control.Cause, bool) {
	s.weigh(control.Verdict{}) // the plane may not have reported this rank's Abort yet
	<-s.hearing.over
	return s.hearing.verdict.Cause, s.hearing.verdict.Reason != 0
}

// Adjourn ends the wait for a verdict, now or later, on a rank that is about to close.
func (s *Scope) Adjourn() {
	s.hearing.mu.Lock()
	defer s.hearing.mu.Unlock()
	s.hearing.endLocked()
}

// weigh takes in a verdict, and opens the hearing with the first.
func (s *Scope) weigh(v control.Verdict) {
	h := &s.hearing
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.ended {
		return
	}
	if h.verdict.Revise(v); h.timer == nil {
		h.timer = time.AfterFunc(hearingLimit, s.Adjourn)
	}
}

// deliberate ends an open hearing if it can. It follows every piece of news.
func (s *Scope) deliberate() {
	plane := s.hub.joined.Load()
	if plane == nil {
		return
	}
	// A rank's verdict arrives before its departure, so it is looked up after.
	first := 0
	for first < s.rank && (plane.Departed(s.JobRank(first)) || s.hasLeft(first)) {
		first++
	}
	if v := plane.Verdict(); v.Reason != 0 && s.survivors == nil {
		s.weigh(control.Verdict{Cause: s.localCause(v.Cause), Final: v.Final})
	}
	h := &s.hearing
	h.mu.Lock()
	defer h.mu.Unlock()
	v := h.verdict
	givenUp := v.Reason == control.Lost && v.Rank == s.rank // the others have moved on without us
	if h.ended || v.Reason == 0 || !v.Final && (first < s.rank || givenUp) {
		return
	}
	switch {
	case v.Final:
	case s.shared.Load():
		s.hub.heralds.Go(func() { s.spread(notice{From: s.rank, Failure: &v.Cause, Final: true}) })
	default:
		plane.Decide(v.Cause)
	}
	h.verdict.Final = true
	h.endLocked()
}

func (s *Scope) hasLeft(rank int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.peers[rank] != nil && s.peers[rank].Err() != nil
}

func (h *hearing) endLocked() {
	if h.ended {
		return
	}
	if h.ended = true; h.timer != nil {
		h.timer.Stop()
	}
	close(h.over)
}

func (h *hub) revised() {
	h.mu.Lock()
	scopes := slices.Collect(maps.Values(h.scopes))
	h.mu.Unlock()
	for _, s := range scopes {
		s.onceOpen(s.deliberate)
	}
}
