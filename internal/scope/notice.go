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
	Left    bool
	Calls   uint64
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
	s.aborting.Lock()
	s.mu.Lock()
	opened, failure := s.opened, s.failure
	s.closed = true
	s.mu.Unlock()
	s.aborting.Unlock()
	s.sicken(departure(s.rank))
	return s.hub.remove(s, calls, func() {
		if opened {
			s.spread(notice{From: s.rank, Failure: failure, Left: true, Calls: calls})
		}
	})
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
		s.events.Failed(c)
		s.sicken(c)
	}
	return first
}

// leftJob follows the close of a rank's last scope. If its farewell to this one
// has not come by now, no call is known to be complete.
func (s *Scope) leftJob(jobRank int, rootCalls uint64) {
	if s.root() {
		s.left(jobRank, rootCalls)
	} else if rank := s.local(jobRank); rank != Outsider {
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
		s.events.Left(rank, calls)
	}
}

func (s *Scope) hear(body []byte) {
	var n notice
	if json.Unmarshal(body, &n) != nil {
		return
	}
	s.onceOpen(func() {
		if n.From < 0 || n.From >= len(s.members) {
			return
		}
		if c := n.Failure; c != nil {
			if c.Text = control.Printable(c.Text); c.Rank < Outsider || c.Rank >= len(s.members) {
				c.Rank = n.From
			}
			s.fail(*c)
		}
		if n.Left {
			s.left(n.From, n.Calls)
		}
	})
}

// spread tells the members that are still there.
func (s *Scope) spread(n notice) {
	body, _ := json.Marshal(n) // numbers and text cannot fail
	var group errgroup.Group
	group.SetLimit(noticesAtOnce)
	for step := 1; step < len(s.members); step++ {
		if peer := (s.rank + step) % len(s.members); s.presence(peer).Err() == nil {
			group.Go(func() error { return s.hub.deliver(s.members[peer], body) })
		}
	}
	_ = group.Wait() // whoever it missed has gone, or hears that we have
}

// deliver tries until the notice has arrived, or either end has gone.
func (h *hub) deliver(to Address, body []byte) error {
	for {
		_, err := h.ask(h.alive, to, kindNotice, body)
		if _, gone := errors.AsType[control.Cause](err); err == nil || gone || errors.Is(err, errGone) {
			return err
		}
		select {
		case <-time.After(retryAfter):
		case <-h.alive.Done():
			return context.Cause(h.alive)
		}
	}
}
