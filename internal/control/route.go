package control

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goccl/goccl/internal/control/pb"
)

var errNoRoute = errors.New("no link leads there")

// carry takes an envelope to its rank: over the overlay, or failing that (a relay is
// frozen or has just gone) over a connection made for this one envelope. It may arrive twice.
func (p *Plane) carry(ctx context.Context, e *pb.Envelope) (*pb.Receipt, error) {
	relaying, cancel := context.WithTimeout(ctx, p.cfg.scaled(300*time.Millisecond, 4*time.Millisecond))
	defer cancel()
	receipt, err := p.forward(relaying, e)
	if err == nil || ctx.Err() != nil {
		return receipt, err
	}
	c, err := p.dialRank(ctx, int(e.GetTo()))
	if err != nil {
		return nil, err
	}
	defer c.close()
	return pb.NewOverlayClient(c).Deliver(ctx, e)
}

// forward accepts an envelope for this rank, or passes it one hop on.
func (p *Plane) forward(ctx context.Context, e *pb.Envelope) (*pb.Receipt, error) {
	if int(e.GetTo()) == p.cfg.Rank {
		return p.accept(e), nil
	}
	l := p.nextHop(int(e.GetTo()))
	if l == nil {
		return nil, errNoRoute
	}
	select {
	case <-l.ready:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if l.rpc == nil {
		return nil, errNoRoute
	}
	return l.rpc.Deliver(ctx, e)
}

// nextHop picks the longest link that does not overshoot, so a route cannot loop.
func (p *Plane) nextHop(to int) *link {
	p.mu.Lock()
	defer p.mu.Unlock()
	var best *link
	for l := range p.links {
		d := p.distance(l.peer)
		if p.dialled[l.peer] == l && p.standing[l.peer] == present && d <= p.distance(to) &&
			(best == nil || d > p.distance(best.peer)) {
			best = l
		}
	}
	return best
}

// Deliver serves a peer's envelope.
func (s overlayServer) Deliver(ctx context.Context, e *pb.Envelope) (*pb.Receipt, error) {
	if err := s.admit(ctx, e.GetEpoch(), e.GetFrom()); err != nil {
		return nil, err
	}
	if !s.p.cfg.isRank(e.GetTo()) || len(e.GetTopic()) > MaxTopic || e.GetGather() == 0 && len(e.GetBody()) > MaxMessage {
		return nil, status.Error(codes.InvalidArgument, "malformed envelope")
	}
	return s.p.forward(ctx, e)
}

func (p *Plane) envelope(to int, body []byte) *pb.Envelope {
	return &pb.Envelope{Epoch: p.roster.GetEpoch(), From: int64(p.cfg.Rank), To: int64(to), Body: body}
}
