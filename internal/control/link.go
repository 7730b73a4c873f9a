package control

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/goccl/goccl/internal/control/pb"
)

// link is a stream to a neighbour. It lasts until one end shuts down or dies.
type link struct {
	peer int
	wake chan struct{} // there may be something to say

	// The rest is guarded by Plane.mu.
	heard   bool // a frame has arrived
	missed  int  // beats since the last one did
	seenOff bool // the peer has answered this rank's goodbye
	// wary is until when frames may date from a long silence.
	wary   time.Time
	pauses uint64 // the peer's, to be echoed

	beatDue     bool
	farewellDue pb.Farewell
	toldEpoch   bool
	toldFailure bool
	toldGoodbye bool
	told        int // how many of Plane.departures have been sent

	parcels   []*pb.Parcel                 // not yet sent
	parcelled uint64                       // the last envelope's number
	awaited   map[uint64]func(*pb.Receipt) // by number
}

type frameStream interface {
	Send(*pb.Frame) error
	Recv() (*pb.Frame, error)
}

// nudge signals a channel of capacity one without waiting.
func nudge(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (p *Plane) addLinkLocked(peer int) *link {
	l := &link{peer: peer, wake: make(chan struct{}, 1), awaited: map[uint64]func(*pb.Receipt){}}
	p.counts.Connections++
	p.links[l] = struct{}{}
	return l
}

// openLink runs the dialling side of l.
func (p *Plane) openLink(l *link) {
	c, err := p.dialRank(p.alive, l.peer)
	if err != nil {
		p.linkEnded(l, err)
		return
	}
	defer c.close()
	stream, err := pb.NewOverlayClient(c).Link(p.alive)
	if err == nil {
		err = p.runLink(l, stream)
	}
	p.linkEnded(l, err)
}

// Link runs the accepting side of a link.
func (s overlayServer) Link(stream pb.Overlay_LinkServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	if err := s.admit(stream.Context(), first.GetEpoch(), first.GetFrom()); err != nil {
		return err
	}
	p := s.p
	p.mu.Lock()
	l := p.addLinkLocked(int(first.GetFrom()))
	p.greeted[l.peer] = true
	p.hearLocked(l, first)
	p.mu.Unlock()
	p.linkEnded(l, p.runLink(l, stream))
	return nil
}

// runLink exchanges frames until the stream breaks.
func (p *Plane) runLink(l *link, stream frameStream) error {
	ctx, cancel := context.WithCancel(p.alive)
	var speaker sync.WaitGroup
	defer speaker.Wait()
	defer cancel()
	speaker.Go(func() { p.speak(ctx, l, stream) })
	for {
		f, err := stream.Recv()
		if err != nil {
			return err
		}
		p.mu.Lock()
		p.hearLocked(l, f)
		p.mu.Unlock()
	}
}

func (p *Plane) speak(ctx context.Context, l *link, stream frameStream) {
	for {
		f := p.nextFrame(l)
		if f != nil && stream.Send(f) != nil {
			return
		}
		if len(f.GetDepartures()) > 0 {
			// Ranks tend to leave together: let the next frame carry many.
			sleep(ctx, p.cfg.scaled(0, 20*time.Microsecond))
		}
		select {
		case <-l.wake:
		case <-ctx.Done():
			return
		}
	}
}

// nextFrame returns what l's peer has yet to be told, or nil.
func (p *Plane) nextFrame(l *link) *pb.Frame {
	p.mu.Lock()
	defer p.mu.Unlock()
	f := &pb.Frame{
		Departures: slices.Clip(p.departures[l.told:]),
		Goodbye:    p.leaving && !l.toldGoodbye,
		Farewell:   l.farewellDue,
		Parcels:    l.takeParcels(),
		Pauses:     p.pauses,
		Echo:       l.pauses,
	}
	if !l.toldEpoch {
		f.Epoch, f.From = p.roster.GetEpoch(), int64(p.cfg.Rank)
	}
	if p.failure != nil && !l.toldFailure {
		f.Failure, f.Final = p.verdict.encode(), p.verdict.Final
	}
	if l.toldEpoch && !l.beatDue && len(f.GetDepartures()) == 0 && f.GetFailure() == nil &&
		len(f.GetParcels()) == 0 && !f.GetGoodbye() && f.GetFarewell() == pb.Farewell_FAREWELL_UNSPECIFIED {
		return nil
	}
	l.told, l.toldEpoch, l.toldFailure, l.toldGoodbye = len(p.departures), true, p.failure != nil, p.leaving
	l.beatDue, l.farewellDue = false, pb.Farewell_FAREWELL_UNSPECIFIED
	return f
}

// heedLocked takes in mail first, then the failure, which explains the departures.
func (p *Plane) heedLocked(l *link, f *pb.Frame) {
	for _, parcel := range f.GetParcels() {
		p.unpackLocked(l, parcel)
	}
	if f.GetFailure() != nil {
		p.hearVerdictLocked(Verdict{p.cfg.decodeCause(f.GetFailure(), l.peer), f.GetFinal()})
	}
	known := len(p.departures)
	for _, d := range f.GetDepartures() {
		switch {
		case p.standing[l.peer] == lost: // it has said so itself
		case !p.cfg.isRank(d.GetRank()):
			p.failLocked(Cause{Broken, l.peer, "it reported a rank outside the job"})
		case d.GetLost() || d.GetRank() != int64(p.cfg.Rank):
			p.recordLocked(d)
		}
	}
	if len(p.departures) > known {
		p.floodLocked()
	}
}

// hearLocked takes in a frame.
func (p *Plane) hearLocked(l *link, f *pb.Frame) {
	p.requiteLocked(l, f)
	l.missed = 0
	p.echoes[l.peer] = max(p.echoes[l.peer], f.GetEcho())
	if f.GetPauses() != l.pauses {
		l.pauses, l.beatDue = f.GetPauses(), true
		nudge(l.wake)
	}
	if !l.heard {
		l.heard = true
		p.changedLocked()
	}
	if p.standing[l.peer] != lost {
		p.heedLocked(l, f)
	}
	if f.GetGoodbye() {
		l.farewellDue = pb.Farewell_FAREWELL_STAYING
		if p.leaving {
			l.farewellDue = pb.Farewell_FAREWELL_LEAVING
		}
		nudge(l.wake)
	}
	if p.leaving && f.GetFarewell() != pb.Farewell_FAREWELL_UNSPECIFIED {
		l.seenOff = true
		p.relieved = p.relieved || f.GetFarewell() == pb.Farewell_FAREWELL_STAYING
		p.changedLocked()
	}
}

// linkEnded judges the end of a link. A rank that leaves says so on every link first,
// but only the dialling side is sure to read it: gRPC drops what a server has not yet
// read when the connection closes. Every rank is dialled by the one before it.
func (p *Plane) linkEnded(l *link, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.links, l)
	l.returnParcels()
	if l.heard || isRefusal(err) || isHangUp(err) {
		p.severLocked(l.peer)
	}
	const broke = "its connection broke"
	switch {
	case !l.heard:
		p.doubtLocked(l.peer, "cannot connect: "+err.Error())
	case p.dialled[l.peer] == l:
		p.accuseLocked(l.peer, broke)
	default:
		p.doubtLocked(l.peer, broke)
	}
	p.confirmExitLocked(l.peer)
	p.changedLocked()
}
