package main

import (
	"math"
	"os/exec"
	"strings"
	"testing"

	"github.com/goccl/goccl/examples/internal/exampletest"
)

func TestMain(m *testing.M) { exampletest.Main(m, main) }

type job = exampletest.Job

// alone runs the example with no launcher.
func alone(t testing.TB, args string) (exampletest.Output, error) {
	argv := exampletest.Command(t, args)
	out, err := exec.CommandContext(exampletest.Context(t), argv[0], argv[1:]...).CombinedOutput()
	return exampletest.Output(out), err
}

func TestStartsItsOwnRanksAndLearns(t *testing.T) {
	out, err := alone(t, "-hidden 32 -epochs 4")
	if err != nil || out.Accuracy(t) < 90 {
		t.Fatalf("%v\n%s", err, out)
	}
	ranks := int(out.Number(t, `ranks: (\d+)$`))
	out.Hash(t, ranks)
	if share := out.Number(t, `^step 160/160 .* communicating ([\d.]+)%`); ranks < 2 || share <= 0 || share > 100 {
		t.Error(out)
	}
}

// The batch does not divide by 4, so the shards are unequal.
func TestFourRanksFollowOne(t *testing.T) {
	const steps, args = 30, "-hidden 24,16 -batch 101 -steps 30 -every 1 "
	one, four := job{Ranks: 1, Args: args}.Run(t), job{Ranks: 4, Args: args, Env: []string{"GOMAXPROCS=1"}}.Run(t)
	if gap := four.LossGap(t, one, 1, steps); gap > 1e-5 {
		t.Errorf("the losses differ by up to %g", gap)
	}
	if again := (job{Ranks: 4, Args: args + "-overlap=false"}).Run(t); again.Hash(t, 4) != four.Hash(t, 4) {
		t.Error("overlap changes the bits")
	}
	for more, limit := range map[string]float64{"-accumulate 3": 1e-5, "-bf16": 1e-2} {
		out := job{Ranks: 2, Args: args + "-ranks 2 " + more}.Run(t)
		if gap := out.LossGap(t, one, 1, steps); gap > limit || out.Hash(t, 4) == four.Hash(t, 4) {
			t.Errorf("%s has no effect, or too much: the losses differ by up to %g", more, gap)
		}
	}
}

func TestOutlivesRank0(t *testing.T) {
	const args = "-hidden 8 -batch 32 -steps 150 -every 1"
	one, out := job{Ranks: 1, Args: args}.Run(t), job{Ranks: 3, Args: args, KillAt: "step 10/"}.Run(t)
	out.Hash(t, 2)
	resumed := int(out.Number(t, `^going on from step (\d+) with 2 of 3 ranks`))
	if gap := out.LossGap(t, one, resumed+1, 150); gap > 1e-4 {
		t.Errorf("the losses differ by up to %g in:\n%s", gap, out)
	}
}

func TestBadInputIsNamed(t *testing.T) {
	for args, want := range map[string]string{
		"-batch 0":                       "-batch must be from 1",
		"-hidden 8,x":                    `"x" is not a width`,
		"-rate NaN":                      "-rate must be positive",
		"a b":                            "name one folder",
		t.TempDir():                      "has no train-images-idx3-ubyte",
		"-hidden 8 -steps 5 -rate 1e300": "try a lower -rate",
	} {
		if out, err := alone(t, args); err == nil || !strings.Contains(string(out), want) {
			t.Errorf("%s: want %q, got %v:\n%s", args, want, err, out)
		}
	}
}

func TestGradientsMatchDifferences(t *testing.T) {
	m := newModel([]int{3, 5, 4, 3}, 1)
	for _, values := range m.values {
		m.grads = append(m.grads, make([]float32, len(values)))
	}
	m.outputs[0], m.labels = []float32{0.2, 0.9, 0.5, 1, 0.1, 0.7}, []int32{2, 0}
	m.forward()
	m.backward(func(int) {})
	for p, values := range m.values {
		for i, v := range values {
			const h = 1e-3
			lossAt := func(v float32) float64 {
				values[i] = v
				return m.forward().loss / 2
			}
			want := (lossAt(v+h) - lossAt(v-h)) / (2 * h)
			if values[i] = v; math.Abs(want-float64(m.grads[p][i])) > 1e-3 {
				t.Errorf("gradient %d has %v at %d, want %v", p, m.grads[p][i], i, want)
			}
		}
	}
}
