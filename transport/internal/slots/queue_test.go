package slots

import (
	"encoding/binary"
	"testing"
	"unsafe"

	"github.com/goccl/goccl/internal/hostmem"
)

// The peer may write anything to the headers. Every message must still lie in the link's memory.
func FuzzHeaders(f *testing.F) {
	f.Add([]byte{0, 0, 0, 0, 200, 0, 1, 0, 2, 0, 200, 0})
	f.Add([]byte{255, 255, 255, 255, 255, 3, 0, 128, 9, 0, 1, 0})
	const slotBytes, stepBytes = 1024, 6
	f.Fuzz(func(t *testing.T, steps []byte) {
		memory := hostmem.AsBytes(make([]uint64, InboxBytes(slotBytes)/4))
		l := NewLink(memory[:len(memory)/2], memory[len(memory)/2:], slotBytes, true)
		wantInside := func(msg []byte, n int) {
			if at := hostmem.Address(msg) - hostmem.Address(memory); msg != nil && (len(msg) != n || at > uintptr(len(memory)-n)) {
				t.Fatalf("a message of %d bytes has %d, at %d", n, len(msg), at)
			}
		}
		for ; len(steps) >= stepBytes; steps = steps[stepBytes:] {
			s, n := l.in.slot(l.received+1), 1+int(binary.LittleEndian.Uint16(steps[4:]))%slotBytes
			copy(unsafe.Slice((*byte)(unsafe.Pointer(&s.consumed)), 4), steps)
			s.tag = 0
			s.number.Store(l.received + 1)
			l.out.consumed.Store(binary.LittleEndian.Uint32(steps) >> 20)
			msg, err := l.Peek(0, n)
			if wantInside(msg, n); msg == nil {
				t.Fatal("no message:", err)
			}
			l.Release()
			room, _ := l.Reserve(n)
			if wantInside(room, n); room != nil {
				_ = l.Commit(0)
			}
		}
	})
}
