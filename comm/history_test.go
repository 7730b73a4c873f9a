package comm

import (
	"math/rand/v2"
	"testing"

	"github.com/goccl/goccl/kernels"
)

// told returns what a peer learns who asks about the calls after since.
func told(t *testing.T, calls []signature, since int) record {
	h := new(history)
	for _, sig := range calls {
		h.add(&sig)
	}
	r, err := parseRecord(h.answer(question(uint64(since))))
	if err != nil || r.calls != uint64(len(calls)) {
		t.Fatalf("%d calls are told as %d: %v", len(calls), r.calls, err)
	}
	return r
}

func TestFirstDifferenceMatchesAPlainComparison(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 3000 {
		var a, b []signature
		for range random.IntN(30) {
			sig := signature{Count: int64(1 + random.IntN(3)/2)}
			if a = append(a, sig); random.IntN(12) == 0 {
				sig = signature{Count: int64(1 + random.IntN(3))}
			}
			b = append(b, sig)
		}
		a, b = a[:len(a)-random.IntN(1+len(a)/2)], b[:len(b)-random.IntN(1+len(b)/2)]
		agreed := 0
		for agreed < min(len(a), len(b)) && a[agreed] == b[agreed] {
			agreed++
		}
		since := random.IntN(agreed + 1)
		seq, x, y, found := firstDifference(told(t, a, since), told(t, b, since))
		if found != (agreed < min(len(a), len(b))) || found && (seq != uint64(agreed+1) || x != a[agreed] || y != b[agreed]) {
			t.Fatalf("%v and %v since %d: found %v at %d", a, b, since, found, seq)
		}
	}
}

func TestLongHistoriesKeepTheirEnds(t *testing.T) {
	var a []signature
	for i := range 3 * keptRuns {
		a = append(a, signature{Count: int64(1 + i%7)})
	}
	const same = 3*keptRuns - 100
	b := append(a[:same:same], signature{Count: 99})
	if seq, _, y, _ := firstDifference(told(t, a, 0), told(t, b, 0)); seq != same+1 || y.Count != 99 {
		t.Errorf("the difference is found at call %d, want %d", seq, same+1)
	}
	if seq, _, _, found := firstDifference(told(t, a, 0), told(t, a[:keptRuns/2], 0)); found {
		t.Errorf("histories that do not overlap differ at call %d", seq)
	}
}

func TestMalformedInquiriesAreHarmless(t *testing.T) {
	if _, err := parseRecord(new(history).answer([]byte{1})); err == nil {
		t.Error("a malformed question got a record")
	}
}

func TestSignaturesTellCallsApart(t *testing.T) {
	tags, texts := map[uint64]bool{}, map[string]bool{}
	add := func(sig signature) {
		tag := sig.hash() << 8 // a kernel compares 56 bits
		if tags[tag] || texts[sig.String()] {
			t.Errorf("%v is not unique", sig)
		}
		tags[tag], texts[sig.String()] = true, true
	}
	add(signature{Kind: kindBarrier})
	for kind := kindAllReduce; kind < kindBarrier; kind++ {
		add(signature{Kind: kind, Count: 7, Type: TypeInt8})
	}
	add(signature{Kind: kindBroadcast, Count: 7, Type: TypeInt8, Root: 1})
	add(signature{Kind: kindAllGatherV, Count: 7, Type: TypeInt8, Detail: 1})
	for _, dataType := range kernels.Types() {
		for _, op := range kernels.Ops() {
			for _, count := range []int{0, 1, 1 << 31, 1<<32 + 1, maxCount} {
				add(signature{Kind: kindAllReduce, Count: int64(count), Type: dataType, Op: op, Device: true})
				add(signature{Kind: kindAllReduce, Count: int64(count), Type: dataType, Op: op})
			}
		}
	}
}
