package transport_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"strings"
	"testing"
	"unsafe"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/cuda/cudatest"
	"github.com/goccl/goccl/internal/devmem"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/p2p"
)

var geometry = gpu.Geometry{Lanes: 3, LineBytes: 512, SlotBytes: 8192}

// kernel does with copies what a kernel does to one end of a link.
type kernel struct {
	*testing.T
	*transport.DeviceSpec
	*transport.DeviceLink
}

func (c *couple) dialDevice(t *testing.T) (o *outcome[*transport.DeviceLink], a, b kernel) {
	cudatest.Require(t)
	device, err := cuda.Open(0)
	must(t, err)
	var specs [2]*transport.DeviceSpec
	for rank := range specs {
		stream, err := device.NewStream()
		must(t, err)
		arena := devmem.NewArena(device, geometry.Bytes(), 1)
		t.Cleanup(func() { must(t, errors.Join(arena.Close(), device.DestroyStream(stream))) })
		specs[rank] = &transport.DeviceSpec{
			Device: device, Stream: stream, Geometry: geometry, Arena: arena, Gated: true,
			Busy:   func() bool { return false },
			Broken: func(peer int, err error) { t.Errorf("the link to rank %d broke: %v", peer, err) },
		}
	}
	o = dialBoth(t, func(rank int) (*transport.DeviceLink, config.Transports, error) {
		return c.choosers[rank].Device(c.ctx, c.pairs[rank], specs[rank])
	})
	return o, kernel{t, specs[0], o.links[0]}, kernel{t, specs[1], o.links[1]}
}

func (k kernel) write(at cuda.Ptr, data []byte) { must(k.T, k.Device.Write(at, data, k.Stream)) }

func (k kernel) store(at cuda.Ptr, word uint64) {
	k.write(at, binary.LittleEndian.AppendUint64(nil, word))
}

func (k kernel) wake() {
	if k.Wake != nil {
		k.Wake(geometry.Lanes)
	}
}

func (k kernel) read(at cuda.Ptr, n int) []byte {
	data := make([]byte, n)
	must(k.T, k.Device.Read(data, at, k.Stream))
	return data
}

func (k kernel) await(what string, at cuda.Ptr, word uint64) {
	eventually(k.T, what, func() bool { return binary.LittleEndian.Uint64(k.read(at, 8)) == word })
}

type message struct {
	lane   int
	number uint32
	lines  bool
	length int
}

func credit(lane int) cuda.Ptr { return cuda.Ptr(lane * geometry.LaneStride()) }

func (m message) header() cuda.Ptr {
	return credit(m.lane) + cuda.Ptr(unsafe.Offsetof(gpu.Inbox{}.Headers)+uintptr(m.number%plan.Depth)*unsafe.Sizeof(gpu.Header{}))
}

func (m message) slot() cuda.Ptr {
	offset, _ := geometry.Slot(m.lane, m.number, m.lines)
	return cuda.Ptr(offset)
}

func (m message) tag() uint64 { return 0xabcdef<<8 | uint64(m.number) }
func (m message) data() []byte {
	data := payload(uint64(m.lane)<<8|uint64(m.number), m.length)
	for at := 4; m.lines && at < len(data); at += 8 {
		binary.LittleEndian.PutUint32(data[at:], gpu.LineFlag(m.number))
	}
	return data
}

func (k kernel) send(m message) {
	length := uint64(m.length)
	if m.lines {
		length |= gpu.LinesBit
	}
	source := k.Out + m.slot()
	if k.Flags&gpu.NIC != 0 && !m.lines {
		source += cuda.Ptr(k.Outbox) * gpu.OutboxUnit
		k.store(k.Out+m.header()+cuda.Ptr(unsafe.Offsetof(gpu.Inbox{}.Detours)-unsafe.Offsetof(gpu.Inbox{}.Headers)), uint64(source))
	}
	k.write(source, m.data())
	k.store(k.Out+m.header()+8, length<<8|uint64(m.number))
	k.store(k.Out+m.header(), m.tag())
}

func (k kernel) receive(m message) {
	if k.await("a header arrives", k.In+m.header(), m.tag()); !bytes.Equal(k.read(k.In+m.slot(), m.length), m.data()) {
		k.Fatalf("%+v is not what was sent", m)
	}
	k.store(k.Out+credit(m.lane), uint64(m.number))
	k.wake()
}

// conformOnDevice is conform, and adds the NIC that writes to the GPU.
func conformOnDevice(t *testing.T, test func(*testing.T, *couple)) {
	conform(t, test)
	t.Run("ib with GPUDirect", func(t *testing.T) { test(t, newRDMACouple(t, "rxe0,rxe1", "rxe2,rxe3").besideGPU(t)) })
}

func TestInboxesCarryMessagesAndCredit(t *testing.T) {
	conformOnDevice(t, func(t *testing.T, c *couple) {
		o, a, b := c.dialDevice(t)
		o.uses(t, c.best())
		for _, ends := range [][2]kernel{{a, b}, {b, a}} {
			for lane := range geometry.Lanes {
				for first := uint32(1); first < 2*plan.Depth; first += plan.Depth {
					burst := [plan.Depth]message{
						{lane, first, false, 1}, {lane, first + 1, true, 16},
						{lane, first + 2, false, geometry.SlotBytes}, {lane, first + 3, true, geometry.LineBytes},
					}
					for _, m := range burst {
						ends[0].send(m)
					}
					ends[0].wake()
					for _, m := range burst {
						ends[1].receive(m)
					}
					ends[0].await("credit returns", ends[0].In+credit(lane), uint64(first+plan.Depth-1))
				}
			}
		}
	})
}

func TestGatesOpenOneByOneAndAgain(t *testing.T) {
	conformOnDevice(t, func(t *testing.T, c *couple) {
		o, a, b := c.dialDevice(t)
		o.uses(t, c.best())
		for i := range 2 * len(b.Gates) {
			gate := i % len(b.Gates)
			must(t, a.Device.Batch(a.Stream, []cuda.StreamOp{cuda.Write32(a.OutGates+cuda.Ptr(8*gate), 1)}))
			must(t, a.Device.Sync(a.Stream))
			a.wake()
			b.await("the gate opens", b.InGates+cuda.Ptr(8*gate), 1)
			for other := range b.Gates {
				if open := b.Gates[other].Swap(0) != 0; open != (other == gate) || a.Gates[other].Load() != 0 {
					t.Fatalf("after opening gate %d, gate %d is wrong", gate, other)
				}
			}
		}
	})
}

func TestLastDeviceMessageSurvivesClose(t *testing.T) {
	conformOnDevice(t, func(t *testing.T, c *couple) {
		o, a, b := c.dialDevice(t)
		o.uses(t, c.best())
		m := message{2, 1, false, geometry.SlotBytes}
		a.send(m)
		must(t, o.close[0]())
		b.receive(m)
	})
}

func TestPeerMapsAnAllocation(t *testing.T) {
	c := newCouple(t, p2p.Transport{})
	o, a, b := c.dialDevice(t)
	o.uses(t, config.P2P)
	for i := range uint64(3) {
		region, err := devmem.Alloc(a.Device, 100)
		must(t, err)
		a.write(region.Ptr, payload(i, 100))
		view, err := a.Share(c.ctx, region)
		must(t, err)
		if again, err := a.Share(c.ctx, region); again != view || err != nil {
			t.Errorf("shared at %#x and then at %#x: %v", view, again, err)
		}
		if !bytes.Equal(b.read(view, 100), payload(i, 100)) {
			t.Error("the peer sees other memory")
		}
		must(t, devmem.Free(region.Ptr))
	}
	must(t, o.close[1]())
	region, err := devmem.Alloc(a.Device, 100)
	must(t, err)
	if _, err := a.Share(c.ctx, region); err == nil || c.ctx.Err() != nil {
		t.Errorf("sharing with a closed peer gave %v", err)
	}
	must(t, devmem.Free(region.Ptr))
}

func TestBrokenPeerAccessFallsBack(t *testing.T) {
	if !cudatest.Require(t) {
		t.Skip("needs the emulator's broken GPUs; this machine's own are in use")
	}
	for fault, cause := range map[string]string{"deny": "cuMemImport", "zeros": "did not arrive intact"} {
		t.Run(fault, func(t *testing.T) {
			t.Setenv("GOCCL_TEST_P2P", fault)
			c := newCouple(t, allTransports()...)
			o, a, b := c.dialDevice(t)
			o.uses(t, config.SHM)
			if warnings := c.lines("WARN"); len(warnings) != 1 || !strings.Contains(warnings[0], cause) {
				t.Errorf("want one warning with %q, got %q", cause, warnings)
			}
			m := message{0, 1, false, 100}
			a.send(m)
			b.receive(m)
		})
	}
}
