//go:build !amd64

package spin

import "sync/atomic"

// Claim is a hint that a word will soon be written.
func Claim(*atomic.Uint32) {}
