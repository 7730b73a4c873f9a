package tcp

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goccl/goccl/internal/spin"
	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/internal/mirror"
)

const (
	// A strand has a reader and a writer. The machine's memory limits more than mostFeeders.
	coresPerStrand, mostFeeders = 2, 8
	// asideBytes is the batch that takes longer to write than to hand to another goroutine.
	asideBytes = 32 << 10
)

// A relay mirrors a kernel's writes to the peer. One goroutine watches all lanes.
type relay struct {
	strands []*strand
	spec    *transport.DeviceSpec
	pair    *transport.Pair
	wake    chan struct{}
	closing chan struct{}
	tasks   sync.WaitGroup
	// peerLeft excuses the writers: a peer that has finished needs no credit.
	peerLeft atomic.Bool
}

// Device implements transport.Transport.
func (Transport) Device(ctx context.Context, p *transport.Pair, spec *transport.DeviceSpec) (*transport.DeviceLink, error) {
	pair, most := *p, spec.Geometry.Lanes
	if spec.Gated {
		most = 1
	}
	pair.Feeders = min(most, mostFeeders, runtime.GOMAXPROCS(0)/coresPerStrand)
	streams, err := connect(ctx, &pair, most)
	if err != nil {
		return nil, err
	}
	r := &relay{spec: spec, pair: p, wake: make(chan struct{}, 1), closing: make(chan struct{})}
	link := &transport.DeviceLink{Wake: r.wakeUp}
	in, out, err := spec.StandIns()
	if err == nil {
		err = link.PinInboxes(spec, in, out)
	}
	for _, conn := range streams {
		link.OnClose(conn.Close)
	}
	if err != nil {
		return nil, errors.Join(err, link.Close())
	}
	scanner := mirror.NewScanner(spec.Geometry, out)
	for i, conn := range streams {
		s := &strand{
			conn: conn, geometry: spec.Geometry, in: in, out: out, scanner: scanner.Share(i, len(streams)),
			frames: make([]byte, 0, frameBytes*(mirror.Window(spec.Geometry)+1)),
		}
		s.eager = i == 0 && pair.Feeders > 1 // short messages take the first lane
		r.strands = append(r.strands, s)
		r.tasks.Go(func() { r.report(s.read(&r.peerLeft)) })
	}
	r.tasks.Go(func() { r.report(r.write()) })
	link.OnClose(r.close)
	return link, nil
}

func (r *relay) wakeUp() {
	select {
	case r.wake <- struct{}{}:
	default:
	}
}

func (r *relay) closed() bool {
	select {
	case <-r.closing:
		return true
	default:
		return false
	}
}

func (r *relay) report(err error) {
	if err != nil && !r.closed() && !r.peerLeft.Load() {
		r.spec.Broken(r.pair.Peer, err)
	}
}

// close says goodbye, and waits until the peer has read it. Closing a socket that has
// unread credit would reset it, and lose the end of our last message.
func (r *relay) close() (err error) {
	close(r.closing)
	for _, s := range r.strands {
		err = errors.Join(err, s.conn.SetDeadline(time.Now().Add(r.pair.Linger())))
	}
	r.tasks.Wait()
	return err
}

func (r *relay) write() error {
	var aside sync.WaitGroup
	defer aside.Wait()
	for idle := (spin.Backoff{}); !r.closed(); {
		// Read before the scan: what was written until then is shipped.
		busy, moved := r.spec.Busy(), false
		for _, s := range r.strands {
			if s.writing.Load() {
				busy = true
				continue
			}
			if err := s.gather(); err != nil {
				return err
			}
			if moved = moved || len(s.batch) > 0; s.bytes >= asideBytes && len(r.strands) > 1 {
				s.writing.Store(true)
				aside.Go(func() {
					r.report(s.write())
					s.writing.Store(false)
				})
			} else if err := s.write(); err != nil {
				return err
			}
		}
		switch {
		case moved:
		case busy:
			idle.Pause()
			continue
		default:
			select {
			case <-r.wake:
			case <-r.closing:
			}
		}
		idle = spin.Backoff{}
	}
	aside.Wait()
	var err error
	for _, s := range r.strands {
		err = errors.Join(err, s.sayGoodbye())
	}
	return err
}
