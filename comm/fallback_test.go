package comm_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/planner"
)

// Every link is made, and carries calls that want all its lanes.
var fallenBack = maybeSplit("fallen back", func(r *rank) error {
	return r.with(roomFor(4*many), func(w *workspace) error {
		err := r.WarmUpDevice(r.ctx)
		for i, count := range []int{few, 30_000, many / 2} {
			c := call{dataType: comm.TypeInt32, op: comm.Sum, count: count, seed: uint64(i)}
			err = errors.Join(err, r.check(w, c, placement{}))
		}
		sent := call{dataType: comm.TypeUint8, op: comm.Sum, count: many}
		err = errors.Join(err, w.shared.write(0, sent.input(r.Rank())),
			r.Group(r.ctx, comm.Send(w.shared.buffer(0, many, comm.TypeUint8), r.after(1)), comm.Recv(w.ordinary.buffer(0, many, comm.TypeUint8), r.after(-1))),
			w.ordinary.expect("the message", 0, sent.input(r.after(-1))))
		mapped, mapsErr := sharedBytes()
		if pinned := mapped / 2; pinned > planner.ScratchBytes-planner.HostScratchBytes() {
			err = errors.Join(err, fmt.Errorf("device links hold %d bytes of host memory", pinned))
		}
		return errors.Join(err, mapsErr)
	})
})

func TestLinksThatFallBackKeepToTheHostsScratch(t *testing.T) {
	onEmulator(t)
	t.Parallel()
	play := func(name string, ranks, gpus int, faults string, env settings, want string) {
		t.Run(name, func(t *testing.T) {
			hardware := []string{fmt.Sprint("GOCCL_TEST_GPUS=", gpus), "GOCCL_TEST_P2P=" + faults}
			asProcesses(t, ranks, hardware, job{Scenario: fallenBack, Ranks: ranks, Device: true, Env: env, Want: want})
		})
	}
	noSHM := settings{"GOCCL_TRANSPORT": "p2p,tcp"}
	play("all to shm", 7, 7, "deny", nil, "shm") // at their full width, the links would take over 50 MiB
	play("gated, all to tcp", 2, 1, "deny", noSHM, "tcp")
	play("one pair to tcp, after a Split", 3, 3, "zeros:1-2", merged(noSHM, settings{splitKey: "1"}), "")
}
