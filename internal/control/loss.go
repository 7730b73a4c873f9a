package control

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"syscall"
	"time"

	"github.com/goccl/goccl/internal/control/pb"
)

// A loss is for good. Nothing that a lost rank says is heeded, so one that wakes, or whose
// partition heals, cannot accuse those that went on. It is still told, and so learns its fate.

// Absence is why a rank is out of the job.
type Absence uint8

// The absences.
const (
	Silent   Absence = iota + 1 // it may be alive, out of reach
	Severed                     // its host ended or refused a connection, as it does for a dead process
	Finished                    // it left in good order
)

// Absences returns the ranks that will take no further part, and a channel that is closed
// when there may be more.
func (p *Plane) Absences() (map[int]Absence, <-chan struct{}) {
	p.mu.Lock()
	defer p.mu.Unlock()
	all := make(map[int]Absence, len(p.departures))
	for rank := range p.refused { // whether it died or left may take a while to settle
		all[rank] = Severed
	}
	for _, d := range p.departures {
		switch rank := int(d.GetRank()); {
		case !d.GetLost():
			all[rank] = Finished
		case d.GetSevered():
			all[rank] = Severed
		default:
			all[rank] = Silent
		}
	}
	return all, p.changed
}

// HasExited reports whether a rank's host refuses connections to it. A dying process may
// hold its listener for a moment, so only an answer or half of Silence shows the opposite.
func (p *Plane) HasExited(ctx context.Context, rank int) bool {
	ctx, cancel := context.WithTimeout(ctx, p.cfg.Silence/2)
	defer cancel()
	for {
		c, err := p.dialer.dial(ctx, p.endpointsOf(rank)[0], p.roster.GetMembers()[rank].GetName())
		if err == nil {
			c.close()
			return false
		}
		if isRefusal(err) || !sleep(ctx, 20*time.Millisecond) {
			return isRefusal(err)
		}
	}
}

// severLocked notes that a rank's host has ended or refused a connection.
func (p *Plane) severLocked(rank int) {
	if !p.standing[rank].departed() {
		p.severed[rank] = true
	}
}

// confirmExitLocked asks after a missing rank. Whether it died or left takes the longer to
// settle the larger the job is, and survivors need only know that it is gone.
func (p *Plane) confirmExitLocked(rank int) {
	if p.standing[rank] != missing || !p.severed[rank] || p.refused[rank] || p.closing {
		return
	}
	p.workers.Go(func() {
		if p.HasExited(p.alive, rank) {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.refused[rank] = true
			p.changedLocked()
		}
	})
}

// isRefusal judges a dial by the best address alone, at which the rank met rank 0. The
// others, such as a docker0's, may lead to another host, which refuses whatever its fate.
func isRefusal(err error) bool {
	if all, ok := err.(interface{ Unwrap() []error }); ok {
		err = all.Unwrap()[0]
	}
	return errors.Is(err, syscall.ECONNREFUSED)
}

// isHangUp reports whether a handshake was cut short from the other end.
func isHangUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

// Expel declares a rank lost on the word of this one, which may be that rank.
func (p *Plane) Expel(rank int, why string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.leaving || p.standing[rank].departed() {
		return
	}
	cause := Cause{Lost, rank, printable(why)}
	p.failLocked(cause)
	p.recordLocked(&pb.Departure{Rank: int64(rank), Lost: true, Text: cause.Text})
	p.floodLocked()
}

// Expelled returns why the job has given this rank up, if it is known to have.
func (p *Plane) Expelled() (Cause, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.standing[p.cfg.Rank] != lost {
		return Cause{}, false
	}
	return errors.AsType[Cause](context.Cause(p.member))
}

// accusationLocked is the news that this rank has found another lost.
func (p *Plane) accusationLocked(rank int, text string) *pb.Departure {
	text = printable(fmt.Sprintf("%s (seen from the job's rank %d)", text, p.cfg.Rank))
	return &pb.Departure{Rank: int64(rank), Lost: true, Severed: p.severed[rank], Text: text}
}

// lossLocked acts on a loss that has just been recorded.
func (p *Plane) lossLocked(d *pb.Departure) {
	cause := Cause{Lost, int(d.GetRank()), printable(d.GetText())}
	if cause.Rank == p.cfg.Rank {
		p.expel(cause)
	}
	for l := range p.links {
		if l.peer == cause.Rank {
			l.returnParcels()
		}
	}
	if p.cfg.Lost != nil {
		p.noticeLocked(func() { p.cfg.Lost(cause) })
	}
	if !d.GetSevered() && p.standing[p.cfg.Rank] != lost {
		p.hastenLocked()
	}
}

// requiteLocked handles a partition that heals when only one side has given the other up. If
// that side were believed, a single rank could put all others out. So the silence counts
// against it too, and the quorum decides. It runs before a frame resets l.missed.
func (p *Plane) requiteLocked(l *link, f *pb.Frame) {
	if l.heard && l.missed >= doomedBeats-1 {
		l.wary = time.Now().Add(p.cfg.Silence / 2)
	}
	accuses := func(d *pb.Departure) bool {
		return d.GetLost() && !d.GetSevered() && p.cfg.isRank(d.GetRank()) && !p.standing[d.GetRank()].departed()
	}
	if slices.ContainsFunc(f.GetDepartures(), accuses) && time.Now().Before(l.wary) {
		p.accuseLocked(l.peer, fmt.Sprintf("silent for nearly %v, and has given others up meanwhile", p.cfg.Silence))
	}
}

// Parting returns what a rank that has left passed to [Plane.CloseWith].
func (p *Plane) Parting(rank int) []byte {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.partings[rank]
}
