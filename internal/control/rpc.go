package control

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/goccl/goccl/internal/keys"
)

const (
	// maxWire bounds a message from a holder of the secret. Rosters and gathers grow
	// with the job, so the tighter limits are per rank and are checked on arrival.
	maxWire = math.MaxInt32
	// window is fixed, which spares each connection gRPC's bandwidth probes.
	window = 1 << 20
)

// server is a gRPC server that admits only holders of the secret and stops promptly.
type server struct {
	grpc     *grpc.Server
	sockets  sockets
	serving  sync.WaitGroup
	rejected atomic.Bool // some caller would not accept this job's key
}

func newServer(k *keys.Keys, name string, silence time.Duration, aliases ...string) *server {
	s := &server{}
	s.grpc = grpc.NewServer(
		grpc.Creds(rejectionWatch{credentials.NewTLS(k.Server(append(aliases, name)...)), &s.rejected}),
		grpc.ConnectionTimeout(2*silence),
		grpc.MaxRecvMsgSize(maxWire),
		grpc.ReadBufferSize(0), // TLS buffers already
		grpc.StaticStreamWindowSize(window),
		grpc.StaticConnWindowSize(window),
		grpc.WaitForHandlers(true),
	)
	return s
}

// serve accepts on l until l is closed or the server stops.
func (s *server) serve(l net.Listener) {
	s.serving.Go(func() { _ = s.grpc.Serve(adoptingListener{l, &s.sockets}) })
}

// stop returns once the listeners are closed and every handler has returned.
func (s *server) stop() {
	s.sockets.closeAll()
	s.grpc.Stop()
	s.serving.Wait()
}

// rejectionWatch notes callers that answer the server's certificate with an alert.
type rejectionWatch struct {
	credentials.TransportCredentials
	rejected *atomic.Bool
}

func (w rejectionWatch) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	conn, info, err := w.TransportCredentials.ServerHandshake(raw)
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "remote error" {
		w.rejected.Store(true)
	}
	return conn, info, err
}

// client is gRPC over one authenticated connection. It never reconnects: that a
// connection broke is news.
type client struct {
	*grpc.ClientConn
	raw net.Conn
}

// endpoint is one way to reach a listener.
type endpoint struct{ network, address string }

// dialer makes a rank's outgoing connections, and owns them.
type dialer struct {
	keys    *keys.Keys
	silence time.Duration
	sockets sockets
}

// dial connects to the listener called name. The handshake is done here and not by
// gRPC, which would hide its errors and retry on a schedule of its own.
func (d *dialer) dial(ctx context.Context, at endpoint, name string) (*client, error) {
	raw, err := (&net.Dialer{Timeout: d.silence / 2}).DialContext(ctx, at.network, at.address)
	if err != nil {
		return nil, err
	}
	raw = d.sockets.adopt(raw)
	secured := tls.Client(raw, d.keys.Client(name))
	if err := secured.HandshakeContext(ctx); err != nil {
		_ = raw.Close()
		return nil, fmt.Errorf("handshake with %s: %w", at.address, err)
	}
	var used atomic.Bool
	conn, err := grpc.NewClient("passthrough:///"+name,
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			if used.Swap(true) {
				return nil, net.ErrClosed
			}
			return secured, nil
		}),
		grpc.WithTransportCredentials(insecure.NewCredentials()), // secured above
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.DefaultConfig, MinConnectTimeout: 2 * d.silence}),
		grpc.WithNoProxy(),
		grpc.WithIdleTimeout(0),
		grpc.WithReadBufferSize(0),
		grpc.WithStaticStreamWindowSize(window),
		grpc.WithStaticConnWindowSize(window),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxWire)),
	)
	if err != nil {
		_ = raw.Close()
		return nil, err
	}
	return &client{conn, raw}, nil
}

// dialStagger is the head start that each address has over the next.
const dialStagger = 100 * time.Millisecond

// dialAny returns the first endpoint to prove itself, or why each one failed.
func (d *dialer) dialAny(ctx context.Context, endpoints []endpoint, name string) (*client, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var (
		attempts sync.WaitGroup
		winner   atomic.Pointer[client]
		errs     = make([]error, len(endpoints))
	)
	for i, at := range endpoints {
		turn, endTurn := context.WithTimeout(ctx, dialStagger)
		attempts.Go(func() {
			defer endTurn()
			var c *client
			if c, errs[i] = d.dial(ctx, at, name); c == nil {
				return
			}
			if !winner.CompareAndSwap(nil, c) {
				c.close()
			}
			cancel()
		})
		if <-turn.Done(); ctx.Err() != nil {
			break
		}
	}
	attempts.Wait()
	if c := winner.Load(); c != nil {
		return c, nil
	}
	return nil, errors.Join(errs...)
}

func (c *client) close() {
	_ = c.raw.Close()
	_ = c.Close()
}

// sleep waits for d, and reports false if ctx ends first.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
