package main

import (
	"bufio"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/goccl/goccl/bench/internal/size"
)

// typesFrom is the bytes from which types are compared with each other. Below it, latency hides the difference.
const typesFrom = 1 << 20

// writeOverview ends the output with a line for each of its tables and kinds of goccl's memory.
func writeOverview(out io.Writer, results []*comparison) error {
	w, first := bufio.NewWriter(out), results[0]
	fmt.Fprintf(w, "# Summary, %s memory, %s: a peer's time over goccl's, as a geometric mean over sizes and placements, and at its least.\n", first.Memory, first.Transport)
	fmt.Fprintln(w, "# A star marks a mean that lacks some sizes. Shares of the floor are at their least, for goccl / for the fastest peer.")
	fmt.Fprintf(w, "# The last column is goccl's bytes per second over its own with %s, from %v.\n", first.Type, size.Bytes(typesFrom))
	rivals := first.rivals()
	var lines []line
	for _, collective := range first.Collectives {
		for _, c := range results {
			base := results[slices.IndexFunc(results, func(b *comparison) bool { return b.Ranks == c.Ranks && b.Rewrite == c.Rewrite })]
			for _, own := range c.names(false) {
				for _, waited := range c.waitingModes() {
					l := line{collective, fmt.Sprint(c.Ranks), c.Type, input(c.Rewrite), own + c.waiting(waited)}
					for _, rival := range rivals {
						l = append(l, c.meanCell(collective, own, rival, waited))
					}
					lines = append(lines, append(l, c.floorCell(collective, own, waited), c.typeCell(base, collective, own, waited)))
				}
			}
		}
	}
	heads := slices.Concat(line{"collective", "ranks", "type", "input", "library"}, rivals, line{"floor", "by type"})
	writeRows(w, heads.columns(), lines) //nolint:errcheck // w keeps its first error
	writeGroupCosts(w, results)
	return w.Flush()
}

type line []string

func (l line) columns() string { return strings.Join(l, "\t") }

func input(rewritten bool) string {
	if rewritten {
		return "rewritten"
	}
	return "alone"
}

func (c *comparison) meanCell(collective, own, rival string, waited bool) string {
	for _, m := range c.Means {
		if m.Collective == collective && m.Of == own && m.Waited == waited && m.Against == rival {
			return m.String()
		}
	}
	return "-"
}

func (c *comparison) floorCell(collective, own string, waited bool) string {
	if c.Floors == nil || waited != c.waitingModes()[0] {
		return "-"
	}
	least := func(library string) string {
		var shares []float64
		for _, f := range c.Floors.Rows {
			if f.Collective == collective && f.Shares[library] > 0 {
				shares = append(shares, f.Shares[library])
			}
		}
		if len(shares) == 0 {
			return "-"
		}
		return fmt.Sprintf("%.1f%%", 100*slices.Min(shares))
	}
	return least(own) + " / " + least(fastest)
}

// typeCell compares a library with itself on the type of base, by taking its times there for a peer's.
func (c *comparison) typeCell(base *comparison, collective, own string, waited bool) string {
	large := func(c *comparison) []pair {
		return slices.DeleteFunc(c.pairs(collective, waited), func(p pair) bool { return p.out.Bytes+c.Ranks*8 < typesFrom }) // sizes are rounded down to whole parts
	}
	pairs, others := large(c), large(base)
	if c == base || len(pairs) == 0 || len(pairs) != len(others) {
		return "-"
	}
	for i := range pairs {
		p := &pairs[i]
		p.out.Medians = map[string]float64{own: p.out.Medians[own], base.Type: others[i].out.Medians[own]}
		p.in.Medians = map[string]float64{own: p.in.Medians[own], base.Type: others[i].in.Medians[own]}
	}
	if m := newMean(pairs, own, base.Type); m.Sizes > 0 {
		return m.String()
	}
	return "-"
}

func writeGroupCosts(w io.Writer, results []*comparison) {
	var lines []line
	for _, c := range results {
		for _, g := range c.GroupCosts {
			lines = append(lines, line{fmt.Sprint(c.Ranks), c.Type, input(c.Rewrite), g.Of + c.waiting(g.Waited), figure(g.OutOfPlace), figure(g.InPlace)})
		}
	}
	if len(lines) > 0 {
		fmt.Fprintf(w, "\n# Each library's time for %d x %v as a group over its time for one AllReduce of %v.\n",
			groupCalls, size.Bytes(groupBytes), size.Bytes(groupCalls*groupBytes))
		writeRows(w, "ranks\ttype\tinput\tlibrary\tout of place\tin place", lines) //nolint:errcheck // w keeps its first error
	}
}
