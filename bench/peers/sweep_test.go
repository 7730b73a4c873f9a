package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/bits"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/goccl/goccl/internal/cuda/cudatest"
)

// The levels are read from the printed sample, and listed here anew, so that the test shares nothing with the sampler.
func TestSampleCoversEveryPair(t *testing.T) {
	factors := [][]string{
		{"allreduce", "allgather", "reducescatter", "broadcast", "reduce", "alltoall", "sendrecv", "gather", "scatter"},
		{"slice", "Alloc", "device", "AllocDevice"},
		{"blocking", "queued", "grouped"},
		{"p2p", "shm", "tcp"},
		{"2", "3", "4", "8"},
		{"goroutines", "processes"},
		{"float32", "bfloat16", "float16", "int64"},
		{"8", "128", "4096", "65536", "1048576", "16777216"},
		{"0", "1"},
		{"out", "in"},
		{"alone", "rewritten"},
	}
	for seed := range 2 {
		cells, err := mustParse(t, fmt.Sprint("--sweep --seed ", seed)).chosenCells(true)
		if err != nil {
			t.Fatal(err)
		}
		seen, sizes := map[string]bool{}, []int{}
		for _, c := range cells {
			levels := strings.Split(c.columns(), "\t")[1:]
			levels[6] = fmt.Sprint(c.band.from)
			levels = strings.Fields(strings.Join(levels, " "))
			for i, a := range levels {
				for j, b := range levels {
					seen[fmt.Sprint(i, a, j, b)] = true
				}
			}
			bytes := c.step.bytes
			if sizes = append(sizes, bytes); bits.OnesCount(uint(bytes)) == 1 || bytes%c.unit() != 0 || bytes < c.band.from || bytes > c.band.to+2*c.unit() ||
				!c.Device && c.Processes && c.Transport == "p2p" || c.step.has(flagInPlace) && operation(c.step.collective).NeverInPlace {
				t.Errorf("seed %d: %s", seed, c.columns())
			}
		}
		for i, first := range factors {
			for j, second := range factors[:i] {
				for _, a := range first {
					for _, b := range second {
						if impossible := a == "in" && (b == "alltoall" || b == "sendrecv"); seen[fmt.Sprint(i, a, j, b)] == impossible {
							t.Errorf("seed %d: %s with %s: in the sample: %t", seed, a, b, impossible)
						}
					}
				}
			}
		}
		if len(cells) > 140 || slices.Min(sizes) > 16 || slices.Max(sizes) < 255<<20 {
			t.Errorf("seed %d: %d cells, of %d to %d bytes", seed, len(cells), slices.Min(sizes), slices.Max(sizes))
		}
	}
}

func TestSampleFollowsItsSeed(t *testing.T) {
	list := func(seed string) string {
		var out strings.Builder
		if status := run(strings.Fields("--sweep --list --ranks 2 --seed "+seed), &out, io.Discard); status != 0 {
			t.Fatal(status)
		}
		return out.String()
	}
	if first := list("5"); first != list("5") || first == list("6") {
		t.Error(first)
	}
}

func sweepWith(t *testing.T, args string, peers ...peer) (rep report, stdout string, err error) {
	t.Helper()
	o := mustParse(t, "--sweep --rounds 1 --batches 1 --effort 0.001 --stall 1m "+args)
	o.jsonPath = filepath.Join(t.TempDir(), "out.json")
	var out, log strings.Builder
	if err = o.runSweep(t.Context(), peers, &out, &log); err != nil {
		t.Log(&log)
	}
	text, readErr := os.ReadFile(o.jsonPath)
	if readErr = errors.Join(readErr, json.Unmarshal(text, &rep)); readErr != nil {
		t.Fatal(err, readErr)
	}
	return rep, out.String(), err
}

func TestSweepOnTheHost(t *testing.T) {
	rep, stdout, err := sweepWith(t, "--host --ranks 3 --transport shm -e 4K", singlePeer(t)("good"))
	if err != nil || len(rep.Cells) < 36 || !strings.Contains(stdout, "# The worst cells") || !strings.Contains(stdout, "good no bfloat16: h") {
		t.Fatalf("%v\n%s", err, stdout)
	}
	for _, r := range rep.Cells {
		if hasPeer := r.Type != "bfloat16"; r.Medians["goccl"] <= 0 || (r.ratio() > 0) != hasPeer || (r.Peer == "good") != hasPeer {
			t.Errorf("%+v", r)
		}
		if forced := r.Choices["goccl"].Forced; r.Collective == "allreduce" && len(forced) != 3 || r.Collective == "gather" && len(forced) != 0 {
			t.Errorf("%s was forced to %v", r.Collective, forced)
		}
	}
}

func TestSweepOnADevice(t *testing.T) {
	cudatest.Require(t)
	nccl := peer{name: "nccl", gpu: true, command: func(setting) command { return command{argv: []string{"false"}} }}
	rep, stdout, err := sweepWith(t, "--gpu --ranks 2 --transport shm --collective allreduce -e 128 --cells d1,d2,d3", nccl)
	if err != nil || len(rep.Cells) != 3 || !strings.Contains(stdout, "nccl ignores NCCL_P2P_DISABLE") || strings.Contains(stdout, "Geometric mean") {
		t.Fatalf("%v\n%s", err, stdout)
	}
	for _, r := range rep.Cells {
		if forced := r.Choices["goccl"].Forced; forced["LL"] <= 0 || len(forced) != 5 || r.ratio() != 0 {
			t.Errorf("%+v", r)
		}
	}
}

func TestSweepOutOfTime(t *testing.T) {
	rep, stdout, err := sweepWith(t, "--host --ranks 2 -e 128 --budget 1ns")
	if !errors.Is(err, errLate) || len(rep.NotRun) == 0 || !strings.Contains(stdout, "NOT RUN: h") {
		t.Errorf("%v\n%s", err, stdout)
	}
}

func TestCliffs(t *testing.T) {
	automatic, near, quick, slow := new(trial), &trial{duels: []duel{{12, 11}}}, &trial{duels: []duel{{12, 10}}}, &trial{duels: []duel{{12, 30}}}
	for batch, want := range map[int][]*trial{0: {automatic, near, quick, slow}, 1: {quick, near, automatic}, 2: {automatic, quick}, 2 + furtherBatches: nil} {
		if got := (driver{batches: 2}).due([]*trial{automatic, near, quick, slow}, batch); !slices.Equal(got, want) {
			t.Errorf("batch %d has %d trials, want %d", batch, len(got), len(want))
		}
	}
	c, p := newContender("goccl", false, command{}), point{}
	for time, want := range map[float64]string{12: "Ring 1.20!", 10.5: "Ring 1.05"} {
		c.forced[p] = map[string][]duel{"Ring": {{time, 9}, {3 * time, 30}, {time, 50}}, "Tree": {{time, 11}}}
		if got := newChoice(c, p).verdict(); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}
