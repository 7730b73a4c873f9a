package kernels_test

import (
	"fmt"

	"github.com/goccl/goccl/kernels"
)

// An average does not wrap, though the sum of these bytes would.
func ExampleReducer_Reduce() {
	srcs, mean := [][]byte{{200, 1}, {220, 2}, {240, 6}}, make([]byte, 2)
	r := kernels.NewReducer(kernels.Uint8, kernels.Avg, len(srcs))
	r.Reduce(&kernels.Pass{Dsts: [][]byte{mean}, Srcs: srcs, Count: len(mean)})
	fmt.Printf("%d\n", mean)
	// Output: [220 3]
}
