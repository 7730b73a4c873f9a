package transport

import (
	"bytes"
	"net"
	"testing"
)

// script is a socket whose other end says the same whatever it hears.
type script struct {
	net.Conn
	says *bytes.Reader
}

func (s script) Read(b []byte) (int, error) { return s.says.Read(b) }
func (script) Write(b []byte) (int, error)  { return len(b), nil }
func (script) Close() error                 { return nil }

// The stranger has overheard the link's ticket, which crosses the network in the clear.
func FuzzHandshake(f *testing.F) {
	f.Add([]byte{})
	f.Add([]byte("GET / HTTP/1.1\r\n\r\n"))
	f.Add(append(make([]byte, nonceBytes+1), bytes.Repeat([]byte{1}, termsBytes-1+macBytes)...))
	key := linkKey(random(macBytes))
	overheard := key.ticket()
	f.Fuzz(func(t *testing.T, data []byte) {
		if _, err := key.greet(script{says: bytes.NewReader(data)}); err == nil {
			t.Fatal("a stranger has passed for the listener")
		}
		r := &reception{ctx: t.Context(), key: key, arrivals: make(chan arrival, 2)}
		d := &door{waiting: map[ticket]*reception{overheard: r}}
		for _, lines := range [][]byte{data, append(overheard[:], data...)} {
			if d.admit(t.Context(), script{says: bytes.NewReader(lines)}); len(r.arrivals) > 0 {
				t.Fatal("a stranger has passed for the dialler")
			}
		}
	})
}
