package control

import (
	"fmt"
	"maps"
	"slices"
	"time"
)

// maintain is the plane's one timekeeper. It also runs Failed and Left, in order.
func (p *Plane) maintain() {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		last := p.alive.Err() != nil
		p.mu.Lock()
		if !last {
			timer.Reset(time.Until(p.tendLocked(time.Now())))
		}
		notices, changed := p.notices, p.changed
		p.notices = nil
		p.mu.Unlock()
		for _, callback := range notices {
			callback()
		}
		if last {
			return
		}
		select {
		case <-timer.C:
		case <-changed:
		case <-p.alive.Done():
		}
	}
}

// tendLocked does what is due, and returns when to come back.
func (p *Plane) tendLocked(now time.Time) time.Time {
	p.notePauseLocked(now)
	if now.Sub(p.lastBeat) >= p.cfg.beat() {
		p.lastBeat = now
		p.beatLocked()
		p.scoutLocked()
	}
	if !p.repairAt.IsZero() && !now.Before(p.repairAt) {
		p.repairLocked()
	}
	if len(p.doubts) > 0 && !now.Before(p.verdictAt) {
		p.settleDoubtsLocked()
	}
	next := p.lastBeat.Add(p.cfg.beat())
	if !p.repairAt.IsZero() && p.repairAt.Before(next) {
		next = p.repairAt
	}
	if len(p.doubts) > 0 && p.verdictAt.Before(next) {
		next = p.verdictAt
	}
	return next
}

func (p *Plane) beatLocked() {
	for l := range p.links {
		l.beatDue = true
		nudge(l.wake)
		if l.missed++; l.missed != beatsPerSilence+1 {
			continue
		}
		// The link stays open, so that a peer that wakes reads what became of it.
		text := fmt.Sprintf("silent for %v", p.cfg.Silence)
		if !l.heard {
			text += fmt.Sprintf(" at %v", p.addrsOf(l.peer))
		}
		p.accuseLocked(l.peer, text)
		l.returnParcels()
	}
}

// notePauseLocked infers from an overdue beat that this process has stood still.
func (p *Plane) notePauseLocked(now time.Time) {
	if gap := now.Sub(p.lastBeat); gap > 2*p.cfg.beat() {
		p.pause, p.pauseEnded = gap, now
		p.pauses++
		p.postponeVerdictLocked()
	}
}

// recentPauseLocked returns the length of a pause whose effects may still be arriving.
func (p *Plane) recentPauseLocked() time.Duration {
	now := time.Now()
	p.notePauseLocked(now)
	if now.Sub(p.pauseEnded) > 2*p.doubtTime() {
		return 0
	}
	return p.pause
}

// accuseLocked declares a rank lost, unless this one is in no position to judge.
func (p *Plane) accuseLocked(rank int, text string) {
	if p.standing[rank].departed() {
		return
	}
	if p.leaving {
		p.doubtLocked(rank, text)
		return
	}
	if pause := p.recentPauseLocked(); pause > p.cfg.Silence && p.echoes[rank] != p.pauses {
		// It has not answered since, so it has probably given this rank up, and then exited.
		p.failLocked(Cause{Lost, p.cfg.Rank, fmt.Sprintf("it stood still for %v", pause.Round(time.Millisecond))})
	}
	news := p.accusationLocked(rank, text)
	p.failLocked(Cause{Lost, rank, news.GetText()})
	p.recordLocked(news)
	p.floodLocked()
}

// doubtLocked routes round a rank that seems gone. It may have left in good order, with
// the news still on its way or held by a rank that the repair will reach.
func (p *Plane) doubtLocked(rank int, text string) {
	if p.standing[rank] != present {
		return
	}
	p.standing[rank] = missing
	p.doubts[rank] = text
	p.repairWithinLocked(0)
	p.postponeVerdictLocked()
}

// doubtTime is longer than a leaver may take to hand over its news.
func (p *Plane) doubtTime() time.Duration {
	return p.cfg.closeLimit() + p.cfg.scaled(100*time.Millisecond, time.Millisecond)
}

func (p *Plane) postponeVerdictLocked() { p.verdictAt = time.Now().Add(p.doubtTime()) }

// settleDoubtsLocked declares lost the missing ranks that no news has explained.
func (p *Plane) settleDoubtsLocked() {
	next, accompanied := p.targetLocked(1)
	if l := p.dialled[next]; p.leaving || accompanied && (l == nil || !l.heard) {
		// The next rank may hold the news. If it never answers, its silence fails the job.
		p.postponeVerdictLocked()
		return
	}
	for _, rank := range slices.Sorted(maps.Keys(p.doubts)) {
		if pause := p.recentPauseLocked(); !accompanied && pause > 0 && pause <= p.cfg.Silence {
			// The last to leave had nobody awake to tell.
			p.failLocked(Cause{Closed, rank, fmt.Sprintf("it went while rank %d stood still", p.cfg.Rank)})
		}
		p.accuseLocked(rank, p.doubts[rank])
	}
}
