//go:build cgo

package main

import (
	"strings"
	"testing"

	"github.com/goccl/goccl/examples/internal/exampletest"
	"github.com/goccl/goccl/internal/cuda/cudatest"
)

func TestMain(m *testing.M) { exampletest.Main(m, main) }

func TestThreeRanksGetTheRightWeights(t *testing.T) {
	cudatest.AddKernels(t, "kernels")
	out := exampletest.Job{Ranks: 3, Args: "-count 5001"}.Run(t)
	if strings.Count(string(out), "of 3: all 5001 weights are right") != 3 {
		t.Fatal(out)
	}
}
