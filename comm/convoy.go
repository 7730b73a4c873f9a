package comm

import (
	"context"
	"slices"

	"github.com/goccl/goccl/internal/engine"
	"github.com/goccl/goccl/internal/hostmem"
)

// convoyCalls bounds the search for calls that use each other's buffers, which is quadratic.
const convoyCalls = 16

// collectives does the batch's call at, with those after it that can share its convoy.
func (h *hostSide) collectives(ctx context.Context, b *batch, at int) (int, error) {
	var trips [convoyCalls]engine.Trip
	calls, sigs := b.calls[at:], b.sigs[at:]
	n := 0
	for ; n < min(len(calls), convoyCalls) && len(calls) > 1; n++ {
		k, call := &calls[n], h.planned(&sigs[n])
		if trips[n].Call = call; call == nil || !call.Follows(trips[0].Call) || !b.mayConvoy(k, calls[:n]) {
			break
		}
	}
	if n < 2 || hostmem.AnyDetached() {
		return 1, h.collective(ctx, &calls[0], &sigs[0])
	}
	for i := range n {
		seq, err := h.comm.begin(ctx, &sigs[i])
		if err != nil {
			return n, err
		}
		h.comm.mayOutrun(&sigs[i], seq)
		trips[i].Seq, trips[i].Dst, trips[i].Src = seq, calls[i].dst.bytes(), calls[i].src.bytes()
	}
	return n, h.engine.Convoy(ctx, trips[:n])
}

// mayConvoy reports whether a call may begin before some earlier ones have ended.
func (b *batch) mayConvoy(k *Call, earlier []Call) bool {
	switch {
	case k.dst.count == 0 && k.src.count == 0: // it may go by tokens
		return false
	case !b.series: // a group's buffers are apart, but its AllReduces fuse alike on all ranks
		return k.kind != kindAllReduce
	}
	return !slices.ContainsFunc(earlier, func(other Call) bool { return k.mayWrite(&other) || other.mayWrite(k) })
}
