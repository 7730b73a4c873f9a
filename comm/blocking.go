package comm

import "context"

// On device memory, each of these follows the rank's queued calls and the work on
// CUDA's legacy default stream, and returns when its result is complete.

// AllReduce does [AllReduce].
func (c *Comm) AllReduce(ctx context.Context, dst, src Buffer, op Op) error {
	return c.do(ctx, &Call{kind: kindAllReduce, dst: dst, src: src, op: op})
}

// Broadcast does [Broadcast].
func (c *Comm) Broadcast(ctx context.Context, buf Buffer, root int) error {
	call := Broadcast(buf, root)
	return c.do(ctx, &call)
}

// BroadcastFrom does [BroadcastFrom].
func (c *Comm) BroadcastFrom(ctx context.Context, dst, src Buffer, root int) error {
	call := BroadcastFrom(dst, src, root)
	return c.do(ctx, &call)
}

// Reduce does [Reduce].
func (c *Comm) Reduce(ctx context.Context, dst, src Buffer, op Op, root int) error {
	call := Reduce(dst, src, op, root)
	return c.do(ctx, &call)
}

// AllGather does [AllGather].
func (c *Comm) AllGather(ctx context.Context, dst, src Buffer) error {
	call := AllGather(dst, src)
	return c.do(ctx, &call)
}

// AllGatherV does [AllGatherV].
func (c *Comm) AllGatherV(ctx context.Context, dst, src Buffer, counts []int) error {
	call := AllGatherV(dst, src, counts)
	return c.do(ctx, &call)
}

// ReduceScatter does [ReduceScatter].
func (c *Comm) ReduceScatter(ctx context.Context, dst, src Buffer, op Op) error {
	call := ReduceScatter(dst, src, op)
	return c.do(ctx, &call)
}

// ReduceScatterV does [ReduceScatterV].
func (c *Comm) ReduceScatterV(ctx context.Context, dst, src Buffer, op Op, counts []int) error {
	call := ReduceScatterV(dst, src, op, counts)
	return c.do(ctx, &call)
}

// AllToAll does [AllToAll].
func (c *Comm) AllToAll(ctx context.Context, dst, src Buffer) error {
	call := AllToAll(dst, src)
	return c.do(ctx, &call)
}

// AllToAllV does [AllToAllV].
func (c *Comm) AllToAllV(ctx context.Context, dst, src Buffer, dstCounts, srcCounts []int) error {
	call := AllToAllV(dst, src, dstCounts, srcCounts)
	return c.do(ctx, &call)
}

// Gather does [Gather].
func (c *Comm) Gather(ctx context.Context, dst, src Buffer, root int) error {
	call := Gather(dst, src, root)
	return c.do(ctx, &call)
}

// Scatter does [Scatter].
func (c *Comm) Scatter(ctx context.Context, dst, src Buffer, root int) error {
	call := Scatter(dst, src, root)
	return c.do(ctx, &call)
}

// Send does [Send].
func (c *Comm) Send(ctx context.Context, src Buffer, peer int) error {
	call := Send(src, peer)
	return c.do(ctx, &call)
}

// Recv does [Recv].
func (c *Comm) Recv(ctx context.Context, dst Buffer, peer int) error {
	call := Recv(dst, peer)
	return c.do(ctx, &call)
}

// Barrier returns once every rank has called it. It does not wait for the calls
// on CUDA streams.
func (c *Comm) Barrier(ctx context.Context) error { return c.do(ctx, &Call{kind: kindBarrier}) }

// Group does calls that start together, and returns when all have ended. None
// may write what another reads or writes.
//
// Its sends and receives go first, side by side, so that no order of them
// deadlocks. Its collectives follow in order; small AllReduces of one type and
// op that follow each other become one, so all ranks must group them alike.
func (c *Comm) Group(ctx context.Context, calls ...Call) error { return c.group(ctx, calls, nil) }
