package transport_test

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/verbs/guesttest"
	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/p2p"
	"github.com/goccl/goccl/transport/shm"
	"github.com/goccl/goccl/transport/tcp"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// patience bounds every wait that should end at once.
const patience = 20 * time.Second

func allTransports() []transport.Transport {
	return []transport.Transport{p2p.Transport{}, shm.Transport{}, tcp.Transport{}}
}

// conform runs a test over every transport.
func conform(t *testing.T, test func(*testing.T, *couple)) {
	for _, tr := range allTransports() {
		t.Run(tr.Kind().String(), func(t *testing.T) { test(t, newCouple(t, tr)) })
	}
	t.Run("ib", func(t *testing.T) { test(t, newRDMACouple(t, "rxe0,rxe1", "rxe2,rxe3")) })
	for name, sockets := range tcpVariants {
		t.Run("tcp "+name, func(t *testing.T) {
			c := newCouple(t, tcp.Transport{})
			c.pairs[0].Sockets = sockets
			test(t, c)
		})
	}
}

type address struct {
	rank  int
	topic string
}

// couple is ranks 0 and 1, and the post between them.
type couple struct {
	ctx      context.Context
	pairs    [2]*transport.Pair
	choosers [2]*transport.Chooser
	log      guesttest.Log
	// intercept, if set, sees each message before it is delivered.
	intercept func(msg []byte)

	mu    sync.Mutex
	boxes map[address]chan []byte
}

func newCouple(t *testing.T, transports ...transport.Transport) *couple {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	c := &couple{ctx: ctx, boxes: map[address]chan []byte{}}
	log := slog.New(slog.NewTextHandler(&c.log, nil))
	for rank := range 2 {
		c.pairs[rank] = &transport.Pair{
			Rank: rank, Peer: 1 - rank, SameHost: true, SameProcess: true,
			Addrs: []netip.Addr{netip.MustParseAddr("127.0.0.1")}, Post: c, Topic: "test",
		}
		c.choosers[rank] = &transport.Chooser{Transports: transports, Config: parse(t, "", ""), Log: log}
	}
	return c
}

// parse returns the configuration that has these variables set: each name is followed by its value.
func parse(t *testing.T, settings ...string) *config.Config {
	t.Helper()
	cfg, err := config.Parse(func(asked string) (text string, set bool) {
		for pair := range slices.Chunk(settings, 2) {
			if pair[0] == asked {
				text, set = pair[1], true
			}
		}
		return text, set
	})
	must(t, err)
	return cfg
}

func (c *couple) box(a address) chan []byte {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.boxes[a] == nil {
		c.boxes[a] = make(chan []byte, 16)
	}
	return c.boxes[a]
}

func (c *couple) Send(_ context.Context, peer int, topic string, msg []byte) error {
	if c.intercept != nil {
		c.intercept(msg)
	}
	c.box(address{peer, topic}) <- msg
	return nil
}

func (c *couple) Recv(ctx context.Context, peer int, topic string) ([]byte, error) {
	select {
	case msg := <-c.box(address{1 - peer, topic}):
		return msg, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// lines returns the log's lines that hold text.
func (c *couple) lines(text string) []string { return c.log.Lines(text) }

// outcome is what the two ends got from their choosers.
type outcome[L io.Closer] struct {
	links [2]L
	kinds [2]config.Transports
	errs  [2]error
	// close closes an end's link, once. The end of the test does too.
	close [2]func() error
}

func dialBoth[L io.Closer](t *testing.T, dial func(rank int) (L, config.Transports, error)) *outcome[L] {
	o := new(outcome[L])
	var ends sync.WaitGroup
	for rank := range 2 {
		ends.Go(func() {
			if o.links[rank], o.kinds[rank], o.errs[rank] = dial(rank); o.errs[rank] == nil {
				o.close[rank] = sync.OnceValue(o.links[rank].Close)
				t.Cleanup(func() { must(t, o.close[rank]()) })
			}
		})
	}
	ends.Wait()
	return o
}

func (o *outcome[L]) uses(t *testing.T, want config.Transports) *outcome[L] {
	t.Helper()
	must(t, errors.Join(o.errs[:]...))
	if o.kinds != [2]config.Transports{want, want} {
		t.Fatalf("the ends use %v, want %v", o.kinds, want)
	}
	return o
}

func (c *couple) best() config.Transports { return c.choosers[0].Transports[0].Kind() }

func (c *couple) dialHost(t *testing.T, slotBytes int) *outcome[transport.Link] {
	return dialBoth(t, func(rank int) (transport.Link, config.Transports, error) {
		return c.choosers[rank].Host(c.ctx, c.pairs[rank], slotBytes)
	})
}

func (c *couple) hostLinks(t *testing.T, slotBytes int) (a, b transport.Link) {
	t.Helper()
	o := c.dialHost(t, slotBytes).uses(t, c.best())
	return o.links[0], o.links[1]
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for start := time.Now(); !done(); time.Sleep(50 * time.Microsecond) {
		if time.Since(start) > patience {
			t.Fatalf("still waiting until %s", what)
		}
	}
}

// payload returns n bytes that differ from seed to seed.
func payload(seed uint64, n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(data) // never fails
	return data
}
