package comm_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda/cudatest"
)

const (
	// These pseudo-settings vary a trial.
	queuedKey, coldKey, victimKey = "queued", "cold", "victim"

	few, many = 100, 1 << 19 // elements, for which different plans are chosen
	soon      = 30 * time.Millisecond
)

var transports = []string{"p2p", "shm", "tcp"}

// trial is a rank in a job that is going to fail.
type trial struct {
	*rank
	memory memory
}

// fault returns a scenario in which play must give an error that passes judge.
// The buffer must then be the rank's own again, in a CUDA context that works.
func fault(name string, play func(trial) error, judge func(trial, error) error) string {
	return scenario(name, func(r *rank) error {
		return r.with(4*many, func(w *workspace) error {
			t := trial{r, w.pick(r.Seed%3 != 0)}
			var err error
			if r.Env[coldKey] == "" {
				// A slow rank may hear of the fault in these calls already.
				if err = t.sum(r.ctx, many); err == nil {
					err = t.sum(r.ctx, few)
				}
			}
			if err == nil {
				err = play(t)
			}
			if verdict := judge(t, err); verdict != nil {
				return verdict
			}
			if again := t.sum(r.ctx, few); again == nil || again.Error() != err.Error() {
				return fmt.Errorf("after %q the next call gave: %w", err.Error(), again)
			}
			return t.ownsBuffer(func() { time.Sleep(5 * time.Millisecond) })
		})
	})
}

func (t trial) ownsBuffer(meanwhile func()) error {
	mark := bytes.Repeat([]byte{0x5a + byte(t.Rank())}, 4*many)
	err := t.memory.write(0, mark)
	meanwhile()
	return errors.Join(err, t.memory.expect("the buffer, after the failure,", 0, mark))
}

func (t trial) reduce(ctx context.Context, count int, dataType comm.DataType, op comm.Op) error {
	b := t.memory.buffer(0, count, dataType)
	if t.Env[queuedKey] == "" {
		return t.AllReduce(ctx, b, b, op)
	}
	q := t.Stream(uintptr(t.memory.stream))
	_ = q.Enqueue(ctx, comm.AllReduce(b, b, op)) // Wait has the error too
	return q.Wait(ctx)
}

func (t trial) sum(ctx context.Context, count int) error {
	return t.reduce(ctx, count, comm.TypeInt32, comm.Sum)
}

func (t trial) sumForever(ctx context.Context) (err error) {
	for i := 0; err == nil; i++ {
		err = t.sum(ctx, []int{many, many, few}[i%3])
	}
	return err
}

// sumTooLate stays away until the job has failed.
func (t trial) sumTooLate() error {
	for t.Err() == nil && t.ctx.Err() == nil {
		time.Sleep(time.Millisecond)
	}
	return t.sum(t.ctx, many)
}

func blames(err error, rank int, kinds ...error) error {
	var lost *comm.RankError
	ok := errors.As(err, &lost) && lost.Rank == rank
	for _, kind := range kinds {
		ok = ok && errors.Is(err, kind)
	}
	if !ok {
		return fmt.Errorf("want a RankError for rank %d %v, got: %w", rank, kinds, err)
	}
	return nil
}

var errBored = errors.New("bored")

var cancelledWait = fault("cancelled wait", func(t trial) error {
	switch t.Rank() {
	case 0:
		return t.sum(t.ctx, many)
	case 1:
		return t.sumTooLate()
	}
	ctx, cancel := context.WithCancelCause(t.ctx)
	time.AfterFunc(soon, func() { cancel(errBored) })
	return t.sum(ctx, many)
}, func(t trial, err error) error {
	if t.Rank() == 2 {
		return blames(err, 2, context.Canceled, errBored)
	}
	return blames(err, 2, context.Canceled)
})

var deadlineInFlight = fault("deadline in flight", func(t trial) error {
	if t.Rank() != 1 {
		return t.sumForever(t.ctx)
	}
	ctx, cancel := context.WithTimeout(t.ctx, soon)
	defer cancel()
	return t.sumForever(ctx)
}, func(_ trial, err error) error { return blames(err, 1, context.DeadlineExceeded) })

func blamesCloser(t trial, err error) error {
	if t.Rank() != 0 {
		return blames(err, 0)
	}
	if !errors.Is(err, comm.ErrClosed) {
		return fmt.Errorf("want ErrClosed, got: %w", err)
	}
	return nil
}

var closedDuringCall = fault("closed during a call", func(t trial) error {
	switch t.Rank() {
	case 0:
		time.AfterFunc(soon, func() { t.Close() })
	case 1:
		return t.sumTooLate()
	}
	return t.sum(t.ctx, many)
}, blamesCloser)

var closedTooEarly = fault("closed too early", func(t trial) error {
	if t.Rank() == 0 {
		if err := t.Close(); err != nil {
			return err
		}
	}
	return t.sum(t.ctx, many)
}, blamesCloser)

// variants returns three-rank jobs over each transport, blocking and queued.
// The scenarios and the algorithms take turns.
func variants(device bool, over []string, extra settings, names ...string) (jobs []job) {
	for _, queued := range []string{"", "1"} {
		for _, transport := range over {
			env := settings{"GOCCL_TRANSPORT": transport, queuedKey: queued, "NCCL_ALGO": []string{"", "Ring", "", "Tree", ""}[len(jobs)%5]}
			maps.Copy(env, extra)
			jobs = append(jobs, job{Scenario: names[len(jobs)%len(names)], Ranks: 3, Device: device, Env: env})
		}
		if !device {
			break
		}
	}
	return jobs
}

// everywhere plays a set of jobs in each arrangement of ranks.
func everywhere(t *testing.T, jobs func(device bool, over []string) []job) {
	t.Run("host goroutines", func(t *testing.T) { asGoroutines(t, jobs(false, transports)...) })
	t.Run("host processes", func(t *testing.T) { asProcesses(t, 3, nil, jobs(false, transports[1:])...) })
	t.Run("device goroutines", func(t *testing.T) { asGoroutines(t, jobs(true, transports)...) })
	t.Run("device processes", func(t *testing.T) {
		all := jobs(true, transports)
		if cudatest.Require(t) {
			asProcesses(t, 3, nil, all...)
			return
		}
		// Processes take slow turns on a real GPU.
		var some []job
		for i := 0; i < len(all); i += 4 {
			some = append(some, all[i])
		}
		asProcesses(t, 3, nil, some...)
	})
	t.Run("emulated GPU each", func(t *testing.T) {
		onEmulator(t)
		asProcesses(t, 3, []string{"GOCCL_TEST_GPUS=3"}, jobs(true, transports[:1])...)
	})
}

func TestEndedContextOrCloseFailsEveryRank(t *testing.T) {
	everywhere(t, func(device bool, over []string) (jobs []job) {
		for _, name := range []string{cancelledWait, deadlineInFlight, closedDuringCall, closedTooEarly} {
			jobs = append(jobs, variants(device, over, nil, name)...)
			jobs = append(jobs, variants(device, over[:1], settings{coldKey: "1"}, name)[0])
		}
		return jobs
	})
}

// mismatch has rank 1 make another call than the sum that the others make.
func mismatch(shown string, odd func(trial) error) string {
	return fault("mismatch: "+shown, func(t trial) error {
		if t.Rank() == 1 {
			return odd(t)
		}
		return t.sum(t.ctx, few)
	}, func(_ trial, err error) error {
		if !errors.Is(err, comm.ErrMismatch) || !strings.Contains(err.Error(), shown) || !strings.Contains(err.Error(), usualCall) {
			return fmt.Errorf("want ErrMismatch with both calls, got: %w", err)
		}
		return nil
	})
}

var (
	usualCall = fmt.Sprintf("%v of %d int32", comm.Sum, few)
	// The ranks meet, and see each other's signatures.
	closeMismatches = []string{
		mismatch("of 101 int32", func(t trial) error { return t.sum(t.ctx, few+1) }),
		mismatch("of 100 uint32", func(t trial) error { return t.reduce(t.ctx, few, comm.TypeUint32, comm.Sum) }),
		mismatch(fmt.Sprint(comm.Max, " of"), func(t trial) error { return t.reduce(t.ctx, few, comm.TypeInt32, comm.Max) }),
	}
	// The ranks may never meet.
	farMismatches = []string{
		mismatch("of 524288 int32", func(t trial) error { return t.sum(t.ctx, many) }),
		mismatch("Barrier", func(t trial) error { return t.Barrier(t.ctx) }),
		mismatch("of 0 int32", func(t trial) error {
			_ = t.sum(t.ctx, 0) // on a GPU it waits for nobody
			return t.sumTooLate()
		}),
	}
	// The call after the extra one must not pass for the others' call.
	extraCall = mismatch("of 0 uint8", func(t trial) error {
		_ = t.reduce(t.ctx, 0, comm.TypeUint8, comm.Sum)
		return t.sum(t.ctx, few)
	})
)

func TestMismatchShowsBothCalls(t *testing.T) {
	everywhere(t, func(device bool, over []string) []job {
		if device {
			return append(variants(true, over, nil, append(closeMismatches, extraCall)...), variants(true, over[:1], nil, farMismatches[0])...)
		}
		var jobs []job
		for _, name := range slices.Concat(closeMismatches, farMismatches, []string{extraCall}) {
			jobs = append(jobs, variants(false, over, nil, name)...)
		}
		return jobs
	})
}

var differentFactors = fault("different factors", func(t trial) error {
	return t.reduce(t.ctx, few, comm.TypeFloat32, comm.ScaledSum(float64(t.Rank()%2)))
}, func(_ trial, err error) error {
	if !errors.Is(err, comm.ErrMismatch) {
		return fmt.Errorf("want ErrMismatch, got: %w", err)
	}
	return nil
})

func TestDifferentFactorsAreAMismatch(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		asGoroutines(t, variants(device, transports, nil, differentFactors)...)
	})
}

func TestMismatchOfRanksThatNeverMeet(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		for i, name := range farMismatches {
			jobs := variants(device, transports[i:i+1], settings{coldKey: []string{"1", "", ""}[i]}, name)
			asGoroutines(t, jobs[i%len(jobs)])
		}
	})
}

var killedRank = fault("killed rank", func(t trial) error {
	if t.Env[victimKey] == fmt.Sprint(t.Rank()) {
		time.AfterFunc(soon, func() { _ = syscall.Kill(os.Getpid(), syscall.SIGKILL) })
	}
	return t.sumForever(t.ctx)
}, func(t trial, err error) error { return blames(err, int(t.Env[victimKey][0]-'0')) })

func TestKilledRankIsNamedByEverySurvivor(t *testing.T) {
	kill := func(t *testing.T, env []string, jobs []job) {
		var groups [][]*child
		for i, j := range jobs {
			j.Env[victimKey], j.Seed = fmt.Sprint(i%3), uint64(i+1)
			groups = append(groups, startChildren(t, 3, env, j))
		}
		for i, children := range groups {
			for rank, c := range children {
				if rank != i%3 {
					c.succeeds(t)
				} else if err := c.Wait(); err == nil || !strings.Contains(err.Error(), "killed") {
					t.Errorf("the victim ended with %v\n%s", err, &c.output)
				}
			}
		}
	}
	t.Run("host", func(t *testing.T) {
		kill(t, nil, variants(false, []string{"shm", "tcp", "shm", "shm"}, nil, killedRank))
	})
	t.Run("device", func(t *testing.T) {
		jobs := variants(true, transports, nil, killedRank)
		if !cudatest.Require(t) {
			jobs = jobs[3:4] // processes are dear on a real GPU
		}
		kill(t, nil, jobs)
	})
	t.Run("emulated GPU each", func(t *testing.T) {
		onEmulator(t)
		kill(t, []string{"GOCCL_TEST_GPUS=3"}, variants(true, transports, nil, killedRank))
	})
}

// Rank 0 freezes rank 1 in mid-call, and wakes it once the call has failed.
var frozenRank = scenario("frozen rank", func(r *rank) error {
	return r.with(4*many, func(w *workspace) error {
		t, pid := trial{r, w.shared}, []int{r.Rank() * os.Getpid()}
		if err := errors.Join(r.AllReduce(r.ctx, comm.Slice(pid), comm.Slice(pid), comm.Max), t.sum(r.ctx, many)); err != nil {
			return err
		}
		if r.Rank() == 1 {
			return blames(t.sumForever(r.ctx), 0, context.Canceled)
		}
		ctx, cancel := context.WithCancel(r.ctx)
		time.AfterFunc(soon, func() {
			_ = syscall.Kill(pid[0], syscall.SIGSTOP)
			time.AfterFunc(soon, cancel)
		})
		return errors.Join(blames(t.sumForever(ctx), 0, context.Canceled), t.ownsBuffer(func() {
			_ = syscall.Kill(pid[0], syscall.SIGCONT)
			time.Sleep(2 * soon)
		}))
	})
})

func TestFrozenRankWakesInVain(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		over := []string{"shm", "shm", "shm", "shm", "tcp"}
		if device {
			over = []string{"p2p,shm", "shm", "tcp"} // the process id travels in host memory
		}
		var jobs []job
		for _, transport := range over {
			jobs = append(jobs, job{Scenario: frozenRank, Ranks: 2, Device: device, Env: settings{"GOCCL_TRANSPORT": transport}})
		}
		asProcesses(t, 2, nil, jobs...)
	})
}

var closeAtOnce = scenario("close at once", func(r *rank) error {
	c := call{dataType: comm.TypeInt32, op: comm.Sum, count: []int{1, 3000, many / 2}[r.Seed%3], seed: r.Seed}
	return r.with(4*c.count, func(w *workspace) error {
		t := trial{r, w.pick(r.Seed%2 == 0)}
		return errors.Join(t.memory.write(0, c.input(r.Rank())), t.sum(r.ctx, c.count), r.Close(),
			t.memory.expect("dst", 0, c.result(r.Size())))
	})
})

func TestCloseAfterTheLastCallDisturbsNobody(t *testing.T) {
	everywhere(t, func(device bool, over []string) (jobs []job) {
		rounds := 16
		if device {
			rounds = 2
		}
		for round := range rounds {
			jobs = append(jobs, variants(device, over, settings{"NCCL_ALGO": algorithms[(round+2)%4]}, closeAtOnce)...)
		}
		return jobs
	})
}

// together has every rank do f.
func together(t *testing.T, comms []*comm.Comm, f func(*comm.Comm) error) {
	t.Helper()
	failures := make([]error, len(comms))
	var ranks sync.WaitGroup
	for i, c := range comms {
		ranks.Go(func() { failures[i] = f(c) })
	}
	ranks.Wait()
	if err := errors.Join(failures...); err != nil {
		t.Fatal(err)
	}
}

// local returns a job in this process, and a context that outlasts it.
func local(t *testing.T, n int, opts ...comm.Option) (context.Context, []*comm.Comm) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	t.Cleanup(cancel)
	comms, err := comm.InitAll(ctx, n, opts...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { together(t, comms, (*comm.Comm).Close) })
	return ctx, comms
}

// Rank 2 waits for links to ranks that never come, and that are not the one that leaves.
func TestDepartureEndsAWaitForLinks(t *testing.T) {
	t.Setenv("NCCL_ALGO", "Ring")
	ctx, comms := local(t, 4)
	time.AfterFunc(soon, func() { comms[0].Close() })
	b := comm.Slice(make([]int32, few))
	if err := errors.Join(blames(comms[2].AllReduce(ctx, b, b, comm.Sum), 0), ctx.Err()); err != nil {
		t.Fatal(err)
	}
}

func TestSecondGoroutineIsTurnedAway(t *testing.T) {
	ctx, comms := local(t, 2)
	results := make(chan error)
	for range 2 {
		go func() { results <- comms[0].Barrier(ctx) }()
	}
	if err := <-results; !errors.Is(err, comm.ErrBusy) {
		t.Errorf("got %v, want ErrBusy", err)
	}
	if err := errors.Join(comms[0].Err(), comms[1].Barrier(ctx), <-results); err != nil {
		t.Fatal(err)
	}
	together(t, comms, func(c *comm.Comm) error { return c.Barrier(ctx) })
}
