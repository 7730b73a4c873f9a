package scope

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/goccl/goccl/internal/control"
)

const (
	// noticesAtOnce bounds the goroutines that spread one notice.
	noticesAtOnce = 16
	retryAfter    = 100 * time.Millisecond
)

// notice is what a rank tells every other member when it fails or leaves.
type notice struct {
	From    int
	Failure *control.Cause
	Final   bool // as in control.Verdict
	Left    bool
	Calls   uint64
}

// parting is the farewell of a rank's last scope, which travels with the plane's.
type parting struct {
	Scope string
	notice
}

// Abort is [control.Plane.Abort].
func (s *Scope) Abort(c control.Cause) {
	if !s.shared.Load() {
		s.hub.plane.Abort(c)
		return
	}
	s.aborting.Lock()
	defer s.aborting.Unlock()
	if c.Text = control.Printable(c.Text); s.fail(c) {
		s.hub.heralds.Go(func() { s.spread(notice{From: s.rank, Failure: &c}) })
	}
}

// Close is [control.Plane.Close] for the last of a rank's scopes. Any other does
// not wait for its farewell to arrive. It is called once.
func (s *Scope) Close(calls uint64) error {
	if heir := s.caucus.disinherit(); heir != nil {
		_ = heir.Close(0) // it is not the last
	}
	s.Adjourn()
	s.aborting.Lock()
	s.mu.Lock()
	var farewell *notice
	if s.opened && !s.caucus.settled() {
		farewell = &notice{From: s.rank, Failure: s.failure, Left: true, Calls: calls}
		if v := s.hearing.verdict; v.Reason != 0 {
			farewell.Failure, farewell.Final = &v.Cause, v.Final
		}
	}
	s.closed = true
	s.mu.Unlock()
	s.aborting.Unlock()
	s.sicken(departure(s.rank))
	return s.hub.remove(s, calls, farewell)
}

// fail reports whether c is the scope's first cause.
func (s *Scope) fail(c control.Cause) bool {
	s.mu.Lock()
	first := s.failure == nil && !s.closed
	if first {
		s.failure = &c
	}
	s.mu.Unlock()
	if first {
		s.weigh(control.Verdict{Cause: c})
		s.events.Failed(c)
		s.sicken(c)
		s.deliberate()
	}
	return first
}

// jobFailed follows the plane's first failure, which is history to a scope that comes of a Shrink.
func (s *Scope) jobFailed(c control.Cause) {
	if s.survivors == nil {
		s.fail(s.localCause(c))
	}
}

func (s *Scope) jobLost(c control.Cause) {
	if _, concerned := s.survivors[c.Rank]; concerned {
		s.fail(s.localCause(c))
	}
}

// leftJob follows the close of a rank's last scope. If its farewell to this one
// has not come by now, no call is known to be complete.
func (s *Scope) leftJob(jobRank int, rootCalls uint64) {
	if s.root() {
		s.left(jobRank, rootCalls)
	} else if rank := s.local(jobRank); rank != Outsider {
		var words parting
		if json.Unmarshal(s.hub.plane.Parting(jobRank), &words) == nil && words.Scope == s.name {
			s.heed(words.notice)
		}
		s.left(rank, 0)
	}
}

func (s *Scope) left(rank int, calls uint64) {
	s.mu.Lock()
	p := s.presenceLocked(rank)
	news := p.Err() == nil && !s.closed
	p.depart(departure(rank))
	s.mu.Unlock()
	if news {
		nudge(s.caucus.news)
		s.events.Left(rank, calls)
		s.deliberate()
	}
}

func (s *Scope) hear(body []byte) {
	var n notice
	if json.Unmarshal(body, &n) == nil {
		s.heed(n)
	}
}

func (s *Scope) heed(n notice) {
	if n.From < 0 || n.From >= len(s.members) {
		return
	}
	if c := n.Failure; c != nil {
		if c.Text = control.Printable(c.Text); c.Rank < Outsider || c.Rank >= len(s.members) {
			c.Rank = n.From
		}
		s.weigh(control.Verdict{Cause: *c, Final: n.Final})
		s.fail(*c)
		s.deliberate()
	}
	if n.Left {
		s.left(n.From, n.Calls)
	}
}

// spread tells the members that are still there.
func (s *Scope) spread(n notice) {
	body, _ := json.Marshal(n) // numbers and text cannot fail
	var group errgroup.Group
	group.SetLimit(noticesAtOnce)
	for step := 1; step < len(s.members); step++ {
		if peer := (s.rank + step) % len(s.members); s.presence(peer).Err() == nil {
			group.Go(func() error {
				_, err := s.hub.deliver(s.members[peer], kindNotice, body)
				return err
			})
		}
	}
	_ = group.Wait() // whoever it missed has gone, or hears that we have
}

// deliver asks until it has the answer, or either end has gone.
func (h *hub) deliver(to Address, kind byte, body []byte) ([]byte, error) {
	for {
		reply, err := h.ask(h.alive, to, kind, body)
		if _, gone := errors.AsType[control.Cause](err); err == nil || gone || errors.Is(err, errGone) {
			return reply, err
		}
		if cause, expelled := h.plane.Expelled(); expelled {
			return nil, cause
		}
		select {
		case <-time.After(retryAfter):
		case <-h.alive.Done():
			return nil, context.Cause(h.alive)
		}
	}
}
