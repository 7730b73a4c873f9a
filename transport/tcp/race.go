//go:build race

package tcp

import "sync/atomic"

var transfers atomic.Uint64

// tellRaceDetector orders a send before the receipt of it, as package syscall does
// for calls that are not raw. Ranks of one process may rely on that order.
func tellRaceDetector() { transfers.Add(1) }
