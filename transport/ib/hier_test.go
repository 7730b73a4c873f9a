package ib_test

import (
	"fmt"
	"log/slog"
	"math"
	"os"
	"testing"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda/cudatest"
	"github.com/goccl/goccl/internal/verbs/guesttest"
	"github.com/goccl/goccl/topo/topotest"
)

// Each host is a process of two ranks, which runs this test again.
func TestRDMACarriesHierDirect(t *testing.T) {
	if kind := os.Getenv("GOCCL_TEST_MEMORY"); kind != "" {
		sumBFloat16(t, kind)
		return
	}
	topology := "NCCL_TOPO_FILE=" + topotest.File(t, guesttest.Hardware("rxe0", "rxe1"))
	for name, settings := range map[string]string{
		"plain":       "plain",
		"Alloc":       "Alloc",
		"AllocDevice": "AllocDevice GOCCL_TEST_MPS=1 " + topology,
		"gated":       "AllocDevice " + topology,
	} {
		t.Run(name, func(t *testing.T) {
			log, err := onTwoHosts(t, oneEach, fmt.Sprint(
				"GOCCL_TEST_MEMORY=", settings, " NCCL_ALGO=Direct GOCCL_HIERARCHICAL=1 NCCL_MAX_CTAS=2 ", os.Args[0], " -test.run ^TestRDMACarriesHierDirect$"), nil)
			if err != nil || len(log.Lines("via NET/IB")) == 0 || len(log.Lines("via NET/Socket")) > 0 {
				t.Errorf("want a run over ib, got %v and\n%s", err, log)
			}
		})
	}
}

func sumBFloat16(t *testing.T, kind string) {
	if !onHost(kind) {
		cudatest.Require(t)
	}
	j := &job{T: t, ctx: t.Context()}
	var err error
	if j.comms, err = comm.InitLocal(j.ctx, 2, comm.WithLogger(slog.Default())); err != nil {
		t.Fatal(err)
	}
	defer j.each((*comm.Comm).Close)
	// Small whole numbers add up exactly. Two make an int32.
	pairs := func(n, times int) []int32 {
		narrow := func(i int) uint32 { return math.Float32bits(float32(i%23*times)) >> 16 }
		return series(n, func(i int) int32 { return int32(narrow(2*i) | narrow(2*i+1)<<16) })
	}
	const most = 70_001
	j.each(func(c *comm.Comm) error {
		return with(c, kind, most, func(m *memory) error {
			for _, n := range []int{most, 3, most} {
				b := m.asBFloat16(2 * n)
				if err := m.check(pairs(n, c.Rank()+1), pairs(n, 1+2+3+4), func() error { return c.AllReduce(j.ctx, b, b, comm.Sum) }); err != nil {
					return err
				}
				if route, err := c.Explain(comm.AllReduce(b, b, comm.Sum)); route.Algorithm != "HierDirect" {
					return fmt.Errorf("%d elements ran %+v: %w", 2*n, route, err)
				}
			}
			return nil
		})
	})
}
