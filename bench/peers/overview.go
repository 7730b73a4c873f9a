package main

import (
	"bufio"
	"fmt"
	"io"
	"slices"

	"github.com/goccl/goccl/bench/internal/size"
)

// writeOverview ends the output with every collective at every rank count.
func writeOverview(out io.Writer, results []*comparison) error {
	w := bufio.NewWriter(out)
	first := results[0]
	fmt.Fprintf(w, "# Summary, %s memory, %s: the fastest peer's time over goccl's, as a geometric mean over sizes.\n", first.Memory, first.Transport)
	fmt.Fprintln(w, "# Both placements (out of place / in place). A star marks a mean that lacks some sizes.")
	writeGrid(w, results, first.Collectives, first.names(false), (*comparison).meanCell)
	if slices.Contains(first.Collectives, groupName) {
		fmt.Fprintf(w, "\n# Each library's time for %d x %v as a group over its time for one AllReduce of %v, out of place / in place.\n",
			groupCalls, size.Bytes(groupBytes), size.Bytes(groupCalls*groupBytes))
		writeGrid(w, results, []string{groupName}, slices.Concat(first.names(false), first.names(true)), (*comparison).groupCostCell)
	}
	return w.Flush()
}

// writeGrid writes a row for each collective and rank count, and a column for each library and waiting mode.
func writeGrid(w io.Writer, results []*comparison, collectives, libraries []string, cell func(c *comparison, collective, library string, waited bool) string) {
	table, first := newTable(w), results[0]
	fmt.Fprint(table, "collective\tranks\t")
	for _, library := range libraries {
		for _, waited := range first.waitingModes() {
			fmt.Fprintf(table, "%s%s\t", library, first.waiting(waited))
		}
	}
	for _, collective := range collectives {
		for _, c := range results {
			fmt.Fprintf(table, "\n%s\t%d\t", collective, c.Ranks)
			for _, library := range libraries {
				for _, waited := range c.waitingModes() {
					fmt.Fprintf(table, "%s\t", cell(c, collective, library, waited))
				}
			}
		}
	}
	fmt.Fprintln(table)
	table.Flush() //nolint:errcheck // w keeps its first error
}

func (c *comparison) meanCell(collective, library string, waited bool) string {
	for _, m := range c.Means {
		if m.Collective == collective && m.Of == library && m.Waited == waited && m.Against == fastest {
			return m.String()
		}
	}
	return "-"
}

func (c *comparison) groupCostCell(_, library string, waited bool) string {
	for _, g := range c.GroupCosts {
		if g.Of == library && g.Waited == waited {
			return figure(g.OutOfPlace) + " / " + figure(g.InPlace)
		}
	}
	return "-"
}
