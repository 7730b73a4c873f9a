package main

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/goccl/goccl/bench/internal/harness"
	"github.com/goccl/goccl/bench/internal/size"
)

const (
	// cliff is the automatic choice's time over a forced algorithm's, above which it is flagged.
	cliff = 1.1
	// hopeless is an algorithm's time over the automatic choice's, above which further samples are not worth their time.
	hopeless = 2
	// furtherBatches are taken of an algorithm that seems to show a cliff, since most that seem to are noise.
	furtherBatches = 6

	forceAlgorithm = "GOCCL_ALGO="
	forceProtocol  = "GOCCL_PROTO="
)

// A duel is the microseconds of the automatic choice and of a forced one in the same batch.
// Only such neighbours are compared, since times drift by more than a cliff.
type duel struct{ automatic, forced float64 }

func (d duel) cost() float64 { return d.automatic / d.forced }

func medianOf(duels []duel, value func(duel) float64) float64 {
	values := make([]float64, len(duels))
	for i, d := range duels {
		values[i] = value(d)
	}
	return median(values)
}

// variants returns the settings that force goccl's choice.
func variants(gpu bool) []string {
	settings := []string{forceAlgorithm + "OneShot", forceAlgorithm + "TwoShot", forceAlgorithm + "Ring", forceAlgorithm + "Tree"}
	if gpu {
		settings = append(settings, forceProtocol+"LL", forceProtocol+"Simple")
	}
	return settings
}

// trials returns the automatic choice for c, and then each other way to run it that can be forced.
func (d driver) trials(ctx context.Context, r *harness.Rank, c harness.Case) ([]*trial, error) {
	defer r.Use(0)
	var plans, protocols []*trial
	for i, variant := range append([]string{""}, d.variants...) {
		if protocol, ok := strings.CutPrefix(variant, forceProtocol); ok {
			if c.Collective != &harness.SendRecv {
				protocols = append(protocols, &trial{variant: i, algorithm: protocol})
			}
			continue
		}
		r.Use(i)
		route, err := r.Route(c)
		if err != nil && r.GPU() != nil { // there is no route before a first device call
			if _, err = r.Share(ctx, 0); err == nil {
				route, err = r.Route(c)
			}
		}
		if err != nil {
			return nil, err
		}
		if !slices.ContainsFunc(plans, func(t *trial) bool { return t.algorithm == route.Algorithm }) {
			plans = append(plans, &trial{variant: i, algorithm: route.Algorithm})
		}
	}
	return append(plans, protocols...), nil
}

// due returns the trials to time in a batch. The order alternates, so that drift favours none.
func (d driver) due(trials []*trial, batch int) []*trial {
	if batch == 0 {
		return trials
	}
	due := []*trial{trials[0]}
	for _, t := range trials[1:] {
		cost := medianOf(t.duels, duel.cost)
		if batch < d.batches && cost*hopeless > 1 || batch < d.batches+furtherBatches && cost > cliff {
			due = append(due, t)
		}
	}
	if batch >= d.batches && len(due) == 1 {
		return nil
	}
	if batch%2 == 1 {
		slices.Reverse(due)
	}
	return due
}

// A choice is the algorithm that goccl took, against those that it was forced to.
type choice struct {
	Algorithm string             `json:"algorithm"`
	Forced    map[string]float64 `json:"forced_median_us,omitempty"`
	Best      string             `json:"best_forced,omitempty"`
	Cost      float64            `json:"time_over_best,omitempty"`
}

func newChoice(c *contender, p point) *choice {
	ch := &choice{Algorithm: c.algorithms[p], Forced: map[string]float64{}}
	for _, name := range slices.Sorted(maps.Keys(c.forced[p])) {
		ch.Forced[name] = medianOf(c.forced[p][name], func(d duel) float64 { return d.forced })
		if cost := medianOf(c.forced[p][name], duel.cost); cost > ch.Cost {
			ch.Best, ch.Cost = name, cost
		}
	}
	return ch
}

// verdict gives the cost, with a mark if it is a cliff.
func (ch *choice) verdict() string {
	switch {
	case ch == nil || ch.Best == "":
		return "-"
	case ch.Cost > cliff:
		return fmt.Sprintf("%s %.2f!", ch.Best, ch.Cost)
	}
	return fmt.Sprintf("%s %.2f", ch.Best, ch.Cost)
}

// writeChoices writes the table of forced algorithms, if any were timed.
func (c *comparison) writeChoices(w io.Writer, collective, own string, waited bool) {
	pairs, seen := c.pairs(collective, waited), map[string]float64{}
	for _, p := range pairs {
		if ch := p.out.Choices[own]; ch != nil {
			maps.Copy(seen, ch.Forced)
		}
	}
	if len(seen) == 0 {
		return
	}
	names, table := slices.Sorted(maps.Keys(seen)), newTable(w)
	fmt.Fprintf(w, "\n# %s, forced. The last columns are the automatic time over the best forced one; ! marks more than %v.\n", own, cliff)
	fmt.Fprintf(table, "size\tchoice\tautomatic\t%s\tout of place\tin place\t\n", strings.Join(names, "\t"))
	for _, p := range pairs {
		out, in := p.out.Choices[own], p.in.Choices[own]
		if out == nil {
			continue
		}
		if in == nil {
			in = new(choice)
		}
		fmt.Fprintf(table, "%v\t%s\t%s / %s\t", size.Bytes(p.out.Bytes), out.Algorithm, figure(p.out.Medians[own]), figure(p.in.Medians[own]))
		for _, name := range names {
			fmt.Fprintf(table, "%s / %s\t", figure(out.Forced[name]), figure(in.Forced[name]))
		}
		fmt.Fprintf(table, "%s\t%s\t\n", out.verdict(), in.verdict())
	}
	table.Flush() //nolint:errcheck // w keeps its first error
}
