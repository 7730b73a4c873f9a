package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/goccl/goccl/bench/internal/harness"
	"github.com/goccl/goccl/internal/launch"
)

// A contender is goccl or a peer, with what it has measured at one rank count.
type contender struct {
	Name    string   `json:"name"`
	Peer    bool     `json:"peer"`
	Version string   `json:"version"`
	Command []string `json:"command"`
	Env     []string `json:"settings"` // only what this program chose, not the environment
	Failure string   `json:"failure,omitempty"`

	copies    int
	samples   map[point][]float64 // microseconds per call
	copyRates []float64           // bytes per second
}

// A point is one row of a table.
type point struct {
	Bytes   int  `json:"bytes"`
	InPlace bool `json:"in_place"`
	Waited  bool `json:"waited"`
}

// compare prints and saves each rank count's results as soon as it has them.
func (o *options) compare(ctx context.Context, peers []peer, stdout, log io.Writer) error {
	var failures error
	results := []*comparison{}
	if err := o.save(results); err != nil {
		return err
	}
	for _, ranks := range o.ranks {
		contenders, err := o.contenders(peers, ranks)
		if err != nil {
			return err
		}
		steps := o.steps(ranks)
		o.runRounds(ctx, contenders, steps, log)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		result := o.summarize(contenders, steps, ranks)
		results = append(results, result)
		if err := cmp.Or(result.write(stdout), o.save(results)); err != nil {
			return err
		}
		for _, c := range contenders {
			if c.Failure != "" {
				failures = errors.Join(failures, fmt.Errorf("%s failed with %d ranks: %s", c.Name, ranks, c.Failure))
			}
		}
	}
	return failures
}

func (o *options) save(results []*comparison) error {
	if o.jsonPath == "" {
		return nil
	}
	text, err := json.MarshalIndent(results, "", " ")
	if err != nil {
		return err
	}
	return os.WriteFile(o.jsonPath, append(text, '\n'), 0o666)
}

func (o *options) contenders(peers []peer, ranks int) ([]*contender, error) {
	if !o.gpu {
		if err := (harness.Job{Ranks: 1, Bytes: int(o.sizes[len(o.sizes)-1])}).Fits(ranks); err != nil {
			return nil, err
		}
	}
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	var all []*contender
	add := func(name string, isPeer bool, c command) {
		all = append(all, &contender{Name: name, Peer: isPeer, Command: c.argv, Env: c.env, copies: max(c.copies, 1), samples: map[point][]float64{}})
	}
	own := setting{options: o, driver: self, size: ranks}
	add("goccl", false, goccl(own, false))
	if !o.gpu || o.alloc {
		add("goccl-alloc", false, goccl(own, true))
	}
	for _, p := range peers {
		add(p.name, true, p.command(setting{o, o.prefixes[p.prefix], o.driver(p), ranks}))
	}
	return all, nil
}

// steps gives each size enough calls for a batch of some milliseconds, by a
// rough guess of a call's time. Every library makes the same number.
func (o *options) steps(ranks int) []step {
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
	steps := make([]step, len(o.sizes))
	for i, size := range o.sizes {
		calls := max(batch/(latency+float64(size)*float64(ranks)/bytesPerMicro), float64(least))
		steps[i] = step{int(size), min(max(int(calls*o.effort), 1), most)}
	}
	return steps
}

// runRounds starts each round one contender later, so that none always follows the same other.
func (o *options) runRounds(ctx context.Context, contenders []*contender, steps []step, log io.Writer) {
	args := []string{"-b", strconv.Itoa(o.batches)}
	if o.rewrite {
		args = append(args, "-r")
	}
	if o.gpu {
		args = append(args, "-w")
	}
	for _, s := range steps {
		args = append(args, fmt.Sprintf(stepFormat, s.bytes, s.iterations))
	}
	samples := len(steps) * 2 * (1 + digit(o.gpu)) * o.batches
	for round := range o.rounds {
		for i := range contenders {
			c := contenders[(round+i)%len(contenders)]
			if c.Failure != "" || ctx.Err() != nil {
				continue
			}
			start := time.Now()
			if err := c.run(ctx, args, samples, o.timeout, log); err != nil {
				c.Failure = err.Error()
			}
			fmt.Fprintf(log, "round %d of %d: %s, %.1f s %s\n", round+1, o.rounds, c.Name, time.Since(start).Seconds(), c.Failure)
		}
	}
}

// run keeps the samples of a run that timed out, since each was validated
// before it was timed, but none of a library that failed.
func (c *contender) run(ctx context.Context, args []string, want int, timeout time.Duration, log io.Writer) error {
	late := fmt.Errorf("not finished after %v (--timeout)", timeout)
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, late)
	defer cancel()
	var output bytes.Buffer
	err := launch.Run(ctx, launch.Spec{
		N: c.copies, Path: c.Command[0], Args: slices.Concat(c.Command[1:], args), Env: c.Env, Stdout: &output, Stderr: log,
	})
	if got := c.read(output.String(), log); err == nil && got != want {
		err = fmt.Errorf("its driver gave %d samples, not %d", got, want)
	}
	if err != nil && !errors.Is(err, late) {
		clear(c.samples)
	}
	return err
}

// read takes in a driver's output and returns the number of samples. Other lines are the library's own, and go to log.
func (c *contender) read(output string, log io.Writer) (samples int) {
	for line := range strings.Lines(output) {
		var size, inPlace, waited int
		var value float64
		if version, ok := strings.CutPrefix(line, "version "); ok {
			c.Version = strings.Join(strings.Fields(version), " ")
		} else if _, err := fmt.Sscanf(line, "copy %g\n", &value); err == nil {
			c.copyRates = append(c.copyRates, value)
		} else if _, err := fmt.Sscanf(line, "sample %d %d %d %g\n", &size, &inPlace, &waited, &value); err == nil && value > 0 {
			p := point{size, inPlace == 1, waited == 1}
			c.samples[p] = append(c.samples[p], value)
			samples++
		} else {
			fmt.Fprint(log, line)
		}
	}
	return samples
}
