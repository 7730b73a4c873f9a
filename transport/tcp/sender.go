package tcp

import (
	"encoding/binary"
	"sync/atomic"
	"time"

	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/transport/internal/mirror"
)

// A frame is a mirror.Write in three words: a kind above an index, a value, and a
// length. A message's payload follows.
const (
	frameGoodbye = mirror.Kinds
	frameBytes   = 24
)

// creditDelay is how long credit that the peer hardly needs yet waits for a message to travel with.
const creditDelay = 50 * time.Microsecond

// A sender ships what a kernel writes to some of a link's lanes.
type sender struct {
	flow
	// wakes counts the launches that use the lanes. The first `served` have ended, and are shipped.
	wakes  atomic.Uint64
	served uint64

	scanner *mirror.Scanner
	out     []byte
	// By lane: the credit that is in the batch or has left, and that which has left.
	credit, told []uint32

	// The batch is frames, with short payloads among them, and long payloads that belong in between.
	frames   []byte
	payloads []payload
	due      bool      // it has more than credit that can wait
	since    time.Time // of such credit
	last     bool      // it ends with a goodbye
	// How much of it has left: of frames, and whole payloads.
	framesSent, payloadsSent int
}

type payload struct {
	after int // so many bytes of frames
	rest  []byte
}

func newSender(g gpu.Geometry, out []byte, scanner *mirror.Scanner) *sender {
	return &sender{scanner: scanner, out: out, credit: make([]uint32, g.Lanes), told: make([]uint32, g.Lanes)}
}

// turn reports whether anything has left, and whether the sender needs more turns.
func (s *sender) turn() (moved, busy bool, err error) {
	wakes, closing := s.wakes.Load(), s.relay.closing.Load()
	if wakes == s.served && len(s.frames) == 0 && !closing {
		return false, false, nil
	}
	if !s.due {
		// Read before the scan: what was written until then is shipped.
		if !s.relay.spec.Busy() {
			s.served = wakes
		}
		if err := s.scanner.Scan(s.add); err != nil {
			return false, false, err
		}
		if s.last = closing; closing {
			s.add(mirror.Write{Kind: frameGoodbye}, 0, 0)
		}
		s.due = s.due || len(s.frames) > 0 && time.Since(s.since) > creditDelay
	}
	if s.due {
		moved, err = s.send()
	}
	return moved, true, err
}

func (s *sender) add(w mirror.Write, offset, bytes int) {
	if w.Kind != mirror.Credit {
		s.due = true
	} else if s.credit[w.Index] = uint32(w.Value); uint32(w.Value)-s.told[w.Index] >= plan.Depth/2 {
		s.due = true
	} else if len(s.frames) == 0 {
		s.since = time.Now()
	}
	for _, word := range [...]uint64{uint64(w.Kind)<<32 | uint64(w.Index), w.Value, w.Length} {
		s.frames = binary.LittleEndian.AppendUint64(s.frames, word)
	}
	if data := s.out[offset:][:bytes]; len(s.frames)+bytes <= heldBytes {
		s.frames = append(s.frames, data...)
	} else if bytes > 0 {
		s.payloads = append(s.payloads, payload{len(s.frames), data})
	}
}

// send makes one system call, so that the pump's other flows get their turns.
func (s *sender) send() (moved bool, _ error) {
	next := &payload{after: len(s.frames)}
	if s.payloadsSent < len(s.payloads) {
		next = &s.payloads[s.payloadsSent]
	}
	head := s.frames[s.framesSent:next.after]
	n, err := s.wire.send(head, next.rest)
	s.framesSent += min(n, len(head))
	if _, next.rest = skip(head, next.rest, n); len(next.rest) == 0 {
		s.payloadsSent = min(s.payloadsSent+1, len(s.payloads))
	}
	if err != nil || s.framesSent < len(s.frames) || s.payloadsSent < len(s.payloads) {
		return n > 0, err
	}
	if s.last {
		return true, errGoodbye
	}
	s.frames, s.payloads, s.framesSent, s.payloadsSent, s.due = s.frames[:0], s.payloads[:0], 0, 0, false
	copy(s.told, s.credit)
	return true, nil
}
