package transport_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/shm"
	"github.com/goccl/goccl/transport/tcp"
)

func TestChooserTakesTheBestThatApplies(t *testing.T) {
	for _, test := range []struct {
		sameHost, sameProcess bool
		want                  config.Transports
		via                   string
	}{
		{true, true, config.P2P, "via P2P"},
		{true, false, config.SHM, "via SHM"},
		{false, false, config.TCP, "via NET/Socket"},
	} {
		c := newCouple(t, allTransports()...)
		for _, p := range c.pairs {
			p.SameHost, p.SameProcess = test.sameHost, test.sameProcess
		}
		c.dialHost(t, slotBytes).uses(t, test.want)
		if len(c.lines(test.via)) != 2 || c.lines("WARN") != nil {
			t.Errorf("want %q at each end and no warning, got\n%s", test.via, &c.log)
		}
	}
}

// faulty is shm, as a fault changes it at one end.
type faulty struct {
	shm.Transport
	fault func(context.Context, *transport.Pair) (transport.Link, error)
}

func (f faulty) Host(ctx context.Context, p *transport.Pair, _ int) (transport.Link, error) {
	return f.fault(ctx, p)
}

// garbling damages what it receives.
type garbling struct{ transport.Link }

func (g garbling) Peek(tag uint64, n int) ([]byte, error) {
	msg, err := g.Link.Peek(tag, n)
	if msg != nil {
		msg[n-1] ^= 1
	}
	return msg, err
}

var faults = map[string]faulty{
	"no sockets": {fault: func(context.Context, *transport.Pair) (transport.Link, error) {
		return nil, errors.New("no sockets")
	}},
	// The peer sees its socket close before it hears why.
	"no memory": {fault: func(ctx context.Context, p *transport.Pair) (transport.Link, error) {
		conn, err := p.Unix(ctx)
		if err == nil {
			err = conn.Close()
		}
		time.Sleep(20 * time.Millisecond)
		return nil, errors.Join(errors.New("no memory"), err)
	}},
	"did not arrive intact": {fault: func(ctx context.Context, p *transport.Pair) (transport.Link, error) {
		link, err := shm.Transport{}.Host(ctx, p, slotBytes)
		return garbling{link}, err
	}},
}

func TestFaultAtOneEndFallsBackWithOneWarning(t *testing.T) {
	for cause, fault := range faults {
		for rank := range 2 {
			t.Run(fmt.Sprint(cause, " on rank ", rank), func(t *testing.T) {
				before := mappings(t)
				c := newCouple(t, shm.Transport{}, tcp.Transport{})
				c.choosers[rank].Transports = []transport.Transport{fault, tcp.Transport{}}
				o := c.dialHost(t, slotBytes).uses(t, config.TCP)
				if warnings := c.lines("WARN"); len(warnings) != 1 || strings.Count(warnings[0], cause) != 1 {
					t.Errorf("want one warning that gives the cause once, got %q", warnings)
				}
				put(t, o.links[0], 1, []byte{1})
				take(t, o.links[1], o.links[0], 1, []byte{1})
				if kept := mappings(t) - before; kept != 0 {
					t.Errorf("the failed attempt left %d mappings", kept)
				}
			})
		}
	}
}

func TestBanAtOneEndBindsBoth(t *testing.T) {
	for rank := range 2 {
		c := newCouple(t, allTransports()...)
		c.choosers[rank].Config = parse(t, "NCCL_P2P_DISABLE", "1")
		if c.dialHost(t, slotBytes).uses(t, config.SHM); c.lines("WARN") != nil {
			t.Errorf("a ban drew a warning:\n%s", &c.log)
		}
	}
}

func TestErrorGivesEveryTransportsReason(t *testing.T) {
	c := newCouple(t, allTransports()...)
	c.pairs[0].SameProcess, c.pairs[1].SameProcess = false, false
	c.choosers[0].Config = parse(t, "GOCCL_TRANSPORT", "p2p,shm")
	c.choosers[1].Transports = allTransports()
	c.choosers[1].Transports[1] = faults["no memory"]
	for rank, err := range c.dialHost(t, slotBytes).errs {
		for _, want := range []string{"p2p: it carries host memory only within a process", "no memory", "tcp: ruled out by GOCCL_TRANSPORT"} {
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("rank %d: %v does not say %q", rank, err, want)
			}
		}
	}
}

func TestWaitForAnAbsentPeerEnds(t *testing.T) {
	conform(t, func(t *testing.T, c *couple) {
		for rank, p := range c.pairs {
			ctx, cancel := context.WithTimeout(c.ctx, 10*time.Millisecond)
			p.Topic = fmt.Sprint("alone ", rank)
			_, _, chooserErr := c.choosers[rank].Host(ctx, p, slotBytes)
			_, err := c.choosers[rank].Transports[0].Host(ctx, p, slotBytes)
			if cancel(); !errors.Is(chooserErr, context.DeadlineExceeded) || !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("rank %d: got %v and %v", rank, chooserErr, err)
			}
		}
	})
}

func TestStrangersAtTheListenerAreDropped(t *testing.T) {
	for network, tr := range map[string]transport.Transport{"unixpacket": shm.Transport{}, "tcp": tcp.Transport{}} {
		c := newCouple(t, tr)
		var strangers []net.Conn
		c.intercept = func(msg []byte) {
			var invitation struct{ Addresses []string }
			if json.Unmarshal(msg, &invitation) != nil || invitation.Addresses == nil {
				return
			}
			for _, greeting := range []string{"", "hello", strings.Repeat("A", 26)} {
				conn, err := net.Dial(network, invitation.Addresses[0])
				if err == nil && greeting != "" {
					_, err = io.WriteString(conn, greeting)
				}
				if err != nil {
					t.Error(err)
					return
				}
				strangers = append(strangers, conn)
			}
		}
		if c.hostLinks(t, slotBytes); len(strangers) != 3 {
			t.Fatalf("%s: %d strangers came", network, len(strangers))
		}
		for _, conn := range strangers {
			must(t, conn.SetDeadline(time.Now().Add(patience)))
			var timeout net.Error
			if n, err := conn.Read(make([]byte, 64)); n != 0 || errors.As(err, &timeout) && timeout.Timeout() {
				t.Errorf("%s: a stranger read %d bytes: %v", network, n, err)
			}
			must(t, conn.Close())
		}
	}
}

func TestTCPNeedsAnAddress(t *testing.T) {
	c := newCouple(t, tcp.Transport{})
	c.pairs[0].Addrs = []netip.Addr{}
	for rank, err := range c.dialHost(t, slotBytes).errs {
		if err == nil || !strings.Contains(err.Error(), "no address to listen on") {
			t.Errorf("rank %d: got %v", rank, err)
		}
	}
}
