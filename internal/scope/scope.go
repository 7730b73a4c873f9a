package scope

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/goccl/goccl/internal/control"
)

// Address names one rank's end of a scope.
type Address struct {
	Rank   int    // in the job
	Number uint64 // among that rank's scopes
}

// Scope is a [control.Plane] for some of a job's ranks, and its methods are as
// the plane's. Its failure concerns no other scope, but that of the plane is every scope's
// until a Shrink puts it behind them.
type Scope struct {
	hub     *hub
	self    Address
	healthy context.Context // ends, with a Cause, at the first failure or at Close
	sicken  context.CancelCauseFunc
	// shared says that other scopes may depend on the plane.
	shared atomic.Bool
	// aborting keeps a notice from starting after Close.
	aborting sync.Mutex
	hearing  hearing

	// These are read-only once the scope is open.
	rank    int
	members []Address
	ranks   map[int]int // by rank of the job; nil in the root
	name    string
	events  Events
	// survivors has the job's ranks that came through the latest Shrink among this scope's
	// ancestors, and is nil without one. Only their loss fails the scope.
	survivors map[int]int

	caucus *caucus
	// forebear is the number of the scope that shrank into this one, if one did.
	forebear *uint64

	mu      sync.Mutex
	opened  bool
	waiting []func() // what was heard before
	failure *control.Cause
	closed  bool
	peers   map[int]*presence
}

// presence ends when a rank leaves the scope.
type presence struct {
	context.Context
	depart context.CancelCauseFunc
}

// Reserve returns a scope that has only an address. From now on it keeps what
// it hears, so other ranks may open theirs first. It must be closed.
func (s *Scope) Reserve() *Scope {
	s.shared.Store(true)
	h := s.hub
	h.mu.Lock()
	defer h.mu.Unlock()
	h.numbered++
	child := h.newScope(Address{s.self.Rank, h.numbered})
	child.shared.Store(true)
	child.survivors = s.survivors
	return child
}

// Open gives a reserved scope its members, by rank, of which it is one.
func (s *Scope) Open(members []Address, events Events) {
	s.ranks = make(map[int]int, len(members))
	for rank, m := range members {
		s.ranks[m.Rank] = rank
	}
	if s.forebear != nil {
		s.survivors = s.ranks
	}
	s.open(members, fmt.Sprintf("%d.%d/", members[0].Rank, members[0].Number), events)

	s.hub.mu.Lock()
	failure, losses, left := s.hub.failure, s.hub.losses, maps.Clone(s.hub.left)
	s.hub.mu.Unlock()
	if failure != nil {
		s.jobFailed(*failure)
	}
	for _, loss := range losses {
		s.jobLost(loss)
	}
	for jobRank, calls := range left {
		s.leftJob(jobRank, calls)
	}
}

func (s *Scope) open(members []Address, name string, events Events) {
	s.members, s.name, s.events = members, name, events
	s.rank = s.local(s.self.Rank)
	s.mu.Lock()
	defer s.mu.Unlock()
	for i := 0; i < len(s.waiting); i++ { // it may grow
		f := s.waiting[i]
		s.mu.Unlock()
		f()
		s.mu.Lock()
	}
	s.opened, s.waiting = true, nil
}

// onceOpen runs f now, or else when the scope opens.
func (s *Scope) onceOpen(f func()) {
	s.mu.Lock()
	opened := s.opened
	if !opened {
		s.waiting = append(s.waiting, f)
	}
	s.mu.Unlock()
	if opened {
		f()
	}
}

// Address returns this rank's address.
func (s *Scope) Address() Address { return s.self }

// JobRank returns a member's rank in the whole job.
func (s *Scope) JobRank(rank int) int { return s.members[rank].Rank }

// Name is the same on all members, and differs between a job's scopes.
func (s *Scope) Name() string { return s.name }

// Plane returns the job's plane, which speaks in the job's ranks.
func (s *Scope) Plane() *control.Plane { return s.hub.plane }

// Addrs returns the addresses at which peers can reach this rank.
func (s *Scope) Addrs() []netip.Addr { return s.hub.plane.Addrs() }

func (s *Scope) root() bool { return s.self.Number == 0 }

func (s *Scope) local(jobRank int) int {
	if s.root() {
		return jobRank
	}
	if rank, member := s.ranks[jobRank]; member {
		return rank
	}
	return Outsider
}

// localCause renumbers a cause that comes from the plane.
func (s *Scope) localCause(c control.Cause) control.Cause {
	jobRank := c.Rank
	if c.Rank = s.local(jobRank); c.Rank == Outsider {
		c.Text = fmt.Sprintf("the job's rank %d, which is not in this communicator, has failed the job: %s", jobRank, c.Text)
	}
	return c
}

func (s *Scope) presence(rank int) *presence {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.presenceLocked(rank)
}

func (s *Scope) presenceLocked(rank int) *presence {
	if s.peers[rank] == nil {
		p := new(presence)
		p.Context, p.depart = context.WithCancelCause(context.Background())
		s.peers[rank] = p
	}
	return s.peers[rank]
}

// during runs an operation of the plane, and ends it when any of others ends.
func (s *Scope) during[T any](ctx context.Context, operation func(context.Context) (T, error), others ...context.Context) (T, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for _, other := range others {
		defer context.AfterFunc(other, cancel)()
	}
	result, err := operation(ctx)
	if err == nil {
		return result, nil
	}
	for _, other := range others {
		if other.Err() != nil {
			return result, context.Cause(other)
		}
	}
	if cause, ok := errors.AsType[control.Cause](err); ok {
		err = s.localCause(cause)
	}
	return result, err
}

func (s *Scope) mail() control.Mail {
	if s.survivors != nil {
		return s.hub.plane.Lasting()
	}
	return s.hub.plane.Fragile()
}

// Send is [control.Plane.Send].
func (s *Scope) Send(ctx context.Context, peer int, topic string, msg []byte) error {
	if err := context.Cause(s.presence(peer)); err != nil {
		return err
	}
	_, err := s.during(ctx, func(ctx context.Context) (none struct{}, _ error) {
		return none, s.mail().Send(ctx, s.JobRank(peer), s.name+topic, msg)
	}, s.healthy)
	return err
}

// Recv is [control.Plane.Recv].
func (s *Scope) Recv(ctx context.Context, peer int, topic string) ([]byte, error) {
	return s.during(ctx, func(ctx context.Context) ([]byte, error) {
		return s.mail().Recv(ctx, s.JobRank(peer), s.name+topic)
	}, s.healthy, s.presence(peer))
}

// Ask is [control.Plane.Ask]. The answer of a scope that is not open yet is empty,
// but its Answer still gets the question later.
func (s *Scope) Ask(ctx context.Context, peer int, question []byte) ([]byte, error) {
	reply, err := s.during(ctx, func(ctx context.Context) ([]byte, error) {
		return s.hub.ask(ctx, s.members[peer], kindQuestion, question)
	})
	if errors.Is(err, errGone) {
		s.left(peer, 0) // news only if it closed without having opened
		err = departure(peer)
	}
	return reply, err
}

func (s *Scope) answer(jobRank int, kind byte, body []byte) []byte {
	answers := make(chan []byte, 1)
	s.onceOpen(func() {
		switch {
		case s.local(jobRank) == Outsider: // it holds another outcome of the same Shrink, and numbers the ranks by that
		case kind == kindBallot:
			answers <- s.caucus.exchange(body)
		case kind == kindNotice:
			s.hear(body)
		default:
			answers <- s.events.Answer(body)
		}
	})
	select {
	case reply := <-answers:
		return reply
	default:
		return nil
	}
}

func departure(rank int) control.Cause {
	return control.Cause{Reason: control.Closed, Rank: rank, Text: "it has closed its communicator"}
}
