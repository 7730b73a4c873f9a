package comm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/engine"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/internal/planner"
)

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
	chooser := planner.ForDevice(c.job, gpus, wiring)
	// A send and a receive each need a block.
	o.Lanes, o.Tenants, o.Transfers = max(2, o.Lanes), c.tenants(gpus), chooser.Transfer(1, 1).Option.Geometry
	device, err := engine.NewDevice(&c.engines, o)
	if err != nil {
		return err
	}
	g := &c.gpu
	g.engine.Store(device)
	g.planner, g.calls, g.routes = chooser, new(callCache[engine.DeviceCall]), map[*planner.Option]*engine.DeviceRoute{}
	close(g.ready)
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
		if queues = 8; gpus[c.rank].MPS { // the driver's defaults
			queues = 2
		}
	}
	key := fmt.Sprint(c.job.Members[0].Nonce, ranks[0])
	return engine.JoinTenants(key, slices.Index(ranks, c.rank), len(ranks), queues)
}
