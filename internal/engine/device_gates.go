package engine

import (
	"context"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
)

// Processes that share a GPU without MPS take turns on it, so a kernel that
// spins wastes its whole turn. A gated call launches a kernel for each step,
// and the stream waits before it until the kernel will not have to.
//
// Each gate is opened by the peer and shut by us, with constant values, and
// every call numbers its messages from 0. A graph can thus replay the call.

func (d *Device) adoptGates(gates *gpu.Gates, peer int) {
	for slot := range plan.Depth {
		gates[gpu.GateEmpty+slot].Or(1)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.gates == nil {
		d.gates = map[*gpu.Gates]int{}
	}
	if d.gates[gates] = peer; d.abandon != nil {
		holdOpen(gates)
	}
}

// heldOpen lies in the half of a gate that shutting it does not clear.
const heldOpen = 1 << 32

func holdOpen(gates *gpu.Gates) {
	for i := range gates {
		gates[i].Or(heldOpen)
	}
}

func gate(gates cuda.Ptr, first, message int) cuda.Ptr {
	return gates + cuda.Ptr(8*(first+message%plan.Depth))
}

// gatedCall is a call's arguments, which the launches of its steps share.
type gatedCall struct {
	*DeviceCall
	args gpu.Args
	// hostWaits is set if the caller waits for the gates, in place of the stream.
	hostWaits context.Context
}

func (r *DeviceRoute) restartGates() {
	for _, link := range r.set.links[r.firstRow:][:r.rows] {
		link.sent, link.received = 0, 0
	}
}

// launchGated runs a collective's channels one after another.
func (d *Device) launchGated(ctx context.Context, c *DeviceCall) error {
	g := gatedCall{DeviceCall: c, args: d.args}
	// A stream that waits holds up the others in its hardware queue, and a
	// neighbour's may be among them.
	if d.blocking && d.Tenants != nil {
		g.hostWaits = ctx
	}
	fusion := g.args.Flags & (gpu.Pack | gpu.Unpack)
	g.args.Flags, g.args.Channels = g.args.Flags&^gpu.Unpack, 1
	c.route.restartGates()
	for _, channel := range c.route.plan.Channels {
		for round := range int(g.args.Rounds) + channel.MaxLag() {
			if err := d.launchRound(&g, channel, round); err != nil {
				return err
			}
		}
		g.args.Programs += uint64(g.args.ProgramBytes)
	}
	if fusion == 0 && g.args.Flags&gpu.NewCall == 0 {
		return nil
	}
	// A launch without rounds unpacks, or counts a call that had no step for us.
	g.args.Programs, g.args.Rounds, g.args.Flags = d.args.Programs, 0, g.args.Flags|fusion&gpu.Unpack
	return d.launchStep(&g, &plan.Step{}, 0, 0)
}

func (d *Device) launchRound(g *gatedCall, channel plan.Channel, round int) error {
	for i := range channel {
		if step := &channel[i]; g.Shape.Len(step.Block, (round-step.Lag)*g.blocks) > 0 {
			if err := d.launchStep(g, step, round, i); err != nil {
				return err
			}
		}
	}
	return nil
}

// endGated queues the last signals, and does what a kernel that is not gated does as it ends.
func (d *Device) endGated(flags, target uint32) error {
	if flags&gpu.Counted != 0 {
		d.ops = append(d.ops, cuda.Write32(d.finished, target))
	}
	if flags&gpu.Notify != 0 {
		d.ops = append(d.ops, cuda.Write32(d.statusPtr+gpu.DoneOffset, target))
	}
	return d.flushOps()
}

func (d *Device) flushOps() error {
	ops := d.ops
	d.ops = d.ops[:0]
	return d.GPU.Batch(d.on, ops)
}

// pass holds later launches until one of our gates is open, and shuts it.
func (d *Device) pass(g *gatedCall, link *deviceLink, first, message int) error {
	if g.hostWaits == nil {
		at := gate(link.InGates, first, message)
		d.ops = append(d.ops, cuda.WaitAnyBit64(at, ^uint64(0)), cuda.Write32(at, 0))
		return nil
	}
	if err := d.flushOps(); err != nil {
		return err
	}
	word := &link.Gates[first+message%plan.Depth]
	err := d.await(g.hostWaits, func() (bool, error) {
		if word.Load() != 0 {
			return true, nil
		}
		return false, d.fault()
	})
	word.And(heldOpen)
	return err
}

// launchStep queues d.ops, the step's waits and its kernel, and leaves its
// signals in d.ops.
func (d *Device) launchStep(g *gatedCall, step *plan.Step, round, index int) error {
	links := g.route.links
	for _, o := range step.Srcs {
		if link := links[o.Peer]; link != nil {
			if err := d.pass(g, link, gpu.GateFull, link.received); err != nil {
				return err
			}
		}
	}
	for _, o := range step.Dsts {
		if link := links[o.Peer]; link != nil {
			if err := d.pass(g, link, gpu.GateEmpty, link.sent); err != nil {
				return err
			}
		}
	}
	if err := d.flushOps(); err != nil {
		return err
	}
	for _, o := range step.Dsts {
		if link := links[o.Peer]; link != nil {
			d.ops = append(d.ops, cuda.Write32(gate(link.OutGates, gpu.GateFull, link.sent), 1))
			link.sent++
		}
	}
	for _, o := range step.Srcs {
		if link := links[o.Peer]; link != nil {
			d.ops = append(d.ops, cuda.Write32(gate(link.OutGates, gpu.GateEmpty, link.received), 1))
			link.received++
		}
	}
	a := &g.args
	a.FirstRound, a.OnlyStep = uint64(round), uint32(index+1)
	err := d.GPU.Launch(g.function, g.blocks, gpu.Threads, a.SharedBytes(), d.on, gpu.Bytes(a))
	a.Flags &^= gpu.NewCall | gpu.Pack
	return err
}
