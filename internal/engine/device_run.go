package engine

import (
	"context"
	"errors"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/devmem"
	"github.com/goccl/goccl/kernels"
	"github.com/goccl/goccl/kernels/gpu"
)

// ErrCapture says that a call cannot go into a graph. Nothing has been queued.
var ErrCapture = errors.New("a call over tcp cannot be captured in a CUDA graph")

// DeviceCall is a Call made ready to run any number of times.
type DeviceCall struct {
	Call
	route           *DeviceRoute
	function        cuda.Function
	blocks, threads int
	args            gpu.Args
}

// Memory is a buffer on the GPU, and the allocation that it lies in.
type Memory struct {
	Ptr  cuda.Ptr
	Info cuda.Info
}

// Prepare binds a call to a route. Each channel gets the given number of
// lanes, whose messages are in lines or in bulk.
func (d *Device) Prepare(r *DeviceRoute, c Call, lanes int, lines bool) DeviceCall {
	a, threads := r.bulk, gpu.Threads
	if lines {
		// A thread takes 8 bytes, and idle warps only slow the barriers.
		const warp = 32
		a = r.lines
		threads = min(threads, (max(c.Shape.ChunkLen*c.Type.Size()/8, int(a.MaxOperands))+warp-1)/warp*warp+warp)
	}
	a.Tag, a.Type, a.Op, a.Factor = c.Tag, uint32(c.Type), uint32(c.Op.Kind()), c.Op.Factor()
	a.Count, a.BlockLen, a.ChunkLen = uint64(c.Shape.Count), uint64(c.Shape.BlockLen), uint32(c.Shape.ChunkLen)
	a.Rounds = uint64((c.Shape.Chunks() + lanes - 1) / lanes)
	a.Size, a.WideSize, a.Scale = uint32(c.Type.Size()), uint32(kernels.Accumulator(c.Type, c.Op).Size()), 1
	if c.Op == kernels.Avg {
		a.Scale = kernels.AvgScale(c.Type, d.Size)
	}
	if !d.Gated {
		lanes *= len(r.plan.Channels)
	}
	return DeviceCall{Call: c, route: r, function: d.GPU.functions[gpu.KernelName(c.Type, c.Op, lines)], blocks: lanes, threads: threads, args: a}
}

// Run does a call and waits for it. It comes after the rank's queued calls,
// and after the work on the legacy default stream. After an error the caller
// must Abort and Recall.
func (d *Device) Run(ctx context.Context, c *DeviceCall, dst, src *Memory) error {
	if err := d.await(ctx, func() (bool, error) { return d.GPU.Query(0) }); err != nil {
		return err
	}
	if err := d.settle(ctx); err != nil {
		return err
	}
	if err := d.bind(ctx, c, dst, src); err != nil {
		return err
	}
	if d.Tenants != nil {
		if err := d.Tenants.arriveAndWait(ctx, d.Rank); err != nil {
			return err
		}
	}
	if err := d.launch(c, d.stream, gpu.Counted|gpu.Notify); err != nil {
		return err
	}
	return d.awaitIdle(ctx)
}

// settle waits for the queued calls.
func (d *Device) settle(ctx context.Context) error {
	if err := d.notifyWhenIdle(); err != nil {
		return err
	}
	return d.awaitIdle(ctx)
}

// Enqueue puts a call on a stream, after the rank's calls on other streams.
func (d *Device) Enqueue(ctx context.Context, c *DeviceCall, dst, src *Memory, s cuda.Stream) error {
	capturing, err := d.GPU.Capturing(s)
	if err != nil {
		return err
	}
	if capturing && len(c.route.relays) > 0 {
		return ErrCapture
	}
	if err := d.fault(); err != nil {
		return err
	}
	if err := d.bind(ctx, c, dst, src); err != nil {
		return err
	}
	if capturing {
		return d.launch(c, s, 0)
	}
	if s != d.lastStream && !d.reached(d.launched) {
		d.ops = append(d.ops[:0], cuda.WaitAtLeast32(d.finished, d.launched))
		if err := d.GPU.Batch(s, d.ops); err != nil {
			return err
		}
	}
	flags := uint32(gpu.Counted)
	if len(c.route.relays) > 0 {
		flags |= gpu.Notify // or the relays would not know when to rest
	}
	if err := d.launch(c, s, flags); err != nil || d.Tenants == nil {
		return err
	}
	return d.Tenants.queued(ctx, d.Rank)
}

// bind sets d.args to the call on these buffers.
func (d *Device) bind(ctx context.Context, c *DeviceCall, dst, src *Memory) (err error) {
	a := &d.args
	*a = c.args
	a.Src, a.Dst = uint64(src.Ptr), uint64(dst.Ptr)
	if a.Flags&gpu.Expose == 0 || len(c.route.importers) == 0 {
		return nil
	}
	if a.SrcViews, err = d.expose(ctx, c.route, src, gpu.SrcPeerAccessible); err == nil {
		a.DstViews, err = d.expose(ctx, c.route, dst, gpu.DstPeerAccessible)
	}
	return err
}

// expose works out how partners on other GPUs or in other processes reach a buffer.
func (d *Device) expose(ctx context.Context, r *DeviceRoute, m *Memory, accessible uint32) (views uint64, err error) {
	if region := devmem.Find(m.Info.Base); region != nil {
		table, err := d.viewsOf(ctx, r, region)
		return uint64(table), err
	}
	// Peer access covers cuMemAlloc's memory, but neither pools nor mappings
	// that their owner has made for one GPU.
	if m.Info.Plain {
		d.args.Flags |= accessible
	}
	return 0, nil
}

func (d *Device) launch(c *DeviceCall, s cuda.Stream, flags uint32) (err error) {
	target := d.launched + uint32(c.blocks)
	if flags&gpu.Notify != 0 {
		// The relays start first: a long gated call fills the stream as it is queued.
		defer func(before uint32) {
			if err != nil {
				d.notified.Store(before)
			}
		}(d.notified.Swap(target))
		for _, link := range c.route.relays {
			link.Wake()
		}
	}
	if a := &d.args; d.Gated {
		err = d.launchGated(c, s, flags, target)
	} else {
		a.Flags, a.FinishedTarget = a.Flags|flags, target
		launch := d.GPU.LaunchEarly
		if flags != gpu.Counted { // no kernel to follow, or a graph
			launch = d.GPU.Launch
		}
		err = launch(c.function, c.blocks, c.threads, a.SharedBytes(), s, a.Bytes())
	}
	if err == nil && flags&gpu.Counted != 0 {
		d.launched, d.lastStream = target, s
	}
	return err
}
