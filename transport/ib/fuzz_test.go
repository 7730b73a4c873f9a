package ib

import (
	"testing"

	"github.com/goccl/goccl/internal/hostmem"
)

// A note is refused, or its message lies in the inbox or the exposed buffer.
func FuzzNote(f *testing.F) {
	for _, h := range []header{
		{number: 1, kind: noteMessage, at: 8, size: 4, inBody: true},
		{number: 1, kind: noteMessage, at: 1<<64 - 1, size: 4},
		{number: 1, kind: noteMessage, aimed: true, length: 60, size: 5},
	} {
		f.Add(hostmem.AsBytes([]note{{header: h}}))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		const room = 64
		var n [1]note
		copy(hostmem.AsBytes(n[:]), data)
		l := &hostLink{mem: make([]byte, 3*room)}
		l.in, l.exposed.mem, l.deliver, l.end = hostInbox(l.mem[:room]), l.mem[room:2*room], l.take, func(error) {}
		l.accept(&n[0].header, n[0].packed())
		if msg := l.arrivals[0].data; len(msg) > 0 && hostmem.Address(msg)-hostmem.Address(l.mem)+uintptr(len(msg)) > 2*room {
			t.Fatalf("%+v has been taken", n[0].header)
		}
	})
}
