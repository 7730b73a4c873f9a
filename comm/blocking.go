package comm

import "context"

// On device memory, each of these follows the rank's queued calls and the work on
// CUDA's legacy default stream, and returns when its result is complete.
//
// Each builds its Call in place: copying one costs a tenth of a small call.

// AllReduce does [AllReduce].
func (c *Comm) AllReduce(ctx context.Context, dst, src Buffer, op Op) error {
	return c.do(ctx, &Call{kind: kindAllReduce, dst: dst, src: src, op: op})
}

// Broadcast does [Broadcast].
func (c *Comm) Broadcast(ctx context.Context, buf Buffer, root int) error {
	return c.do(ctx, &Call{kind: kindBroadcast, dst: buf, src: buf, rank: root})
}

// BroadcastFrom does [BroadcastFrom].
func (c *Comm) BroadcastFrom(ctx context.Context, dst, src Buffer, root int) error {
	return c.do(ctx, &Call{kind: kindBroadcast, dst: dst, src: src, rank: root})
}

// Reduce does [Reduce].
func (c *Comm) Reduce(ctx context.Context, dst, src Buffer, op Op, root int) error {
	return c.do(ctx, &Call{kind: kindReduce, dst: dst, src: src, op: op, rank: root})
}

// AllGather does [AllGather].
func (c *Comm) AllGather(ctx context.Context, dst, src Buffer) error {
	return c.do(ctx, &Call{kind: kindAllGather, dst: dst, src: src})
}

// AllGatherV does [AllGatherV].
func (c *Comm) AllGatherV(ctx context.Context, dst, src Buffer, counts []int) error {
	return c.do(ctx, &Call{kind: kindAllGatherV, dst: dst, src: src, counts: counts})
}

// ReduceScatter does [ReduceScatter].
func (c *Comm) ReduceScatter(ctx context.Context, dst, src Buffer, op Op) error {
	return c.do(ctx, &Call{kind: kindReduceScatter, dst: dst, src: src, op: op})
}

// ReduceScatterV does [ReduceScatterV].
func (c *Comm) ReduceScatterV(ctx context.Context, dst, src Buffer, op Op, counts []int) error {
	return c.do(ctx, &Call{kind: kindReduceScatterV, dst: dst, src: src, op: op, counts: counts})
}

// AllToAll does [AllToAll].
func (c *Comm) AllToAll(ctx context.Context, dst, src Buffer) error {
	return c.do(ctx, &Call{kind: kindAllToAll, dst: dst, src: src})
}

// AllToAllV does [AllToAllV].
func (c *Comm) AllToAllV(ctx context.Context, dst, src Buffer, dstCounts, srcCounts []int) error {
	return c.do(ctx, &Call{kind: kindAllToAllV, dst: dst, src: src, counts: dstCounts, srcCounts: srcCounts})
}

// Gather does [Gather].
func (c *Comm) Gather(ctx context.Context, dst, src Buffer, root int) error {
	return c.do(ctx, &Call{kind: kindGather, dst: dst, src: src, rank: root})
}

// Scatter does [Scatter].
func (c *Comm) Scatter(ctx context.Context, dst, src Buffer, root int) error {
	return c.do(ctx, &Call{kind: kindScatter, dst: dst, src: src, rank: root})
}

// Send does [Send].
func (c *Comm) Send(ctx context.Context, src Buffer, peer int) error {
	return c.do(ctx, &Call{kind: kindSend, src: src, rank: peer})
}

// Recv does [Recv].
func (c *Comm) Recv(ctx context.Context, dst Buffer, peer int) error {
	return c.do(ctx, &Call{kind: kindRecv, dst: dst, rank: peer})
}

// Barrier returns once every rank has called it. It does not wait for the calls
// on CUDA streams.
func (c *Comm) Barrier(ctx context.Context) error { return c.do(ctx, &Call{kind: kindBarrier}) }

// Group does calls that start together, and returns when all have ended. It
// refuses them if one writes what another reads or writes.
//
// Its sends and receives go first, side by side, so that no order of them
// deadlocks. Its collectives follow in order; short ones that are alike and
// follow each other become one, so all ranks must group them alike. On the host
// that holds only for AllReduces.
//
// On a GPU, sends to several peers may have to take turns, and so may receives:
// where there are more than thread blocks, or processes share the GPU without
// MPS. No peer may then make its end depend on another of the group's. In a graph
// on such a shared GPU, a peer that both sends and receives must group the two.
func (c *Comm) Group(ctx context.Context, calls ...Call) error { return c.group(ctx, calls, nil) }
