package transport

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"time"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/spin"
)

// Post delivers set-up messages between ranks, in order within a topic.
type Post interface {
	Send(ctx context.Context, peer int, topic string, msg []byte) error
	Recv(ctx context.Context, peer int, topic string) ([]byte, error)
}

// Pair is one end's view of two ranks that want a link.
type Pair struct {
	Rank, Peer int
	// These are hints, on which both ends agree: they say what is worth trying.
	SameHost, SameProcess bool
	// Addrs are where the peer may reach us.
	Addrs []netip.Addr
	// Sockets is what this end asks of TCP. The end that asks for more prevails.
	Sockets config.Sockets
	// Owner is our rank in the whole job, whose links share goroutines.
	Owner int
	// Cores and Threads are this rank's shares of the machine's cores and of GOMAXPROCS.
	Cores, Threads int
	// Feeders is how many sockets this end can feed side by side, if more than one.
	Feeders int
	Post    Post
	// Topic is the same at both ends, and differs from link to link.
	Topic string
	// Forsaken, if set, reports whether the link's user has failed, so that no peer needs what it has sent.
	Forsaken func() bool
}

// Linger bounds the wait of a closing link for its last messages to arrive. While the
// peer may need them, that outlasts a pause that the job survives.
func (p *Pair) Linger() time.Duration {
	if p.Forsaken != nil && p.Forsaken() {
		return 20 * time.Millisecond
	}
	return 15 * time.Second
}

// Leads reports whether this is the end that listens.
func (p *Pair) Leads() bool { return p.Rank < p.Peer }

// within returns p for a conversation of its own.
func (p *Pair) within(topic string) *Pair {
	inner := *p
	inner.Topic += "/" + topic
	return &inner
}

func (p *Pair) tell[T any](ctx context.Context, value T) error {
	msg, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return p.Post.Send(ctx, p.Peer, p.Topic, msg)
}

func (p *Pair) hear[T any](ctx context.Context) (T, error) {
	var value T
	msg, err := p.Post.Recv(ctx, p.Peer, p.Topic)
	if err != nil {
		return value, err
	}
	if err := json.Unmarshal(msg, &value); err != nil {
		return value, fmt.Errorf("set-up message from rank %d: %w", p.Peer, err)
	}
	return value, nil
}

// Swap sends a value to the peer and returns the peer's.
func (p *Pair) Swap[T any](ctx context.Context, ours T) (T, error) {
	if err := p.tell(ctx, ours); err != nil {
		return ours, err
	}
	return p.hear[T](ctx)
}

// Crowd says whom a rank's relays share their cores with, if so many poll beside the caller.
func (p *Pair) Crowd(pollers int) spin.Crowd {
	return spin.Crowd{Threads: pollers >= p.Cores, Goroutines: pollers >= p.Threads}
}
