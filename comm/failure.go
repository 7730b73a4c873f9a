package comm

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/goccl/goccl/internal/control"
	"github.com/goccl/goccl/internal/engine"
	"github.com/goccl/goccl/transport"
)

// verdictLimit is how long a rank that has only seen a symptom, such as a
// closed socket, waits to hear the cause.
const verdictLimit = 500 * time.Millisecond

// Err returns the error that ended the communicator, or nil while it works.
// Call it after waiting for queued calls by other means than [Queue.Wait].
func (c *Comm) Err() error {
	if c == nil || c.size == 0 {
		return errNilComm
	}
	if device := c.gpu.engine.Load(); device != nil && !c.engines.Aborted.Load() {
		if err := device.Fault(); err != nil {
			return c.fail(context.Background(), err)
		}
	}
	return c.outcome()
}

func (c *Comm) outcome() error {
	c.mu.Lock()
	closed := c.closed
	c.mu.Unlock()
	if closed {
		return ErrClosed
	}
	return c.firstCause()
}

// stop ends this rank's waits. The first error sticks.
func (c *Comm) stop(err error) {
	c.mu.Lock()
	if c.failure == nil {
		c.failure = err
	}
	c.mu.Unlock()
	c.engines.Aborted.Store(true)
	c.endLife()
	if device := c.gpu.engine.Load(); device != nil {
		device.Abort()
	}
}

// abort fails the job: here with err, and elsewhere with cause. Peers hear the
// cause before this rank's kernels let go, which they would take for a symptom.
func (c *Comm) abort(cause control.Cause, err error) {
	c.mu.Lock()
	if c.failure == nil {
		c.failure, c.proposed = err, cause
	}
	c.mu.Unlock()
	c.plane.Abort(cause)
	c.stop(err)
}

func (c *Comm) heardFailure(cause control.Cause) { c.stop(c.errorOf(cause)) }

// errorOf tells a rank that is itself the lost one so.
func (c *Comm) errorOf(cause control.Cause) error {
	if cause.Reason == control.Lost && cause.Rank == c.rank {
		return &RankError{c.rank, fmt.Errorf("%w: %s", ErrExcluded, cause.Text)}
	}
	return errorOf(cause)
}

func (c *Comm) heardDeparture(rank int, calls uint64) {
	c.mu.Lock()
	c.departed.all[rank] = time.Now()
	if calls < c.lastCall.Load() {
		c.departed.rank = rank
		c.lastCall.Store(calls)
	}
	c.mu.Unlock()
	c.checkDepartures()
}

// gone gives what a rank sent before it left a second to arrive.
func (c *Comm) gone(rank int) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	at, left := c.departed.all[rank]
	return left && time.Since(at) > time.Second
}

func (c *Comm) checkDepartures() {
	// Only an abort ends the waits on the control plane, such as for a new link.
	if c.history.calls.Load() > c.lastCall.Load() {
		cause := c.departure()
		c.abort(cause, errorOf(cause))
	}
}

func (c *Comm) departure() control.Cause {
	c.mu.Lock()
	defer c.mu.Unlock()
	text := fmt.Sprintf("it closed its communicator after %d calls, and another was made", c.lastCall.Load())
	return control.Cause{Reason: control.Closed, Rank: c.departed.rank, Text: text}
}

// fail ends the job because of err, and returns the job's first cause.
func (c *Comm) fail(ctx context.Context, err error) error {
	if !c.engines.Aborted.Load() {
		cause := c.diagnose(ctx, err)
		local := c.errorOf(cause)
		if cause.Rank == c.rank && cause.Reason != control.Mismatch && cause.Reason != control.Lost {
			for _, why := range []error{ctx.Err(), context.Cause(ctx)} {
				if why != nil && !errors.Is(err, why) {
					err = fmt.Errorf("%w: %w", err, why)
				}
			}
			local = &RankError{c.rank, err}
		}
		c.abort(cause, local)
	}
	return c.firstCause()
}

func (c *Comm) diagnose(ctx context.Context, err error) control.Cause {
	cause := control.Cause{Reason: control.Broken, Rank: c.rank, Text: err.Error()}
	var link *engine.LinkError
	switch {
	case errors.As(err, &cause):
	case ctx.Err() != nil && (errors.Is(err, ctx.Err()) || errors.Is(err, context.Cause(ctx))):
		cause.Reason = control.Cancelled
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			cause.Reason = control.DeadlineExceeded
		}
	case errors.Is(err, transport.ErrTag) && errors.As(err, &link):
		cause.Reason = control.Mismatch
		var agreed int64
		if cause.Text, agreed = c.compare(link.Peer, 0); agreed < 0 {
			c.awaitVerdict() // the peer may have found the difference and left
		}
		if cause.Text == "" {
			cause.Text = fmt.Sprintf("rank %d got data from rank %d that was sent by another call, or with another type or length", c.rank, link.Peer)
		}
	case errors.Is(err, engine.ErrGone) && errors.As(err, &link):
		cause.Reason, cause.Rank = control.Closed, link.Peer
		cause.Text = fmt.Sprintf("it closed its communicator while rank %d was waiting for it", c.rank)
	case errors.As(err, &link):
		cause.Rank, cause.Text = link.Peer, fmt.Sprintf("its link to rank %d failed: %v", c.rank, link.Err)
		c.awaitVerdict()
	case errors.Is(err, engine.ErrRevoked):
		c.awaitVerdict()
	}
	return cause
}

func (c *Comm) awaitVerdict() {
	ctx, cancel := context.WithTimeout(c.engines.Life, verdictLimit)
	defer cancel()
	<-ctx.Done()
}
