package ib_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/verbs/guesttest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const patience = 2 * time.Minute

// job is ranks of this process, which divide the guest's devices among them.
type job struct {
	*testing.T
	ctx   context.Context
	comms []*comm.Comm
	log   guesttest.Log
}

func newJob(t *testing.T, size int, settings ...string) *job {
	guesttest.Require(t)
	for _, setting := range append([]string{"NCCL_P2P_DISABLE=1", "NCCL_SHM_DISABLE=1", "NCCL_IB_TIMEOUT=17"}, settings...) {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value)
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	t.Cleanup(cancel)
	j := &job{T: t, ctx: ctx}
	var err error
	if j.comms, err = comm.InitAll(ctx, size, comm.WithLogger(slog.New(slog.NewTextHandler(&j.log, &slog.HandlerOptions{Level: slog.LevelDebug})))); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { j.each((*comm.Comm).Close) })
	return j
}

func (j *job) each(f func(*comm.Comm) error) {
	j.Helper()
	errs := make([]error, len(j.comms))
	var ranks sync.WaitGroup
	for i, c := range j.comms {
		ranks.Go(func() { errs[i] = f(c) })
	}
	if ranks.Wait(); errors.Join(errs...) != nil {
		j.Fatalf("%v\n%s", errors.Join(errs...), &j.log)
	}
}

// sums makes calls of many sizes in place, and checks every element of each. It goes on
// until some calls after sabotage, if any, which runs beside them.
func (j *job) sums(kind string, sabotage func()) {
	const most = 300_001
	after, started, done := 3, make(chan struct{}), make(chan struct{})
	if sabotage == nil {
		close(done)
	} else {
		after = 6
		go func() {
			defer close(done)
			<-started
			sabotage()
		}()
	}
	start := sync.OnceFunc(func() { close(started) })
	defer func() { start(); <-done }()
	j.each(func(c *comm.Comm) error {
		return with(c, kind, most, func(m *memory) error {
			for call, left := 0, after; left > 0; call++ {
				part := series([]int{most, 3, 20_000}[call%3], func(i int) int32 { return int32(i*(c.Rank()+1) + call) })
				select { // the first element tells all ranks whether rank 0 has seen the end
				case <-done:
					part[0] = int32(1 - min(1, c.Rank()))
				default:
					part[0] = 0
				}
				b := m.Range(0, len(part))
				if err := errors.Join(m.write(part), c.AllReduce(j.ctx, b, b, comm.Sum), m.read(part)); err != nil {
					return err
				}
				for i, n := 1, c.Size(); i < len(part); i++ {
					if want := int32(i*n*(n+1)/2 + call*n); part[i] != want {
						return fmt.Errorf("call %d: element %d is %d, want %d", call, i, part[i], want)
					}
				}
				if left -= int(part[0]); call == 2 {
					start()
				}
			}
			return nil
		})
	})
}

func TestRDMAJobSurvivesACut(t *testing.T) {
	for _, test := range []struct {
		memory, devices, carryOn string
		size                     int
	}{
		{"plain", "rxe0,rxe1,rxe2", "over rxe", 3},
		{"Alloc", "rxe0,rxe1,rxe2,rxe3", "over rxe", 2},
		{"Alloc", "rxe0,rxe1", "over tcp", 2},
	} {
		t.Run(fmt.Sprint(test), func(t *testing.T) {
			j := newJob(t, test.size, "NCCL_IB_HCA="+test.devices)
			j.sums(test.memory, func() {
				if guesttest.Unplug(t, 0); test.carryOn == "over tcp" {
					guesttest.Unplug(t, 1)
				}
			})
			if len(j.log.Lines("via NET/IB")) == 0 || len(j.log.Lines(test.carryOn)) == 0 {
				t.Errorf("want a move %s, got\n%s", test.carryOn, &j.log)
			}
		})
	}
}

func TestRDMACollectivesOnRegisteredMemory(t *testing.T) {
	const size, n = 3, 30_000
	for _, kind := range []string{"Alloc", "AllocDevice"} {
		t.Run(kind, func(t *testing.T) {
			j := newJobFor(t, kind, size)
			j.each(func(c *comm.Comm) error {
				return with(c, kind, 2*size*n, func(m *memory) error { return collectives(j.ctx, c, m, n) })
			})
		})
	}
}

// collectives has the first half of m for dst, and the second for src.
func collectives(ctx context.Context, c *comm.Comm, m *memory, n int) error {
	rank, size := c.Rank(), c.Size()
	all, next, previous := size*n, (rank+1)%size, (rank+size-1)%size
	dst, src := m.Range(0, all), m.Range(all, 2*all)
	value := func(rank, i int) int32 { return int32(rank<<20 + i) }
	before := slices.Concat(slices.Repeat([]int32{-1}, all), series(all, func(i int) int32 { return value(rank, i) }))
	for _, test := range []struct {
		name  string
		calls []comm.Call
		want  []int32
	}{
		{"AllGather", []comm.Call{comm.AllGather(dst, src.Range(0, n))}, series(all, func(i int) int32 { return value(i/n, i%n) })},
		{"AllToAll", []comm.Call{comm.AllToAll(dst, src)}, series(all, func(i int) int32 { return value(i/n, rank*n+i%n) })},
		{"Broadcast", []comm.Call{comm.BroadcastFrom(dst, src, 1)}, series(all, func(i int) int32 { return value(1, i) })},
		{"ReduceScatter", []comm.Call{comm.ReduceScatter(dst.Range(0, n), src, comm.Max)}, series(n, func(i int) int32 { return value(size-1, rank*n+i) })},
		{"AllReduce", []comm.Call{comm.AllReduce(dst, src, comm.Min)}, series(all, func(i int) int32 { return value(0, i) })},
		{"Send", []comm.Call{comm.Send(src, next), comm.Recv(dst, previous)}, series(all, func(i int) int32 { return value(previous, i) })},
	} {
		after := slices.Concat(test.want, before[len(test.want):])
		if err := m.check(before, after, func() error { return c.Group(ctx, test.calls...) }); err != nil {
			return fmt.Errorf("%s: %w", test.name, err)
		}
	}
	return nil
}

func TestRDMAMismatchIsNamed(t *testing.T) {
	for _, kind := range []string{"Alloc", "AllocDevice"} {
		t.Run(kind, func(t *testing.T) {
			j := newJobFor(t, kind, 2, "NCCL_ALGO=Ring")
			j.sums(kind, nil)
			j.each(func(c *comm.Comm) error {
				return with(c, kind, 300_001, func(m *memory) error {
					b := m.Range(2*c.Rank(), m.Len())
					if err := c.AllReduce(j.ctx, b, b, comm.Sum); !errors.Is(err, comm.ErrMismatch) {
						return fmt.Errorf("want a mismatch, got %w", err)
					}
					return nil
				})
			})
		})
	}
}

func perf(t *testing.T, own [2]string, prefix, args string, during func(*guesttest.Log)) (*guesttest.Log, error) {
	return onTwoHosts(t, own, prefix+" allreduce_perf "+args, during)
}

// onTwoHosts runs a command after each host's own settings, and returns what they print.
func onTwoHosts(t *testing.T, own [2]string, command string, during func(*guesttest.Log)) (*guesttest.Log, error) {
	guesttest.Require(t)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	log := new(guesttest.Log)
	errs := make([]error, len(own))
	var ranks sync.WaitGroup
	for rank, settings := range own {
		cmd := exec.CommandContext(ctx, "env", strings.Fields(fmt.Sprintf(
			"RANK=%d NCCL_HOSTID=%[1]d WORLD_SIZE=2 NCCL_COMM_ID=127.0.0.1:29777 GOCCL_TOKEN=only-in-the-guest NCCL_DEBUG=INFO %s %s",
			rank, settings, command))...)
		cmd.Stdout, cmd.Stderr = log, log
		ranks.Go(func() { errs[rank] = cmd.Run() })
	}
	if during != nil {
		during(log)
	}
	ranks.Wait()
	return log, errors.Join(errs...)
}

// validates fails the test unless the run was right, and its output has all these texts.
func validates(t *testing.T, log *guesttest.Log, err error, texts ...string) {
	t.Helper()
	for _, text := range append(texts, "Out of bounds values : 0 OK") {
		if err != nil || len(log.Lines(text)) == 0 {
			t.Fatalf("want %q, got %v and\n%s", text, err, log)
		}
	}
}

var oneEach = [2]string{"NCCL_IB_HCA==rxe0", "NCCL_IB_HCA==rxe1"}

const sweep = "-b 8 -e 2M -f 8 -n 2"

func TestRDMAPerfValidates(t *testing.T) {
	log, err := perf(t, oneEach, "GOCCL_TRANSPORT=ib", sweep+" -R 1", nil)
	if validates(t, log, err, "via NET/IB"); len(log.Lines("WARN")) > 0 {
		t.Errorf("want no warning, got\n%s", log)
	}
}

func TestRDMAPerfUnderALowLimit(t *testing.T) {
	const limit = "setpriv --bounding-set -ipc_lock --inh-caps -ipc_lock prlimit --memlock="
	log, err := perf(t, oneEach, "GOCCL_TRANSPORT=ib "+limit+"1048576", sweep+" -R 1", nil)
	validates(t, log, err, "via NET/IB", "(ulimit -l) is 1024 KiB, so RDMA may use smaller buffers")
	log, err = perf(t, oneEach, limit+"65536", sweep, nil)
	validates(t, log, err, "via NET/Socket", "(ulimit -l) is 64 KiB")
}

func TestRDMAPerfWithALinkCut(t *testing.T) {
	log, err := perf(t, [2]string{"NCCL_IB_HCA=rxe0,rxe1", "NCCL_IB_HCA=rxe2,rxe3"}, "GOCCL_TRANSPORT=ib", "-b 256K -e 1M -i 32K -n 2", func(log *guesttest.Log) {
		for start := time.Now(); len(log.Lines(" 294912 ")) == 0 && time.Since(start) < patience; {
			time.Sleep(20 * time.Millisecond)
		}
		guesttest.Unplug(t, 2)
	})
	validates(t, log, err, "died; they carry on over rxe1:1 to rxe3:1")
}

func TestRDMAFilterThatMatchesNothing(t *testing.T) {
	log, err := perf(t, [2]string{"NCCL_IB_HCA=mlx5", ""}, "", sweep, nil)
	if err == nil || len(log.Lines("NCCL_IB_HCA=mlx5, which matches none of rxe0:1, rxe1:1")) < 2 {
		t.Errorf("want both ranks to list the devices, got %v and\n%s", err, log)
	}
}

func TestRDMAWithEightyDevices(t *testing.T) {
	guesttest.Require(t)
	if devices, _ := filepath.Glob("/sys/class/infiniband/*"); len(devices) < 80 {
		t.Skip("needs a guest with RDMA_GUEST_DEVICES=80")
	}
	log, err := perf(t, [2]string{"", "NCCL_IB_HCA=rxe7"}, "GOCCL_TRANSPORT=ib", sweep, nil)
	validates(t, log, err, "via NET/IB")

	opened := func() int {
		fds, _ := filepath.Glob("/proc/self/fd/*")
		return len(slices.DeleteFunc(fds, func(fd string) bool {
			target, _ := os.Readlink(fd)
			return !strings.HasPrefix(target, "/dev/infiniband/")
		}))
	}
	j := newJob(t, 2)
	before := opened()
	j.sums("plain", nil)
	during := opened()
	if j.each((*comm.Comm).Close); before != 0 || during != 8 || opened() != 0 {
		t.Errorf("%d, %d and %d devices are open before, during and after use; want 0, four for each rank, and 0", before, during, opened())
	}
}
