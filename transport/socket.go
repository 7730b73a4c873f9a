package transport

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/goccl/goccl/internal/config"
)

// invitation is how the leading end can be reached, and what it asks for.
type invitation struct {
	Addresses []string
	Key       linkKey
	Sockets   int
	Encrypt   bool
}

const (
	// stagger is the head start that each address gets over the next.
	stagger = 200 * time.Millisecond
	// dialLimit gives up on an address that drops packets, within attemptLimit.
	dialLimit = 10 * time.Second
)

// Bundle is the sockets of one link, in the same order at both ends.
type Bundle struct {
	Conns []net.Conn
	// Secret is set if either end wants the link encrypted. Only the two ends have it.
	Secret []byte
}

// Close closes every socket.
func (b *Bundle) Close() (err error) {
	for _, conn := range b.Conns {
		if conn != nil {
			err = errors.Join(err, conn.Close())
		}
	}
	return err
}

func newBundle(key linkKey, t terms) *Bundle {
	b := &Bundle{Conns: make([]net.Conn, t.count)}
	if t.encrypt {
		b.Secret = key.mac("secret")
	}
	return b
}

// TCP connects the pair over the first of the leader's addresses that proves to be
// the leader, with as many *net.TCPConn as either end wants.
func (p *Pair) TCP(ctx context.Context) (*Bundle, error) {
	if !p.Leads() {
		return p.dial(ctx, "tcp")
	}
	var places []place
	for _, addr := range p.Addrs {
		places = append(places, place{"tcp", addr.String(), p.Sockets.Ports})
	}
	return p.listen(ctx, places)
}

// PlainTCP is TCP with one socket, for a transport that GOCCL_ENCRYPT rules out.
func (p *Pair) PlainTCP(ctx context.Context) (*net.TCPConn, error) {
	b, err := p.single().TCP(ctx)
	if err != nil {
		return nil, err
	}
	return b.Conns[0].(*net.TCPConn), nil
}

func (p *Pair) single() *Pair {
	single := *p
	single.Sockets.Count = 1
	return &single
}

// Unix connects the pair over an abstract Unix socket, which leaves no file.
func (p *Pair) Unix(ctx context.Context) (*FileConn, error) {
	const network = "unixpacket"
	var b *Bundle
	var err error
	if p.Leads() {
		b, err = p.single().listen(ctx, []place{{network: network, host: "@goccl-link-" + rand.Text()}})
	} else {
		b, err = p.single().dial(ctx, network)
	}
	if err != nil {
		return nil, err
	}
	return &FileConn{b.Conns[0].(*net.UnixConn)}, nil
}

func (p *Pair) listen(ctx context.Context, places []place) (*Bundle, error) {
	ctx, cancel := context.WithCancel(ctx)
	r := &reception{ctx: ctx, key: random(macBytes), arrivals: make(chan arrival)}
	inv := invitation{Key: r.key, Sockets: p.Sockets.Count, Encrypt: p.Sockets.Encrypt}
	failures := []error{errors.New("no address to listen on")}
	for _, at := range places {
		d, err := r.waitAt(at)
		if err != nil {
			failures = append(failures, err)
			continue
		}
		defer r.leave(d)
		inv.Addresses = append(inv.Addresses, d.listener.Addr().String())
	}
	defer cancel() // before leaving, which waits for the handshakes
	if len(inv.Addresses) == 0 {
		return nil, errors.Join(failures...)
	}
	if err := p.tell(ctx, inv); err != nil {
		return nil, err
	}
	b := new(Bundle)
	for arrived := 0; arrived == 0 || arrived < len(b.Conns); arrived++ {
		select {
		case a := <-r.arrivals:
			if arrived == 0 {
				b = newBundle(r.key, a.terms)
			}
			if a.count != len(b.Conns) || b.Conns[a.index] != nil {
				return nil, errors.Join(fmt.Errorf("rank %d misnumbered its sockets", p.Peer), a.Close(), b.Close())
			}
			b.Conns[a.index] = a.Conn
		case <-ctx.Done():
			return nil, errors.Join(fmt.Errorf("nobody came to %v: %w", inv.Addresses, context.Cause(ctx)), b.Close())
		}
	}
	return b, nil
}

func (p *Pair) dial(ctx context.Context, network string) (*Bundle, error) {
	inv, err := p.hear[invitation](ctx)
	if err != nil {
		return nil, err
	}
	if inv.Sockets < 0 || inv.Sockets > config.MaxSockets {
		return nil, fmt.Errorf("rank %d asks for %d sockets", p.Peer, inv.Sockets)
	}
	first, err := inv.race(ctx, network)
	if err != nil {
		return nil, fmt.Errorf("no address of rank %d answered: %w", p.Peer, err)
	}
	agreed := terms{
		count:   cmp.Or(max(inv.Sockets, p.Sockets.Count), defaultSockets(first, p.Feeders)),
		encrypt: inv.Encrypt || p.Sockets.Encrypt,
	}
	b := newBundle(inv.Key, agreed)
	group, ctx := errgroup.WithContext(ctx)
	for i := range b.Conns {
		group.Go(func() (err error) {
			c := first
			if i > 0 {
				if c, err = inv.knock(ctx, network, first.RemoteAddr().String()); err != nil {
					return fmt.Errorf("socket %d of %d to %s: %w", i+1, agreed.count, first.RemoteAddr(), err)
				}
			}
			b.Conns[i] = c.Conn
			return c.keep(terms{i, agreed.count, agreed.encrypt})
		})
	}
	if err := group.Wait(); err != nil {
		return nil, errors.Join(err, b.Close())
	}
	return b, nil
}

// race returns the first address to prove itself, or why each one failed.
func (inv *invitation) race(ctx context.Context, network string) (*call, error) {
	racing, cancel := context.WithCancel(ctx)
	defer cancel()
	var attempts sync.WaitGroup
	winner := make(chan *call, 1)
	failures := make([]string, len(inv.Addresses))
	for i, address := range inv.Addresses {
		turn, endTurn := context.WithTimeout(racing, stagger)
		attempts.Go(func() {
			defer endTurn()
			c, err := inv.knock(racing, network, address)
			if err != nil {
				failures[i] = address + ": " + explain(err)
				return
			}
			select {
			case winner <- c:
				cancel()
			default:
				c.Close()
			}
		})
		if <-turn.Done(); len(winner) > 0 {
			break
		}
	}
	if attempts.Wait(); len(winner) > 0 {
		return <-winner, nil
	}
	// The list is text, so that it is not taken for a mere cancellation.
	return nil, errors.New(strings.Join(failures, ", "))
}

// explain drops the addresses that package net repeats.
func explain(err error) string {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		err = op.Err
	}
	return err.Error()
}

func (inv *invitation) knock(ctx context.Context, network, address string) (c *call, err error) {
	conn, err := (&net.Dialer{Timeout: dialLimit}).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	err = interruptibly(ctx, conn, func() (err error) {
		c, err = inv.Key.greet(conn)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("connected, but not to the peer: %s", explain(err))
	}
	return c, nil
}
