package ib_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/cuda/cudatest"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/internal/verbs/guesttest"
	"github.com/goccl/goccl/topo/topotest"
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
// until some calls after sabotage, which runs beside them.
func (j *job) sums(memory string, sabotage func()) {
	const most, after = 300_001, 6
	started, done := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		<-started
		sabotage()
	}()
	start := sync.OnceFunc(func() { close(started) })
	defer func() { start(); <-done }()
	j.each(func(c *comm.Comm) error {
		values, reduce, free, err := buffers(j.ctx, c, memory, most)
		if err != nil {
			return err
		}
		defer free()
		for call, left := 0, after; left > 0; call++ {
			part := values[:[]int{most, 3, 20_000}[call%3]]
			for i := range part {
				part[i] = int32(i*(c.Rank()+1) + call)
			}
			select { // the first element tells all ranks whether rank 0 has seen the end
			case <-done:
				part[0] = int32(1 - min(1, c.Rank()))
			default:
				part[0] = 0
			}
			if err := reduce(part); err != nil {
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
}

// buffers returns values, and a function that sums a prefix of them in that kind of memory.
func buffers(ctx context.Context, c *comm.Comm, memory string, n int) (values []int32, reduce func([]int32) error, free func(), err error) {
	values, free = make([]int32, n), func() {}
	reduce = func(part []int32) error { return c.AllReduce(ctx, comm.Slice(part), comm.Slice(part), comm.Sum) }
	switch memory {
	case "Alloc":
		values, err = comm.Alloc[int32](c, n)
		return values, reduce, func() { _ = comm.Free(values) }, err
	case "plain":
		return values, reduce, free, nil
	}
	device, err := cuda.Open(0)
	if err != nil {
		return nil, nil, nil, err
	}
	ptr, allocErr := device.Alloc(4 * n)
	stream, err := device.NewStream()
	return values, func(part []int32) error {
		b := comm.Device(uintptr(ptr), len(part), comm.TypeInt32)
		return errors.Join(device.Write(ptr, hostmem.AsBytes(part), stream), c.AllReduce(ctx, b, b, comm.Sum), device.Read(hostmem.AsBytes(part), ptr, stream))
	}, func() { _, _ = device.Free(ptr), device.DestroyStream(stream) }, errors.Join(allocErr, err)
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

func TestRDMAJobCopiesOnlyPlainMemory(t *testing.T) {
	for memory, want := range map[string]bool{"plain": false, "Alloc": true} {
		j := newJob(t, 2, "NCCL_ALGO=Ring")
		j.sums(memory, func() {})
		j.each((*comm.Comm).Close)
		if got := regexp.MustCompile(`lent=[1-9].*landed=[1-9]`).MatchString(j.log.String()); got != want {
			t.Errorf("%s memory left and arrived without a copy: %v\n%s", memory, got, &j.log)
		}
	}
}

func TestRDMACollectivesOnAllocMemory(t *testing.T) {
	const size, n = 3, 30_000
	j := newJob(t, size)
	j.each(func(c *comm.Comm) error {
		mem, err := comm.Alloc[int32](c, 2*size*n)
		if err != nil {
			return err
		}
		ctx, rank, next, previous := j.ctx, c.Rank(), (c.Rank()+1)%size, (c.Rank()+size-1)%size
		src, dst := mem[:size*n], mem[size*n:]
		value := func(rank, i int) int32 { return int32(rank<<20 + i) }
		for _, test := range []struct {
			name string
			call func() error
			got  []int32
			want func(i int) int32
		}{
			{"AllGather", func() error { return c.AllGather(ctx, comm.Slice(dst), comm.Slice(src[:n])) }, dst, func(i int) int32 { return value(i/n, i%n) }},
			{"AllToAll", func() error { return c.AllToAll(ctx, comm.Slice(dst), comm.Slice(src)) }, dst, func(i int) int32 { return value(i/n, rank*n+i%n) }},
			{"Broadcast", func() error { return c.Broadcast(ctx, comm.Slice(src), 1) }, src, func(i int) int32 { return value(1, i) }},
			{"ReduceScatter", func() error { return c.ReduceScatter(ctx, comm.Slice(dst[:n]), comm.Slice(src), comm.Max) }, dst[:n], func(i int) int32 { return value(size-1, rank*n+i) }},
			{"Send", func() error {
				if rank == 0 {
					return errors.Join(c.Send(ctx, comm.Slice(src), next), c.Recv(ctx, comm.Slice(dst), previous))
				}
				return errors.Join(c.Recv(ctx, comm.Slice(dst), previous), c.Send(ctx, comm.Slice(src), next))
			}, dst, func(i int) int32 { return value(previous, i) }},
		} {
			for i := range src {
				src[i], dst[i] = value(rank, i), -1
			}
			if err := test.call(); err != nil {
				return err
			}
			for i, got := range test.got {
				if got != test.want(i) {
					return fmt.Errorf("%s: element %d is %d, want %d", test.name, i, got, test.want(i))
				}
			}
		}
		return comm.Free(mem)
	})
}

func TestRDMAMismatchIsNamed(t *testing.T) {
	j := newJob(t, 2)
	j.sums("plain", func() {})
	j.each(func(c *comm.Comm) error {
		values, err := comm.Alloc[int32](c, 300_001)
		if err != nil {
			return err
		}
		b := comm.Slice(values[2*c.Rank():])
		if err := c.AllReduce(j.ctx, b, b, comm.Sum); !errors.Is(err, comm.ErrMismatch) {
			return fmt.Errorf("want a mismatch, got %w", err)
		}
		return comm.Free(values)
	})
}

func TestRDMAJobOnTheGPUSurvivesACut(t *testing.T) {
	for level, writes := range map[string]string{"LOC": "into host memory", "PIX": "into the GPU"} {
		t.Run(writes, func(t *testing.T) {
			guesttest.Require(t)
			cudatest.Require(t)
			j := newJob(t, 2, "NCCL_IB_HCA=rxe0,rxe1", "NCCL_NET_GDR_LEVEL="+level, "NCCL_MAX_CTAS=2",
				"NCCL_TOPO_FILE="+topotest.File(t, guesttest.Hardware("rxe0", "rxe1")))
			j.sums("device", func() { guesttest.Unplug(t, 0) })
			if len(j.log.Lines(writes)) == 0 || len(j.log.Lines("died")) == 0 {
				t.Errorf("want links that write %s and die, got\n%s", writes, &j.log)
			}
		})
	}
}

// perf runs allreduce_perf as two hosts, and returns what they print. Each rank's
// command follows its own settings, and then the prefix.
func perf(t *testing.T, own [2]string, prefix, args string, during func(*guesttest.Log)) (*guesttest.Log, error) {
	guesttest.Require(t)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	log := new(guesttest.Log)
	errs := make([]error, len(own))
	var ranks sync.WaitGroup
	for rank, settings := range own {
		cmd := exec.CommandContext(ctx, "env", strings.Fields(fmt.Sprintf(
			"RANK=%d NCCL_HOSTID=%[1]d WORLD_SIZE=2 NCCL_COMM_ID=127.0.0.1:29777 GOCCL_TOKEN=only-in-the-guest NCCL_DEBUG=INFO %s %s allreduce_perf %s",
			rank, settings, prefix, args))...)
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
	j.sums("plain", func() {})
	during := opened()
	if j.each((*comm.Comm).Close); before != 0 || during != 8 || opened() != 0 {
		t.Errorf("%d, %d and %d devices are open before, during and after use; want 0, four for each rank, and 0", before, during, opened())
	}
}
