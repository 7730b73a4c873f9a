package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/goccl/goccl/internal/launch"
)

// A contender is goccl or a peer, with what it has measured at one rank count.
type contender struct {
	Name      string            `json:"name"`
	Peer      bool              `json:"peer"`
	Allocates bool              `json:"own_allocator,omitempty"` // of a peer
	Version   string            `json:"version"`
	Command   []string          `json:"command"`
	Env       []string          `json:"settings"`           // only what this program chose, not the environment
	Failures  map[string]string `json:"failures,omitempty"` // by collective

	copies     int
	limit      time.Duration               // to which a batch is cut, if positive
	lacks      map[point]string            // why it cannot run some
	algorithms map[point]string            // goccl's automatic choices
	forced     map[point]map[string][]duel // by algorithm
	samples    map[point][]float64         // microseconds per iteration
	rates      map[string]float64          // the best of each kind, in bytes per second
	peaks      map[string]float64          // the most of each kind of memory, in bytes
}

func newContender(name string, isPeer bool, c command) *contender {
	return &contender{
		Name: name, Peer: isPeer, Allocates: c.allocates, Command: c.argv, Env: c.env, Failures: map[string]string{}, copies: max(c.copies, 1), limit: c.limit,
		lacks: map[point]string{}, algorithms: map[point]string{}, forced: map[point]map[string][]duel{},
		samples: map[point][]float64{}, rates: map[string]float64{}, peaks: map[string]float64{},
	}
}

var errLate = errors.New("not finished")

// run starts the library once. It blames a failure on the collective
// that was under way, and returns the steps of those after it. If none was
// under way, they have all failed.
func (c *contender) run(ctx context.Context, o *options, steps []step, log io.Writer) (left []step, err error) {
	t := &transcript{contender: c, steps: steps, counts: make([]int, len(steps)), log: log, patience: o.stall}
	if err = t.record(ctx, o); ctx.Err() != nil { // no fault of the library's
		return nil, context.Cause(ctx)
	}
	short := 0
	for short < len(steps) && t.counts[short] >= len(steps[short].points())*o.batches {
		short++
	}
	if err == nil && short == len(steps) {
		return nil, nil
	}
	if err == nil {
		err = errors.New("its driver left out samples")
	}
	if !t.ready || short == len(steps) {
		for _, s := range steps {
			c.fail(s.collective, err)
		}
		return nil, err
	}
	at := steps[short]
	err = fmt.Errorf("%d bytes: %w", at.bytes, err)
	c.fail(at.collective, err)
	return steps[short+len(only(steps[short:], at.collective)):], fmt.Errorf("%s of %w", at.collective, err)
}

// fail keeps the samples of a collective that ran out of time, since each was
// validated before it was timed, but none of one that went wrong.
func (c *contender) fail(collective string, err error) {
	c.Failures[collective] = err.Error()
	if !errors.Is(err, errLate) {
		maps.DeleteFunc(c.forced, func(p point, _ map[string][]duel) bool { return p.Collective == collective })
		maps.DeleteFunc(c.samples, func(p point, _ []float64) bool { return p.Collective == collective })
	}
}

// A transcript takes in the output of one start of a driver, as it is written.
type transcript struct {
	*contender
	steps  []step
	counts []int // samples, by step
	ready  bool  // the library has started
	log    io.Writer

	unended  []byte // the start of a line
	patience time.Duration
	stall    *time.Timer
}

func (t *transcript) record(ctx context.Context, o *options) error {
	args := []string{"-b", strconv.Itoa(o.batches), "-t", fmt.Sprint(cmp.Or(o.limit, t.limit).Microseconds())}
	for _, s := range t.steps {
		args = append(args, s.argument())
	}
	timeout := o.timeout * time.Duration(len(o.collectives)*len(o.data()))
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("%w after %v (--timeout)", errLate, timeout))
	defer cancel()
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	t.stall = time.AfterFunc(t.patience, func() { end(fmt.Errorf("%w, and no sample for %v (--stall)", errLate, t.patience)) })
	t.stall.Stop() // until the driver is ready
	defer t.stall.Stop()
	err := launch.Run(ctx, launch.Spec{
		N: t.copies, Path: t.Command[0], Args: slices.Concat(t.Command[1:], args), Env: t.Env, Stdout: t, Stderr: t.log,
	})
	fmt.Fprintf(t.log, "%s", t.unended)
	return err
}

func (t *transcript) Write(p []byte) (int, error) {
	t.unended = append(t.unended, p...)
	whole := bytes.LastIndexByte(t.unended, '\n') + 1
	for line := range strings.Lines(string(t.unended[:whole])) {
		t.read(line)
	}
	t.unended = t.unended[whole:]
	return len(p), nil
}

// read passes the library's own lines on to the log.
func (t *transcript) read(line string) {
	var name string
	var value float64
	if line == "ready\n" {
		t.ready = true
		t.stall.Reset(t.patience)
	} else if version, ok := strings.CutPrefix(line, "version "); ok {
		t.Version = strings.Join(strings.Fields(version), " ")
	} else if _, err := fmt.Sscanf(line, "rate %s %g\n", &name, &value); err == nil {
		t.rates[name] = max(t.rates[name], value)
	} else if _, err := fmt.Sscanf(line, "peak %s %g\n", &name, &value); err == nil {
		t.peaks[name] = max(t.peaks[name], value)
	} else if t.readAboutStep(line) {
		t.stall.Reset(t.patience)
	} else {
		fmt.Fprint(t.log, line)
	}
}

// readAboutStep takes in a line of a keyword, a step's index and more, and reports whether it was one.
func (t *transcript) readAboutStep(line string) bool {
	fields := strings.SplitN(strings.TrimSpace(line), " ", 3)
	if len(fields) < 3 {
		return false
	}
	index, err := strconv.Atoi(fields[1])
	if err != nil || index < 0 || index >= len(t.steps) {
		return false
	}
	var inPlace, waited int
	var value, automatic float64
	var algorithm string
	s, rest := t.steps[index], fields[2]
	scanned, _ := fmt.Sscan(rest, &inPlace, &waited, &value, &automatic, &algorithm)
	switch p := s.point(inPlace == 1, waited == 1); {
	case fields[0] == "sample" && scanned == 3 && value > 0:
		t.samples[p] = append(t.samples[p], value)
		t.counts[index]++
	case fields[0] == "forced" && scanned == 5 && value > 0:
		if t.forced[p] == nil {
			t.forced[p] = map[string][]duel{}
		}
		t.forced[p][algorithm] = append(t.forced[p][algorithm], duel{automatic, value})
	case fields[0] == "algorithm":
		for _, p := range s.points() {
			t.algorithms[p] = rest
		}
	case fields[0] == "lacks":
		for _, p := range s.points() {
			t.lacks[p] = rest
		}
		t.counts[index] = math.MaxInt32
	default:
		return false
	}
	return true
}
