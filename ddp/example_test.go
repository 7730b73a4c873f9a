package ddp_test

import (
	"context"
	"fmt"
	"log"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/ddp"
)

// This fits a line, on as many ranks as the launcher has started.
func Example() {
	ctx := context.Background()
	c, err := comm.Init(ctx)
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()

	x, y := []float32{-2, -1, 0, 1, 2}, []float32{-5, -2, 1, 4, 7}
	sampler, err := ddp.NewSampler(len(x), 4, 1)
	if err != nil {
		log.Fatal(err)
	}
	w, grad := make([]float32, 2), make([]float32, 2)
	r, err := ddp.New(ctx, c, []ddp.Param{ddp.Slices(w, grad)})
	if err != nil {
		log.Fatal(err)
	}
	defer r.Close()

	err = r.Run(ctx, 200, func(step int) error {
		batch := sampler.Batch(step, r.Comm())
		r.Begin(ctx, len(batch))
		clear(grad)
		for _, i := range batch {
			miss := (w[0]*x[i] + w[1] - y[i]) / float32(len(batch))
			grad[0], grad[1] = grad[0]+miss*x[i], grad[1]+miss
		}
		return r.Step(ctx, func() error {
			w[0], w[1] = w[0]-0.1*grad[0], w[1]-0.1*grad[1]
			return nil
		})
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("y = %.2fx + %.2f\n", w[0], w[1])
	// Output: y = 3.00x + 1.00
}
