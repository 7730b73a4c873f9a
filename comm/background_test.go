package comm_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"go.uber.org/goleak"

	"github.com/goccl/goccl/comm"
)

// Each call takes the last one's output. One rank has queued all before the other starts.
func TestBackgroundQueueKeepsOrderWithoutItsCaller(t *testing.T) {
	ctx, comms := local(t, 2)
	data := [][]uint32{{1, 0}, {2, 0}}
	for rank, c := range comms {
		b, counts := comm.Slice(data[rank]), []int{1, 1}
		for range 5 {
			err := errors.Join(
				c.Queue().Enqueue(ctx, comm.AllReduce(b, b, comm.Sum)),
				c.Queue().Enqueue(ctx, comm.AllGatherV(b, b.Range(rank, rank+1), counts)),
				c.Queue().Enqueue(ctx, comm.Broadcast(b, 1)),
			)
			if err != nil {
				t.Fatal(err)
			}
		}
		clear(counts) // they have been copied
	}
	together(t, comms, func(c *comm.Comm) error {
		own := data[c.Rank()]
		b := comm.Slice(own)
		if err := c.AllReduce(ctx, b, b, comm.Sum); err != nil || own[0] != 3<<5 {
			return errors.Join(err, fmt.Errorf("got %v", own))
		}
		return c.Queue().Wait(ctx)
	})
}

func TestBackgroundQueueIgnoresTheContextOfEnqueue(t *testing.T) {
	ctx, comms := local(t, 2)
	brief, cancel := context.WithCancel(ctx)
	got := make([]int, 3)
	err := comms[0].Queue().Enqueue(brief, comm.Recv(comm.Slice(got), 1))
	cancel()
	err = errors.Join(err, comms[1].Send(ctx, comm.Slice([]int{4, 5, 6}), 0), comms[0].Queue().Wait(ctx))
	if err != nil || !slices.Equal(got, []int{4, 5, 6}) {
		t.Fatal(got, err)
	}
}

func TestBackgroundErrorsReachTheWaiter(t *testing.T) {
	ctx, comms := local(t, 2)
	together(t, comms, func(c *comm.Comm) error {
		b, later := comm.Slice(make([]int, 1+c.Rank())), []int{7}
		if err := c.Queue().Enqueue(ctx, comm.AllReduce(b, b, comm.Sum)); err != nil {
			return isMismatch(trial{}, err)
		}
		_ = c.Queue().Enqueue(ctx, comm.AllReduce(comm.Slice(later), comm.Slice(later), comm.Sum)) // Wait has the error too
		err := errors.Join(isMismatch(trial{}, c.Queue().Wait(ctx)), isMismatch(trial{}, c.Queue().Enqueue(ctx)), isMismatch(trial{}, c.Barrier(ctx)))
		if later[0] != 7 {
			err = errors.Join(err, errors.New("a call ran after the failure"))
		}
		return err
	})
}

func TestWaitThatEndsFailsTheBackgroundQueue(t *testing.T) {
	ctx, comms := local(t, 2)
	brief, cancel := context.WithTimeout(ctx, soon)
	defer cancel()
	b := comm.Slice(make([]int, many))
	err := errors.Join(comms[0].Queue().Enqueue(ctx, comm.Recv(b, 1)), blames(comms[0].Queue().Wait(brief), 0, context.DeadlineExceeded))
	if err = errors.Join(err, blames(comms[1].Barrier(ctx), 0, context.DeadlineExceeded)); err != nil {
		t.Fatal(err)
	}
}

func TestCloseEndsTheBackgroundQueue(t *testing.T) {
	goroutines := goleak.IgnoreCurrent()
	ctx, comms := local(t, 2)
	q, waited := comms[0].Queue(), make(chan error)
	if err := q.Enqueue(ctx, comm.Recv(comm.Slice(make([]int, few)), 1)); err != nil {
		t.Fatal(err)
	}
	go func() { waited <- q.Wait(ctx) }()
	if comms[0].Close() == nil {
		t.Error("Close did not report the cancelled call")
	}
	for _, err := range []error{<-waited, q.Enqueue(ctx), q.Wait(ctx)} {
		if !errors.Is(err, comm.ErrClosed) {
			t.Errorf("got %v, want ErrClosed", err)
		}
	}
	if err := errors.Join(blames(comms[1].Barrier(ctx), 0), comms[1].Close()); err != nil {
		t.Error(err)
	}
	goleak.VerifyNone(t, goroutines)
}

// Enqueue itself begins a short call that has been made before. Whether that ends at once,
// waits for a late rank or fails, it keeps its place in the queue.
func TestBriefCallsAreQueuedLikeAnyOther(t *testing.T) {
	for _, transport := range []string{"p2p", "shm", "tcp"} {
		t.Run(transport, func(t *testing.T) {
			t.Setenv("GOCCL_TRANSPORT", transport)
			ctx, comms := local(t, 2)
			data := [][]uint32{{1, 1}, {2, 2}}
			sum := func(c *comm.Comm, n int) comm.Call {
				b := comm.Slice(data[c.Rank()][:n])
				return comm.AllReduce(b, b, comm.Sum)
			}
			together(t, comms, func(c *comm.Comm) error { return errors.Join(c.Group(ctx, sum(c, 1)), c.Group(ctx, sum(c, 2))) })
			for _, c := range comms {
				for range 3 {
					if err := c.Queue().Enqueue(ctx, sum(c, 1)); err != nil {
						t.Fatal(err)
					}
				}
			}
			together(t, comms, func(c *comm.Comm) error {
				err := c.Queue().Wait(ctx)
				if own, calls := data[c.Rank()], c.Counters().Calls; err != nil || own[0] != 3<<4 || calls[0].Calls != 5 {
					return errors.Join(err, fmt.Errorf("got %v after %v", own, calls))
				}
				return nil
			})
			for _, c := range comms {
				if err := c.Queue().Enqueue(ctx, sum(c, 1+c.Rank())); err != nil && isMismatch(trial{}, err) != nil {
					t.Fatal(err)
				}
			}
			together(t, comms, func(c *comm.Comm) error { return isMismatch(trial{}, c.Queue().Wait(ctx)) })
		})
	}
}
