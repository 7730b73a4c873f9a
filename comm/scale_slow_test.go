//go:build slow

package comm_test

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"
)

var (
	timedJoin = scenario("timed join", func(r *rank) error {
		fmt.Println("done at", time.Now().UnixNano())
		return checkedSum(r.ctx, r.Comm, 1)
	})
	timedStartUp = scenario("timed start-up", func(r *rank) error {
		return countedStartUp(r, func() { fmt.Println("done at", time.Now().UnixNano()) })
	})
)

// timeJob logs the time from before the first process starts until the last rank is done.
func timeJob(t *testing.T, processes int, j job) {
	start := time.Now()
	var stamps []int64
	for _, c := range startChildren(t, processes, nil, j) {
		c.succeeds(t)
		for _, m := range regexp.MustCompile(`done at (\d+)`).FindAllStringSubmatch(c.output.String(), -1) {
			stamp, _ := strconv.ParseInt(m[1], 10, 64)
			stamps = append(stamps, stamp)
		}
	}
	if len(stamps) != j.Ranks {
		t.Fatalf("%d of %d ranks were done", len(stamps), j.Ranks)
	}
	t.Logf("done after %v, exited after %v", time.Unix(0, slices.Max(stamps)).Sub(start), time.Since(start))
}

func TestStartUpOfEightLocalRanks(t *testing.T) {
	timeJob(t, 8, job{Scenario: timedJoin, Ranks: 8})
}

func TestStartUpOf1024Ranks(t *testing.T) {
	for _, shape := range []struct{ processes, hosts int }{{4, 4}, {8, 8}, {4, 1024}} {
		t.Run(fmt.Sprintf("%d processes, %d hosts", shape.processes, shape.hosts), func(t *testing.T) {
			timeJob(t, shape.processes, onPretendedHosts(timedStartUp, 1024, shape.hosts))
		})
	}
}
