package control

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"
)

// patience bounds waits that should end at once. It is below the default Silence, so a
// test that passes has not relied on heartbeats.
const patience = 8 * time.Second

func TestMain(m *testing.M) {
	if spec := os.Getenv(childVariable); spec != "" {
		runChild(spec)
		return
	}
	// The parallel tests mostly wait, so more can overlap than there are cores.
	if err := flag.Set("test.parallel", "6"); err != nil {
		panic(err)
	}
	goleak.VerifyTestMain(m)
}

func testContext(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

// job is a set of ranks in this process, with a record of their callbacks.
type job struct {
	t      testing.TB
	base   Config
	planes []*Plane
	failed []chan Cause
	left   []chan departure
}

type departure struct {
	rank  int
	calls uint64
}

func newJob(t testing.TB, size int) *job {
	j := &job{t: t, base: Config{Size: size, Secret: []byte(rand.Text())}, planes: make([]*Plane, size)}
	for range size {
		j.failed = append(j.failed, make(chan Cause, 2))
		j.left = append(j.left, make(chan departure, 2*size))
	}
	t.Cleanup(func() { j.close(j.ranks()...) })
	return j
}

func startJob(t testing.TB, size int) *job {
	j := newJob(t, size)
	j.mustJoin(j.ranks()...)
	return j
}

// ranks lists all ranks but the given ones.
func (j *job) ranks(except ...int) []int {
	var ranks []int
	for r := range j.base.Size {
		if !slices.Contains(except, r) {
			ranks = append(ranks, r)
		}
	}
	return ranks
}

func (j *job) config(rank int) Config {
	cfg := j.base
	cfg.Rank = rank
	cfg.Card = fmt.Appendf(nil, "card %d", rank)
	cfg.Answer = func(q []byte) []byte { return fmt.Appendf(nil, "%s %d", q, rank) }
	cfg.Failed = func(c Cause) { j.failed[rank] <- c }
	cfg.Left = func(r int, calls uint64) { j.left[rank] <- departure{r, calls} }
	return cfg
}

// each runs f for the ranks concurrently, and returns its errors in the same order.
func each(ranks []int, f func(rank int) error) []error {
	errs := make([]error, len(ranks))
	var wg sync.WaitGroup
	for i, r := range ranks {
		wg.Go(func() { errs[i] = f(r) })
	}
	wg.Wait()
	return errs
}

func must(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func (j *job) join(ctx context.Context, ranks ...int) []error {
	return each(ranks, func(r int) (err error) {
		j.planes[r], err = Join(ctx, j.config(r))
		return err
	})
}

// joinLater joins in the background and returns a function that waits for the outcome.
func (j *job) joinLater(ctx context.Context, ranks ...int) func() []error {
	done := make(chan []error, 1)
	go func() { done <- j.join(ctx, ranks...) }()
	return func() []error { return <-done }
}

func (j *job) mustJoin(ranks ...int) {
	j.t.Helper()
	must(j.t, j.join(testContext(j.t), ranks...)...)
}

// close has the ranks leave together, each after 100+rank calls.
func (j *job) close(ranks ...int) {
	must(j.t, each(ranks, func(r int) error {
		if j.planes[r] == nil {
			return nil
		}
		return j.planes[r].Close(uint64(100 + r))
	})...)
}

func receive[T any](t testing.TB, c <-chan T, what string) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(patience):
		t.Fatalf("timed out waiting for %s", what)
		panic("unreachable")
	}
}

func (j *job) wantFailed(reason Reason, culprit int, ranks ...int) {
	j.t.Helper()
	for _, r := range ranks {
		wantCause(j.t, receive(j.t, j.failed[r], fmt.Sprint("a failure on rank ", r)), reason, culprit)
	}
}

// wantHealthy waits out the time in which a doubt would turn into a failure.
func (j *job) wantHealthy() {
	j.t.Helper()
	time.Sleep(2 * closeTime)
	for r, failed := range j.failed {
		if len(failed) > 0 {
			j.t.Fatalf("rank %d failed: %v", r, <-failed)
		}
	}
}

// wantTalk checks that every pair of the ranks can exchange mail and questions.
func (j *job) wantTalk(ranks ...int) {
	j.t.Helper()
	ctx := testContext(j.t)
	must(j.t, each(ranks, func(r int) error {
		for _, peer := range ranks {
			if err := j.planes[r].Send(ctx, peer, "talk", fmt.Append(nil, r, peer)); err != nil {
				return err
			}
			if got, err := j.planes[r].Ask(ctx, peer, []byte("who")); string(got) != fmt.Sprint("who ", peer) {
				return errors.Join(fmt.Errorf("rank %d asked %d and got %q", r, peer, got), err)
			}
		}
		for _, peer := range ranks {
			if got, err := j.planes[r].Recv(ctx, peer, "talk"); string(got) != fmt.Sprint(peer, r) {
				return errors.Join(fmt.Errorf("rank %d got %q from %d", r, got, peer), err)
			}
		}
		return nil
	})...)
}

func wantCause(t testing.TB, err error, reason Reason, rank int) {
	t.Helper()
	if c, ok := errors.AsType[Cause](err); !ok || c.Reason != reason || c.Rank != rank {
		t.Fatalf("got %v, want rank %d: %v", err, rank, reason)
	}
}

func wantText(t testing.TB, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("got %v, want an error with %q", err, part)
		}
	}
}

func listenLoopback(t testing.TB) net.Listener {
	l, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func freeAddress(t testing.TB) string {
	l := listenLoopback(t)
	must(t, l.Close())
	return l.Addr().String()
}

// logLines is a log destination that tests can wait on.
type logLines chan string

func (l logLines) Write(line []byte) (int, error) {
	select {
	case l <- string(line):
	default:
	}
	return len(line), nil
}

// watchArrivals shortens the beat, and returns a function that waits until the job
// logs that exactly the named ranks are absent, with the hint if one is given.
func (j *job) watchArrivals() func(absent string, hint ...string) {
	lines := make(logLines, 64)
	j.base.Silence = 2 * time.Second
	j.base.Log = slog.New(slog.NewTextHandler(lines, nil))
	return func(absent string, hint ...string) {
		j.t.Helper()
		for start := time.Now(); time.Since(start) < patience; {
			line := receive(j.t, lines, "progress")
			if strings.Contains(line, `absent="`+absent+" of ") && strings.Contains(line, strings.Join(hint, "")) {
				return
			}
		}
		j.t.Fatalf("the log never said that just %s was absent", absent)
	}
}
