// Package control is a job's control plane: rendezvous, small messages between ranks,
// liveness and abort, over gRPC under TLS keyed by the job's secret. It carries no payload.
//
// Rank 0 introduces the ranks and hands each the roster; after that no rank is special.
// Each rank dials the ranks 1, 2, 8, 64, 512, ... places after it on a ring. These links
// carry heartbeats and flood news (the first failure, and who has left) and relay
// messages, all in both directions. When a rank goes, those that dialled it dial
// the next rank instead, so the ranks that remain always form a ring.
package control

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/goccl/goccl/internal/control/pb"
	"github.com/goccl/goccl/internal/keys"
)

// Plane is one rank's part of the control plane. It is safe for concurrent use.
type Plane struct {
	cfg    Config
	dialer dialer
	server *server

	alive    context.Context // ends when the plane shuts down
	shutDown context.CancelFunc
	healthy  context.Context // ends, with a Cause, at the first failure or at shutdown
	sicken   context.CancelCauseFunc
	member   context.Context // ends, with a Cause, when this rank is lost or at shutdown
	expel    context.CancelCauseFunc
	workers  sync.WaitGroup
	stopOnce sync.Once
	unstake  func() // nil unless the rank is claimed

	introduced chan struct{} // closed once roster is set
	roster     *pb.Roster    // read-only

	mu      sync.Mutex
	changed chan struct{} // closed and replaced when what follows changes, mail aside

	standing   []standing      // by rank
	departures []*pb.Departure // in the order learnt; append-only
	partings   map[int][]byte
	severed    map[int]bool // the ranks whose hosts have ended or refused a connection from here
	refused    map[int]bool // those of them that were the latter
	failure    *Cause
	verdict    Verdict
	notices    []func() // callbacks not yet run, in order

	links      map[*link]struct{}
	dialled    map[int]*link  // the links that this rank opened, by peer
	greeted    map[int]bool   // the ranks that have opened a link to this one
	doubts     map[int]string // why each missing rank seems gone
	scouts     map[int]*scout // by the rank sought
	repairAt   time.Time      // when to replace links; zero if none needs it
	verdictAt  time.Time      // when doubts become a failure
	lastBeat   time.Time
	pause      time.Duration // how long this process last stood still
	pauseEnded time.Time
	pauses     uint64         // grows with each
	echoes     map[int]uint64 // the latest pauses that each neighbour has answered

	closing  bool // no new message is accepted
	leaving  bool // the departure is announced
	relieved bool // a rank that stays has all of this rank's news

	counts    Counts
	roundTrip time.Duration // of recent envelopes, smoothed

	sending int // Sends under way
	peers   map[int]*peer
	boxes   map[boxKey]*box
	gathers map[string]uint64 // how many Gathers each topic has seen
}

func newPlane(cfg Config, k *keys.Keys) *Plane {
	p := &Plane{
		cfg:        cfg,
		dialer:     dialer{keys: k, silence: cfg.Silence},
		introduced: make(chan struct{}),
		changed:    make(chan struct{}),
		standing:   make([]standing, cfg.Size),
		partings:   map[int][]byte{},
		severed:    map[int]bool{},
		refused:    map[int]bool{},
		links:      map[*link]struct{}{},
		dialled:    map[int]*link{},
		greeted:    map[int]bool{},
		doubts:     map[int]string{},
		scouts:     map[int]*scout{},
		echoes:     map[int]uint64{},
		peers:      map[int]*peer{},
		boxes:      map[boxKey]*box{},
		gathers:    map[string]uint64{},
	}
	p.alive, p.shutDown = context.WithCancel(context.Background())
	p.healthy, p.sicken = context.WithCancelCause(context.Background())
	p.member, p.expel = context.WithCancelCause(context.Background())
	return p
}

// Cards returns every rank's card, by rank. The caller must not modify them.
func (p *Plane) Cards() [][]byte {
	cards := make([][]byte, p.cfg.Size)
	for rank, m := range p.roster.GetMembers() {
		cards[rank] = m.GetCard()
	}
	return cards
}

// Addrs returns the addresses at which peers can reach this rank, best first.
// In a job on one host that is loopback alone.
func (p *Plane) Addrs() []netip.Addr { return p.addrsOf(p.cfg.Rank) }

// Counts is what a rank's part of the plane has cost so far, the rendezvous aside.
type Counts struct {
	Connections int // dialled or accepted
	Messages    int // received, for this rank or to pass on
	Rounds      int // sends and receives of gathers, which follow one another
}

// Counts returns the totals since Join began.
func (p *Plane) Counts() Counts {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.counts
}

// changedLocked wakes whoever waits for the plane's state to change.
func (p *Plane) changedLocked() {
	close(p.changed)
	p.changed = make(chan struct{})
}

// await waits until done, which runs under the lock, is true. It reports false if ctx ends first.
func (p *Plane) await(ctx context.Context, done func() bool) bool {
	for {
		p.mu.Lock()
		ok, changed := done(), p.changed
		p.mu.Unlock()
		if ok {
			return true
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return false
		}
	}
}

// after returns the rank that many places further round the ring.
func (p *Plane) after(places int) int {
	return ((p.cfg.Rank+places)%p.cfg.Size + p.cfg.Size) % p.cfg.Size
}

// until returns a context that also ends, with their cause, when any of others does.
func until(ctx context.Context, others ...context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stops := make([]func() bool, len(others))
	for i, other := range others {
		stops[i] = context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	}
	return ctx, func() {
		for _, stop := range stops {
			stop()
		}
		cancel(nil)
	}
}
