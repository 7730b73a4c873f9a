//go:build slow

package comm_test

import (
	"flag"
	"testing"
)

var firstSeed = flag.Uint64("chaos.seed", 100, "the first of the long chaos test's seeds")

func TestThousandFaults(t *testing.T) {
	var runs []chaosRun
	for i := range uint64(100) {
		runs = append(runs, chaosRun{Seed: *firstSeed + i, Faults: 10, Device: i%10 == 9})
	}
	chaos(t, 4, runs...)
}
