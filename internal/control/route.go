package control

import (
	"bytes"
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goccl/goccl/internal/control/pb"
)

// frameBytes is where a frame stops taking mail, so that news need not wait for much.
const frameBytes = 1 << 20

// relayTime is how long an idle overlay may take over an envelope.
func (p *Plane) relayTime() time.Duration {
	return p.cfg.scaled(300*time.Millisecond, 8*time.Millisecond)
}

// carry takes an envelope to its rank: over the overlay, or failing that (a relay is
// frozen or has just gone) over a connection made for this one envelope. It may arrive twice.
func (p *Plane) carry(ctx context.Context, e *pb.Envelope) (*pb.Receipt, error) {
	if receipt := p.relay(ctx, e); !receipt.GetUndelivered() {
		return receipt, nil
	} else if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	c, err := p.dialRank(ctx, int(e.GetTo()))
	if err != nil {
		return nil, err
	}
	defer c.close()
	return pb.NewOverlayClient(c).Deliver(ctx, e)
}

func (p *Plane) relay(ctx context.Context, e *pb.Envelope) *pb.Receipt {
	if int(e.GetTo()) == p.cfg.Rank {
		return p.accept(e)
	}
	for start := time.Now(); ; {
		outcome, sent := make(chan *pb.Receipt, 1), time.Now()
		p.mu.Lock()
		p.passLocked(e, func(r *pb.Receipt) {
			if outcome <- r; !r.GetUndelivered() {
				p.roundTrip += (time.Since(sent) - p.roundTrip) / 4
			}
		})
		whole := len(p.departures) == 0 && len(p.doubts) == 0
		p.mu.Unlock()
		receipt := p.awaitReceipt(ctx, outcome, start)
		// While no rank has gone, a relay that finds no way on is still joining.
		if !receipt.GetUndelivered() || !whole || p.patienceLeft(start) <= 0 || !sleep(ctx, p.relayTime()/64) {
			return receipt
		}
	}
}

// awaitReceipt gives up on a relay that is stuck, but not on one that is as slow as the rest:
// a handshake for each envelope would slow an overloaded job further.
func (p *Plane) awaitReceipt(ctx context.Context, outcome <-chan *pb.Receipt, start time.Time) *pb.Receipt {
	for left := p.patienceLeft(start); left > 0 && ctx.Err() == nil; left = p.patienceLeft(start) {
		select {
		case receipt := <-outcome:
			return receipt
		case <-time.After(left):
		case <-ctx.Done():
		}
	}
	return &pb.Receipt{Undelivered: true}
}

func (p *Plane) patienceLeft(start time.Time) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.relayTime() + min(8*p.roundTrip, p.cfg.Silence/2) - time.Since(start)
}

// passLocked sends an envelope one hop on. Unless the plane shuts down, done runs once,
// under the lock: when the receipt is back, or the link has ended or fallen silent.
func (p *Plane) passLocked(e *pb.Envelope, done func(*pb.Receipt)) {
	l := p.nextHopLocked(int(e.GetTo()))
	if l == nil {
		done(&pb.Receipt{Undelivered: true})
		return
	}
	l.parcelled++
	l.awaited[l.parcelled] = done
	l.parcels = append(l.parcels, &pb.Parcel{Number: l.parcelled, Content: &pb.Parcel_Envelope{Envelope: e}})
	nudge(l.wake)
}

// nextHopLocked picks the link that ends nearest the rank, either way round the ring.
// Every hop comes nearer, so a route cannot loop.
func (p *Plane) nextHopLocked(to int) (best *link) {
	gap := func(rank int) int {
		ahead := (to - rank + p.cfg.Size) % p.cfg.Size
		return min(ahead, p.cfg.Size-ahead)
	}
	least := gap(p.cfg.Rank)
	for l := range p.links {
		if p.standing[l.peer] == present && gap(l.peer) < least {
			best, least = l, gap(l.peer)
		}
	}
	return best
}

// takeParcels returns the next frame's mail.
func (l *link) takeParcels() []*pb.Parcel {
	n := 0
	for size := 0; n < len(l.parcels) && size < frameBytes; n++ {
		size += len(l.parcels[n].GetEnvelope().GetBody()) + len(l.parcels[n].GetReceipt().GetAnswer())
	}
	taken := l.parcels[:n:n]
	if l.parcels = l.parcels[n:]; len(l.parcels) > 0 {
		nudge(l.wake)
	} else {
		l.parcels = nil
	}
	return taken
}

// returnParcels gives up on all mail that is under way on the link.
func (l *link) returnParcels() {
	for _, done := range l.awaited {
		done(&pb.Receipt{Undelivered: true})
	}
	clear(l.awaited)
	l.parcels = nil
}

// unpackLocked takes in a parcel that came over l.
func (p *Plane) unpackLocked(l *link, parcel *pb.Parcel) {
	p.counts.Messages++
	number, e := parcel.GetNumber(), parcel.GetEnvelope()
	if e == nil {
		if done := l.awaited[number]; done != nil {
			delete(l.awaited, number)
			done(parcel.GetReceipt())
		}
		return
	}
	replyLocked := func(r *pb.Receipt) {
		l.parcels = append(l.parcels, &pb.Parcel{Number: number, Content: &pb.Parcel_Receipt{Receipt: r}})
		nudge(l.wake)
	}
	switch {
	case !p.wellFormed(e):
		p.failLocked(Cause{Broken, l.peer, "it passed on a malformed envelope"})
	case p.standing[e.GetFrom()] == lost:
		replyLocked(&pb.Receipt{Undelivered: true})
	case int(e.GetTo()) != p.cfg.Rank:
		p.passLocked(e, replyLocked)
	case e.GetSequence() != 0:
		p.fileLocked(e)
		replyLocked(&pb.Receipt{})
	default:
		p.workers.Go(func() {
			receipt := p.accept(e)
			p.mu.Lock()
			defer p.mu.Unlock()
			replyLocked(receipt)
		})
	}
}

func (p *Plane) wellFormed(e *pb.Envelope) bool {
	return p.cfg.isRank(e.GetFrom()) && p.cfg.isRank(e.GetTo()) && len(e.GetTopic()) <= MaxTopic &&
		(e.GetGather() != 0 || len(e.GetBody()) <= MaxMessage)
}

// Deliver serves an envelope that its sender brings in person.
func (s overlayServer) Deliver(ctx context.Context, e *pb.Envelope) (*pb.Receipt, error) {
	if err := s.admit(ctx, e.GetEpoch(), e.GetFrom()); err != nil {
		return nil, err
	}
	p := s.p
	if !p.wellFormed(e) || int(e.GetTo()) != p.cfg.Rank {
		return nil, status.Error(codes.InvalidArgument, "malformed envelope")
	}
	p.mu.Lock()
	p.counts.Connections++
	p.counts.Messages++
	unheeded := p.standing[e.GetFrom()] == lost
	p.mu.Unlock()
	if unheeded {
		return nil, status.Error(codes.FailedPrecondition, "the job has given the caller up as lost")
	}
	return p.accept(e), nil
}

// envelope copies body, since a link may hold it after the sender has given up.
func (p *Plane) envelope(to int, body []byte) *pb.Envelope {
	return &pb.Envelope{Epoch: p.roster.GetEpoch(), From: int64(p.cfg.Rank), To: int64(to), Body: bytes.Clone(body)}
}
