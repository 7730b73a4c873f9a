package control

import (
	"time"

	"github.com/goccl/goccl/internal/control/pb"
)

// standing is what this rank knows of another.
type standing uint8

const (
	present standing = iota
	missing          // out of reach from here; news may yet explain it
	left             // closed in good order
	lost             // died or fell silent
)

func (s standing) departed() bool { return s == left || s == lost }

// Abort fails the job on every rank, without blocking. The first cause that a rank
// learns sticks. Send, Recv and Gather then end with it; Ask and Answer keep working.
func (p *Plane) Abort(c Cause) {
	c = p.cfg.decodeCause(c.encode(), p.cfg.Rank)
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.leaving {
		p.failLocked(c)
	}
}

func (p *Plane) failLocked(c Cause) {
	if c.Reason == Lost && c.Rank == p.cfg.Rank {
		defer p.floodLocked()
		defer p.recordLocked(&pb.Departure{Rank: int64(c.Rank), Lost: true, Text: c.Text})
	}
	if p.failure != nil {
		return
	}
	p.failure, p.verdict = &c, Verdict{Cause: c}
	p.floodLocked()
	p.sicken(c)
	if p.cfg.Failed != nil {
		p.noticeLocked(func() { p.cfg.Failed(c) })
	}
}

// recordLocked notes a departure, unless the rank's fate is known. The caller floods it.
func (p *Plane) recordLocked(d *pb.Departure) {
	rank := int(d.GetRank())
	if p.standing[rank].departed() {
		return
	}
	p.departures = append(p.departures, d)
	delete(p.doubts, rank)
	if d.GetLost() {
		p.standing[rank] = lost
		p.lossLocked(d)
	} else {
		if p.standing[rank] = left; len(d.GetParting()) > 0 {
			p.partings[rank] = d.GetParting()
		}
		if p.cfg.Left != nil {
			p.noticeLocked(func() { p.cfg.Left(rank, d.GetCalls()) })
		}
	}
	if peer := p.peers[rank]; peer != nil {
		peer.depart(p.departureLocked(rank))
	}
	// When a whole job closes, new links would only be torn down again.
	p.repairWithinLocked(p.cfg.scaled(20*time.Millisecond, 100*time.Microsecond))
	p.postponeVerdictLocked()
	p.noteRevisionLocked()
}

// departureLocked is the error for an operation that needs a departed rank.
func (p *Plane) departureLocked(rank int) Cause {
	if p.standing[rank] == left {
		return Cause{Closed, rank, "it has left the job"}
	}
	return Cause{Lost, rank, "it died or fell silent"}
}

// floodLocked has every link pass on the news.
func (p *Plane) floodLocked() {
	for l := range p.links {
		nudge(l.wake)
	}
	p.changedLocked()
}

// noticeLocked queues a callback. A rank that is leaving has no use for more.
func (p *Plane) noticeLocked(callback func()) {
	if !p.leaving {
		p.notices = append(p.notices, callback)
	}
}
