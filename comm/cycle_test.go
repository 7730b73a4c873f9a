package comm_test

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/goccl/goccl/comm"
)

// beyondBuffers is more bytes than any link holds, sockets included.
const beyondBuffers = 24 << 20

// deadlock returns a scenario in which each rank makes its calls one by one, and
// all must get an error with these parts.
func deadlock(name string, calls func(r *rank, large, small comm.Buffer) []comm.Call, parts ...string) string {
	return scenario(name, func(r *rank) error {
		return r.with(beyondBuffers, func(w *workspace) error {
			m := w.pick(r.Seed%2 == 0)
			large, small := m.buffer(0, beyondBuffers, comm.TypeInt8), m.buffer(0, eager, comm.TypeInt8)
			err := r.AllReduce(r.ctx, small, small, comm.Max)
			list := append(calls(r, large, small), comm.AllReduce(small, small, comm.Min))
			switch stampFault(); {
			case err != nil: // a slow rank outside the cycle may hear of it already
			case r.Env[queuedKey] == "":
				err = r.oneByOne(list...)
			default:
				for _, call := range list {
					_ = r.queue(w).Enqueue(r.ctx, call) // Wait has the error too
				}
				err = r.queue(w).Wait(r.ctx)
			}
			r.reportFailure(err)
			return errors.Join(is(err, comm.ErrMismatch), says(err, append(parts, "in a cycle", "Comm.Group")...), trial{r, m}.ownsBuffer(func() {}))
		})
	})
}

var (
	sendFirst = deadlock("all send first", func(r *rank, large, _ comm.Buffer) []comm.Call {
		return []comm.Call{comm.Send(large, r.after(1)), comm.Recv(large, r.after(-1))}
	}, "rank 0 in a Send of", "memory to rank 1", "rank 1 in a Send of", "memory to rank 0")

	// The rank beyond the cycle waits too, and is no part of it.
	recvFirst = deadlock("two receive first", func(r *rank, _, small comm.Buffer) []comm.Call {
		if r.Rank() == 2 {
			return []comm.Call{comm.Recv(small, 0)}
		}
		return []comm.Call{comm.Recv(small, 1-r.Rank()), comm.Send(small, 1-r.Rank())}
	}, "rank 0 in a Recv of", "memory from rank 1", "memory from rank 0")

	sendAcrossACollective = deadlock("a send across a collective", func(r *rank, large, small comm.Buffer) []comm.Call {
		sum := comm.AllReduce(small, small, comm.Max)
		return [][]comm.Call{{comm.Send(large, 1), sum}, {sum, comm.Recv(large, 0)}, {sum}}[r.Rank()]
	}, "rank 0 in a Send of", "rank 1 in call", "AllReduce(", "which rank 0 has not reached")

	// Each fits the link, and all together do not.
	manySmallSends = deadlock("many small sends", func(r *rank, large, _ comm.Buffer) (calls []comm.Call) {
		for range 100 {
			calls = append(calls, comm.Send(large.Range(0, 32<<10), r.after(1)))
		}
		return calls
	}, "in a Send of")
)

// sideBySide plays jobs that mostly wait, each in processes of its own.
func sideBySide(t *testing.T, env []string, jobs ...job) {
	t.Helper()
	var groups [][]*child
	for i, j := range jobs {
		j.Seed += uint64(i)
		groups = append(groups, startChildren(t, j.Ranks, env, j))
	}
	for _, children := range groups {
		agree(t, 1, children)
	}
}

func TestWaitCyclesAreSpeltOut(t *testing.T) {
	t.Parallel()
	queued := settings{queuedKey: "1"}
	t.Run("host", func(t *testing.T) {
		sideBySide(t, nil,
			over([]string{"shm"}, sendFirst, false, 2, nil)[0], over([]string{"tcp"}, sendFirst, false, 3, queued)[0],
			job{Scenario: recvFirst, Ranks: 3}, job{Scenario: sendAcrossACollective, Ranks: 3})
	})
	t.Run("device", func(t *testing.T) {
		env := merged(narrowLinks, queued)
		asProcesses(t, 1, nil, job{Scenario: sendFirst, Ranks: 2, Device: true, Env: env})
		sideBySide(t, nil, job{Scenario: manySmallSends, Ranks: 2, Device: true, Env: narrowLinks})
	})
	t.Run("emulated GPU each", func(t *testing.T) {
		onEmulator(t)
		env := merged(narrowLinks, queued)
		sideBySide(t, []string{"GOCCL_TEST_GPUS=3"},
			over([]string{"tcp"}, sendFirst, true, 2, narrowLinks)[0], job{Scenario: sendAcrossACollective, Ranks: 3, Device: true, Env: env})
	})
}

// Rank 0 dawdles. The others wait for it in a chain, after short messages that have
// crossed each other and a collective.
var slowChain = posting("slow chain", 4*bulky, func(p *post) error {
	b := p.w.shared.buffer(3*bulky, 1, comm.TypeInt8)
	calls := []comm.Call{p.send(p.after(1), eager), comm.AllReduce(b, b, comm.Max), p.recv(p.after(-1), eager)}
	in, out := p.recv(p.after(-1), bulky), p.send(p.after(1), bulky)
	if calls = append(calls, in, out); p.Rank() == 0 {
		calls[3], calls[4] = out, in
	}
	q := p.queue(p.w)
	for i, call := range calls {
		if p.Rank() == 0 && (i == 1 || i == 3) {
			time.Sleep(1500 * time.Millisecond)
		}
		if err := q.Enqueue(p.ctx, call); err != nil {
			return fmt.Errorf("call %d: %w", i, err)
		}
	}
	return q.Wait(p.ctx)
})

func TestWaitingForASlowRankIsNoCycle(t *testing.T) {
	t.Parallel()
	eachMemory(t, func(t *testing.T, device bool) {
		t.Parallel()
		asProcesses(t, 3, nil, job{Scenario: slowChain, Ranks: 3, Device: device, Env: narrowLinks})
	})
}
