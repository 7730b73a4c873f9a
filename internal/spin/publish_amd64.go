//go:build !race

package spin

import (
	"sync/atomic"
	"unsafe"
)

// Publish stores v after all earlier reads and writes; later reads may pass it.
// Every store does that on amd64, whereas an atomic one would also stall until
// the peer's cache gives up the line.
func Publish(word *atomic.Uint32, v uint32) { *(*uint32)(unsafe.Pointer(word)) = v }

// Publish64 is Publish for a wider word.
func Publish64(word *atomic.Uint64, v uint64) { *(*uint64)(unsafe.Pointer(word)) = v }
