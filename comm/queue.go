package comm

import (
	"context"
	"errors"

	"github.com/goccl/goccl/internal/cuda"
)

// Queue puts a communicator's calls on a CUDA stream.
//
// A queued call is ordered with the stream's other work, and after the
// communicator's earlier calls on any stream. It returns without waiting for
// the GPU, and its context covers only the queuing. The first call that needs
// new links waits for the other ranks to make it too.
//
// Unless a link uses tcp, a call can be captured in a CUDA graph. Every rank
// must replay it alike. Do not replay it while another call of the communicator
// may be running on another stream, nor after Close.
type Queue struct {
	comm   *Comm
	stream cuda.Stream
}

var errNilQueue = refuse("the queue is nil; make one with Stream")

// Stream returns a queue on a CUstream or cudaStream_t of the rank's GPU, in its
// primary context. 0 is the legacy default stream. Ranks that share a process
// and a GPU each need a stream of their own.
func (c *Comm) Stream(handle uintptr) *Queue { return &Queue{c, cuda.Stream(handle)} }

// AllReduce queues [Comm.AllReduce] on device memory. The buffers are in use
// until the stream has passed the call.
func (q *Queue) AllReduce(ctx context.Context, dst, src Buffer, op Op) error {
	if err := checkReduction(dst, src, op); err != nil {
		return err
	}
	if q == nil {
		return errNilQueue
	}
	if !dst.OnDevice() {
		return refuse("a CUDA stream takes device memory, and dst is in host memory")
	}
	return q.comm.reduceOnDevice(ctx, dst, src, op, q)
}

// Wait returns when the stream is idle, with the error of any queued call or
// replayed graph. If ctx ends first, the job fails and its kernels are released.
// Until the communicator has made a device call, it returns at once.
func (q *Queue) Wait(ctx context.Context) error {
	if q == nil {
		return errNilQueue
	}
	c := q.comm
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
