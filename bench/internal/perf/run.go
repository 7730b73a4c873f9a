package perf

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"github.com/goccl/goccl/bench/internal/harness"
	"github.com/goccl/goccl/bench/internal/size"
)

type benchmark struct {
	*options
	program string
	args    []string
	stdout  io.Writer

	watchdog *time.Timer // nil without -T
	// wrong is set by any rank of this process that sees or hears of a wrong
	// element, so the verdict does not rest on the library under test.
	wrong atomic.Bool
}

var errWrong = errors.New("validation failed: some elements are wrong")

func (b *benchmark) run(ctx context.Context, job harness.Job) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	if b.timeout > 0 {
		b.watchdog = time.AfterFunc(b.patience(), func() { cancel(fmt.Errorf("no progress for %v (-T)", b.patience())) })
		defer b.watchdog.Stop()
	}
	if err := job.Run(ctx, b.runRank); err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	if b.wrong.Load() {
		return errWrong
	}
	return nil
}

func (b *benchmark) patience() time.Duration { return time.Duration(b.timeout) * time.Second }

// runRank gives every rank the same report. Rank 0 writes it.
func (b *benchmark) runRank(ctx context.Context, r *harness.Rank) (err error) {
	out, rep := io.Discard, b.newReport()
	if r.Rank() == 0 {
		out = b.stdout
	}
	if r.Rank() == 0 && b.jsonPath != "" {
		file, createErr := createNew(b.jsonPath)
		if createErr != nil {
			return createErr
		}
		fmt.Fprintf(out, "# Writing JSON to %q\n", file.Name())
		defer func() { err = errors.Join(err, rep.save(file, err)) }()
	}
	if err := b.describe(ctx, r, rep); err != nil {
		return err
	}
	rep.writeHeader(out, b.program)
	for _, v := range b.variants {
		for _, bytes := range b.sizes {
			row, err := b.measureRow(ctx, r, b.newCase(r, v, bytes))
			if err != nil {
				return fmt.Errorf("%v, %v: %w", v, bytes, err)
			}
			rep.add(row)
			row.write(out)
		}
	}
	return rep.writeFooter(out)
}

// newCase rounds a rank's part down to 16 bytes, as nccl-tests does.
func (b *benchmark) newCase(r *harness.Rank, v variant, bytes size.Bytes) harness.Case {
	if b.collective.Parted {
		bytes -= bytes % size.Bytes(16*r.Size())
	}
	return harness.Case{
		Collective: b.collective, Type: v.typ, Op: v.op, Root: b.root,
		Count: int(bytes) / v.typ.Size(), Offset: b.unalign, Calls: b.aggregated,
	}
}

func (b *benchmark) measureRow(ctx context.Context, r *harness.Rank, c harness.Case) (row, error) {
	if b.watchdog != nil {
		b.watchdog.Reset(b.patience())
	}
	route, err := r.Route(c)
	if err != nil {
		return row{}, err
	}
	root := -1
	if c.Collective.Rooted {
		root = c.Root
	}
	result := row{
		Size: c.Bytes(), Count: c.Count / c.Collective.Parts(r.Size()), Type: typeName(c.Type), Op: opName(c.Op),
		Root: fmt.Sprintf("%6d", root), Iterations: b.iterations, Algorithm: route.Algorithm,
	}
	for _, c.InPlace = range c.Collective.Placements() {
		figures, each := &result.OutOfPlace, &result.OutOfPlaceEach
		if c.InPlace {
			figures, each = &result.InPlace, &result.InPlaceEach
		}
		if *figures, err = b.measure(ctx, r, c); err != nil {
			return row{}, err
		}
		if *each, err = b.measureEach(ctx, r, c); err != nil {
			return row{}, err
		}
	}
	return result, nil
}

func (o *options) method() harness.Method {
	return harness.Method{
		Warmups: max(o.warmups, 1), Iterations: o.iterations, Replays: o.replays,
		Wait: o.blocking != 0, Lockstep: o.blocking%2 == 1, Rewrite: o.rewrite, Rotate: true,
	}
}

// outcome is one rank's share of a cell.
type outcome struct {
	Time  float64
	Wrong int
}

func (b *benchmark) measure(ctx context.Context, r *harness.Rank, c harness.Case) (_ *cell, err error) {
	var mine outcome
	mine.Time, err = r.Time(ctx, c, b.method())
	if err != nil {
		return nil, err
	}
	for range b.checks {
		wrong, err := r.Check(ctx, c, b.replays > 0)
		if err != nil {
			return nil, err
		}
		mine.Wrong += wrong
	}
	all, err := r.Share(ctx, mine)
	if err != nil {
		return nil, err
	}
	times, wrong := make([]float64, len(all)), 0
	for rank, o := range all {
		times[rank] = o.Time
		wrong += o.Wrong
	}
	if wrong > 0 || mine.Wrong > 0 {
		b.wrong.Store(true)
	}
	result := &cell{Time: combine(times, b.average) / float64(b.aggregated)}
	result.Algorithm = float64(c.Bytes()) / result.Time / 1e3
	result.Bus = result.Algorithm * c.Collective.BusFactor(r.Size())
	if b.checks > 0 {
		result.Wrong = &wrong
	}
	return result, nil
}

// combine applies -a to the ranks' times.
func combine(times []float64, average int) float64 {
	switch average {
	case 0:
		return times[0]
	case 2:
		return slices.Min(times)
	case 3:
		return slices.Max(times)
	}
	return mean(times)
}

func mean(times []float64) float64 {
	sum := 0.0
	for _, t := range times {
		sum += t
	}
	return sum / float64(len(times))
}
