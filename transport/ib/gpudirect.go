package ib

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/verbs"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/internal/mirror"
)

// gpuPage is the unit in which a GPU shows its memory to other devices.
const gpuPage = 64 << 10

// gpuDirect says whether a rank's NICs may write its GPU's memory.
type gpuDirect struct {
	refusal atomic.Pointer[error] // stands for the warning that it has failed, if the settings are strict
	hopeful atomic.Bool           // the topology allows it, and it has not failed
	reads   bool                  // they may read it too
	loss    string                // what staging is predicted to cost
	// register is registerGPU, but for tests of a NIC that refuses.
	register func(gpuRegistrar, gpuExporter, cuda.Ptr, int) (*verbs.MR, error)
}

// PlaceGPU gives device links the ports nearest a GPU of m. It must precede Device.
func (t *Transport) PlaceGPU(m *topo.Machine, g *topo.GPU) {
	if len(t.ports) == 0 {
		return
	}
	nearest := m.NearestNICs(g)
	t.gpu = t.prefer(nearest)
	if len(nearest) == 0 || slices.ContainsFunc(nearest, func(nic *topo.NIC) bool { return !m.NICPath(g, nic).Direct }) {
		return
	}
	t.direct.hopeful.Store(true)
	if t.direct.reads = readsPay(m, g); t.config.RDMA.GPURead >= 0 {
		t.direct.reads = t.config.RDMA.GPURead > 0
	}
	t.direct.register, t.direct.loss = registerGPU, predictLoss(m, g, t.direct.reads)
}

// readsPay follows NCCL's default: before Ampere, a NIC's reads suffer from traffic between GPUs on PCIe.
func readsPay(m *topo.Machine, g *topo.GPU) bool {
	const ampere = 80
	return g.SM >= ampere || len(m.GPUs) == 1 ||
		slices.ContainsFunc(m.GPUs, func(other *topo.GPU) bool { return other != g && m.GPUPath(g, other).Type == topo.NVL })
}

func predictLoss(m *topo.Machine, g *topo.GPU, reads bool) string {
	staged, err := topo.Parse("the host", m.XML(), topo.Options{GDRLevel: topo.LOC})
	if err != nil {
		return "unknown: " + err.Error()
	}
	sending := staged
	if reads {
		sending = m
	}
	return fmt.Sprintf("predicted %.3g GB/s each way in place of %.3g, with all GPUs busy", duplexRate(staged, staged, g.Index), duplexRate(sending, m, g.Index))
}

// duplexRate is what a GPU gets while all of them send by the paths of one view of a
// machine, and receive by those of another.
func duplexRate(sending, receiving *topo.Machine, index int) float64 {
	type wire struct {
		link    int
		forward bool
	}
	load, own := map[wire]float64{}, map[wire]float64{}
	for _, g := range sending.GPUs {
		nearest := sending.NearestNICs(g)
		for _, nic := range nearest {
			in := receiving.NICPath(receiving.GPUs[g.Index], receiving.NICs[nic.Index]).Reversed()
			for _, hop := range slices.Concat(sending.NICPath(g, nic).Hops, in.Hops) {
				w := wire{hop.Link.Index, hop.From == hop.Link.A}
				if load[w] += hop.Cost / float64(len(nearest)); g.Index == index {
					own[w] = hop.Link.GBps
				}
			}
		}
	}
	rate := math.Inf(1)
	for w, gbps := range own {
		rate = min(rate, gbps/load[w])
	}
	return rate
}

type gpuRegistrar interface {
	Register(start uintptr, bytes int, access verbs.Access) (*verbs.MR, error)
	RegisterDMABuf(fd int, start uintptr, bytes int, access verbs.Access) (*verbs.MR, error)
}

type gpuExporter interface {
	ExportDMABuf(p cuda.Ptr, bytes int) (fd int, err error)
}

// registerGPU tries dma-buf, and then nvidia_peermem, which has no call of its own.
func registerGPU(n gpuRegistrar, g gpuExporter, p cuda.Ptr, size int) (*verbs.MR, error) {
	const access = verbs.LocalWrite | verbs.RemoteWrite | verbs.RemoteRead // the flush is a read
	fd, dmabufErr := g.ExportDMABuf(p, size)
	if dmabufErr == nil {
		defer unix.Close(fd)
		var mr *verbs.MR
		if mr, dmabufErr = n.RegisterDMABuf(fd, uintptr(p), size, access); dmabufErr == nil {
			return mr, nil
		}
	}
	mr, err := n.Register(uintptr(p), size, access)
	if err != nil {
		return nil, fmt.Errorf("dma-buf: %w; nvidia_peermem: %w", dmabufErr, err)
	}
	return mr, nil
}

// gpuInbox is an inbox in device memory, which the peer's NIC writes. The same
// allocation holds two words to test NICs with, and perhaps an outbox.
//
// A running kernel may see a NIC's writes in any order. So a message's tag is stored
// only after a read through the same NIC has pushed its payload into the GPU.
type gpuInbox struct {
	inbox
	device    *cuda.Device
	stream    cuda.Stream
	base, ptr cuda.Ptr
	geometry  gpu.Geometry
	// outbox, unless it is 0, takes the place of the stand-in's bulk slots.
	outbox        cuda.Ptr
	registerRange func(n *nic, p cuda.Ptr, bytes int) (*verbs.MR, error)
	// The driver has put mark at tests, and the next word is free.
	tests, mark uint64
	pending     []mirror.Write // have arrived, and are not yet shown to the kernel
	stores      []store
}

// tryGPUDirect returns an inbox that the nearest NIC is proven to reach, or nil for staging.
// The kernel sees the stand-in at standIn.
func (t *Transport) tryGPUDirect(spec *transport.DeviceSpec, standIn cuda.Ptr) *gpuInbox {
	if !t.direct.hopeful.Load() || t.checkLimit() != nil {
		return nil
	}
	p := t.gpu.Ports[0]
	n, err := openNIC(p.Device)
	if err != nil {
		return nil // the link reports it
	}
	defer n.release() //nolint:errcheck // at worst the device stays open
	state, err := n.state(p, t.config.RDMA.GIDIndex)
	ways := paths(p, state, state, true, t.config.RDMA)
	if err != nil || len(ways) == 0 {
		return nil
	}
	g := &gpuInbox{device: spec.Device, geometry: spec.Geometry}
	register, device := t.direct.register, spec.Device
	g.registerRange = func(n *nic, p cuda.Ptr, bytes int) (*verbs.MR, error) { return register(n.Device, device, p, bytes) }
	if err = g.allocate(t.direct.reads, standIn); err == nil {
		err = g.prove(n, ways[0], state)
	}
	if err == nil {
		return g
	}
	if err = errors.Join(err, g.close()); t.config.Strict {
		err = fmt.Errorf("GPUDirect RDMA does not work between GPU %d and %v (load nvidia_peermem, or use dma-buf), and %w to staging: %w",
			g.device.Ordinal, p, transport.ErrStrict, err)
		t.direct.refusal.Store(&err)
	} else if t.direct.hopeful.Swap(false) {
		t.log.Warn(fmt.Sprintf("GPUDirect RDMA does not work between GPU %d and %v, so data is staged in host memory; "+
			"load nvidia_peermem, or use a kernel and NVIDIA driver that have dma-buf", g.device.Ordinal, p), "cause", err, "loss", t.direct.loss)
	}
	return nil
}

func wholePages(bytes int) int { return (bytes + gpuPage - 1) &^ (gpuPage - 1) }

func (g *gpuInbox) allocate(reads bool, standIn cuda.Ptr) (err error) {
	if g.stream, err = g.device.NewStream(); err != nil {
		return err
	}
	g.bytes = g.geometry.Bytes()
	inward := wholePages(g.bytes + 16)
	total, skew := inward, int(standIn%gpu.OutboxUnit)
	if reads {
		total += wholePages(skew + g.bytes)
	}
	if g.base, err = g.device.Alloc(total + gpuPage); err != nil {
		return err
	}
	g.ptr = (g.base + gpuPage - 1) &^ (gpuPage - 1)
	if outbox := g.ptr + cuda.Ptr(inward+skew); reads && standIn+cuda.Ptr(distance(standIn, outbox))*gpu.OutboxUnit == outbox {
		g.outbox = outbox
	}
	g.start, g.tests, g.mark = uintptr(g.ptr), uint64(g.ptr)+uint64(inward-16), rand.Uint64()|1
	g.register = func(n *nic) (*verbs.MR, error) { return g.registerRange(n, g.ptr, total) }
	return cmp.Or(g.device.FillAsync(g.ptr, 0, inward, g.stream), g.store(store{g.tests, g.mark}))
}

// distance is gpu.Link.Outbox.
func distance(standIn, outbox cuda.Ptr) int32 { return int32(int64(outbox-standIn) / gpu.OutboxUnit) }

// store goes through the driver, which orders it after what NICs have written.
func (g *gpuInbox) store(s store) error {
	return g.device.Write(cuda.Ptr(s.address), binary.LittleEndian.AppendUint64(nil, s.word), g.stream)
}

var errAstray = errors.New("the NIC did not reach the GPU; ACS or an IOMMU may be in the way")

// witness has a NIC read what the driver wrote, and then what it writes itself: registration
// also succeeds where ACS or an IOMMU sends them astray. It needs no driver, so a kernel may be waiting.
func (g *gpuInbox) witness(loop *loopback) error {
	fresh := store{g.tests + 8, rand.Uint64() | 1}
	if err := loop.write([]store{fresh}); err != nil {
		return err
	}
	for _, want := range []store{{g.tests, g.mark}, fresh} {
		if got, err := loop.read(want.address); err != nil || got != want.word {
			return cmp.Or(err, errAstray)
		}
	}
	return nil
}

// prove is witness for a NIC without a rail, and then asks the driver too.
func (g *gpuInbox) prove(n *nic, way verbs.Path, state portState) (err error) {
	mr, err := g.register(n)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, mr.Close()) }()
	loop, err := newLoopback(n, way, state, mr)
	if err != nil {
		return err
	}
	got := make([]byte, 8)
	if err := cmp.Or(errors.Join(g.witness(loop), loop.close()), g.device.Read(got, cuda.Ptr(g.tests+8), g.stream)); err != nil {
		return err
	}
	if binary.LittleEndian.Uint64(got) == 0 {
		return errAstray
	}
	return nil
}

// take notes a write. Its payload is given only if it came over the socket.
func (g *gpuInbox) take(w mirror.Write, offset int, payload []byte) error {
	if len(payload) > 0 {
		if err := g.device.Write(g.ptr+cuda.Ptr(offset), payload, g.stream); err != nil {
			return err
		}
	}
	g.pending = append(g.pending, w)
	return nil
}

// due reports whether publish has work. Rails that have failed must be gone first,
// or a store of theirs could land after a later one.
func (g *gpuInbox) due(rs *rails) bool { return len(g.pending) > 0 && (rs == nil || rs.fault == nil) }

// publish shows the kernel the pending writes. The gates lie in pinned.
func (g *gpuInbox) publish(rs *rails, pinned []byte) error {
	if !g.due(rs) {
		return nil
	}
	g.stores = g.stores[:0]
	payloads := false
	for _, w := range g.pending {
		if payloads = payloads || w.Kind == mirror.Message; w.Kind != mirror.Gate {
			g.stores = append(g.stores, store{uint64(g.ptr) + uint64(w.Word(g.geometry)), w.Value})
		}
	}
	if rs == nil {
		for _, s := range g.stores {
			if err := g.store(s); err != nil {
				return err
			}
		}
	} else if !g.storeThrough(rs, payloads) {
		return nil
	}
	for _, w := range g.pending {
		if w.Kind == mirror.Gate {
			w.Apply(g.geometry, pinned)
		}
	}
	g.pending = g.pending[:0]
	return nil
}

func (g *gpuInbox) storeThrough(rs *rails, flush bool) bool {
	for i := 0; flush && i < len(rs.all) && rs.fault == nil; i++ {
		_, err := rs.all[i].loop.read(g.tests)
		rs.check(rs.all[i], err)
	}
	if rs.fault == nil {
		rs.check(rs.all[0], rs.all[0].loop.write(g.stores))
	}
	return rs.fault == nil
}

func (g *gpuInbox) close() (err error) {
	if g.base != 0 {
		err = g.device.Free(g.base)
	}
	if g.stream != 0 {
		err = errors.Join(err, g.device.DestroyStream(g.stream))
	}
	return err
}
