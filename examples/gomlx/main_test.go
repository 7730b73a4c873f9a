package main

import (
	"testing"

	"github.com/goccl/goccl/examples/internal/exampletest"
)

func TestMain(m *testing.M) { exampletest.Main(m, main) }

type job = exampletest.Job

// The batch does not divide by 4, so the shards are unequal.
func TestFourRanksFollowOne(t *testing.T) {
	const args = "-steps 60 -batch 101 -every 1"
	one, four := job{Ranks: 1, Args: args}.Run(t), job{Ranks: 4, Args: args}.Run(t)
	four.Hash(t, 4)
	gap := four.LossGap(t, one, 1, 60)
	if t.Logf("the losses differ by up to %.2g", gap); gap > 1e-4 || four.Accuracy(t) < 90 {
		t.Error(four)
	}
}

func TestARankMayHaveNoExamples(t *testing.T) {
	const args = "-steps 5 -batch 1 -every 1"
	one, two := job{Ranks: 1, Args: args}.Run(t), job{Ranks: 2, Args: args}.Run(t)
	if one.Hash(t, 1) != two.Hash(t, 2) {
		t.Error(one, two)
	}
}

func TestOutlivesRank0(t *testing.T) {
	const args = "-steps 300 -batch 12 -every 1"
	one, out := job{Ranks: 1, Args: args}.Run(t), job{Ranks: 3, Args: args, KillAt: "step 10/"}.Run(t)
	out.Hash(t, 2)
	if gap := out.LossGap(t, one, 280, 300); gap > 1e-3 {
		t.Errorf("the losses differ by up to %g in:\n%s", gap, out)
	}
}
