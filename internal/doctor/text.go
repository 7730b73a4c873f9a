package doctor

import (
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/goccl/goccl/internal/printable"
)

const (
	textWidth = 110
	// mostLinks is how many links the text lists. Beyond that it keeps to the slowest.
	mostLinks = 32
)

// Text returns the report for a terminal.
func (r *Report) Text() string {
	var b strings.Builder
	fmt.Fprintf(&b, "What goccl will use on %s\n", printable.Text(r.Host))
	width := 0
	for _, u := range r.Uses {
		width = max(width, len(u.Traffic))
	}
	for _, u := range r.Uses {
		wrap(&b, fmt.Sprintf("  %-*s  %-4s  ", width, printable.Text(u.Traffic), u.Transport), u.Why)
	}
	r.writeLinks(&b)
	b.WriteString("\nFindings\n")
	for _, f := range r.Findings {
		if f.Level == OK && len(f.Hosts) > 0 && !slices.Contains(f.Hosts, r.Host) {
			continue // each of a thousand hosts has its own address
		}
		label, text := string(f.Level), f.Text
		if f.Level == Fault {
			label = "FAULT"
		}
		if len(f.Hosts) > 0 {
			text = "[" + some(f.Hosts) + "] " + text
		}
		head := fmt.Sprintf("  %-7s  %-9s  ", printable.Text(label), printable.Text(f.Check))
		if wrap(&b, head, text); f.Remedy != "" {
			wrap(&b, strings.Repeat(" ", len(head))+"Remedy: ", f.Remedy)
		}
	}
	fmt.Fprintf(&b, "\n%s, %s\n", Count(r.Faults, "fault"), Count(r.Warnings, "warning"))
	return b.String()
}

func (r *Report) writeLinks(b *strings.Builder) {
	links := r.Links
	if len(links) == 0 {
		return
	}
	fmt.Fprintf(b, "\nLinks among %d ranks, measured", r.Ranks)
	if len(links) > mostLinks {
		fmt.Fprintf(b, ": the %d slowest of %d (--json has all)", mostLinks, len(links))
		links = slices.SortedStableFunc(slices.Values(links), slowerFirst)[:mostLinks]
	}
	table := tabwriter.NewWriter(b, 0, 0, 2, ' ', 0)
	fmt.Fprint(table, "\n  from\tto\tmemory\ttransport\tlatency\tbandwidth\n")
	for _, l := range links {
		fmt.Fprintf(table, "  %d %s\t%d %s\t%s\t%s\t%.1f µs\t%s%s\n", l.From, printable.Text(l.FromHost), l.To, printable.Text(l.ToHost),
			printable.Text(l.Memory), printable.Text(l.Transport), l.Micros, rate(l.GBps), map[bool]string{true: "  SLOW"}[l.Slow])
	}
	_ = table.Flush() // a Builder never fails
}

func rate(gbps float64) string {
	if gbps < 1 {
		return fmt.Sprintf("%.1f MB/s", gbps*1000)
	}
	return fmt.Sprintf("%.1f GB/s", gbps)
}

// wrap writes text after head, and indents its further lines as far.
func wrap(b *strings.Builder, head, text string) {
	line, empty := head, true
	for word := range strings.FieldsSeq(printable.Text(text)) {
		if !empty && len(line)+1+len(word) > textWidth {
			b.WriteString(line + "\n")
			line, empty = strings.Repeat(" ", len(head)), true
		}
		if !empty {
			line += " "
		}
		line, empty = line+word, false
	}
	b.WriteString(line + "\n")
}
