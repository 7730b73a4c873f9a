package control

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/goccl/goccl/internal/control/pb"
)

// strides lists how far round the ring each rank dials. Two short strides keep the ring
// whole round a frozen rank; the rest grow eightfold, because handshakes dominate start-up.
func strides(size int) []int {
	all := []int{1, 2}[:min(2, size-1)]
	for s := 8; 2*s < size; s *= 8 {
		all = append(all, s)
	}
	return all
}

// targetLocked returns the first rank present at or beyond a stride.
func (p *Plane) targetLocked(stride int) (rank int, ok bool) {
	for d := stride; d < p.cfg.Size; d++ {
		if p.standing[p.after(d)] == present {
			return p.after(d), true
		}
	}
	return 0, false
}

// repairLocked dials each stride's target that is not yet linked. A target changes
// only when it goes, so no living link is ever dropped.
func (p *Plane) repairLocked() {
	p.repairAt = time.Time{}
	if p.relieved {
		return
	}
	for _, stride := range strides(p.cfg.Size) {
		if rank, ok := p.targetLocked(stride); ok && p.dialled[rank] == nil {
			l := p.addLinkLocked(rank)
			p.dialled[rank] = l
			p.workers.Go(func() { p.openLink(l) })
		}
	}
}

// repairWithinLocked schedules a repair.
func (p *Plane) repairWithinLocked(d time.Duration) {
	if at := time.Now().Add(d); p.repairAt.IsZero() || at.Before(p.repairAt) {
		p.repairAt = at
	}
}

// unlinkedLocked lists the first neighbours that have been neither heard nor seen off.
func (p *Plane) unlinkedLocked() []int {
	var ranks []int
	for _, stride := range strides(p.cfg.Size) {
		to, from := p.after(stride), p.after(-stride)
		if l := p.dialled[to]; p.standing[to] != left && (l == nil || !l.heard) {
			ranks = append(ranks, to)
		}
		if p.standing[from] != left && !p.greeted[from] {
			ranks = append(ranks, from)
		}
	}
	return ranks
}

func (p *Plane) dialRank(ctx context.Context, rank int) (*client, error) {
	return p.dialer.dialAny(ctx, p.endpointsOf(rank), p.roster.GetMembers()[rank].GetName())
}

// overlayServer keeps the gRPC methods out of Plane's API.
type overlayServer struct {
	pb.UnimplementedOverlayServer
	p *Plane
}

// admit holds a call until this rank has the roster, then checks the caller against it.
func (s overlayServer) admit(ctx context.Context, epoch uint64, from int64) error {
	select {
	case <-s.p.introduced:
	case <-ctx.Done():
		return ctx.Err()
	}
	if epoch != s.p.roster.GetEpoch() || !s.p.cfg.isRank(from) || from == int64(s.p.cfg.Rank) {
		return status.Error(codes.FailedPrecondition, "the caller is not a peer in this epoch")
	}
	return nil
}
