package harness

import (
	"cmp"
	"context"
	"fmt"
	"os"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda"
)

// A Job is this process's share of a benchmark.
type Job struct {
	Ranks    int   // in this process
	Devices  []int // the ordinal for each of those ranks, round-robin; none for host memory
	Mappable bool  // buffers come from comm.Alloc or comm.AllocDevice
	Register bool  // buffers are given to comm.Register
	Bytes    int   // of each rank's input and of its output
	// Variants are settings, as NAME=value. Each rank gets a further communicator with each: see [Rank.Use].
	Variants []string
}

// A Rank is a communicator with its buffers. One goroutine uses it.
type Rank struct {
	*comm.Comm
	comms    []*comm.Comm // the usual one, and one for each variant
	gpu      *gpu         // nil for host memory
	src, dst memory
	bytes    int
	notes    memory // for Share
	tile     []byte
	checks   uint64
	undo     []func() error
}

// GPU returns the rank's device, or nil if its buffers are in host memory.
func (r *Rank) GPU() *cuda.Device {
	if r.gpu == nil {
		return nil
	}
	return r.gpu.Device
}

// SeparateStreams gives the streams of several GPU ranks in one process a hardware
// queue each, unless the user chose. It must precede the first use of the driver.
// A process of one rank does without: MPS admits few clients that ask for so many.
func SeparateStreams() error {
	const name = "CUDA_DEVICE_MAX_CONNECTIONS"
	return os.Setenv(name, cmp.Or(os.Getenv(name), "32"))
}

// Fits returns an error if the given number of such jobs need more host memory than the machine has.
func (j Job) Fits(processes int) error {
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err != nil {
		return fmt.Errorf("reading the size of memory: %w", err)
	}
	need := 2 * float64(j.Bytes) * float64(j.Ranks) * float64(processes)
	have := float64(info.Totalram) * float64(info.Unit)
	if len(j.Devices) == 0 && need > have {
		return fmt.Errorf("the buffers need %.1f GiB of memory, and this machine has %.1f GiB", need/(1<<30), have/(1<<30))
	}
	return nil
}

// Run joins the launcher's job, if any, and calls work for each rank of this
// process on a goroutine of its own. It returns the first error.
func (j Job) Run(ctx context.Context, work func(context.Context, *Rank) error) (err error) {
	ranks := make([]*Rank, j.Ranks)
	for i := range ranks {
		ranks[i] = &Rank{bytes: j.Bytes, tile: make([]byte, tileBytes)}
	}
	each := func(step func(ctx context.Context, i int, r *Rank) error) error {
		group, ctx := errgroup.WithContext(ctx)
		for i, r := range ranks {
			group.Go(func() error { return step(ctx, i, r) })
		}
		return group.Wait()
	}
	// Allocating and freeing can block behind another rank's waiting kernel,
	// so each is a phase in which no rank of this process is in a call.
	if err = j.join(ctx, ranks); err == nil {
		err = each(func(_ context.Context, i int, r *Rank) error { return j.equip(r, i) })
	}
	if err == nil {
		err = each(func(ctx context.Context, _ int, r *Rank) error { return r.run(ctx, work) })
	}
	closeErr := each(func(_ context.Context, _ int, r *Rank) error { return r.closeAll() })
	releaseErr := each(func(_ context.Context, _ int, r *Rank) error { return r.release() })
	return cmp.Or(err, closeErr, releaseErr)
}

func (j Job) equip(r *Rank, index int) (err error) {
	if len(j.Devices) > 0 {
		if err := r.openGPU(j.Devices[index%len(j.Devices)]); err != nil {
			return err
		}
	}
	if r.notes, err = r.allocate(r.Size()*noteBytes, false); err != nil {
		return err
	}
	for _, m := range []*memory{&r.src, &r.dst} {
		if *m, err = r.allocate(j.Bytes, j.Mappable); err != nil {
			return fmt.Errorf("allocating %d bytes: %w", j.Bytes, err)
		}
		if j.Register {
			registration, err := comm.Register(r.Comm, (*m).buffer(comm.TypeUint8))
			if err != nil {
				return err
			}
			r.onRelease(registration.Deregister)
		}
		if err := (*m).set(outOfPlaceByte); err != nil { // no timed call takes a page fault
			return err
		}
	}
	return r.drain()
}

func (r *Rank) run(ctx context.Context, work func(context.Context, *Rank) error) error {
	if err := r.Barrier(ctx); err != nil {
		return err
	}
	if err := work(ctx, r); err != nil {
		return err
	}
	return r.Barrier(ctx)
}

// drain waits for the harness's own work on the device.
func (r *Rank) drain() error {
	if r.gpu == nil {
		return nil
	}
	return r.gpu.Sync(r.gpu.stream)
}

// finish waits for queued collectives, and for all else on the stream.
func (r *Rank) finish(ctx context.Context) error {
	if r.gpu == nil {
		return nil
	}
	return r.gpu.queue.Wait(ctx)
}

// meet returns once every rank is here with its stream idle.
func (r *Rank) meet(ctx context.Context) error {
	if err := r.drain(); err != nil {
		return err
	}
	return r.Barrier(ctx)
}
