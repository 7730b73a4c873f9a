package control

import (
	"context"
	"fmt"
	"maps"
	"time"

	"github.com/goccl/goccl/internal/control/pb"
)

// peer is the state kept for a rank that this one corresponds with.
type peer struct {
	here   context.Context // ends when the rank departs or this plane shuts down
	depart context.CancelCauseFunc

	turn     chan struct{} // held for the whole of a Send, which keeps letters in order
	sent     uint64        // guarded by turn
	received uint64        // guarded by Plane.mu
}

// Mail is Send and Recv, until a context of the plane's ends.
type Mail struct {
	*Plane
	open context.Context
}

// Lasting returns mail that outlasts the job's failures, for ranks that go on after them.
// It ends when this rank is lost.
func (p *Plane) Lasting() Mail { return Mail{p, p.member} }

// Fragile returns the mail of the plane's own Send and Recv, which ends at the first failure.
func (p *Plane) Fragile() Mail { return Mail{p, p.healthy} }

// Send is [Mail.Send] until the first failure.
func (p *Plane) Send(ctx context.Context, peer int, topic string, msg []byte) error {
	return p.Fragile().Send(ctx, peer, topic, msg)
}

// Recv is [Mail.Recv] until the first failure.
func (p *Plane) Recv(ctx context.Context, peer int, topic string) ([]byte, error) {
	return p.Fragile().Recv(ctx, peer, topic)
}

// Discard drops the letters that nobody is reading, on the topics that unwanted picks.
func (p *Plane) Discard(unwanted func(topic string) bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.DeleteFunc(p.boxes, func(key boxKey, b *box) bool { return b.readers == 0 && unwanted(key.topic) })
}

// boxKey names a mailbox. Each Gather has boxes of its own.
type boxKey struct {
	from   int
	topic  string
	gather uint64
}

// box exists while it has letters or readers.
type box struct {
	letters [][]byte
	readers int
	filled  chan struct{} // closed and replaced when a letter arrives
}

func (p *Plane) peerLocked(rank int) *peer {
	if p.peers[rank] == nil {
		c := &peer{turn: make(chan struct{}, 1)}
		c.here, c.depart = context.WithCancelCause(context.Background())
		if p.alive.Err() != nil {
			c.depart(p.closedError())
		} else if p.standing[rank].departed() {
			c.depart(p.departureLocked(rank))
		}
		p.peers[rank] = c
	}
	return p.peers[rank]
}

func (p *Plane) boxLocked(key boxKey) *box {
	if p.boxes[key] == nil {
		p.boxes[key] = &box{filled: make(chan struct{})}
	}
	return p.boxes[key]
}

// check refuses the arguments that no operation takes.
func (p *Plane) check(peer int, topic string, body []byte) error {
	switch {
	case !p.cfg.isRank(int64(peer)):
		return fmt.Errorf("peer %d is outside a job of %d ranks", peer, p.cfg.Size)
	case len(topic) > MaxTopic:
		return fmt.Errorf("a topic of %d bytes is over the limit of %d", len(topic), MaxTopic)
	case len(body) > MaxMessage:
		return fmt.Errorf("a control message of %d bytes is over the limit of %d", len(body), MaxMessage)
	}
	return nil
}

// obstacle returns why an operation with c cannot go on, if it cannot.
func (p Mail) obstacle(ctx context.Context, c *peer) error {
	if err := context.Cause(p.open); err != nil {
		return err
	}
	if err := context.Cause(c.here); err != nil {
		return err
	}
	return ctx.Err()
}

// Send puts msg in peer's mailbox for topic and returns once it is there; it does not
// wait for Recv. Messages from one sender on one topic keep their order. Sending to a
// rank known to have left is an error, but one that leaves meanwhile is not: it may have
// left because it has the message. After an error the message may still arrive.
func (p Mail) Send(ctx context.Context, peer int, topic string, msg []byte) error {
	if err := p.check(peer, topic, msg); err != nil {
		return err
	}
	return p.post(ctx, peer, topic, 0, msg)
}

func (p Mail) post(ctx context.Context, to int, topic string, gather uint64, body []byte) error {
	c, err := p.beginPost(ctx, to)
	if err != nil {
		return err
	}
	defer p.endPost()
	e := p.envelope(to, body)
	e.Topic, e.Gather = []byte(topic), gather
	trying, cancel := until(ctx, p.open, c.here)
	defer cancel()
	if p.persist(trying, c, e) {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.standing[to] == left && p.open.Err() == nil {
		return nil
	}
	return p.obstacle(ctx, c)
}

func (p Mail) beginPost(ctx context.Context, to int) (*peer, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := p.peerLocked(to)
	if err := p.obstacle(ctx, c); err != nil {
		return nil, err
	}
	if p.closing {
		return nil, p.closedError()
	}
	p.sending++
	return c, nil
}

func (p *Plane) endPost() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.sending--; p.closing {
		p.changedLocked()
	}
}

// persist tries until e arrives or ctx ends. Whether a rank is gone is for the overlay to say.
func (p *Plane) persist(ctx context.Context, c *peer, e *pb.Envelope) bool {
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return false
	}
	c.sent++
	e.Sequence = c.sent
	for delay := 5 * time.Millisecond; ; delay = min(2*delay, time.Second) {
		if _, err := p.carry(ctx, e); err == nil {
			return true
		}
		if !sleep(ctx, delay) {
			return false
		}
	}
}

// accept answers a question or files a letter.
func (p *Plane) accept(e *pb.Envelope) *pb.Receipt {
	if e.GetSequence() == 0 {
		if p.cfg.Answer == nil {
			return &pb.Receipt{}
		}
		return &pb.Receipt{Answer: p.cfg.Answer(e.GetBody())}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.fileLocked(e)
	return &pb.Receipt{}
}

func (p *Plane) fileLocked(e *pb.Envelope) {
	from := int(e.GetFrom())
	if c := p.peerLocked(from); e.GetSequence() > c.received {
		c.received = e.GetSequence()
		b := p.boxLocked(boxKey{from, string(e.GetTopic()), e.GetGather()})
		b.letters = append(b.letters, e.GetBody())
		close(b.filled)
		b.filled = make(chan struct{})
	}
}

// Recv returns peer's next message on topic. A message that has arrived is returned even
// after a failure or peer's departure; waiting for another then ends with a Cause.
func (p Mail) Recv(ctx context.Context, peer int, topic string) ([]byte, error) {
	if err := p.check(peer, topic, nil); err != nil {
		return nil, err
	}
	return p.collect(ctx, boxKey{from: peer, topic: topic})
}

func (p Mail) collect(ctx context.Context, key boxKey) ([]byte, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c, b := p.peerLocked(key.from), p.boxLocked(key)
	b.readers++
	defer func() {
		if b.readers--; b.readers == 0 && len(b.letters) == 0 {
			delete(p.boxes, key)
		}
	}()
	for len(b.letters) == 0 {
		if err := p.obstacle(ctx, c); err != nil {
			return nil, err
		}
		filled := b.filled
		p.mu.Unlock()
		select {
		case <-filled:
		case <-c.here.Done():
		case <-p.open.Done():
		case <-ctx.Done():
		}
		p.mu.Lock()
	}
	letter := b.letters[0]
	b.letters[0], b.letters = nil, b.letters[1:]
	return letter, nil
}

// Ask returns what peer's Answer makes of question. It works after a failure too, and
// ends with a Cause if peer has left or is lost.
func (p *Plane) Ask(ctx context.Context, peer int, question []byte) ([]byte, error) {
	if err := p.check(peer, "", question); err != nil {
		return nil, err
	}
	p.mu.Lock()
	c := p.peerLocked(peer)
	p.mu.Unlock()
	if c.here.Err() != nil {
		return nil, context.Cause(c.here)
	}
	asking, cancel := until(ctx, c.here)
	defer cancel()
	receipt, err := p.carry(asking, p.envelope(peer, question))
	if err == nil {
		return receipt.GetAnswer(), nil
	}
	// A refused connection tends to come just ahead of the news that explains it.
	sleep(asking, 50*time.Millisecond)
	switch {
	case c.here.Err() != nil:
		return nil, context.Cause(c.here)
	case ctx.Err() != nil:
		return nil, ctx.Err()
	}
	return nil, fmt.Errorf("cannot reach rank %d: %s", peer, printable(err.Error()))
}
