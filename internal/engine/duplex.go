package engine

import (
	"context"
	"fmt"
	"sync"
	"time"
)

// Transfers have links of their own, one for each direction of a pair. A message
// that waits for its Recv then blocks no collective, and the two directions
// need not keep step.

// orphanAfter is how long a transfer waits before it asks whether its peer has left.
const orphanAfter = 200 * time.Millisecond

// Directions, from our side.
const (
	inbound = iota
	outbound
)

// Transfer is one end of a Send and its Recv.
type Transfer struct {
	// Peer is ourselves for a copy, which has both buffers.
	Peer int
	Send bool
	Call
}

func (t *Transfer) direction() int {
	if t.Send {
		return outbound
	}
	return inbound
}

type duplex[L any] struct {
	links [2]*L // by direction
	err   error
	ready chan struct{}
}

// duplexes connect in the background, at both ends. The peer may be anywhere in
// its program, for instance waiting for a third rank that waits for us.
type duplexes[L any] struct {
	rank   *Rank
	device bool
	dial   func(ctx context.Context, peer, direction int, topic string) (*L, error)

	mu     sync.Mutex
	byPeer map[int]*duplex[L] // nil once closed
}

func (d *duplexes[L]) init(r *Rank, device bool, dial func(context.Context, int, int, string) (*L, error)) {
	d.rank, d.device, d.dial, d.byPeer = r, device, dial, map[int]*duplex[L]{}
}

// start begins connecting to a peer, unless that has been done. Any goroutine may call it.
func (d *duplexes[L]) start(peer int, summon bool) *duplex[L] {
	d.mu.Lock()
	defer d.mu.Unlock()
	if x := d.byPeer[peer]; x != nil || d.byPeer == nil {
		return x
	}
	x := &duplex[L]{ready: make(chan struct{})}
	d.byPeer[peer] = x
	go func() {
		defer close(x.ready)
		if summon {
			if err := d.rank.Summon(d.rank.Life, peer, d.device); err != nil {
				x.err = &LinkError{peer, err}
				return
			}
		}
		var links []*L
		links, x.err = d.rank.connectAll(d.rank.Life, []int{inbound: peer, outbound: d.rank.Self}, func(ctx context.Context, sender int) (*L, error) {
			direction := inbound
			if sender != peer {
				direction = outbound
			}
			return d.dial(ctx, peer, direction, fmt.Sprint("from/", sender))
		})
		copy(x.links[:], links)
	}()
	return x
}

// await returns a peer's links by direction.
func (d *duplexes[L]) await(ctx context.Context, peer int) ([2]*L, error) {
	x := d.start(peer, true)
	if x == nil {
		return [2]*L{}, ErrAborted
	}
	for {
		select {
		case <-x.ready:
			return x.links, x.err
		case <-ctx.Done():
			return [2]*L{}, ctx.Err()
		case <-time.After(orphanAfter):
			if err := d.rank.orphaned(peer, orphanAfter); err != nil {
				return [2]*L{}, err
			}
		}
	}
}

// close hands over every link that was made. The rank's Life must have ended.
func (d *duplexes[L]) close() []*L {
	d.mu.Lock()
	byPeer := d.byPeer
	d.byPeer = nil
	d.mu.Unlock()
	var all []*L
	for _, x := range byPeer {
		<-x.ready
		for _, link := range x.links {
			if link != nil {
				all = append(all, link)
			}
		}
	}
	return all
}
