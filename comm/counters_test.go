package comm_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/goccl/goccl/comm"
)

func linkTotals(c comm.Counters) (v volume) {
	for _, link := range c.Links {
		v = volume{v.read + link.Read, v.written + link.Written}
	}
	return v
}

var countedCalls = scenario("counted calls", func(r *rank) error {
	const count, bytes = 1000, 4000
	var last comm.Counters
	err := r.with(3*bytes, func(w *workspace) error {
		part, whole := w.ordinary.buffer(r.Rank()*bytes, count, comm.TypeInt32), w.ordinary.buffer(0, 2*count, comm.TypeInt32)
		apart, q := w.ordinary.buffer(2*bytes, count, comm.TypeInt32), r.queue(w)
		if err := r.AllReduce(r.ctx, whole, part, comm.Sum); !errors.Is(err, comm.ErrArgument) {
			return fmt.Errorf("unequal buffers gave %w", err)
		}
		err := errors.Join(r.AllReduce(r.ctx, part, part, comm.Max), r.Group(r.ctx, comm.AllReduce(apart, apart, comm.Max), comm.AllGather(whole, part)),
			q.Enqueue(r.ctx, comm.AllReduce(part, part, comm.Max)), q.Wait(r.ctx))
		if err != nil {
			return err
		}
		before := linkTotals(r.Counters())
		transfer, name, want := comm.Send(part, 1), "Send", volume{before.read, before.written + bytes}
		if r.Rank() == 1 {
			transfer, name, want = comm.Recv(part, 0), "Recv", volume{before.read + bytes, before.written}
		}
		if err := errors.Join(q.Enqueue(r.ctx, transfer), q.Wait(r.ctx)); err != nil {
			return err
		}
		last = r.Counters()
		calls := []comm.CallCounter{
			{Name: "AllReduce", Device: r.Device, Calls: 3, Bytes: 3 * bytes},
			{Name: "AllGather", Device: r.Device, Calls: 1, Bytes: 2 * bytes},
			{Name: name, Device: r.Device, Calls: 1, Bytes: bytes},
		}
		link := comm.LinkCounter{Peer: 1 - r.Rank(), Transport: r.Env["GOCCL_TRANSPORT"], Device: r.Device, Read: want.read, Written: want.written}
		if !slices.Equal(last.Calls, calls) || !slices.Equal(last.Links, []comm.LinkCounter{link}) || min(before.read, before.written) < 2*bytes {
			return fmt.Errorf("got %+v, want %+v and %+v", last, calls, link)
		}
		return nil
	})
	if err = errors.Join(err, r.Close()); err == nil && !slices.Contains(r.Counters().Links, last.Links[0]) {
		err = fmt.Errorf("Close has turned %+v into %+v", last, r.Counters())
	}
	return err
})

func TestCountersCountCallsAndPayload(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		asProcesses(t, 2, nil, over([]string{"shm", "tcp"}, countedCalls, device, 2, nil)...)
	})
}

// Rank 1 makes its second call only once another goroutine has seen rank 0 waiting in it.
func TestCountersNeedNotWaitForACall(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		waiting := make(chan *comm.Comm, 1)
		asGoroutines(t, job{Ranks: 2, Device: device, Scenario: scenario("counted while waiting", func(r *rank) error {
			return r.with(4, func(w *workspace) error {
				b := w.ordinary.buffer(0, 1, comm.TypeInt32)
				err := r.AllReduce(r.ctx, b, b, comm.Max)
				if r.Rank() == 0 {
					r.Counters() // a GPU that is held up may not hand over its counts later
					waiting <- r.Comm
				} else if err == nil {
					other := <-waiting
					for other.Counters().Calls[0].Calls < 2 && r.ctx.Err() == nil {
						time.Sleep(time.Millisecond)
					}
					if seen := other.Counters(); linkTotals(seen).read != 4 {
						err = fmt.Errorf("rank 0 has counted %+v", seen)
					}
				}
				return errors.Join(err, r.AllReduce(r.ctx, b, b, comm.Max))
			})
		})})
	})
}

var countedInCapture = scenario("counted in a capture", func(r *rank) error {
	return r.with(4, func(w *workspace) error {
		b, q := w.ordinary.buffer(0, 1, comm.TypeInt32), r.queue(w)
		if err := errors.Join(r.AllReduce(r.ctx, b, b, comm.Max), w.gpu.BeginCapture(w.stream)); err != nil {
			return err
		}
		err := q.Enqueue(r.ctx, comm.AllReduce(b, b, comm.Max))
		captured := r.Counters()
		graph, endErr := w.gpu.EndCapture(w.stream)
		if err = errors.Join(err, endErr); err != nil {
			return err
		}
		err = errors.Join(w.gpu.Replay(graph, w.stream), q.Wait(r.ctx))
		if after := r.Counters(); !slices.Equal(after.Calls, captured.Calls) || linkTotals(after).read != 2*linkTotals(captured).read {
			err = errors.Join(err, fmt.Errorf("a replay has turned %+v into %+v", captured, after))
		}
		return errors.Join(err, r.Barrier(r.ctx), w.gpu.DestroyGraph(graph))
	})
})

func TestCountersLeaveACaptureAlone(t *testing.T) {
	asGoroutines(t, job{Scenario: countedInCapture, Ranks: 2, Device: true})
}
