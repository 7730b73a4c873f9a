package comm_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/goccl/goccl/comm"
)

// Each group is short calls of one collective, with one type, op and root.
var groupsOfAKind = scenario("groups of a kind", func(r *rank) error {
	const most, longest = 12, 48 << 10
	agreed, own := r.randoms()
	return r.with(most*roomFor(2*longest), func(w *workspace) error {
		for i := range 2 * len(collectives) {
			name := collectives[i/2]
			if name == "Send" || strings.HasSuffix(name, "V") {
				continue
			}
			first := newSample(agreed, name, r.Size(), longest, false)
			samples := []sample{evenSample(name, r.Size(), first.root, 1, first.seed)}
			for range 1 + agreed.IntN(most-1) {
				samples = append(samples, newSample(agreed, name, r.Size(), longest/8, false))
			}
			for j := range samples {
				samples[j].dataType, samples[j].op, samples[j].root = first.dataType, first.op, first.root
			}
			before := r.Calls()
			if err := r.try(w, own, agreed.IntN(4), samples...); err != nil {
				return err
			}
			if passes := r.Calls() - before; passes != 1 && i > 0 { // the first also starts the GPU
				return fmt.Errorf("%d %ss took %d passes", len(samples), name, passes)
			}
		}
		return nil
	})
})

func TestShortDeviceCallsOfAKindFuse(t *testing.T) {
	asGoroutines(t, spread(groupsOfAKind, true, 3, "p2p", "shm", "tcp")...)
	asGoroutines(t, job{Scenario: groupsOfAKind, Ranks: 6, Device: true, Env: settings{"NCCL_PROTO": "Simple"}})
	for _, mps := range []string{"GOCCL_TEST_MPS=0", "GOCCL_TEST_MPS=1"} {
		asProcesses(t, 2, []string{mps}, job{Scenario: groupsOfAKind, Ranks: 2, Device: true, Env: settings{"NCCL_PROTO": "Simple"}})
	}
}

var transferAmongCollectives = scenario("a transfer among collectives", func(r *rank) error {
	return r.with(callRoom, func(w *workspace) error {
		samples, calls := r.fusable(w.ordinary, 2)
		token := w.ordinary.buffer(callRoom-8, 1, comm.TypeInt32)
		if r.Rank() == 0 {
			calls = slices.Insert(calls, 1, comm.Send(token, 1))
		} else {
			calls = slices.Insert(calls, 0, comm.Recv(token, 0))
		}
		return r.verify(func() error { return r.Group(r.ctx, calls...) }, samples...)
	})
})

func TestRanksMayPutTransfersAnywhereInAGroup(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		asGoroutines(t, job{Scenario: transferAmongCollectives, Ranks: 2, Device: device})
	})
}

// Rank 0 sends to the last rank but one, which may be itself. The last has no transfer.
var transferInFirstGroup = scenario("a transfer in the first group", func(r *rank) error {
	return r.with(callRoom, func(w *workspace) error {
		samples, calls := r.fusable(w.ordinary, 2) // the first is empty
		if r.Rank() == 0 {
			calls = slices.Insert(calls, 0, comm.Send(w.ordinary.buffer(callRoom-8, 1, comm.TypeInt32), r.Size()-2))
		}
		if r.Rank() == r.Size()-2 {
			calls = append(calls, comm.Recv(w.ordinary.buffer(callRoom-16, 1, comm.TypeInt32), 0))
		}
		if err := r.verify(func() error { return r.Group(r.ctx, calls...) }, samples...); err != nil {
			return err
		}
		if difference := r.Difference((r.Rank() + 1) % r.Size()); difference != "" {
			return errors.New(difference)
		}
		return r.Barrier(r.ctx)
	})
})

var shortSendBeforeFirstCollective = scenario("a short Send before the first collective", func(r *rank) error {
	return r.with(callRoom, func(w *workspace) error {
		samples, calls := r.fusable(w.ordinary, 2)
		token := w.ordinary.buffer(callRoom-8, 1, comm.TypeInt32)
		err := r.verify(func() error {
			if r.Rank() == 0 {
				return r.Group(r.ctx, comm.Send(token, 1), calls[1])
			}
			return errors.Join(r.Group(r.ctx, calls[1]), r.Recv(r.ctx, token, 0))
		}, samples[1])
		if difference := r.Difference(1 - r.Rank()); err == nil && difference != "" {
			err = errors.New(difference)
		}
		return errors.Join(err, r.Barrier(r.ctx))
	})
})

func TestSomeRanksMayHaveTransfersInTheFirstDeviceGroup(t *testing.T) {
	asGoroutines(t,
		job{Scenario: transferInFirstGroup, Ranks: 3, Device: true},
		job{Scenario: transferInFirstGroup, Ranks: 2, Device: true},
		job{Scenario: shortSendBeforeFirstCollective, Ranks: 2, Device: true})
}
