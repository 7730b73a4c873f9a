package control

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"unicode"

	"github.com/goccl/goccl/internal/control/pb"
)

// Reason classifies a failure. The values are part of the wire format.
type Reason uint8

// The reasons for which a job fails.
const (
	Lost             Reason = iota + 1 // the rank died or fell silent
	Cancelled                          // its context was cancelled
	DeadlineExceeded                   // its context's deadline passed
	Mismatch                           // it disagreed with another rank
	Closed                             // it closed while it was still needed
	Broken                             // any other error on that rank
)

func (r Reason) String() string {
	switch r {
	case Lost:
		return "lost"
	case Cancelled:
		return "cancelled"
	case DeadlineExceeded:
		return "deadline exceeded"
	case Mismatch:
		return "mismatch"
	case Closed:
		return "closed"
	default:
		return "broken"
	}
}

// Cause says why a job, or one operation, failed.
type Cause struct {
	Reason Reason
	Rank   int    // the rank at fault
	Text   string // one printable line of bounded length
}

func (c Cause) Error() string {
	if c.Text == "" {
		return fmt.Sprintf("rank %d: %v", c.Rank, c.Reason)
	}
	return fmt.Sprintf("rank %d: %v: %s", c.Rank, c.Reason, c.Text)
}

func (c Cause) encode() *pb.Failure {
	return &pb.Failure{Reason: uint32(c.Reason), Rank: int64(c.Rank), Text: printable(c.Text)}
}

// decodeCause makes a valid Cause of any failure. Its sender answers for nonsense.
func (c *Config) decodeCause(f *pb.Failure, sender int) Cause {
	cause := Cause{Reason: Broken, Rank: sender, Text: printable(f.GetText())}
	if r := f.GetReason(); r >= uint32(Lost) && r <= uint32(Broken) {
		cause.Reason = Reason(r)
	}
	if c.isRank(f.GetRank()) {
		cause.Rank = int(f.GetRank())
	}
	return cause
}

// contextCause blames rank for the end of its context.
func contextCause(ctx context.Context, rank int, text string) Cause {
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return Cause{DeadlineExceeded, rank, text}
	}
	return Cause{Cancelled, rank, text}
}

const maxText = 4096

// printable cuts text to about maxText bytes of valid UTF-8 that cannot forge a log
// line or drive a terminal.
func printable(text string) string {
	var b strings.Builder
	for _, r := range text {
		if b.Len() >= maxText {
			return b.String() + "..."
		}
		if !unicode.IsPrint(r) {
			r = ' '
		}
		b.WriteRune(r)
	}
	return b.String()
}

// nameRanks writes ascending ranks as "rank 3" or "ranks 1, 4-9".
func nameRanks(ranks []int) string {
	if len(ranks) == 1 {
		return fmt.Sprintf("rank %d", ranks[0])
	}
	const maxRuns = 32
	var runs []string
	for len(ranks) > 0 && len(runs) < maxRuns {
		n := 1
		for n < len(ranks) && ranks[n] == ranks[0]+n {
			n++
		}
		run := fmt.Sprint(ranks[0])
		if n > 1 {
			run += fmt.Sprintf("-%d", ranks[n-1])
		}
		runs, ranks = append(runs, run), ranks[n:]
	}
	if len(ranks) > 0 {
		runs = append(runs, fmt.Sprintf("and %d more", len(ranks)))
	}
	return "ranks " + strings.Join(runs, ", ")
}

// Printable makes text fit for a [Cause].
func Printable(text string) string { return printable(text) }

// ListRanks writes ascending ranks for an error.
func ListRanks(ranks []int) string { return nameRanks(ranks) }
