package transport_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"testing"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/ports"
	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/tcp"
)

// tcpVariants are the ways of a tcp link beyond one plain socket.
var tcpVariants = map[string]config.Sockets{
	"striped":           {Count: 3},
	"encrypted":         {Encrypt: true},
	"striped encrypted": {Count: 3, Encrypt: true},
}

func (c *couple) bundles(t *testing.T) *outcome[*transport.Bundle] {
	return dialBoth(t, func(rank int) (*transport.Bundle, config.Transports, error) {
		b, err := c.pairs[rank].TCP(c.ctx)
		return b, config.TCP, err
	}).uses(t, config.TCP)
}

func TestTheEndThatAsksForMorePrevails(t *testing.T) {
	for rank := range 2 {
		c := newCouple(t)
		c.pairs[rank].Sockets = config.Sockets{Count: config.MaxSockets, Encrypt: true}
		c.pairs[1-rank].Sockets.Count = 2
		ends := c.bundles(t).links
		if len(ends[0].Conns) != config.MaxSockets || ends[0].Secret == nil || !bytes.Equal(ends[0].Secret, ends[1].Secret) {
			t.Fatalf("rank %d asked, and got %d sockets, encrypted: %v", rank, len(ends[0].Conns), ends[0].Secret != nil)
		}
		for i, conn := range ends[0].Conns {
			if conn.RemoteAddr().String() != ends[1].Conns[i].LocalAddr().String() {
				t.Errorf("socket %d is not the same at both ends", i)
			}
		}
	}
}

// detour has the dialler take the leader's first address for a server of the test's,
// which serve runs with the address that was meant.
func (c *couple) detour(t *testing.T, serve func(conn net.Conn, meant string)) {
	c.pairs[0].Addrs = append([]netip.Addr{netip.MustParseAddr("127.0.0.2")}, c.pairs[0].Addrs...)
	var tasks sync.WaitGroup
	t.Cleanup(tasks.Wait)
	c.intercept = func(msg []byte) {
		var invitation struct{ Addresses []string }
		if json.Unmarshal(msg, &invitation) != nil || invitation.Addresses == nil {
			return
		}
		meant := invitation.Addresses[0]
		other := strings.Replace(meant, "127.0.0.2", "127.0.0.3", 1)
		listener, err := net.Listen("tcp", other)
		if err != nil {
			t.Error(err)
			return
		}
		copy(msg[bytes.Index(msg, []byte(meant)):], other)
		tasks.Go(func() {
			defer listener.Close()
			if conn, err := listener.Accept(); err == nil {
				defer conn.Close()
				serve(conn, meant)
			}
		})
	}
}

func TestWhatAStrangerHearsOpensNothing(t *testing.T) {
	c := newCouple(t, tcp.Transport{})
	replayed := make(chan error, 1)
	c.detour(t, func(conn net.Conn, meant string) {
		heard := make([]byte, 1024)
		n, err := conn.Read(heard)
		leader, dialErr := net.Dial("tcp", meant)
		if err = errors.Join(err, dialErr); err == nil {
			defer leader.Close()
			_, err = leader.Write(bytes.Repeat(heard[:n], 2))
			_, _ = io.Copy(io.Discard, leader) // until it hangs up
			_, _ = conn.Write(heard[:n])
		}
		replayed <- err
	})
	a, b := c.hostLinks(t, slotBytes)
	must(t, <-replayed)
	put(t, a, 1, []byte{1})
	take(t, b, a, 1, []byte{1})
}

func TestErrorListsEveryAddress(t *testing.T) {
	c := newCouple(t, tcp.Transport{})
	c.detour(t, func(conn net.Conn, _ string) { _, _ = conn.Write(make([]byte, 100)) })
	redirect := c.intercept
	c.intercept = func(msg []byte) {
		redirect(msg)
		if at := bytes.Index(msg, []byte(`"127.0.0.1:`)); at >= 0 {
			copy(msg[at:], `"127.0.0.4:`)
		}
	}
	for rank, err := range c.dialHost(t, slotBytes).errs {
		for _, want := range []string{"127.0.0.3:", "not to the peer", "127.0.0.4:", "connection refused"} {
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("rank %d: %v does not say %q", rank, err, want)
			}
		}
	}
}

func TestEncryptionHidesThePayload(t *testing.T) {
	for _, encrypt := range []bool{false, true} {
		c := newCouple(t, tcp.Transport{})
		c.pairs[0].Addrs, c.pairs[1].Sockets.Encrypt = nil, encrypt
		seen := make(chan []byte, 1)
		c.detour(t, func(conn net.Conn, meant string) {
			var wire bytes.Buffer
			if leader, err := net.Dial("tcp", meant); err == nil {
				var back sync.WaitGroup
				back.Go(func() { _, _ = io.Copy(leader, conn) })
				_, _ = io.Copy(conn, io.TeeReader(leader, &wire))
				_, _ = leader.Close(), conn.Close()
				back.Wait()
			}
			seen <- wire.Bytes()
		})
		o, msg := c.dialHost(t, slotBytes).uses(t, config.TCP), payload(1, 1000)
		put(t, o.links[0], 1, msg)
		take(t, o.links[1], o.links[0], 1, msg)
		must(t, o.close[0]())
		if wire := <-seen; len(wire) < len(msg) || bytes.Contains(wire, msg[:16]) == encrypt {
			t.Errorf("encrypted: %v, yet the wire's %d bytes say otherwise", encrypt, len(wire))
		}
	}
}

func TestManyLinksShareOnePort(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.5:0")
	must(t, err)
	port := listener.Addr().(*net.TCPAddr).Port
	connect := func(t *testing.T) *outcome[transport.Link] {
		c := newCouple(t, tcp.Transport{})
		c.pairs[0].Addrs, c.pairs[0].Sockets.Ports = []netip.Addr{netip.MustParseAddr("127.0.0.5")}, ports.Range{Low: port, High: port}
		return c.dialHost(t, slotBytes)
	}
	for _, err := range connect(t).errs {
		if want := fmt.Sprintf("every port of GOCCL_PORT_RANGE=%d-%[1]d is taken", port); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	must(t, listener.Close())
	var links sync.WaitGroup
	for range 48 {
		links.Go(func() {
			if err := errors.Join(connect(t).errs[:]...); err != nil {
				t.Error(err)
			}
		})
	}
	links.Wait()
}
