package transport

import (
	"context"
	"errors"
	"slices"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/devmem"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/kernels/gpu"
)

// DeviceSpec says what a kernel needs of a link.
type DeviceSpec struct {
	Device *cuda.Device
	// Stream is idle, and serves copies during set-up.
	Stream   cuda.Stream
	Geometry gpu.Geometry
	// Transfer is gpu.TransferKernel, if it is loaded.
	Transfer cuda.Function
	// Arena supplies inboxes in device memory.
	Arena *devmem.Arena
	// Gated asks for gates as well as inboxes.
	Gated bool
	// Node is where inboxes in host memory lie.
	Node hostmem.Node
	// Distant, if set, says why a peer's GPU is too far for p2p, or "". Both ends agree.
	Distant func(peer int) string
	// Dial, if set, stands in for Transport.Device, to which it may give fewer lanes. Both ends agree.
	Dial func(ctx context.Context, t Transport, p *Pair, spec DeviceSpec) (*DeviceLink, error)
	// Busy reports whether a kernel may yet use the link.
	Busy func() bool
	// Broken reports a failure of the link while no call is at hand to take it.
	Broken func(peer int, err error)
}

func (s *DeviceSpec) dial(ctx context.Context, t Transport, p *Pair) (*DeviceLink, error) {
	if s.Dial != nil {
		return s.Dial(ctx, t, p, *s)
	}
	return t.Device(ctx, p, s)
}

// DeviceLink is two inboxes that a kernel can address: its own, and the peer's
// or a stand-in for it. The kernel does not know how they are backed.
type DeviceLink struct {
	In, Out cuda.Ptr
	Flags   uint32 // of gpu.Link
	Outbox  int32  // likewise
	// Proven says that kernels have already crossed between the two GPUs.
	Proven bool
	// Our gates and the peer's, if the spec asked for them.
	InGates, OutGates cuda.Ptr
	Gates             *gpu.Gates // InGates, as the host sees them
	// Wake is set if the host relays the link. Call it for each launch once Busy is true,
	// with how many of the first lanes that may use.
	Wake func(lanes int)
	// Share is set if the peer can map our allocations. It returns the address
	// at which the peer then sees one, until that is freed.
	Share func(ctx context.Context, r *devmem.Region) (cuda.Ptr, error)
	// Lend is set if a NIC can reach the GPU. It returns the entry of an allocation in a
	// view table of gpu.Args, which holds until that is freed.
	Lend func(r *devmem.Region) (roles uint64)
	// Withdraw is set with Lend. It ends the link, and returns when no NIC will touch our buffers again.
	Withdraw func()

	cleanups []func() error
}

// OnClose adds a clean-up. They run in reverse order.
func (l *DeviceLink) OnClose(f func() error) { l.cleanups = append(l.cleanups, f) }

// Close releases the link, which no kernel of ours may still be using.
func (l *DeviceLink) Close() error {
	var err error
	for _, f := range slices.Backward(l.cleanups) {
		err = errors.Join(err, f())
	}
	l.cleanups = nil
	return err
}

// Pin takes over two mappings from hostmem, and gives their device addresses.
func (l *DeviceLink) Pin(d *cuda.Device, in, out []byte) (inPtr, outPtr cuda.Ptr, err error) {
	l.OnClose(func() error { return errors.Join(hostmem.Unmap(in), hostmem.Unmap(out)) })
	var ptrs [2]cuda.Ptr
	for i, mem := range [][]byte{in, out} {
		if ptrs[i], err = d.Pin(mem); err != nil {
			return 0, 0, err
		}
		l.OnClose(func() error { return d.Unpin(mem) })
	}
	return ptrs[0], ptrs[1], nil
}

// PinInboxes makes two host mappings the link's inboxes and, after those, its gates.
func (l *DeviceLink) PinInboxes(spec *DeviceSpec, in, out []byte) (err error) {
	if l.In, l.Out, err = l.Pin(spec.Device, in, out); err != nil {
		return err
	}
	at := spec.Geometry.Bytes()
	l.InGates, l.OutGates, l.Gates = l.In+cuda.Ptr(at), l.Out+cuda.Ptr(at), gpu.GatesAt(in[at:])
	return nil
}

// StandIns returns the two mappings that PinInboxes takes for a link that the host relays.
func (s *DeviceSpec) StandIns() (in, out []byte, err error) {
	if in, err = s.Node.Private(s.PinnedBytes()); err != nil {
		return nil, nil, err
	}
	if out, err = s.Node.Private(s.PinnedBytes()); err != nil {
		return nil, nil, errors.Join(err, hostmem.Unmap(in))
	}
	return in, out, nil
}

// PinnedBytes returns the size of each mapping that PinInboxes takes.
func (s *DeviceSpec) PinnedBytes() int { return s.Geometry.Bytes() + gpu.GateBytes }
