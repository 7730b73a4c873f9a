package comm_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/goccl/goccl/comm"
)

// BenchmarkAllReduce is for profiles of the host path; bench/peers has the figures.
func BenchmarkAllReduce(b *testing.B) {
	b.Setenv("GOCCL_TRANSPORT", "shm")
	ctx := context.Background()
	comms, err := comm.InitAll(ctx, 2)
	if err != nil {
		b.Fatal(err)
	}
	defer comms[0].Close()
	defer comms[1].Close()
	for _, bytes := range []int{8, 256, 4 << 10, 64 << 10, 1 << 20} {
		b.Run(fmt.Sprint(bytes), func(b *testing.B) {
			errs := make(chan error)
			for _, c := range comms {
				go func() {
					dst, src := comm.Slice(make([]float32, bytes/4)), comm.Slice(make([]float32, bytes/4))
					var err error
					for i := 0; i < b.N && err == nil; i++ {
						err = c.AllReduce(ctx, dst, src, comm.Sum)
					}
					errs <- err
				}()
			}
			for range comms {
				if err := <-errs; err != nil {
					b.Error(err)
				}
			}
		})
	}
}
