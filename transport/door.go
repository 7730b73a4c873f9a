package transport

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/goccl/goccl/internal/ports"
)

// A place is where a door can be: an IP address with a range of ports, or a Unix name.
type place struct {
	network, host string
	ports         ports.Range
}

func (at place) listen(ctx context.Context) (net.Listener, error) {
	if at.network == "tcp" {
		return at.ports.Listen(ctx, at.host)
	}
	return new(net.ListenConfig).Listen(ctx, at.network, at.host)
}

// A door is a listener that is open while any link of this process waits there, so
// that any number of links need one port. The last link to leave closes it.
type door struct {
	at       place
	listener net.Listener
	end      context.CancelFunc
	tasks    sync.WaitGroup
	waiting  map[ticket]*reception // guarded by doors
}

var doors = struct {
	sync.Mutex
	open map[place]*door
}{open: map[place]*door{}}

// reception is one link's wait for its sockets.
type reception struct {
	ctx      context.Context // ends with the wait
	key      linkKey
	arrivals chan arrival
}

type arrival struct {
	net.Conn
	terms
}

// waitAt makes a door pass r's callers to it, until leave.
func (r *reception) waitAt(at place) (*door, error) {
	doors.Lock()
	defer doors.Unlock()
	d := doors.open[at]
	if d == nil {
		listener, err := at.listen(r.ctx)
		if err != nil {
			return nil, err
		}
		ctx, end := context.WithCancel(context.Background())
		d = &door{at: at, listener: listener, end: end, waiting: map[ticket]*reception{}}
		doors.open[at] = d
		d.tasks.Go(func() { d.accept(ctx) })
	}
	d.waiting[r.key.ticket()] = r
	return d, nil
}

func (r *reception) leave(d *door) {
	doors.Lock()
	delete(d.waiting, r.key.ticket())
	last := len(d.waiting) == 0
	if last {
		delete(doors.open, d.at)
		d.end()
		d.listener.Close()
	}
	doors.Unlock()
	if last {
		d.tasks.Wait()
	}
}

// accept runs handshakes side by side, so that a stranger delays nothing.
func (d *door) accept(ctx context.Context) {
	for ctx.Err() == nil {
		conn, err := d.listener.Accept()
		if err == nil {
			d.tasks.Go(func() { d.admit(ctx, conn) })
		} else if !errors.Is(err, net.ErrClosed) {
			time.Sleep(10 * time.Millisecond) // out of descriptors, until strangers are dropped
		}
	}
}

func (d *door) admit(ctx context.Context, conn net.Conn) {
	ctx, cancel := context.WithTimeout(ctx, attemptLimit)
	defer cancel()
	var r *reception
	a := arrival{Conn: conn}
	err := interruptibly(ctx, conn, func() error {
		line, err := readLine(conn, len(ticket{})+nonceBytes)
		if err != nil {
			return err
		}
		doors.Lock()
		r = d.waiting[ticket(line)]
		doors.Unlock()
		if r == nil {
			return errStranger
		}
		a.terms, err = r.key.challenge(conn, line[len(ticket{}):])
		return err
	})
	if err != nil {
		return // a stranger is just dropped
	}
	select {
	case r.arrivals <- a:
	case <-r.ctx.Done():
		conn.Close()
	}
}
