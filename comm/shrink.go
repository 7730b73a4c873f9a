package comm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/goccl/goccl/internal/control"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/internal/planner"
	"github.com/goccl/goccl/internal/scope"
)

var (
	// ErrMinority is Shrink's error on ranks that are too few to go on: those
	// that they cannot reach may be going on without them.
	ErrMinority = errors.New("goccl: too few ranks are within reach")
	// ErrExcluded is wrapped in the [RankError] of a rank that the others have
	// given up, because it fell silent or was named as lost. It cannot come back.
	ErrExcluded = errors.New("the job has given this rank up as lost")
)

// lineage is what a communicator has of the one that it came from, and for the one to follow.
type lineage struct {
	oldRanks []int    // read-only
	origin   callKind // Split or Shrink
	onDevice bool     // the ranks were to learn of each other's GPUs at once
	// card is set by the first Shrink. Its offer is the host side's share from then on.
	card *shrinkCard
	// interrupt ends a Shrink. It is guarded by Comm.mu.
	interrupt context.CancelFunc
}

// OldRanks returns, by rank, the number that each rank had in the communicator
// that [Comm.Shrink] or [Comm.Split] made this one from. After Init it is nil.
func (c *Comm) OldRanks() []int {
	if c == nil {
		return nil
	}
	return slices.Clone(c.lineage.oldRanks)
}

// Shrink replaces c, usually after an error, with a communicator of the ranks
// that are still there, in their old order. It waits until every rank has called
// it, closed c or been lost, so after a mismatch or an ended context it can keep
// them all. All get the same ranks: see [Comm.OldRanks]. If one is lost or its
// context ends just then, the new communicator's first call says so, and it can be
// shrunk in turn.
//
// Survivors may disagree on whether their last calls on c succeeded, and must
// find a common point to go on from. Memory from [Alloc] and [AllocDevice], and
// registrations, stay valid. Queues and captured graphs of c do not.
//
// So that two sides of a partition never both go on, the survivors must outnumber
// the ranks that fell silent, or be as many and have the lowest rank. Otherwise
// they get [ErrMinority]. Ranks known to have exited do not count, and neither do
// those that any caller names as lost, which are put out of the job at once. A
// rank that has been given up gets [ErrExcluded].
//
// On success c is closed. After an error it must still be closed, and until then
// Shrink may be called again, for example with names; the others may wait for that.
//
// A loss fails every communicator of the job, and each is shrunk on its own. The
// new one, and those split from it, fail only for the loss of one of its ranks.
func (c *Comm) Shrink(ctx context.Context, lost ...int) (*Comm, error) {
	switch {
	case c == nil || c.size == 0:
		return nil, errNilComm
	case ctx == nil:
		return nil, errNilContext
	}
	for _, rank := range lost {
		if rank < 0 || rank >= c.size {
			return nil, refuse(fmt.Sprintf("Shrink: the lost rank %d is not in a communicator of %d", rank, c.size))
		}
	}
	if c.backlog.pending() != nil { // queued calls may be waiting for them
		c.plane.Expel(lost)
	}
	if err := c.awaitBacklog(ctx); errors.Is(err, ErrClosed) {
		return nil, err
	}
	if err := ctx.Err(); err != nil { // often the very one that failed c
		return nil, c.shrinkError(ctx, err)
	}
	if !c.busy.CompareAndSwap(0, 1) {
		if errors.Is(c.outcome(), ErrClosed) {
			return nil, ErrClosed
		}
		return nil, ErrBusy
	}
	rest, agreed, err := c.succeed(ctx, lost)
	if c.release(); err != nil {
		return nil, err
	}
	c.family.board.noteShrink(c, rest.lineage.oldRanks)
	if err := c.Close(); err != nil {
		c.log.Warn("Shrink has not released all of the old communicator", "cause", err)
	}
	c.log.Info(fmt.Sprintf("rank %d of %d goes on as rank %d of %d", c.rank, c.size, rest.rank, rest.size))
	return rest.launch(ctx, kindShrink, agreed)
}

// shrinkCard is what the survivors combine.
type shrinkCard struct {
	bid
	// A failure may have caught the ranks on either side of a first Split or device call.
	Divided, OnDevice bool
}

func (k shrinkCard) bytes() []byte { return hostmem.AsBytes([]shrinkCard{k}) }

// readShrinkCard takes what is missing for zero, which offers nothing.
func readShrinkCard(b []byte) shrinkCard {
	var k [1]shrinkCard
	copy(hostmem.AsBytes(k[:]), b)
	return k[0]
}

func mergeShrinkCards(x, y []byte) []byte {
	a, b := readShrinkCard(x), readShrinkCard(y)
	return shrinkCard{a.with(b.bid), a.Divided || b.Divided, a.OnDevice || b.OnDevice}.bytes()
}

// succeed returns the survivors' communicator, which is yet to be launched, and their bid.
func (c *Comm) succeed(ctx context.Context, lost []int) (*Comm, bid, error) {
	agreeing, interrupt := context.WithCancel(ctx)
	defer interrupt()
	c.mu.Lock()
	c.lineage.interrupt = interrupt
	c.mu.Unlock()
	c.plane.Expel(lost)
	if c.lineage.card == nil {
		c.windDown(ctx)
	}
	o, err := c.plane.Shrink(agreeing, scope.Motion{
		Lost: lost, Card: c.lineage.card.bytes(), Merge: mergeShrinkCards,
		Late: func(rank int, waited time.Duration) {
			c.log.Warn(fmt.Sprintf("rank %d is alive but has not called Shrink; rank %d has waited %v for it", rank, c.rank, waited))
		},
	})
	if err != nil {
		return nil, bid{}, c.shrinkError(ctx, err)
	}
	job, err := c.job.Subset(o.Survivors)
	if err != nil {
		return nil, bid{}, errors.Join(fmt.Errorf("goccl: Shrink: %w", err), o.Scope.Close(0))
	}
	agreed, share := readShrinkCard(o.Card), planner.Allowance{}
	if agreed.Divided {
		c.family.divided.Store(true)
		share, c.host.share = c.host.share, share
	}
	rest := c.child(job, o.Scope, o.Survivors, share, agreed.OnDevice)
	o.Scope.Open(o.Members, rest.events())
	return rest, agreed.bid, nil
}

// windDown ends c's use of the caller's buffers, and trades its share for a bid.
func (c *Comm) windDown(ctx context.Context) {
	var err error
	device := c.gpu.engine.Load()
	if !c.engines.Aborted.Load() {
		// As a call, it disturbs no rank that is finishing the last, and fails one that makes another.
		if _, err = c.begin(ctx, &signature{Kind: kindShrink}); err == nil && device != nil {
			err = device.Settle(ctx)
		}
	}
	if err != nil || c.engines.Aborted.Load() {
		_ = c.failOnDevice(ctx, err) // Shrink goes on regardless
	}
	f := c.family
	f.giveBack(c.host.share)
	c.lineage.card = &shrinkCard{f.bid(false), f.divided.Load(), c.lineage.onDevice || c.gpu.planner != nil}
	c.host.share = c.lineage.card.Offer
}

// shrinkError also fails c, whose ranks are no longer in step.
func (c *Comm) shrinkError(ctx context.Context, err error) error {
	if errors.Is(c.outcome(), ErrClosed) {
		return ErrClosed
	}
	_ = c.fail(ctx, err) // the first cause is not why Shrink failed
	if cause, ok := errors.AsType[control.Cause](err); ok {
		return c.errorOf(cause)
	}
	if _, ok := errors.AsType[scope.Minority](err); ok {
		return fmt.Errorf("%w: %w; if they are known to be gone, name them to Shrink", ErrMinority, err)
	}
	return fmt.Errorf("goccl: Shrink: %w", err)
}

func (c *Comm) interruptShrink() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.lineage.interrupt != nil {
		c.lineage.interrupt()
	}
}
