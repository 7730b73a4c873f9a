//go:build slow

package main

import (
	"crypto/rand"
	"fmt"
	"slices"
	"strconv"
	"testing"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/examples/internal/exampletest"
	"github.com/goccl/goccl/internal/netlab"
)

// Each iteration of these is a round that runs the contenders in turn, and the figures
// are medians over the rounds. Give -benchtime 5x, on a machine that is otherwise idle.

// timing is rank 0's milliseconds in a step.
type timing struct{ step, backward, communicating float64 }

func timingOf(b *testing.B, out exampletest.Output) timing {
	return timing{out.Number(b, `([\d.]+) ms a step`), out.Number(b, `backward ([\d.]+) ms`), out.Number(b, `communicating ([\d.]+) ms`)}
}

type figures map[string][]float64

func (f figures) add(unit string, value float64) { f[unit] = append(f[unit], value) }

func (f figures) report(b *testing.B) {
	b.ReportMetric(0, "ns/op")
	for unit, values := range f {
		b.Logf("%s: %.3f", unit, values)
		slices.Sort(values)
		b.ReportMetric(values[len(values)/2], unit)
	}
}

// BenchmarkScaling trains the default model on one single-threaded rank, and on two. The ceiling
// is what the machine allows: the speedup of two jobs of one, side by side, with half the batch each.
func BenchmarkScaling(b *testing.B) {
	exampletest.RequireFashionMNIST(b)
	run := func(processes, batch int, apart bool) timing {
		args := fmt.Sprint("-steps 48 -batch ", batch, " ", exampletest.FashionMNIST)
		return timingOf(b, job{Ranks: processes, Args: args, Env: []string{"GOMAXPROCS=1"}, Apart: apart}.Run(b))
	}
	f := figures{}
	for b.Loop() {
		one, two, apart := run(1, 256, false), run(2, 256, false), run(2, 128, true)
		f.add("ms/step-1", one.step)
		f.add("ms/step-2", two.step)
		f.add("ms-communicating", two.communicating)
		f.add("speedup", one.step/two.step)
		f.add("ceiling", one.step/apart.step)
	}
	f.report(b)
}

// BenchmarkOverlap trains on two hosts of one core each, with overlap and without. Their link
// is shaped so that, without overlap, communication takes as long as the backward pass.
func BenchmarkOverlap(b *testing.B) {
	const (
		args     = "-hidden 512,512,512,512,512,512 -batch 256 -steps 6 -overlap="
		megabits = 32e-6 * (145*512 + 5*513*512 + 513*10) // of gradients, which each rank sends once
	)
	lab := newLab(b)
	shape := func(rate float64) {
		if err := lab.Shape(b.Context(), int(rate)); err != nil {
			b.Fatal(err)
		}
	}
	if err := lab.UseCongestionControl(b.Context(), "cubic"); err != nil {
		b.Fatal(err)
	}
	rate := 1000 * megabits / onHosts(b, lab, args+"false").backward
	for range 2 {
		shape(rate)
		trial := onHosts(b, lab, args+"false")
		rate *= trial.communicating / trial.backward
	}
	shape(rate)

	f := figures{"Mb/s": {rate}}
	for b.Loop() {
		without, with := onHosts(b, lab, args+"false"), onHosts(b, lab, args+"true")
		f.add("ms-backward", without.backward)
		f.add("ms-communicating", without.communicating)
		f.add("ms/step-without", without.step)
		f.add("ms/step-with", with.step)
		// Whole steps are compared, so that whatever slows the backward pass counts against overlap.
		f.add("%hidden", 100*(without.step-with.step)/without.communicating)
	}
	f.report(b)
}

func onHosts(b *testing.B, lab *netlab.Lab, args string) timing {
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil || allowed.Count() < len(lab.Hosts) {
		b.Skip("needs a core for each host")
	}
	ranks, ctx := errgroup.WithContext(exampletest.Context(b))
	outputs, token, core := make([][]byte, len(lab.Hosts)), rand.Text(), -1
	for rank, host := range lab.Hosts {
		for core++; !allowed.IsSet(core); {
			core++
		}
		cmd := host.Command(ctx, append([]string{"taskset", "-c", strconv.Itoa(core)}, exampletest.Command(b, args)...)...)
		cmd.Env = append(cmd.Env, "NCCL_COMM_ID=host0:29500", "GOCCL_TOKEN="+token, fmt.Sprint("RANK=", rank), fmt.Sprint("WORLD_SIZE=", len(lab.Hosts)))
		ranks.Go(func() (err error) {
			outputs[rank], err = cmd.CombinedOutput()
			return err
		})
	}
	if err := ranks.Wait(); err != nil {
		b.Fatalf("%v\n%s", err, outputs)
	}
	return timingOf(b, exampletest.Output(outputs[0]))
}
