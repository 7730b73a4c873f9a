//go:build cgo

package cudatest

const haveCgo = true
