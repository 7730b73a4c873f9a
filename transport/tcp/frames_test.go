package tcp

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"testing"

	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/internal/mirror"
)

// trickle is a wire that moves a few bytes at a time, or none.
type trickle struct {
	wire
	data  []byte
	calls int
}

func (w *trickle) some(head, body []byte) (_, _ []byte) {
	w.calls++
	return clip(head, body, w.calls*w.calls%61*(w.calls%5))
}

func (w *trickle) send(head, body []byte) (int, error) {
	head, body = w.some(head, body)
	w.data = append(append(w.data, head...), body...)
	return len(head) + len(body), nil
}

func (w *trickle) receive(head, body []byte) (int, error) {
	if len(w.data) == 0 {
		return 0, io.ErrUnexpectedEOF
	}
	head, body = w.some(head, body)
	n := copy(head, w.data)
	n += copy(body, w.data[n:])
	w.data = w.data[n:]
	return n, nil
}

func TestMessagesSurviveAnyCutOfTheStream(t *testing.T) {
	spec := &transport.DeviceSpec{Geometry: gpu.Geometry{Lanes: 3, LineBytes: 256, SlotBytes: 2 * heldBytes}, Busy: func() bool { return false }}
	g, in, out := spec.Geometry, make([]byte, spec.PinnedBytes()), make([]byte, spec.PinnedBytes())
	want := make([]byte, len(in))
	for lane := range g.Lanes {
		for i, length := range []int{g.SlotBytes - lane, 0, 1 + lane, heldBytes} {
			number := uint32(i + 1)
			offset, _ := g.Slot(lane, number, false)
			for at := range length {
				out[offset+at] = byte(at%251 + lane + i)
			}
			copy(want[offset:], out[offset:][:length])
			g.Inbox(out, lane).Headers[number%plan.Depth].Length.Store(uint64(length)<<8 | uint64(number))
			for _, memory := range [][]byte{out, want} {
				g.Inbox(memory, lane).Headers[number%plan.Depth].Tag.Store(0xabc00 | uint64(number))
				g.Inbox(memory, lane).Credit.Store(uint64(lane))
			}
		}
	}
	s, r, w := newSender(g, out, mirror.NewScanner(g, out)), &receiver{geometry: g, in: in}, new(trickle)
	s.relay, s.wire, r.wire = &relay{spec: spec}, w, w
	s.relay.closing.Store(true)
	var sendErr, receiveErr error
	for sendErr == nil {
		_, _, sendErr = s.turn()
	}
	for receiveErr == nil {
		_, receiveErr = r.turn(make([]byte, 100))
	}
	if !errors.Is(sendErr, errGoodbye) || !errors.Is(receiveErr, errGoodbye) || !bytes.Equal(in, want) {
		t.Errorf("the ends stopped with %v and %v, and the inbox is right: %v", sendErr, receiveErr, bytes.Equal(in, want))
	}
}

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
		r := &receiver{geometry: spec.Geometry, in: memory[:spec.PinnedBytes()]}
		r.wire = &trickle{data: data}
		var err error
		for err == nil {
			_, err = r.turn(make([]byte, 100))
		}
		if errors.Is(err, errGoodbye) && !bytes.Contains(data, []byte{frameGoodbye, 0, 0, 0}) {
			t.Error("a goodbye has come from nowhere")
		}
		if !bytes.Equal(memory[spec.PinnedBytes():], make([]byte, guardBytes)) {
			t.Error("a frame has written beyond the inbox")
		}
	})
}
