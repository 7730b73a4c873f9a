package main

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strings"
	"text/tabwriter"
)

const (
	worstCells = 10

	cellHeads   = "cell\tcollective\tmemory\tcall\ttransport\tranks\ttype\tbytes\toffset\tplace\tinput"
	resultHeads = cellHeads + "\tgoccl\tpeer\t\tratio\tfloor\tchoice\tbest forced"
)

func (c *cell) columns() string {
	pick := func(which bool, no, yes string) string { return []string{no, yes}[digit(which)] }
	memory := pick(c.Device, pick(c.Alloc, "slice", "Alloc"), pick(c.Alloc, "device", "AllocDevice"))
	s := c.step
	return fmt.Sprintf("%s\t%s\t%s\t%s\t%s\t%d %s\t%v\t%s%d\t%d\t%s\t%s",
		c.ID, s.collective, memory, c.Call, c.Transport, c.Ranks, pick(c.Processes, "goroutines", "processes"), s.typ,
		pick(s.calls > 1, "", fmt.Sprint(s.calls, " x ")), s.bytes, s.offset, pick(s.has(flagInPlace), "out", "in"), input(s.has(flagRewrite)))
}

func (r result) ratio() float64 { return r.Ratios["goccl"] }

func (r result) cost() float64 { return cmp.Or(r.Choices["goccl"], new(choice)).Cost }

func (r result) columns() string {
	floor, ch := "-", cmp.Or(r.Choices["goccl"], new(choice))
	if r.Floor > 0 {
		floor = fmt.Sprintf("%.0f%%", 100*r.Floor)
	}
	return strings.Join([]string{
		r.cell.columns(), figure(r.Medians["goccl"]), figure(r.Medians[fastest]), r.Peer, figure(r.ratio()), floor, cmp.Or(ch.Algorithm, "-"), ch.verdict(),
	}, "\t")
}

func writeRows[T interface{ columns() string }](w io.Writer, heads string, rows []T) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, heads)
	for _, r := range rows {
		fmt.Fprintln(table, r.columns())
	}
	return table.Flush()
}

func (o *options) listSweep(w io.Writer) error {
	cells, err := o.chosenCells(!o.host)
	if err != nil {
		return err
	}
	return writeRows(w, cellHeads, cells)
}

func (rep *report) where(keep func(result) bool) []result {
	return slices.DeleteFunc(slices.Clone(rep.Cells), func(r result) bool { return !keep(r) })
}

func (rep *report) write(out io.Writer) error {
	w := bufio.NewWriter(out)
	section := func(results []result, title string) {
		if fmt.Fprintf(w, "\n# %s\n", title); len(results) > 0 {
			writeRows(w, resultHeads, results) //nolint:errcheck // w keeps its first error
		}
	}
	fmt.Fprintf(w, "# Sweep with seed %d. Median microseconds for all of a cell's calls, on the slowest rank.\n", rep.Seed)
	fmt.Fprintln(w, "# The ratio is the fastest peer's time over goccl's. Host peers run as processes, over shm where goccl has p2p.")
	fmt.Fprintf(w, "# The last column is the automatic choice's time over the best forced one's; ! marks more than %v.\n", cliff)
	for _, name := range slices.Sorted(maps.Keys(rep.Versions)) {
		fmt.Fprintf(w, "# %s: %q\n", name, rep.Versions[name])
	}
	section(rep.Cells, fmt.Sprint(len(rep.Cells), " cells"))
	rep.writeGaps(w)

	cliffs := rep.where(func(r result) bool { return r.cost() > cliff })
	slices.SortStableFunc(cliffs, func(a, b result) int { return cmp.Compare(b.cost(), a.cost()) })
	section(cliffs, fmt.Sprintf("The automatic choice is over %.0f%% slower than a forced one in %d of %d cells that have a choice",
		100*(cliff-1), len(cliffs), len(rep.where(func(r result) bool { return r.cost() > 0 }))))

	compared := rep.where(func(r result) bool { return r.ratio() > 0 })
	slices.SortStableFunc(compared, func(a, b result) int { return cmp.Compare(a.ratio(), b.ratio()) })
	if len(compared) == 0 {
		return w.Flush()
	}
	section(compared[:min(len(compared), worstCells)], "The worst cells")
	logs, slower := 0.0, 0
	for _, r := range compared {
		logs, slower = logs+math.Log(r.ratio()), slower+digit(r.ratio() < 1)
	}
	fmt.Fprintf(w, "\n# Geometric mean of %d ratios: %s. goccl is slower in %d.\n", len(compared), figure(math.Exp(logs/float64(len(compared)))), slower)
	return w.Flush()
}

// writeGaps says what is missing from the table, and why.
func (rep *report) writeGaps(w io.Writer) {
	gaps := map[string][]string{}
	for _, r := range rep.Cells {
		for name, why := range r.Lacks {
			gaps[name+" "+why] = append(gaps[name+" "+why], r.ID)
		}
		if r.Failed != "" {
			gaps["goccl FAILED, "+r.Failed] = append(gaps["goccl FAILED, "+r.Failed], r.ID)
		}
	}
	if len(rep.NotRun) > 0 {
		gaps["NOT RUN"] = rep.NotRun
	}
	if len(gaps) > 0 {
		fmt.Fprintln(w, "\n# Without an equivalent or a time")
	}
	for _, why := range slices.Sorted(maps.Keys(gaps)) {
		fmt.Fprintf(w, "%s: %s\n", why, strings.Join(gaps[why], " "))
	}
}
