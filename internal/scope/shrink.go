package scope

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/goccl/goccl/internal/control"
)

// The members of a scope agree on who goes on. Each has a view of who is out, and the rest
// form a tree. A member is ready once its children are ready in the very same view; a ready
// root decides that view, and the decision goes back down. When a view grows, that starts
// again. A member takes a decision from anyone not out of its own view, and whoever has one
// is never ready again. So once a view is decided, a larger one can be only if it leaves
// out every holder of the first, and then the quorum lets at most one of them go on.

const (
	fanOut = 8
	// traceLimit bounds the search for the member that all are waiting for.
	traceLimit = 200 * time.Millisecond
	lateAfter  = 30 * time.Second
)

// Motion is what a member brings to a Shrink.
type Motion struct {
	// Lost are members that have no vote. The caller has expelled them.
	Lost []int
	// Card is the same each time that a member calls. Merge combines two in any order.
	Card  []byte
	Merge func(a, b []byte) []byte
	// Late is told of a living member that has been awaited for a long time.
	Late func(rank int, waited time.Duration)
}

// Outcome is the same on all survivors, but for Scope.
type Outcome struct {
	Survivors []int  // ascending
	Card      []byte // theirs, merged
	// Scope is reserved, to be opened with Members.
	Scope   *Scope
	Members []Address
}

// Expel has the whole job take members for lost.
func (s *Scope) Expel(ranks []int) {
	for _, rank := range ranks {
		s.hub.plane.Expel(s.JobRank(rank), fmt.Sprintf("the job's rank %d has named it to Shrink", s.self.Rank))
	}
}

// Shrink waits until every member has called it or is out. It works after a failure. The error
// is a [Minority], a [control.Cause] if this rank is itself lost, or that of ctx; it may then
// be called again. Otherwise s must be closed, which concerns no other member any more.
func (s *Scope) Shrink(ctx context.Context, m Motion) (Outcome, error) {
	s.reserveHeir()
	named := view{}
	for _, rank := range m.Lost {
		named[rank] = void
	}
	late := time.NewTimer(lateAfter)
	defer late.Stop()
	for {
		absences, changed := s.hub.plane.Absences()
		if cause, expelled := s.hub.plane.Expelled(); expelled {
			return Outcome{}, s.localCause(cause)
		}
		known, _ := named.with(s.sight(absences))
		switch b := s.advance(ctx, known, &m); {
		case b.View[s.rank] != 0:
			return Outcome{}, control.Cause{Reason: control.Lost, Rank: s.rank, Text: "the others are going on without it"}
		case b.Stage == decided:
			return s.bequeath(b), nil
		case b.Stage == refused:
			return Outcome{}, Minority{b.View.rest(len(s.members)), b.Uncertain}
		}
		select {
		case <-changed:
		case <-s.caucus.news:
		case <-late.C:
			if rank, found := s.straggler(); found && m.Late != nil {
				m.Late(rank, lateAfter)
			}
		case <-ctx.Done():
			if rank, found := s.straggler(); found {
				return Outcome{}, fmt.Errorf("rank %d has not called it: %w", rank, ctx.Err())
			}
			return Outcome{}, ctx.Err()
		}
	}
}

// reserveHeir needs no exchange of addresses: all members derive the same number, which
// no counted one reaches.
func (s *Scope) reserveHeir() {
	c, h := s.caucus, s.hub
	if own, _ := c.read(len(s.members)); own.Stage != absent {
		return
	}
	sum := sha256.Sum256([]byte(s.name))
	h.mu.Lock()
	heir := h.newScope(Address{s.self.Rank, binary.LittleEndian.Uint64(sum[:]) | 1<<63})
	heir.shared.Store(true)
	heir.forebear = new(s.self.Number)
	h.mu.Unlock()
	c.mu.Lock()
	c.heir = heir
	c.mu.Unlock()
	c.publish(ballot{From: s.rank, Stage: waiting, Awaits: unplaced})
}

// unplaced is awaited by a member that has yet to find its place in a tree.
const unplaced = -1

// sight returns the members that this rank knows to be out.
func (s *Scope) sight(absences map[int]control.Absence) view {
	v := view{}
	for jobRank, absence := range absences {
		if rank := s.local(jobRank); rank != Outsider {
			v[rank] = [...]fate{control.Silent: gone, control.Severed: severed, control.Finished: void}[absence]
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for rank, p := range s.peers {
		if p.Err() != nil {
			v[rank] |= void
		}
	}
	return v
}

// advance makes what it can of the news, tells those whom that concerns, and returns our ballot.
func (s *Scope) advance(ctx context.Context, known view, m *Motion) ballot {
	old, heard := s.caucus.read(len(s.members))
	v, grown := old.View.with(known)
	for from, b := range heard {
		if v[from] == 0 && b.Stage == decided {
			return s.announce(b)
		}
	}
	for from, b := range heard {
		if v[from] == 0 {
			var more bool
			v, more = v.with(b.View)
			grown = grown || more
		}
	}
	next := ballot{From: s.rank, Stage: ready, View: v, Card: m.Card}
	if v[s.rank] != 0 {
		return next
	}
	if old.Stage == refused && !grown {
		return old
	}
	survivors := v.rest(len(s.members))
	parent, children := kin(survivors, s.rank)
	next.Awaits = parent
	for _, child := range slices.Backward(children) {
		if b := heard[child]; b.Stage >= ready && maps.Equal(b.View, v) {
			next.Card = m.Merge(next.Card, b.Card)
		} else {
			next.Stage, next.Awaits = waiting, child
		}
	}
	switch b := heard[parent]; {
	case next.Stage == ready && parent == s.rank:
		if next.Uncertain = s.opposition(ctx, v, survivors); next.Uncertain == nil {
			return s.announce(next)
		} else if ctx.Err() == nil {
			next.Stage = refused
		}
	case b.Stage == refused && maps.Equal(b.View, v):
		next.Stage, next.Uncertain = refused, b.Uncertain
	}
	s.caucus.publish(next)
	moved := grown || old.Awaits == unplaced
	if moved || next.Stage == refused {
		s.tell(children...)
	}
	if moved || next.Stage == ready && old.Stage != ready {
		s.tell(parent)
	}
	return next
}

// kin returns a survivor's neighbours in the tree. The root is its own parent.
func kin(survivors []int, rank int) (parent int, children []int) {
	place, _ := slices.BinarySearch(survivors, rank)
	first := min(place*fanOut+1, len(survivors))
	return survivors[max(0, place-1)/fanOut], survivors[first:min(first+fanOut, len(survivors))]
}

// announce makes a view and its card our decision.
func (s *Scope) announce(b ballot) ballot {
	b.From, b.Stage = s.rank, decided
	if b.View[s.rank] == 0 {
		s.tell(slices.DeleteFunc(s.caucus.publish(b), func(rank int) bool {
			return rank < 0 || rank >= len(s.members) || b.View[rank] != 0
		})...)
	}
	return b
}

// tell swaps ballots with members in the background.
func (s *Scope) tell(ranks ...int) {
	body := s.caucus.exchange(nil)
	for _, rank := range ranks {
		if rank == s.rank {
			continue
		}
		s.hub.heralds.Go(func() {
			reply, err := s.hub.deliver(s.members[rank], kindBallot, body)
			if errors.Is(err, errGone) {
				s.left(rank, 0)
			}
			s.caucus.exchange(reply)
		})
	}
}

// bequeath hands out the heir, and leaves the decision where slower members find it.
func (s *Scope) bequeath(decision ballot) Outcome {
	o := Outcome{Survivors: decision.View.rest(len(s.members)), Card: decision.Card, Scope: s.caucus.disinherit()}
	for _, rank := range o.Survivors {
		o.Members = append(o.Members, Address{s.JobRank(rank), o.Scope.self.Number})
	}
	h := s.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	h.shrunk[s.self.Number] = s.caucus
	return o
}

// straggler follows who waits for whom to a member that has not called Shrink.
func (s *Scope) straggler() (rank int, found bool) {
	ctx, cancel := context.WithTimeout(s.hub.alive, traceLimit)
	defer cancel()
	b, _ := s.caucus.read(len(s.members))
	for seen := map[int]bool{s.rank: true}; b.Awaits >= 0 && b.Awaits < len(s.members) && !seen[b.Awaits]; {
		rank, seen[b.Awaits] = b.Awaits, true
		reply, err := s.hub.ask(ctx, s.members[rank], kindBallot, nil)
		if b = (ballot{}); err != nil || json.Unmarshal(reply, &b) != nil {
			return 0, false
		}
		if b.Stage == absent {
			return rank, true
		}
	}
	return 0, false
}
