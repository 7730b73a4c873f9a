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
	steps           []step
	batches         int
	rewrite, waited bool
	floor           string
	out             io.Writer
}

func drive(ctx context.Context, args []string, out io.Writer) error {
	d := driver{out: out}
	var job harness.Job
	flags := pflag.NewFlagSet(driverCommand, pflag.ContinueOnError)
	gpu := flags.BoolP("gpu", "g", false, "buffers are on GPU 0")
	flags.IntVarP(&job.Ranks, "ranks", "n", 1, "ranks in this process")
	flags.BoolVarP(&job.Mappable, "alloc", "R", false, "buffers come from comm")
	flags.BoolVarP(&d.rewrite, "rewrite", "r", false, "rewrite the input before each call")
	flags.BoolVarP(&d.waited, "waited", "w", false, "also time calls that are waited for one by one")
	flags.IntVarP(&d.batches, "batches", "b", 1, "timed batches for each size, placement and waiting mode")
	flags.StringVar(&d.floor, "floor", "", "also measure the rates behind the memory or pcie floor")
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
	return job.Run(ctx, d.sweep)
}

func (d driver) sweep(ctx context.Context, r *harness.Rank) error {
	if r.Rank() != 0 {
		d.out = io.Discard
	}
	fmt.Fprintln(d.out, "ready")
	for i, s := range d.steps {
		c := s.asCase()
		for _, c.InPlace = range c.Collective.Placements() {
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
	return nil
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

func (d driver) measure(ctx context.Context, r *harness.Rank, c harness.Case, index int) error {
	iterations := d.steps[index].iterations
	wrong, err := r.Check(ctx, c, false)
	if err != nil {
		return err
	}
	if wrong > 0 {
		return fmt.Errorf("rank %d: %d wrong elements (in place: %t)", r.Rank(), wrong, c.InPlace)
	}
	for waited := range 1 + digit(d.waited) {
		method := harness.Method{Warmups: (iterations + 5) / 10, Iterations: iterations, Wait: waited == 1, Rewrite: d.rewrite}
		for range d.batches {
			mine, err := r.Time(ctx, c, method)
			if err != nil {
				return err
			}
			all, err := harness.Share(ctx, r, mine)
			if err != nil {
				return err
			}
			fmt.Fprintf(d.out, "sample %d %d %d %.5f\n", index, digit(c.InPlace), waited, slices.Max(all))
		}
	}
	return nil
}

func digit(b bool) int {
	if b {
		return 1
	}
	return 0
}
