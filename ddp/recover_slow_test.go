//go:build slow

package ddp_test

import "testing"

func TestManyRanksKilledAtRandom(t *testing.T) {
	inBothMemories(t, func(t *testing.T, onDevice bool) {
		jobs := uint64(300)
		if onDevice {
			jobs = 30
		}
		killAtRandom(t, onDevice, 100, 100+jobs)
	})
}
