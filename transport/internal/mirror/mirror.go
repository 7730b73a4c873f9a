// Package mirror repeats, in a peer's inbox, what a kernel has written to a stand-in
// for it. Credit thus runs from kernel to kernel, and a receiver never has to wait.
package mirror

import (
	"encoding/binary"
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/internal/spin"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
)

// The kinds of Write.
const (
	Message = iota // Index: lane; Value: tag; Length: as in gpu.Header
	Credit         // Index: lane
	Gate           // Index: gate
	Kinds
)

// Write is one thing that a kernel or its stream has done to the stand-in.
type Write struct {
	Kind, Index   uint32
	Value, Length uint64
}

const gates = len(gpu.Gates{})

// Window returns the most writes that can be on their way at once.
func Window(g gpu.Geometry) int { return 2*plan.Depth*g.Lanes + gates }

// Lines reports whether a message must be stored with StoreLines.
func (w Write) Lines() bool { return w.Length&gpu.LinesBit != 0 }

// Payload vets w, and returns where its payload lies in an inbox. Only a message has one.
func (w Write) Payload(g gpu.Geometry) (offset, bytes int, err error) {
	switch {
	case w.Kind == Gate && int(w.Index) < gates, w.Kind == Credit && int(w.Index) < g.Lanes:
		return 0, 0, nil
	case w.Kind != Message || int(w.Index) >= g.Lanes:
		return 0, 0, fmt.Errorf("a write of kind %d for index %d", w.Kind, w.Index)
	}
	offset, room := g.Slot(int(w.Index), uint32(w.Value), w.Lines())
	length := w.Length &^ gpu.LinesBit
	if length > uint64(room) {
		return 0, 0, fmt.Errorf("a message of %d bytes does not fit a slot of %d", length, room)
	}
	return offset, int(length), nil
}

// Word returns where in an inbox the Value of a message or of credit belongs.
func (w Write) Word(g gpu.Geometry) int {
	offset := unsafe.Offsetof(gpu.Inbox{}.Credit)
	if w.Kind == Message {
		offset = unsafe.Offsetof(gpu.Inbox{}.Headers) + uintptr(w.Value%plan.Depth)*unsafe.Sizeof(gpu.Header{})
	}
	return int(w.Index)*g.LaneStride() + int(offset)
}

// Apply shows a kernel a vetted write whose payload is in place. The gates follow the inbox.
func (w Write) Apply(g gpu.Geometry, in []byte) {
	if w.Kind == Gate {
		gpu.GatesAt(in[g.Bytes():])[w.Index].Or(1)
	} else {
		hostmem.As[atomic.Uint64](in[w.Word(g):])[0].Store(w.Value)
	}
}

// StoreLines copies whole words, since a kernel trusts each by its flag.
func StoreLines(dst, src []byte) {
	words := hostmem.As[atomic.Uint64](dst)
	for i := range len(src) / 8 {
		spin.Publish64(&words[i], binary.LittleEndian.Uint64(src[8*i:]))
	}
}

// Scanner finds what is new in a stand-in.
type Scanner struct {
	geometry gpu.Geometry
	out      []byte
	shipped  []uint32
	credit   []uint64
	// It looks at lane first, and at every step-th after it.
	first, step int
}

// NewScanner takes a stand-in, which its gates follow.
func NewScanner(g gpu.Geometry, out []byte) *Scanner {
	return &Scanner{g, out, make([]uint32, g.Lanes), make([]uint64, g.Lanes), 0, 1}
}

// Share returns scanner i of n, among which the lanes are dealt. A gate vouches for
// all lanes, so a gated link cannot be shared.
func (s *Scanner) Share(i, n int) *Scanner {
	share := *s
	share.first, share.step = i, n
	return &share
}

// Scan emits the new writes, in the order in which they must be applied, each with
// the place of its payload.
func (s *Scanner) Scan(emit func(w Write, offset, bytes int)) error {
	// A gate vouches for what was written before it: read first, sent last.
	var opened [gates]bool
	for i, all := 0, gpu.GatesAt(s.out[s.geometry.Bytes():]); i < gates; i++ {
		opened[i] = all[i].Load() != 0 && all[i].Swap(0) != 0
	}
	for lane := s.first; lane < s.geometry.Lanes; lane += s.step {
		if err := s.scanLane(lane, emit); err != nil {
			return err
		}
	}
	for i, open := range opened {
		if open {
			emit(Write{Kind: Gate, Index: uint32(i)}, 0, 0)
		}
	}
	return nil
}

func (s *Scanner) scanLane(lane int, emit func(w Write, offset, bytes int)) error {
	inbox := s.geometry.Inbox(s.out, lane)
	if credit := inbox.Credit.Load(); credit != s.credit[lane] {
		s.credit[lane] = credit
		emit(Write{Kind: Credit, Index: uint32(lane), Value: credit}, 0, 0)
	}
	for range plan.Depth {
		number := s.shipped[lane] + 1
		header := &inbox.Headers[number%plan.Depth]
		tag, length := header.Tag.Load(), header.Length.Load()
		if uint8(tag) != uint8(number) || uint8(length) != uint8(number) {
			break
		}
		w := Write{Message, uint32(lane), tag, length >> 8}
		offset, bytes, err := w.Payload(s.geometry)
		if err != nil || w.Lines() && !linesComplete(s.out[offset:][:bytes], number) {
			return err
		}
		emit(w, offset, bytes)
		s.shipped[lane] = number
	}
	return nil
}

// linesComplete reports whether the lines have caught up with their header.
func linesComplete(payload []byte, number uint32) bool {
	words := hostmem.As[atomic.Uint64](payload)
	for i := len(words) - 1; i >= 0; i-- {
		if uint32(words[i].Load()>>32) != gpu.LineFlag(number) {
			return false
		}
	}
	return true
}
