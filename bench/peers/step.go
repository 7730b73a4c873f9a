package main

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"

	"github.com/goccl/goccl/bench/internal/harness"
	"github.com/goccl/goccl/comm"
)

// The group case is many small AllReduces started together, and then one AllReduce of as many bytes.
const (
	groupName  = "group"
	groupCalls = 200
	groupBytes = 4 << 10
)

// collectiveNames returns what --collective takes, in the order in which they run.
func collectiveNames() []string {
	var names []string
	for _, c := range harness.Collectives {
		names = append(names, c.Name)
	}
	return slices.Insert(names, 1, groupName)
}

// operation returns what a collective's steps call, or nil if there is no such collective.
func operation(name string) *harness.Collective {
	if name == groupName {
		return &harness.AllReduce
	}
	for _, c := range harness.Collectives {
		if c.Name == name {
			return c
		}
	}
	return nil
}

// A step is one size of one collective. Drivers get each as an argument.
type step struct {
	collective string
	bytes      int // of the larger buffer of one call
	calls      int // in a group
	iterations int
}

// A point is one row of results.
type point struct {
	Collective string `json:"collective"`
	Bytes      int    `json:"bytes"`
	Calls      int    `json:"calls"`
	InPlace    bool   `json:"in_place"`
	Waited     bool   `json:"waited"`
}

func (s step) point(inPlace, waited bool) point {
	return point{s.collective, s.bytes, s.calls, inPlace, waited}
}

func (s step) placements() []bool { return operation(s.collective).Placements() }

func (s step) asCase() harness.Case {
	return harness.Case{Collective: operation(s.collective), Type: comm.TypeFloat32, Op: comm.Sum, Count: s.bytes / floatBytes, Calls: s.calls}
}

func (s step) argument() string {
	return fmt.Sprintf("%s:%d:%d:%d", operation(s.collective).Name, s.bytes, s.calls, s.iterations)
}

func parseStep(arg string) (step, error) {
	name, numbers, _ := strings.Cut(arg, ":")
	s := step{collective: name}
	_, err := fmt.Sscanf(numbers, "%d:%d:%d", &s.bytes, &s.calls, &s.iterations)
	if err != nil || operation(name) == nil || s.bytes < 0 || s.calls < 1 || s.iterations < 1 {
		return s, fmt.Errorf("%q is not COLLECTIVE:BYTES:CALLS:ITERATIONS", arg)
	}
	return s, nil
}

// extent returns the size of the buffers that the steps need.
func extent(steps []step) (bytes int) {
	for _, s := range steps {
		bytes = max(bytes, harness.Extent(s.bytes, s.calls))
	}
	return bytes
}

func only(steps []step, collective string) []step {
	return slices.DeleteFunc(slices.Clone(steps), func(s step) bool { return s.collective != collective })
}

// steps rounds each size down to whole floats for every rank's part, and leaves out those that come to nothing.
func (o *options) steps(ranks int) []step {
	var steps []step
	add := func(name string, bytes, calls int) {
		steps = append(steps, step{name, bytes, calls, o.iterations(ranks, bytes, calls)})
	}
	for _, name := range o.collectives {
		if name == groupName {
			add(name, groupBytes, groupCalls)
			add(name, groupBytes*groupCalls, 1)
			continue
		}
		unit := floatBytes * operation(name).Parts(ranks)
		for _, size := range o.sizes {
			if int(size) >= unit {
				add(name, int(size)/unit*unit, 1)
			}
		}
	}
	return steps
}

// iterations is enough for a batch of some milliseconds, by a rough guess of
// an AllReduce's time. Every library makes the same number.
func (o *options) iterations(ranks, bytes, calls int) int {
	batch, latency, bytesPerMicro, least, most := 10_000.0, 0.3, 16e3, 3, 1<<30
	switch {
	case o.gpu:
		// A launch blocks once a stream's queue is full, and ranks then hold each other up.
		batch, latency, bytesPerMicro, least, most = 4000, 20, 1e6, 10, 400
		if o.transport != "p2p" {
			bytesPerMicro, least = 10e3, 3
		}
		if o.procs && os.Getenv("CUDA_MPS_PIPE_DIRECTORY") == "" {
			latency = 1000 // processes take turns on the GPU
		}
	case o.transport == "tcp" || ranks > runtime.NumCPU():
		latency, bytesPerMicro = 5*float64(ranks), 8e3
	}
	latency *= float64(min(calls, 10)) // between a group that is fused and one that is not
	n := max(batch/(latency+float64(bytes*calls*ranks)/bytesPerMicro), float64(least))
	return min(max(int(n*o.effort), 1), most)
}
