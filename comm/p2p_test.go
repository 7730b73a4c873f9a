package comm_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/config"
)

// brokenKey lists the pairs of ranks, such as 0-2, that must fall back.
const brokenKey = "broken pairs"

var avoidsBrokenPairs = scenario("avoids broken pairs", func(r *rank) error {
	return r.withRoom(func(w *workspace) error {
		if err := errors.Join(r.sums(w, splitCount, 1), r.sums(w, splitCount, 2), r.passes(w, func(rank int) byte { return byte(rank) })); err != nil {
			return err
		}
		links, err := r.Traffic(r.ctx, true)
		for _, link := range links {
			want := config.P2P
			if slices.Contains(strings.Fields(r.Env[brokenKey]), fmt.Sprint(min(r.Rank(), link.Peer), "-", max(r.Rank(), link.Peer))) {
				want = config.SHM
			}
			if link.Transport != want {
				err = errors.Join(err, fmt.Errorf("a link to rank %d uses %v, want %v", link.Peer, link.Transport, want))
			}
		}
		return err
	})
})

// logOf plays a job of two-shot calls on emulated GPUs, and returns the processes' log lines that hold text.
func logOf(t *testing.T, processes, gpus int, faults string, j job) (lines func(text string) []string) {
	t.Helper()
	onEmulator(t)
	j.Device, j.Env["NCCL_ALGO"], j.Env["NCCL_DEBUG"] = true, "TwoShot", "INFO"
	var all []string
	for _, c := range startChildren(t, processes, []string{fmt.Sprint("GOCCL_TEST_GPUS=", gpus), "GOCCL_TEST_P2P=" + faults}, j) {
		c.succeeds(t)
		all = append(all, strings.Split(c.output.String(), "\n")...)
	}
	return func(text string) []string {
		return slices.DeleteFunc(slices.Clone(all), func(line string) bool { return !strings.Contains(line, text) })
	}
}

func TestBrokenP2PFallsBackForThatPairAlone(t *testing.T) {
	for _, test := range []struct {
		processes, ranks int
		faults           string
		causes           map[string]string // by pair
	}{
		{3, 3, "stall:0-2", map[string]string{"0-2": "did not finish"}},
		{1, 4, "zeros:0-1,drop:2>0,corrupt:1>3,crash:3>2", map[string]string{
			"0-1": "arrived as zeros", "0-2": "none of the 4 MiB", "1-3": "arrived wrong", "2-3": "the child process ended",
		}},
	} {
		t.Run(test.faults, func(t *testing.T) {
			j := job{Scenario: avoidsBrokenPairs, Ranks: test.ranks, Env: settings{}}
			for pair := range test.causes {
				j.Env[brokenKey] += " " + pair
			}
			lines := logOf(t, test.processes, test.ranks, test.faults, j)
			for pair, cause := range test.causes {
				got := lines("ranks " + strings.Replace(pair, "-", " and ", 1) + " fall back to shm")
				if len(got) != 1 || !strings.Contains(got[0], cause) || !strings.Contains(got[0], "iommu=pt") {
					t.Errorf("want one warning with %q and a remedy for %s, got %q", cause, pair, got)
				}
			}
			if probes := lines("probed P2P"); len(probes) != test.ranks*(test.ranks-1) {
				t.Errorf("want a probe for each direction, however many links take it, got %q", probes)
			}
			t.Log(strings.Join(slices.Concat(lines("probed P2P"), lines("WARN")), "\n"))
		})
	}
}

func TestRanksOnOneGPUNeedNoProbe(t *testing.T) {
	lines := logOf(t, 2, 1, "", job{Scenario: avoidsBrokenPairs, Ranks: 2, Env: settings{}})
	if len(lines("via P2P")) == 0 || len(lines("probed P2P")) != 0 {
		t.Errorf("got %q", lines("P2P"))
	}
}

var refusesDowngrade = scenario("refuses a downgrade", func(r *rank) error {
	b, err := comm.AllocDevice(r.Comm, 8, comm.TypeInt8)
	if err != nil {
		return err
	}
	return says(r.AllReduce(r.ctx, b, b, comm.Sum), "GOCCL_STRICT=1", "arrived as zeros", "iommu=pt")
})

func TestStrictOnOneRankFailsAll(t *testing.T) {
	j := job{Scenario: refusesDowngrade, Ranks: 3, Env: settings{}, RankEnv: map[int]settings{2: {"GOCCL_STRICT": "1"}}}
	if lines := logOf(t, 3, 3, "zeros:1-2", j); len(lines("fall back")) != 0 {
		t.Errorf("got %q", lines("fall back"))
	}
}
