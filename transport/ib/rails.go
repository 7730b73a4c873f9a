package ib

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/internal/verbs"
)

const (
	// A note takes at most two requests of a lane.
	laneNotes = 32
	sendDepth = 2 * laneNotes
	// A sender that outruns these waits in its NIC.
	receiveDepth = 128
	receiveBatch = 16

	// A payload is cut into at most maxParts parts, of at least partBytes.
	partBytes = 32 << 10
	maxParts  = 16
	// pageBytes keeps the cuts out of the words that a kernel polls.
	pageBytes = 4096

	// watchEvery is how often a wait looks for a dead port or a stalled lane.
	watchEvery = 100 * time.Millisecond
)

// peerMemory is where a rail writes.
type peerMemory struct {
	Probe, Notes, Inbox  uint64
	ControlKey, InboxKey uint32
}

// rail joins one of our ports to one of the peer's.
type rail struct {
	pairing
	port, peerPort   port
	path             verbs.Path
	peer             peerMemory
	nic              *nic
	cq               *verbs.CQ
	control, in, out *verbs.MR
	lanes            []*lane
	loop             *loopback // if the inbox is on a GPU
	index            int       // in rails.all
}

func (r *rail) String() string { return fmt.Sprintf("%v to %v", r.port, r.peerPort) }

// close takes a rail at any stage of being laid.
func (r *rail) close() (err error) {
	for _, l := range r.lanes {
		err = errors.Join(err, l.Close())
	}
	if r.loop != nil {
		err = errors.Join(err, r.loop.close())
	}
	for _, mr := range []*verbs.MR{r.control, r.in, r.out} {
		if mr != nil {
			err = errors.Join(err, mr.Close())
		}
	}
	if r.cq != nil {
		err = errors.Join(err, r.cq.Close())
	}
	if r.nic != nil {
		err = errors.Join(err, r.nic.release())
	}
	return err
}

// lane is a queue pair.
type lane struct {
	*verbs.QP
	rail *rail
	// open lists the notes that have a part here which the peer's NIC has yet to acknowledge.
	open  []uint64
	spent int // receives
	// watched has been the first of open since then.
	watched uint64
	since   time.Time
}

// keys are the keys of some memory on each rail.
type keys [maxRails]uint32

// rails carry a channel until one of them fails. The channel's lock guards them.
type rails struct {
	all      []*rail
	lanes    []*lane // the rails take turns
	nextLane int
	// missing counts, by note, the parts yet to arrive: 0 before the first, -1 after the last.
	missing []int8

	patience  time.Duration // with a stalled lane; 0 is for ever
	idlePolls int
	lively    bool // something has completed since watchedAt
	watchedAt time.Time

	fault  error
	blamed *rail
	failed chan struct{} // closed at the fault
}

func newRails(all []*rail, window int, s config.RDMA) *rails {
	rs := &rails{all: all, missing: make([]int8, window), failed: make(chan struct{}), watchedAt: time.Now()}
	for i := range all[0].lanes {
		for index, r := range all {
			r.index, r.lanes[i].open = index, make([]uint64, 0, laneNotes)
			rs.lanes = append(rs.lanes, r.lanes[i])
		}
	}
	// Not every device gives up when its retries are spent.
	if s.Timeout > 0 {
		rs.patience = max(time.Second, 4096*time.Nanosecond<<s.Timeout*time.Duration(s.Retries+1))
	}
	return rs
}

func (rs *rails) String() string {
	var names []string
	for _, r := range rs.all {
		names = append(names, fmt.Sprintf("%v (GID %d, MTU %d, %d QPs)", r, r.path.GIDIndex, r.path.MTU, len(r.lanes)))
	}
	return strings.Join(names, ", ")
}

// check notes the first error, for the channel's keeper to act on.
func (rs *rails) check(r *rail, err error) {
	if err != nil && rs.fault == nil {
		rs.fault, rs.blamed = fmt.Errorf("%v: %w", r, err), r
		close(rs.failed)
	}
}

// keys returns those of some memory, if there are rails and each has it registered.
func (rs *rails) keys(on func(*nic) *verbs.MR) (local, remote keys, ok bool) {
	if rs == nil {
		return local, remote, false
	}
	for i, r := range rs.all {
		mr := on(r.nic)
		if mr == nil {
			return local, remote, false
		}
		local[i], remote[i] = mr.LocalKey, mr.RemoteKey
	}
	return local, remote, true
}

// ship hands the NICs as many of the channel's waiting notes as they have room for.
func (rs *rails) ship(c *channel) {
	if c.shipped == c.sent || rs.fault != nil {
		return
	}
	for c.shipped < c.sent && rs.add(c, c.shipped+1) {
		c.shipped++
	}
	for _, l := range rs.lanes {
		rs.check(l.rail, l.Post())
	}
}

// add cuts a note's payload into parts, each for a lane. The note follows the first
// part, and every lane's last write tells the peer how many there are.
func (rs *rails) add(c *channel, number uint64) bool {
	slot := c.slot(number)
	n, d := &c.notesOut[slot], &c.detours[slot]
	size := int(n.size) - len(n.packed())
	parts := max(1, min(size/partBytes, len(rs.lanes), maxParts))
	laneOf := func(part int) *lane { return rs.lanes[(rs.nextLane+part)%len(rs.lanes)] }
	for part := range parts {
		if len(laneOf(part).open) == laneNotes {
			return false
		}
	}
	if d.buffer != nil {
		var ok bool
		if d.sourceKeys, _, ok = rs.keys(d.buffer.on); !ok && !c.fetch(number) {
			return false
		}
	}
	word, stride := uint32(number)<<8|uint32(parts), size/parts&^(pageBytes-1)
	for part := range parts {
		l, from := laneOf(part), part*stride
		r := l.rail
		w := verbs.Work{
			Op: verbs.WriteAndTell, ID: number, Word: word, Bytes: stride,
			Local: hostmem.Address(c.out) + uintptr(n.at), LocalKey: r.out.LocalKey, Remote: r.peer.Inbox + n.at, RemoteKey: r.peer.InboxKey,
		}
		if part == parts-1 {
			w.Bytes = size - from
		}
		switch {
		case d.source != nil:
			w.Local, w.LocalKey = hostmem.Address(d.source), d.sourceKeys[r.index]
		case d.buffer != nil:
			w.Local, w.LocalKey, w.OnGPU = uintptr(d.onGPU), d.sourceKeys[r.index], true
		case d.onGPU != 0: // the outbox there is registered with the inbox
			w.Local, w.LocalKey, w.OnGPU = uintptr(d.onGPU), r.in.LocalKey, true
		}
		if n.aimed {
			w.Remote, w.RemoteKey = d.target, d.targetKeys[r.index]
		}
		if w.Local, w.Remote = w.Local+uintptr(from), w.Remote+uint64(from); part == 0 {
			if w.Op = verbs.Write; size > 0 {
				l.Add(w)
			}
			w.Op, w.Local, w.Bytes, w.LocalKey = verbs.WriteAndTell, n.address(), headerBytes+len(n.packed()), r.control.LocalKey
			w.Remote, w.RemoteKey, w.OnGPU = r.peer.Notes+uint64(slot*noteBytes), r.peer.ControlKey, false
		}
		l.Add(w)
		l.open = append(l.open, number)
	}
	if size > 0 {
		rs.nextLane = (rs.nextLane + parts) % len(rs.lanes)
	}
	return true
}

// reap reads all completions, and reports whether there were any.
func (rs *rails) reap() (some bool) {
	for _, r := range rs.all {
		for more := true; more; {
			batch, again, err := r.cq.Poll()
			rs.check(r, err)
			for i := range batch {
				rs.complete(r, &batch[i])
			}
			more, some = again, some || len(batch) > 0
		}
	}
	return some
}

func (rs *rails) complete(r *rail, done *verbs.Completion) {
	at := slices.IndexFunc(r.lanes, func(l *lane) bool { return l.Name.Number == done.QP })
	if at < 0 { // a probe that was not kept
		return
	}
	l := r.lanes[at]
	if err := done.Err(); err != nil {
		rs.check(r, err)
	} else if !done.Told() {
		l.open = slices.DeleteFunc(l.open, func(number uint64) bool { return number <= done.ID })
	} else {
		missing := &rs.missing[int(done.Word>>8)&(len(rs.missing)-1)]
		if *missing == 0 {
			*missing = int8(done.Word)
		}
		if *missing--; *missing == 0 {
			*missing = -1
		}
		if l.spent++; l.spent == receiveBatch {
			rs.check(r, l.Expect(receiveBatch))
			l.spent = 0
		}
	}
}

// poll delivers the notes that are whole, in order, and ships those that wait.
// It reports whether anything has happened.
func (rs *rails) poll(c *channel) bool {
	if !rs.reap() {
		if rs.idlePolls++; rs.idlePolls%16 == 0 {
			rs.watch()
		}
		return false
	}
	rs.lively = true
	for slot := c.slot(c.received + 1); rs.missing[slot] < 0; slot = c.slot(c.received + 1) {
		rs.missing[slot] = 0
		c.accept(&c.notesIn[slot].header, c.notesIn[slot].packed())
	}
	c.settled = c.shipped
	for _, l := range rs.lanes {
		if len(l.open) > 0 {
			c.settled = min(c.settled, l.open[0]-1)
		}
	}
	rs.ship(c)
	return true
}

// watch finds a dead port at once, where the NIC would first spend its retries.
func (rs *rails) watch() {
	now := time.Now()
	if now.Sub(rs.watchedAt) < watchEvery {
		return
	}
	for _, l := range rs.lanes {
		if len(l.open) == 0 {
			continue
		} else if l.open[0] != l.watched {
			l.watched, l.since = l.open[0], now
		} else if waited := now.Sub(l.since); rs.patience > 0 && waited > rs.patience {
			rs.check(l.rail, fmt.Errorf("no acknowledgement for %v", waited.Round(watchEvery)))
		}
	}
	for i := 0; i < len(rs.all) && !rs.lively; i++ {
		r := rs.all[i]
		state, err := r.nic.Port(r.port.Number)
		if err == nil && !state.Active {
			err = errors.New("the port is down")
		}
		rs.check(r, err)
	}
	rs.watchedAt, rs.lively = now, false
}

func (rs *rails) arm() {
	for _, r := range rs.all {
		rs.check(r, r.cq.Arm())
	}
}

// retire stops all traffic, delivers what has arrived until then, and frees the rails.
func (rs *rails) retire(c *channel) (err error) {
	if rs.fault == nil {
		rs.fault = errors.New("retired") // nothing more is shipped, and no rail is blamed
	}
	for _, l := range rs.lanes {
		_ = l.Halt() // a device that refuses has stopped already
	}
	rs.poll(c)
	for _, r := range rs.all {
		err = errors.Join(err, r.close())
	}
	return err
}
