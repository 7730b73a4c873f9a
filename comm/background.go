package comm

import (
	"context"
	"runtime"
	"slices"
	"sync"
)

// backlog is the calls on host memory that have been queued. While it has any,
// a goroutine that does them holds the communicator.
type backlog struct {
	mu      sync.Mutex
	batches []*batch
	spare   []*batch
	done    chan struct{} // nil without a worker; closed when it has let go
}

func (c *Comm) enqueueOnHost(ctx context.Context, calls []Call) error {
	if err := c.usable(ctx); err != nil {
		return err
	}
	l, sharesP := &c.backlog, false
	l.mu.Lock()
	defer func() {
		if l.mu.Unlock(); sharesP {
			runtime.Gosched() // or the worker would start only once the caller is preempted
		}
	}()
	var b *batch
	if last := len(l.spare) - 1; last >= 0 {
		b, l.spare = l.spare[last], l.spare[:last]
	} else {
		b = new(batch)
	}
	if err := c.vetGroup(b, calls); err != nil || len(calls) == 0 {
		return err
	}
	if b.sigs[0].Device {
		return refuse("the background queue takes host memory, and these calls are in device memory; see Comm.Stream")
	}
	if err := ctx.Err(); err != nil {
		return c.fail(ctx, err)
	}
	for i := range b.calls {
		k := &b.calls[i]
		k.counts, k.srcCounts = slices.Clone(k.counts), slices.Clone(k.srcCounts)
	}
	var rest func() error
	idle := l.done == nil
	if idle && !c.busy.CompareAndSwap(0, 1) {
		return c.whyTaken()
	}
	if idle && c.host.brief(b) {
		c.countBatch(b)
		rest = c.host.try(context.Background(), b)
		b.forget()
		if l.keep(b); rest == nil {
			c.release()
			return nil
		}
	} else {
		l.add(b)
	}
	if sharesP = c.engines.Background.Begin(); idle {
		l.done = make(chan struct{})
		go c.work(rest)
	}
	return nil
}

// seriesBytes is the size up to which a queued collective may go in a convoy.
const seriesBytes = 512 << 10

// add joins short collectives that follow each other into one batch.
func (l *backlog) add(b *batch) {
	k, sig := &b.calls[0], &b.sigs[0]
	b.series = len(b.calls) == 1 && !k.kind.twoSided() && k.kind != kindAllToAllV && sig.bytes() <= seriesBytes
	if n := len(l.batches); n > 0 && b.series && l.batches[n-1].series && len(l.batches[n-1].calls) < convoyCalls {
		last := l.batches[n-1]
		last.calls, last.sigs = append(last.calls, *k), append(last.sigs, *sig)
		b.forget()
		l.keep(b)
		return
	}
	l.batches = append(l.batches, b)
}

// keep takes an empty batch.
func (l *backlog) keep(b *batch) {
	const keptSpare = 64
	if len(l.spare) < keptSpare {
		l.spare = append(l.spare, b)
	}
}

// work does the rest of a call that has been tried, if there is one, and then the backlog.
// Errors reach the waiter through Err.
func (c *Comm) work(rest func() error) {
	l, ctx := &c.backlog, context.Background()
	if rest != nil {
		if err := rest(); err != nil {
			_ = c.fail(ctx, err)
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for len(l.batches) > 0 {
		b := l.batches[0]
		l.batches[0], l.batches = nil, l.batches[1:]
		l.mu.Unlock()
		if !c.engines.Aborted.Load() {
			c.countBatch(b)
			if err := c.run(ctx, &c.host, b); err != nil {
				_ = c.fail(ctx, err)
			}
		}
		b.forget()
		l.mu.Lock()
		l.keep(b)
	}
	c.engines.Background.End()
	c.release()
	close(l.done)
	l.done = nil
}

// working returns a channel that is closed when the backlog has been done, or nil if there is none.
func (l *backlog) working() <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.done
}

// awaitBacklog returns, with an error too, once no queued call uses its buffers.
func (c *Comm) awaitBacklog(ctx context.Context) error {
	if done := c.backlog.working(); done != nil {
		c.engines.Background.End()
		select {
		case <-done:
		case <-ctx.Done():
			err := c.fail(ctx, ctx.Err())
			<-done
			return err
		}
	}
	return c.Err()
}
