package main

import (
	"bufio"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/goccl/goccl/bench/internal/size"
)

func (c *comparison) write(out io.Writer) error {
	w := bufio.NewWriter(out)
	ranks, input := "threads", "left alone"
	if c.Processes {
		ranks = "processes"
	}
	if c.Rewrite {
		input = "rewritten before each call"
	}
	fmt.Fprintf(w, "# float32, %s memory, %d %s, %s, input %s\n", c.Memory, c.Ranks, ranks, c.Transport, input)
	fmt.Fprintf(w, "# Microseconds per call or group on the slowest rank: medians of %d rounds x %d batches, out of place / in place.\n", c.Rounds, c.Batches)
	fmt.Fprintln(w, "# A ratio is the peer's time over goccl's: above 1, goccl is faster.")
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

// waiting returns the suffix that names a waiting mode, of which the host has only one.
func (c *comparison) waiting(waited bool) string {
	switch {
	case c.Memory == "host":
		return ""
	case waited:
		return ", waited"
	}
	return ", queued"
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
		if m.Collective == collective && m.Waited == waited && (m.Against != fastest || len(c.names(true)) > 1) {
			fmt.Fprintf(w, "geometric mean over %d sizes, %s against %s: %v\n", m.Sizes, m.Of, m.Against, m)
		}
	}
	if !waited {
		c.writeFloors(w, collective)
	}
}

func (m mean) String() string {
	text := figure(m.Both)
	if m.InPlace > 0 {
		text += fmt.Sprintf(" (%s / %s)", figure(m.OutOfPlace), figure(m.InPlace))
	}
	if m.Partial {
		text += "*"
	}
	return text
}

// figure gives at least three significant digits, or a dash for a missing value.
func figure(x float64) string {
	if x <= 0 {
		return "-"
	}
	return strconv.FormatFloat(x, 'f', max(2-int(math.Floor(math.Log10(x))), 0), 64)
}
