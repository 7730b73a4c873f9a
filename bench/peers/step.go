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

// The flags of a step: its placements, how its calls are made, and whether its input is rewritten.
const (
	flagOutOfPlace = "o"
	flagInPlace    = "i"
	flagBlocking   = "b" // several calls are a group
	flagQueued     = "q" // on a device several calls are a group; on the host each is queued, and then all are waited for
	flagWaited     = "w" // queued on a device, and waited for one by one
	flagRewrite    = "r"
)

// A step is one size of one collective. Drivers get each as an argument.
type step struct {
	collective string
	typ        comm.DataType
	bytes      int // of the larger buffer of one call
	offset     int // elements between an aligned address and the buffers
	calls      int // in an iteration, each on buffers of its own
	iterations int
	flags      string
}

// A point is one row of results.
type point struct {
	Collective string `json:"collective"`
	Type       string `json:"type"`
	Bytes      int    `json:"bytes"`
	Offset     int    `json:"offset,omitempty"`
	Calls      int    `json:"calls"`
	InPlace    bool   `json:"in_place"`
	Waited     bool   `json:"waited"`
	Rewrite    bool   `json:"rewrite,omitempty"`
}

func (s step) point(inPlace, waited bool) point {
	return point{s.collective, s.typ.String(), s.bytes, s.offset, s.calls, inPlace, waited, s.has(flagRewrite)}
}

// has reports whether s has any of the flags.
func (s step) has(flags string) bool { return strings.ContainsAny(s.flags, flags) }

func (s step) placements() []bool   { return s.choices(flagOutOfPlace, flagInPlace) }
func (s step) waitingModes() []bool { return s.choices(flagQueued, flagBlocking+flagWaited) }

func (s step) choices(no, yes string) (values []bool) {
	if s.has(no) {
		values = append(values, false)
	}
	if s.has(yes) {
		values = append(values, true)
	}
	return values
}

func (s step) points() (points []point) {
	for _, inPlace := range s.placements() {
		for _, waited := range s.waitingModes() {
			points = append(points, s.point(inPlace, waited))
		}
	}
	return points
}

func (s step) asCase(gpu bool) harness.Case {
	return harness.Case{
		Collective: operation(s.collective), Type: s.typ, Op: comm.Sum, Count: s.bytes / s.typ.Size(), Offset: s.offset, Calls: s.calls,
		Queued: !gpu && s.has(flagQueued), Blocking: gpu && s.has(flagBlocking),
	}
}

func (s step) argument() string {
	return fmt.Sprintf("%s:%v:%d:%d:%d:%d:%s", operation(s.collective).Name, s.typ, s.bytes, s.offset, s.calls, s.iterations, s.flags)
}

// stepTypes are those that all drivers know.
var stepTypes = []comm.DataType{comm.TypeFloat32, comm.TypeBFloat16, comm.TypeFloat16, comm.TypeInt64}

func parseStep(arg string) (s step, err error) {
	var typ string
	_, err = fmt.Sscan(strings.ReplaceAll(arg, ":", " "), &s.collective, &typ, &s.bytes, &s.offset, &s.calls, &s.iterations, &s.flags)
	known := slices.IndexFunc(stepTypes, func(t comm.DataType) bool { return t.String() == typ })
	if err != nil || operation(s.collective) == nil || known < 0 || s.bytes < 0 || s.offset < 0 || s.calls < 1 || s.iterations < 1 {
		return s, fmt.Errorf("%q is not COLLECTIVE:TYPE:BYTES:OFFSET:CALLS:ITERATIONS:FLAGS", arg)
	}
	s.typ = stepTypes[known]
	return s, nil
}

// extent returns the size of the buffers that the steps need.
func extent(steps []step) (bytes int) {
	for _, s := range steps {
		bytes = max(bytes, s.offset*s.typ.Size()+harness.Extent(s.bytes, s.calls))
	}
	return bytes
}

func only(steps []step, collective string) []step {
	return slices.DeleteFunc(slices.Clone(steps), func(s step) bool { return s.collective != collective })
}

// data is a type and a treatment of the input. Each has tables of its own.
type data struct {
	typ     comm.DataType
	rewrite bool
}

func (o *options) data() (all []data) {
	for _, t := range o.types {
		if all = append(all, data{t, false}); o.rewrite {
			all = append(all, data{t, true})
		}
	}
	return all
}

func (d data) of(steps []step) []step {
	return slices.DeleteFunc(slices.Clone(steps), func(s step) bool { return s.typ != d.typ || s.has(flagRewrite) != d.rewrite })
}

// steps rounds each size down to whole elements for every rank's part, and leaves out those that
// come to nothing. The types of one size are neighbours, so that drift does not come between them.
func (o *options) steps(ranks int) []step {
	var steps []step
	add := func(name string, bytes, calls int) {
		for _, d := range o.data() {
			unit := d.typ.Size() * operation(name).Parts(ranks)
			if whole := bytes / unit * unit; whole > 0 {
				steps = append(steps, step{name, d.typ, whole, 0, calls, o.iterations(ranks, whole, calls), o.stepFlags(name, d)})
			}
		}
	}
	for _, name := range o.collectives {
		if name == groupName {
			add(name, groupBytes, groupCalls)
			add(name, groupBytes*groupCalls, 1)
			continue
		}
		for _, size := range o.sizes {
			add(name, int(size), 1)
		}
	}
	return steps
}

func (o *options) stepFlags(collective string, d data) string {
	flags := flagOutOfPlace
	if !operation(collective).NeverInPlace {
		flags += flagInPlace
	}
	if d.rewrite {
		flags += flagRewrite
	}
	if o.gpu {
		return flags + flagQueued + flagWaited
	}
	return flags + flagBlocking
}

// underMPS reports whether the ranks are processes that have been pointed at CUDA's Multi-Process Service.
func (o *options) underMPS() bool {
	return o.gpu && o.procs && os.Getenv("CUDA_MPS_PIPE_DIRECTORY") != ""
}

// iterations is enough for a batch of some milliseconds, by a rough guess of
// an AllReduce's time. Every library makes the same number, unless it has a limit.
func (o *options) iterations(ranks, bytes, calls int) int {
	batch, latency, bytesPerMicro, least, most := 10_000.0, 0.3, 16e3, 3, 1<<30
	switch {
	case o.gpu:
		// A launch blocks once a stream's queue is full, and ranks then hold each other up.
		batch, latency, bytesPerMicro, least, most = 4000, 20, 1e6, 10, 400
		if o.transport != "p2p" {
			bytesPerMicro, least = 10e3, 3
		}
		if o.procs && !o.underMPS() {
			latency = 1000 // processes take turns on the GPU
		}
	case o.transport == "tcp" || ranks > runtime.NumCPU():
		latency, bytesPerMicro = 5*float64(ranks), 8e3
	}
	if o.sweep && !o.gpu {
		least = 1
	}
	latency *= float64(min(calls, 10)) // between a group that is fused and one that is not
	n := max(batch/(latency+float64(bytes*calls*ranks)/bytesPerMicro), float64(least))
	return min(max(int(n*o.effort), 1), most)
}
