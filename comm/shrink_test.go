package comm_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goccl/goccl/comm"
)

// shrinks replaces the rank's communicator with one of the given old ranks, and checks calls on it.
func (r *rank) shrinks(w *workspace, want []int, lost ...int) error {
	rest, err := r.Shrink(r.ctx, lost...)
	if err != nil {
		return err
	}
	old := r.Comm
	if r.Comm = rest; !slices.Equal(rest.OldRanks(), want) || rest.Size() != len(want) || want[rest.Rank()] != old.Rank() {
		return fmt.Errorf("%v has become %v, with the old ranks %v; want %v", old, rest, rest.OldRanks(), want)
	}
	if err := old.Err(); !errors.Is(err, comm.ErrClosed) {
		return fmt.Errorf("the old communicator is not closed: %w", err)
	}
	if err = errors.Join(r.sums(w, few, 3), r.sums(w, splitCount, 2)); err == nil && r.Size() > 1 {
		err = r.passes(w, func(rank int) byte { return byte(rank + 1) })
	}
	return err
}

// shrinking returns a scenario that closes whichever communicator the rank ends with.
func shrinking(name string, play func(*rank, *workspace) error) string {
	return scenario(name, func(first *rank) error {
		r := *first
		err := r.withRoom(func(w *workspace) error { return play(&r, w) })
		return errors.Join(err, r.Close())
	})
}

func (r *rank) sumsUntilFailure(w *workspace) (err error) {
	for seed := uint64(0); err == nil; seed++ {
		err = r.sums(w, splitCount, seed)
	}
	return err
}

// allBut lists the ranks of a communicator without some.
func allBut(size int, out ...int) (ranks []int) {
	for rank := range size {
		if !slices.Contains(out, rank) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

func is(err, want error) error {
	if !errors.Is(err, want) {
		return fmt.Errorf("want %q, got: %w", want.Error(), err)
	}
	return nil
}

var nobodyLost = shrinking("nobody lost", func(r *rank, w *workspace) error {
	all := allBut(r.Size())
	if err := errors.Join(r.sums(w, few, 1), r.shrinks(w, all)); err != nil {
		return fmt.Errorf("with no failure: %w", err)
	}
	err := errors.Join(r.Barrier(r.ctx), r.sums(w, few+r.Rank()%2, 1))
	if err = errors.Join(is(err, comm.ErrMismatch), r.shrinks(w, all)); err != nil {
		return fmt.Errorf("after a mismatch: %w", err)
	}
	hasty := *r
	if err = r.Barrier(r.ctx); r.Rank() == 1 {
		ctx, cancel := context.WithTimeout(r.ctx, soon)
		defer cancel()
		hasty.ctx = ctx
	}
	if err = errors.Join(blames(errors.Join(err, hasty.sumsUntilFailure(w)), 1), r.shrinks(w, all)); err != nil {
		return fmt.Errorf("after a deadline: %w", err)
	}
	return r.within(0, -r.Rank(), func(sub *rank) error { return sub.sums(w, splitCount, 2) })
})

func TestShrinkKeepsAllAfterAMismatchOrAnEndedContext(t *testing.T) {
	everywhere(t, func(device bool, over []string) []job {
		if device {
			over = over[:1]
		}
		return variants(device, over, nil, nobodyLost)[:len(over)]
	})
}

var registeredThenShrunk = scenario("registered, then shrunk", func(first *rank) error {
	r := *first
	err := r.with(lentRoom, func(w *workspace) error {
		reg, err := r.register(w.ordinary.ptr, lentRoom)
		if err = errors.Join(err, r.sumsAt(w, w.ordinary.ptr, true)); err != nil {
			return err
		}
		_ = r.Barrier(r.ctx) // a slow rank may hear of the failure already
		return r.steps(
			func() error { return errors.Join(cancelAtZero(&r, w), r.shrinks(w, allBut(r.Size()))) },
			func() error { return r.sumsAt(w, w.ordinary.ptr, true) },
			reg.Deregister,
			func() error { return r.sumsAt(w, w.ordinary.ptr, false) },
		)
	})
	return errors.Join(err, r.Close())
})

func TestDeviceMemoryIsZeroCopyAfterShrink(t *testing.T) {
	asProcesses(t, 2, emulatedMPS, lending(2, registeredThenShrunk)...)
}

func die() { _ = syscall.Kill(os.Getpid(), syscall.SIGKILL) }

// ranksOf reads a pseudo-setting's list of ranks.
func ranksOf(text string) (ranks []int) {
	for field := range strings.SplitSeq(text, ",") {
		if rank, err := strconv.Atoi(field); err == nil {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// Each wave of victims is in the numbering of its time. Its first dies during calls, and
// the rest just as they would call Shrink.
var wavesOfDeaths = shrinking("waves of deaths", func(r *rank, w *workspace) error {
	for wave := range strings.FieldsSeq(r.Env[victimKey]) {
		victims := ranksOf(wave)
		if err := r.Barrier(r.ctx); err == nil && r.Rank() == victims[0] {
			time.AfterFunc(soon, die)
		}
		if err := blames(r.sumsUntilFailure(w), victims[0]); slices.Contains(victims, r.Rank()) {
			die()
		} else if !slices.ContainsFunc(victims, func(v int) bool { return blames(r.Err(), v) == nil }) {
			return err
		}
		if err := r.shrinks(w, allBut(r.Size(), victims...)); err != nil {
			return err
		}
	}
	return nil
})

// survives checks that exactly the given processes end well, and that the others are killed.
func survives(t *testing.T, children []*child, survivors ...int) {
	t.Helper()
	for rank, c := range children {
		if slices.Contains(survivors, rank) {
			c.succeeds(t)
		} else if err := c.Wait(); err == nil || !strings.Contains(err.Error(), "killed") {
			t.Errorf("rank %d ended with %v\n%s", rank, err, &c.output)
		}
	}
}

func TestShrinkAfterDeaths(t *testing.T) {
	play := func(t *testing.T, j job, env []string, waves string, survivors ...int) {
		j.Scenario, j.Env[victimKey] = wavesOfDeaths, waves
		survives(t, startChildren(t, j.Ranks, env, j), survivors...)
	}
	t.Run("host", func(t *testing.T) {
		play(t, job{Ranks: 12, Env: settings{"GOCCL_TRANSPORT": "shm"}}, nil, "0,1,2,9 7 0,1,2,3,4 0", 10)
		play(t, job{Ranks: 5, Env: settings{"GOCCL_TRANSPORT": "tcp"}}, nil, "2 0,3", 1, 3)
	})
	t.Run("device", func(t *testing.T) { play(t, job{Ranks: 4, Device: true, Env: settings{}}, nil, "0 2", 1, 2) })
	t.Run("emulated GPU each", func(t *testing.T) {
		onEmulator(t)
		play(t, job{Ranks: 4, Device: true, Env: settings{}}, []string{"GOCCL_TEST_GPUS=4"}, "1 0", 2, 3)
	})
}

// The job's rank 0 dies. Its half of the job, the other half and the whole each shrink.
var splitThenShrunk = shrinking("split, then shrunk", func(r *rank, w *workspace) error {
	half, err := r.split(r.Rank()%2, -r.Rank())
	if err != nil {
		return err
	}
	defer func() { half.Close() }()
	if err = half.sums(w, few, 1); r.Barrier(r.ctx) == nil && r.Rank() == 0 {
		die()
	}
	want := [][]int{{0, 1}, {0, 1, 2}}[r.Rank()%2]
	if half.sumsUntilFailure(w) == nil || r.ctx.Err() != nil {
		return errors.Join(err, r.ctx.Err())
	}
	if err := errors.Join(half.shrinks(w, want), r.shrinks(w, allBut(r.Size(), 0))); err != nil {
		return err
	}
	return errors.Join(half.sums(w, splitCount, 4), r.within(r.Rank()/2, 0, func(sub *rank) error { return sub.sums(w, few, 5) }))
})

func TestSplitCommunicatorsShrink(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		survives(t, startChildren(t, 6, nil, job{Scenario: splitThenShrunk, Ranks: 6, Device: device}), 1, 2, 3, 4, 5)
	})
}

const (
	// This pseudo-setting says what the ranks that stay awake get from their first Shrink.
	outcomeKey   = "outcome"
	shortSilence = 1500 * time.Millisecond
)

// The victims freeze, and wake once the others have gone on.
var frozenRanks = shrinking("frozen ranks", func(r *rank, w *workspace) error {
	victims, pids := ranksOf(r.Env[victimKey]), make([]int, r.Size())
	if err := r.AllGather(r.ctx, comm.Slice(pids), comm.Slice([]int{os.Getpid()})); err != nil {
		return err
	}
	signal := func(s syscall.Signal) {
		for _, victim := range victims {
			_ = syscall.Kill(pids[victim], s)
		}
	}
	awake := allBut(r.Size(), victims...)
	leads := r.Rank() == awake[0]
	if leads {
		time.AfterFunc(soon, func() { signal(syscall.SIGSTOP) })
		defer signal(syscall.SIGCONT)
	}
	if _ = r.sumsUntilFailure(w); slices.Contains(victims, r.Rank()) {
		_, err := r.Shrink(r.ctx)
		return blames(err, r.Rank(), comm.ErrExcluded)
	}
	var named []int
	if r.Env[outcomeKey] == "minority" {
		// Found one after another, nine silent ranks would take five times the silence more.
		prompt, cancel := context.WithTimeout(r.ctx, 3*shortSilence)
		defer cancel()
		_, err := r.Shrink(prompt)
		if err = errors.Join(is(err, comm.ErrMinority), says(err, "cannot reach rank", "name them")); err != nil {
			return err
		}
		named = victims
		time.Sleep(10 * soon) // until all have their errors
	}
	if err := r.shrinks(w, awake, named...); err != nil {
		return err
	}
	if leads {
		signal(syscall.SIGCONT)
	}
	for seed := range uint64(30) {
		if err := r.sums(w, splitCount, 2*seed); err != nil {
			return err
		}
		time.Sleep(soon / 3)
	}
	return nil
})

func TestQuorumAndFrozenRanksThatWake(t *testing.T) {
	t.Parallel() // it mostly waits
	var groups [][]*child
	for _, c := range []struct {
		ranks            int
		victims, outcome string
	}{
		{3, "0", ""},
		{4, "1,3", ""},
		{4, "0,2", "minority"},
		{12, "3,4,5,6,7,8,9,10,11", "minority"},
	} {
		env := settings{"GOCCL_SILENCE_TIMEOUT": shortSilence.String(), victimKey: c.victims, outcomeKey: c.outcome}
		groups = append(groups, startChildren(t, c.ranks, nil, job{Scenario: frozenRanks, Ranks: c.ranks, Env: env}))
	}
	for _, children := range groups {
		survives(t, children, allBut(len(children))...)
	}
}

// shrinkAll has some of a job's ranks shrink, and checks that they alone go on.
func shrinkAll(ctx context.Context, t *testing.T, comms []*comm.Comm, survivors []int, lost ...int) []*comm.Comm {
	t.Helper()
	var old []*comm.Comm
	for _, rank := range survivors {
		old = append(old, comms[rank])
	}
	rest := make([]*comm.Comm, len(old))
	t.Cleanup(func() {
		together(t, slices.DeleteFunc(rest, func(c *comm.Comm) bool { return c == nil }), (*comm.Comm).Close)
	})
	together(t, old, func(c *comm.Comm) error {
		next, err := c.Shrink(ctx, lost...)
		if rest[slices.Index(old, c)] = next; err != nil {
			return err
		}
		if !slices.Equal(next.OldRanks(), survivors) {
			return fmt.Errorf("the old ranks are %v, want %v", next.OldRanks(), survivors)
		}
		return checkedSum(ctx, next, few)
	})
	return rest
}

func TestRanksThatClosedDoNotCount(t *testing.T) {
	ctx, comms := local(t, 6)
	together(t, comms[:3], (*comm.Comm).Close)
	rest := shrinkAll(ctx, t, comms, []int{3, 4, 5})
	time.AfterFunc(soon, func() { rest[0].Close() })
	rest = shrinkAll(ctx, t, rest, []int{1, 2})
	if err := errors.Join(rest[0].Close(), blames(rest[1].Barrier(ctx), 0)); err != nil {
		t.Fatal(err)
	}
}

func TestShrinkNamesWhomItWaitedForAndCanBeRetried(t *testing.T) {
	const size, late = 20, 18
	ctx, comms := local(t, size)
	together(t, slices.Delete(slices.Clone(comms), late, late+1), func(c *comm.Comm) error {
		short, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		_, err := c.Shrink(short)
		if c.Rank() == 2 { // its parent in the tree needs no other's answer in time
			return errors.Join(is(err, context.DeadlineExceeded), says(err, "rank 18 has not called"))
		}
		return is(err, context.DeadlineExceeded)
	})
	rest := shrinkAll(ctx, t, comms, allBut(size, late), late)
	if err := blames(second(comms[late].Shrink(ctx)), late, comm.ErrExcluded); err != nil {
		t.Error(err)
	}
	together(t, rest, func(c *comm.Comm) error { return checkedSum(ctx, c, few) })
}

func TestShrinkAgainstAnotherCall(t *testing.T) {
	ctx, comms := local(t, 2)
	together(t, comms, func(c *comm.Comm) error {
		if c.Rank() == 0 {
			if err := says(c.Barrier(ctx), "disagree", "Shrink", "Barrier"); err != nil {
				return err
			}
		}
		rest, err := c.Shrink(ctx)
		if err != nil {
			return err
		}
		return errors.Join(checkedSum(ctx, rest, few), rest.Close())
	})
}

func TestNamingARankEndsQueuedCallsThatWaitForIt(t *testing.T) {
	ctx, comms := local(t, 3)
	together(t, comms[1:], func(c *comm.Comm) error {
		b := comm.Slice([]int{1})
		return c.Queue().Enqueue(ctx, comm.AllReduce(b, b, comm.Sum))
	})
	shrinkAll(ctx, t, comms, []int{1, 2}, 0)
}

func TestShrinkRefusals(t *testing.T) {
	ctx, comms := local(t, 2)
	c := comms[0]
	for _, err := range []error{
		second(c.Shrink(noContext)), second(c.Shrink(ctx, 2)), second(c.Shrink(ctx, -1)),
		second(new(comm.Comm).Shrink(ctx)), second((*comm.Comm)(nil).Shrink(ctx)),
	} {
		if !errors.Is(err, comm.ErrArgument) {
			t.Errorf("got %v, want ErrArgument", err)
		}
	}
	if c.Err() != nil || c.OldRanks() != nil {
		t.Errorf("after refusals, the error is %v and the old ranks are %v", c.Err(), c.OldRanks())
	}
	results := make(chan error)
	for range 2 {
		go func() { results <- second(c.Shrink(ctx)) }()
	}
	err := errors.Join(is(<-results, comm.ErrBusy), c.Close(), is(<-results, comm.ErrClosed), is(second(c.Shrink(ctx)), comm.ErrClosed))
	if err != nil {
		t.Fatal(err)
	}
	// Rank 0 has had its say, so rank 1 may find it gone only after a first Shrink.
	rest, err := comms[1].Shrink(ctx)
	if err == nil && rest.Size() == 2 {
		rest, err = rest.Shrink(ctx)
	}
	if err != nil || rest.Size() != 1 || rest.Close() != nil {
		t.Fatal(rest, err)
	}
}
