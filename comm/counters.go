package comm

import (
	"cmp"
	"slices"
	"sync/atomic"
	"time"

	"github.com/goccl/goccl/internal/spin"
)

// Counters is what one rank has done through one communicator. No count ever falls.
type Counters struct {
	Calls []CallCounter // of the kinds that have been called
	Links []LinkCounter // by peer
}

// CallCounter counts the calls of one kind that have begun, on one kind of memory.
// Each call of a group counts. One that was refused does not, nor does the replay of a CUDA graph.
type CallCounter struct {
	Name   string // such as "AllReduce" or "Recv"
	Device bool
	Calls  uint64
	Bytes  uint64 // in the longer of each call's buffers
}

// LinkCounter counts the payload that this rank has read from a peer and written
// to it, over one transport. A message counts at both ends. Where a rank works
// directly on its peer's buffer, only that rank counts.
type LinkCounter struct {
	Peer          int
	Transport     string // "p2p", "shm", "ib" or "tcp"
	Device        bool
	Read, Written uint64 // bytes
}

// Counters may be called from any goroutine at any time: during a call, after a
// failure and after Close. It waits for no call. Links for device memory count
// the kernels that have ended.
func (c *Comm) Counters() (counters Counters) {
	if c == nil || c.size == 0 {
		return counters
	}
	if device := c.gpu.engine.Load(); device != nil {
		device.ReadMeters(meterLimit)
	}
	for memory, device := range []bool{false, true} {
		for kind := range kindEnd {
			if t := &c.tally.kinds[memory][kind]; t.calls.Load() > 0 {
				counters.Calls = append(counters.Calls, CallCounter{kind.String(), device, t.calls.Load(), t.bytes.Load()})
			}
		}
		var links []LinkCounter
		for _, t := range c.engines.Metered(device) {
			links = append(links, LinkCounter{t.Peer, t.Transport.String(), device, t.Read, t.Written})
		}
		counters.Links = append(counters.Links, sumByTransport(links)...)
	}
	slices.SortStableFunc(counters.Links, func(a, b LinkCounter) int { return cmp.Compare(a.Peer, b.Peer) })
	return counters
}

// meterLimit is how long a GPU may take to hand over its counts. Earlier ones then stand in.
const meterLimit = 500 * time.Millisecond

// sumByTransport adds up the links that a pair has over one transport.
func sumByTransport(links []LinkCounter) (sums []LinkCounter) {
	order := func(a, b LinkCounter) int {
		return cmp.Or(cmp.Compare(a.Peer, b.Peer), cmp.Compare(a.Transport, b.Transport))
	}
	slices.SortFunc(links, order)
	for _, link := range links {
		if last := len(sums) - 1; last >= 0 && order(sums[last], link) == 0 {
			sums[last].Read += link.Read
			sums[last].Written += link.Written
		} else {
			sums = append(sums, link)
		}
	}
	return sums
}

// tally is written by the goroutine that holds the communicator, with plain
// stores where those are safe, and read by any.
type tally struct {
	kinds [2][kindEnd]struct{ calls, bytes atomic.Uint64 } // for host and device memory
	// The history has only collectives. This ring has the latest Sends and Recvs.
	transfers atomic.Uint64
	recent    [16]struct{ after, count, what atomic.Uint64 }
}

func bump(word *atomic.Uint64, by uint64) { spin.Publish64(word, word.Load()+by) }

// count takes a call that has been vetted.
func (t *tally) count(k *Call, sig *signature) {
	kinds := &t.kinds[0]
	if sig.Device {
		kinds = &t.kinds[1]
	}
	bump(&kinds[k.kind].calls, 1)
	bump(&kinds[k.kind].bytes, uint64(max(k.dst.size(), k.src.size())))
}

func (c *Comm) countBatch(b *batch) {
	t := &c.tally
	for i := range b.calls {
		k, sig := &b.calls[i], &b.sigs[i]
		if t.count(k, sig); !k.kind.twoSided() {
			continue
		}
		what := uint64(k.rank)<<32 | uint64(k.kind)<<16 | uint64(sig.Type)<<8
		if sig.Device {
			what++
		}
		entry := &t.recent[t.transfers.Load()%uint64(len(t.recent))]
		spin.Publish64(&entry.after, c.history.calls.Load())
		spin.Publish64(&entry.count, uint64(sig.Count))
		spin.Publish64(&entry.what, what)
		bump(&t.transfers, 1)
	}
}
