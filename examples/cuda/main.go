//go:build cgo

// Command cuda queues AllReduce between its own kernels, on its own stream and in
// its own memory. The CPU waits once, at the end, and then checks every element.
//
// It builds without a CUDA toolkit, and runs under any launcher:
//
//	go build -o build/ ./examples/cuda && goccl run -n 2 -- build/cuda
package main

import (
	"context"
	_ "embed"
	"errors"
	"flag"
	"fmt"
	"log"
	"math"
	"os"
	"os/signal"
	"runtime"

	"github.com/goccl/goccl/comm"
)

//go:generate ../../internal/cuda/ptx.sh kernels

//go:embed kernels.ptx
var ptx string

// arguments is Args of kernels.cu.
type arguments struct {
	weights, gradients uintptr
	count, rank        uint32
}

const steps = 6

func main() {
	log.SetFlags(0)
	count := flag.Uint("count", 1<<22, "the number of weights")
	flag.Parse()
	if *count < 1 || *count > math.MaxInt32 || flag.NArg() > 0 {
		log.Fatalf("usage: cuda [-count N], with N from 1 to %d", math.MaxInt32)
	}
	if err := run(int(*count)); err != nil {
		log.Fatal(err)
	}
}

func run(count int) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	c, err := comm.Init(ctx)
	if err != nil {
		return err
	}
	defer c.Close()

	runtime.LockOSThread() // CUDA's current context belongs to a thread
	gpu := openGPU(c.Rank())
	stream, kernels := gpu.newStream(), gpu.load(ptx)
	backward, descend := gpu.function(kernels, "backward"), gpu.function(kernels, "descend")
	args := arguments{gpu.zeros(count, stream), gpu.zeros(count, stream), uint32(count), uint32(c.Rank())}
	if gpu.err != nil {
		return gpu.err
	}

	queue := c.Stream(stream)
	gradients := comm.Device(args.gradients, count, comm.TypeFloat32)
	for range steps {
		gpu.launch(backward, stream, args)
		if err := queue.Enqueue(ctx, comm.AllReduce(gradients, gradients, comm.Avg)); err != nil {
			return err
		}
		gpu.launch(descend, stream, args)
	}
	if err := errors.Join(queue.Wait(ctx), gpu.err); err != nil {
		return err
	}

	weights := gpu.read(args.weights, count, stream)
	if gpu.err != nil {
		return gpu.err
	}
	for i, got := range weights {
		// Each step halves the distance to the mean of the ranks' targets.
		want := float64(i%1000+c.Size()-1) * (1 - math.Pow(0.5, steps))
		if !(math.Abs(float64(got)-want) <= 1e-5*want) {
			return fmt.Errorf("rank %d: weight %d is %v, want %v", c.Rank(), i, got, want)
		}
	}
	fmt.Printf("rank %d of %d: all %d weights are right after %d steps\n", c.Rank(), c.Size(), count, steps)
	return nil
}
