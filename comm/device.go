package comm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync/atomic"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/engine"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/internal/planner"
)

// gpuSide is empty until the first device call, so that a job on host memory
// never starts CUDA.
type gpuSide struct {
	ordinal atomic.Int64 // -1 until chosen
	engine  atomic.Pointer[engine.Device]
	// lastQueued is the number of the latest call that nobody waited for.
	lastQueued atomic.Uint64

	planner  *planner.Planner
	routes   map[*planner.Option]*engine.DeviceRoute
	calls    *callCache[engine.DeviceCall]
	dst, src engine.Memory // of the call in hand
	// skipped sums up the calls that had no elements, and is part of every tag.
	skipped uint64
}

// skip notes a call that launches nothing. Kernels do not count it, so without
// this a rank that made an extra one would pass for being in step.
func (g *gpuSide) skip(sig signature, seq uint64) {
	if g.skipped = signature(g.skipped + sig.hash() + seq).hash(); g.calls != nil {
		clear(g.calls[:])
	}
}

func (g *gpuSide) close() error {
	device := g.engine.Load()
	if device == nil {
		return nil
	}
	if device.Tenants != nil {
		device.Tenants.Leave()
	}
	return device.Close()
}

// openGPU returns the rank's GPU. If none is chosen yet, that is the one given
// or, for -1, the one that is the rank's turn on its host.
func (c *Comm) openGPU(ordinal int) (*engine.GPU, error) {
	count, err := cuda.Count()
	if err != nil {
		return nil, err
	}
	if ordinal < 0 {
		for _, ranks := range c.job.Hosts {
			ordinal = max(ordinal, slices.Index(ranks, c.rank))
		}
		ordinal %= count
	}
	c.gpu.ordinal.CompareAndSwap(-1, int64(ordinal))
	if ordinal = int(c.gpu.ordinal.Load()); ordinal >= count {
		return nil, fmt.Errorf("there is no GPU %d: this process sees %d", ordinal, count)
	}
	return engine.OpenGPU(ordinal)
}

// locate vets a device buffer, since a kernel that strays destroys the CUDA context.
func (c *Comm) locate(m *engine.Memory, name string, b Buffer) (err error) {
	m.Ptr = cuda.Ptr(b.address)
	if m.Info, err = cuda.PointerInfo(m.Ptr); err != nil {
		return fmt.Errorf("%w: %s: %w", ErrArgument, name, err)
	}
	anywhere := m.Info.Host || m.Info.Managed
	switch ordinal := int(c.gpu.ordinal.Load()); {
	case b.address%uintptr(b.Type().Size()) != 0:
		return refuse(fmt.Sprintf("%s at %#x is not aligned for %v", name, b.address, b.Type()))
	case m.Info.Size > 0 && int(m.Ptr-m.Info.Base)+b.size() > m.Info.Size:
		return refuse(fmt.Sprintf("%s has %d bytes, but its allocation ends after %d", name, b.size(), m.Info.Size-int(m.Ptr-m.Info.Base)))
	case !anywhere && ordinal >= 0 && m.Info.Ordinal != ordinal:
		return refuse(fmt.Sprintf("%s is on GPU %d, but rank %d uses GPU %d; see WithDevice", name, m.Info.Ordinal, c.rank, ordinal))
	case !anywhere && ordinal < 0:
		c.gpu.ordinal.CompareAndSwap(-1, int64(m.Info.Ordinal))
	}
	return nil
}

// reduceOnDevice blocks if q is nil.
func (c *Comm) reduceOnDevice(ctx context.Context, dst, src Buffer, op Op, q *Queue) error {
	if err := c.acquire(ctx); err != nil {
		return err
	}
	defer c.release()
	g := &c.gpu
	if dst.count > 0 {
		if err := c.locate(&g.dst, "dst", dst); err != nil {
			return err
		}
		if g.src = g.dst; src != dst {
			if err := c.locate(&g.src, "src", src); err != nil {
				return err
			}
		}
	}
	sig := sign(kindAllReduce, dst, op)
	seq, err := c.begin(ctx, sig)
	if q != nil || dst.count == 0 {
		g.lastQueued.Store(seq)
	}
	if dst.count == 0 {
		g.skip(sig, seq)
	} else if err == nil {
		err = c.runOnDevice(ctx, sig, dst, op, q)
	}
	if err == nil || errors.Is(err, ErrArgument) {
		return err
	}
	return c.failOnDevice(ctx, err)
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

func (c *Comm) runOnDevice(ctx context.Context, sig signature, b Buffer, op Op, q *Queue) (err error) {
	g := &c.gpu
	if g.planner == nil {
		if err := c.startDevice(ctx); err != nil {
			return err
		}
	}
	device := g.engine.Load()
	cached, call := g.calls.place(sig)
	if *cached != sig || call.Op != op {
		if *call, err = c.prepareOnDevice(ctx, sig, b, op); err != nil {
			return err
		}
		*cached = sig
	}
	if q == nil {
		return device.Run(ctx, call, &g.dst, &g.src)
	}
	err = device.Enqueue(ctx, call, &g.dst, &g.src, q.stream)
	if errors.Is(err, engine.ErrCapture) {
		return fmt.Errorf("%w: %w", ErrArgument, err)
	}
	return err
}

func (c *Comm) prepareOnDevice(ctx context.Context, sig signature, b Buffer, op Op) (_ engine.DeviceCall, err error) {
	g, device := &c.gpu, c.gpu.engine.Load()
	choice := g.planner.Choose(&planner.Request{Count: b.count, Type: b.Type(), Op: op})
	if g.routes[choice.Option] == nil {
		option := choice.Option
		barrier := func(ctx context.Context) error { return c.meet(ctx, question(uint64(sig))) }
		if g.routes[choice.Option], err = device.Route(ctx, option.Plan(c.rank), option.Geometry, option.MaxPeers, barrier); err != nil {
			return engine.DeviceCall{}, err
		}
	}
	call := engine.Call{Tag: sig.tag(choice.Option.ID) + factorTag(op) + g.skipped, Type: b.Type(), Op: op, Shape: choice.Shape}
	return device.Prepare(g.routes[choice.Option], call, choice.Lanes, choice.Lines), nil
}

// startDevice has the ranks tell each other of their GPUs.
func (c *Comm) startDevice(ctx context.Context) error {
	own, err := c.openGPU(-1)
	if err != nil {
		return err
	}
	card := planner.GPU{UUID: own.UUID, ResidentBlocks: int32(own.ResidentBlocks), MaxBlocks: int32(c.config.MaxCTAs), MPS: own.MPS}
	cards, err := c.plane.Gather(ctx, "gpus", hostmem.AsBytes([]planner.GPU{card}))
	if err != nil {
		return err
	}
	gpus, err := unpack[planner.GPU](cards)
	if err != nil {
		return err
	}
	o := engine.DeviceOptions{GPU: own, Lanes: c.job.Lanes(gpus), Gated: c.job.Gated(gpus)}
	if o.Lanes == 0 {
		return errors.New("more ranks share a GPU than it can run kernels for at once")
	}
	o.Broken = func(err error) { _ = c.fail(context.Background(), err) } // the next call returns it
	wiring, node, err := c.agreeOnGPUs(ctx, own.Device, gpus)
	if err != nil {
		return err
	}
	o.Node, o.Distant = node, func(peer int) string { return wiring.Distant(c.job, c.rank, peer) }
	o.Tenants = c.tenants(gpus)
	device, err := engine.NewDevice(&c.engines, o)
	if err != nil {
		return err
	}
	g := &c.gpu
	g.engine.Store(device)
	g.planner, g.calls = planner.ForDevice(c.job, gpus, wiring), new(callCache[engine.DeviceCall])
	g.routes = map[*planner.Option]*engine.DeviceRoute{}
	c.log.Info(fmt.Sprintf("rank %d uses GPU %d", c.rank, own.Ordinal), "name", own.Name, "bus", own.BusID, "blocks", o.Lanes, "gated", o.Gated)
	return nil
}

// tenants joins the ranks that share both our process and our GPU, if any do.
func (c *Comm) tenants(gpus []planner.GPU) *engine.Tenants {
	var ranks []int
	for rank, g := range gpus {
		if g.UUID == gpus[c.rank].UUID && c.job.Members[rank].Process == thisProcess() {
			ranks = append(ranks, rank)
		}
	}
	if len(ranks) == 1 {
		return nil
	}
	queues, err := strconv.Atoi(os.Getenv("CUDA_DEVICE_MAX_CONNECTIONS"))
	if err != nil {
		queues = 8 // the driver's default
	}
	key := fmt.Sprint(c.job.Members[0].Nonce, ranks[0])
	return engine.JoinTenants(key, slices.Index(ranks, c.rank), len(ranks), queues)
}
