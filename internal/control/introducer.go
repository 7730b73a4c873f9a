package control

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goccl/goccl/internal/control/pb"
)

// introducer is rank 0's side of the rendezvous.
type introducer struct {
	pb.UnimplementedRendezvousServer
	cfg      *Config
	server   *server
	listener net.Listener

	decided chan struct{} // closed once outcome, and roster or failure, are set
	outcome *pb.Reply
	roster  *pb.Roster
	failure Cause

	mu      sync.Mutex
	guests  []*guest // by rank; nil while absent; fixed once decided
	arrived int
	status  string // the absent ranks as of the last beat
}

// guest is a rank that has arrived.
type guest struct {
	arrival *pb.Arrival
	missed  int           // beats since it last spoke
	beat    chan struct{} // asks its handler to send the status
	gone    chan struct{} // closed when its stream has ended
}

func (p *Plane) openRendezvous(ctx context.Context, me *pb.Member) (*introducer, error) {
	at := p.meetingPoint()
	if !p.cfg.confined() {
		// What the name means here, often 127.0.1.1, is not what it means elsewhere.
		at = endpoint{"tcp", fmt.Sprint(":", p.cfg.meetingPort())}
	}
	listener, err := listenPatiently(ctx, at)
	switch {
	case errors.Is(err, syscall.EADDRINUSE) && p.cfg.Address == "":
		return nil, fmt.Errorf("rank 0 is already claimed on this host: start each rank once, "+
			"and give each job its own id or GOCCL_TOKEN: %w", err)
	case errors.Is(err, syscall.EADDRINUSE):
		return nil, fmt.Errorf("the port of %s is taken, by another program, another job or a second rank 0: "+
			"choose another port: %w", p.cfg.Address, err)
	case err != nil:
		return nil, fmt.Errorf("open the rendezvous: %w", err)
	}
	in := &introducer{
		cfg:      &p.cfg,
		server:   newServer(p.dialer.keys, rendezvousName, p.cfg.Silence),
		listener: listener,
		decided:  make(chan struct{}),
		guests:   make([]*guest, p.cfg.Size),
		arrived:  1,
	}
	in.guests[0] = &guest{arrival: &pb.Arrival{Member: me}}
	in.status = in.absentLocked()
	pb.RegisterRendezvousServer(in.server.grpc, in)
	in.server.serve(listener)
	return in, nil
}

// listenPatiently allows for an earlier listener that a child process holds for the
// moment between its fork and its exec.
func listenPatiently(ctx context.Context, at endpoint) (net.Listener, error) {
	patience, cancel := context.WithTimeout(ctx, partingTime)
	defer cancel()
	for {
		l, err := new(net.ListenConfig).Listen(ctx, at.network, at.address)
		if !errors.Is(err, syscall.EADDRINUSE) || !sleep(patience, 10*time.Millisecond) {
			return l, err
		}
	}
}

// wait runs the rendezvous to its outcome.
func (in *introducer) wait(ctx context.Context) (*pb.Roster, error) {
	report := progress{cfg: in.cfg}
	for {
		select {
		case <-time.After(in.cfg.beat()):
			report.log(ctx, in.beat())
			continue
		case <-ctx.Done():
			in.giveUp(contextCause(ctx, 0, ""))
		case <-in.decided:
		}
		if in.roster != nil {
			return in.roster, nil
		}
		return nil, joinError(in.failure)
	}
}

// beat prompts every guest, fails on a silent one, and returns the absent ranks.
func (in *introducer) beat() string {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.status = in.absentLocked()
	for rank, g := range in.guests {
		if rank == 0 || g == nil {
			continue
		}
		if g.missed++; g.missed > beatsPerSilence {
			in.failLocked(Cause{Lost, rank, fmt.Sprintf("silent for %v while joining", in.cfg.Silence)})
		}
		nudge(g.beat)
	}
	return in.status
}

func (in *introducer) absentLocked() string {
	var absent []int
	for rank, g := range in.guests {
		if g == nil {
			absent = append(absent, rank)
		}
	}
	text := fmt.Sprintf("%s of %d", nameRanks(absent), in.cfg.Size)
	if in.server.rejected.Load() {
		text += " (a process with a different secret called: give every rank the same GOCCL_TOKEN or key file)"
	}
	return text
}

// Introduce serves one rank from its arrival until it hangs up.
func (in *introducer) Introduce(stream pb.Rendezvous_IntroduceServer) error {
	arrival, err := stream.Recv()
	if err != nil {
		return err
	}
	g := &guest{arrival: arrival, beat: make(chan struct{}, 1), gone: make(chan struct{})}
	if refusal, err := in.admit(g); err != nil {
		return err
	} else if refusal != nil {
		return stream.Send(refusal)
	}
	var replying sync.WaitGroup
	replying.Go(func() { in.reply(stream, g) })
	in.hear(stream, g)
	close(g.gone)
	replying.Wait()
	return nil
}

// admit seats g, or returns the reply or the error that turns it away.
func (in *introducer) admit(g *guest) (*pb.Reply, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	a := g.arrival
	refuse := func(format string, args ...any) (*pb.Reply, error) {
		text := fmt.Sprintf(format, args...)
		in.cfg.Log.Warn("refused a rank", "why", text)
		return &pb.Reply{Kind: &pb.Reply_Refusal{Refusal: text}}, nil
	}
	seated := in.cfg.isRank(a.GetRank())
	switch {
	case in.outcome != nil:
		return nil, status.Error(codes.Unavailable, "this rendezvous is over")
	case seated && in.guests[a.GetRank()] != nil:
		return refuse("%s", claimedText(a.GetRank(), "another process"))
	case !seated && in.disagreement(a) != "":
		return refuse("%s", in.disagreement(a))
	case !seated || a.GetVersion() == wireVersion && !validMember(a.GetMember()):
		return refuse("the introduction of rank %d is malformed", a.GetRank())
	}
	in.guests[a.GetRank()] = g
	in.arrived++
	if text := in.disagreement(a); text != "" {
		// The job needs this rank and cannot have it.
		in.failLocked(Cause{Mismatch, int(a.GetRank()), text})
	} else if in.arrived == in.cfg.Size {
		in.completeLocked()
	}
	return nil, nil
}

func (in *introducer) disagreement(a *pb.Arrival) string {
	switch {
	case a.GetVersion() != wireVersion:
		return fmt.Sprintf("rank %d speaks wire version %d but rank 0 speaks %d: build every rank with the same goccl",
			a.GetRank(), a.GetVersion(), wireVersion)
	case a.GetSize() != int64(in.cfg.Size):
		return fmt.Sprintf("rank %d expects %d ranks but rank 0 expects %d: give every rank the same size (WORLD_SIZE)",
			a.GetRank(), a.GetSize(), in.cfg.Size)
	}
	return ""
}

// reply sends g the status on arrival and at each beat, then the outcome.
func (in *introducer) reply(stream pb.Rendezvous_IntroduceServer, g *guest) {
	for {
		in.mu.Lock()
		reply, final := in.outcome, in.outcome != nil
		if !final {
			reply = &pb.Reply{Kind: &pb.Reply_Absent{Absent: in.status}}
		}
		in.mu.Unlock()
		if stream.Send(reply) != nil || final {
			return
		}
		select {
		case <-g.beat:
		case <-in.decided:
		case <-g.gone:
			return
		}
	}
}

// hear reads from g until it hangs up, which before the outcome means that it died.
func (in *introducer) hear(stream pb.Rendezvous_IntroduceServer, g *guest) {
	rank := int(g.arrival.GetRank())
	for {
		a, err := stream.Recv()
		in.mu.Lock()
		g.missed = 0
		if err != nil {
			in.failLocked(Cause{Lost, rank, "its connection broke while joining"})
		}
		in.mu.Unlock()
		if err != nil {
			return
		}
		if a.GetGiveUp() != nil {
			in.giveUp(in.cfg.decodeCause(a.GetGiveUp(), rank))
		}
	}
}

func (in *introducer) giveUp(c Cause) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.outcome == nil {
		c.Text = "gave up waiting for " + in.absentLocked()
		in.failLocked(c)
	}
}

func (in *introducer) failLocked(c Cause) {
	if in.outcome == nil {
		in.failure = c
		in.decideLocked(&pb.Reply{Kind: &pb.Reply_Failure{Failure: c.encode()}})
	}
}

func (in *introducer) completeLocked() {
	reached := map[string]bool{}
	for _, g := range in.guests {
		if a := g.arrival.GetReached(); len(a) > 0 {
			reached[string(a)] = true
		}
	}
	roster := &pb.Roster{Epoch: rand.Uint64(), OneHost: len(reached) == 0} //nolint:gosec // A label, not a secret.
	for rank, g := range in.guests {
		m := g.arrival.GetMember()
		switch {
		case roster.GetOneHost():
			m.Addrs = nil
		case len(m.GetAddrs()) == 0:
			in.failLocked(Cause{Broken, rank, "it has no address that other hosts could reach: check NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY"})
			return
		case len(g.arrival.GetReached()) == 0:
			// On rank 0's host, the proven addresses are those that others called.
			m.Addrs = prefer(m.GetAddrs(), reached)
		}
		m.Addrs = m.GetAddrs()[:min(len(m.GetAddrs()), maxAddrs)]
		roster.Members = append(roster.Members, m)
	}
	encoded, err := encodeRoster(roster)
	if err != nil {
		in.failLocked(Cause{Broken, 0, "encode the roster: " + err.Error()})
		return
	}
	in.roster = roster
	in.decideLocked(&pb.Reply{Kind: &pb.Reply_Roster{Roster: encoded}})
}

// decideLocked closes the listener before any rank can learn the outcome, so that a
// rank's next Join can reach only the next rendezvous.
func (in *introducer) decideLocked(outcome *pb.Reply) {
	_ = in.listener.Close()
	in.outcome = outcome
	close(in.decided)
}

// awaitGuests waits, after the decision, until every guest has hung up.
func (in *introducer) awaitGuests(ctx context.Context) bool {
	for _, g := range in.guests[1:] {
		if g == nil {
			continue
		}
		select {
		case <-g.gone:
		case <-ctx.Done():
			return false
		}
	}
	return true
}

// close gives the guests a moment to hear the outcome.
func (in *introducer) close() {
	ctx, cancel := context.WithTimeout(context.Background(), partingTime)
	defer cancel()
	in.awaitGuests(ctx)
	in.server.stop()
}
