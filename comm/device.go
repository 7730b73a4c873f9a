package comm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/goccl/goccl/internal/engine"
	"github.com/goccl/goccl/internal/planner"
	"github.com/goccl/goccl/kernels/gpu"
)

// gpuSide does calls on device memory. Unless every rank has named its GPU, it
// is empty until the first device call, so that a job on host memory never
// starts CUDA.
type gpuSide struct {
	comm    *Comm
	ordinal *atomic.Int64                 // the family's
	engine  atomic.Pointer[engine.Device] // nil until open

	opening sync.Mutex            // guards the following, and changes of engine
	options *engine.DeviceOptions // nil until the ranks have agreed
	share   planner.Allowance     // of the family's
	ready   chan struct{}         // closed once options is set

	planner     *planner.Planner
	routes      map[*planner.Option]*engine.DeviceRoute
	calls       *callCache[engine.DeviceCall]
	allocations allocations
	// skipped sums up the calls that had no elements, and is part of every tag.
	skipped uint64
	warned  bool // of few hardware queues

	legs      legCache
	transfers []engine.DeviceTransfer
	pieces    []gpu.Piece
	scratch   engine.Memory // for fusion
	// unmatched sums, over all ranks, to 0 if every Send has had its Recv.
	unmatched uint64

	// The driver blocks a launch while the stream is full. The watchdog then
	// looks at the call's context.
	mu  sync.Mutex
	ctx context.Context
}

func (g *gpuSide) setContext(ctx context.Context) {
	g.mu.Lock()
	g.ctx = ctx
	g.mu.Unlock()
}

// runOnDevice blocks if q is nil.
func (c *Comm) runOnDevice(ctx context.Context, b *batch, q *Queue) error {
	g := &c.gpu
	device := g.engine.Load()
	// A stale description costs only a check, as long as it exposes nothing.
	g.allocations.forget(q != nil && device != nil && !device.Imports())
	empty := true
	for i := range b.calls {
		k := &b.calls[i]
		if err := c.checkDevice("dst", &k.dst); err != nil {
			return err
		}
		if err := c.checkDevice("src", &k.src); err != nil {
			return err
		}
		empty = empty && !k.kind.twoSided() && !b.sigs[i].joinsGPUs()
	}
	if g.planner == nil && c.size > 2 && !empty && !slices.ContainsFunc(b.sigs, signature.joinsGPUs) {
		return refuse("the ranks have yet to learn of each other's GPUs: before a Send or Recv of device memory, " +
			"join with WithDevice on every rank, or call WarmUpDevice")
	}
	c.countBatch(b)
	g.setContext(ctx)
	err := c.launchBatch(ctx, b, q, empty)
	g.setContext(nil) //nolint:staticcheck // there is no call
	switch {
	case err == nil:
		return nil
	case errors.Is(err, engine.ErrCapture):
		return fmt.Errorf("%w: %w", ErrArgument, err)
	}
	return c.failOnDevice(ctx, err)
}

func (c *Comm) launchBatch(ctx context.Context, b *batch, q *Queue, empty bool) (err error) {
	g := &c.gpu
	if empty { // they name no GPU, and need none
		for i := 0; i < len(b.calls) && err == nil; i++ {
			err = g.collective(ctx, &b.calls[i], &b.sigs[i])
		}
		return err
	}
	if g.planner == nil {
		if err = c.startDeviceFor(ctx, b); err != nil {
			return err
		}
	}
	device := g.engine.Load()
	if device == nil {
		if device, err = g.open(); err != nil {
			return err
		}
	}
	if q == nil {
		err = device.BeginBlocking(ctx)
	} else {
		err = device.Begin(q.stream)
	}
	if err == nil {
		err = c.run(ctx, g, b)
	}
	if err == nil {
		err = device.End(ctx)
	}
	return err
}

// startDeviceFor counts as a call, so that a rank that makes another is found out.
// It has the place and the signature of the first collective with elements, and so
// does and removes the empty ones before that. But of two ranks, either may make
// a transfer with the other in an earlier call, which knows of no collective.
func (c *Comm) startDeviceFor(ctx context.Context, b *batch) error {
	sig := startByTransfer
	paired := c.size == 2 && slices.ContainsFunc(b.calls, func(k Call) bool { return k.kind.twoSided() && k.rank != c.rank })
	if first := slices.IndexFunc(b.sigs, signature.joinsGPUs); first >= 0 && !paired {
		sig = b.sigs[first]
		kept := 0
		for i := range first {
			if b.calls[i].kind.twoSided() {
				b.calls[kept], b.sigs[kept] = b.calls[i], b.sigs[i]
				kept++
			} else if err := c.gpu.collective(ctx, &b.calls[i], &b.sigs[i]); err != nil {
				return err
			}
		}
		b.calls, b.sigs = slices.Delete(b.calls, kept, first), slices.Delete(b.sigs, kept, first)
	}
	if _, err := c.begin(ctx, &sig); err != nil {
		return err
	}
	return c.startDevice(ctx)
}

// joinsGPUs reports whether all ranks make the call, and use their GPUs for it.
func (s signature) joinsGPUs() bool {
	return s.Kind == kindAllToAllV || s.Kind != kindSend && s.Count > 0
}

// failOnDevice is fail, and then takes the buffers back from all kernels.
func (c *Comm) failOnDevice(ctx context.Context, err error) error {
	err = c.fail(ctx, err)
	if device := c.gpu.engine.Load(); device != nil {
		device.Abort()
		device.Recall()
	}
	return err
}

func (g *gpuSide) collectives(ctx context.Context, b *batch, at int) (int, error) {
	return 1, g.collective(ctx, &b.calls[at], &b.sigs[at])
}

func (g *gpuSide) collective(ctx context.Context, k *Call, sig *signature) error {
	dst, src := g.allocations.memory(&k.dst), g.allocations.memory(&k.src)
	return g.launch(ctx, sig, k.counts, &dst, &src, nil)
}

func (g *gpuSide) launch(ctx context.Context, sig *signature, counts []int, dst, src *engine.Memory, pieces []gpu.Piece) error {
	seq, err := g.comm.begin(ctx, sig)
	if err != nil {
		return err
	}
	g.comm.unchecked.Store(seq)
	if sig.Count == 0 {
		// Kernels do not count this call, and a rank that made an extra one must not pass for being in step.
		if g.skipped = mix(g.skipped, sig.hash()+seq); g.calls != nil {
			clear(g.calls[:])
		}
		return nil
	}
	if g.calls == nil {
		g.calls = new(callCache[engine.DeviceCall])
	}
	device, p := g.engine.Load(), &g.calls[sig.place()]
	if p.sig != *sig {
		p.sig = signature{}
		choice, call := choose(g.planner, sig, counts, &p.bounds)
		route, err := g.route(ctx, choice.Option, *sig)
		if err != nil {
			return err
		}
		call.Tag += g.skipped
		p.sig, p.call = *sig, device.Prepare(route, call, choice.Lanes, choice.Lines)
	}
	return device.Launch(ctx, &p.call, dst, src, pieces)
}

func (g *gpuSide) route(ctx context.Context, o *planner.Option, sig signature) (*engine.DeviceRoute, error) {
	if route := g.routes[o]; route != nil {
		return route, nil
	}
	during := sig
	barrier := func(ctx context.Context, flag bool) (bool, error) { return g.comm.meet(ctx, &during, flag) }
	route, err := g.engine.Load().Route(ctx, o.Plan(g.comm.rank), o.Geometry, o.MaxPeers, barrier)
	g.routes[o] = route
	return route, err
}

func (g *gpuSide) transfer(peer int, dst, src *Buffer, sig *signature) {
	if self := g.comm.rank; peer != self && src.Type() != 0 {
		g.unmatched += mix(uint64(self)<<32, uint64(peer))
	} else if peer != self {
		g.unmatched -= mix(uint64(peer)<<32, uint64(self))
	}
	for _, leg := range g.legs.of(g.planner, sig, peer == g.comm.rank) {
		t := engine.DeviceTransfer{Peer: peer, Send: src.Type() != 0, Call: leg.Call, Lanes: leg.lanes}
		t.After = g.comm.history.calls.Load()
		if leg.token {
			t.Dst.Ptr, t.Src.Ptr = g.engine.Load().Tokens()
		} else {
			t.Dst, t.Src = g.allocations.memory(dst), g.allocations.memory(src)
		}
		g.transfers = append(g.transfers, t)
	}
}

func (g *gpuSide) flush(ctx context.Context) error {
	list := g.transfers
	if g.transfers = list[:0]; len(list) == 0 {
		return nil
	}
	device := g.engine.Load()
	if device.Tenants != nil && device.Tenants.FewQueues() && device.Tenants.First() && !g.warned {
		g.warned = true
		g.comm.log.Warn("ranks that share a process and a GPU may share a hardware queue, in which a Send or Recv " +
			"can hold back its other end for good; set CUDA_DEVICE_MAX_CONNECTIONS=32 before CUDA starts")
	}
	return device.Transfer(ctx, list)
}
