//go:build slow

package comm_test

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"testing"
	"time"
)

// The first process dies, and with it every eighth rank.
var timedShrink = scenario("timed shrink", func(r *rank) error {
	err := errors.Join(checkedSum(r.ctx, r.Comm, 1), r.Barrier(r.ctx))
	if err == nil && r.Rank() == 0 {
		time.AfterFunc(time.Second, die)
	}
	if err == nil && r.Rank()%8 == 0 {
		<-r.ctx.Done()
	}
	if r.Barrier(r.ctx) == nil {
		return errors.New("a barrier has done without the dead")
	}
	detected := time.Now()
	rest, err := r.Shrink(r.ctx)
	if err != nil {
		return err
	}
	if fmt.Println("shrunk in", time.Since(detected)); rest.Size() != r.Size()*7/8 {
		err = fmt.Errorf("the old ranks %v have survived", rest.OldRanks())
	}
	time.Sleep(2 * time.Second) // new links would take the cores from ranks that are still being timed
	return errors.Join(err, checkedSum(r.ctx, rest, 1), rest.Close())
})

func TestShrinkTime(t *testing.T) {
	for _, shape := range [][2]int{{8, 1}, {64, 8}} {
		t.Run(fmt.Sprintf("%d ranks, %d hosts", shape[0], shape[1]), func(t *testing.T) {
			children := startChildren(t, 8, nil, onPretendedHosts(timedShrink, shape[0], shape[1]))
			survives(t, children, allBut(8, 0)...)
			var times []time.Duration
			for _, c := range children {
				for _, m := range regexp.MustCompile(`shrunk in (\S+)`).FindAllStringSubmatch(c.output.String(), -1) {
					took, _ := time.ParseDuration(m[1])
					times = append(times, took)
				}
			}
			if len(times) != shape[0]*7/8 {
				t.Fatalf("%d ranks have shrunk", len(times))
			}
			t.Log("from its error, the slowest rank took", slices.Max(times))
		})
	}
}
