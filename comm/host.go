package comm

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"sync"

	"github.com/goccl/goccl/internal/engine"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/internal/planner"
	"github.com/goccl/goccl/internal/spin"
	"github.com/goccl/goccl/transport"
)

// hostSide does calls on host memory.
type hostSide struct {
	comm    *Comm
	engine  *engine.Host
	ready   chan struct{} // closed once engine and planner are set
	planner func() *planner.Planner
	share   planner.Allowance // of the family's scratch
	routes  map[*planner.Option]*engine.HostRoute
	calls   *callCache[engine.HostCall]

	convoy engine.Convoy

	legs      legCache
	transfers []engine.HostTransfer
	// scratch is for fusion. Peers can map it, so packing is the only copy.
	scratch []byte
	// tokens stand in for the buffers of a call without elements.
	tokens [2][1]byte
}

func (h *hostSide) start(c *Comm, job *planner.Job) {
	h.comm, h.routes = c, map[*planner.Option]*engine.HostRoute{}
	h.planner = sync.OnceValue(func() *planner.Planner { return planner.ForHost(job, c.topology.wiring) })
	h.engine = engine.NewHost(&c.engines, func() int { return h.planner().Transfer(1, 1).Option.Geometry.SlotBytes })
}

func (h *hostSide) close(sound bool) error {
	f := h.comm.family
	err := errors.Join(h.engine.Close(sound && f.divided.Load()), f.leave(h.share))
	if h.scratch != nil {
		err = errors.Join(err, hostmem.Free(h.scratch))
	}
	return err
}

func (h *hostSide) collective(ctx context.Context, k *Call, sig *signature) error {
	c := h.comm
	seq, err := c.begin(ctx, sig)
	if err != nil {
		return err
	}
	dst, src := k.dst.bytes(), k.src.bytes()
	if hostmem.AnyDetached() {
		if err := errors.Join(hostmem.Renew(dst), hostmem.Renew(src)); err != nil {
			return err
		}
	}
	switch {
	case sig.Count == 0 && !c.job.CarriesHostMemory():
		_, err := c.meet(ctx, sig, false)
		return err
	case sig.Count == 0:
		dst, src = h.tokens[0][:], h.tokens[1][:]
	case c.size == 1 && sig.Kind == kindAllReduce && k.dst == k.src && sig.Op.Kind() != Scaled:
		return nil
	default:
		c.mayOutrun(sig, seq)
	}
	if h.calls == nil {
		h.calls = new(callCache[engine.HostCall])
	}
	p := &h.calls[sig.place()]
	if p.sig != *sig {
		p.sig = signature{}
		choice, call := choose(h.planner(), sig, k.counts, &p.bounds)
		route, err := h.route(ctx, choice.Option)
		if err != nil {
			return err
		}
		p.sig, p.call = *sig, route.Prepare(call)
	}
	return p.call.Run(ctx, seq, dst, src)
}

// mayOutrun tells the watchdog of a call that may end before some ranks have begun it.
func (c *Comm) mayOutrun(sig *signature, seq uint64) {
	if sig.Kind != kindAllReduce {
		spin.Publish64(&c.unchecked, seq)
	}
}

func (h *hostSide) route(ctx context.Context, o *planner.Option) (route *engine.HostRoute, err error) {
	if route = h.routes[o]; route == nil {
		route, err = h.engine.Route(ctx, o.Plan(h.comm.rank), o.Geometry.SlotBytes)
		h.routes[o] = route
	}
	return route, err
}

func (h *hostSide) fusionBytes() int { return h.planner().FusionBytes() }

func (h *hostSide) fused(ctx context.Context, calls []Call, sig *signature) (err error) {
	if h.scratch == nil {
		if h.scratch, err = hostmem.Alloc(h.fusionBytes()); err != nil {
			return err
		}
	}
	at := 0
	for i := range calls {
		copy(h.scratch[at:], calls[i].src.bytes())
		at += padded(calls[i].src.size())
	}
	all := Bytes(h.scratch[:at], sig.Type)
	if err := h.collective(ctx, &Call{dst: all, src: all}, sig); err != nil {
		return err
	}
	// From the end, which is still in the cache.
	for i := len(calls) - 1; i >= 0; i-- {
		at -= padded(calls[i].dst.size())
		copy(calls[i].dst.bytes(), h.scratch[at:])
	}
	return nil
}

func (h *hostSide) transfer(peer int, dst, src *Buffer, sig *signature) {
	legs := h.legs.of(h.planner(), sig, peer == h.comm.rank)
	for i := range legs {
		h.transfers = slices.Grow(h.transfers, 1)[:len(h.transfers)+1]
		t := &h.transfers[len(h.transfers)-1]
		t.Peer, t.Send, t.Call, t.Dst, t.Src = peer, src.Type() != 0, legs[i].Call, dst.bytes(), src.bytes()
		if legs[i].token {
			t.Dst, t.Src = h.tokens[0][:], h.tokens[1][:]
		}
	}
}

func (h *hostSide) flush(ctx context.Context) error {
	if len(h.transfers) == 0 {
		return nil
	}
	err := h.engine.Transfer(ctx, h.transfers)
	for i := range h.transfers {
		h.transfers[i].Dst, h.transfers[i].Src = nil, nil
	}
	h.transfers = h.transfers[:0]
	return err
}

// meet is a barrier over the control plane, within a call that all must agree
// on. It reports whether any rank has raised the flag.
func (c *Comm) meet(ctx context.Context, sig *signature, flag bool) (bool, error) {
	word := binary.LittleEndian.AppendUint64(nil, sig.hash())
	mine := word
	if flag {
		mine = append(mine, 1)
	}
	words, err := c.plane.Gather(ctx, "meet", mine)
	if peer := slices.IndexFunc(words, func(w []byte) bool { return !bytes.HasPrefix(w, word) }); peer >= 0 {
		return false, &engine.LinkError{Peer: peer, Err: transport.ErrTag}
	}
	return slices.ContainsFunc(words, func(w []byte) bool { return len(w) > len(word) }), err
}
