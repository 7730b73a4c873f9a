package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/goccl/goccl/internal/control"
)

// The text shows so much of a large job. JSON has all.
const (
	mostRowsEach  = 16 // for each state
	mostFindings  = 16
	mostHistories = 4
)

func writeJobs(out io.Writer, jobs []*jobStatus) error {
	texts := make([]string, len(jobs))
	for i, job := range jobs {
		var text strings.Builder
		job.write(&text)
		texts[i] = text.String()
	}
	_, err := io.WriteString(out, strings.Join(texts, "\n\n"))
	return err
}

func (j *jobStatus) write(w io.Writer) {
	program, ranks := "", map[int]rankStatus{}
	for _, r := range j.Ranks {
		program, ranks[r.Rank] = cmp.Or(program, r.Program), r
	}
	fmt.Fprintf(w, "Job %s, size %d\n", cmp.Or(program, "of an unknown program"), j.Size)
	for _, finding := range j.Findings[:min(len(j.Findings), mostFindings)] {
		fmt.Fprintf(w, "  %s\n", finding)
	}
	if more := len(j.Findings) - mostFindings; more > 0 {
		fmt.Fprintf(w, "  and %d more findings; --json has all\n", more)
	} else if len(j.Findings) == 0 {
		fmt.Fprintln(w, "  every rank answers, and none is behind")
	}

	// Ranks without a communicator go in the table of the job's first one, or in their own.
	var rows []statusRow
	for _, r := range j.Ranks {
		if r.State != stateAlive && r.State != stateDropped {
			rows = append(rows, statusRow{r, r.Rank, r.State, "-", ""})
		}
	}
	if len(rows) > 0 && (len(j.Communicators) == 0 || j.Communicators[0].Name != "") {
		writeRows(w, rows)
		rows = nil
	}
	for _, c := range j.Communicators {
		if c.Name != "" {
			fmt.Fprintf(w, "\nCommunicator %s, from %s, size %d\n", c.label(), c.Members[0].Origin, c.Size)
		}
		for _, m := range c.Members {
			rows = append(rows, statusRow{ranks[m.Rank], m.Number, m.State, strconv.FormatUint(m.Calls, 10), m.doing()})
		}
		writeRows(w, rows)
		c.writeLastCalls(w)
		rows = nil
	}
}

type statusRow struct {
	rankStatus
	number       int // in the communicator
	state        state
	calls, doing string
}

func writeRows(w io.Writer, rows []statusRow) {
	slices.SortStableFunc(rows, func(a, b statusRow) int { return cmp.Compare(a.Rank, b.Rank) })
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "\nRANK\tHOST\tPID\tGPU\tSTATE\tCALLS\tNOW")
	shown := map[state]int{}
	var hidden groups
	for _, r := range rows {
		if shown[r.state]++; shown[r.state] > mostRowsEach {
			hidden.add(string(r.state), r.Rank)
			continue
		}
		rank, pid, gpu := strconv.Itoa(r.Rank), "-", "-"
		if r.number != r.Rank {
			rank += fmt.Sprint(" as ", r.number)
		}
		if r.PID != 0 {
			pid = strconv.Itoa(r.PID)
		}
		if r.GPU != nil {
			gpu = strconv.Itoa(*r.GPU)
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\t%s\n", rank, cmp.Or(r.Host, r.Address, "-"), pid, gpu, r.state, r.calls, r.doing)
	}
	_ = table.Flush() // a Builder does not fail
	for line := range strings.Lines(text.String()) {
		fmt.Fprintln(w, strings.TrimRight(line, " \n"))
	}
	for _, state := range hidden.texts {
		fmt.Fprintf(w, "Also %s: %s\n", state, control.ListRanks(hidden.ranks[state]))
	}
}

// writeLastCalls lists equal histories once. Those of running ranks differ only
// by when they were asked, so the first stands for all.
func (c *commStatus) writeLastCalls(w io.Writer) {
	var histories groups
	running := 0
	for _, m := range c.Members {
		if m.State == stateRunning {
			running++
		}
		if len(m.Last) == 0 || m.State == stateRunning && running > 1 {
			continue
		}
		var text strings.Builder
		for _, run := range m.Last {
			numbers := ""
			if run.First < run.Last {
				numbers = fmt.Sprintf("%d-%d", run.First, run.Last)
			} else if run.First > 0 {
				numbers = fmt.Sprint(run.First)
			}
			fmt.Fprintf(&text, "  %s\t%s\n", numbers, run.Call)
		}
		histories.add(text.String(), m.Rank)
	}
	// The odd ones out come first.
	slices.SortStableFunc(histories.texts, func(a, b string) int { return cmp.Compare(len(histories.ranks[a]), len(histories.ranks[b])) })
	for i, text := range histories.texts {
		if last := len(histories.texts) - 1; i == mostHistories-1 && i < last {
			fmt.Fprintf(w, "\n%d more lists of last calls are in --json\n", last-i)
			text = histories.texts[last]
		} else if i >= mostHistories {
			break
		}
		fmt.Fprintf(w, "\nLast calls of %s\n", control.ListRanks(histories.ranks[text]))
		table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
		fmt.Fprint(table, text)
		_ = table.Flush() // w is a Builder
	}
}
