//go:build !amd64 || race

package spin

import "sync/atomic"

// Publish stores v after all earlier reads and writes.
func Publish(word *atomic.Uint32, v uint32) { word.Store(v) }

// Publish64 is Publish for a wider word.
func Publish64(word *atomic.Uint64, v uint64) { word.Store(v) }
