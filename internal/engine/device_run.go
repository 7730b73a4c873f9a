package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/devmem"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/kernels"
	"github.com/goccl/goccl/kernels/gpu"
)

// ErrCapture says that a call cannot go into a graph. Nothing has been queued.
var ErrCapture = errors.New("cannot be captured in a CUDA graph")

var errRelayed = fmt.Errorf("a call over ib or tcp %w", ErrCapture)

// nicLoanBytes is the shortest call that lends its buffers to NICs, for whose
// acknowledgements its kernel must then wait.
const nicLoanBytes = 64 << 10

const warp = 32

// DeviceCall is a Call made ready to run any number of times.
type DeviceCall struct {
	Call
	route           *DeviceRoute
	function        cuda.Function
	blocks, threads int
	args            gpu.Args
}

// Memory is a buffer on the GPU, and the allocation that it lies in. It is zero
// for a buffer that the rank's plan does not use.
type Memory struct {
	Ptr   cuda.Ptr
	Bytes int
	Info  cuda.Info
}

// Prepare binds a call to a route. Each channel gets the given number of
// lanes, whose messages are in lines or in bulk.
func (d *Device) Prepare(r *DeviceRoute, c Call, lanes int, lines bool) DeviceCall {
	if fitting := d.fit(r, lanes); fitting < lanes { // lines take no more rounds than were planned
		lanes, lines = fitting, false
	}
	a, threads := r.bulk, gpu.Threads
	if lines {
		// A thread takes 8 bytes, and idle warps only slow the barriers.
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
	if !c.Expose {
		a.Flags &^= gpu.Expose
	}
	if !lines && len(r.nics) > 0 && c.Shape.Count*c.Type.Size() >= nicLoanBytes {
		a.Flags |= gpu.NICLoans
	}
	if !d.Gated {
		lanes *= len(r.plan.Channels)
	}
	return DeviceCall{Call: c, route: r, function: d.GPU.reductions[reduction{c.Type, c.Op.Kind(), lines}], blocks: lanes, threads: threads, args: a}
}

// order says where the launches between Begin and End go.
type order struct {
	on                  cuda.Stream
	blocking, capturing bool
}

// BeginBlocking starts a series of launches that End waits for. They come after
// the rank's queued calls, and after the work on the legacy default stream.
// After an error in a series the caller must Abort and Recall.
func (d *Device) BeginBlocking(ctx context.Context) error {
	d.order = order{on: d.stream, blocking: true}
	if err := d.await(ctx, func() (bool, error) { return d.GPU.Query(0) }); err != nil {
		return err
	}
	return d.Settle(ctx)
}

// Begin starts a series of launches on a stream, after the rank's calls on others.
func (d *Device) Begin(s cuda.Stream) (err error) {
	d.order = order{on: s}
	if d.capturing, err = d.GPU.Capturing(s); err != nil {
		return err
	}
	if d.capturing && d.Lobby != nil { // replays would run unseen
		return fmt.Errorf("a call of a communicator without thread blocks of its own %w; close others before making it", ErrCapture)
	}
	if d.capturing {
		d.captured.Store(true)
	}
	if !d.capturing && s != d.lastStream && !d.reached(d.launched) {
		d.ops = append(d.ops, cuda.WaitAtLeast32(d.finished, d.launched))
		if err := d.flushOps(); err != nil {
			return err
		}
	}
	return d.fault()
}

// Captured reports whether a graph may refer to the engine's memory.
func (d *Device) Captured() bool { return d.captured.Load() }

// End ends a series.
func (d *Device) End(ctx context.Context) error {
	if d.blocking {
		return d.awaitIdle(ctx)
	}
	return nil
}

// Settle waits for the queued calls.
func (d *Device) Settle(ctx context.Context) error {
	if err := d.notifyWhenIdle(); err != nil {
		return err
	}
	return d.awaitIdle(ctx)
}

// Launch adds a collective to the series. With pieces, it copies them into src
// first, and out of dst last.
func (d *Device) Launch(ctx context.Context, c *DeviceCall, dst, src *Memory, pieces []gpu.Piece) error {
	if d.capturing && !c.route.capturable {
		return errRelayed
	}
	a := &d.args
	if err := d.bind(ctx, a, c, dst, src); err != nil {
		return err
	}
	a.Flags |= gpu.NewCall | gpu.Numbered | gpu.DrawTiles
	if err := d.bindTables(a, c.Shape.Bounds, pieces); err != nil {
		return err
	}
	threads := min(gpu.Threads, max(c.threads, (len(pieces)+c.blocks-1)/c.blocks*warp)) // a warp copies a piece
	launch := func() error {
		return d.counted(ctx, c.blocks, c.blocks, c.route.relays, false, func(flags, target uint32) error {
			if d.Gated {
				return d.launchGated(ctx, c)
			}
			a.Flags, a.FinishedTarget = a.Flags|flags, target
			return d.launch(c.function, c.blocks, threads, a, gpu.Bytes(a))
		})
	}
	if d.Tenants == nil || d.capturing {
		return launch()
	}
	return d.Tenants.around(ctx, d, launch)
}

func (d *Device) bindTables(a *gpu.Args, bounds []int, pieces []gpu.Piece) (err error) {
	if bounds != nil {
		a.Bounds, err = d.table(hostmem.As[uint64](hostmem.AsBytes(bounds)))
	} else if pieces != nil {
		if slices.ContainsFunc(pieces, func(p gpu.Piece) bool { return p.Src != 0 }) {
			a.Flags |= gpu.Pack
		}
		if slices.ContainsFunc(pieces, func(p gpu.Piece) bool { return p.Dst != 0 }) {
			a.Flags |= gpu.Unpack
		}
		a.PieceCount = uint64(len(pieces))
		a.Pieces, err = d.table(hostmem.As[uint64](hostmem.AsBytes(pieces)))
	}
	return err
}

// bind sets a to the call on these buffers.
func (d *Device) bind(ctx context.Context, a *gpu.Args, c *DeviceCall, dst, src *Memory) (err error) {
	*a = c.args
	a.Src, a.Dst = uint64(src.Ptr), uint64(dst.Ptr)
	if a.Flags&gpu.NICLoans == 0 && (a.Flags&gpu.Expose == 0 || len(c.route.importers) == 0) {
		return nil
	}
	if a.SrcViews, err = d.expose(ctx, a, c.route, src, gpu.SrcPeerAccessible); err == nil {
		a.DstViews, err = d.expose(ctx, a, c.route, dst, gpu.DstPeerAccessible)
	}
	return err
}

// expose works out how NICs, and partners on other GPUs or in other processes, reach a buffer.
func (d *Device) expose(ctx context.Context, a *gpu.Args, r *DeviceRoute, m *Memory, accessible uint32) (views uint64, err error) {
	// Peer access covers cuMemAlloc's memory, but neither pools nor mappings
	// that their owner has made for one GPU.
	if m.Info.Plain {
		a.Flags |= accessible
	}
	if region := devmem.Locate(&m.Info, m.Ptr, m.Bytes); region != nil {
		table, err := d.viewsOf(ctx, r, region)
		return uint64(table), err
	}
	return 0, nil
}

// counted has launch queue work of so many blocks, and keeps track of its end, which the
// host is sure to see if it is watched. It uses at most the first `lanes` of each relayed link.
func (d *Device) counted(ctx context.Context, blocks, lanes int, relays []*deviceLink, watched bool, launch func(flags, target uint32) error) error {
	if d.Lobby != nil {
		if err := d.Lobby.enter(ctx, d); err != nil {
			return err
		}
		defer d.launching.Store(false)
	}
	target, notified := d.launched+uint32(blocks), d.notified.Load()
	var flags uint32
	if !d.capturing {
		flags = gpu.Counted
	}
	// Without word of the end, the relays would not know when to rest. They start
	// first: a long gated call fills the stream as it is queued.
	if d.blocking || len(relays) > 0 || d.Lobby != nil || watched && !d.capturing {
		flags |= gpu.Notify
		d.notified.Store(target)
		for _, link := range relays {
			link.Wake(lanes)
		}
	}
	err := launch(flags, target)
	if err == nil && d.Gated {
		err = d.endGated(flags, target)
	}
	if err != nil {
		d.notified.Store(notified)
	} else if !d.capturing {
		d.launched, d.lastStream = target, d.on
	}
	return err
}

func (d *Device) launch(f cuda.Function, blocks, threads int, a *gpu.Args, parameter []byte) error {
	if d.blocking || d.capturing { // no kernel to follow, or a graph
		return d.GPU.Launch(f, blocks, threads, a.SharedBytes(), d.on, parameter)
	}
	return d.GPU.LaunchEarly(f, blocks, threads, a.SharedBytes(), d.on, parameter)
}
