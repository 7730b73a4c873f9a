package control

import (
	"context"
	"fmt"
	"maps"
)

// A host or a partition silences many ranks at once, and most of those are watched only by
// each other. Repair alone would find them one Silence after another. So a rank whose
// successors go quiet sends scouts on round the ring, as far as the first rank that answers,
// and all that stay silent are lost together.

// These count missed beats.
const (
	// quietBeats is two whole beats without a frame.
	quietBeats = 3
	// A scout takes over no more than this from the ranks before its own, which leaves half of Silence to answer.
	inheritedBeats = beatsPerSilence / 2
	// Of ranks that fall silent together, all have reached this when the first is found lost.
	doomedBeats = beatsPerSilence - 1
)

// The scouts that set out in one beat grow fourfold between these. Each costs a handshake,
// which a job that is merely overloaded can ill afford.
const fewestScouts, mostScouts = 4, 256

// scout is an attempt to reach a rank. It is guarded by Plane.mu.
type scout struct {
	missed   int
	answered bool
	recall   context.CancelFunc
}

// scoutLocked runs at each beat.
func (p *Plane) scoutLocked() {
	reach := p.dispatchScoutsLocked()
	maps.DeleteFunc(p.scouts, func(rank int, s *scout) bool {
		needless := p.standing[rank].departed() || (rank-p.cfg.Rank+p.cfg.Size)%p.cfg.Size > reach
		if needless {
			s.recall()
		}
		return needless
	})
	for rank, s := range p.scouts {
		if s.missed++; !s.answered && s.missed > beatsPerSilence {
			p.accuseLocked(rank, fmt.Sprintf("silent for %v, like the ranks before it", p.cfg.Silence))
		}
	}
}

// dispatchScoutsLocked returns how many places round the ring are this rank's to look into.
func (p *Plane) dispatchScoutsLocked() (reach int) {
	room, missed := min(fewestScouts+3*len(p.scouts), mostScouts), 0
	for places := 1; places < p.cfg.Size && room > 0; places++ {
		rank := p.after(places)
		switch l, s := p.dialled[rank], p.scouts[rank]; {
		case p.standing[rank] != present:
			continue
		case l != nil && l.missed < quietBeats && (l.heard || s == nil):
			return reach
		case l != nil && !l.heard && len(p.departures) == 0: // the job is still starting
			return reach
		case s != nil && s.answered:
			return places
		case s != nil:
			missed = max(missed, s.missed+1)
		case l != nil:
			missed = max(missed, l.missed)
		case missed == 0 || p.recentPauseLocked() > 0: // a link is about to be made, or this rank is in no position to judge
			return reach
		default:
			p.sendScoutLocked(rank, min(missed, inheritedBeats)-1)
			room--
		}
		reach = places
	}
	return reach
}

func (p *Plane) sendScoutLocked(rank, missed int) {
	ctx, recall := context.WithCancel(p.alive)
	s := &scout{missed: missed, recall: recall}
	p.scouts[rank] = s
	p.workers.Go(func() {
		for {
			c, err := p.dialRank(ctx, rank)
			if err == nil {
				c.close()
			}
			p.mu.Lock()
			if s.answered = err == nil; isRefusal(err) {
				p.severLocked(rank)
			}
			p.mu.Unlock()
			if err == nil || !sleep(ctx, p.cfg.beat()) {
				return
			}
		}
	})
}

// hastenLocked follows a loss by silence. Ranks beat out of step, so those that fell
// silent along with the lost one would otherwise keep the survivors waiting for two beats more.
func (p *Plane) hastenLocked() {
	text := fmt.Sprintf("silent for nearly %v, like a rank that is lost", p.cfg.Silence)
	for l := range p.links {
		if l.missed >= doomedBeats {
			p.accuseLocked(l.peer, text)
		}
	}
	for rank, s := range p.scouts {
		if !s.answered && s.missed >= doomedBeats {
			p.accuseLocked(rank, text)
		}
	}
}
