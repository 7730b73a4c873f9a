package control

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/goccl/goccl/internal/control/pb"
	"github.com/goccl/goccl/internal/keys"
)

const (
	// wireVersion changes whenever two builds could misunderstand each other.
	wireVersion = 3
	// rendezvousName is the TLS server name of rank 0's rendezvous listener.
	rendezvousName = "goccl-rendezvous"
	// partingTime bounds the exchange that tells all ranks why a rendezvous failed.
	partingTime = 250 * time.Millisecond
)

// Join meets the job's other ranks and returns once this rank is linked to its
// neighbours. Ranks may start in any order. If ctx ends on one rank, Join fails on all
// that have arrived, with that context's error and the names of the absent ranks. If a
// rank dies or disagrees about the job, the error is a Cause.
//
// ctx governs only the joining. Secret and Address are free for another Join as soon
// as this one returns, but no other process can take a rank until its plane has closed.
func Join(ctx context.Context, cfg Config) (*Plane, error) {
	cfg, err := cfg.checked()
	if err != nil {
		return nil, err
	}
	k, err := keys.Derive(cfg.Secret)
	if err != nil {
		return nil, fmt.Errorf("derive the job's keys: %w", err)
	}
	p := newPlane(cfg, k)
	if err := p.join(ctx); err != nil {
		_ = p.Close(0)
		return nil, err
	}
	return p, nil
}

func (p *Plane) join(ctx context.Context) error {
	me := &pb.Member{Name: newName(p.dialer.keys), Card: bytes.Clone(p.cfg.Card)}
	outside, err := p.listen(ctx, me)
	if p.cfg.Size == 1 { // it listens only for goccl status, and can do without
		p.start(&pb.Roster{OneHost: true, Members: []*pb.Member{me}})
		return nil
	}
	if err != nil {
		return err
	}
	again, err := p.stake(ctx)
	if err != nil {
		return err
	}
	var (
		roster *pb.Roster
		host   *introducer
	)
	if p.cfg.Rank == 0 {
		if host, err = p.openRendezvous(ctx, me); err != nil {
			return err
		}
		defer host.close()
	}
	meet := func(ctx context.Context) (err error) {
		if host != nil {
			roster, err = host.wait(ctx)
		} else {
			roster, err = p.visitRendezvous(ctx, me)
		}
		return err
	}
	if again || p.cfg.confined() {
		err = meet(ctx)
	} else {
		err = p.unlessClaimed(ctx, me.GetName(), meet)
	}
	if err != nil {
		return err
	}
	if outside != nil && roster.GetOneHost() {
		_ = outside.Close()
	}
	p.start(roster)
	return p.awaitNeighbours(ctx, host)
}

// listen starts the overlay server and writes its addresses into me. It returns the
// listener for other hosts, unless the job is known to have none.
func (p *Plane) listen(ctx context.Context, me *pb.Member) (net.Listener, error) {
	p.server = newServer(p.dialer.keys, me.GetName(), p.cfg.Silence, statusName, claimsName)
	pb.RegisterRendezvousServer(p.server.grpc, claimsServer{p: p})
	pb.RegisterOverlayServer(p.server.grpc, overlayServer{p: p})
	inside, err := new(net.ListenConfig).Listen(ctx, "unix", socketName(me.GetName()))
	if err != nil {
		return nil, err
	}
	p.offerStatus(me.GetName())
	p.server.serve(inside)
	if p.cfg.confined() {
		return nil, nil
	}
	if me.Addrs, err = p.cfg.outsideAddrs(); err != nil {
		return nil, err
	}
	outside, err := p.listenOutside(ctx)
	if err != nil {
		return nil, err
	}
	p.server.serve(outside)
	me.Port = uint32(netip.MustParseAddrPort(outside.Addr().String()).Port())
	return outside, nil
}

// start brings up the overlay.
func (p *Plane) start(roster *pb.Roster) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.roster, p.lastBeat = roster, time.Now()
	p.repairLocked()
	p.workers.Go(p.maintain)
	close(p.introduced)
}

// awaitNeighbours waits for this rank's links, so that it cannot leave unheard, and on
// rank 0 for every rank to have the roster.
func (p *Plane) awaitNeighbours(ctx context.Context, host *introducer) error {
	var unlinked []int
	linked := func() bool {
		unlinked = p.unlinkedLocked()
		return len(unlinked) == 0
	}
	wait, cancel := until(ctx, p.healthy)
	defer cancel()
	if p.await(wait, linked) && (host == nil || host.awaitGuests(wait)) {
		return nil
	}
	if ctx.Err() == nil {
		return context.Cause(p.healthy)
	}
	text := "gave up while handing out the roster"
	if len(unlinked) > 0 {
		slices.Sort(unlinked)
		text = "gave up while connecting to " + nameRanks(slices.Compact(unlinked))
	}
	cause := contextCause(ctx, p.cfg.Rank, text)
	p.Abort(cause)
	return joinError(cause)
}

// joinError presents the end of any rank's context as that context's error.
func joinError(c Cause) error {
	switch c.Reason {
	case Cancelled:
		return fmt.Errorf("rank %d %s: %w", c.Rank, c.Text, context.Canceled)
	case DeadlineExceeded:
		return fmt.Errorf("rank %d %s: %w", c.Rank, c.Text, context.DeadlineExceeded)
	default:
		return c
	}
}

// progress logs whom a rendezvous waits for: every beat, and as a warning once per Silence.
type progress struct {
	cfg   *Config
	beats int
}

func (l *progress) log(ctx context.Context, absent string) {
	level := slog.LevelInfo
	if l.beats++; l.beats%beatsPerSilence == 0 {
		level = slog.LevelWarn
	}
	if l.cfg.Waiting != nil {
		l.cfg.Waiting(absent)
	}
	l.cfg.Log.Log(ctx, level, "waiting for ranks to join", "absent", absent)
}
