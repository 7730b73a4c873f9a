package comm_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"sync"

	"github.com/goccl/goccl/comm"
)

// Under a launcher, each process runs this as one rank. Alone, it is a job of one.
func Example() {
	ctx := context.Background()
	c, err := comm.Init(ctx)
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()

	gradients := []float32{0.5, -1, 2}
	g := comm.Slice(gradients)
	if err := c.AllReduce(ctx, g, g, comm.Avg); err != nil {
		log.Fatal(err)
	}
	fmt.Println(gradients)
	// Output: [0.5 -1 2]
}

func ExampleInitAll() {
	ctx := context.Background()
	comms, err := comm.InitAll(ctx, 4)
	if err != nil {
		log.Fatal(err)
	}
	var ranks sync.WaitGroup
	for _, c := range comms {
		ranks.Go(func() {
			defer c.Close()
			mine, total := []int{1, c.Rank()}, make([]int, 2)
			if err := c.AllReduce(ctx, comm.Slice(total), comm.Slice(mine), comm.Sum); err != nil {
				log.Fatal(err)
			}
			if c.Rank() == 0 {
				fmt.Println(total)
			}
		})
	}
	ranks.Wait()
	// Output: [4 6]
}

func ExampleAlloc() {
	ctx := context.Background()
	c, err := comm.Init(ctx)
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()

	weights, err := comm.Alloc[float32](c, 3)
	if err != nil {
		log.Fatal(err)
	}
	weights[1] = 7
	err = c.AllReduce(ctx, comm.Slice(weights), comm.Slice(weights), comm.Max)
	fmt.Println(weights, err)
	fmt.Println(comm.Free(weights))
	// Output:
	// [0 7 0] <nil>
	// <nil>
}

func ExampleRankError() {
	ctx := context.Background()
	comms, err := comm.InitAll(ctx, 2)
	if err != nil {
		log.Fatal(err)
	}
	defer comms[0].Close()
	comms[1].Close()

	var lost *comm.RankError
	if errors.As(comms[0].Barrier(ctx), &lost) {
		fmt.Println("lost rank", lost.Rank)
	}
	// Output: lost rank 1
}
