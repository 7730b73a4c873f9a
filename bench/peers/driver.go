package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/goccl/goccl/bench/internal/harness"
)

// driver measures goccl as drivers/sweep.c measures the peers, step for step,
// with the same flags and output.
type driver struct {
	steps    []step
	batches  int
	limit    float64 // microseconds
	floor    string
	peaks    bool
	variants []string // the job's
	out      io.Writer
}

func drive(ctx context.Context, args []string, out io.Writer) error {
	d := driver{out: out}
	var job harness.Job
	flags := pflag.NewFlagSet(driverCommand, pflag.ContinueOnError)
	gpu := flags.BoolP("gpu", "g", false, "buffers are on GPU 0")
	flags.IntVarP(&job.Ranks, "ranks", "n", 1, "ranks in this process")
	flags.BoolVarP(&job.Mappable, "alloc", "R", false, "buffers come from comm")
	forced := flags.Bool("forced", false, "also time the algorithms that can be forced")
	flags.Float64VarP(&d.limit, "limit", "t", 0, "microseconds to which a batch is cut, if positive")
	flags.IntVarP(&d.batches, "batches", "b", 1, "timed batches for each size, placement and waiting mode")
	flags.StringVar(&d.floor, "floor", "", "also measure the rates behind the memory or pcie floor")
	flags.BoolVar(&d.peaks, "peaks", false, "end with the most memory that was in use")
	if err := flags.Parse(args); err != nil {
		return err
	}
	for _, arg := range flags.Args() {
		s, err := parseStep(arg)
		if err != nil {
			return err
		}
		d.steps = append(d.steps, s)
	}
	job.Bytes = extent(d.steps)
	if *gpu {
		job.Devices = []int{0}
	}
	if *gpu && job.Ranks > 1 {
		if err := harness.SeparateStreams(); err != nil {
			return err
		}
	}
	if *forced {
		job.Variants = variants(*gpu)
		d.variants = job.Variants
	}
	return job.Run(ctx, d.sweep)
}

func (d driver) sweep(ctx context.Context, r *harness.Rank) error {
	if r.Rank() != 0 {
		d.out = io.Discard
	}
	fmt.Fprintln(d.out, "ready")
	for i, s := range d.steps {
		c := s.asCase(r.GPU() != nil)
		for _, c.InPlace = range s.placements() {
			if err := d.measure(ctx, r, c, i); err != nil {
				return fmt.Errorf("%s of %d bytes: %w", s.collective, s.bytes, err)
			}
		}
		if i == 0 { // links exist by now, and a later step may fail
			if err := d.describe(ctx, r, c); err != nil {
				return err
			}
		}
	}
	if !d.peaks {
		return nil
	}
	host, device, err := r.Peaks(ctx)
	fmt.Fprintf(d.out, "peak %s %g\npeak %s %g\n", hostPeak, host, devicePeak, device)
	return err
}

func (d driver) describe(ctx context.Context, r *harness.Rank, c harness.Case) error {
	route, err := r.Route(c)
	if err != nil {
		return err
	}
	about := "goccl over " + strings.Join(route.Transports, ", ")
	if r.GPU() != nil {
		about += " on " + r.GPU().Name
	}
	fmt.Fprintln(d.out, "version", about)
	switch d.floor {
	case memoryFloor:
		rate, err := r.CopyRate(ctx)
		fmt.Fprintln(d.out, "rate", copyRate, rate)
		return err
	case pcieFloor:
		up, down, both, err := r.PCIeRates(ctx)
		fmt.Fprintf(d.out, "rate %s %g\nrate %s %g\nrate %s %g\n", upRate, up, downRate, down, bothRate, both)
		return err
	}
	return nil
}

// A trial is a case on one of a rank's communicators.
type trial struct {
	variant    int    // for Use
	algorithm  string // that the variant forces
	iterations int
	duels      []duel // if it is forced
}

func (d driver) measure(ctx context.Context, r *harness.Rank, c harness.Case, index int) error {
	s := d.steps[index]
	trials, err := d.trials(ctx, r, c)
	if err != nil {
		return err
	}
	for _, t := range trials {
		if err := t.check(ctx, r, c); err != nil {
			return err
		}
		fmt.Fprintln(d.out, "algorithm", index, trials[0].algorithm) // each time, as a sign of life
	}
	for _, waited := range s.waitingModes() {
		where := fmt.Sprint(index, digit(c.InPlace), digit(waited))
		method := harness.Method{Wait: waited, Rewrite: s.has(flagRewrite)}
		samples, err := d.batchesOf(trials, s.iterations, func(t *trial, n int) (float64, error) { return t.time(ctx, r, c, method, n) })
		if err != nil {
			return err
		}
		for _, t := range trials {
			for _, duel := range t.duels {
				fmt.Fprintf(d.out, "forced %s %.5f %.5f %s\n", where, duel.forced, duel.automatic, t.algorithm)
			}
		}
		for _, each := range samples { // last, since they tell that the step is over
			fmt.Fprintf(d.out, "sample %s %.5f\n", where, each)
		}
	}
	return nil
}

// batchesOf returns the samples of the first trial, which is the automatic choice, and gives the
// others their duels with it. Further batches for a duel are no samples, since no peer gets them.
func (d driver) batchesOf(trials []*trial, iterations int, timeBatch func(t *trial, n int) (float64, error)) (samples []float64, err error) {
	for _, t := range trials {
		t.duels = nil
		if t.iterations, err = d.fit(iterations, func(n int) (float64, error) { return timeBatch(t, n) }); err != nil {
			return nil, err
		}
	}
	for batch := 0; ; batch++ {
		times := map[*trial]float64{}
		for _, t := range d.due(trials, batch) {
			if times[t], err = timeBatch(t, t.iterations); err != nil {
				return nil, err
			}
		}
		if len(times) == 0 {
			return samples[:d.batches], nil
		}
		samples = append(samples, times[trials[0]])
		for _, t := range trials[1:] {
			if forced, timed := times[t]; timed {
				t.duels = append(t.duels, duel{times[trials[0]], forced})
			}
		}
	}
}

func (t *trial) check(ctx context.Context, r *harness.Rank, c harness.Case) error {
	r.Use(t.variant)
	defer r.Use(0)
	wrong, err := r.Check(ctx, c, false)
	if err == nil && wrong > 0 {
		err = fmt.Errorf("rank %d: %d wrong elements %s", r.Rank(), wrong, placement(c.InPlace))
	}
	if err != nil {
		return fmt.Errorf("%s: %w", t.algorithm, err)
	}
	return nil
}

// time returns the slowest rank's microseconds for each iteration of a batch.
func (t *trial) time(ctx context.Context, r *harness.Rank, c harness.Case, m harness.Method, iterations int) (float64, error) {
	m.Warmups, m.Iterations = (iterations+5)/10, iterations
	r.Use(t.variant)
	mine, err := r.Time(ctx, c, m)
	r.Use(0)
	if err != nil {
		return 0, fmt.Errorf("%s: %w", t.algorithm, err)
	}
	all, err := r.Share(ctx, mine)
	if err != nil {
		return 0, err
	}
	return slices.Max(all), nil
}

// fit returns iterations, or fewer if ever longer batches show that they would pass the limit.
func (d driver) fit(iterations int, timeBatch func(n int) (float64, error)) (int, error) {
	for n := 1; d.limit > 0 && n < iterations; n *= 4 {
		each, err := timeBatch(n)
		if err != nil || each*float64(n) > d.limit/4 {
			return min(iterations, max(n, int(d.limit/each))), err
		}
	}
	return iterations, nil
}

func digit(b bool) int {
	if b {
		return 1
	}
	return 0
}
