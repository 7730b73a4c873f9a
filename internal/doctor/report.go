// Package doctor says what goccl will use on a host and why, and what is wrong
// there. It changes nothing.
package doctor

import (
	"fmt"
	"slices"
	"strings"
)

// Level is how much a finding matters.
type Level string

// The levels, worst first.
const (
	Fault   Level = "fault"   // a job fails, or is much slower than the hardware allows
	Warning Level = "warning" // a job may be slower
	Note    Level = "note"    // worth knowing, or could not be checked
	OK      Level = "ok"
)

var levels = []Level{Fault, Warning, Note, OK}

// Finding is one result of a check. Faults and warnings always have a remedy.
type Finding struct {
	Level  Level  `json:"level"`
	Check  string `json:"check"`
	Text   string `json:"text"`
	Remedy string `json:"remedy,omitempty"`
	// Hosts are where it was found, in a job.
	Hosts []string `json:"hosts,omitempty"`
}

// Use is what carries one kind of traffic.
type Use struct {
	Traffic   string `json:"traffic"`
	Transport string `json:"transport"` // "none" if nothing can
	Why       string `json:"why"`
}

// Link is a measurement of one direction between two ranks.
type Link struct {
	From      int     `json:"from"`
	To        int     `json:"to"`
	FromHost  string  `json:"from_host"`
	ToHost    string  `json:"to_host"`
	Memory    string  `json:"memory"` // "host" or "device"
	Transport string  `json:"transport"`
	GBps      float64 `json:"gbps"`
	Micros    float64 `json:"latency_us"` // half a round trip
	Slow      bool    `json:"slow"`
	// Path says what the link is like. Only those with the same memory and path are compared.
	Path string `json:"path"`
}

// Report is the JSON of `goccl doctor`.
type Report struct {
	Host     string    `json:"host"`
	Ranks    int       `json:"ranks"`
	Uses     []Use     `json:"uses"` // on Host
	Findings []Finding `json:"findings"`
	Links    []Link    `json:"links"`
	Faults   int       `json:"faults"`
	Warnings int       `json:"warnings"`
}

// add merges a finding with its equal, if there is one.
func (r *Report) add(f Finding) {
	for i := range r.Findings {
		if known := &r.Findings[i]; known.Level == f.Level && known.Check == f.Check && known.Text == f.Text {
			for _, host := range f.Hosts {
				if !slices.Contains(known.Hosts, host) {
					known.Hosts = append(known.Hosts, host)
				}
			}
			return
		}
	}
	// Worst first, and otherwise in order.
	at := slices.IndexFunc(r.Findings, func(other Finding) bool { return slices.Index(levels, other.Level) > slices.Index(levels, f.Level) })
	if at < 0 {
		at = len(r.Findings)
	}
	r.Findings = slices.Insert(r.Findings, at, f)
	switch f.Level {
	case Fault:
		r.Faults++
	case Warning:
		r.Warnings++
	}
}

// check adds the findings of one name.
type check struct {
	report *Report
	name   string
}

func (c check) say(level Level, text, remedy string) {
	c.report.add(Finding{Level: level, Check: c.name, Text: text, Remedy: remedy})
}

func (c check) ok(format string, args ...any) { c.say(OK, fmt.Sprintf(format, args...), "") }

func (c check) spoke() bool {
	return slices.ContainsFunc(c.report.Findings, func(f Finding) bool { return f.Check == c.name })
}

// Count returns "1 fault" or "2 faults".
func Count(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

// some lists the first few of many names.
func some(names []string) string {
	const most = 8
	switch {
	case len(names) == 0:
		return "none"
	case len(names) > most+1:
		return fmt.Sprintf("%s and %d more", strings.Join(names[:most], ", "), len(names)-most)
	}
	return strings.Join(names, ", ")
}

func namesOf[T any](items []T, name func(T) string) []string {
	names := make([]string, len(items))
	for i, item := range items {
		names[i] = name(item)
	}
	return names
}
