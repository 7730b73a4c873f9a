package main

import (
	"cmp"
	"context"
	"encoding/json"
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
		o.runRounds(ctx, contenders, steps, log)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		result := o.summarize(contenders, steps, ranks)
		results = append(results, result)
		if err := cmp.Or(result.write(stdout), o.save(results)); err != nil {
			return err
		}
		for _, c := range contenders {
			for _, name := range slices.Sorted(maps.Keys(c.Failures)) {
				failures = errors.Join(failures, fmt.Errorf("%s failed at %s with %d ranks: %s", c.Name, name, ranks, c.Failures[name]))
			}
		}
	}
	return errors.Join(writeOverview(stdout, results), failures)
}

func (o *options) save(results []*comparison) error {
	if o.jsonPath == "" {
		return nil
	}
	text, err := json.MarshalIndent(results, "", " ")
	if err != nil {
		return err
	}
	return os.WriteFile(o.jsonPath, append(text, '\n'), 0o666)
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
	var all []*contender
	add := func(name string, isPeer bool, c command) {
		all = append(all, &contender{
			Name: name, Peer: isPeer, Command: c.argv, Env: c.env, Failures: map[string]string{},
			copies: max(c.copies, 1), samples: map[point][]float64{}, rates: map[string]float64{},
		})
	}
	own := setting{options: o, driver: self, size: ranks}
	add("goccl", false, goccl(own, false))
	if !o.gpu || o.alloc {
		add("goccl-alloc", false, goccl(own, true))
	}
	for _, p := range peers {
		add(p.name, true, p.command(setting{o, o.prefixes[p.prefix], o.driver(p), ranks}))
	}
	return all, nil
}

// runRounds starts each round one contender later, so that none always follows the same other.
// One that fails at a collective is started again for those after it.
func (o *options) runRounds(ctx context.Context, contenders []*contender, steps []step, log io.Writer) {
	for round := range o.rounds {
		for i := range contenders {
			c := contenders[(round+i)%len(contenders)]
			left := slices.DeleteFunc(slices.Clone(steps), func(s step) bool { return c.Failures[s.collective] != "" })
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
}
