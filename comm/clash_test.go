package comm

import (
	"testing"

	"pgregory.net/rapid"
)

func TestClashesMatchAPlainComparison(t *testing.T) {
	memory := Slice(make([]int16, 64))
	var f footprint
	rapid.Check(t, func(t *rapid.T) {
		calls := make([]Call, rapid.IntRange(0, 5).Draw(t, "calls"))
		for i := range calls {
			part := func() Buffer {
				from := rapid.IntRange(0, 56).Draw(t, "from")
				return memory.Range(from, from+rapid.IntRange(0, 8).Draw(t, "count"))
			}
			a, b := part(), part()
			calls[i] = rapid.SampledFrom([]Call{Send(a, 1), Recv(a, 1), Broadcast(a, 0), AllReduce(a, a, Sum), ReduceScatter(a, b, Sum)}).Draw(t, "call")
		}
		clashes := false
		for i, k := range calls {
			for j, other := range calls {
				if i != j && k.kind != kindBroadcast && k.mayWrite(&other) {
					clashes = true
				}
			}
		}
		if err := f.check(calls, 0); (err != nil) != clashes {
			t.Fatalf("got %v, want a clash: %v", err, clashes)
		}
	})
}
