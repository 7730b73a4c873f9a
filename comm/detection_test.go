package comm_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/comm"
)

// pace says how exactly a test holds a job to the promised times.
type pace struct {
	silence time.Duration
	slack   time.Duration // for a loaded machine
}

var brisk = pace{silence: 2 * time.Second, slack: 4 * time.Second}

func (p pace) settings(more settings) settings {
	return merged(settings{"GOCCL_SILENCE_TIMEOUT": p.silence.String()}, more)
}

// lastStamp returns when the last of some children that have ended printed an event.
func lastStamp(t *testing.T, event string, children ...*child) time.Time {
	t.Helper()
	var stamps []int64
	for _, c := range children {
		for _, m := range regexp.MustCompile(event+` at (\d+)`).FindAllStringSubmatch(c.output.String(), -1) {
			at, _ := strconv.ParseInt(m[1], 10, 64)
			stamps = append(stamps, at)
		}
	}
	if len(stamps) == 0 {
		t.Fatalf("nobody has printed %q", event)
	}
	return time.Unix(0, slices.Max(stamps))
}

// struck has the victim send itself a signal in mid-call.
func struck(signal syscall.Signal) string {
	return fault(fmt.Sprint("struck by ", signal), func(t trial) error {
		if t.Env[victimKey] == fmt.Sprint(t.Rank()) {
			time.AfterFunc(soon, func() {
				stampFault()
				_ = syscall.Kill(os.Getpid(), signal)
			})
		}
		return t.sumForever(t.ctx)
	}, func(t trial, err error) error {
		t.reportFailure(err)
		return blames(err, ranksOf(t.Env[victimKey])[0])
	})
}

var (
	killed, frozen = struck(syscall.SIGKILL), struck(syscall.SIGSTOP)
	// The ranks choose different plans.
	disagreeing = fault("disagreeing", func(t trial) error {
		stampFault()
		return t.sum(t.ctx, []int{few, many}[t.Rank()%2])
	}, func(t trial, err error) error {
		t.reportFailure(err)
		return isMismatch(t, err)
	})
)

// detection is a fault, and the times between which every survivor must report it.
type detection struct {
	job
	earliest, latest time.Duration
}

func (p pace) detections(device bool) []detection {
	of := func(scenario, transport, victim string) job {
		env := settings{"GOCCL_TRANSPORT": transport, victimKey: victim}
		if scenario == frozen { // the others must not depend on heartbeats
			env = p.settings(env)
		}
		if device {
			env[queuedKey] = "1"
			env = merged(env, narrowLinks)
		}
		return job{Scenario: scenario, Ranks: 3, Device: device, Env: env, Seed: 1}
	}
	memory := "shm"
	if device {
		memory = "p2p"
	}
	return []detection{
		{of(frozen, memory, "0"), p.silence / 2, p.silence * 3 / 2},
		{of(frozen, "tcp", "2"), p.silence / 2, p.silence * 3 / 2},
		{of(killed, memory, "0"), 0, time.Second},
		{of(killed, "tcp", "2"), 0, time.Second},
		{of(disagreeing, memory, ""), 0, 2 * time.Second},
		{of(sendFirst, memory, ""), 0, 3 * time.Second},
	}
}

func (p pace) check(t *testing.T, d detection) {
	children := startChildren(t, d.Ranks, nil, d.job)
	survivors := slices.Clone(children)
	victim, err := strconv.Atoi(d.Env[victimKey])
	if err == nil {
		survivors = slices.Delete(survivors, victim, victim+1)
	}
	if agree(t, 1, survivors); err == nil {
		_, _ = children[victim].Process.Kill(), children[victim].Wait() // it is dead or frozen
	}
	took := lastStamp(t, "noticed", survivors...).Sub(lastStamp(t, "fault", children...))
	t.Logf("%v: all knew after %v", d.job, took)
	if took < d.earliest || took > d.latest+p.slack {
		t.Errorf("%v: want %v to %v", d.job, d.earliest, d.latest)
	}
}

func TestFrozenRankZeroIsFoundInTime(t *testing.T) {
	t.Parallel()
	eachMemory(t, func(t *testing.T, device bool) {
		t.Parallel()
		brisk.check(t, brisk.detections(device)[0])
	})
}

// pids returns the ranks' processes.
func (r *rank) pids() ([]int, error) {
	pids := make([]int, r.Size())
	return pids, r.AllGather(r.ctx, comm.Slice(pids), comm.Slice([]int{os.Getpid()}))
}

// Rank 0 freezes the rest, and closes: at once, in a call, or with one queued.
var closedAlone = scenario("closed alone", func(r *rank) error {
	return r.with(4*many, func(w *workspace) error {
		t := trial{r, w.shared}
		pids, err := r.pids()
		if err = errors.Join(err, t.sum(r.ctx, many)); err != nil || r.Rank() != 0 {
			_ = t.sumTooLate() // the job has ended, one way or another
			return err
		}
		for _, pid := range pids[1:] {
			_ = syscall.Kill(pid, syscall.SIGSTOP)
		}
		switch b := t.ints(many); r.Seed % 3 {
		case 1:
			go func() { _ = t.sum(r.ctx, many) }() // Close waits for it
		case 2:
			err = r.queue(w).Enqueue(r.ctx, comm.AllReduce(b, b, comm.Sum))
		}
		time.Sleep(soon)
		stamp("closing")
		_ = r.Close() // it may say that it has cancelled the call
		stamp("closed")
		if err = errors.Join(err, t.ownsBuffer(func() {})); err != nil {
			return err
		}
		os.Exit(0) // the rest of a relay's farewell is not the caller's to wait for
		return nil
	})
})

func (p pace) checkClose(t *testing.T, device bool, transport string, seed uint64) {
	env := settings{"GOCCL_TRANSPORT": transport}
	closer := startChildren(t, 2, nil, job{Scenario: closedAlone, Ranks: 2, Device: device, Env: env, Seed: seed})[0]
	closer.succeeds(t)
	took := lastStamp(t, "closed", closer).Sub(lastStamp(t, "closing", closer))
	t.Logf("device %v, %s, case %d: Close took %v", device, transport, seed, took)
	if took > time.Second+p.slack {
		t.Error("that is over a second")
	}
}

func TestCloseDoesNotWaitForFrozenPeers(t *testing.T) {
	t.Parallel()
	eachMemory(t, func(t *testing.T, device bool) {
		t.Parallel()
		brisk.checkClose(t, device, "tcp", 2)
	})
}

// Rank 1 has one thread for many goroutines that never yield, and rank 2 keeps every core
// busy. Rank 0 lets both run a fifth of the time, as a CPU quota does, and once not at all.
var busyRanks = scenario("busy ranks", func(r *rank) error {
	silence, err := time.ParseDuration(r.Env["GOCCL_SILENCE_TIMEOUT"])
	pids, gatherErr := r.pids()
	if err = errors.Join(err, gatherErr); err != nil {
		return err
	}
	if r.Rank() == 1 {
		runtime.GOMAXPROCS(1)
	}
	var done atomic.Bool
	defer done.Store(true)
	for range 4 * runtime.GOMAXPROCS(0) * min(1, r.Rank()) {
		go func() {
			for !done.Load() {
			}
		}()
	}
	if r.Rank() == 0 {
		const period = 100 * time.Millisecond
		for start, pause := time.Now(), silence*3/10; time.Since(start) < silence*3/2; pause = period * 4 / 5 {
			_, _ = syscall.Kill(pids[1], syscall.SIGSTOP), syscall.Kill(pids[2], syscall.SIGSTOP)
			time.Sleep(pause)
			_, _ = syscall.Kill(pids[1], syscall.SIGCONT), syscall.Kill(pids[2], syscall.SIGCONT)
			time.Sleep(period / 5)
		}
	} else {
		time.Sleep(silence * 5 / 4) // it makes no call for longer than the silence
	}
	return checkedSum(r.ctx, r.Comm, few)
})

func TestBusyOrPausedRanksAreNotLost(t *testing.T) {
	t.Parallel()
	asProcesses(t, 3, nil, job{Scenario: busyRanks, Ranks: 3, Env: pace{silence: 4 * time.Second}.settings(nil)})
}

// checkLateRanks has rank 1 stay away from a collective, and rank 2 from a transfer of
// another communicator's, until both have been named.
func (p pace) checkLateRanks(t *testing.T) {
	log := &process{t: t}
	option, err := comm.WithSettings(p.settings(nil))
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 2*jobLimit)
	defer cancel()
	_, summing := local(t, 3, option, comm.WithLogger(loggerTo(log)))
	_, sending := local(t, 3, option, comm.WithLogger(loggerTo(log)))
	ended, start := make(chan error, 3), time.Now()
	go func() { ended <- checkedSum(ctx, summing[0], few) }()
	go func() { ended <- checkedSum(ctx, summing[2], few) }()
	go func() { ended <- sending[0].Recv(ctx, comm.Slice([]int8{0}), 2) }()
	log.awaitOutput("rank 1 is alive but has not made call 1")
	t.Logf("named after %v", time.Since(start))
	if time.Since(start) < 3*p.silence {
		t.Error("that is too early")
	}
	log.awaitOutput("rank 2 is alive but has not made its end of a transfer; rank 0 has waited")
	err = errors.Join(checkedSum(ctx, summing[1], few), sending[2].Send(ctx, comm.Slice([]int8{1}), 0), <-ended, <-ended, <-ended)
	if err != nil || strings.Contains(log.String(), "rank 0 is alive") || strings.Contains(log.String(), "rank 2 is alive but has not made call") {
		t.Errorf("%v\n%s", err, log)
	}
}

func TestLateRanksAreNamedAndWaitedFor(t *testing.T) {
	t.Parallel()
	pace{silence: time.Second}.checkLateRanks(t)
}

func cpuTime() time.Duration {
	var used unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &used) // the clock exists
	return time.Duration(used.Nano())
}

var idleRanks = scenario("idle ranks", func(r *rank) error {
	const spell = 2 * time.Second
	err := errors.Join(checkedSum(r.ctx, r.Comm, few), r.Barrier(r.ctx))
	time.Sleep(10 * soon)
	before := cpuTime()
	time.Sleep(spell)
	if used := cpuTime() - before; used > spell/100 {
		err = errors.Join(err, fmt.Errorf("an idle rank has used %v in %v", used, spell))
	}
	return errors.Join(err, r.Barrier(r.ctx))
})

func TestIdleRanksUseUnderAPercent(t *testing.T) {
	t.Parallel()
	asProcesses(t, 3, nil, job{Scenario: idleRanks, Ranks: 3})
}

// A rank that spun through its turns on the core would spend milliseconds on each call.
var crowdedRanks = scenario("crowded ranks", func(r *rank) error {
	const calls = 200
	err := checkedSum(r.ctx, r.Comm, few)
	before := cpuTime()
	for i := 0; i < calls && err == nil; i++ {
		err = checkedSum(r.ctx, r.Comm, few)
	}
	if each := (cpuTime() - before) / calls; each > time.Millisecond {
		err = errors.Join(err, fmt.Errorf("a call has used %v", each))
	}
	return err
})

func TestEightRanksOnOneCoreYield(t *testing.T) {
	runtime.LockOSThread() // children inherit the thread's affinity, and it ends with the test
	var allowed, one unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		t.Fatal(err)
	}
	for cpu := 0; one.Count() == 0; cpu++ {
		if allowed.IsSet(cpu) {
			one.Set(cpu)
		}
	}
	if err := unix.SchedSetaffinity(0, &one); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.SchedSetaffinity(0, &allowed) }() // it may be the main thread, which stays
	asProcesses(t, 8, nil, job{Scenario: crowdedRanks, Ranks: 8})
}

// Rank 1 may make no file of any size, and shared memory is one.
var starvedRank = fault("starved rank", func(t trial) error {
	if t.Rank() == 1 {
		if err := unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{}); err != nil {
			return err
		}
	}
	// Transfers have links of their own.
	in := t.memory.buffer(many, few, comm.TypeInt32)
	if err := t.Group(t.ctx, comm.Send(t.ints(few), t.after(1)), comm.Recv(in, t.after(-1))); err != nil {
		return err
	}
	return t.sumTooLate()
}, func(t trial, err error) error {
	t.reportFailure(err)
	return says(err, "bytes of shared memory", "file too large")
})

func TestFailedAllocationFailsEveryRank(t *testing.T) {
	sideBySide(t, nil, job{Scenario: starvedRank, Ranks: 3, Env: settings{"GOCCL_TRANSPORT": "shm"}})
}

func loggerTo(p *process) *slog.Logger { return slog.New(slog.NewTextHandler(p, nil)) }
