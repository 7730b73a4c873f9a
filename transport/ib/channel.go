package ib

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/bits"
	"strings"
	"sync"
	"time"
	"unsafe"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/internal/verbs"
	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/internal/bell"
)

// header is a note without its body.
type header struct {
	number uint32
	// The payload has size bytes, and lies at the same offset in the sender's outbox
	// and the receiver's inbox. It may travel in the note's body, or be aimed elsewhere.
	size          uint32
	at            uint64
	inBody, aimed bool

	// The rest is the link's own.
	kind                  uint16
	index                 uint32
	value, length, credit uint64
	exposed               uint64 // an address
	keys                  keys
}

const (
	headerBytes = int(unsafe.Sizeof(header{}))
	noteBytes   = 256
	bodyBytes   = noteBytes - headerBytes
)

type note struct {
	header
	body [bodyBytes]byte
}

func (n *note) address() uintptr { return uintptr(unsafe.Pointer(n)) }

func (n *note) packed() []byte {
	if !n.inBody {
		return nil
	}
	return n.body[:min(int(n.size), bodyBytes)]
}

// detour takes a payload from the caller's memory or the GPU's, or to the peer's caller's.
// Its keys are good only for the present rails.
type detour struct {
	source                 []byte
	onGPU                  cuda.Ptr   // or the source lies here,
	buffer                 *gpuBuffer // in this if it is the caller's
	target                 uint64     // if the note is aimed
	sourceKeys, targetKeys keys
}

// inbox is where the peer's payloads land.
type inbox struct {
	start    uintptr
	bytes    int
	register func(*nic) (*verbs.MR, error)
}

func hostInbox(mem []byte) inbox {
	return inbox{start: hostmem.Address(mem), bytes: len(mem), register: func(n *nic) (*verbs.MR, error) {
		return n.register(mem, verbs.LocalWrite|verbs.RemoteWrite)
	}}
}

// channel gives each note to the peer once, in order, and after its payload.
//
// It has no flow control of its own. The link's credits must keep the notes that the
// peer has yet to accept within the window, and their payloads as they are. So all
// that a failure can lose is still there to be sent again.
type channel struct {
	*Transport
	in  inbox
	out []byte
	gpu *gpuInbox // if in lies there
	// deliver gets each note, with the payload if that is not yet in place. The lock is held.
	deliver func(h *header, payload []byte) error

	pair            *transport.Pair // talks over the standby
	side            int             // in a pairing
	ours, theirs    offer
	stripes, spares []pairing
	// The keeper's: how often each pairing has broken, and the notes that both ends had
	// received at the last move.
	strikes map[pairing]int
	carried uint64

	control           []byte // holds the following
	probeIn, probeOut []byte
	notesIn, notesOut []note

	standby *standby
	bell    *bell.Bell
	life    context.Context
	end     context.CancelCauseFunc
	tasks   sync.WaitGroup

	mu      sync.Mutex // guards the rest, and the link's own state
	detours []detour
	// Notes count from 1. Those up to settled have reached the peer's NIC or our kernel,
	// and the sources of those up to returned are the caller's again.
	sent, shipped, settled, returned uint64
	received                         uint64
	lent, landed                     uint64 // messages that left or arrived without a copy
	rails                            *rails // nil during a move, on the socket, and at the end
	moves                            uint32
	err                              error // final; no note arrives after it
	closeErr                         error
}

// errLeft ends a channel whose peer has closed it, and so needs nothing more.
var errLeft = errors.New("the peer has closed the link")

// open connects a channel whose first fields are set. After an error there is nothing to close.
func (c *channel) open(ctx context.Context, p *transport.Pair, ours offer, window int) (err error) {
	if err := cmp.Or(verbs.Load(), c.checkLimit()); err != nil {
		return err
	}
	conn, err := p.PlainTCP(ctx)
	if err != nil {
		return err
	}
	c.life, c.end = context.WithCancelCause(context.Background())
	c.standby = newStandby(conn, c)
	c.pair, c.ours, c.strikes = &transport.Pair{Rank: p.Rank, Peer: p.Peer, Post: c.standby, Forsaken: p.Forsaken}, ours, map[pairing]int{}
	c.ours.QPs = c.config.RDMA.QPs
	defer func() {
		if err != nil {
			err = errors.Join(err, c.close())
		}
	}()
	if err := c.allocate(1 << bits.Len(uint(window-1))); err != nil {
		return err
	}
	c.tasks.Go(func() { c.end(c.standby.read()) })
	if c.theirs, err = c.pair.Swap(ctx, c.ours); err != nil {
		return err
	}
	if c.stripes, c.spares = pairings(c.ours, c.theirs); !p.Leads() {
		c.side = 1
		c.stripes, c.spares = pairings(c.theirs, c.ours)
	}
	if len(c.stripes)+len(c.spares) == 0 {
		return errors.New("one end has only InfiniBand, and the other only RoCE")
	}
	found, failures := c.findRails(ctx)
	if len(found) == 0 {
		return cmp.Or(ctx.Err(), errors.New(strings.Join(failures, "; ")))
	}
	c.rails = newRails(found, len(c.notesIn), c.config.RDMA)
	c.log.Info(fmt.Sprintf("%d -> %d runs on %v", p.Rank, p.Peer, c.rails), "writes", "into "+place(c.gpu != nil), "reads", "from "+place(c.gpu != nil && c.gpu.outbox != 0))
	if len(failures) > 0 && c.strict() {
		return fmt.Errorf("%w to %v: %s", transport.ErrStrict, c.rails, strings.Join(failures, "; "))
	}
	if len(failures) > 0 && p.Leads() {
		c.warn(fmt.Sprintf("ranks %d and %d cannot use all their nearest NICs, and run on %v", p.Rank, p.Peer, c.rails),
			slog.String("cause", strings.Join(failures, "; ")))
	}
	c.tasks.Go(c.keep)
	return nil
}

func (c *channel) strict() bool { return c.ours.Strict || c.theirs.Strict }

func place(onGPU bool) string {
	if onGPU {
		return "the GPU"
	}
	return "host memory"
}

func (c *channel) allocate(window int) (err error) {
	if c.control, err = hostmem.Private(2 * (probeBytes + window*noteBytes)); err != nil {
		return err
	}
	notes := hostmem.As[note](c.control[2*probeBytes:])
	c.probeIn, c.probeOut = c.control[:probeBytes], c.control[probeBytes:][:probeBytes]
	c.notesIn, c.notesOut, c.detours = notes[:window], notes[window:], make([]detour, window)
	c.bell, err = bell.New()
	return err
}

func (c *channel) slot(number uint64) int { return int(number) & (len(c.detours) - 1) }

// The methods from here to sleep need the lock.

// queue adds a note, for ship to send.
func (c *channel) queue(h header, d detour) {
	c.sent++
	n := &c.notesOut[c.slot(c.sent)]
	n.header, c.detours[c.slot(c.sent)] = h, d
	n.number = uint32(c.sent)
	copy(n.packed(), c.out[h.at:])
}

// fetch copies a payload that lies on the GPU to the outbox, for want of a NIC that reaches it.
func (c *channel) fetch(number uint64) bool {
	n, d := &c.notesOut[c.slot(number)], &c.detours[c.slot(number)]
	if d.onGPU == 0 {
		return true
	}
	if err := c.gpu.device.Read(c.out[n.at:][:n.size], d.onGPU, c.gpu.stream); err != nil {
		c.err = cmp.Or(c.err, err)
		c.end(c.err)
		return false
	}
	d.onGPU, d.buffer = 0, nil
	return true
}

func (c *channel) ship() {
	if c.rails != nil {
		c.rails.ship(c)
	} else {
		c.standby.nudge()
	}
}

// poll reports whether anything has happened.
func (c *channel) poll() bool { return c.rails != nil && c.rails.poll(c) }

func (c *channel) accept(h *header, payload []byte) {
	if c.err != nil {
		return
	}
	c.received++
	if h.number != uint32(c.received) || h.at > uint64(c.in.bytes) || uint64(h.size) > uint64(c.in.bytes)-h.at {
		c.err = fmt.Errorf("note %d, of %d bytes at %d, came in place of note %d", h.number, h.size, h.at, c.received)
	} else {
		c.err = c.deliver(h, payload)
	}
	if c.err != nil {
		c.end(c.err)
	}
}

// reached reports whether the notes up to number need nothing more from us.
func (c *channel) reached(number uint64) (bool, error) {
	if c.settled < number {
		c.poll()
	}
	if c.settled >= number || errors.Is(c.err, errLeft) {
		return true, nil
	}
	return false, c.err
}

// sleep returns when something may have happened, or after limit; at once if ready.
// It lets go of the lock meanwhile.
func (c *channel) sleep(limit time.Duration, ready func() bool) {
	c.bell.Reset()
	if c.rails != nil {
		c.rails.arm()
	}
	if c.poll() || ready() {
		return
	}
	if c.rails != nil && c.settled < c.sent {
		limit = min(limit, watchEvery)
	}
	c.mu.Unlock()
	c.bell.Wait(limit)
	c.mu.Lock()
	if !c.poll() && c.rails != nil {
		c.rails.watch()
	}
}

// stop ends all traffic, and returns when no NIC or goroutine touches memory any more.
func (c *channel) stop() {
	c.end(errors.New("the link is closed"))
	c.standby.conn.Close()
	c.tasks.Wait()
}

func (c *channel) logClosed(sent, received uint64) {
	c.log.Debug(fmt.Sprintf("%d -> %d is closed", c.pair.Rank, c.pair.Peer), "sent", sent, "lent", c.lent, "received", received, "landed", c.landed)
}

func (c *channel) close() error {
	c.stop()
	err := c.closeErr
	if c.bell != nil {
		err = errors.Join(err, c.bell.Close())
	}
	if c.control != nil {
		err = errors.Join(err, hostmem.Unmap(c.control))
	}
	return err
}
