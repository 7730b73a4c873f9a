package comm

import (
	"encoding/binary"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/goccl/goccl/internal/spin"
)

// run is a series of equal calls, which lasts until the next run starts.
type run struct {
	First     uint64
	Signature signature
}

// keptRuns exceeds the calls that a stream queues before it blocks.
const keptRuns = 2048

// history is a rank's latest calls, numbered from 1. The calling goroutine
// writes it; peers ask for it when they have waited long.
type history struct {
	calls  atomic.Uint64
	latest signature

	mu   sync.Mutex
	runs []run // a ring, once it has keptRuns
	next int   // runs ever started
}

func (h *history) add(sig *signature) uint64 {
	seq := h.calls.Load() + 1
	if *sig != h.latest {
		h.latest = *sig
		h.mu.Lock()
		if h.next < keptRuns {
			h.runs = append(h.runs, run{})
		}
		h.runs[h.next%keptRuns] = run{seq, *sig}
		h.next++
		h.mu.Unlock()
	}
	spin.Publish64(&h.calls, seq)
	return seq
}

// record is a copy of the end of a history.
type record struct {
	calls uint64
	runs  []run // oldest first
}

// since returns the calls after the given one, as far as they are kept.
func (h *history) since(seq uint64) record {
	r := record{calls: h.calls.Load()}
	h.mu.Lock()
	defer h.mu.Unlock()
	for i := h.next - 1; i >= max(0, h.next-keptRuns); i-- {
		if r.runs = append(r.runs, h.runs[i%keptRuns]); h.runs[i%keptRuns].First <= seq+1 {
			break
		}
	}
	slices.Reverse(r.runs)
	return r
}

const questionBytes = 8

func question(since uint64) []byte { return binary.LittleEndian.AppendUint64(nil, since) }

func (h *history) answer(question []byte) []byte {
	if len(question) != questionBytes {
		return nil
	}
	r := h.since(binary.LittleEndian.Uint64(question))
	reply, _ := binary.Append(binary.LittleEndian.AppendUint64(nil, r.calls), binary.LittleEndian, r.runs) // fixed-size values cannot fail
	return reply
}

func parseRecord(reply []byte) (record, error) {
	if len(reply) < 8 {
		return record{}, fmt.Errorf("a history of %d bytes", len(reply))
	}
	r := record{calls: binary.LittleEndian.Uint64(reply), runs: make([]run, (len(reply)-8)/binary.Size(run{}))}
	_, err := binary.Decode(reply[8:], binary.LittleEndian, r.runs)
	return r, err
}

// firstDifference finds the first call that both records hold and that differs.
func firstDifference(a, b record) (seq uint64, x, y signature, found bool) {
	for len(a.runs) > 0 && len(b.runs) > 0 {
		seq = max(a.runs[0].First, b.runs[0].First)
		switch x, y = a.runs[0].Signature, b.runs[0].Signature; {
		case len(a.runs) > 1 && a.runs[1].First <= seq:
			a.runs = a.runs[1:]
		case len(b.runs) > 1 && b.runs[1].First <= seq:
			b.runs = b.runs[1:]
		case seq > min(a.calls, b.calls):
			return 0, x, y, false
		case !x.agrees(y):
			return seq, x, y, true
		case len(b.runs) == 1 || len(a.runs) > 1 && a.runs[1].First < b.runs[1].First:
			a.runs = a.runs[1:]
		default:
			b.runs = b.runs[1:]
		}
	}
	return 0, x, y, false
}
