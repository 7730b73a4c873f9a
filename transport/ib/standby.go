package ib

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/goccl/goccl/internal/hostmem"
)

// A frame is its kind and its length, four bytes each, and then that many bytes.
const (
	frameLetter = iota // a step of agreeing on rails
	frameNote          // a header and its payload
	frameGoodbye

	maxLetter = 1 << 20
)

// standby is a channel's socket. It is a transport.Post with one peer and one topic.
type standby struct {
	conn    net.Conn
	channel *channel
	writing sync.Mutex
	// The ends talk in step, so at most two letters wait.
	letters chan []byte
	knocked chan struct{} // a letter may wait
	nudged  chan struct{} // a note may wait
}

func newStandby(conn net.Conn, c *channel) *standby {
	return &standby{conn: conn, channel: c, letters: make(chan []byte, 2), knocked: make(chan struct{}, 1), nudged: make(chan struct{}, 1)}
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (s *standby) nudge() { signal(s.nudged) }

// write leaves it to the reader to say why a socket has failed: it may yet find a goodbye.
func (s *standby) write(kind uint32, head, body []byte) {
	s.writing.Lock()
	defer s.writing.Unlock()
	start := binary.LittleEndian.AppendUint64(nil, uint64(len(head)+len(body))<<32|uint64(kind))
	_, _ = (&net.Buffers{start, head, body}).WriteTo(s.conn)
}

// Send implements transport.Post.
func (s *standby) Send(_ context.Context, _ int, _ string, msg []byte) error {
	s.write(frameLetter, nil, msg)
	return nil
}

// Recv implements transport.Post.
func (s *standby) Recv(ctx context.Context, _ int, _ string) ([]byte, error) {
	select {
	case letter := <-s.letters:
		return letter, nil
	case <-ctx.Done():
	case <-s.channel.life.Done():
		ctx = s.channel.life
	}
	if len(s.letters) > 0 { // the peer's last word
		return <-s.letters, nil
	}
	return nil, context.Cause(ctx)
}

// read runs until the socket ends, and says why it has. Credit keeps it from ever waiting for the owner.
func (s *standby) read() error {
	c, reader := s.channel, bufio.NewReader(s.conn)
	var start [8]byte
	var frame []byte
	for {
		if _, err := io.ReadFull(reader, start[:]); err != nil {
			return err
		}
		kind, length := binary.LittleEndian.Uint32(start[:]), int(binary.LittleEndian.Uint32(start[4:]))
		if length > max(maxLetter, headerBytes+c.in.bytes) {
			return fmt.Errorf("a frame of %d bytes", length)
		}
		frame = slices.Grow(frame[:0], length)[:length]
		if _, err := io.ReadFull(reader, frame); err != nil {
			return err
		}
		var h [1]header
		whole := copy(hostmem.AsBytes(h[:]), frame) == headerBytes && int(h[0].size) == length-headerBytes
		switch {
		case kind == frameGoodbye:
			return errLeft
		case kind == frameLetter && len(s.letters) < cap(s.letters):
			s.letters <- slices.Clone(frame)
			signal(s.knocked)
		case kind == frameNote && whole:
			c.mu.Lock()
			c.accept(&h[0], frame[headerBytes:])
			c.mu.Unlock()
			c.bell.Ring()
		default:
			return fmt.Errorf("an unexpected frame of kind %d", kind)
		}
	}
}

// carry ships the channel's notes for the rest of its life.
func (s *standby) carry() error {
	c := s.channel
	for c.life.Err() == nil {
		c.mu.Lock()
		c.settled = c.shipped
		waiting := c.shipped < c.sent && c.fetch(c.shipped+1)
		h := [1]header{c.notesOut[c.slot(c.shipped+1)].header}
		if waiting {
			c.shipped++
		}
		c.mu.Unlock()
		if c.bell.Ring(); waiting {
			s.write(frameNote, hostmem.AsBytes(h[:]), c.out[h[0].at:][:h[0].size])
			continue
		}
		select {
		case <-s.nudged:
		case <-c.life.Done():
		}
	}
	return context.Cause(c.life)
}

// hangUp spares the peer the warning of a broken link, if that takes no wait.
func (s *standby) hangUp() {
	_ = s.conn.SetDeadline(time.Now().Add(watchEvery)) // it fails only on a closed socket
	s.write(frameGoodbye, nil, nil)
}

// leave tells the peer that we need nothing more. A socket that carries notes then
// waits for the peer to hang up: closed with credit unread, it would be reset, and lose
// the end of our last message.
func (s *standby) leave() {
	c := s.channel
	_ = s.conn.SetDeadline(time.Now().Add(c.pair.Linger())) // it fails only on a closed socket
	s.write(frameGoodbye, nil, nil)
	c.mu.Lock()
	onRails := c.rails != nil
	c.mu.Unlock()
	if !onRails {
		<-c.life.Done()
	}
}
