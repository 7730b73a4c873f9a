package control

import "cmp"

// Verdict is what a rank holds to be the first cause. Ranks may fail at the same time, so
// each passes on the best verdict that it has heard, and all come to hold the same one.
type Verdict struct {
	Cause
	// Final says that one rank has chosen for all, so no better verdict need be awaited.
	Final bool
}

// Revise takes other if that is better, and reports whether it was. Any verdict is better
// than the zero one. A loss explains most else, and Reason's order goes on in that spirit.
func (v *Verdict) Revise(other Verdict) bool {
	order := cmp.Or(cmp.Compare(other.Reason, v.Reason), cmp.Compare(other.Rank, v.Rank), cmp.Compare(other.Text, v.Text))
	if other.Reason == 0 || v.Reason != 0 && (v.Final || !other.Final && order >= 0) {
		return false
	}
	*v = other
	return true
}

// Verdict returns the best verdict so far, which is zero until the job fails.
func (p *Plane) Verdict() Verdict {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.verdict
}

// Decide is Abort with a final verdict. The ranks must know which of them may call it.
func (p *Plane) Decide(c Cause) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.hearVerdictLocked(Verdict{p.cfg.decodeCause(c.encode(), p.cfg.Rank), true})
}

// Departed reports whether a rank is known to have left or to be lost.
func (p *Plane) Departed(rank int) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.standing[rank].departed()
}

func (p *Plane) hearVerdictLocked(v Verdict) {
	p.failLocked(v.Cause)
	if p.verdict.Revise(v) {
		for l := range p.links {
			l.toldFailure = false
		}
		p.floodLocked()
		p.noteRevisionLocked()
	}
}

func (p *Plane) noteRevisionLocked() {
	if p.failure != nil && p.cfg.Revised != nil {
		p.noticeLocked(p.cfg.Revised)
	}
}
