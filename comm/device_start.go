package comm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/devmem"
	"github.com/goccl/goccl/internal/engine"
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
		_, ordinal = c.family.job.Place(c.family.rank)
		ordinal %= count
	}
	c.gpu.ordinal.CompareAndSwap(-1, int64(ordinal))
	if ordinal = int(c.gpu.ordinal.Load()); ordinal >= count {
		return nil, fmt.Errorf("there is no GPU %d: this process sees %d", ordinal, count)
	}
	return engine.OpenGPU(ordinal)
}

// gpuCard is what a rank tells the others when they start on their GPUs.
type gpuCard struct {
	planner.GPU
	bid
}

// startDevice has the ranks tell each other of their GPUs, and agree on their share of each.
func (c *Comm) startDevice(ctx context.Context) error {
	own, err := c.openGPU(-1)
	if err != nil {
		return err
	}
	card := gpuCard{UUID: own.UUID, ResidentBlocks: int32(own.ResidentBlocks), MaxBlocks: int32(c.config.MaxCTAs), MPS: own.MPS}
	f := c.family
	if f.divided.Load() {
		f.guessBlocks(card.GPU)
		card.bid = f.bid(true)
		defer f.withdraw(card.bid)
	}
	cards, err := c.gather(ctx, "gpus", card)
	if err != nil {
		return err
	}
	gpus, agreed := make([]planner.GPU, c.size), card.bid
	for rank, card := range cards {
		gpus[rank], agreed = card.GPU, agreed.with(card.bid)
	}
	if !c.wasSplitOff() {
		f.countBlocks(gpus)
	}
	wiring, node, err := c.agreeOnGPUs(ctx, own.Device, gpus)
	if err != nil {
		return err
	}
	o := &engine.DeviceOptions{GPU: own, Gated: c.job.Gated(gpus), Node: node}
	o.Broken = func(err error) { _ = c.fail(context.Background(), err) } // the next call returns it
	o.Distant = func(peer int) string { return wiring.Distant(c.job, c.rank, peer) }
	if err := c.planDevice(o, gpus, wiring, agreed); err != nil || c.wasSplitOff() {
		return err
	}
	_, err = c.gpu.open()
	return err
}

// planDevice completes the options, and takes the communicator's share.
func (c *Comm) planDevice(o *engine.DeviceOptions, gpus []planner.GPU, wiring planner.Wiring, agreed bid) error {
	f, job := c.family, c.job
	divided := f.divided.Load()
	guest := divided && agreed.Offer.Blocks < engine.GuestLanes
	if divided {
		agreed.Offer.Blocks = max(engine.GuestLanes, agreed.Offer.Blocks)
		job, o.Heap = job.Within(agreed.Offer), &f.heap
	}
	if o.Lanes = job.Lanes(gpus); o.Lanes <= 0 {
		return errors.New("more ranks share a GPU than it can run kernels for at once")
	}
	chooser := planner.ForDevice(job, gpus, wiring)
	// A send and a receive each need a block.
	o.Lanes, o.Transfers = max(2, o.Lanes), chooser.Transfer(1, 1).Option.Geometry
	o.Fallback = engine.Fallback{Size: chooser.Fallback, Take: f.takeHost, GiveBack: func(bytes int) { f.giveBack(planner.Allowance{Host: bytes}) }}
	share := chooser.Footprint()
	share.Device += engine.SharedSlabBytes
	switch {
	case o.Gated: // no kernel waits
	case guest:
		o.Lobby = &f.lobby
	default:
		share.Blocks = o.Lanes
	}
	if divided && (!agreed.covers(share) || o.Lobby != nil && agreed.Free.Blocks < engine.GuestLanes) {
		return fmt.Errorf("%w on the GPU (the first keeps all that it has if, before any Split, it has captured a graph or left a Send unreceived)", errSpent)
	}
	f.take(share)
	o.Tenants = c.tenants(gpus)
	g := &c.gpu
	g.planner, g.calls, g.legs, g.routes = chooser, nil, legCache{}, map[*planner.Option]*engine.DeviceRoute{}
	g.opening.Lock()
	defer g.opening.Unlock()
	g.options, g.share = o, share
	close(g.ready)
	c.log.Info(fmt.Sprintf("rank %d uses GPU %d", c.rank, o.GPU.Ordinal), "name", o.GPU.Name, "bus", o.GPU.BusID, "blocks", o.Lanes, "gated", o.Gated)
	return nil
}

var errNoEngine = errors.New("the communicator has given up its GPU")

// open makes the engine on first use. Any goroutine may call it.
func (g *gpuSide) open() (*engine.Device, error) {
	g.opening.Lock()
	defer g.opening.Unlock()
	if device := g.engine.Load(); device != nil {
		return device, nil
	}
	if g.options == nil {
		return nil, errNoEngine
	}
	device, err := engine.NewDevice(&g.comm.engines, *g.options)
	if err != nil {
		return nil, err
	}
	if g.engine.Store(device); g.comm.engines.Aborted.Load() {
		device.Abort()
	}
	return device, nil
}

// close leaves the engine in place, for those that only ask it.
func (g *gpuSide) close() (err error) {
	g.opening.Lock()
	o, share, device := g.options, g.share, g.engine.Load()
	g.options, g.ready = nil, make(chan struct{})
	g.opening.Unlock()
	if o == nil {
		return nil
	}
	if o.Tenants != nil {
		o.Tenants.Leave()
	}
	if device != nil {
		err = device.Close()
	}
	if g.scratch.Info.Base != 0 {
		err = errors.Join(err, devmem.Free(g.scratch.Ptr))
	}
	g.comm.family.giveBack(share)
	return err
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
	key := fmt.Sprint(c.job.Members[0].Nonce, c.plane.Name(), ranks[0])
	return engine.JoinTenants(key, slices.Index(ranks, c.rank), len(ranks), queues)
}
