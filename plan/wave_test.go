package plan

import (
	"slices"
	"testing"
)

func TestWaves(t *testing.T) {
	lend := func(block, to int) Step { return Fold(block, Fan{}, to) }
	land := func(block, from int) Step { return Spread(block, from, Fan{}) }
	for name, c := range map[string]struct {
		steps Channel
		want  []int
	}{
		"TwoShot":               {TwoShot(1, 4).Channels[0], []int{3, 3, 3, 4, 7, 7, 7}},
		"AllToAll":              {Parts(AllToAll, 0, 3, 0).Channels[0], []int{2, 2, 5, 5, 5}},
		"the root of a Scatter": {Parts(Scatter, 0, 3, 0).Channels[0], []int{3, 3, 3}},
		"several destinations":  {Parts(AllGather, 0, 3, 0).Channels[0], []int{1, 3, 3}},
		"one peer twice":        {Channel{lend(0, 1), lend(1, 2), lend(2, 1)}, []int{2, 2, 3}},
		"one block twice":       {Channel{keep(0, 0), land(0, 1)}, []int{1, 2}},
		"both directions":       {Channel{lend(0, 1), keep(2, 0), land(1, 2)}, []int{2, 2, 3}},
		"two lags":              {Channel{land(0, 1), land(1, 2).lagging(1)}, []int{1, 2}},
		"many peers":            {Parts(Gather, 0, 18, 0).Channels[0], append(slices.Repeat([]int{16}, 16), 18, 18)},
	} {
		if got := c.steps.Waves(); !slices.Equal(got, c.want) {
			t.Errorf("%s: the waves end at %v, not %v", name, got, c.want)
		}
	}
}

func TestVerifierHoldsAWaveUntilAllItsMessagesHaveCome(t *testing.T) {
	plans := []*Plan{Parts(Gather, 0, 3, 0), Parts(Gather, 1, 3, 0), Parts(Gather, 2, 3, 0)}
	m := newMachine(plans, Shape{Count: 3, BlockLen: 1, ChunkLen: 1}, runMode{call: call{VerifyOptions: VerifyOptions{Collective: Gather}}})
	for _, sender := range m.threads[1:] {
		if other, _ := m.awaited(m.threads[0]); other != sender {
			t.Fatalf("the root does not wait for rank %d", sender.rank)
		}
		if err := m.execute(sender); err != nil {
			t.Fatal(err)
		}
	}
	if other, _ := m.awaited(m.threads[0]); other != nil {
		t.Errorf("the root still waits for rank %d", other.rank)
	}
}
