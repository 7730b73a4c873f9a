//go:build !race

package kernels

func (*Reducer) tellRaceDetector(*Pass) {}
