package transport

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"
)

// invitation is how the leading end can be reached. It travels over the
// control plane, so the two random words prove job and rank, once.
type invitation struct {
	Addresses    []string
	Knock, Reply string
}

// stagger is the head start that each address gets over the next.
const stagger = 200 * time.Millisecond

// TCP connects the pair over the first of the leader's addresses that answers.
func (p *Pair) TCP(ctx context.Context) (*net.TCPConn, error) {
	var addresses []string
	for _, addr := range p.Addrs {
		addresses = append(addresses, netip.AddrPortFrom(addr, 0).String())
	}
	conn, err := p.socket(ctx, "tcp", addresses)
	if err != nil {
		return nil, err
	}
	return conn.(*net.TCPConn), nil
}

// Unix connects the pair over an abstract Unix socket, which leaves no file.
func (p *Pair) Unix(ctx context.Context) (*FileConn, error) {
	conn, err := p.socket(ctx, "unixpacket", []string{"@goccl-link-" + rand.Text()})
	if err != nil {
		return nil, err
	}
	return &FileConn{conn.(*net.UnixConn)}, nil
}

func (p *Pair) socket(ctx context.Context, network string, addresses []string) (net.Conn, error) {
	// Whatever is started below ends with this function.
	var tasks sync.WaitGroup
	defer tasks.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	r := race{ctx: ctx, tasks: &tasks, network: network, winner: make(chan net.Conn)}
	if p.Leads() {
		return r.listen(p, addresses)
	}
	inv, err := hear[invitation](ctx, p)
	if err != nil {
		return nil, err
	}
	return r.dial(inv)
}

// race runs handshakes side by side, so that a stranger or a dead address
// delays nothing.
type race struct {
	ctx     context.Context
	tasks   *sync.WaitGroup
	network string
	winner  chan net.Conn
}

func (r *race) listen(p *Pair, addresses []string) (net.Conn, error) {
	inv := invitation{Knock: rand.Text(), Reply: rand.Text()}
	failures := []error{errors.New("no address to listen on")}
	for _, address := range addresses {
		listener, err := new(net.ListenConfig).Listen(r.ctx, r.network, address)
		if err != nil {
			failures = append(failures, err)
			continue
		}
		defer listener.Close()
		inv.Addresses = append(inv.Addresses, listener.Addr().String())
		r.tasks.Go(func() { r.accept(listener, inv.Knock) })
	}
	if len(inv.Addresses) == 0 {
		return nil, errors.Join(failures...)
	}
	if err := tell(r.ctx, p, inv); err != nil {
		return nil, err
	}
	select {
	case conn := <-r.winner:
		if _, err := io.WriteString(conn, inv.Reply); err != nil {
			conn.Close()
			return nil, err
		}
		return conn, nil
	case <-r.ctx.Done():
		return nil, fmt.Errorf("nobody came to %v: %w", inv.Addresses, context.Cause(r.ctx))
	}
}

func (r *race) accept(listener net.Listener, knock string) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		r.tasks.Go(func() { _ = r.finish(conn, knock) }) // a stranger is just dropped
	}
}

func (r *race) dial(inv invitation) (net.Conn, error) {
	failed := make(chan error, len(inv.Addresses))
	next := time.NewTimer(0)
	defer next.Stop()
	var failures []error
	for started := 0; len(failures) < len(inv.Addresses); {
		select {
		case conn := <-r.winner:
			return conn, nil
		case err := <-failed:
			failures = append(failures, err)
			next.Reset(0)
		case <-next.C:
			if started < len(inv.Addresses) {
				address := inv.Addresses[started]
				r.tasks.Go(func() {
					if err := r.knock(address, inv); err != nil {
						failed <- fmt.Errorf("%s: %w", address, err)
					}
				})
				started++
				next.Reset(stagger)
			}
		}
	}
	return nil, errors.Join(append(failures, errors.New("no address of the peer answered"))...)
}

func (r *race) knock(address string, inv invitation) error {
	conn, err := new(net.Dialer).DialContext(r.ctx, r.network, address)
	if err != nil {
		return err
	}
	if _, err := io.WriteString(conn, inv.Knock); err != nil {
		conn.Close()
		return err
	}
	return r.finish(conn, inv.Reply)
}

// finish hands conn over as the winner if it says the word, or else closes it.
func (r *race) finish(conn net.Conn, word string) error {
	stop := context.AfterFunc(r.ctx, func() { conn.Close() })
	heard := make([]byte, len(word))
	_, err := io.ReadFull(conn, heard)
	if stop() && err == nil {
		if subtle.ConstantTimeCompare(heard, []byte(word)) != 1 {
			err = errors.New("answered by a stranger")
		} else {
			select {
			case r.winner <- conn:
				return nil
			case <-r.ctx.Done():
			}
		}
	}
	conn.Close()
	return errors.Join(context.Cause(r.ctx), err)
}
