package transport_test

import (
	"bytes"
	"testing"
	"time"
	"unsafe"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/devmem"
	"github.com/goccl/goccl/internal/verbs/guesttest"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
)

// gpuEnds is directEnds for two kernels' first lanes.
type gpuEnds struct {
	a, b     kernel
	src, dst *devmem.Region
}

var inbox gpu.Inbox

// newGPUEnds has the receiver expose its buffer under the tag of message 1, and the sender learn of it.
func newGPUEnds(t *testing.T, c *couple) (e gpuEnds) {
	_, e.a, e.b = c.besideGPU(t).dialDevice(t)
	for end, region := range map[kernel]**devmem.Region{e.a: &e.src, e.b: &e.dst} {
		r, err := devmem.Alloc(end.Device, 2*geometry.SlotBytes)
		must(t, err)
		t.Cleanup(func() { _ = devmem.Free(r.Ptr) }) // the test may have
		end.write(r.Ptr, make([]byte, 2*geometry.SlotBytes))
		if *region = r; end.Lend(r) != 1<<plan.Input|1<<plan.Output {
			t.Fatal("the NICs do not reach the buffer")
		}
	}
	e.b.store(e.b.Out+cuda.Ptr(unsafe.Offsetof(inbox.Target)), uint64(e.dst.Ptr))
	e.b.store(e.b.Out+cuda.Ptr(unsafe.Offsetof(inbox.TargetBytes)), uint64(2*geometry.SlotBytes))
	e.b.store(e.b.Out+cuda.Ptr(unsafe.Offsetof(inbox.TargetTag)), message{number: 1}.tag())
	for number := range uint32(2) { // the first may pass the output
		m := message{1, number + 1, false, 1}
		e.b.send(m)
		e.b.wake()
		e.a.receive(m)
	}
	return e
}

// lend sends a message from src to the second half of dst.
func (e gpuEnds) lend(m message, tag uint64) {
	e.a.write(e.src.Ptr, m.data())
	detour := e.a.Out + m.header() + cuda.Ptr(unsafe.Offsetof(inbox.Detours)-unsafe.Offsetof(inbox.Headers))
	e.a.store(detour, uint64(e.src.Ptr))
	e.a.store(detour+8, uint64(1+geometry.SlotBytes))
	e.a.store(e.a.Out+m.header()+8, uint64(m.length)<<8|uint64(m.number))
	e.a.store(e.a.Out+m.header(), tag)
	e.a.wake()
}

// arrives checks a message's tag and its place, and that the sender has its buffer back.
func (e gpuEnds) arrives(m message, tag uint64, at cuda.Ptr) {
	e.b.Helper()
	if e.b.await("the header arrives", e.b.In+m.header(), tag); !bytes.Equal(e.b.read(at, m.length), m.data()) {
		e.b.Fatalf("%+v is not in its place", m)
	}
	e.a.await("the source is returned", e.a.Out+cuda.Ptr(unsafe.Offsetof(inbox.Returned)), uint64(m.number))
}

func (e gpuEnds) untouched() {
	e.b.Helper()
	if !bytes.Equal(e.b.read(e.dst.Ptr, 2*geometry.SlotBytes), make([]byte, 2*geometry.SlotBytes)) {
		e.b.Error("the buffer was written")
	}
}

func TestRDMALandsOnTheGPUOnlyUnderItsSignature(t *testing.T) {
	e := newGPUEnds(t, newRDMACouple(t, "rxe0,rxe1", "rxe2,rxe3"))
	foreign, own := message{0, 1, false, geometry.SlotBytes}, message{0, 2, false, 100}
	e.lend(foreign, foreign.tag()+1<<8)
	e.arrives(foreign, foreign.tag()+1<<8, e.b.In+foreign.slot())
	e.untouched()
	e.lend(own, own.tag())
	e.arrives(own, own.tag()^gpu.LandedBits, e.dst.Ptr+cuda.Ptr(geometry.SlotBytes))

	before := pinnedKiB(t)
	must(t, devmem.Free(e.src.Ptr))
	if got, want := before-pinnedKiB(t), 2*e.src.Size>>10; got != want {
		t.Errorf("Free unpinned %d KiB, want the buffer on two NICs, %d", got, want)
	}
}

func TestRDMAFailsOverWithGPUBuffersOnLoan(t *testing.T) {
	for name, test := range failovers {
		t.Run(name, func(t *testing.T) {
			e := newGPUEnds(t, newRDMACouple(t, test.ours, test.theirs))
			test.cut(t, 0)
			for number := range uint32(2) { // the second finds the keys of dst out of date
				m := message{0, number + 1, false, geometry.SlotBytes}
				e.lend(m, m.tag())
				e.arrives(m, m.tag(), e.b.In+m.slot())
			}
		})
	}
}

func TestRDMAWritesNoGPUBufferOfAFailedKernel(t *testing.T) {
	e := newGPUEnds(t, newRDMACouple(t, "rxe0", "rxe2", "NCCL_IB_TIMEOUT", "17"))
	t.Run("while the write is held up", func(t *testing.T) {
		guesttest.Mute(t, 0)
		m := message{0, 1, false, geometry.SlotBytes}
		e.lend(m, m.tag())
		e.b.store(e.b.Out+cuda.Ptr(unsafe.Offsetof(inbox.Closed)), 1)
		e.b.wake()
		for _, end := range []kernel{e.b, e.a} {
			end.await("the buffers are returned", end.Out+cuda.Ptr(unsafe.Offsetof(inbox.Returned)), gpu.AllReturned)
		}
	})
	time.Sleep(time.Second) // the sender's NIC would have tried again
	e.untouched()
}
