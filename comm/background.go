package comm

import (
	"cmp"
	"context"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/goccl/goccl/internal/engine"
)

const (
	// briefBytes is the size up to which a call takes less time than handing it to another goroutine.
	briefBytes = 32 << 10
	// seriesBytes is the size up to which a queued collective may go in a convoy.
	seriesBytes = 512 << 10
	// parkedFor is how long calls stay parked if nobody waits for them.
	parkedFor = time.Millisecond
)

// backlog is the calls on host memory that have been queued. Unless it is idle, it holds the communicator.
type backlog struct {
	mu      sync.Mutex
	state   backlogState
	batches []*batch
	spare   []*batch
	done    chan struct{} // for those who wait, if any; closed when it is idle again
	// The timer ends parking. It is left to run out, since setting it may wake a thread.
	timer *time.Timer
	armed bool
}

type backlogState uint8

const (
	idle backlogState = iota
	// Parked calls are in the convoy, and have only to receive. No peer waits for
	// that unless a link is full, so it is left to Wait, which then wakes no thread.
	parked
	// A goroutine does the convoy, and then the batches.
	working
)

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
	if l.state == idle && !c.busy.CompareAndSwap(0, 1) {
		return c.whyTaken()
	}
	var begun, delivered bool
	var failure error
	if l.state != working {
		begun, delivered, failure = c.beginBrief(b)
	}
	if begun {
		l.keep(b)
	} else {
		l.add(b)
	}
	switch {
	case delivered && c.host.convoy.Empty():
		c.endBacklog()
	case delivered:
		c.park()
	default:
		sharesP = c.engines.Background.Begin()
		c.startWorker(failure)
	}
	return nil
}

// beginBrief begins a batch that is one short collective, if that needs no planning and
// no wait for earlier calls. Delivered is as for [engine.Convoy.Try].
func (c *Comm) beginBrief(b *batch) (begun, delivered bool, _ error) {
	h, k, sig := &c.host, &b.calls[0], &b.sigs[0]
	call := h.prepared(sig)
	if len(b.calls) > 1 || sig.bytes() > briefBytes || call == nil {
		return false, false, nil
	}
	// Here each call of a burst would make its own system calls, which the worker's share.
	if call.OverSockets() && !h.convoy.Empty() {
		return false, false, nil
	}
	if !h.admits(call, k) {
		if h.convoy.Try(true); !h.admits(call, k) {
			return false, false, nil
		}
	}
	c.countBatch(b)
	err := h.join(context.Background(), call, k, sig)
	return true, err == nil && h.convoy.Try(!call.Convoys()), err
}

// add joins short collectives that follow each other into one batch.
func (l *backlog) add(b *batch) {
	for i := range b.calls {
		k := &b.calls[i]
		k.counts, k.srcCounts = slices.Clone(k.counts), slices.Clone(k.srcCounts)
	}
	k, sig := &b.calls[0], &b.sigs[0]
	b.series = len(b.calls) == 1 && !k.kind.twoSided() && k.kind != kindAllToAllV && sig.bytes() <= seriesBytes
	if n := len(l.batches); n > 0 && b.series && l.batches[n-1].series && len(l.batches[n-1].calls) < engine.ConvoyCalls {
		last := l.batches[n-1]
		last.calls, last.sigs = append(last.calls, *k), append(last.sigs, *sig)
		l.keep(b)
		return
	}
	l.batches = append(l.batches, b)
}

// keep takes a batch that is done with.
func (l *backlog) keep(b *batch) {
	const keptSpare = 64
	if b.forget(); len(l.spare) < keptSpare {
		l.spare = append(l.spare, b)
	}
}

// park, startWorker and endBacklog need the backlog's lock.
func (c *Comm) park() {
	l := &c.backlog
	if l.state = parked; l.timer == nil {
		l.timer = time.AfterFunc(parkedFor, func() {
			l.mu.Lock()
			defer l.mu.Unlock()
			if l.armed = false; l.state == parked {
				c.engines.Background.Begin()
				c.startWorker(nil)
			}
		})
	} else if !l.armed {
		l.timer.Reset(parkedFor)
	}
	l.armed = true
}

func (c *Comm) startWorker(failure error) {
	if l := &c.backlog; l.state != working {
		l.state = working
		go c.work(context.Background(), failure)
	}
}

func (c *Comm) endBacklog() {
	l := &c.backlog
	c.engines.Background.End()
	c.release()
	if l.state = idle; l.done != nil {
		close(l.done)
		l.done = nil
	}
}

// work does the backlog. Failure is that of a call after the convoy. Errors reach the waiter through Err.
func (c *Comm) work(ctx context.Context, failure error) {
	if err := cmp.Or(c.host.convoy.Run(ctx), failure); err != nil {
		_ = c.fail(ctx, err)
	}
	l := &c.backlog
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
		l.mu.Lock()
		l.keep(b)
	}
	c.endBacklog()
}

// pending returns a channel that is closed when the backlog has been done, or nil if there is none.
func (l *backlog) pending() <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.state != idle && l.done == nil {
		l.done = make(chan struct{})
	}
	return l.done
}

// adopt reports whether calls were parked, which the caller must then work off.
func (l *backlog) adopt() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.state != parked {
		return false
	}
	l.state = working
	return true
}

// awaitBacklog returns, with an error too, once no queued call uses its buffers.
func (c *Comm) awaitBacklog(ctx context.Context) error {
	if c.backlog.adopt() {
		c.work(ctx, nil)
	} else if done := c.backlog.pending(); done != nil {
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
