package comm

import (
	"bytes"
	"context"
	"slices"

	"github.com/goccl/goccl/internal/engine"
	"github.com/goccl/goccl/internal/planner"
	"github.com/goccl/goccl/transport"
)

// callCache keeps calls ready to run, each in the one place that its signature allows.
type callCache[C engine.HostCall | engine.DeviceCall] [256]struct {
	sig  signature
	call C
}

func (cache *callCache[C]) place(sig signature) (*signature, *C) {
	entry := &cache[uint64(sig)*0x9e3779b97f4a7c15>>56]
	return &entry.sig, &entry.call
}

type hostSide struct {
	engine  *engine.Host
	planner *planner.Planner
	routes  map[*planner.Option]*engine.HostRoute
	calls   callCache[engine.HostCall]
	// token is what a call without elements reduces, so that ranks still meet.
	token [1]uint8
}

func (c *Comm) reduceOnHost(ctx context.Context, sig signature, dst, src Buffer, op Op) error {
	if err := c.acquire(ctx); err != nil {
		return err
	}
	seq, err := c.begin(ctx, sig)
	if err == nil {
		err = c.runOnHost(ctx, sig, seq, dst, src, op)
	}
	if err != nil {
		err = c.fail(ctx, err)
	}
	c.release()
	return err
}

func (c *Comm) runOnHost(ctx context.Context, sig signature, seq uint64, dst, src Buffer, op Op) (err error) {
	if c.size == 1 && dst == src && op.Kind() != Scaled {
		return nil
	}
	if dst.count == 0 {
		if !c.job.CarriesHostMemory() {
			return c.meet(ctx, question(uint64(sig)))
		}
		dst, op = Slice(c.host.token[:]), Max
		src = dst
	}
	cached, call := c.host.calls.place(sig)
	if *cached != sig || call.Op != op {
		if *call, err = c.prepareOnHost(ctx, sig, dst, op); err != nil {
			return err
		}
		*cached = sig
	}
	return c.host.engine.Run(ctx, call, seq, dst.bytes(), src.bytes())
}

func (c *Comm) hostPlanner() *planner.Planner {
	if h := &c.host; h.planner == nil {
		h.planner = planner.ForHost(c.job, c.topology.wiring)
		h.routes = map[*planner.Option]*engine.HostRoute{}
	}
	return c.host.planner
}

func (c *Comm) prepareOnHost(ctx context.Context, sig signature, b Buffer, op Op) (_ engine.HostCall, err error) {
	h := &c.host
	choice := c.hostPlanner().Choose(&planner.Request{Count: b.count, Type: b.Type(), Op: op})
	if h.routes[choice.Option] == nil {
		option := choice.Option
		if h.routes[choice.Option], err = h.engine.Route(ctx, option.Plan(c.rank), option.Geometry.SlotBytes); err != nil {
			return engine.HostCall{}, err
		}
	}
	call := engine.Call{Tag: sig.tag(choice.Option.ID) + factorTag(op), Type: b.Type(), Op: op, Shape: choice.Shape}
	return h.engine.Prepare(h.routes[choice.Option], call), nil
}

// meet is a barrier over the control plane, at which all must say the same.
func (c *Comm) meet(ctx context.Context, word []byte) error {
	words, err := c.plane.Gather(ctx, "meet", word)
	if peer := slices.IndexFunc(words, func(w []byte) bool { return !bytes.Equal(w, word) }); peer >= 0 {
		return &engine.LinkError{Peer: peer, Err: transport.ErrTag}
	}
	return err
}
