//go:build slow

package comm_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/goccl/goccl/comm"
)

// footprint is what a process holds at one moment.
type footprint struct {
	heap, resident, goroutines int
	resources                  map[string]int
}

func (r *rank) footprint() (f footprint, err error) {
	time.Sleep(10 * soon) // for the last notices about the old communicator
	f.heap, f.goroutines, f.resources = heapBytes(), runtime.NumGoroutine(), openResources()
	// A watchdog's question about the history borrows a megabyte from gRPC's pool for a moment.
	for range 3 {
		time.Sleep(soon)
		f.heap = min(f.heap, heapBytes())
	}
	pages, err := os.ReadFile("/proc/self/statm")
	if err == nil {
		_, err = fmt.Sscan(string(pages), new(int), &f.resident)
	}
	f.resident *= os.Getpagesize()
	return f, errors.Join(err, r.Barrier(r.ctx))
}

// soak makes calls of changing kinds and counts, so that caches and the history keep turning over.
func (r *rank) soak(w *workspace, calls int) error {
	agreed, own := r.randoms()
	values := make([]int32, 500)
	for i := range calls {
		if i%100 == 0 {
			s := newSample(agreed, collectives[agreed.IntN(len(collectives))], r.Size(), 4*splitCount, false)
			if err := r.try(w, own, agreed.IntN(4), s); err != nil {
				return err
			}
			continue
		}
		some := values[:1+agreed.IntN(len(values))]
		some[len(some)-1] = int32(i)
		if err := r.AllReduce(r.ctx, comm.Slice(some), comm.Slice(some), comm.Sum); err != nil {
			return err
		}
		if got := some[len(some)-1]; got != int32(i*r.Size()) {
			return fmt.Errorf("call %d gave %d", i, got)
		}
	}
	return nil
}

// Half of the calls are on one communicator. The rest are spread over a hundred that follow it.
var millionCalls = shrinking("a million calls", func(r *rank, w *workspace) error {
	const half, shrinks, warmUp = 500_000, 100, 20_000
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Minute)
	defer cancel()
	r.ctx = ctx
	flat := func(what string, first, then func() error) error {
		err := first()
		before, beforeErr := r.footprint()
		err = errors.Join(err, beforeErr, then())
		after, afterErr := r.footprint()
		fmt.Printf("rank %d, %s:\n\t%+v\n\t%+v\n", r.Rank(), what, before, after)
		if after.heap > before.heap+256<<10 || after.resident > before.resident+8<<20 ||
			after.goroutines > before.goroutines+2 || !maps.Equal(after.resources, before.resources) {
			err = errors.Join(err, errors.New("the process has grown"))
		}
		return errors.Join(err, afterErr)
	}
	if err := flat("calls", func() error { return r.soak(w, warmUp) }, func() error { return r.soak(w, half) }); err != nil {
		return err
	}
	failAndGoOn := func(times int) (err error) {
		for ; times > 0 && err == nil; times-- {
			_ = r.Barrier(r.ctx) // a slow rank may hear of the failure already
			if err = cancelAtZero(r, w); err == nil {
				err = errors.Join(r.shrinks(w, allBut(r.Size())), r.soak(w, half/shrinks))
			}
		}
		return err
	}
	return flat("calls and Shrinks", func() error { return failAndGoOn(5) }, func() error { return failAndGoOn(shrinks) })
})

func TestMillionCallsInFlatMemory(t *testing.T) {
	for _, transport := range []string{"shm", "tcp"} {
		t.Run(transport, func(t *testing.T) {
			t.Parallel()
			children := startChildren(t, 2, nil, job{Scenario: millionCalls, Ranks: 2, Env: settings{"GOCCL_TRANSPORT": transport}})
			for _, c := range children {
				c.succeeds(t)
			}
			t.Log(&children[0].output)
		})
	}
}
