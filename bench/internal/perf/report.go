package perf

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"time"
)

// A report marshals to version 3 of nccl-tests' JSON, without the environment,
// which holds the job's secret.
type report struct {
	Version    int          `json:"version"`
	Start      time.Time    `json:"start_time"`
	Args       []string     `json:"args"`
	Config     runConfig    `json:"config"`
	Devices    []device     `json:"devices"`
	Transports []string     `json:"transports"`
	Results    []row        `json:"results"`
	Wrong      wrongSummary `json:"out_of_bounds"`
	Bandwidth  busSummary   `json:"average_bus_bandwidth"`
	Errors     []string     `json:"errors"`
	End        time.Time    `json:"end_time"`

	algorithms []algorithms
	cells      int // in Bandwidth
}

type runConfig struct {
	Threads    int    `json:"nthreads"`
	GPUs       int    `json:"ngpus"`
	MinBytes   int    `json:"minimum_bytes"`
	MaxBytes   int    `json:"maximum_bytes"`
	StepFactor int    `json:"step_factor,omitempty"`
	StepBytes  int    `json:"step_bytes,omitempty"`
	Warmups    int    `json:"warmup_iters"`
	Iterations int    `json:"iterations"`
	Aggregated int    `json:"aggregated_iterations"`
	Validation int    `json:"validation"`
	Graph      int    `json:"graph"`
	Blocking   int    `json:"blocking_collectives"`
	Each       bool   `json:"per_iter_timing"`
	Skip       int    `json:"per_iter_skip"`
	Unalign    int    `json:"unalign"`
	Rewrite    bool   `json:"rewrite"`
	Memory     string `json:"memory"`
}

type device struct {
	Rank     int    `json:"rank"`
	Group    int    `json:"group"`
	Pid      int    `json:"pid"`
	Hostname string `json:"hostname"`
	Ordinal  int    `json:"device"` // -1 for host memory
	BusID    string `json:"device_hex"`
	Name     string `json:"device_info"`
}

type row struct {
	Size       int    `json:"size"`
	Count      int    `json:"count"`
	Type       string `json:"type"`
	Op         string `json:"redop"`
	Root       string `json:"root"` // padded, as in the table
	OutOfPlace *cell  `json:"out_of_place"`
	InPlace    *cell  `json:"in_place"` // nil if the collective is never in place
	Iterations int    `json:"actual_iterations"`
	Algorithm  string `json:"algorithm"`

	OutOfPlaceEach *spread `json:"out_of_place_per_iter,omitempty"`
	InPlaceEach    *spread `json:"in_place_per_iter,omitempty"`
}

type cell struct {
	Time      float64 `json:"time"`   // microseconds
	Algorithm float64 `json:"alg_bw"` // GB/s
	Bus       float64 `json:"bus_bw"`
	Wrong     *int    `json:"nwrong"` // nil if not checked
}

type wrongSummary struct {
	Count int  `json:"count"`
	Okay  bool `json:"okay"`
}

type busSummary struct {
	Mean float64 `json:"bandwidth"`
	Okay bool    `json:"okay"`
}

// algorithms is the choice by size that some pairs of type and operation share.
type algorithms struct {
	bySize string
	users  []string
}

func (b *benchmark) newReport() *report {
	rep := &report{
		Version: 3, Start: time.Now(), Args: append([]string{b.program}, b.args...), Errors: []string{},
		Wrong: wrongSummary{Okay: true}, Bandwidth: busSummary{Okay: true},
		Config: runConfig{
			Threads: b.threads, GPUs: b.gpus, MinBytes: int(b.first), MaxBytes: int(b.last), StepBytes: int(b.step),
			Warmups: b.warmups, Iterations: b.iterations, Aggregated: b.aggregated, Validation: b.checks, Graph: b.replays,
			Blocking: b.blocking, Unalign: b.unalign, Rewrite: b.rewrite, Memory: b.memory(), Each: b.perIteration > 0, Skip: b.skip,
		},
	}
	if b.factor > 1 {
		rep.Config.StepFactor, rep.Config.StepBytes = b.factor, 0
	}
	return rep
}

func (rep *report) addAlgorithms(user, bySize string) {
	i := slices.IndexFunc(rep.algorithms, func(a algorithms) bool { return a.bySize == bySize })
	if i < 0 {
		i, rep.algorithms = len(rep.algorithms), append(rep.algorithms, algorithms{bySize: bySize})
	}
	rep.algorithms[i].users = append(rep.algorithms[i].users, user)
}

func (rep *report) add(r row) {
	rep.Results = append(rep.Results, r)
	for _, c := range []*cell{r.OutOfPlace, r.InPlace} {
		if c == nil {
			continue
		}
		if c.Wrong != nil {
			rep.Wrong.Count += *c.Wrong
		}
		rep.cells++
		rep.Bandwidth.Mean += (c.Bus - rep.Bandwidth.Mean) / float64(rep.cells)
	}
	rep.Wrong.Okay = rep.Wrong.Count == 0
}

// save writes the report, with the failure that cut the run short if there was one, and closes file.
func (rep *report) save(file *os.File, failure error) error {
	rep.End = time.Now()
	if failure != nil {
		rep.Errors = append(rep.Errors, failure.Error())
	}
	encoder := json.NewEncoder(file)
	encoder.SetIndent("", "  ")
	return errors.Join(encoder.Encode(rep), file.Close())
}

// createNew creates name.json or, if that exists, name.1.json, name.2.json and so on.
func createNew(path string) (*os.File, error) {
	stem := strings.TrimSuffix(path, ".json")
	for n := 1; ; n++ {
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
		if !errors.Is(err, fs.ErrExist) {
			return file, err
		}
		path = fmt.Sprintf("%s.%d.json", stem, n)
	}
}
