package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/goccl/goccl/bench/internal/size"
)

// steepest is the most that time or memory for each byte may be of that at the first size. The tenth is for noise.
const steepest = 1.1

// The kinds of memory whose peak goccl's driver reports.
const (
	hostPeak   = "host"   // resident in the largest process, with what it maps of its peers'
	devicePeak = "device" // in use on the whole GPU
)

// A curve is one measure at each size.
type curve struct {
	name   string
	values []float64
}

// checkGrowth starts goccl anew for each size, so that each has a peak of memory of its own.
func (o *options) checkGrowth(ctx context.Context, stdout, log io.Writer) (failures error) {
	for _, ranks := range o.ranks {
		for _, collective := range o.collectives {
			steps := only(o.steps(ranks), collective)
			if err := o.fits(steps, ranks); err != nil {
				return err
			}
			bySize := make([][]*contender, len(steps))
			for i := range steps {
				var err error
				if bySize[i], err = o.contenders(nil, ranks); err != nil {
					return err
				}
			}
			for round := range o.rounds {
				for i, contenders := range bySize {
					o.runRound(ctx, round, contenders, func(*contender) []step { return steps[i : i+1] }, log)
				}
			}
			err := context.Cause(ctx)
			for _, c := range slices.Concat(bySize...) {
				err = errors.Join(err, c.failures(ranks))
			}
			if err != nil {
				return errors.Join(failures, err)
			}
			for i, c := range bySize[0] {
				title := fmt.Sprintf("%s, %s, %d ranks", c.Name, collective, ranks)
				failures = errors.Join(failures, writeGrowth(stdout, title, steps, o.curves(steps, bySize, i)))
			}
		}
	}
	return failures
}

// curves returns the times and the memory of each size's own-th contender.
func (o *options) curves(steps []step, bySize [][]*contender, own int) (curves []curve) {
	add := func(name string, value func(s step, c *contender) float64) {
		values := make([]float64, len(steps))
		for i, s := range steps {
			values[i] = value(s, bySize[i][own])
		}
		curves = append(curves, curve{name, values})
	}
	for i, p := range steps[0].points() {
		if p.Waited {
			add("ms "+placement(p.InPlace), func(s step, c *contender) float64 { return median(c.samples[s.points()[i]]) / 1e3 })
		}
	}
	for _, kind := range []string{hostPeak, devicePeak}[:1+digit(o.gpu)] {
		add(kind+" MiB", func(_ step, c *contender) float64 { return c.peaks[kind] / (1 << 20) })
	}
	return curves
}

// writeGrowth returns an error for each value that has grown faster than the data.
func writeGrowth(out io.Writer, title string, steps []step, curves []curve) (failures error) {
	heads, lines := line{"size"}, make([]line, len(steps))
	for i, s := range steps {
		lines[i] = line{size.Bytes(s.bytes).String()}
	}
	for _, c := range curves {
		heads = append(heads, c.name)
		for i, s := range steps {
			growth := c.values[i] / c.values[0] * float64(steps[0].bytes) / float64(s.bytes)
			lines[i] = append(lines[i], fmt.Sprintf("%s (%.2f)", figure(c.values[i]), growth))
			if !(growth <= steepest) {
				failures = errors.Join(failures, fmt.Errorf("%s: at %s, %s has grown %.2f times as much as the data", title, lines[i][0], c.name, growth))
			}
		}
	}
	w := bufio.NewWriter(out)
	fmt.Fprintf(w, "# %s. In brackets is a figure's growth over the data's, which may be up to %v.\n", title, steepest)
	return errors.Join(cmp.Or(writeRows(w, heads.columns(), lines), w.Flush()), failures)
}
