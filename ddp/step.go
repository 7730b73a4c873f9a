package ddp

import (
	"context"
	"time"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/kernels"
)

// pass is the state of one step.
type pass struct {
	// accumulated counts the examples in the tensors' sums.
	accumulated int
	open        bool // Begin has been called
	ctx         context.Context
	examples    int
	// most is the examples of the rank that has the most. Each rank sends its
	// sum of gradients divided by that, which neither overflows nor, where shards
	// are equal, changes a bit; op then makes the mean.
	most    float64
	op      comm.Op
	started int // buckets
	// err is the first failure. It lasts until Recover.
	err error
}

// Accumulate follows a backward pass that is not the step's last. It keeps the
// gradients, which are a mean over so many examples, and the next pass overwrites
// them. Nothing is sent, and ranks may differ in their number of passes.
// The next Step returns any error.
func (r *Replica) Accumulate(examples int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.expect("Accumulate", false, examples) || examples == 0 {
		return
	}
	if r.tensors[0].sum == (comm.Buffer{}) {
		var a arena
		for i := range r.tensors {
			t := &r.tensors[i]
			a.reserve(&t.sum, t.Grad.Len(), kernels.Accumulator(t.Grad.Type(), comm.Sum))
		}
		r.note(a.allocate(r.comm, r.memory))
	}
	for i := 0; i < len(r.tensors) && r.err == nil; i++ {
		r.note(r.memory.scale(r.tensors[i].sum, r.tensors[i].Grad, float64(examples), r.accumulated > 0))
	}
	r.accumulated += examples
}

// Begin comes before the first Ready of a step's last backward pass, or before Step.
// That pass sets every gradient to the mean over the rank's examples. Ranks may
// have different numbers of them; the gradients of one that has none are not read.
//
// Begin waits for all ranks to call it. ctx also covers Ready, and the next Step
// returns any error.
func (r *Replica) Begin(ctx context.Context, examples int) {
	defer r.enter()()
	if !r.expect("Begin", false, examples) {
		return
	}
	counts, err := r.gather(ctx, int64(r.accumulated+examples))
	if !r.note(err) {
		return
	}
	var total, most int64
	for _, n := range counts {
		total, most = total+n, max(most, n)
	}
	r.open, r.ctx, r.examples, r.most, r.op = true, ctx, examples, float64(max(most, 1)), comm.Avg
	if total != most*int64(len(counts)) {
		r.op = comm.ScaledSum(float64(most) / float64(total))
	}
	for i := range r.tensors {
		r.tensors[i].ready = false
	}
	for i := range r.buckets {
		r.buckets[i].missing = r.buckets[i].tensors
	}
}

// Ready says that the gradient of parameter i is complete or, on a GPU, that the work
// which completes it is on the stream. The caller leaves it alone until Step.
//
// A bucket's average starts once it and the buckets of all later parameters are
// ready. Ranks may differ in their order. The next Step returns any error.
func (r *Replica) Ready(i int) {
	defer r.enter()()
	switch {
	case !r.expect("Ready", true, 0):
	case i < 0 || i >= len(r.tensors):
		r.note(refuse("Ready(%d): there are %d parameters", i, len(r.tensors)))
	case r.tensors[i].ready:
		r.note(refuse("Ready(%d) was called twice in one step; for a tensor that is used twice, call it after the last use", i))
	default:
		r.note(r.pack(&r.tensors[i]))
	}
}

func (r *Replica) pack(t *tensor) error {
	t.ready = true
	src, factor := t.Grad, float64(r.examples)/r.most
	if r.accumulated > 0 {
		if err := r.memory.scale(t.sum, t.Grad, float64(r.examples), true); err != nil {
			return err
		}
		src, factor = t.sum, 1/r.most
	}
	if src != t.wire || factor != 1 {
		if err := r.memory.scale(t.wire, src, factor, false); err != nil {
			return err
		}
	}
	// All ranks must start the buckets in one order.
	for r.buckets[t.bucket].missing--; r.started < len(r.buckets) && r.buckets[r.started].missing == 0; r.started++ {
		b := r.buckets[r.started].Buffer
		if err := r.memory.start(r.ctx, r.comm, comm.AllReduce(b, b, r.op)); err != nil {
			return err
		}
	}
	return nil
}

// Step takes the remaining gradients as ready, and waits until each is the mean
// over all ranks' examples, or zero if there were none. It then calls update, the
// optimiser, and counts the step unless that fails. If averaging fails, update is
// not called, and the gradients are undefined.
//
// Parameters should change only in update, alike on every rank, and after anything
// in it that can fail. On a GPU, Step waits for the averages, and update queues its
// work on the caller's stream.
func (r *Replica) Step(ctx context.Context, update func() error) error {
	if err := r.average(ctx, update != nil); err != nil {
		return err
	}
	if err := update(); err != nil {
		return err
	}
	r.steps, r.setbacks = r.steps+1, 0
	return nil
}

func (r *Replica) average(ctx context.Context, hasUpdate bool) error {
	defer r.enter()()
	if r.expect("Step", true, 0) && (ctx == nil || !hasUpdate) {
		r.note(refuse("Step needs a context and an update"))
	}
	for i := len(r.tensors) - 1; i >= 0 && r.err == nil; i-- {
		if t := &r.tensors[i]; !t.ready {
			r.note(r.pack(t))
		}
	}
	if r.err == nil {
		r.note(r.memory.wait(ctx, r.comm))
	}
	for i := 0; i < len(r.tensors) && r.err == nil; i++ {
		if t := &r.tensors[i]; t.Grad != t.wire {
			r.note(r.memory.scale(t.Grad, t.wire, 1, false))
		}
	}
	r.pass = pass{err: r.err}
	return r.err
}

// enter takes the lock and starts the clock, until the caller calls the result.
func (r *Replica) enter() (leave func()) {
	r.mu.Lock()
	start := time.Now()
	return func() {
		r.spent += time.Since(start)
		r.mu.Unlock()
	}
}

// expect reports whether a method may go on, which needs Begin to have been called or not.
func (r *Replica) expect(method string, open bool, examples int) bool {
	const maxExamples = 1 << 40 // sums over all ranks stay in range
	switch {
	case r.err != nil:
	case open && !r.open:
		r.note(refuse("%s was called without Begin", method))
	case !open && r.open:
		r.note(refuse("%s was called between Begin and Step", method))
	case examples < 0 || examples > maxExamples:
		r.note(refuse("%s: %d is no number of examples", method, examples))
	}
	return r.err == nil
}

// note keeps the first error, and reports whether err is nil.
func (r *Replica) note(err error) bool {
	if err != nil && r.err == nil {
		r.err = err
		r.abandon(err)
	}
	return err == nil
}

// abandon fails the communicator, unless it has failed already, since the other
// ranks would wait for the rest of the step. It returns once no call uses the buckets.
func (r *Replica) abandon(why error) {
	r.comm.Abort(why)
	_ = r.memory.wait(context.Background(), r.comm) // it gives why, or an earlier cause
	r.open = false
}
