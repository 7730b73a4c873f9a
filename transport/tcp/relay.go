package tcp

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/internal/spin"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/transport"
)

// A frame is three words: a kind above an index, a value, and a length. They
// repeat, in the peer's inbox, a write that our kernel made to its stand-in.
// Credit thus runs from kernel to kernel, and the reader never has to wait.
const (
	frameMessage = iota // index: lane; value: tag; the payload follows
	frameCredit         // index: lane
	frameGate           // index: gate
	frameGoodbye

	frameBytes = 24
)

// linger bounds Close's wait for the peer to read what was sent. It outlasts a
// pause that the job survives: the peer may still need our last message.
const linger = 15 * time.Second

type relay struct {
	conn    *net.TCPConn
	spec    *transport.DeviceSpec
	peer    int
	in, out []byte
	wake    chan struct{}
	closing chan struct{}
	tasks   sync.WaitGroup
	// peerLeft excuses the writer: a peer that has finished needs no credit.
	peerLeft atomic.Bool

	// The writer's.
	shipped []uint32
	credit  []uint64
	frames  []byte
	batch   net.Buffers
}

// Device implements transport.Transport.
func (Transport) Device(ctx context.Context, p *transport.Pair, spec *transport.DeviceSpec) (*transport.DeviceLink, error) {
	conn, err := p.TCP(ctx)
	if err != nil {
		return nil, err
	}
	lanes := spec.Geometry.Lanes
	r := &relay{
		conn: conn, spec: spec, peer: p.Peer, wake: make(chan struct{}, 1), closing: make(chan struct{}),
		shipped: make([]uint32, lanes), credit: make([]uint64, lanes),
		frames: make([]byte, 0, frameBytes*(lanes*(plan.Depth+1)+len(gpu.Gates{})+1)),
	}
	link := &transport.DeviceLink{Wake: r.wakeUp}
	if r.in, err = spec.Node.Private(spec.PinnedBytes()); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	if r.out, err = spec.Node.Private(spec.PinnedBytes()); err != nil {
		return nil, errors.Join(err, conn.Close(), hostmem.Unmap(r.in))
	}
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
		r.spec.Broken(r.peer, err)
	}
}

// close says goodbye, and waits until the peer has read it. Closing a socket that has
// unread credit would reset it, and lose the end of our last message.
func (r *relay) close() error {
	close(r.closing)
	err := r.conn.SetDeadline(time.Now().Add(linger))
	r.tasks.Wait()
	return errors.Join(err, r.conn.Close())
}

func (r *relay) write() error {
	var idle spin.Backoff
	for {
		// Read before the scan: what was written until then is shipped.
		busy, closed := r.spec.Busy(), r.closed()
		if err := r.scan(); err != nil {
			return err
		}
		if closed {
			r.add(frameGoodbye, 0, 0, 0)
		}
		if batch := r.batch; len(batch) > 0 {
			if _, err := batch.WriteTo(r.conn); err != nil || closed {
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

func (r *relay) add(kind, index int, value, length uint64) {
	start := len(r.frames)
	for _, word := range [...]uint64{uint64(kind)<<32 | uint64(index), value, length} {
		r.frames = binary.LittleEndian.AppendUint64(r.frames, word)
	}
	r.batch = append(r.batch, r.frames[start:])
}

// scan collects all that is new in the stand-in for the peer's inbox.
func (r *relay) scan() error {
	g := r.spec.Geometry
	r.frames, r.batch = r.frames[:0], r.batch[:0]
	// A gate vouches for what was written before it: read first, sent last.
	var opened [len(gpu.Gates{})]bool
	for i, gates := 0, gpu.GatesAt(r.out[g.Bytes():]); i < len(opened); i++ {
		opened[i] = gates[i].Load() != 0 && gates[i].Swap(0) != 0
	}
	for lane := range g.Lanes {
		inbox := g.Inbox(r.out, lane)
		if credit := inbox.Credit.Load(); credit != r.credit[lane] {
			r.credit[lane] = credit
			r.add(frameCredit, lane, credit, 0)
		}
		for range plan.Depth {
			number := r.shipped[lane] + 1
			header := &inbox.Headers[number%plan.Depth]
			tag, length := header.Tag.Load(), header.Length.Load()
			if uint8(tag) != uint8(number) || uint8(length) != uint8(number) {
				break
			}
			length >>= 8
			payload, err := r.slot(r.out, lane, number, length)
			if err != nil {
				return err
			}
			if length&gpu.LinesBit != 0 && !linesComplete(payload, number) {
				break
			}
			r.add(frameMessage, lane, tag, length)
			r.batch = append(r.batch, payload)
			r.shipped[lane] = number
		}
	}
	for i, open := range opened {
		if open {
			r.add(frameGate, i, 0, 0)
		}
	}
	return nil
}

// linesComplete reports whether the lines have caught up with their header.
func linesComplete(payload []byte, number uint32) bool {
	words := hostmem.As[atomic.Uint64](payload)
	for i := len(words) - 1; i >= 0; i-- {
		if uint32(words[i].Load()>>32) != gpu.LineFlag(number) {
			return false
		}
	}
	return true
}

// readLines stores whole words, since a kernel trusts each by its flag.
func readLines(reader *bufio.Reader, payload []byte) error {
	words := hostmem.As[atomic.Uint64](payload)
	for i := range words {
		word, err := reader.Peek(8)
		if err != nil {
			return err
		}
		words[i].Store(binary.LittleEndian.Uint64(word))
		_, _ = reader.Discard(8) // they are buffered
	}
	return nil
}

func (r *relay) slot(mem []byte, lane int, number uint32, length uint64) ([]byte, error) {
	offset, room := r.spec.Geometry.Slot(lane, number, length&gpu.LinesBit != 0)
	if length &^= gpu.LinesBit; length > uint64(room) {
		return nil, fmt.Errorf("a message of %d bytes does not fit a slot of %d", length, room)
	}
	return mem[offset:][:length], nil
}

func (r *relay) read() error {
	g := r.spec.Geometry
	gates := gpu.GatesAt(r.in[g.Bytes():])
	reader := bufio.NewReader(r.conn)
	var frame [frameBytes]byte
	for {
		if _, err := io.ReadFull(reader, frame[:]); err != nil {
			return err
		}
		index, kind := int(binary.LittleEndian.Uint32(frame[:])), binary.LittleEndian.Uint32(frame[4:])
		value, length := binary.LittleEndian.Uint64(frame[8:]), binary.LittleEndian.Uint64(frame[16:])
		switch {
		case kind == frameGoodbye:
			r.peerLeft.Store(true)
			return r.conn.CloseWrite()
		case kind == frameGate && index < len(gates):
			gates[index].Or(1)
		case kind == frameCredit && index < g.Lanes:
			g.Inbox(r.in, index).Credit.Store(value)
		case kind == frameMessage && index < g.Lanes:
			payload, err := r.slot(r.in, index, uint32(value), length)
			if err == nil && length&gpu.LinesBit != 0 {
				err = readLines(reader, payload)
			} else if err == nil {
				_, err = io.ReadFull(reader, payload)
			}
			if err != nil {
				return err
			}
			g.Inbox(r.in, index).Headers[value%plan.Depth].Tag.Store(value)
		default:
			return fmt.Errorf("a frame of kind %d for index %d", kind, index)
		}
	}
}
