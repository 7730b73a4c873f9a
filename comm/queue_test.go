package comm_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"testing"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda"
)

// Each call takes the last one's output, so all must run in order, across two streams.
var chainedCalls = scenario("chained calls", func(r *rank) error {
	const calls = 30
	return r.with(1<<20, func(w *workspace) error {
		other, err := w.gpu.NewStream()
		if err != nil {
			return err
		}
		queues := []*comm.Queue{r.Stream(uintptr(w.stream)), r.Stream(uintptr(other))}
		for _, count := range []int{5, 100_001} {
			c := call{dataType: comm.TypeUint32, op: comm.Sum, count: count}
			b := w.shared.buffer(0, count, c.dataType)
			err = w.shared.write(0, c.input(r.Rank()))
			for i := 0; i < calls && err == nil; i++ {
				err = queues[i/4%2].Enqueue(r.ctx, comm.AllReduce(b, b, c.op))
			}
			if err = errors.Join(err, r.AllReduce(r.ctx, b, b, c.op)); err != nil {
				return err
			}
			want := c.result(r.Size())
			for range calls {
				scaleUint32(want, uint32(r.Size()))
			}
			if err := w.shared.expect("the chain's result", 0, want); err != nil {
				return err
			}
		}
		return w.gpu.DestroyStream(other)
	})
})

func scaleUint32(data []byte, factor uint32) {
	for i := 0; i < len(data); i += 4 {
		binary.LittleEndian.PutUint32(data[i:], binary.LittleEndian.Uint32(data[i:])*factor)
	}
}

func TestQueuedCallsRunInOrder(t *testing.T) {
	asGoroutines(t, matrix(chainedCalls, true, 3, "p2p", "shm", "tcp")...)
	asProcesses(t, 3, nil, matrix(chainedCalls, true, 3, "p2p", "tcp")...)
}

func (r *rank) capture(w *workspace, dst, src comm.Buffer) (cuda.Graph, error) {
	if err := w.gpu.BeginCapture(w.stream); err != nil {
		return 0, err
	}
	err := r.Stream(uintptr(w.stream)).Enqueue(r.ctx, comm.AllReduce(dst, src, comm.Sum))
	graph, endErr := w.gpu.EndCapture(w.stream)
	return graph, errors.Join(err, endErr)
}

// The first capture is also the first call, and eager calls come between replays.
var replayedGraph = scenario("replayed graph", func(r *rank) error {
	const longest, dstAt = 200_003, 1 << 20
	return r.with(2*dstAt, func(w *workspace) error {
		for i, count := range []int{7, longest, longest} {
			m, c := w.pick(i == 2), call{dataType: comm.TypeFloat32, op: comm.Sum, count: count}
			graph, err := r.capture(w, m.buffer(dstAt, count, c.dataType), m.buffer(0, count, c.dataType))
			for replay := 0; replay < 6 && err == nil; replay++ {
				c.seed++
				err = errors.Join(r.Barrier(r.ctx), m.write(0, c.input(r.Rank())), r.Barrier(r.ctx),
					w.gpu.Replay(graph, w.stream), r.Stream(uintptr(w.stream)).Wait(r.ctx),
					m.expect(fmt.Sprint("replay ", replay), dstAt, c.result(r.Size())))
				if replay%2 == 1 && err == nil {
					err = r.check(w, call{dataType: comm.TypeInt16, op: comm.Max, count: 1000 * replay}, placement{})
				}
			}
			if err != nil {
				return err
			}
			if err := errors.Join(r.Barrier(r.ctx), w.gpu.DestroyGraph(graph), r.Barrier(r.ctx)); err != nil {
				return err
			}
		}
		return nil
	})
})

func TestGraphReplaysOnNewInputs(t *testing.T) {
	jobs := func() []job {
		return append(matrix(replayedGraph, true, 3, "p2p"), job{Scenario: replayedGraph, Ranks: 3, Device: true})
	}
	t.Run("goroutines", func(t *testing.T) { asGoroutines(t, jobs()...) })
	t.Run("processes", func(t *testing.T) { asProcesses(t, 3, nil, jobs()...) })
	t.Run("emulated MPS", func(t *testing.T) {
		onEmulator(t)
		asProcesses(t, 3, []string{"GOCCL_TEST_MPS=1"}, jobs()...)
	})
}

var refusedCapture = scenario("refused capture", func(r *rank) error {
	return r.with(roomFor(4), func(w *workspace) error {
		b := w.ordinary.buffer(0, 1, comm.TypeFloat32)
		if _, err := r.capture(w, b, b); !errors.Is(err, comm.ErrArgument) {
			return fmt.Errorf("capture over tcp: got %w, want ErrArgument", err)
		}
		return r.check(w, call{dataType: comm.TypeFloat32, op: comm.Sum, count: 1}, placement{})
	})
})

func TestCaptureOverTCPIsRefused(t *testing.T) {
	asProcesses(t, 2, nil, job{Scenario: refusedCapture, Ranks: 2, Device: true, Env: settings{"GOCCL_TRANSPORT": "tcp"}})
}
