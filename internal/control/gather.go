package control

import (
	"bytes"
	"context"
	"errors"
	"math/bits"

	"google.golang.org/protobuf/proto"

	"github.com/goccl/goccl/internal/control/pb"
)

// Gather returns every rank's contribution, by rank. No rank returns before all have
// called, so it is also a barrier. The n-th Gather on a topic meets the n-th on every
// other rank, and shares nothing with Send and Recv. If a rank has left without taking
// part, Gather fails on all. A rank whose ctx ends must Abort or Close to release the rest.
//
// This is Bruck's algorithm: a rank holds the blocks of itself and the ranks before it,
// nearest first, and doubles them in each of log2(Size) rounds.
func (p *Plane) Gather(ctx context.Context, topic string, mine []byte) ([][]byte, error) {
	if err := p.check(p.cfg.Rank, topic, mine); err != nil {
		return nil, err
	}
	if err := context.Cause(p.healthy); err != nil {
		return nil, err
	}
	p.mu.Lock()
	p.gathers[topic]++
	p.counts.Rounds += bits.Len(uint(p.cfg.Size - 1))
	g := gathering{p: p, topic: topic, number: p.gathers[topic], held: [][]byte{bytes.Clone(mine)}}
	p.mu.Unlock()
	for span := 1; span < p.cfg.Size; span *= 2 {
		if err := g.round(ctx, span); err != nil {
			return nil, err
		}
	}
	if g.spoilt != nil {
		return nil, *g.spoilt
	}
	all := make([][]byte, p.cfg.Size)
	for i, block := range g.held {
		all[p.after(-i)] = block
	}
	return all, nil
}

type gathering struct {
	p      *Plane
	topic  string
	number uint64
	held   [][]byte
	// spoilt names a rank that left. It travels on in place of the blocks, to the ranks
	// that depend on the leaver only through this one.
	spoilt *Cause
}

func (g *gathering) round(ctx context.Context, span int) error {
	p := g.p
	count := min(span, p.cfg.Size-span)
	out := &pb.Blocks{}
	if g.spoilt != nil {
		out.Failure = g.spoilt.encode()
	} else {
		out.Blocks = g.held[:count]
	}
	body, err := proto.Marshal(out)
	if err != nil {
		return err
	}
	if len(body) > maxWire-2*MaxTopic {
		return errors.New("the ranks' contributions to a gather are over the limit of 2 GiB a round")
	}
	if err := g.tolerate(p.post(ctx, p.after(span), g.topic, g.number, body)); err != nil {
		return err
	}
	from := p.after(-span)
	if body, err = p.collect(ctx, boxKey{from, g.topic, g.number}); err != nil {
		return g.tolerate(err)
	}
	in := &pb.Blocks{}
	switch err := proto.Unmarshal(body, in); {
	case err == nil && in.GetFailure() != nil:
		return g.tolerate(p.cfg.decodeCause(in.GetFailure(), from))
	case err != nil || len(in.GetBlocks()) != count:
		cause := Cause{Broken, from, "it sent a malformed part of a gather"}
		p.Abort(cause)
		return cause
	}
	g.held = append(g.held, in.GetBlocks()...)
	return nil
}

// tolerate notes another rank's departure and returns any other error.
func (g *gathering) tolerate(err error) error {
	cause, ok := errors.AsType[Cause](err)
	if !ok || cause.Reason != Closed || cause.Rank == g.p.cfg.Rank || g.p.healthy.Err() != nil {
		return err
	}
	if g.spoilt == nil {
		g.spoilt = &cause
	}
	return nil
}
