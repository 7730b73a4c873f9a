package shm

import (
	"encoding/binary"
	"net"
	"os"
	"testing"

	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/transport"
)

func FuzzOffer(f *testing.F) {
	f.Add(uint64(1), uint64(8), uint64(16))
	f.Add(uint64(1), uint64(1<<64-8), uint64(16))
	f.Add(uint64(2), uint64(0), uint64(0))
	mapping := make([]byte, 2*os.Getpagesize())
	data := hostmem.Data(mapping)
	f.Fuzz(func(t *testing.T, id, offset, length uint64) {
		l := &hostLink{conn: &transport.FileConn{UnixConn: new(net.UnixConn)}, mapped: map[uint64][]byte{1: mapping}}
		offer, _ := binary.Append(nil, binary.NativeEndian, []uint64{0, 0, 0, id, offset, length})
		_, dst, _ := l.Accept(offer)
		if at := hostmem.Address(dst) - hostmem.Address(data); cap(dst) > 0 && (id != 1 || at > uintptr(len(data)-cap(dst))) {
			t.Fatalf("%d bytes at %d have been borrowed", cap(dst), at)
		}
	})
}
