package slots

import (
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/goccl/goccl/internal/spin"
	"github.com/goccl/goccl/transport"
)

// flags are written by the sender of a direction.
type flags struct {
	revoked atomic.Uint32 // first, as in ledger
	_       [apart - 4]byte
	inside  atomic.Uint32
	_       [apart - 4]byte
}

const flagBytes = int(unsafe.Sizeof(flags{}))

// Link is the part of a transport.Mapper that lives in the two inboxes.
type Link struct {
	Queue
	signals      Queue
	ours, theirs *flags
}

// InboxBytes returns the memory that one direction needs.
func InboxBytes(slotBytes int) int {
	return flagBytes + queueBytes(transport.OfferBytes) + queueBytes(slotBytes)
}

// NewLink lays a link over two zeroed inboxes that start on a cache line. The
// peer passes them the other way round, and one of the two leads.
func NewLink(in, out []byte, slotBytes int, leads bool) Link {
	queue := func(offset, slotBytes int) Queue {
		return newQueue(in[offset:], out[offset:], slotBytes, leads)
	}
	return Link{
		signals: queue(flagBytes, transport.OfferBytes),
		Queue:   queue(flagBytes+queueBytes(transport.OfferBytes), slotBytes),
		ours:    (*flags)(unsafe.Pointer(&out[0])),
		theirs:  (*flags)(unsafe.Pointer(&in[0])),
	}
}

// Signals implements transport.Mapper.
func (l *Link) Signals() transport.Queue { return &l.signals }

// Guard implements transport.Mapper.
func (l *Link) Guard() transport.Guard { return l }

// Enter implements transport.Guard.
func (l *Link) Enter() { l.ours.inside.Store(1) }

// Leave implements transport.Guard.
func (l *Link) Leave() { spin.Publish(&l.ours.inside, 0) }

// Revoked implements transport.Guard.
func (l *Link) Revoked() bool { return l.theirs.revoked.Load() != 0 }

// Revoke implements transport.Guard.
func (l *Link) Revoke() { l.ours.revoked.Store(1) }

// PeerLeaves reports whether the peer is outside our buffers within limit.
func (l *Link) PeerLeaves(limit time.Duration) bool {
	for start := time.Now(); l.theirs.inside.Load() != 0; time.Sleep(100 * time.Microsecond) {
		if time.Since(start) > limit {
			return false
		}
	}
	return true
}
