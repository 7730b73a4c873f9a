package perf

import (
	"cmp"
	"fmt"
	"io"
	"strconv"
	"strings"
)

func (rep *report) writeHeader(w io.Writer, program string) {
	c := rep.Config
	step := fmt.Sprintf("%d(bytes)", c.StepBytes)
	if c.StepFactor > 0 {
		step = fmt.Sprintf("%d(factor)", c.StepFactor)
	}
	fmt.Fprintf(w, "# Collective test starting: %s\n", program)
	fmt.Fprintf(w, "# nThread %d nGpus %d minBytes %d maxBytes %d step: %s warmup iters: %d iters: %d agg iters: %d validation: %d graph: %d\n",
		c.Threads, c.GPUs, c.MinBytes, c.MaxBytes, step, c.Warmups, c.Iterations, c.Aggregated, c.Validation, c.Graph)
	fmt.Fprintf(w, "# blocking: %d unalign: %d rewrite: %t\n#\n# Using devices\n", c.Blocking, c.Unalign, c.Rewrite)
	for _, d := range rep.Devices {
		where := plain(d.Name)
		if d.Ordinal >= 0 {
			where = fmt.Sprintf("device %2d [%s] %s", d.Ordinal, plain(d.BusID), where)
		}
		fmt.Fprintf(w, "#  Rank %2d Group %2d Pid %6d on %10s %s\n", d.Rank, d.Group, d.Pid, plain(d.Hostname), where)
	}
	fmt.Fprintf(w, "#\n# Memory: %s\n", c.Memory)
	fmt.Fprintf(w, "# Transport: %s\n", cmp.Or(plain(strings.Join(rep.Transports, ", ")), "none"))
	for _, a := range rep.algorithms {
		if len(rep.algorithms) == 1 {
			fmt.Fprintf(w, "# Algorithm: %s\n", a.bySize)
		} else {
			fmt.Fprintf(w, "# Algorithm: %s (%s)\n", a.bySize, strings.Join(a.users, ", "))
		}
	}
	names, units := columns("time", "algbw", "busbw", "#wrong"), columns("(us)", "(GB/s)", "(GB/s)", "")
	if c.Each {
		names, units = names+spreadColumns("i_min", "i_max", "i_p99", "i_cv%"), units+spreadColumns("(us)", "(us)", "(us)", "(%)")
	}
	const heading = "#%11s  %12s  %8s  %6s  %6s%s%s\n"
	fmt.Fprintf(w, "#\n#%74s%*s\n", "out-of-place", len(names)-2, "in-place")
	fmt.Fprintf(w, heading, "size", "count", "type", "redop", "root", names, names)
	fmt.Fprintf(w, heading, "(B)", "(elements)", "", "", "", units, units)
}

func columns(time, algorithm, bus, wrong string) string {
	return fmt.Sprintf("  %7s  %6s  %6s  %6s", time, algorithm, bus, wrong)
}

func spreadColumns(least, most, p99, variation string) string {
	return fmt.Sprintf("  %7s  %7s  %7s  %7s", least, most, p99, variation)
}

// plain escapes control characters, so that another host's text stays on its line.
func plain(text string) string {
	quoted := strconv.Quote(text)
	return quoted[1 : len(quoted)-1]
}

// absent stands for a figure that was not measured.
const absent = "N/A"

func (r row) write(w io.Writer) {
	out, in := r.OutOfPlace.String(), r.InPlace.String()
	if r.OutOfPlaceEach != nil {
		out, in = out+r.OutOfPlaceEach.String(), in+r.InPlaceEach.String()
	}
	fmt.Fprintf(w, "%12d  %12d  %8s  %6s  %6s%s%s\n", r.Size, r.Count, r.Type, r.Op, r.Root, out, in)
}

func (c *cell) String() string {
	if c == nil {
		return columns(absent, absent, absent, absent)
	}
	wrong := absent
	if c.Wrong != nil {
		wrong = strconv.Itoa(*c.Wrong)
	}
	return columns(fit(c.Time, 7), fit(c.Algorithm, 6), fit(c.Bus, 6), wrong)
}

func (s *spread) String() string {
	if s == nil {
		return spreadColumns(absent, absent, absent, absent)
	}
	return spreadColumns(fit(s.Min, 7), fit(s.Max, 7), fit(s.P99, 7), fit(s.Variation, 7))
}

// fit gives x two decimals, or as many as the width has room for.
func fit(x float64, width int) string {
	for decimals := 2; decimals >= 0; decimals-- {
		if text := fmt.Sprintf("%*.*f", width, decimals, x); len(text) == width {
			return text
		}
	}
	return fmt.Sprintf("%*.*e", width, width-6, x)
}

// writeFooter returns the error of its write, so that a full disk does not pass for success.
func (rep *report) writeFooter(w io.Writer) error {
	verdict := "OK"
	if !rep.Wrong.Okay {
		verdict = "FAILED"
	}
	_, err := fmt.Fprintf(w, "# Out of bounds values : %d %s\n# Avg bus bandwidth    : %.6g\n#\n", rep.Wrong.Count, verdict, rep.Bandwidth.Mean)
	return err
}
