package ddp_test

import (
	"context"
	"slices"
	"testing"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/ddp"
)

func TestBatchesDoNotDependOnTheRanks(t *testing.T) {
	const examples, batch, perEpoch = 23, 7, 4
	var want [][]int
	for _, ranks := range []int{1, 3, 8} {
		shares := make([][2 * perEpoch][]int, ranks)
		onRanks(t, ranks, func(_ context.Context, c *comm.Comm) error {
			s := get(ddp.NewSampler(examples, batch, 5))
			for step := 2*s.StepsPerEpoch() - 1; step >= 0; step-- {
				shares[c.Rank()][step] = s.Batch(step, c)
			}
			return nil
		})
		got := make([][]int, 2*perEpoch)
		for step := range got {
			for rank := range shares {
				if got[step] = append(got[step], shares[rank][step]...); len(shares[0][step])-len(shares[rank][step]) > 1 {
					t.Errorf("%d ranks have uneven shares in step %d", ranks, step)
				}
			}
		}
		if want == nil {
			want = got
		} else if !slices.EqualFunc(got, want, slices.Equal) {
			t.Errorf("%d ranks see %v, and one sees %v", ranks, got, want)
		}
	}
	first, second := slices.Concat(want[:perEpoch]...), slices.Concat(want[perEpoch:]...)
	if slices.Equal(first, second) {
		t.Error("two epochs have the same order")
	}
	for _, epoch := range [][]int{first, second} {
		if slices.Sort(epoch); len(epoch) != examples || len(slices.Compact(slices.Clone(epoch))) != examples || epoch[examples-1] != examples-1 {
			t.Errorf("an epoch has the examples %v", epoch)
		}
	}
	if _, err := ddp.NewSampler(0, 1, 0); wantError(err, comm.ErrArgument, "from 0 examples") != nil {
		t.Error(err)
	}
}
