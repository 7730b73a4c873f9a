// Command gomlx trains a GoMLX model with GoMLX's Adam on several ranks, with package ddp.
// It is a module of its own, so that goccl's users do not inherit GoMLX.
//
//	go build -C examples/gomlx -o ../../build/ . && goccl run -n 2 -- build/gomlx [FOLDER]
//
// FOLDER holds the four IDX files of MNIST or Fashion-MNIST. Without it, the data is generated.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/ddp"
	"github.com/goccl/goccl/examples/internal/images"
)

var (
	steps = flag.Int("steps", 200, "updates of the parameters")
	batch = flag.Int("batch", 256, "examples in a step, over all ranks")
	every = flag.Int("every", 20, "steps between lines of progress")
)

func main() {
	log.SetFlags(0)
	if flag.Parse(); min(*steps, *batch, *every) < 1 || flag.NArg() > 1 {
		log.Fatal("usage: gomlx [-steps N] [-batch N] [-every N] [FOLDER], with each N at least 1")
	}
	if err := run(flag.Arg(0)); err != nil {
		log.Fatal(err)
	}
}

func run(folder string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	c, err := comm.Init(ctx)
	if err != nil {
		return err
	}
	defer c.Close()
	data, err := images.Load(folder)
	if err != nil {
		return err
	}
	sampler, err := ddp.NewSampler(data.Train.Len(), *batch, 1)
	if err != nil {
		return err
	}
	// The ranks start from different parameters, and get those of rank 0.
	n, err := newNetwork(data, int64(c.Rank()))
	if err != nil {
		return err
	}
	r, err := replicate(ctx, c, n)
	if err != nil {
		return err
	}
	defer r.Close()

	err = r.Run(ctx, *steps, func(step int) error {
		local, err := r.learn(ctx, data.Train, sampler.Batch(step, r.Comm()))
		if err != nil || (step+1)%*every != 0 {
			return err
		}
		sums := []float64{local.sum, local.examples}
		if err = r.Comm().AllReduce(ctx, comm.Slice(sums), comm.Slice(sums), comm.Sum); err == nil && r.Comm().Rank() == 0 {
			fmt.Printf("step %d/%d  loss %.6f  ranks %d\n", step+1, *steps, sums[0]/sums[1], r.Comm().Size())
		}
		return err
	})
	if err != nil {
		return err
	}
	return conclude(r.Comm(), n, data.Test)
}

func conclude(c *comm.Comm, n *network, test images.Set) error {
	hash, err := n.hash()
	if err != nil {
		return err
	}
	fmt.Printf("rank %d of %d: parameters and Adam's state have the hash %x\n", c.Rank(), c.Size(), hash[:8])
	if c.Rank() != 0 {
		return nil
	}
	accuracy, err := n.accuracy(test)
	if err == nil {
		fmt.Printf("final test: accuracy %.2f%%\n", 100*accuracy)
	}
	return err
}
