// Package transport defines the links between two ranks, and picks for each
// pair the first transport that proves to work. Transports know no collective.
package transport

import (
	"context"
	"errors"
	"time"

	"github.com/goccl/goccl/internal/config"
)

// Transport makes links. Both ends call the same method at about the same
// time; if one fails, the other's context ends.
type Transport interface {
	Kind() config.Transports
	// Host returns a link for messages of up to slotBytes in host memory.
	Host(ctx context.Context, p *Pair, slotBytes int) (Link, error)
	// Device returns a link that kernels use.
	Device(ctx context.Context, p *Pair, spec *DeviceSpec) (*DeviceLink, error)
}

// Optional is a Transport that a rank may lack. Pairs then pass over it without a word.
type Optional interface {
	// Absent says why this rank lacks the transport, or "".
	Absent() string
}

// ErrTag says that the next message was sent under another tag.
var ErrTag = errors.New("the message belongs to another call")

// Event is what a rank may wait for on a queue.
type Event uint8

// The events.
const (
	Message Event = iota
	Room
)

// Queue carries ordered messages both ways, and holds at least plan.Depth in
// each direction. It belongs to one goroutine at a time. Only Sleep blocks.
type Queue interface {
	// Reserve returns room for the next message, of n > 0 bytes, or nil if
	// there is none yet.
	Reserve(n int) ([]byte, error)
	// Commit sends the reserved message.
	Commit(tag uint64) error
	// Peek returns the next message, which has n bytes, or nil if it has not
	// arrived. It never returns one that was sent under another tag.
	Peek(tag uint64, n int) ([]byte, error)
	// Release frees the message that Peek returned.
	Release()
	// Sleep returns when the event may have happened, or after limit.
	Sleep(e Event, limit time.Duration)
}

// Link is a Queue to a peer. It may also be a Mapper or a Stream.
type Link interface {
	Queue
	// Close leaves flushed messages readable by the peer, provided that we have
	// received all of the peer's.
	Close() error
}

// Stream is a link through the operating system, which moves a message only
// while its owner keeps calling.
type Stream interface {
	// Send is Reserve, copy and Commit, without the copy where it can be.
	Send(tag uint64, msg []byte) (bool, error)
	// Receive is Peek, copy and Release, without the copy. It must be called
	// with the same msg until it returns true.
	Receive(tag uint64, msg []byte) (bool, error)
	// Flush pushes committed messages on, and reports whether all have left.
	Flush() (bool, error)
}

// Holder is a Stream that can send several messages in one system call.
type Holder interface {
	// Hold lets short messages gather until the next Flush.
	Hold()
}

// Direct is a Stream whose NIC can reach the caller's own buffers. Where it cannot,
// it copies: neither end needs to know which. A call must end with a Flush that
// returns true, or with Withdraw.
type Direct interface {
	// Lend is Send for a message that stays as it is until the peer has received it.
	Lend(tag uint64, msg []byte) (bool, error)
	// Expose lets the messages that the peer aims under tag land in dst, at any time
	// until they are received. No earlier message may have had that tag.
	Expose(tag uint64, dst []byte)
	// Aim says that the peer will receive the next message at this offset of the
	// buffer that it has exposed.
	Aim(offset int)
	// Withdraw ends the link. When it returns, no NIC will touch our buffers again.
	Withdraw()
}

// OfferBytes is the size of a Mapper's offer.
const OfferBytes = 48

// Mapper is a link whose ends can lend each other their buffers.
type Mapper interface {
	// Signals is a second queue, for offers and for word that a loan is over.
	Signals() Queue
	// Guard protects loans from a failure at either end.
	Guard() Guard
	// Offer describes to the peer those of our buffers that it can reach.
	// Either may be nil.
	Offer(offer, src, dst []byte) (srcLent, dstLent bool, err error)
	// Accept returns the buffers that the peer has offered; each may be nil.
	Accept(offer []byte) (src, dst []byte, err error)
	// Settle ends our loan after the peer has given it back, and says whether
	// the peer saw our memory throughout.
	Settle() error
	// Reclaim ends our loan after Guard().Revoke. When it returns, the peer
	// will never write dst again.
	Reclaim(dst []byte) error
}

// Guard is a pair of flags in each direction. Either a lender that revokes
// sees that the borrower is inside, or the borrower sees the revocation.
type Guard interface {
	// Enter comes before the first use of the peer's buffers, and must be
	// followed by Revoked. Leave comes after the last use.
	Enter()
	Leave()
	// Revoked reports whether the peer has failed and taken its buffers back.
	// What was read from them is valid only if this is false afterwards.
	Revoked() bool
	// Revoke is final.
	Revoke()
}
