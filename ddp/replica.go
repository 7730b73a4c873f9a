package ddp

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/hostmem"
)

// Replica is one rank's copy of a model. One goroutine drives it, except that any
// may call Ready.
type Replica struct {
	comm     *comm.Comm
	ownsComm bool // it came from Shrink
	memory   memory
	tensors  []tensor
	buckets  []bucket
	state    []comm.Buffer // the parameters too
	mirror   mirror
	print    int64   // of the model's shape and the options
	counts   []int64 // by rank
	steps    int
	finishes int // calls of Finish that are known to be complete
	// setbacks counts the recoveries since the last step or loss of a rank.
	setbacks int

	mu sync.Mutex // guards the following, and the marks of tensors and buckets
	pass
	spent  time.Duration
	closed bool
}

// memory is what differs between the host and a GPU. Its work is ordered with the caller's.
type memory interface {
	bucketBytes() int
	// alloc returns zeroed bytes that peers can map, and that last until close.
	alloc(c *comm.Comm, bytes int) (comm.Buffer, error)
	// scale sets dst to factor*src, or adds that to it. With a factor of 0, src is not read.
	scale(dst, src comm.Buffer, factor float64, add bool) error
	// start queues a call behind the work so far, and wait waits for all such calls.
	start(ctx context.Context, c *comm.Comm, call comm.Call) error
	wait(ctx context.Context, c *comm.Comm) error
	// save and restore copy between b and host memory, and return when that is done.
	save(b comm.Buffer, to []byte) error
	restore(b comm.Buffer, from []byte) error
	close() error
}

// New gives every rank the parameters of rank 0. All ranks call it together, and list
// the same tensors in the order of the forward pass. These are all in host memory
// or all on the rank's GPU, and stay where they are until Close. Like
// [Replica.Run], it goes on without ranks that are lost. Once it has returned on any
// rank, all that remain have the parameters.
//
// c remains the caller's to close, after the Replica. Recovery closes it sooner, so
// make further calls on [Replica.Comm].
func New(ctx context.Context, c *comm.Comm, params []Param, opts ...Option) (*Replica, error) {
	nothing := func() error { return nil }
	o := &options{mirror: mirror{nothing, nothing}}
	for _, option := range opts {
		if option == nil {
			return nil, refuse("an Option is nil")
		}
		option(o)
	}
	if err := check(params, o); err != nil {
		return nil, err
	}
	if c.Size() == 0 {
		return nil, c.Err()
	}
	r := &Replica{comm: c, memory: new(hostMemory), state: replicated(params, o), mirror: o.mirror, print: fingerprint(params, o), steps: noState}
	if c.Rank() == 0 {
		if err := o.mirror.fill(); err != nil {
			return nil, err
		}
		r.steps = o.steps
	}
	if params[0].Value.OnDevice() {
		var err error
		if r.memory, err = openDevice(params, o); err != nil {
			return nil, err
		}
	}
	err := r.layOut(params, o)
	if err == nil {
		err = r.Recover(ctx, r.agree(ctx, r.sendInPlace))
	}
	if err == nil { // a broadcast can end on its root first, whose loss would then be fatal
		err = r.Finish(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

// gather returns every rank's number, in memory that the next call reuses.
func (r *Replica) gather(ctx context.Context, own int64) ([]int64, error) {
	rank, size := r.comm.Rank(), r.comm.Size()
	r.counts = slices.Grow(r.counts[:0], size)[:size]
	r.counts[rank] = own
	all := comm.Slice(r.counts)
	return r.counts, r.comm.AllGather(ctx, all, all.Range(rank, rank+1))
}

// Comm returns the communicator of the ranks that remain. Its rank and size
// change when one is lost, so ask in every step. The caller may make its own
// calls on it, except between Begin and Step.
func (r *Replica) Comm() *comm.Comm { return r.comm }

// Steps returns the number of updates that the parameters have had.
func (r *Replica) Steps() int { return r.steps }

// Communicating returns the time that the caller has spent in Begin, Ready and Step,
// other than in its update. That includes waiting for slower ranks and, on a GPU,
// for the rank's own kernels. It leaves out what overlap has hidden.
func (r *Replica) Communicating() time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.spent
}

// Grad returns the gradient of parameter i. One that the Replica has provided
// starts as zeros, and is valid until Close. Grad panics if i is out of range.
func (r *Replica) Grad(i int) comm.Buffer { return r.tensors[i].Grad }

// Grad is [Replica.Grad] as a slice. It panics unless parameter i is a slice of T.
func Grad[T Float](r *Replica, i int) []T {
	g := r.Grad(i)
	if want := comm.Slice[T](nil).Type(); g.OnDevice() || g.Type() != want {
		panic(fmt.Sprintf("ddp: parameter %d is not a slice of %v", i, want))
	}
	return slices.Clip(hostmem.As[T](g.Bytes()))
}

// Close frees the buckets, and closes a communicator that recovery has made. It
// does not wait for other ranks; between Begin and Step it fails their step.
// Closing again does nothing.
func (r *Replica) Close() error {
	if r == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return nil
	}
	if r.closed = true; r.open {
		r.abandon(errors.New("its ddp.Replica was closed during a step"))
	}
	r.pass = pass{err: errClosed}
	var err error
	if r.ownsComm {
		err = r.comm.Close()
	}
	return errors.Join(err, r.memory.close())
}

var errClosed = refuse("the Replica is closed")
