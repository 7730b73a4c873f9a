package control

import (
	"bytes"
	"context"
	"errors"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/goccl/goccl/internal/control/pb"
)

// Gather returns every rank's contribution, by rank. No rank returns before all have
// called, so it is also a barrier. The n-th Gather on a topic meets the n-th on every
// other rank, and shares nothing with Send and Recv. If a rank has left without taking
// part, Gather fails on all. A rank whose ctx ends must Abort or Close to release the rest.
//
// The blocks go up a binomial tree and the whole comes back down: 2 log2(Size) rounds,
// but only two messages for each rank, and most of them between neighbours.
func (p *Plane) Gather(ctx context.Context, topic string, mine []byte) ([][]byte, error) {
	if err := p.check(p.cfg.Rank, topic, mine); err != nil {
		return nil, err
	}
	if err := context.Cause(p.healthy); err != nil {
		return nil, err
	}
	p.mu.Lock()
	p.gathers[topic]++
	g := gathering{p: p, topic: topic, number: p.gathers[topic]}
	p.mu.Unlock()
	all, err := g.run(ctx, [][]byte{bytes.Clone(mine)})
	switch {
	case err != nil:
		return nil, err
	case g.spoilt != nil:
		return nil, *g.spoilt
	}
	return all, nil
}

type gathering struct {
	p      *Plane
	topic  string
	number uint64
	// spoilt names a rank that left. It travels on in place of the blocks, to the ranks
	// that depend on the leaver only through this one.
	spoilt *Cause
}

// run plays this rank's node, whose subtree is the ranks up to its lowest set bit ahead.
func (g *gathering) run(ctx context.Context, held [][]byte) ([][]byte, error) {
	rank, size := g.p.cfg.Rank, g.p.cfg.Size
	var children []int
	for span := 1; rank&span == 0 && rank+span < size; span *= 2 {
		blocks, err := g.receive(ctx, rank+span, min(span, size-rank-span))
		if err != nil {
			return nil, err
		}
		held, children = append(held, blocks...), append(children, rank+span)
	}
	if parent := rank & (rank - 1); rank > 0 {
		err := g.send(ctx, held, parent)
		if err == nil {
			held, err = g.receive(ctx, parent, size)
		}
		if err != nil {
			return nil, err
		}
	}
	slices.Reverse(children) // the deepest subtree first
	return held, g.send(ctx, held, children...)
}

func (g *gathering) send(ctx context.Context, blocks [][]byte, ranks ...int) error {
	if len(ranks) == 0 {
		return nil
	}
	out := &pb.Blocks{Joined: slices.Concat(blocks...), Lengths: make([]uint32, len(blocks))}
	for i, block := range blocks {
		out.Lengths[i] = uint32(len(block))
	}
	if g.spoilt != nil {
		out = &pb.Blocks{Failure: g.spoilt.encode()}
	}
	body, err := proto.Marshal(out)
	if err != nil {
		return err
	}
	if len(body) > maxWire-2*frameBytes {
		return errors.New("the ranks' contributions to a gather are over the limit of 2 GiB")
	}
	for _, rank := range ranks {
		g.countRound()
		if err := g.tolerate(g.p.Fragile().post(ctx, rank, g.topic, g.number, body)); err != nil {
			return err
		}
	}
	return nil
}

// receive returns no blocks if the gather is spoilt.
func (g *gathering) receive(ctx context.Context, from, count int) ([][]byte, error) {
	p := g.p
	g.countRound()
	body, err := p.Fragile().collect(ctx, boxKey{from, g.topic, g.number})
	if err != nil {
		return nil, g.tolerate(err)
	}
	in := &pb.Blocks{}
	if err = proto.Unmarshal(body, in); err == nil && in.GetFailure() != nil {
		return nil, g.tolerate(p.cfg.decodeCause(in.GetFailure(), from))
	}
	blocks := split(in.GetJoined(), in.GetLengths())
	if err != nil || len(blocks) != count {
		cause := Cause{Broken, from, "it sent a malformed part of a gather"}
		p.Abort(cause)
		return nil, cause
	}
	return blocks, nil
}

// split returns nil if the lengths are more than there is.
func split(joined []byte, lengths []uint32) [][]byte {
	blocks := make([][]byte, len(lengths))
	for i, n := range lengths {
		if int(n) > len(joined) {
			return nil
		}
		blocks[i], joined = joined[:n:n], joined[n:]
	}
	return blocks
}

func (g *gathering) countRound() {
	g.p.mu.Lock()
	defer g.p.mu.Unlock()
	g.p.counts.Rounds++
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
