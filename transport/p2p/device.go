package p2p

import (
	"context"
	"errors"
	"fmt"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/devmem"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/transport"
)

// Device implements transport.Transport. Each end maps the other's inbox for
// itself, within a process too, so that neither depends on when the other closes.
func (t Transport) Device(ctx context.Context, p *transport.Pair, spec *transport.DeviceSpec) (*transport.DeviceLink, error) {
	if !p.SameHost {
		return nil, transport.NotApplicable("the ranks are on different hosts")
	}
	if spec.Distant != nil {
		if why := spec.Distant(p.Peer); why != "" {
			return nil, transport.NotApplicable(why)
		}
	}
	conn, err := p.Unix(ctx)
	if err != nil {
		return nil, err
	}
	link := &transport.DeviceLink{Flags: gpu.Mapped}
	if err := t.connect(ctx, p, spec, conn, link); err != nil {
		return nil, errors.Join(err, conn.Close(), link.Close())
	}
	s := newSharer(spec.Device, conn, p.SameProcess)
	link.Share = s.share
	link.OnClose(s.close)
	return link, nil
}

func (t Transport) connect(ctx context.Context, p *transport.Pair, spec *transport.DeviceSpec, conn *transport.FileConn, link *transport.DeviceLink) (err error) {
	peer := spec.Device
	if p.SameProcess {
		if peer, err = peerDevice(ctx, p, spec.Device); err != nil {
			return err
		}
		if link.Flags |= gpu.SameProcess; peer == spec.Device {
			link.Flags |= gpu.SameDevice
		}
	}
	if link.Proven, err = t.prove(ctx, p, spec, conn); err != nil {
		return err
	}
	// This changes the way of the program's own copies too, so it awaits the proof.
	if err := spec.Device.EnablePeer(peer); err != nil {
		return err
	}
	if err := swapInboxes(ctx, spec, conn, link); err != nil || !spec.Gated {
		return err
	}
	in, out, err := conn.SwapMemory(ctx, gpu.GateBytes, spec.Node)
	if err != nil {
		return err
	}
	link.Gates = gpu.GatesAt(in)
	link.InGates, link.OutGates, err = link.Pin(spec.Device, in, out)
	return err
}

// peerDevice returns the GPU of a peer in this process, if the driver lets d address it.
func peerDevice(ctx context.Context, p *transport.Pair, d *cuda.Device) (*cuda.Device, error) {
	ordinal, err := p.Swap(ctx, d.Ordinal)
	if err != nil {
		return nil, err
	}
	peer, err := cuda.Open(ordinal)
	if err != nil {
		return nil, err
	}
	can, err := d.CanAccess(peer)
	if err == nil && !can {
		err = fmt.Errorf("the driver offers no peer access from GPU %d to GPU %d", d.Ordinal, ordinal)
	}
	return peer, err
}

func swapInboxes(ctx context.Context, spec *transport.DeviceSpec, conn *transport.FileConn, link *transport.DeviceLink) error {
	ours, offset, err := spec.Arena.Take(spec.Stream)
	if err != nil {
		return err
	}
	file, err := devmem.Export(ours)
	if err != nil {
		return err
	}
	defer file.Close()
	note, theirFile, err := conn.Swap(ctx, transport.Note{uint64(ours.Size), uint64(offset)}, file)
	if err != nil {
		return err
	}
	theirs, err := devmem.Import(spec.Device, theirFile, int(note[0]))
	if err != nil {
		return err
	}
	link.OnClose(theirs.Close)
	if note[1] > note[0] || note[0]-note[1] < uint64(spec.Geometry.Bytes()) {
		return errors.New("the peer's inbox lies outside its allocation")
	}
	link.In, link.Out = ours.Ptr+cuda.Ptr(offset), theirs.Ptr+cuda.Ptr(note[1])
	return nil
}
