package engine

import (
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

func (d *Device) adoptGates(gates *gpu.Gates) {
	for slot := range plan.Depth {
		gates[gpu.GateEmpty+slot].Or(1)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.gates = append(d.gates, gates); d.abandon != nil {
		holdOpen(gates)
	}
}

func holdOpen(gates *gpu.Gates) {
	for i := range gates {
		gates[i].Or(1 << 32)
	}
}

func gate(gates cuda.Ptr, first, message int) cuda.Ptr {
	return gates + cuda.Ptr(8*(first+message%plan.Depth))
}

func (d *Device) launchGated(c *DeviceCall, s cuda.Stream, flags, target uint32) error {
	for _, link := range c.route.set.links {
		link.sent, link.received = 0, 0
	}
	a := &d.args
	a.Channels, d.ops = 1, d.ops[:0]
	for _, channel := range c.route.plan.Channels {
		for round := range int(a.Rounds) + channel.MaxLag() {
			for i := range channel {
				if step := &channel[i]; c.Shape.Len(step.Block, (round-step.Lag)*c.blocks) > 0 {
					a.FirstRound, a.OnlyStep = uint64(round), uint32(i+1)
					if err := d.launchStep(c, s, step); err != nil {
						return err
					}
				}
			}
		}
		a.Programs += uint64(a.ProgramBytes)
	}
	if flags&gpu.Counted != 0 {
		d.ops = append(d.ops, cuda.Write32(d.finished, target))
	}
	if flags&gpu.Notify != 0 {
		d.ops = append(d.ops, cuda.Write32(d.statusPtr+gpu.DoneOffset, target))
	}
	return d.GPU.Batch(s, d.ops)
}

// launchStep queues d.ops, the step's waits and its kernel, and leaves its
// signals in d.ops.
func (d *Device) launchStep(c *DeviceCall, s cuda.Stream, step *plan.Step) error {
	links := c.route.set.byID
	pass := func(gate cuda.Ptr) { d.ops = append(d.ops, cuda.WaitAnyBit64(gate, ^uint64(0)), cuda.Write32(gate, 0)) }
	for _, o := range step.Srcs {
		if link := links[o.Peer]; link != nil {
			pass(gate(link.InGates, gpu.GateFull, link.received))
		}
	}
	for _, o := range step.Dsts {
		if link := links[o.Peer]; link != nil {
			pass(gate(link.InGates, gpu.GateEmpty, link.sent))
		}
	}
	if err := d.GPU.Batch(s, d.ops); err != nil {
		return err
	}
	d.ops = d.ops[:0]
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
	return d.GPU.Launch(c.function, c.blocks, gpu.Threads, d.args.SharedBytes(), s, d.args.Bytes())
}
