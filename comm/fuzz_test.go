package comm

import (
	"strings"
	"testing"
)

// The bytes are a peer's question, and then its reply to one of ours.
func FuzzInquiry(f *testing.F) {
	comms, err := InitAll(f.Context(), 2)
	if err != nil {
		f.Fatal(err)
	}
	for _, c := range comms {
		f.Cleanup(func() { c.Close() })
	}
	var ours history
	ours.add(&signature{Kind: kindBarrier})
	ours.add(&signature{Kind: kindReduce, Count: 5, Op: Sum, Type: TypeInt8})
	f.Add(ours.answer(question(0)))
	f.Add(question(1<<64 - 1))
	f.Add([]byte{0, 1, 0, 0, 0})
	f.Add([]byte{1, 255, 255, 255, 255})
	f.Add([]byte(`{"From":1,"Peer":-1,"Send":true,"Count":1}`))
	f.Add([]byte(`{"From":2,"Device":true}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		comms[0].answer(data)
		if err := comms[0].Err(); err != nil {
			t.Fatal(err)
		}
		theirs, _ := parseRecord(data)
		if _, x, y, found := firstDifference(ours.since(0), theirs); found && (x == y || strings.ContainsAny(y.String(), "\n\r\x1b")) {
			t.Fatalf("%q differs from %q", x, y)
		}
	})
}
