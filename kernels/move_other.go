//go:build !amd64 || noasm || race

package kernels

func move(dst, src []byte) { copy(dst, src) }
