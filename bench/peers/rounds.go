package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/goccl/goccl/bench/internal/harness"
)

// compare prints and saves each rank count's results as soon as it has them.
func (o *options) compare(ctx context.Context, peers []peer, stdout, log io.Writer) error {
	var failures error
	results := []*comparison{}
	if err := o.save(results); err != nil {
		return err
	}
	for _, ranks := range o.ranks {
		steps := o.steps(ranks)
		if err := o.fits(steps, ranks); err != nil {
			return err
		}
		contenders, err := o.contenders(peers, ranks)
		if err != nil {
			return err
		}
		for round := range o.rounds {
			o.runRound(ctx, round, contenders, func(*contender) []step { return steps }, log)
		}
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		for _, d := range o.data() {
			result := o.summarize(contenders, d.of(steps), ranks)
			results = append(results, result)
			if err := cmp.Or(result.write(stdout), o.save(results)); err != nil {
				return err
			}
		}
		for _, c := range contenders {
			failures = errors.Join(failures, c.failures(ranks))
		}
	}
	return errors.Join(writeOverview(stdout, results), failures)
}

func (c *contender) failures(ranks int) (all error) {
	for _, name := range slices.Sorted(maps.Keys(c.Failures)) {
		all = errors.Join(all, fmt.Errorf("%s failed at %s with %d ranks: %s", c.Name, name, ranks, c.Failures[name]))
	}
	return all
}

func (o *options) fits(steps []step, ranks int) error {
	if o.gpu {
		return nil
	}
	return harness.Job{Ranks: 1, Bytes: extent(steps)}.Fits(ranks)
}

func (o *options) contenders(peers []peer, ranks int) ([]*contender, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	own := setting{options: o, driver: self, size: ranks}
	all := []*contender{newContender("goccl", false, goccl(own, false))}
	if !o.gpu || o.alloc {
		all = append(all, newContender("goccl-alloc", false, goccl(own, true)))
	}
	for _, p := range peers {
		all = append(all, o.peerContender(p, ranks))
	}
	return all, nil
}

func (o *options) peerContender(p peer, ranks int) *contender {
	return newContender(p.name, true, p.command(setting{o, o.prefixes[p.prefix], o.driver(p), ranks}))
}

// runRound starts each round one contender later, so that none always follows the same other.
// One that fails at a collective is started again for those after it.
func (o *options) runRound(ctx context.Context, round int, contenders []*contender, steps func(*contender) []step, log io.Writer) {
	for i := range contenders {
		c := contenders[(round+i)%len(contenders)]
		left := slices.DeleteFunc(slices.Clone(steps(c)), func(s step) bool {
			return c.Failures[s.collective] != "" || c.lacks[s.points()[0]] != ""
		})
		for len(left) > 0 && ctx.Err() == nil {
			start, outcome := time.Now(), ""
			var err error
			if left, err = c.run(ctx, o, left, log); err != nil {
				outcome = err.Error()
			}
			fmt.Fprintf(log, "round %d of %d: %s, %.1f s %s\n", round+1, o.rounds, c.Name, time.Since(start).Seconds(), outcome)
		}
	}
}
