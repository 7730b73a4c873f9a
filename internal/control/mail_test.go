package control

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
)

func TestMailKeepsOrderPerTopic(t *testing.T) {
	j := startJob(t, 6)
	ctx := testContext(t)
	const count = 50
	must(t, each([]int{0, 1, 2}, func(topic int) error {
		for i := range count {
			if err := j.planes[1].Send(ctx, 0, fmt.Sprint(topic), fmt.Append(nil, topic, i)); err != nil {
				return err
			}
		}
		return nil
	})...)
	j.close(1)
	for topic := 2; topic >= 0; topic-- {
		for i := range count {
			if got, err := j.planes[0].Recv(ctx, 1, fmt.Sprint(topic)); string(got) != fmt.Sprint(topic, i) {
				t.Fatalf("message %d on topic %d: %q, %v", i, topic, got, err)
			}
		}
	}
	_, err := j.planes[0].Recv(ctx, 1, "0")
	wantCause(t, err, Closed, 1)
	_, err = j.planes[0].Ask(ctx, 1, nil)
	wantCause(t, err, Closed, 1)
	wantCause(t, j.planes[0].Send(ctx, 1, "", nil), Closed, 1)
}

func TestMailLimits(t *testing.T) {
	j := startJob(t, 2)
	ctx, p := testContext(t), j.planes[0]
	largest := bytes.Repeat([]byte{7}, MaxMessage)
	must(t, p.Send(ctx, 1, "\xff", largest))
	if got, err := j.planes[1].Recv(ctx, 0, "\xff"); !bytes.Equal(got, largest) {
		t.Fatalf("got %d bytes, %v", len(got), err)
	}
	wantText(t, p.Send(ctx, 1, "", append(largest, 0)), "over the limit")
	wantText(t, p.Send(ctx, 1, strings.Repeat("t", MaxTopic+1), nil), "topic")
	wantText(t, p.Send(ctx, 2, "", nil), "peer 2")
	_, err := p.Recv(ctx, -1, "")
	wantText(t, err, "peer -1")

	ended, cancel := context.WithCancel(ctx)
	cancel()
	if _, err := p.Recv(ended, 1, ""); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want the context's error", err)
	}
}

func TestGather(t *testing.T) {
	for _, size := range []int{1, 2, 3, 5, 8, 21} {
		j := startJob(t, size)
		ctx := testContext(t)
		must(t, each(j.ranks(), func(r int) error {
			for round := range 5 {
				all, err := j.planes[r].Gather(ctx, "same", fmt.Append(nil, round, r))
				if err != nil {
					return err
				}
				for i := range size {
					if string(all[i]) != fmt.Sprint(round, i) {
						return fmt.Errorf("rank %d, round %d: block %d is %q", r, round, i, all[i])
					}
				}
			}
			// Leaving straight after the last one must not spoil it for a slower rank.
			return j.planes[r].Close(0)
		})...)
	}
}

func TestGatherFailsEverywhereWithoutARank(t *testing.T) {
	j := startJob(t, 11)
	ctx := testContext(t)
	for _, err := range each(j.ranks(), func(r int) error {
		if r == 4 {
			return errors.Join(j.planes[r].Close(0), Cause{Closed, 4, ""})
		}
		_, err := j.planes[r].Gather(ctx, "g", nil)
		return err
	}) {
		wantCause(t, err, Closed, 4)
	}
}

func TestAbort(t *testing.T) {
	t.Parallel()
	j := startJob(t, 20)
	ctx := testContext(t)
	waiting := make(chan error, 1)
	go func() {
		_, err := j.planes[13].Recv(ctx, 2, "never")
		waiting <- err
	}()
	j.planes[5].Abort(Cause{Mismatch, 7, "a\nb\x1b[2J\xff" + strings.Repeat("x", 1<<20)})
	j.close(5)
	j.wantFailed(Mismatch, 7, j.ranks()...)
	err := receive(t, waiting, "Recv to end")
	if text := err.Error(); !strings.Contains(text, "a b [2J") || len(text) > 2*maxText {
		t.Errorf("the text is not made safe: %.80q, %d bytes", text, len(text))
	}

	p := j.planes[0]
	p.Abort(Cause{Cancelled, 0, "second"})
	wantCause(t, p.Send(ctx, 1, "", nil), Mismatch, 7)
	_, err = p.Gather(ctx, "", nil)
	wantCause(t, err, Mismatch, 7)
	if got, err := p.Ask(ctx, 19, []byte("still")); string(got) != "still 19" {
		t.Errorf("Ask after a failure: %q, %v", got, err)
	}
	j.wantHealthy() // nobody is told twice
}

func TestCloseEndsOperations(t *testing.T) {
	j := startJob(t, 2)
	ctx, p := testContext(t), j.planes[0]
	for _, err := range each([]int{0, 1, 2}, func(i int) (err error) {
		switch i {
		case 0:
			_, err = p.Recv(ctx, 1, "never")
		case 1:
			_, err = p.Gather(ctx, "never", nil)
		default:
			must(t, p.Close(0), p.Close(0))
			_, err = p.Ask(ctx, 1, nil)
		}
		return err
	}) {
		wantCause(t, err, Closed, 0)
	}
}

// Ranks leave in waves, often taking every neighbour of a survivor with them.
// The jobs take turns: a leaver that is starved for all of closeLimit goes without handing on its news.
func TestSurvivorsOutliveAnyDepartures(t *testing.T) {
	for seed := range uint64(8) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			size := 6 + random.IntN(35)
			j := startJob(t, size)
			order := random.Perm(size)
			survivors, leavers := order[:3], order[3:]
			for rest := leavers; len(rest) > 0; {
				wave := []int{1, 3, len(rest)}[seed%3]
				wave = min(wave, len(rest))
				j.close(rest[:wave]...)
				rest = rest[wave:]
			}
			j.wantTalk(survivors...)
			for _, r := range survivors {
				seen := map[int]bool{}
				for range leavers {
					d := receive(t, j.left[r], "a departure")
					if seen[d.rank] || d.calls != uint64(100+d.rank) {
						t.Fatalf("rank %d heard %+v after %v", r, d, seen)
					}
					seen[d.rank] = true
				}
			}
			j.wantHealthy()
			j.planes[survivors[0]].Abort(Cause{Cancelled, survivors[0], ""})
			j.wantFailed(Cancelled, survivors[0], survivors...)
		})
	}
}

func TestOverlayDegreeIsLogarithmic(t *testing.T) {
	for size, want := range map[int]int{1: 0, 2: 1, 3: 2, 8: 2, 64: 3, 1024: 4, 100_000: 7} {
		if got := strides(size); len(got) != want {
			t.Errorf("%d ranks dial %v, want %d strides", size, got, want)
		}
	}
}
