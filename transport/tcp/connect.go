package tcp

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/internal/keys"
	"github.com/goccl/goccl/transport"
)

// connect deals the pair's sockets to at most `most` wires, under TLS if either end wants that.
func connect(ctx context.Context, p *transport.Pair, most int) ([]wire, error) {
	bundle, err := p.TCP(ctx)
	if err != nil {
		return nil, err
	}
	defer bundle.Close() // the wires have duplicates
	sockets := len(bundle.Conns)
	var wires []wire
	for i, count := 0, min(most, sockets); i < count && err == nil; i++ {
		conns, plain := bundle.Conns[i*sockets/count:(i+1)*sockets/count], new(plainWire)
		wires = append(wires, plain)
		if err = plain.duplicate(conns); err == nil && bundle.Secret != nil {
			sealed := &sealedWire{plainWire: plain}
			wires[i], err = sealed, sealed.shakeHands(ctx, conns[0], bundle.Secret, p.Leads())
		}
	}
	if err == nil {
		return wires, nil
	}
	for _, w := range wires {
		err = errors.Join(err, w.close())
	}
	return nil, err
}

// duplicate takes the sockets from Go's poller, which every packet would otherwise wake.
func (w *plainWire) duplicate(conns []net.Conn) error {
	for _, conn := range conns {
		raw, err := conn.(*net.TCPConn).SyscallConn()
		if err != nil {
			return err
		}
		var fd int
		var dupErr error
		err = raw.Control(func(old uintptr) { fd, dupErr = unix.FcntlInt(old, unix.F_DUPFD_CLOEXEC, 0) })
		if err = errors.Join(err, dupErr); err != nil {
			return err
		}
		w.fds = append(w.fds, fd)
	}
	return nil
}

// underlay is what TLS reads and writes: a socket during the handshake, and then the wire.
type underlay struct {
	net.Conn
	carrier io.ReadWriter
}

func (u *underlay) Read(b []byte) (int, error)  { return u.carrier.Read(b) }
func (u *underlay) Write(b []byte) (int, error) { return u.carrier.Write(b) }

// counted is a wire's first socket, within whose first stripe the handshake lies.
type counted struct {
	net.Conn
	wire *plainWire
}

func (c counted) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b[:min(len(b), c.wire.in.room(len(c.wire.fds)))])
	c.wire.in.advance(n, len(c.wire.fds))
	return n, err
}

func (c counted) Write(b []byte) (int, error) {
	n, err := c.Conn.Write(b)
	c.wire.out.advance(n, len(c.wire.fds))
	return n, err
}

func (w *sealedWire) shakeHands(ctx context.Context, first net.Conn, secret []byte, serve bool) error {
	const name = "goccl-link"
	k, err := keys.Derive(secret)
	if err != nil {
		return err
	}
	under := &underlay{first, counted{first, w.plainWire}}
	if serve {
		w.secured = tls.Server(under, k.Server(name))
	} else {
		w.secured = tls.Client(under, k.Client(name))
	}
	if err := w.secured.HandshakeContext(ctx); err != nil {
		return fmt.Errorf("TLS: %w", err)
	}
	under.carrier = w
	return nil
}
