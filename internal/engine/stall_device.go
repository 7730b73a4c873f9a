package engine

import (
	"slices"

	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
)

// deviceStalls keeps the transfers that are queued. The host cannot see a kernel wait, so
// it works out what each must wait for. A link's counts are of rounds. It is guarded by Device.mu.
type deviceStalls struct {
	lines  map[lineKey]lineCount
	queued []queuedLine // from first, in the order of their launches
	first  int
	beat   uint64
	// replayed says that a graph has transfers, whose replays nobody counts.
	replayed bool
}

type lineKey struct{ peer, direction int }

// lineCount is the rounds of all transfers so far, and of those before the last.
type lineCount struct{ rounds, beforeLast uint64 }

// queuedLine is one line's part in a launch.
type queuedLine struct {
	lineKey
	launch uint32 // its target
	held   bool
	after  uint64
	// The line's count before and after it, and the peer's without which it cannot end.
	from, to, needs uint64
}

// noteTransfers comes before the launch of a sorted list.
func (d *Device) noteTransfers(list []DeviceTransfer, launch uint32) {
	d.mu.Lock()
	defer d.mu.Unlock()
	s := &d.transfers.stalls
	if s.replayed = s.replayed || d.capturing; s.replayed {
		return
	}
	if s.lines == nil {
		s.lines = map[lineKey]lineCount{}
	}
	if queued := d.queuedLocked(); s.first >= len(queued) {
		s.queued, s.first = append(s.queued[:0], queued...), 0
	}
	for i := range list {
		x := &list[i]
		if x.Peer == d.Self {
			continue
		}
		key := lineKey{x.Peer, x.direction()}
		old := s.lines[key]
		now := lineCount{old.rounds + x.call.args.Rounds, old.rounds}
		s.lines[key] = now
		if i == 0 || x.line != list[i-1].line {
			s.queued = append(s.queued, queuedLine{lineKey: key, launch: launch, held: d.blocking, after: x.After, from: old.rounds})
		}
		needs := now.rounds
		if x.Send {
			needs -= min(needs, plan.Depth)
		}
		switch {
		case x.call.args.Flags&gpu.Expose != 0: // the peer's offer
			needs = max(needs, old.rounds+1)
		case d.Gated && old.rounds > 0: // the first gate, which the last transfer took too
			needs = max(needs, old.beforeLast+1)
		}
		q := &s.queued[len(s.queued)-1]
		q.to, q.needs = now.rounds, max(q.needs, needs)
	}
}

func (d *Device) queuedLocked() []queuedLine {
	s := &d.transfers.stalls
	if d.closed || s.replayed {
		return nil
	}
	for s.first < len(s.queued) && d.reached(s.queued[s.first].launch) {
		s.first++
	}
	return s.queued[s.first:]
}

// Stall returns the first launch of transfers that has not ended, or nil. Any goroutine may call it.
func (d *Device) Stall() *Stall {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.stallLocked(d.queuedLocked())
}

func (d *Device) stallLocked(queued []queuedLine) *Stall {
	if len(queued) == 0 {
		return nil
	}
	d.transfers.stalls.beat++
	head := queued[0]
	stall := &Stall{ID: uint64(head.launch), Beat: d.transfers.stalls.beat, After: head.after, Device: true, Held: head.held}
	for _, q := range queued {
		if q.launch != head.launch {
			break
		}
		if q.needs > 0 {
			stall.Needs = append(stall.Needs, Need{Peer: q.peer, Send: q.direction == outbound, Device: true, Count: q.needs})
		}
	}
	return stall.thin()
}

// Outlook answers a peer's need, on a rank that has begun so many collectives. Any goroutine may call it.
func (d *Device) Outlook(peer int, n Need, calls uint64) Outlook {
	d.mu.Lock()
	defer d.mu.Unlock()
	s, key, queued := &d.transfers.stalls, lineKey{peer, n.theirDirection()}, d.queuedLocked()
	o := Outlook{Made: s.replayed || s.lines[key].rounds >= n.Count, After: calls}
	at := slices.IndexFunc(queued, func(q queuedLine) bool { return q.lineKey == key && q.from < n.Count && n.Count <= q.to })
	switch {
	case at >= 0:
		o.After = queued[at].after
	case o.Made:
		return Outlook{Made: true}
	}
	if at < 0 || queued[at].launch != queued[0].launch {
		o.Stall = d.stallLocked(queued)
	}
	if d.Captured() { // a collective that went into a graph holds nothing up
		o.After = 0
	}
	return o
}
