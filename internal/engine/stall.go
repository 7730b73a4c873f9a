package engine

import (
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/goccl/goccl/internal/planner"
	"github.com/goccl/goccl/internal/spin"
)

// Both ends of a link count what they have asked of it. A transfer that waits thus needs
// its peer's count to reach a number, and ranks can follow such needs from one to the next.

// Need is what a waiting transfer lacks.
type Need struct {
	Peer         int
	Send, Device bool
	Count        uint64
}

// theirDirection is the direction that the peer counts.
func (n Need) theirDirection() int {
	if n.Send {
		return inbound
	}
	return outbound
}

// Stall is transfers that hold up a rank's later ones on the same kind of memory.
type Stall struct {
	// ID changes with any progress, and Beat whenever the rank has looked again.
	ID, Beat uint64
	// After is how many collectives the rank had begun before these transfers.
	After  uint64
	Device bool
	// Held says that the rank makes no other call meanwhile.
	Held bool
	// Needs is at most MaxNeeds of them, chosen at random.
	Needs []Need
}

// MaxNeeds keeps a search among ranks that all wait for each other short.
const MaxNeeds = 8

func (s *Stall) thin() *Stall {
	if len(s.Needs) > MaxNeeds {
		rand.Shuffle(len(s.Needs), func(i, j int) { s.Needs[i], s.Needs[j] = s.Needs[j], s.Needs[i] })
		s.Needs = slices.Clone(s.Needs[:MaxNeeds])
	}
	return s
}

// Outlasts reports whether s is the earlier stall, and has been found stuck again.
func (s *Stall) Outlasts(earlier *Stall) bool {
	return s != nil && s.Device == earlier.Device && s.ID == earlier.ID && s.Beat != earlier.Beat
}

// Outlook is what stands between a rank and a peer's need.
type Outlook struct {
	// Made says that the rank has made the call that meets it.
	Made bool
	// After is the last collective that comes before that call, or 0 if none is in its way.
	After uint64
	Stall *Stall `json:",omitempty"`
}

// stallEvery is how often a waiting call on the host publishes its needs.
const stallEvery = 200 * time.Millisecond

// hostStalls is written by the calling goroutine, in a call that does not wait with plain stores alone.
type hostStalls struct {
	begun   atomic.Pointer[[][2]atomic.Uint64] // transfers, by peer and direction
	current atomic.Pointer[Stall]

	id          uint64
	waited, due time.Duration
}

func (s *hostStalls) allocate(ranks int) {
	const spare = 8 // another rank's counts must not share the cache line
	s.begun.Store(new(make([][2]atomic.Uint64, ranks, ranks+spare)))
}

func (s *hostStalls) counter(peer, direction int) *atomic.Uint64 {
	return &(*s.begun.Load())[peer][direction]
}

func (s *hostStalls) begin(x *Transfer) {
	n := s.counter(x.Peer, x.direction())
	spin.Publish64(n, n.Load()+1)
}

func (s *hostStalls) end() {
	if s.waited != 0 {
		s.waited, s.due = 0, 0
		s.current.Store(nil)
	}
}

// stalled follows each sleep of a wait, in which no line has moved.
func (t *hostTransfers) stalled(waited time.Duration) {
	s := &t.stalls
	if waited < s.waited {
		s.end()
	}
	if s.waited == 0 {
		s.id, s.due = s.id+1, stallEvery
	}
	if s.waited = waited; waited < s.due {
		return
	}
	s.due = waited + stallEvery
	stall := &Stall{ID: s.id, Beat: uint64(waited), Held: true}
	for _, line := range t.active {
		x := line.queue[line.next]
		// A NIC holds even a short message until it has arrived, however long the network is out.
		if x.Send && line.overNIC && x.Shape.Count <= planner.EagerTransferBytes {
			continue
		}
		later := uint64(len(line.queue) - 1 - line.next)
		stall.Needs = append(stall.Needs, Need{Peer: x.Peer, Send: x.Send, Count: s.counter(x.Peer, x.direction()).Load() - later})
	}
	s.current.Store(stall.thin())
}

// Stall returns the transfers that have waited long, or nil. It leaves After to the
// caller. Any goroutine may call it.
func (h *Host) Stall() *Stall {
	if s := h.transfers.stalls.current.Load(); s != nil {
		return new(*s)
	}
	return nil
}

// Meets reports whether the rank has begun the transfer that a peer needs. Any goroutine may call it.
func (h *Host) Meets(peer int, n Need) bool {
	s := &h.transfers.stalls
	return s.begun.Load() != nil && s.counter(peer, n.theirDirection()).Load() >= n.Count
}
