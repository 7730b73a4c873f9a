package engine

import (
	"context"

	"github.com/goccl/goccl/internal/spin"
	"github.com/goccl/goccl/kernels"
	"github.com/goccl/goccl/plan"
)

// HostTransfer is a Transfer with its buffers.
type HostTransfer struct {
	Transfer
	Dst, Src []byte
}

type hostTransfers struct {
	duplexes duplexes[hostPeer]
	lines    []*[2]hostLine // by peer and direction
	active   []*hostLine
	stalls   hostStalls
}

// hostLine does the transfers of one link, in order.
type hostLine struct {
	route   *HostRoute
	peer    int
	queue   []*HostTransfer // into the caller's list
	next    int
	call    HostCall
	overNIC bool
	count   uint64 // of transfers over a NIC, which knows buffers by their tags
}

// Summoned connects to a peer that has a transfer to make. Any goroutine may call it.
func (h *Host) Summoned(peer int) { h.transfers.duplexes.start(peer, false) }

// ConnectTransfers makes the links for transfers with every peer.
func (h *Host) ConnectTransfers(ctx context.Context) error {
	list := make([]HostTransfer, h.Size)
	for peer := range list {
		list[peer].Peer = peer
	}
	return h.connectTransfers(ctx, list)
}

func (h *Host) connectTransfers(ctx context.Context, list []HostTransfer) error {
	t := &h.transfers
	if t.lines == nil {
		t.lines = make([]*[2]hostLine, h.Size)
		t.stalls.allocate(h.Size)
	}
	missing := func(x *HostTransfer) bool { return x.Peer != h.Self && t.lines[x.Peer] == nil }
	for i := range list {
		if missing(&list[i]) {
			t.duplexes.start(list[i].Peer, true)
		}
	}
	for i := range list {
		x := &list[i]
		if !missing(x) {
			continue
		}
		links, err := t.duplexes.await(ctx, x.Peer)
		if err != nil {
			return err
		}
		// A queue in memory is fastest where it carries both directions. Only the
		// offers of the two need to be kept apart.
		if upward, downward := links[word(h.Self < x.Peer)], links[word(h.Self > x.Peer)]; upward.mapper != nil && downward.mapper != nil {
			downward.link = upward.link
		}
		lines := new([2]hostLine)
		for direction, p := range []*plan.Plan{inbound: plan.Recv(x.Peer), outbound: plan.Send(x.Peer)} {
			overNIC := links[direction].nic != nil
			if overNIC {
				p = pushPlan(direction, x.Peer)
			}
			lines[direction] = hostLine{peer: x.Peer, overNIC: overNIC, route: h.newRoute(p, func(int) *hostPeer { return links[direction] })}
			lines[direction].route.transfers = t
		}
		t.lines[x.Peer] = lines
	}
	return nil
}

// Transfer does transfers side by side: none waits for another, except for an
// earlier one with the same peer and direction. It promises what Run does.
func (h *Host) Transfer(ctx context.Context, list []HostTransfer) error {
	if err := h.connectTransfers(ctx, list); err != nil {
		return err
	}
	t := &h.transfers
	for i := range list {
		if x := &list[i]; x.Peer != h.Self {
			t.stalls.begin(&x.Transfer)
			line := &t.lines[x.Peer][x.direction()]
			if line.queue = append(line.queue, x); len(line.queue) == 1 {
				t.active = append(t.active, line)
				line.start(ctx)
			}
		}
	}
	err := h.drive(ctx, list)
	t.stalls.end()
	for _, line := range t.active {
		line.route.revoke()
	}
	for _, line := range t.active {
		err = line.route.finish(err)
		line.reset()
	}
	t.active = t.active[:0]
	return err
}

// drive leaves lines in active only if it fails.
func (h *Host) drive(ctx context.Context, list []HostTransfer) error {
	t := &h.transfers
	// Our own copies come after a first turn, which sets the peers going.
	copied := false
	for b := (spin.Backoff{Crowd: h.Crowd}); len(t.active) > 0 || !copied; {
		moved := false
		for i := 0; i < len(t.active); i++ {
			line := t.active[i]
			before, next := line.route.progress, line.next
			err := line.resume(ctx, len(t.active) > 1 || !copied)
			if err == nil {
				last := len(t.active) - 1
				t.active[i], t.active, i = t.active[last], t.active[:last], i-1
			} else if !blocked(err) {
				return err
			}
			moved = moved || err == nil || line.route.progress != before || line.next != next
		}
		for i := 0; i < len(list) && !copied; i++ {
			if x := &list[i]; x.Peer == h.Self {
				kernels.Copy([][]byte{x.Dst}, x.Src, len(x.Src)/streamBytes)
			}
		}
		if copied = true; moved || len(t.active) == 0 {
			b = spin.Backoff{Crowd: h.Crowd}
		} else if err := h.ended(ctx); err != nil {
			return err
		} else if b.Pause(); b.Waited > spin.Nap {
			peer := t.active[int(b.Waited/spin.Nap)%len(t.active)].peer
			if err := h.orphaned(peer, b.Waited); err != nil {
				return err
			}
			h.Awaited.Store(int64(peer))
			t.stalled(b.Waited)
		}
	}
	return nil
}

func (l *hostLine) start(ctx context.Context) {
	x := l.queue[l.next]
	if l.call.Tag != x.Tag || l.call.Shape.Count != x.Shape.Count {
		l.call = l.route.Prepare(x.Call)
	}
	if l.overNIC {
		l.count++
	}
	l.route.start(ctx, &l.call, x.Tag+l.count*golden, x.Dst, x.Src)
	l.route.expose(x.Dst)
}

// resume returns nil once the line has done all its transfers.
func (l *hostLine) resume(ctx context.Context, polling bool) error {
	for l.route.polling = polling; ; l.start(ctx) {
		if l.route.followed = l.next+1 < len(l.queue) && !l.overNIC; l.route.followed {
			l.route.hold()
		}
		if err := l.route.resume(&l.call); err != nil {
			return err
		}
		if l.next++; l.next == len(l.queue) {
			l.reset()
			return l.route.finish(nil)
		}
	}
}

func (l *hostLine) reset() {
	l.queue, l.next = l.queue[:0], 0
}
