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

	if lost, ok := errors.AsType[*comm.RankError](comms[0].Barrier(ctx)); ok {
		fmt.Println("lost rank", lost.Rank)
	}
	// Output: lost rank 1
}

// onRanks runs f on each rank of a job in this process, and prints the results in rank order.
func onRanks(n int, f func(context.Context, *comm.Comm) (string, error)) {
	ctx := context.Background()
	comms, err := comm.InitAll(ctx, n)
	if err != nil {
		log.Fatal(err)
	}
	results := make([]string, n)
	var ranks sync.WaitGroup
	for rank, c := range comms {
		ranks.Go(func() {
			defer c.Close()
			var err error
			if results[rank], err = f(ctx, c); err != nil {
				log.Fatal(err)
			}
		})
	}
	ranks.Wait()
	for rank, result := range results {
		fmt.Printf("rank %d: %s\n", rank, result)
	}
}

// An ID travels as text, by whatever means the ranks have.
func ExampleInitRank() {
	id, err := comm.NewID()
	if err != nil {
		log.Fatal(err)
	}
	text, err := id.MarshalText()
	if err != nil {
		log.Fatal(err)
	}

	var ranks sync.WaitGroup
	for rank := range 2 {
		ranks.Go(func() { // or another process
			var id comm.ID
			if err := id.UnmarshalText(text); err != nil {
				log.Fatal(err)
			}
			c, err := comm.InitRank(context.Background(), id, rank, 2)
			if err != nil {
				log.Fatal(err)
			}
			defer c.Close()
			fmt.Println(c)
		})
	}
	ranks.Wait()
	// Unordered output:
	// goccl rank 0 of 2
	// goccl rank 1 of 2
}

// Here and in other examples, onRanks calls InitAll and gives each rank a goroutine.
func ExampleComm_Broadcast() {
	onRanks(2, func(ctx context.Context, c *comm.Comm) (string, error) {
		weights := make([]float32, 3)
		if c.Rank() == 0 {
			copy(weights, []float32{1, 2, 3})
		}
		err := c.Broadcast(ctx, comm.Slice(weights), 0)
		return fmt.Sprint(weights), err
	})
	// Output:
	// rank 0: [1 2 3]
	// rank 1: [1 2 3]
}

func ExampleComm_AllGather() {
	onRanks(2, func(ctx context.Context, c *comm.Comm) (string, error) {
		mine, all := []int{c.Rank(), 7}, make([]int, 2*c.Size())
		err := c.AllGather(ctx, comm.Slice(all), comm.Slice(mine))
		return fmt.Sprint(all), err
	})
	// Output:
	// rank 0: [0 7 1 7]
	// rank 1: [0 7 1 7]
}

func ExampleComm_ReduceScatter() {
	onRanks(2, func(ctx context.Context, c *comm.Comm) (string, error) {
		all, mine := []int{1, 2, 3, 4}, make([]int, 2)
		err := c.ReduceScatter(ctx, comm.Slice(mine), comm.Slice(all), comm.Sum)
		return fmt.Sprint(mine), err
	})
	// Output:
	// rank 0: [2 4]
	// rank 1: [6 8]
}

// Each rank sends to the next. In a group, no Send holds up a Recv.
func ExampleComm_Group() {
	onRanks(3, func(ctx context.Context, c *comm.Comm) (string, error) {
		next, previous := (c.Rank()+1)%c.Size(), (c.Rank()+c.Size()-1)%c.Size()
		edge, halo := []int{10 * c.Rank()}, make([]int, 1)
		err := c.Group(ctx, comm.Send(comm.Slice(edge), next), comm.Recv(comm.Slice(halo), previous))
		return fmt.Sprint(halo), err
	})
	// Output:
	// rank 0: [20]
	// rank 1: [0]
	// rank 2: [10]
}

// One layer's gradients are averaged while the next are computed.
func ExampleComm_Queue() {
	onRanks(2, func(ctx context.Context, c *comm.Comm) (string, error) {
		q, layers := c.Queue(), make([][]float32, 2)
		for i := range layers {
			layers[i] = []float32{float32(i + c.Rank())}
			g := comm.Slice(layers[i])
			if err := q.Enqueue(ctx, comm.AllReduce(g, g, comm.Avg)); err != nil {
				return "", err
			}
		}
		err := q.Wait(ctx)
		return fmt.Sprint(layers), err
	})
	// Output:
	// rank 0: [[0.5] [1.5]]
	// rank 1: [[0.5] [1.5]]
}

// This needs a GPU. examples/cuda is a whole program.
func ExampleComm_Stream() {
	ctx := context.Background()
	c, err := comm.Init(ctx)
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	g, err := comm.AllocDevice(c, 1<<20, comm.TypeBFloat16) // or comm.Device, of any CUDA pointer
	if err != nil {
		log.Fatal(err)
	}

	var stream uintptr // your cudaStream_t, with the kernels that fill g
	q := c.Stream(stream)
	if err := q.Enqueue(ctx, comm.AllReduce(g, g, comm.Avg)); err != nil {
		log.Fatal(err)
	}
	// Kernels that are launched on the stream from here on see the average.
	if err := errors.Join(q.Wait(ctx), comm.FreeDevice(g)); err != nil {
		log.Fatal(err)
	}
}

func ExampleComm_Split() {
	onRanks(4, func(ctx context.Context, c *comm.Comm) (string, error) {
		half, err := c.Split(ctx, c.Rank()%2, 0)
		if err != nil {
			return "", err
		}
		defer half.Close()
		return fmt.Sprint("rank ", half.Rank(), " among ", half.OldRanks()), half.Barrier(ctx)
	})
	// Output:
	// rank 0: rank 0 among [0 2]
	// rank 1: rank 0 among [1 3]
	// rank 2: rank 1 among [0 2]
	// rank 3: rank 1 among [1 3]
}

func ExampleComm_Shrink() {
	onRanks(3, func(ctx context.Context, c *comm.Comm) (string, error) {
		if c.Rank() == 0 {
			return "gone", c.Close() // or its process is killed
		}
		if err := c.Barrier(ctx); err == nil {
			return "nobody is missing", nil
		}
		rest, err := c.Shrink(ctx)
		if err != nil {
			return "", err
		}
		defer rest.Close()
		return fmt.Sprint("rank ", rest.Rank(), " among ", rest.OldRanks()), rest.Barrier(ctx)
	})
	// Output:
	// rank 0: gone
	// rank 1: rank 0 among [1 2]
	// rank 2: rank 1 among [1 2]
}

func ExampleComm_Counters() {
	onRanks(1, func(ctx context.Context, c *comm.Comm) (string, error) {
		g := comm.Slice(make([]float32, 256))
		err := errors.Join(c.AllReduce(ctx, g, g, comm.Sum), c.AllReduce(ctx, g, g, comm.Max))
		return fmt.Sprintf("%+v", c.Counters().Calls), err
	})
	// Output: rank 0: [{Name:AllReduce Device:false Calls:2 Bytes:2048}]
}
