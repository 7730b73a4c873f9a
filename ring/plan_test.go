package ring_test

import (
	"fmt"
	"testing"

	"github.com/goccl/goccl/ring"
)

func ExampleAllReduce() {
	fmt.Print(ring.AllReduce(1, [][]int{ring.Identity(3)}))
	// Output:
	// Ring: blocks 3, hops 4
	// channel 0
	//    0: lag 0 block 0 lend in[0] -> r2
	//    1: lag 1 block 1 reduce r0* in[1] -> out[1] r2
	//    2: lag 2 block 2 land r0 -> out[2]
	//    3: lag 0 block 2 reduce in[2] r0.in[2] -> r2*
	//    4: lag 1 block 0 copy r0 -> out[0] r2.out[0]
}

func TestNoPlanForBadRings(t *testing.T) {
	for _, rings := range [][][]int{nil, {{}}, {{0, 1}, {0}}, {{0, 1}, {1, 2}}} {
		if p := ring.AllReduce(0, rings); p != nil {
			t.Errorf("%v gives\n%v", rings, p)
		}
	}
}
