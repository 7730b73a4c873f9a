package spin

import "sync/atomic"

// Claim starts to take a word's cache line from other cores, for a later store.
//
//go:noescape
func Claim(word *atomic.Uint32)
