package comm

import (
	"fmt"

	"github.com/goccl/goccl/plan"
)

// signature is what the ranks of a call must agree on. Its fields are exported
// for encoding/binary.
type signature struct {
	Count  int64  // elements in the longer buffer
	Op     Op     // 0 for a call that only copies
	Detail uint64 // a hash of per-rank counts, or of a group's
	Root   int32
	Kind   callKind
	Type   DataType
	Device bool
}

// startByTransfer is the start on the GPUs of a rank that cannot tell which collective comes first.
var startByTransfer = signature{Kind: kindSend, Device: true}

// agrees reports whether two ranks may have these in the same place.
func (s signature) agrees(other signature) bool {
	if other == startByTransfer {
		s, other = other, s
	}
	return s == other || s == startByTransfer && other.Device && other.joinsGPUs()
}

func (s signature) String() string {
	if s == startByTransfer {
		return "a first Send or Recv of device memory"
	}
	if s.Kind == kindBarrier || s.Kind == kindSplit || s.Kind == kindShrink {
		return s.Kind.String()
	}
	memory := Buffer{about: about{device: s.Device}}.memory()
	what := fmt.Sprintf("%d %v in %s memory", s.Count, s.Type, memory)
	switch {
	case s.Kind == kindWarmUp:
		what = memory + " memory"
	case s.Kind == kindAllToAllV:
		what = fmt.Sprintf("%v in %s memory", s.Type, memory)
	case s.Op != 0:
		what = fmt.Sprintf("%v of %s", s.Op, what)
	}
	if s.Kind <= callKind(plan.Collectives) && s.Kind.collective().Rooted() {
		what += fmt.Sprint(", root ", s.Root)
	}
	if s.Detail != 0 {
		what += fmt.Sprintf(", with counts that hash to %08x", uint32(s.Detail))
	}
	if s.fused() {
		return fmt.Sprintf("a group of %vs(%s)", s.Kind, what)
	}
	return fmt.Sprintf("%v(%s)", s.Kind, what)
}

// bytes is the length of the longer buffer.
func (s *signature) bytes() int { return int(s.Count) * s.Type.Size() }

// mix folds a word into a hash. For a given hash, no two words give one result.
func mix(hash, word uint64) uint64 {
	x := hash + word
	x = (x ^ x>>32) * 0xd6e8feb86659fd93
	x = (x ^ x>>32) * 0xd6e8feb86659fd93
	return x ^ x>>32
}

func (s *signature) hash() uint64 {
	word := uint64(uint32(s.Root))<<32 | uint64(s.Kind)<<16 | uint64(s.Type)<<8
	if s.Device {
		word++
	}
	return mix(mix(mix(mix(1, word), uint64(s.Count)), uint64(s.Op)), s.Detail)
}

func hashCounts(counts []int) uint64 {
	hash := uint64(1)
	for _, count := range counts {
		hash = mix(hash, uint64(count))
	}
	return hash
}
