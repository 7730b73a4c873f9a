// Package engine runs plans. Host runs them on the calling goroutine, and
// Device hands them to a kernel. Each belongs to one rank, and takes one call
// at a time.
package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/spin"
	"github.com/goccl/goccl/kernels"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/ring"
	"github.com/goccl/goccl/transport"
)

// Rank is what both engines need to know of their rank.
type Rank struct {
	Self, Size int
	Chooser    *transport.Chooser
	// Pair describes the way to a peer, for the link that topic names.
	Pair  func(peer int, topic string) *transport.Pair
	Crowd spin.Crowd
	// Dials is how many links of a plan are made at once.
	Dials int
	// Summon has a peer call its engine's Summoned, whatever else it is doing.
	Summon func(ctx context.Context, peer int, device bool) error
	// Gone reports whether a peer left so long ago that all it sent has arrived.
	Gone func(peer int) bool

	// Name tells the communicator from the rank's others, and is empty for the first.
	Name string
	// JobRank returns the number that a peer has in all of them.
	JobRank func(peer int) int
	Spares  *Spares

	// Aborted ends every wait. It is never cleared. Life ends soon after it
	// is set, for the waits that do not poll.
	Aborted atomic.Bool
	Life    context.Context
	// Awaited is the peer that a call last slept for.
	Awaited atomic.Int64
	// Ahead is how many calls a convoy has begun after the one that it waits in.
	Ahead      atomic.Uint64
	Background Background

	meters meters
}

// Call is a collective apart from its buffers.
type Call struct {
	// Tag is the signature, which every message carries.
	Tag   uint64
	Type  kernels.Type
	Op    kernels.Op
	Shape plan.Shape
	// Expose has partners offer each other their buffers.
	Expose bool
}

// ErrAborted is what a call returns once Rank.Aborted is set.
var ErrAborted = errors.New("the call was aborted")

// ErrRevoked says that a peer failed while it lent us its buffers.
var ErrRevoked = errors.New("the peer has abandoned the call")

// ErrGone says that a transfer waits for a peer that has left.
var ErrGone = errors.New("the peer has left")

// LinkError is a failure on the link to a peer. It wraps transport.ErrTag if
// the peer is in another call.
type LinkError struct {
	Peer int
	Err  error
}

func (e *LinkError) Error() string { return fmt.Sprintf("link to rank %d: %v", e.Peer, e.Err) }
func (e *LinkError) Unwrap() error { return e.Err }

// Traffic describes a link. It counts the payload that this rank's steps have
// read from the peer and written to it, be it in messages or in lent buffers.
type Traffic struct {
	Peer          int
	Transport     config.Transports
	Read, Written uint64
}

// ended says why a wait must end, if it must.
func (r *Rank) ended(ctx context.Context) error {
	if r.Aborted.Load() {
		return ErrAborted
	}
	return ctx.Err()
}

// orphaned ends a transfer's wait, of the given length, for a peer that has left.
func (r *Rank) orphaned(peer int, waited time.Duration) error {
	if waited >= orphanAfter && r.Gone(peer) {
		return &LinkError{peer, ErrGone}
	}
	return nil
}

// await polls until done, for what nothing wakes us from.
func (r *Rank) await(ctx context.Context, done func() (bool, error)) error {
	for b := (spin.Backoff{Crowd: r.Crowd}); ; b.Pause() {
		if ok, err := done(); ok || err != nil {
			return err
		}
		if err := r.ended(ctx); err != nil {
			return err
		}
	}
}

// connectAll dials many peers at once, or ranks would wait for each other in a chain. Both
// ends give a pair the same turn, so the earliest that is left is always being dialled by
// both. It returns the links that were made, in the order of peers, also on failure.
func (r *Rank) connectAll[L any](ctx context.Context, peers []int, dial func(ctx context.Context, peer int) (*L, error)) ([]*L, error) {
	links := make([]*L, len(peers))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(max(2, r.Dials))
	order := ring.Identity(len(peers))
	slices.SortFunc(order, func(a, b int) int { return (r.Self+peers[a])%r.Size - (r.Self+peers[b])%r.Size })
	for _, i := range order {
		group.Go(func() (err error) {
			links[i], err = dial(ctx, peers[i])
			return err
		})
	}
	return links, group.Wait()
}

// A partner is a peer to which a channel lends, or from which it borrows. The
// relation is symmetric.
type partner struct {
	peer int
	// By plan.Buffer: those of ours that the peer uses, and the reverse.
	lends, borrows [3]bool
}

func partners(steps plan.Channel) []partner {
	var all []partner
	index := map[int]int{}
	for _, step := range steps {
		for _, o := range slices.Concat(step.Srcs, step.Dsts) {
			if o.Peer == plan.Local || !lends(step, o) {
				continue
			}
			if _, seen := index[o.Peer]; !seen {
				index[o.Peer], all = len(all), append(all, partner{peer: o.Peer})
			}
			switch p := &all[index[o.Peer]]; step.Kind {
			case plan.Lend:
				p.lends[plan.Input] = true
			case plan.Land:
				p.lends[plan.Output] = true
			default:
				p.borrows[o.Buffer] = true
			}
		}
	}
	return all
}

// lends reports whether an operand needs no message once buffers are exposed.
func lends(step plan.Step, o plan.Operand) bool {
	return step.Kind == plan.Lend || step.Kind == plan.Land || o.Buffer != plan.NoBuffer
}
