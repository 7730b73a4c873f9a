package comm_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/goccl/goccl/comm"
)

// Each rank has its own way to make a run of calls: grouped, queued or one by one.
var convoysAgree = scenario("convoys agree", func(r *rank) error {
	const calls, longest = 40, 6000
	random := rand.New(rand.NewPCG(r.Seed, 0))
	return r.with(calls*8*longest*r.Size(), func(w *workspace) error {
		for round := range 3 * len(collectives) {
			name, root, at := collectives[round%len(collectives)], random.IntN(r.Size()), 0
			counts := []int{0, 1, 1 + random.IntN(40), 1 + random.IntN(longest), 1 + random.IntN(longest)}
			var samples []bound
			var groups [][]comm.Call
			for range 2 + random.IntN(calls-1) {
				b := r.bind(evenSample(name, r.Size(), root, counts[random.IntN(len(counts))], 0), w.pick(round%2 == 0), at)
				samples, groups, at = append(samples, b), append(groups, b.calls(r.Rank(), b.out, b.in)), b.dstAt+4*b.out.Len()
			}
			err := r.verify(func() (err error) {
				way := (r.Rank() + round/len(collectives)) % 3
				if way == 0 && name != "AllReduce" { // those would fuse
					return r.Group(r.ctx, slices.Concat(groups...)...)
				}
				for _, group := range groups {
					if way == 2 {
						err = errors.Join(err, r.Group(r.ctx, group...))
					} else {
						err = errors.Join(err, r.Queue().Enqueue(r.ctx, group...))
					}
				}
				return errors.Join(err, r.Queue().Wait(r.ctx))
			}, samples...)
			if err != nil {
				return fmt.Errorf("round %d: %w", round, err)
			}
		}
		return nil
	})
})

func TestRanksNeedNotConvoyAlike(t *testing.T) {
	asGoroutines(t, slices.Concat(over(transports, convoysAgree, false, 3, nil), over(transports, convoysAgree, false, 2, nil))...)
	asProcesses(t, 2, nil, over(transports[1:], convoysAgree, false, 2, nil)...)
}

// gathers returns AllGathers of a byte from each rank, which all ranks have planned.
func gathers(ctx context.Context, t *testing.T, comms []*comm.Comm, n int) (calls [][]comm.Call) {
	t.Helper()
	calls = make([][]comm.Call, len(comms))
	together(t, comms, func(c *comm.Comm) error {
		for range n {
			calls[c.Rank()] = append(calls[c.Rank()], comm.AllGather(comm.Slice(make([]int8, c.Size())), comm.Slice([]int8{1})))
		}
		return c.Group(ctx, calls[c.Rank()]...)
	})
	return calls
}

func TestAGroupSendsAheadOfALateRank(t *testing.T) {
	const n = 3
	log := &process{t: t}
	option, err := comm.WithSettings(pace{silence: time.Second}.settings(settings{"GOCCL_TRANSPORT": "tcp"}))
	if err != nil {
		t.Fatal(err)
	}
	ctx, comms := local(t, 3, option, comm.WithLogger(loggerTo(log)))
	calls := gathers(ctx, t, comms, n)
	together(t, comms, func(c *comm.Comm) (err error) {
		switch c.Rank() {
		case 0:
			return c.Group(ctx, calls[0]...)
		case 2:
			log.awaitOutput(fmt.Sprint("rank 2 is alive but has not made call ", n+1))
			time.Sleep(2 * time.Second) // for a warning about the wrong rank
			if link := comms[0].Counters().Links[1]; link.Written != 2*n {
				err = fmt.Errorf("rank 0 has not sent all its parts: %+v", link)
			}
			if m := comms[0].Describe(); m.Calls != n+1 || m.Last[len(m.Last)-1].Last != n+1 {
				err = fmt.Errorf("rank 0 waits in call %d, but reports %+v", n+1, m)
			}
		}
		for _, call := range calls[c.Rank()] {
			err = errors.Join(err, c.Group(ctx, call))
		}
		return err
	})
	if strings.Contains(log.String(), "rank 1 is alive") {
		t.Errorf("rank 1 only waited:\n%s", log)
	}
}

// Rank 0 has queued all before rank 1 starts.
func TestQueuedCallsWaitForThoseThatShareTheirBuffers(t *testing.T) {
	ctx, comms := local(t, 2)
	gathers(ctx, t, comms, 1)
	data := [][]int8{{0: 1, 9: 0}, {0: 2, 9: 0}}
	for rank, c := range comms {
		b := comm.Slice(data[rank])
		// Call 2 reads what call 1 writes, and call 4 writes its own part where call 3 lands the peer's.
		for _, at := range []struct{ src, dst int }{{0, 8}, {0, 1}, {2 - rank, 3}, {0, 5}, {0, 6 - 2*rank}} {
			if err := c.Queue().Enqueue(ctx, comm.AllGather(b.Range(at.dst, at.dst+2), b.Range(at.src, at.src+1))); err != nil {
				t.Fatal(err)
			}
		}
	}
	together(t, comms, func(c *comm.Comm) error { return c.Queue().Wait(ctx) })
	if want := [][]int8{{1, 1, 2, 2, 1, 1, 1, 2, 1, 2}, {2, 1, 2, 2, 1, 2, 2, 0, 1, 2}}; !slices.EqualFunc(data, want, slices.Equal) {
		t.Errorf("got %v, want %v", data, want)
	}
}

func TestAMismatchWithinAConvoyIsNamed(t *testing.T) {
	ctx, comms := local(t, 2)
	calls := gathers(ctx, t, comms, 3)
	calls[1][2] = comm.AllGather(comm.Slice(make([]int8, 4)), comm.Slice([]int8{1, 2}))
	together(t, comms, func(c *comm.Comm) error {
		err := c.Group(ctx, calls[c.Rank()]...)
		if !errors.Is(err, comm.ErrMismatch) || !strings.Contains(err.Error(), "call 6 is AllGather(2 int8") {
			return fmt.Errorf("got %w", err)
		}
		return nil
	})
}

// A peer may be waiting for the room that they free.
func TestParkedCallsGoOnWithoutAWait(t *testing.T) {
	ctx, comms := local(t, 2)
	calls := gathers(ctx, t, comms, 1)
	for round := range uint64(2) { // the timer is new, and then reused
		if err := errors.Join(comms[0].Queue().Enqueue(ctx, calls[0]...), comms[1].Group(ctx, calls[1]...)); err != nil {
			t.Fatal(err)
		}
		for ; comms[0].Counters().Links[0].Read != 2+round; time.Sleep(time.Millisecond) {
			if ctx.Err() != nil {
				t.Fatal("rank 0 never received")
			}
		}
		if err := comms[0].Queue().Wait(ctx); err != nil {
			t.Fatal(err)
		}
	}
}

func TestParkedCallsEndWithTheWaitOrTheCommunicator(t *testing.T) {
	for want, end := range map[error]func(context.Context, *comm.Comm) error{
		context.DeadlineExceeded: func(ctx context.Context, c *comm.Comm) error { return c.Queue().Wait(ctx) },
		comm.ErrClosed:           func(ctx context.Context, c *comm.Comm) error { return errors.Join(c.Close(), c.Queue().Wait(ctx)) },
	} {
		ctx, comms := local(t, 2)
		calls := gathers(ctx, t, comms, 2)
		brief, cancel := context.WithTimeout(ctx, soon)
		defer cancel()
		q := comms[0].Queue()
		if err := errors.Join(q.Enqueue(ctx, calls[0][0]), q.Enqueue(ctx, calls[0][1]), end(brief, comms[0])); !errors.Is(err, want) {
			t.Errorf("got %v, want %v", err, want)
		}
	}
}
