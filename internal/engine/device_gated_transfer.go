package engine

import (
	"errors"
	"slices"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/kernels/gpu"
)

// sideStream takes the gated sends that would hold up a launch's receives, or
// be held up by them, if the peer did the two one after the other.
type sideStream struct {
	stream cuda.Stream
	event  cuda.Event
	lanes  cuda.Ptr
}

func (d *Device) newSideStream() (_ *sideStream, err error) {
	s := new(sideStream)
	if s.stream, err = d.GPU.NewStream(); err != nil {
		return nil, err
	}
	d.onClose(func() error { return d.GPU.DestroyStream(s.stream) })
	if s.event, err = d.GPU.NewEvent(); err != nil {
		return nil, err
	}
	d.onClose(func() error { return d.GPU.DestroyEvent(s.event) })
	s.lanes, err = d.upload(make([]byte, d.Lanes*gpu.LaneBytes))
	return s, err
}

// follow holds later work on one stream until that queued on another has run.
func (d *Device) follow(later, earlier cuda.Stream) error {
	event := d.transfers.aside.event
	if err := d.GPU.Record(event, earlier); err != nil {
		return err
	}
	return d.GPU.WaitEvent(later, event)
}

// launchGatedTransfers keeps to one stream where the sends, of one round each,
// come before every receive. So it does in a graph, whose branches the driver
// may put in any order.
func (d *Device) launchGatedTransfers(list []DeviceTransfer) (err error) {
	t := &d.transfers
	receives := slices.ContainsFunc(list, func(x DeviceTransfer) bool { return !x.Send })
	longSends := slices.ContainsFunc(list, func(x DeviceTransfer) bool {
		return x.Send && x.Peer != d.Self && x.firstRound+int(x.call.args.Rounds) > 1
	})
	if !receives || !longSends || d.capturing {
		return d.launchTurns(list, d.on, d.lanes)
	}
	if t.aside == nil {
		if t.aside, err = d.newSideStream(); err != nil {
			return err
		}
	}
	if err := d.follow(t.aside.stream, d.on); err != nil {
		return err
	}
	return errors.Join(d.launchTurns(list, t.aside.stream, t.aside.lanes), d.follow(d.on, t.aside.stream))
}

// launchTurns has the lines take turns, a round each, with the receives a round
// behind the sends. That order also serves if the two streams share a hardware queue.
func (d *Device) launchTurns(list []DeviceTransfer, sendStream cuda.Stream, sendLanes cuda.Ptr) error {
	rounds, main := 0, d.on
	defer func() { d.on = main }()
	for _, line := range d.transfers.active {
		rounds = max(rounds, line.rounds)
	}
	for turn := range 2 * (rounds + 1) {
		lanes, sends := d.lanes, turn%2 == 0
		if d.on = main; sends {
			lanes, d.on = sendLanes, sendStream
		}
		for i := range list {
			x := &list[i]
			round := turn/2 - turn%2 - x.firstRound
			if x.Send != sends || round < 0 || round >= int(x.call.args.Rounds) {
				continue
			}
			if round == 0 {
				x.line.restartGates()
			}
			x.call.args.Lanes = uint64(lanes)
			if err := d.launchRound(&gatedCall{DeviceCall: &x.call, args: x.call.args}, x.line.plan.Channels[0], round); err != nil {
				return err
			}
		}
		if sendStream != main {
			if err := d.flushOps(); err != nil {
				return err
			}
		}
	}
	return nil
}
