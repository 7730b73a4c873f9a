package tcp

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/internal/keys"
	"github.com/goccl/goccl/transport"
)

// stream is a link's sockets as one blocking stream of bytes, under TLS if either end
// wants that. One goroutine may read while another writes.
type stream struct {
	*striped
	secured *tls.Conn // or nil
	under   *underlay
	records *bufio.Writer // gathers small buffers into one record
}

// underlay is what TLS reads and writes. A host link replaces it after the handshake.
type underlay struct {
	net.Conn
	carrier io.ReadWriter
}

func (u *underlay) Read(b []byte) (int, error)  { return u.carrier.Read(b) }
func (u *underlay) Write(b []byte) (int, error) { return u.carrier.Write(b) }

// connect deals the pair's sockets to at most `most` streams.
func connect(ctx context.Context, p *transport.Pair, most int) ([]*stream, error) {
	bundle, err := p.TCP(ctx)
	if err != nil {
		return nil, err
	}
	sockets := len(bundle.Conns)
	streams := make([]*stream, min(most, sockets))
	for i := range streams {
		share := bundle.Conns[i*sockets/len(streams) : (i+1)*sockets/len(streams)]
		streams[i] = &stream{striped: &striped{Bundle: &transport.Bundle{Conns: share, Secret: bundle.Secret}}}
		if bundle.Secret == nil {
			continue
		}
		if err := streams[i].secure(ctx, p.Leads()); err != nil {
			return nil, errors.Join(fmt.Errorf("TLS: %w", err), bundle.Close())
		}
	}
	return streams, nil
}

func (s *stream) secure(ctx context.Context, serve bool) error {
	const name = "goccl-link"
	k, err := keys.Derive(s.Secret)
	if err != nil {
		return err
	}
	// The handshake lies within the first stripe, so closing that socket interrupts it.
	s.under = &underlay{s.Conns[0], s.striped}
	if serve {
		s.secured = tls.Server(s.under, k.Server(name))
	} else {
		s.secured = tls.Client(s.under, k.Client(name))
	}
	s.records = bufio.NewWriter(s.secured)
	return s.secured.HandshakeContext(ctx)
}

func (s *stream) Read(b []byte) (int, error) {
	if s.secured != nil {
		return s.secured.Read(b)
	}
	return s.striped.Read(b)
}

// poll returns, without having slept, when a Read may not have to wait, or after limit.
func (s *stream) poll(limit time.Duration) {
	raw, err := s.Conns[s.in.socket].(*net.TCPConn).SyscallConn()
	if err != nil || s.secured != nil { // TLS may hold bytes that the socket does not show
		return
	}
	_ = raw.Control(func(fd uintptr) { // the Read reports any failure
		watched := [...]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}
		for start := time.Now(); time.Since(start) < limit; {
			if n, _ := unix.Poll(watched[:], 0); n != 0 {
				return
			}
		}
	})
}

// WriteBuffers writes and consumes all of buffers.
func (s *stream) WriteBuffers(buffers net.Buffers) error {
	if s.secured == nil {
		return s.writeBuffers(buffers)
	}
	if _, err := buffers.WriteTo(s.records); err != nil {
		return err
	}
	return s.records.Flush()
}

// striped is the stream below TLS.
type striped struct {
	*transport.Bundle
	in, out cursor
	// The writer's.
	stripe, unwritten net.Buffers
}

func (s *striped) Read(b []byte) (int, error) {
	n, err := s.Conns[s.in.socket].Read(b[:min(len(b), s.in.room(len(s.Conns)))])
	s.in.advance(n, len(s.Conns))
	return n, err
}

func (s *striped) Write(b []byte) (int, error) {
	if err := s.writeBuffers(net.Buffers{b}); err != nil {
		return 0, err
	}
	return len(b), nil
}

// writeBuffers makes one writev for each stripe.
func (s *striped) writeBuffers(buffers net.Buffers) error {
	for len(buffers) > 0 {
		s.stripe = s.stripe[:0]
		for room := s.out.room(len(s.Conns)); room > 0 && len(buffers) > 0; {
			n := min(room, len(buffers[0]))
			s.stripe, room = append(s.stripe, buffers[0][:n]), room-n
			if buffers[0] = buffers[0][n:]; len(buffers[0]) == 0 {
				buffers = buffers[1:]
			}
		}
		s.unwritten = s.stripe
		n, err := s.unwritten.WriteTo(s.Conns[s.out.socket])
		if err != nil {
			return err
		}
		s.out.advance(int(n), len(s.Conns))
	}
	return nil
}

func (s *striped) each(do func(*net.TCPConn) error) (err error) {
	for _, conn := range s.Conns {
		err = errors.Join(err, do(conn.(*net.TCPConn)))
	}
	return err
}

func (s *striped) CloseWrite() error { return s.each((*net.TCPConn).CloseWrite) }

func (s *striped) SetDeadline(t time.Time) error {
	return s.each(func(conn *net.TCPConn) error { return conn.SetDeadline(t) })
}
