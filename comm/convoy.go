package comm

import (
	"cmp"
	"context"

	"github.com/goccl/goccl/internal/engine"
	"github.com/goccl/goccl/internal/hostmem"
)

// currentCall is the latest collective, leaving out those that a convoy has begun ahead of
// the one it waits in. Any goroutine may call it.
func (c *Comm) currentCall() uint64 {
	calls := c.history.calls.Load()
	return calls - min(calls, c.engines.Ahead.Load())
}

// prepared returns a collective that can go straight to the engine, or nil.
func (h *hostSide) prepared(sig *signature) *engine.HostCall {
	// Without elements it goes by tokens.
	if h.calls == nil || h.calls[sig.place()].sig != *sig || sig.Count == 0 || hostmem.AnyDetached() {
		return nil
	}
	return &h.calls[sig.place()].call
}

func (h *hostSide) admits(call *engine.HostCall, k *Call) bool {
	return h.convoy.Admits(call, k.dst.bytes(), k.src.bytes())
}

// join begins a call that the convoy admits.
func (h *hostSide) join(ctx context.Context, call *engine.HostCall, k *Call, sig *signature) error {
	seq, err := h.comm.begin(ctx, sig)
	if err == nil {
		h.comm.mayOutrun(sig, seq)
		h.convoy.Add(call, seq, k.dst.bytes(), k.src.bytes())
	}
	return err
}

// collectives does the batch's call at, with those after it that can share its convoy.
func (h *hostSide) collectives(ctx context.Context, b *batch, at int) (n int, err error) {
	calls, sigs := b.calls[at:], b.sigs[at:]
	for ; n < len(calls) && len(calls) > 1 && err == nil; n++ {
		k, call := &calls[n], h.prepared(&sigs[n])
		// A group's AllReduces must fuse alike on all ranks.
		if call == nil || !call.Convoys() || k.kind == kindAllReduce && !b.series || !h.admits(call, k) {
			break
		}
		err = h.join(ctx, call, k, &sigs[n])
	}
	if n == 0 {
		return 1, h.collective(ctx, &calls[0], &sigs[0])
	}
	return n, cmp.Or(h.convoy.Run(ctx), err)
}
