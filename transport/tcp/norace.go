//go:build !race

package tcp

func tellRaceDetector() {}
