package comm_test

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/goccl/goccl/comm"
)

// BenchmarkHost is for profiles of the host path; bench/peers has the figures.
func BenchmarkHost(b *testing.B) {
	b.Setenv("GOCCL_TRANSPORT", "shm")
	ctx := context.Background()
	comms, err := comm.InitAll(ctx, 2)
	if err != nil {
		b.Fatal(err)
	}
	defer comms[0].Close()
	defer comms[1].Close()
	for name, call := range map[string]func(c *comm.Comm, dst, src comm.Buffer) error{
		"AllReduce": func(c *comm.Comm, dst, src comm.Buffer) error { return c.AllReduce(ctx, dst, src, comm.Sum) },
		"Broadcast": func(c *comm.Comm, dst, _ comm.Buffer) error { return c.Broadcast(ctx, dst, 0) },
		"SendRecv": func(c *comm.Comm, dst, src comm.Buffer) error {
			return c.Group(ctx, comm.Send(src, 1-c.Rank()), comm.Recv(dst, 1-c.Rank()))
		},
	} {
		for _, bytes := range []int{8, 256, 4 << 10, 32 << 10, 128 << 10, 1 << 20} {
			b.Run(fmt.Sprint(name, "/", bytes), func(b *testing.B) { repeat(b, comms, bytes, call) })
		}
	}
}

func repeat(b *testing.B, comms []*comm.Comm, bytes int, call func(c *comm.Comm, dst, src comm.Buffer) error) {
	errs := make(chan error)
	for _, c := range comms {
		go func() {
			dst, src := comm.Slice(slices.Repeat([]float32{1}, bytes/4)), comm.Slice(slices.Repeat([]float32{1}, bytes/4))
			var err error
			for i := 0; i < b.N && err == nil; i++ {
				err = call(c, dst, src)
			}
			errs <- err
		}()
	}
	for range comms {
		if err := <-errs; err != nil {
			b.Error(err)
		}
	}
}
