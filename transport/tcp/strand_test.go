package tcp

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"testing"

	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/internal/mirror"
)

func FuzzRelayFrames(f *testing.F) {
	frame := func(kind, index uint32, value, length uint64) []byte {
		b, _ := binary.Append(nil, binary.LittleEndian, []uint64{uint64(kind)<<32 | uint64(index), value, length})
		return b
	}
	f.Add(append(frame(mirror.Message, 1, 3, 2), 1, 2))
	f.Add(append(frame(mirror.Message, 0, 1, gpu.LinesBit|8), make([]byte, 8)...))
	f.Add(append(frame(mirror.Credit, 1, 9, 0), frame(mirror.Gate, 7, 0, 0)...))
	f.Add(frame(mirror.Message, 2, 0, 1<<63))
	f.Add(frame(frameGoodbye, 0, 0, 0))
	spec := &transport.DeviceSpec{Geometry: gpu.Geometry{Lanes: 2, LineBytes: 256, SlotBytes: 128}}
	f.Fuzz(func(t *testing.T, data []byte) {
		const guardBytes = 4096
		memory := make([]byte, spec.PinnedBytes()+guardBytes)
		s := &strand{geometry: spec.Geometry, in: memory[:spec.PinnedBytes()]}
		if err := s.receive(bufio.NewReader(bytes.NewReader(data))); err == nil && !bytes.Contains(data, []byte{frameGoodbye, 0, 0, 0}) {
			t.Error("the stream has ended without a goodbye or an error")
		}
		if !bytes.Equal(memory[spec.PinnedBytes():], make([]byte, guardBytes)) {
			t.Error("a frame has written beyond the inbox")
		}
	})
}
