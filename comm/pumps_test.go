package comm_test

import (
	"errors"
	"fmt"
	"runtime"
	"strings"
	"testing"
)

func pumps() int {
	stacks := make([]byte, 8<<20)
	return strings.Count(string(stacks[:runtime.Stack(stacks, true)]), "tcp.(*pump).run(")
}

// One link of the parent uses every pump of its rank.
var splitSharesPumps = scenario("split shares pumps", func(r *rank) error {
	return r.withRoom(func(w *workspace) error {
		if err := r.sums(w, 1000, 1); err != nil {
			return err
		}
		before := pumps()
		return r.within(0, -r.Rank(), func(reversed *rank) error {
			err := errors.Join(reversed.sums(w, 1000, 1), r.sums(w, 1000, 1))
			if after := pumps(); before == 0 || after != before {
				err = errors.Join(err, fmt.Errorf("%d pumps have become %d", before, after))
			}
			return err
		})
	})
})

func TestCommunicatorsOfARankShareItsPumps(t *testing.T) {
	onEmulator(t)
	env := settings{"GOCCL_TRANSPORT": "tcp", "NCCL_NSOCKS_PERTHREAD": "8"}
	asProcesses(t, 2, append([]string{"GOMAXPROCS=2"}, emulatedMPS...), job{Scenario: splitSharesPumps, Ranks: 2, Device: true, Env: env})
}

func TestDeviceCallsOverSealedAndStripedSockets(t *testing.T) {
	for _, env := range []settings{
		{"GOCCL_TRANSPORT": "tcp", "GOCCL_ENCRYPT": "1"},
		{"GOCCL_TRANSPORT": "tcp", "GOCCL_ENCRYPT": "1", "NCCL_NSOCKS_PERTHREAD": "5", "NCCL_MAX_CTAS": "2"},
	} {
		asGoroutines(t, job{Scenario: randomCollectives, Ranks: 2, Device: true, Env: env})
	}
}
