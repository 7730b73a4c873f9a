package tcp

import (
	"bufio"
	"encoding/binary"
	"io"
	"net"
	"sync/atomic"
	"time"

	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/transport/internal/mirror"
)

// A frame is a mirror.Write in three words: a kind above an index, a value, and a
// length. A message's payload follows.
const (
	frameGoodbye = mirror.Kinds
	frameBytes   = 24
)

// pollFor covers the gap between two short calls. A reader that has slept is slow to wake.
const pollFor = 200 * time.Microsecond

// A strand carries some of a device link's lanes over a stream of its own, so that
// several cores can copy for one link.
type strand struct {
	conn     *stream
	geometry gpu.Geometry
	in, out  []byte
	eager    bool // the reader has a core to poll on

	// While writing is set, the rest belongs to the goroutine that writes.
	writing atomic.Bool
	scanner *mirror.Scanner
	frames  []byte
	batch   net.Buffers
	bytes   int // of payload in batch
}

// gather replaces the batch with what is new in the strand's lanes.
func (s *strand) gather() error {
	s.frames, s.batch, s.bytes = s.frames[:0], s.batch[:0], 0
	return s.scanner.Scan(s.add)
}

func (s *strand) write() error {
	if len(s.batch) == 0 {
		return nil
	}
	return s.conn.WriteBuffers(s.batch)
}

func (s *strand) sayGoodbye() error {
	if err := s.gather(); err != nil {
		return err
	}
	s.add(mirror.Write{Kind: frameGoodbye}, 0, 0)
	return s.write()
}

func (s *strand) add(w mirror.Write, offset, bytes int) {
	start := len(s.frames)
	s.bytes += bytes
	for _, word := range [...]uint64{uint64(w.Kind)<<32 | uint64(w.Index), w.Value, w.Length} {
		s.frames = binary.LittleEndian.AppendUint64(s.frames, word)
	}
	if s.batch = append(s.batch, s.frames[start:]); bytes > 0 {
		s.batch = append(s.batch, s.out[offset:][:bytes])
	}
}

func (s *strand) read(peerLeft *atomic.Bool) error {
	if err := s.receive(bufio.NewReader(s.conn)); err != nil {
		return err
	}
	peerLeft.Store(true)
	return s.conn.CloseWrite()
}

// receive applies frames until the peer's goodbye.
func (s *strand) receive(reader *bufio.Reader) error {
	g := s.geometry
	var frame [frameBytes]byte
	lines := make([]byte, g.LineBytes)
	for {
		if s.eager && reader.Buffered() == 0 {
			s.conn.poll(pollFor)
		}
		if _, err := io.ReadFull(reader, frame[:]); err != nil {
			return err
		}
		w := mirror.Write{
			Index: binary.LittleEndian.Uint32(frame[:]), Kind: binary.LittleEndian.Uint32(frame[4:]),
			Value: binary.LittleEndian.Uint64(frame[8:]), Length: binary.LittleEndian.Uint64(frame[16:]),
		}
		if w.Kind == frameGoodbye {
			return nil
		}
		offset, bytes, err := w.Payload(g)
		if err != nil {
			return err
		}
		if !w.Lines() {
			_, err = io.ReadFull(reader, s.in[offset:][:bytes])
		} else if _, err = io.ReadFull(reader, lines[:bytes]); err == nil {
			mirror.StoreLines(s.in[offset:], lines[:bytes])
		}
		if err != nil {
			return err
		}
		w.Apply(g, s.in)
	}
}
