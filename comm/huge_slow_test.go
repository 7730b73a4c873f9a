//go:build slow

package comm_test

import "testing"

func TestHugeCountOnHost(t *testing.T) {
	asGoroutines(t, job{Scenario: hugeCount, Ranks: 2, Env: settings{"GOCCL_TRANSPORT": "shm"}},
		job{Scenario: hugeCount, Ranks: 2, Env: settings{"GOCCL_TRANSPORT": "tcp", "NCCL_ALGO": "Ring"}})
}
