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
func (Transport) Device(ctx context.Context, p *transport.Pair, spec *transport.DeviceSpec) (*transport.DeviceLink, error) {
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
	if err := connect(ctx, p, spec, conn, link); err != nil {
		return nil, errors.Join(err, conn.Close(), link.Close())
	}
	s := newSharer(spec.Device, conn, p.SameProcess)
	link.Share = s.share
	link.OnClose(s.close)
	return link, nil
}

func connect(ctx context.Context, p *transport.Pair, spec *transport.DeviceSpec, conn *transport.FileConn, link *transport.DeviceLink) error {
	if p.SameProcess {
		flags, err := enableAccess(ctx, p, spec.Device)
		if err != nil {
			return err
		}
		link.Flags |= flags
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

func enableAccess(ctx context.Context, p *transport.Pair, d *cuda.Device) (flags uint32, err error) {
	ordinal, err := transport.Swap(ctx, p, d.Ordinal)
	if err != nil || ordinal == d.Ordinal {
		return gpu.SameProcess | gpu.SameDevice, err
	}
	peer, err := cuda.Open(ordinal)
	if err != nil {
		return 0, err
	}
	if can, err := d.CanAccess(peer); err != nil {
		return 0, err
	} else if !can {
		return 0, fmt.Errorf("the driver offers no peer access from GPU %d to GPU %d", d.Ordinal, ordinal)
	}
	return gpu.SameProcess, d.EnablePeer(peer)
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
