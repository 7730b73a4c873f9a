package control

import (
	"context"
	"time"

	"github.com/goccl/goccl/internal/control/pb"
)

const (
	// closeTime bounds all of Close's waiting on peers, in a small job.
	closeTime = 400 * time.Millisecond
	// flushTime is the part of it that Sends still under way may take.
	flushTime = 150 * time.Millisecond
)

func (c *Config) closeLimit() time.Duration { return c.scaled(closeTime, 4*time.Millisecond) }

// Close flushes a pending abort and any Sends under way, tells all ranks that this one
// left after that many calls, and releases everything. It takes a few milliseconds, or
// closeLimit if peers do not answer, which is not an error. Further calls do nothing.
func (p *Plane) Close(calls uint64) error { return p.CloseWith(calls, nil) }

// CloseWith is Close with a few bytes for every other rank's [Plane.Parting].
func (p *Plane) CloseWith(calls uint64, parting []byte) error {
	p.stopOnce.Do(func() {
		if p.roster != nil {
			p.leave(&pb.Departure{Rank: int64(p.cfg.Rank), Calls: calls, Parting: parting})
		}
		p.shutDown()
		p.stopOperations()
		p.dialer.sockets.closeAll()
		if p.server != nil {
			p.server.stop()
		}
		if p.workers.Wait(); p.unstake != nil {
			p.unstake()
		}
	})
	return nil
}

func (p *Plane) closedError() Cause { return Cause{Closed, p.cfg.Rank, "its control plane is closed"} }

func (p *Plane) stopOperations() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sicken(p.closedError())
	p.expel(p.closedError())
	for _, peer := range p.peers {
		peer.depart(p.closedError())
	}
}

func (p *Plane) leave(news *pb.Departure) {
	ctx, cancel := context.WithTimeout(context.Background(), p.cfg.closeLimit())
	defer cancel()
	flush, cancelFlush := context.WithTimeout(ctx, flushTime)
	defer cancelFlush()

	p.mu.Lock()
	p.closing = true
	p.mu.Unlock()
	p.await(flush, func() bool { return p.sending == 0 })

	p.mu.Lock()
	p.leaving = true
	p.departures = append(p.departures, news)
	p.floodLocked()
	p.mu.Unlock()
	p.await(ctx, p.mayGoLocked)
}

// mayGoLocked reports whether every neighbour has heard the goodbye, and this rank's
// news is safe: held by a rank that stays, or of use to nobody. Until then the overlay
// keeps repairing itself, which finds such a rank even when all neighbours leave too.
func (p *Plane) mayGoLocked() bool {
	for l := range p.links {
		if l.heard && !l.seenOff && p.standing[l.peer] == present {
			return false
		}
	}
	_, accompanied := p.targetLocked(1)
	return p.relieved || !accompanied || p.standing[p.cfg.Rank] == lost
}
