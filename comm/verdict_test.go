package comm_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"syscall"
	"testing"
	"time"

	"github.com/goccl/goccl/comm"
)

const splitKey = "split"

// maybeSplit returns a scenario that plays, with splitKey, in a communicator that was split off.
func maybeSplit(name string, play func(*rank) error) string {
	return scenario(name, func(r *rank) error {
		if r.Env[splitKey] == "" {
			return play(r)
		}
		return r.within(0, r.Rank(), play)
	})
}

// inUnison has all ranks do something at one instant, and print the error that they then get.
func inUnison(name string, do func(r *rank, cancel func()) error) string {
	return maybeSplit(name, func(r *rank) error {
		now := []int64{time.Now().UnixNano()}
		ctx, cancel := context.WithCancel(r.ctx)
		defer cancel()
		// A slow rank may hear of the failure in this call already.
		err := r.AllReduce(r.ctx, comm.Slice(now), comm.Slice(now), comm.Max)
		if time.Sleep(time.Until(time.Unix(0, now[0]).Add(3 * soon))); err == nil {
			err = do(r, cancel)
		}
		for err == nil {
			err = checkedSum(ctx, r.Comm, few)
		}
		if again := r.Err(); again == nil || again.Error() != err.Error() {
			return fmt.Errorf("after %q, Err gave: %w", err.Error(), again)
		}
		r.reportFailure(err)
		return nil
	})
}

var (
	allCancel   = inUnison("all cancel", func(_ *rank, cancel func()) error { cancel(); return nil })
	allDisagree = inUnison("all disagree", func(r *rank, _ func()) error { return checkedSum(r.ctx, r.Comm, few+r.Rank()) })
	twoDie      = inUnison("two die and one cancels", func(r *rank, cancel func()) error {
		if r.Rank() == r.Size()-1 {
			cancel()
		} else if r.Rank() < 2 {
			return syscall.Kill(os.Getpid(), syscall.SIGKILL)
		}
		return nil
	})
	firstFreezes = inUnison("rank 0 freezes and the rest cancel", func(r *rank, cancel func()) error {
		if r.Rank() == 0 {
			return errors.Join(syscall.Kill(os.Getpid(), syscall.SIGSTOP), errBored)
		}
		time.Sleep(soon)
		cancel()
		return nil
	})
)

// stamp prints the time of an event, for the parent.
func stamp(event string) { fmt.Println(event, "at", time.Now().UnixNano()) }

func stampFault() { stamp("fault") }

func (r *rank) reportFailure(err error) {
	stamp("noticed")
	fmt.Printf("job %d failed: %v\n", r.Seed, err)
}

// agree checks that the children have printed the same error for each of so many jobs.
func agree(t *testing.T, jobs int, children []*child) {
	t.Helper()
	said := map[string][]string{}
	for _, c := range children {
		c.succeeds(t)
		for _, m := range regexp.MustCompile(`job (\d+) failed: (.*)`).FindAllStringSubmatch(c.output.String(), -1) {
			said[m[1]] = append(said[m[1]], m[2])
		}
	}
	if len(said) != jobs {
		t.Errorf("%d of %d jobs failed", len(said), jobs)
	}
	for job, texts := range said {
		for _, text := range texts {
			if text != texts[0] || len(texts) != len(children) {
				t.Errorf("the ranks of job %s report %q", job, texts)
				break
			}
		}
	}
}

func TestConcurrentCausesEndInOne(t *testing.T) {
	const ranks = 5
	var jobs []job
	for _, split := range []string{"", "1"} {
		env := settings{splitKey: split}
		jobs = append(jobs, over(transports[1:], allCancel, false, ranks, env)...)
		jobs = append(jobs, over(transports[1:], allDisagree, false, ranks, env)...)
		agree(t, 1, startChildren(t, ranks, nil, job{Scenario: twoDie, Ranks: ranks, Env: env})[2:])
		agree(t, 1, startChildren(t, ranks, nil, job{Scenario: firstFreezes, Ranks: ranks, Env: env})[1:])
	}
	agree(t, len(jobs), startChildren(t, ranks, nil, jobs...))
}
