package control

import (
	"net"
	"sync"
)

// sockets owns a set of connections. Closing them underneath TLS and gRPC ends every
// handshake, read and write at once, whatever the other ends do.
type sockets struct {
	mu     sync.Mutex
	open   map[*socket]struct{}
	closed bool
}

type socket struct {
	net.Conn
	owner *sockets
}

// adopt takes ownership of conn. After closeAll, the result is already closed.
func (s *sockets) adopt(conn net.Conn) net.Conn {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		_ = conn.Close()
		return conn
	}
	if s.open == nil {
		s.open = map[*socket]struct{}{}
	}
	owned := &socket{conn, s}
	s.open[owned] = struct{}{}
	return owned
}

func (s *sockets) closeAll() {
	s.mu.Lock()
	open := s.open
	s.open, s.closed = nil, true
	s.mu.Unlock()
	for c := range open {
		_ = c.Conn.Close()
	}
}

func (c *socket) Close() error {
	c.owner.mu.Lock()
	delete(c.owner.open, c)
	c.owner.mu.Unlock()
	return c.Conn.Close()
}

// adoptingListener hands what it accepts to owner.
type adoptingListener struct {
	net.Listener
	owner *sockets
}

func (l adoptingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return l.owner.adopt(conn), nil
}
