package comm

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/goccl/goccl/internal/status"
)

// lastCalls is how many series of equal calls goccl status gets.
const lastCalls = 8

// board is what a family shows to goccl status.
type board struct {
	mu      sync.Mutex
	absent  string
	open    []*Comm
	dropped []int // ranks of the job; append-only
}

func (b *board) waiting(absent string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.absent = absent
}

func (b *board) add(c *Comm) {
	c.takePulse(time.Now())
	b.mu.Lock()
	defer b.mu.Unlock()
	b.absent, b.open = "", append(b.open, c)
}

func (b *board) remove(c *Comm) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.open = slices.DeleteFunc(b.open, func(other *Comm) bool { return other == c })
}

// noteShrink takes the ranks of c that have gone on.
func (b *board) noteShrink(c *Comm, survivors []int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for rank := range c.size {
		if _, found := slices.BinarySearch(survivors, rank); !found {
			b.dropped = append(b.dropped, c.plane.JobRank(rank))
		}
	}
}

// report serves the control plane. It waits for no call.
func (f *family) report() []byte {
	r := status.Report{PID: os.Getpid()}
	r.Host, _ = os.Hostname()
	if len(os.Args) > 0 {
		r.Program = filepath.Base(os.Args[0])
	}
	if ordinal := int(f.ordinal.Load()); ordinal >= 0 {
		r.GPU = &ordinal
	}
	f.board.mu.Lock()
	open := slices.Clone(f.board.open)
	r.Absent, r.Dropped = f.board.absent, f.board.dropped
	f.board.mu.Unlock()

	// A GPU that does not answer then costs its limit once.
	r.Communicators = make([]status.Member, len(open))
	var group sync.WaitGroup
	for i, c := range open {
		group.Go(func() { r.Communicators[i] = c.describe() })
	}
	group.Wait()
	text, _ := json.Marshal(r) // these types cannot fail
	return text
}

// activity changes whenever a call begins or ends.
type activity struct {
	calls, transfers uint64
	inCall           bool
}

// pulse times a rank's activity from outside, so that no call reads the clock.
type pulse struct {
	mu    sync.Mutex
	seen  activity
	since time.Time
}

// takePulse returns the activity, and for how long it has been seen.
func (c *Comm) takePulse(now time.Time) (activity, time.Duration) {
	p := &c.pulse
	p.mu.Lock()
	defer p.mu.Unlock()
	if a := (activity{c.currentCall(), c.tally.transfers.Load(), c.busy.Load() != 0}); a != p.seen || p.since.IsZero() {
		p.seen, p.since = a, now
	}
	return p.seen, max(0, now.Sub(p.since))
}

func (c *Comm) describe() status.Member {
	m := status.Member{Communicator: strings.TrimSuffix(c.plane.Name(), "/"), Size: c.size, Number: c.rank}
	counters := c.Counters()
	for _, counter := range counters.Calls {
		m.Counters.Calls = append(m.Counters.Calls, status.CallCounter(counter))
	}
	for _, counter := range counters.Links {
		m.Counters.Links = append(m.Counters.Links, status.LinkCounter(counter))
	}
	a, lasted := c.takePulse(time.Now())
	m.Calls, m.Transfers, m.InCall, m.Seconds = a.calls, a.transfers, a.inCall, lasted.Round(time.Millisecond).Seconds()
	if err := c.outcome(); err != nil {
		m.Error = err.Error()
	}
	if c.lineage.origin != 0 {
		m.Origin = c.lineage.origin.String()
	}
	c.mu.Lock()
	m.Shrinking = a.inCall && c.lineage.interrupt != nil
	c.mu.Unlock()
	m.Last = c.latestCalls(a.calls)
	return m
}

// latestCalls merges the latest transfers, and the collectives up to the current one.
func (c *Comm) latestCalls(current uint64) (list []status.Run) {
	transfers := c.tally.latestTransfers(lastCalls)
	runs := slices.DeleteFunc(c.history.since(0).runs, func(later run) bool { return later.First > current })
	runs = runs[max(0, len(runs)-lastCalls-1):]
	var listed uint64 // the last collective in the list
	listUpTo := func(seq uint64) {
		for i, run := range runs {
			first, last := max(run.First, listed+1), min(seq, current)
			if i+1 < len(runs) {
				last = min(last, runs[i+1].First-1)
			}
			if first <= last {
				list, listed = append(list, status.Run{First: first, Last: last, Call: run.Signature.String()}), last
			}
		}
	}
	for _, t := range transfers {
		listUpTo(t.after)
		way := "to"
		if t.sig.Kind == kindRecv {
			way = "from"
		}
		list = append(list, status.Run{Call: fmt.Sprintf("%v %s rank %d", t.sig, way, c.plane.JobRank(t.peer))})
	}
	listUpTo(current)
	return list[max(0, len(list)-lastCalls):]
}

// pastTransfer is a Send or a Recv that began after so many collectives.
type pastTransfer struct {
	after uint64
	peer  int
	sig   signature
}

// latestTransfers returns up to n, oldest first.
func (t *tally) latestTransfers(n uint64) (list []pastTransfer) {
	ring, end := uint64(len(t.recent)), t.transfers.Load()
	for i := end - min(end, n); i < end; i++ {
		entry := &t.recent[i%ring]
		what := entry.what.Load()
		past := pastTransfer{entry.after.Load(), int(what >> 32), signature{
			Count: int64(entry.count.Load()), Kind: callKind(what >> 16), Type: DataType(what >> 8), Device: what&1 != 0,
		}}
		if t.transfers.Load() < i+ring { // else it was being overwritten
			list = append(list, past)
		}
	}
	return list
}
