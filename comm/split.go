package comm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/goccl/goccl/internal/engine"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/internal/planner"
	"github.com/goccl/goccl/internal/scope"
)

// Split makes a communicator of the ranks that pass the same color, numbered in
// order of key and then of their rank in c. All ranks call it together. One that
// passes a negative color joins none, and gets nil and no error.
//
// The new communicator has c's GPU, topology, settings and logger. It must be
// closed, and may outlive c. Different communicators may be used from different
// goroutines at once, in any order. Each numbers the ranks in its errors as it
// does in its calls, and fails on its own, except that a rank which dies or falls
// silent fails all communicators of the job: see [Comm.Shrink].
//
// # What communicators share
//
// All that descend from one Init share its control connections, memory from
// [Alloc] and [AllocDevice], and one budget: for each rank, 64 MiB of host scratch,
// 64 MiB of device scratch, and the thread blocks that its GPU runs at once. Each
// takes up to a sixth, later ones less, and Close gives that back. With less
// scratch, messages that are staged go in shorter pieces. When nothing is left,
// Split or the first device call fails.
//
// Open communicators never share a link, and each makes its own on first use. A
// closed one leaves its links for host memory, other than RDMA's, to later ones.
// Links for device memory, and two CUDA streams, belong to one communicator.
//
// A job's first Split waits for the queued device calls, and cuts the first
// communicator's part of the GPU down to a share. It cannot if that has captured
// a graph, or has a Send whose Recv is yet to be called: split first.
//
// Communicators made after three quarters of the blocks are taken use the last
// quarter in turns. They cannot be captured in a graph, and a call that gets no
// turn within 2 s fails its communicator. CUDA spreads a process's streams over
// CUDA_DEVICE_MAX_CONNECTIONS hardware queues, and streams in one queue can hold
// each other up: raise it from 8 to 32 if communicators use the GPU at once.
func (c *Comm) Split(ctx context.Context, color, key int) (*Comm, error) {
	if err := c.acquire(ctx); err != nil {
		return nil, err
	}
	defer c.release()
	if _, err := c.begin(ctx, &signature{Kind: kindSplit}); err != nil {
		return nil, c.fail(ctx, err)
	}
	f := c.family
	first := !f.divided.Swap(true)
	if first {
		c.host.share = c.host.planner().Footprint()
		f.take(c.host.share)
	}
	own := c.plane.Reserve()
	card := splitCard{Color: color, Key: key, Address: own.Address(), bid: f.bid(false), Unmatched: c.gpu.unmatched}
	if device := c.gpu.engine.Load(); device != nil {
		card.Captured = device.Captured()
	}
	cards, err := c.gather(ctx, "split", card)
	onDevice := c.gpu.planner != nil
	if err == nil && first && onDevice {
		err = c.restartDevice(ctx, cards)
	}
	if err != nil || color < 0 {
		if f.withdraw(card.bid); err != nil {
			err = c.fail(ctx, err)
		}
		return nil, errors.Join(err, own.Close(0))
	}
	var ranks []int
	for rank := range cards {
		if cards[rank].Color == color {
			ranks = append(ranks, rank)
		}
	}
	slices.SortStableFunc(ranks, func(a, b int) int { return cmp.Compare(cards[a].Key, cards[b].Key) })
	return c.derive(ctx, own, ranks, cards, onDevice)
}

// splitCard is what a rank tells the others at a Split.
type splitCard struct {
	Color, Key int
	scope.Address
	bid
	// What ties the parent to its links on the device.
	Unmatched uint64
	Captured  bool
}

// gather returns every rank's card.
func (c *Comm) gather[T gpuCard | splitCard](ctx context.Context, topic string, card T) ([]T, error) {
	cards, err := c.plane.Gather(ctx, topic, hostmem.AsBytes([]T{card}))
	if err != nil {
		return nil, err
	}
	return unpack[T](cards)
}

func (c *Comm) wasSplitOff() bool { return c.plane.Name() != "" }

// restartDevice trades all that the first communicator has of the GPU for a
// share, unless a graph or a message depends on its links.
func (c *Comm) restartDevice(ctx context.Context, cards []splitCard) error {
	var unmatched uint64
	for _, card := range cards {
		if unmatched += card.Unmatched; card.Captured {
			return nil
		}
	}
	if unmatched != 0 {
		return nil
	}
	g := &c.gpu
	if err := g.engine.Load().Settle(ctx); err != nil {
		return c.failOnDevice(ctx, err)
	}
	// Freeing waits for every kernel on the GPU, so all must have ended.
	if _, err := c.meet(ctx, &signature{Kind: kindSplit}, false); err != nil {
		return err
	}
	err := g.close()
	g.engine.Store(nil)
	if g.planner, g.scratch = nil, (engine.Memory{}); err != nil {
		return err
	}
	return c.startDevice(ctx)
}

// derive makes the communicator of some of c's ranks, on a reserved scope. It
// does not talk through c, and its failure is not c's.
func (c *Comm) derive(ctx context.Context, own *scope.Scope, ranks []int, cards []splitCard, onDevice bool) (*Comm, error) {
	job, err := c.job.Subset(ranks)
	for _, rank := range ranks {
		if cards[rank].Rank != c.plane.JobRank(rank) {
			err = fmt.Errorf("goccl: Split: rank %d has sent another's address", rank)
		}
	}
	if err != nil {
		c.family.withdraw(cards[c.rank].bid)
		return nil, errors.Join(err, own.Close(0))
	}
	addresses, agreed := make([]scope.Address, len(ranks)), cards[c.rank].bid
	for i, rank := range ranks {
		addresses[i], agreed = cards[rank].Address, agreed.with(cards[rank].bid)
	}
	sub := c.child(job, own, ranks, cards[c.rank].Offer, onDevice)
	own.Open(addresses, sub.events())
	return sub.launch(ctx, kindSplit, agreed)
}

// child returns a communicator of some of c's ranks, whose scope is yet to open.
func (c *Comm) child(job *planner.Job, own *scope.Scope, ranks []int, share planner.Allowance, onDevice bool) *Comm {
	sub := newComm(c.family, slices.Index(ranks, c.rank), len(ranks), c.config, c.log, topology{machine: c.topology.machine})
	sub.job, sub.plane, sub.rdma, sub.host.share = job, own, c.rdma, share
	sub.lineage.oldRanks, sub.lineage.onDevice = ranks, onDevice
	c.family.add()
	return sub
}

// launch makes a child ready for calls, or else closes it.
func (c *Comm) launch(ctx context.Context, by callKind, agreed bid) (*Comm, error) {
	c.lineage.origin = by
	forHost := c.job
	if c.family.divided.Load() {
		forHost = c.job.Within(agreed.Offer)
	}
	c.start(forHost)
	switch err := c.settleIn(ctx, by, agreed); {
	case errors.Is(err, errSpent): // all its ranks find that
		return nil, errors.Join(fmt.Errorf("goccl: %v: %w", by, err), c.Close())
	case err != nil && !c.engines.Aborted.Load():
		// Shrink has closed the parent, so a rank whose context ends needs the child to try again.
		if err = c.fail(ctx, err); !blamesAnother(err, c.rank) && (by != kindShrink || ctx.Err() == nil) {
			return nil, errors.Join(err, c.Close())
		}
	}
	// If it has already failed, its first call says so.
	return c, nil
}

func blamesAnother(err error, self int) bool {
	blamed, ok := errors.AsType[*RankError](err)
	return !ok || blamed.Rank != self
}

// settleIn counts as the first call, so that a rank that never comes is found out.
func (c *Comm) settleIn(ctx context.Context, by callKind, agreed bid) error {
	if err := c.acquire(ctx); err != nil {
		return err
	}
	defer c.release()
	if _, err := c.begin(ctx, &signature{Kind: by}); err != nil {
		return err
	}
	if err := c.agreeOnHosts(ctx); err != nil {
		return err
	}
	if c.family.divided.Load() {
		share := c.host.planner().Footprint()
		if !agreed.covers(share) {
			return fmt.Errorf("%w in host scratch", errSpent)
		}
		c.family.take(share.Plus(-1, c.host.share))
		c.host.share = share
	}
	close(c.host.ready)
	if !c.lineage.onDevice {
		return nil
	}
	// A communicator for host memory needs no room on the GPU, and a device call tries again.
	if err := c.startDevice(ctx); !errors.Is(err, errSpent) {
		return err
	}
	return nil
}
