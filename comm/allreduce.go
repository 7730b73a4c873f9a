package comm

import "context"

// AllReduce reduces the ranks' src, element by element, and gives every rank
// the result in dst. The two have one length and type, and are the same memory
// or do not overlap.
//
// On device memory the call follows the rank's queued calls and the work on
// CUDA's legacy default stream, and returns when dst is complete. To order it
// on a stream of your own, see [Comm.Stream].
func (c *Comm) AllReduce(ctx context.Context, dst, src Buffer, op Op) error {
	if err := checkReduction(dst, src, op); err != nil {
		return err
	}
	if dst.OnDevice() {
		return c.reduceOnDevice(ctx, dst, src, op, nil)
	}
	return c.reduceOnHost(ctx, sign(kindAllReduce, dst, op), dst, src, op)
}

// Barrier returns once every rank has called it. It does not wait for queued calls.
func (c *Comm) Barrier(ctx context.Context) error {
	return c.reduceOnHost(ctx, sign(kindBarrier, Buffer{}, 0), Buffer{}, Buffer{}, 0)
}
