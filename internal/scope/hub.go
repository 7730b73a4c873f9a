// Package scope gives each communicator its own view of the job's one control
// plane: its own ranks, topics, failure and departures. It opens no connection.
package scope

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goccl/goccl/internal/control"
)

// flushLimit is how long the last scope's Close waits for notices to arrive.
const flushLimit = 200 * time.Millisecond

// Events are a scope's callbacks, in its own ranks. They are as in
// [control.Config], except that one may still be running when Close returns.
type Events struct {
	Answer func(question []byte) []byte
	// Failed has the rank Outsider if the job has lost a rank that is not in the scope.
	Failed func(control.Cause)
	Left   func(rank int, calls uint64)
}

// Outsider stands for a rank that is not in a scope.
const Outsider = -1

// hub is one rank's scopes, and the plane that lasts as long as any of them.
type hub struct {
	rank    int // in the job
	plane   *control.Plane
	joined  atomic.Pointer[control.Plane] // plane, for callbacks that may come before it is set
	alive   context.Context
	end     context.CancelFunc
	heralds sync.WaitGroup

	mu        sync.Mutex
	scopes    map[uint64]*Scope // the job's own has the number 0
	unclosed  int
	numbered  uint64
	rootCalls uint64
	failure   *control.Cause
	losses    []control.Cause
	left      map[int]uint64 // calls, by rank of the job
	// shrunk keeps the outcome of a scope that has shrunk, for slower members, as long as its heir lasts.
	shrunk map[uint64]*caucus
}

// Join joins a job, and returns the scope of all its ranks. It sets cfg's callbacks.
func Join(ctx context.Context, cfg control.Config, events Events) (*Scope, error) {
	h := &hub{rank: cfg.Rank, scopes: map[uint64]*Scope{}, left: map[int]uint64{}, shrunk: map[uint64]*caucus{}}
	h.alive, h.end = context.WithCancel(context.Background())
	members := make([]Address, cfg.Size)
	for rank := range members {
		members[rank].Rank = rank
	}
	s := h.newScope(Address{Rank: cfg.Rank})
	s.open(members, "", events)
	cfg.Answer, cfg.Failed, cfg.Lost, cfg.Left = h.answer, h.failed, h.lost, h.heardLeft
	cfg.Revised = h.revised
	var err error
	if h.plane, err = control.Join(ctx, cfg); err != nil {
		h.end()
		return nil, err
	}
	h.joined.Store(h.plane)
	s.deliberate()
	return s, nil
}

func (h *hub) newScope(self Address) *Scope {
	s := &Scope{hub: h, self: self, peers: map[int]*presence{}, caucus: newCaucus()}
	s.healthy, s.sicken = context.WithCancelCause(context.Background())
	s.hearing.over = make(chan struct{})
	h.scopes[self.Number] = s
	h.unclosed++
	return s
}

// remove closes the plane with the last scope. A scope answers until its farewell
// has arrived, so one that is found gone has nothing more to say.
// The farewell is nil if no member needs one.
func (h *hub) remove(s *Scope, calls uint64, farewell *notice) error {
	h.mu.Lock()
	if s.root() {
		h.rootCalls = calls
	}
	h.unclosed--
	last := h.unclosed == 0
	if !last { // else the plane's own farewell speaks for the scope
		h.heralds.Go(func() {
			if farewell != nil {
				s.spread(*farewell)
			}
			h.discardMail(s)
			h.mu.Lock()
			defer h.mu.Unlock()
			if delete(h.scopes, s.self.Number); s.forebear != nil {
				delete(h.shrunk, *s.forebear)
			}
		})
	}
	h.mu.Unlock()
	if !last {
		return nil
	}
	timer := time.AfterFunc(flushLimit, h.end)
	defer timer.Stop()
	h.heralds.Wait()
	h.end()
	var words []byte
	if farewell != nil && !s.root() {
		words, _ = json.Marshal(parting{s.name, *farewell}) // numbers and text cannot fail
	}
	return h.plane.CloseWith(h.rootCalls, words)
}

func (h *hub) discardMail(s *Scope) {
	if s.name != "" {
		h.plane.Discard(func(topic string) bool { return strings.HasPrefix(topic, s.name) })
	}
}

func (h *hub) failed(cause control.Cause) {
	h.mu.Lock()
	h.failure = &cause
	scopes := slices.Collect(maps.Values(h.scopes))
	h.mu.Unlock()
	for _, s := range scopes {
		s.onceOpen(func() { s.jobFailed(cause) })
	}
}

func (h *hub) lost(cause control.Cause) {
	h.mu.Lock()
	h.losses = append(h.losses, cause)
	scopes := slices.Collect(maps.Values(h.scopes))
	h.mu.Unlock()
	for _, s := range scopes {
		s.onceOpen(func() { s.jobLost(cause) })
	}
}

func (h *hub) heardLeft(jobRank int, calls uint64) {
	h.mu.Lock()
	h.left[jobRank] = calls
	scopes := slices.Collect(maps.Values(h.scopes))
	h.mu.Unlock()
	for _, s := range scopes {
		s.onceOpen(func() { s.leftJob(jobRank, calls) })
	}
}

// What an Ask of the plane carries: one of these, the number of the scope at the
// receiver, the sender's rank in the job, and a body. The answer is empty if the
// scope is closed, and otherwise starts with a byte.
const (
	kindQuestion = iota
	kindNotice
	kindBallot
	headerBytes = 13
)

var errGone = errors.New("the scope is closed")

func (h *hub) ask(ctx context.Context, to Address, kind byte, body []byte) ([]byte, error) {
	header := binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint64([]byte{kind}, to.Number), uint32(h.rank))
	reply, err := h.plane.Ask(ctx, to.Rank, append(header, body...))
	if err != nil {
		return nil, err
	}
	if len(reply) == 0 {
		return nil, errGone
	}
	return reply[1:], nil
}

func (h *hub) answer(question []byte) []byte {
	if len(question) < headerBytes {
		return nil
	}
	kind, number, body := question[0], binary.LittleEndian.Uint64(question[1:]), question[headerBytes:]
	h.mu.Lock()
	s, shrunk := h.scopes[number], h.shrunk[number]
	h.mu.Unlock()
	switch {
	case shrunk != nil && kind == kindBallot:
		return append([]byte{1}, shrunk.exchange(body)...)
	case shrunk != nil: // it must not pass for a member that left instead
		return []byte{1}
	case s == nil:
		return nil
	}
	return append([]byte{1}, s.answer(int(binary.LittleEndian.Uint32(question[9:])), kind, body)...)
}
