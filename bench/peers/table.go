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
	fmt.Fprintf(w, "# float32 sum, %s memory, %d %s, %s, input %s\n", c.Memory, c.Ranks, ranks, c.Transport, input)
	fmt.Fprintf(w, "# Microseconds per call on the slowest rank: medians of %d rounds x %d batches, out of place / in place.\n", c.Rounds, c.Batches)
	fmt.Fprintln(w, "# A ratio is the peer's time over goccl's: above 1, goccl is faster.")
	for _, contender := range c.Contenders {
		fmt.Fprintf(w, "# %s: %q %s\n", contender.Name, contender.Version, strings.Join(contender.Env, " "))
		if contender.Failure != "" {
			fmt.Fprintf(w, "# %s FAILED: %s\n", contender.Name, contender.Failure)
		}
	}
	if c.Memory == "host" {
		c.writeTable(w, false)
	} else {
		fmt.Fprint(w, "\n# Queued back to back")
		c.writeTable(w, false)
		c.writeFloor(w)
		fmt.Fprint(w, "\n# Waited for after each call")
		c.writeTable(w, true)
	}
	fmt.Fprintln(w)
	return w.Flush()
}

func (c *comparison) writeTable(w io.Writer, waited bool) {
	table := tabwriter.NewWriter(w, 0, 0, 3, ' ', tabwriter.AlignRight)
	own, all := c.names(false), slices.Concat(c.names(false), c.names(true))
	fmt.Fprintf(table, "\nsize\t%s\t%s ratio\t\n", strings.Join(all, "\t"), strings.Join(own, " ratio\t"))
	for pair := range slices.Chunk(c.Rows, 2) {
		out, in := pair[0], pair[1]
		if out.Waited != waited {
			continue
		}
		fmt.Fprintf(table, "%v\t", size.Bytes(out.Bytes))
		for _, name := range all {
			fmt.Fprintf(table, "%s / %s\t", figure(out.Medians[name]), figure(in.Medians[name]))
		}
		for _, name := range own {
			fmt.Fprintf(table, "%s / %s\t", figure(out.Ratios[name]), figure(in.Ratios[name]))
		}
		fmt.Fprintln(table)
	}
	table.Flush() //nolint:errcheck // w keeps its first error
	for _, m := range c.Means {
		if m.Waited == waited && (m.Against != fastest || len(c.names(true)) > 1) {
			fmt.Fprintf(w, "geometric mean over %d sizes, %s against %s: %.2f (%.2f / %.2f)\n", m.Sizes, m.Of, m.Against, m.Both, m.OutOfPlace, m.InPlace)
		}
	}
}

func (c *comparison) writeFloor(w io.Writer) {
	f := c.Floor
	if f == nil {
		return
	}
	fmt.Fprintf(w, "a device copy moves %.0f GB/s, so the memory floor at %v is %s us\n", f.CopyRate, size.Bytes(f.Bytes), figure(f.Time))
	for _, contender := range c.Contenders {
		if share, ok := f.Shares[contender.Name]; ok {
			fmt.Fprintf(w, "share of the floor, %s: %.1f%% / %.1f%%\n", contender.Name, 100*share[0], 100*share[1])
		}
	}
}

// figure gives at least three significant digits, or a dash for a missing value.
func figure(x float64) string {
	if x <= 0 {
		return "-"
	}
	return strconv.FormatFloat(x, 'f', max(2-int(math.Floor(math.Log10(x))), 0), 64)
}
