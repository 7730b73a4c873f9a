package tcp

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goccl/goccl/internal/spin"
	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/internal/mirror"
)

// A frame is a mirror.Write in three words: a kind above an index, a value, and a
// length. A message's payload follows.
const (
	frameGoodbye = mirror.Kinds
	frameBytes   = 24
)

type relay struct {
	conn    *stream
	spec    *transport.DeviceSpec
	pair    *transport.Pair
	in, out []byte
	wake    chan struct{}
	closing chan struct{}
	tasks   sync.WaitGroup
	// peerLeft excuses the writer: a peer that has finished needs no credit.
	peerLeft atomic.Bool

	// The writer's.
	scanner *mirror.Scanner
	frames  []byte
	batch   net.Buffers
}

// Device implements transport.Transport.
func (Transport) Device(ctx context.Context, p *transport.Pair, spec *transport.DeviceSpec) (*transport.DeviceLink, error) {
	conn, err := connect(ctx, p)
	if err != nil {
		return nil, err
	}
	r := &relay{
		conn: conn, spec: spec, pair: p, wake: make(chan struct{}, 1), closing: make(chan struct{}),
		frames: make([]byte, 0, frameBytes*(mirror.Window(spec.Geometry)+1)),
	}
	link := &transport.DeviceLink{Wake: r.wakeUp}
	if r.in, r.out, err = spec.StandIns(); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	r.scanner = mirror.NewScanner(spec.Geometry, r.out)
	if err := link.PinInboxes(spec, r.in, r.out); err != nil {
		return nil, errors.Join(err, conn.Close(), link.Close())
	}
	r.tasks.Go(func() { r.report(r.write()) })
	r.tasks.Go(func() { r.report(r.read()) })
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
func (r *relay) close() error {
	close(r.closing)
	err := r.conn.SetDeadline(time.Now().Add(r.pair.Linger()))
	r.tasks.Wait()
	return errors.Join(err, r.conn.Close())
}

func (r *relay) write() error {
	var idle spin.Backoff
	for {
		// Read before the scan: what was written until then is shipped.
		busy, closed := r.spec.Busy(), r.closed()
		r.frames, r.batch = r.frames[:0], r.batch[:0]
		if err := r.scanner.Scan(r.add); err != nil {
			return err
		}
		if closed {
			r.add(mirror.Write{Kind: frameGoodbye}, 0, 0)
		}
		if batch := r.batch; len(batch) > 0 {
			if err := r.conn.WriteBuffers(batch); err != nil || closed {
				return err
			}
			idle = spin.Backoff{}
		} else if busy {
			idle.Pause()
		} else {
			select {
			case <-r.wake:
			case <-r.closing:
			}
			idle = spin.Backoff{}
		}
	}
}

func (r *relay) add(w mirror.Write, offset, bytes int) {
	start := len(r.frames)
	for _, word := range [...]uint64{uint64(w.Kind)<<32 | uint64(w.Index), w.Value, w.Length} {
		r.frames = binary.LittleEndian.AppendUint64(r.frames, word)
	}
	if r.batch = append(r.batch, r.frames[start:]); bytes > 0 {
		r.batch = append(r.batch, r.out[offset:][:bytes])
	}
}

func (r *relay) read() error {
	g := r.spec.Geometry
	reader := bufio.NewReader(r.conn)
	var frame [frameBytes]byte
	lines := make([]byte, g.LineBytes)
	for {
		if _, err := io.ReadFull(reader, frame[:]); err != nil {
			return err
		}
		w := mirror.Write{
			Index: binary.LittleEndian.Uint32(frame[:]), Kind: binary.LittleEndian.Uint32(frame[4:]),
			Value: binary.LittleEndian.Uint64(frame[8:]), Length: binary.LittleEndian.Uint64(frame[16:]),
		}
		if w.Kind == frameGoodbye {
			r.peerLeft.Store(true)
			return r.conn.CloseWrite()
		}
		offset, bytes, err := w.Payload(g)
		if err != nil {
			return err
		}
		if !w.Lines() {
			_, err = io.ReadFull(reader, r.in[offset:][:bytes])
		} else if _, err = io.ReadFull(reader, lines[:bytes]); err == nil {
			mirror.StoreLines(r.in[offset:], lines[:bytes])
		}
		if err != nil {
			return err
		}
		w.Apply(g, r.in)
	}
}
