// Package perf is the command line, table and JSON of nccl-tests, for any collective of the harness.
package perf

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"

	"github.com/spf13/pflag"

	"github.com/goccl/goccl/bench/internal/harness"
	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/launch"
)

// Main runs the benchmark for c and returns the exit status: 1 for a failure
// or a wrong element, 2 for bad flags.
func Main(c *harness.Collective, args []string, stdout, stderr io.Writer) int {
	program := programName(c)
	o, err := parse(c, args, stdout)
	if errors.Is(err, pflag.ErrHelp) {
		return 0
	}
	if err != nil {
		fmt.Fprintf(stderr, "%s: %v\nRun with -h for the flags.\n", program, err)
		return 2
	}
	b := &benchmark{options: o, program: program, args: args, stdout: stdout}
	if err := b.start(context.Background(), stderr); err != nil {
		fmt.Fprintf(stderr, "%s: %v\n", program, err)
		return 1
	}
	return 0
}

// start runs the ranks here, or in copies of this program.
func (b *benchmark) start(ctx context.Context, stderr io.Writer) error {
	settings, err := config.Load()
	if err != nil {
		return err
	}
	launcher, err := launch.Detect(settings)
	if err != nil {
		return err
	}
	if b.procs > 1 && launcher.Size > 1 {
		return fmt.Errorf("--procs cannot start processes inside a job: this is %v", launcher)
	}
	gpus, err := b.countGPUs(launcher)
	if err != nil {
		return err
	}
	job, processes, err := b.place(launcher, gpus)
	if err != nil {
		return err
	}
	if processes == 1 {
		return b.run(ctx, job)
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	// The last of equal flags counts, unless a trailing "--" has ended them.
	args := slices.DeleteFunc(slices.Clone(b.args), func(arg string) bool { return arg == "--" })
	args = append(args, "--procs=1", "--ngpus="+strconv.Itoa(b.gpus))
	return launch.Run(ctx, launch.Spec{N: processes, Path: self, Args: args, Stdout: b.stdout, Stderr: stderr})
}

// automatic reports whether neither a launcher nor a flag says how many ranks to run.
func (o *options) automatic(launcher launch.Job) bool {
	return launcher.Launcher == noLauncher && o.procs == unset && o.threads == unset && o.gpus <= 0
}

// registers reports whether buffers from cuMemAlloc are to be registered.
func (o *options) registers() bool { return o.register == 1 && o.gpus > 0 }

// noLauncher is the launcher of a process that was started by hand.
const noLauncher = "none"

// countGPUs returns zero if the buffers are to be in host memory.
func (o *options) countGPUs(launcher launch.Job) (int, error) {
	if o.gpus == 0 {
		return 0, nil
	}
	if o.automatic(launcher) || o.threads > 1 || o.gpus > 1 {
		if err := harness.SeparateStreams(); err != nil {
			return 0, err
		}
	}
	count, err := cuda.Count()
	if err == nil || o.gpus == unset && errors.Is(err, cuda.ErrNoDriver) {
		return count, nil
	}
	return 0, fmt.Errorf("cannot use a GPU (-g 0 uses host memory): %w", err)
}

// place settles -t and -g, and returns each process's job and how many processes to start.
func (o *options) place(launcher launch.Job, gpus int) (job harness.Job, processes int, err error) {
	processes = max(o.procs, 1)
	switch automatic := o.automatic(launcher); {
	case automatic && gpus == 0:
		o.gpus, processes = 0, 2
	case automatic:
		o.gpus = max(gpus, 2) // one rank would have no one to talk to
	case o.gpus == unset:
		o.gpus = min(gpus, 1)
	}
	o.threads = max(o.threads, 1)
	if o.replays > 0 && o.gpus == 0 {
		return job, 0, errors.New("-G needs device memory, and this run uses host memory")
	}
	const widestElement = 8
	job = harness.Job{
		Ranks:    o.threads * max(o.gpus, 1),
		Mappable: o.register > 0 && !o.registers(),
		Register: o.registers(),
		Bytes:    harness.Extent(int(o.sizes[len(o.sizes)-1]), o.aggregated) + o.unalign*widestElement,
	}
	for i := 0; i < job.Ranks && gpus > 0; i++ {
		job.Devices = append(job.Devices, (launcher.LocalRank*job.Ranks+i)%gpus)
	}
	if ranks := job.Ranks * processes * launcher.Size; o.root >= ranks {
		return job, 0, fmt.Errorf("-r is %d: the job has ranks 0 to %d", o.root, ranks-1)
	}
	return job, processes, job.Fits(processes)
}
