//go:build !amd64 || noasm

package kernels

func bestTier() tier { return tierGo }

func reduceVector(*Reducer, *Pass, int, int, int) {
	panic("kernels: a Reducer selects assembly that this build lacks")
}
