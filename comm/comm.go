package comm

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/control"
	"github.com/goccl/goccl/internal/engine"
	"github.com/goccl/goccl/internal/planner"
	"github.com/goccl/goccl/internal/scope"
	"github.com/goccl/goccl/internal/spin"
	"github.com/goccl/goccl/transport/ib"
)

// Comm is one rank's membership of a job. It takes one call at a time: a second
// goroutine gets [ErrBusy]. Rank, Size, Err, Counters and Close may be called at any time.
type Comm struct {
	rank, size int
	config     *config.Config
	log        *slog.Logger
	plane      *scope.Scope
	family     *family
	job        *planner.Job
	topology   topology
	rdma       *ib.Transport

	// busy is held for a call, and by Close for good. It guards host and gpu.
	busy    atomic.Uint32
	batch   batch
	backlog backlog
	history history
	tally   tally
	pulse   pulse
	// unchecked is the latest call whose return did not show that all ranks had made it alike.
	unchecked atomic.Uint64
	// lastCall is the last call that every rank is still there for.
	lastCall atomic.Uint64
	engines  engine.Rank
	host     hostSide
	gpu      gpuSide
	lineage  lineage
	// forsaken is set by Close if the communicator had failed.
	forsaken atomic.Bool

	mu       sync.Mutex // guards the following
	failure  error
	proposed control.Cause // what this rank made of failure, if it met that itself
	departed struct {
		rank int
		all  map[int]time.Time
	}
	closed bool

	endLife    context.CancelFunc // of engines.Life
	background sync.WaitGroup
	closeDone  chan struct{}
}

var (
	errNilContext = refuse("the context is nil")
	errNilComm    = refuse("the communicator is nil, or did not come from Init")
)

// Rank returns this rank's number, from 0.
func (c *Comm) Rank() int {
	if c == nil {
		return 0
	}
	return c.rank
}

// Size returns the number of ranks, which is 0 if c did not come from Init.
func (c *Comm) Size() int {
	if c == nil {
		return 0
	}
	return c.size
}

// String keeps fmt out of the communicator's insides, which hold the job's secret.
func (c *Comm) String() string { return fmt.Sprintf("goccl rank %d of %d", c.Rank(), c.Size()) }

func (c *Comm) usable(ctx context.Context) error {
	switch {
	case c == nil || c.size == 0:
		return errNilComm
	case ctx == nil:
		return errNilContext
	case c.engines.Aborted.Load():
		return c.awaitBacklog(ctx)
	}
	return nil
}

// acquire takes the communicator for a call.
func (c *Comm) acquire(ctx context.Context) error {
	if err := c.usable(ctx); err != nil || c.busy.CompareAndSwap(0, 1) {
		return err
	}
	if err := c.awaitBacklog(ctx); err != nil || c.busy.CompareAndSwap(0, 1) {
		return err
	}
	return c.whyTaken()
}

func (c *Comm) whyTaken() error {
	if err := c.outcome(); err != nil {
		return err
	}
	return ErrBusy
}

func (c *Comm) release() { spin.Publish(&c.busy, 0) }

// begin counts a collective call, which from here on cannot be taken back.
func (c *Comm) begin(ctx context.Context, sig *signature) (seq uint64, err error) {
	// A departure that is heard of just now is left to the watchdog.
	if seq = c.history.add(sig); seq > c.lastCall.Load() {
		return seq, c.departure()
	}
	return seq, ctx.Err()
}

// Close's shares of a second: for queued calls, and then for its farewells and the driver.
const closeLimit, leaveLimit = 300 * time.Millisecond, 500 * time.Millisecond

// Close leaves the job and releases all but the memory of [Alloc] and
// [AllocDevice]. It returns within a second whatever other ranks do, and those
// still finishing a call that this rank has completed are not disturbed.
// A call in progress, or a queued one that does not end at once, fails on every rank.
// Closing again does nothing. Communicators that were split from this one go on working.
func (c *Comm) Close() error {
	if c == nil || c.size == 0 {
		return errNilComm
	}
	c.mu.Lock()
	again := c.closed
	c.closed = true
	c.mu.Unlock()
	if again {
		<-c.closeDone
		return nil
	}
	defer close(c.closeDone)
	c.plane.Adjourn()
	c.family.board.remove(c)

	interrupted := control.Cause{Reason: control.Closed, Rank: c.rank, Text: "it closed its communicator during a call"}
	var err error
	if done := c.backlog.pending(); done != nil {
		select {
		case <-done:
		case <-time.After(closeLimit):
			err = errors.New("goccl: Close has cancelled calls that were still queued")
		}
	}
	for !c.busy.CompareAndSwap(0, 1) {
		c.abort(interrupted, ErrClosed)
		c.interruptShrink()
		time.Sleep(100 * time.Microsecond)
	}
	device := c.gpu.engine.Load()
	if device != nil && !device.Drain(closeLimit) {
		c.abort(interrupted, ErrClosed)
		err = errors.New("goccl: Close has cancelled calls that were still queued on the GPU")
	}
	sound := !c.engines.Aborted.Load()
	c.forsaken.Store(!sound)
	c.stop(ErrClosed)

	// The driver frees nothing while any kernel runs, even another rank's.
	released := make(chan error, 1)
	go func() { released <- c.gpu.close() }()
	// A large job gives its farewells longer, and needs that only where ranks queue for the cores.
	left := make(chan error, 1)
	go func() { left <- c.plane.Close(c.history.calls.Load()) }()
	patience, cancel := context.WithTimeout(context.Background(), leaveLimit*time.Duration(max(1, c.job.Crowding(c.rank)/16)))
	defer cancel()
	select {
	case leaveErr := <-left:
		err = errors.Join(err, leaveErr)
	case <-patience.Done():
	}
	err = errors.Join(err, c.host.close(sound))
	c.background.Wait()
	select {
	case gpuErr := <-released:
		if gpuErr != nil {
			err = errors.Join(err, fmt.Errorf("goccl: %w", gpuErr))
		}
	case <-patience.Done():
	}
	return err
}
