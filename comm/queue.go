package comm

import (
	"context"
	"errors"

	"github.com/goccl/goccl/internal/cuda"
)

// Queue starts calls without waiting for them. It comes from [Comm.Stream] for
// device memory, or from [Comm.Queue] for host memory.
//
// A queued call runs after the communicator's earlier calls on the same kind of
// memory. Its context covers only the queuing, and its buffers are in use until
// it has run. If it fails, Wait and every later call return the error.
type Queue struct {
	comm     *Comm
	stream   cuda.Stream
	onDevice bool
}

var errNilQueue = refuse("the queue is nil, or did not come from Stream or Queue")

// Stream returns a queue on a CUstream or cudaStream_t of the rank's GPU, in its
// primary context. 0 is the legacy default stream. Ranks that share a process
// and a GPU each need a stream of their own.
//
// Its calls are ordered with the stream's other work, and do not wait for the
// GPU. The first that needs new links waits for the other ranks to make it too.
//
// Unless a link uses the network, calls can be captured in a CUDA graph. Every
// rank must replay it alike. Do not replay it while another call of the
// communicator may be running on another stream, nor after Close.
func (c *Comm) Stream(handle uintptr) *Queue { return &Queue{c, cuda.Stream(handle), true} }

// Queue returns the communicator's background queue, whose calls take effect
// in order while the caller computes. A blocking call first waits for them.
func (c *Comm) Queue() *Queue { return &Queue{comm: c} }

// Enqueue queues one call, or several as a group: see [Comm.Group].
func (q *Queue) Enqueue(ctx context.Context, calls ...Call) error {
	switch {
	case q == nil:
		return errNilQueue
	case q.onDevice:
		return q.comm.group(ctx, calls, q)
	}
	return q.comm.enqueueOnHost(ctx, calls)
}

// Wait returns when the queued calls have run, with the error of any. If ctx
// ends first, the job fails. On a stream it waits for all of the stream's work,
// replayed graphs too, once the communicator has made a device call.
func (q *Queue) Wait(ctx context.Context) error {
	if q == nil {
		return errNilQueue
	}
	c := q.comm
	if !q.onDevice && c != nil && ctx != nil {
		return c.awaitBacklog(ctx)
	}
	if err := c.acquire(ctx); err != nil {
		if errors.Is(err, ErrClosed) {
			<-c.closeDone // Close takes the buffers back
		} else if c != nil && c.engines.Aborted.Load() {
			c.recall()
		}
		return err
	}
	defer c.release()
	device := c.gpu.engine.Load()
	if device == nil {
		return nil
	}
	if err := device.Wait(ctx, q.stream); err != nil {
		return c.failOnDevice(ctx, err)
	}
	return nil
}

// recall waits out the kernels of a communicator that failed between calls.
func (c *Comm) recall() {
	if device := c.gpu.engine.Load(); device != nil && c.busy.CompareAndSwap(0, 1) {
		defer c.release()
		device.Abort()
		device.Recall()
	}
}
