package main

import (
	"bufio"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/goccl/goccl/bench/internal/size"
)

func (c *comparison) write(out io.Writer) error {
	w := bufio.NewWriter(out)
	fmt.Fprintf(w, "# %s, %s memory, %s, %s, input %s\n", c.Type, c.Memory, c.ranks(), c.Transport, input(c.Rewrite))
	fmt.Fprintf(w, "# Microseconds per call or group on the slowest rank: medians of %d rounds x %d batches, out of place / in place.\n", c.Rounds, c.Batches)
	fmt.Fprintln(w, "# A ratio is the peer's time over goccl's: above 1, goccl is faster. After a mean comes the least ratio, and its size.")
	if c.SMs > 0 {
		fmt.Fprintf(w, "# Each rank is held to %d thread blocks, and so to as many multiprocessors.\n", c.SMs)
	}
	if c.Floors != nil {
		fmt.Fprintf(w, "# %v\n", c.Floors)
	}
	for _, contender := range c.Contenders {
		fmt.Fprintf(w, "# %s: %q %s\n", contender.Name, contender.Version, strings.Join(contender.Env, " "))
	}
	for _, name := range c.Collectives {
		for _, waited := range c.waitingModes() {
			fmt.Fprintf(w, "\n# %s, %d ranks%s\n", name, c.Ranks, c.waiting(waited))
			c.writeTable(w, name, waited)
			c.writeFigures(w, name, waited)
		}
		for _, contender := range c.Contenders {
			if failure := contender.Failures[name]; failure != "" {
				fmt.Fprintf(w, "# %s FAILED: %s\n", contender.Name, failure)
			}
		}
	}
	fmt.Fprintln(w)
	return w.Flush()
}

func (c *comparison) ranks() string {
	switch {
	case c.MPS:
		return fmt.Sprint(c.Ranks, " processes under MPS")
	case c.Processes:
		return fmt.Sprint(c.Ranks, " processes")
	}
	return fmt.Sprint(c.Ranks, " threads")
}

func (c *comparison) calls(waited bool) string {
	switch {
	case c.Memory == "host":
		return blocking
	case waited:
		return "waited"
	}
	return queued
}

// waiting returns the suffix that names a waiting mode, of which the host has only one.
func (c *comparison) waiting(waited bool) string {
	if c.Memory == "host" {
		return ""
	}
	return ", " + c.calls(waited)
}

func newTable(w io.Writer) *tabwriter.Writer {
	return tabwriter.NewWriter(w, 0, 0, 3, ' ', tabwriter.AlignRight)
}

func (c *comparison) writeTable(w io.Writer, collective string, waited bool) {
	table := newTable(w)
	own, all := c.names(false), slices.Concat(c.names(false), c.names(true))
	fmt.Fprintf(table, "size\t%s\t%s ratio\t\n", strings.Join(all, "\t"), strings.Join(own, " ratio\t"))
	for _, p := range c.pairs(collective, waited) {
		if collective == groupName {
			fmt.Fprintf(table, "%d x ", p.out.Calls)
		}
		fmt.Fprintf(table, "%v\t", size.Bytes(p.out.Bytes))
		for _, name := range all {
			fmt.Fprintf(table, "%s / %s\t", figure(p.out.Medians[name]), figure(p.in.Medians[name]))
		}
		for _, name := range own {
			fmt.Fprintf(table, "%s / %s\t", figure(p.out.Ratios[name]), figure(p.in.Ratios[name]))
		}
		fmt.Fprintln(table)
	}
	table.Flush() //nolint:errcheck // w keeps its first error
}

// writeFigures writes what is worked out from a table.
func (c *comparison) writeFigures(w io.Writer, collective string, waited bool) {
	for _, m := range c.Means {
		if m.Collective == collective && m.Waited == waited {
			fmt.Fprintf(w, "geometric mean over %d sizes, %s against %s: %v\n", m.Sizes, m.Of, m.Against, m.byPlacement())
		}
	}
	if waited == c.waitingModes()[0] {
		c.writeFloors(w, collective)
	}
	if pairs := c.pairs(collective, waited); len(pairs[0].out.Lacks) > 0 {
		fmt.Fprintln(w, "no equivalent:", pairs[0].out.lacking())
	}
	for _, name := range c.names(false) {
		c.writeChoices(w, collective, name, waited)
	}
}

func (m mean) String() string {
	partial := ""
	if m.Partial {
		partial = "*"
	}
	return fmt.Sprintf("%s%s (%s at %v)", figure(m.Both), partial, figure(m.Least), size.Bytes(m.LeastAt))
}

func (m mean) byPlacement() string {
	if m.InPlace == 0 {
		return m.String()
	}
	return fmt.Sprintf("%v, by placement %s / %s", m, figure(m.OutOfPlace), figure(m.InPlace))
}

// lacking says which peers cannot run a row, and why.
func (r row) lacking() string {
	var reasons []string
	for _, name := range slices.Sorted(maps.Keys(r.Lacks)) {
		reasons = append(reasons, name+" "+r.Lacks[name])
	}
	return strings.Join(reasons, "; ")
}

// figure gives at least three significant digits, or a dash for a missing value.
func figure(x float64) string {
	if x <= 0 {
		return "-"
	}
	return strconv.FormatFloat(x, 'f', max(2-int(math.Floor(math.Log10(x))), 0), 64)
}
