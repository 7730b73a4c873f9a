package transport_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/internal/verbs/guesttest"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/ib"
	"github.com/goccl/goccl/transport/tcp"
)

// newRDMACouple gives each end its devices, all equally near, and tcp behind them.
// A silent link counts as dead after a second or so.
func newRDMACouple(t *testing.T, devices0, devices1 string, settings ...string) *couple {
	guesttest.Require(t)
	c := newCouple(t)
	for rank, devices := range []string{devices0, devices1} {
		chooser := c.choosers[rank]
		chooser.Config = parse(t, append([]string{"NCCL_IB_HCA", "=" + devices, "NCCL_IB_TIMEOUT", "15"}, settings...)...)
		rdma := ib.New(chooser.Config, chooser.Log)
		m := guesttest.Machine(t, topo.Options{GDRLevel: topo.LOC}, strings.Split(devices, ",")...)
		rdma.PlaceHost(m, -1, 0, 1)
		rdma.PlaceGPU(m, m.GPUs[0])
		chooser.Transports = []transport.Transport{rdma, tcp.Transport{}}
	}
	return c
}

// besideGPU allows GPUDirect. The emulator's memory is the host's, so it registers as
// a GPU's does under nvidia_peermem.
func (c *couple) besideGPU(t *testing.T) *couple {
	for _, chooser := range c.choosers {
		m := guesttest.Machine(t, topo.Options{}, strings.Split(strings.TrimPrefix(chooser.Config.HCAs.String(), "="), ",")...)
		chooser.Transports[0].(*ib.Transport).PlaceGPU(m, m.GPUs[0])
	}
	t.Cleanup(func() {
		if len(c.lines(`"into the GPU" reads="from the GPU"`)) != 2 {
			t.Errorf("want both inboxes on the GPU, got\n%s", &c.log)
		}
	})
	return c
}

// exchange passes messages of many sizes both ways, as deep as the link allows.
func exchange(t *testing.T, a, b transport.Link, rounds int, midway func()) {
	t.Helper()
	sizes := [plan.Depth]int{slotBytes, 8, slotBytes - 4097, 1000}
	for round := range uint64(rounds) {
		for i, n := range sizes {
			tag := round<<3 | uint64(i)
			putSoon(t, a, b, tag, payload(tag, n))
			if putSoon(t, b, a, tag+4, payload(tag+4, n)); midway != nil && int(round) == rounds/2 && i == 1 {
				midway()
			}
		}
		for i, n := range sizes {
			tag := round<<3 | uint64(i)
			take(t, b, a, tag, payload(tag, n))
			take(t, a, b, tag+4, payload(tag+4, n))
		}
	}
	for _, end := range []transport.Link{a, b} {
		if msg, err := end.Peek(0, 1); msg != nil || err != nil {
			t.Errorf("something came twice: %v, %v", msg, err)
		}
	}
}

func sentBytes(t *testing.T, device int) (n int) {
	text, err := os.ReadFile(fmt.Sprintf("/sys/class/net/nic%d/statistics/tx_bytes", device))
	must(t, err)
	_, err = fmt.Sscan(string(text), &n)
	must(t, err)
	return n
}

func TestRDMAStripesOverNICsAndQueuePairs(t *testing.T) {
	c := newRDMACouple(t, "rxe0,rxe1", "rxe2,rxe3", "NCCL_IB_QPS_PER_CONNECTION", "3", "NCCL_IB_TC", "106", "NCCL_IB_SL", "1")
	a, b := c.hostLinks(t, slotBytes)
	before := [2]int{sentBytes(t, 0), sentBytes(t, 1)}
	exchange(t, a, b, 12, nil)
	for device, n := range before {
		if sent := sentBytes(t, device) - n; sent < 6*slotBytes {
			t.Errorf("rxe%d carried only %d bytes", device, sent)
		}
	}
	c.log.Once(t, "0 -> 1 runs on", "rxe0:1 to rxe2:1 (GID 1, MTU 4096, 3 QPs), rxe1:1 to rxe3:1")
	c.log.Once(t, "0 -> 1 via NET/IB")
}

func TestRDMAFindsARoute(t *testing.T) {
	for name, test := range map[string]struct {
		script, undo string
		settings     []string
		runsOn       string
		warning      string
	}{
		"the likeliest GID is a dead end": {
			script: "for n in 0 2; do ip address add 203.0.113.$((n / 2 + 2))/31 dev nic$n; done; ip neigh add 203.0.113.3 lladdr 02:00:00:00:00:01 dev nic0",
			undo:   "for n in 0 2; do ip address delete 203.0.113.$((n / 2 + 2))/31 dev nic$n; done; ip neigh flush nud all dev nic0",
			runsOn: "rxe0:1 to rxe2:1 (GID 1,",
		},
		"only IPv6": {
			script: "ip -4 address flush dev nic0; for n in 0 2; do ip address add 2001:db8::$((n + 1))/64 dev nic$n nodad; done",
			undo:   "for n in 0 2; do ip address delete 2001:db8::$((n + 1))/64 dev nic$n; done; ip address add 198.51.100.1/24 dev nic0",
			runsOn: "rxe0:1 to rxe2:1",
		},
		"a smaller MTU": {script: "ip link set nic2 mtu 1500", undo: "ip link set nic2 mtu 4200", runsOn: "MTU 1024"},
		"the switch drops full packets": {
			script: "ip link set port0 mtu 1500", undo: "ip link set port0 mtu 4200", warning: "no answer within",
		},
		"a GID that does not exist": {settings: []string{"NCCL_IB_GID_INDEX", "9"}, warning: "1 is 198.51.100."},
	} {
		t.Run(name, func(t *testing.T) {
			guesttest.Shell(t, test.script, test.undo)
			c := newRDMACouple(t, "rxe0", "rxe2", test.settings...)
			o := c.dialHost(t, slotBytes)
			if test.warning != "" {
				o.uses(t, config.TCP)
				c.log.Once(t, "WARN", test.warning)
			} else {
				c.log.Once(t, "0 -> 1 runs on", test.runsOn)
				o.uses(t, config.IB)
			}
			exchange(t, o.links[0], o.links[1], 1, nil)
		})
	}
}

func TestRDMAPassesOverANICThatDoesNotRoute(t *testing.T) {
	guesttest.Mute(t, 0)
	c := newRDMACouple(t, "rxe0,rxe1", "rxe2")
	a, b := c.hostLinks(t, slotBytes)
	exchange(t, a, b, 1, nil)
	c.log.Once(t, "WARN", "run on rxe1:1 to rxe2:1", "rxe0:1 to rxe2:1")
}

var failovers = map[string]struct {
	ours, theirs string
	cut          func(testing.TB, int)
	carryOn      string
}{
	"to the other stripe": {"rxe0,rxe1", "rxe2,rxe3", guesttest.Mute, "over rxe1:1 to rxe3:1"},
	"to a spare NIC":      {"rxe0,rxe1", "rxe2", guesttest.Unplug, "over rxe1:1 to rxe2:1"},
	"to tcp":              {"rxe0", "rxe2", guesttest.Unplug, "over tcp"},
}

func TestRDMAFailsOver(t *testing.T) {
	for name, test := range failovers {
		t.Run(name, func(t *testing.T) {
			c := newRDMACouple(t, test.ours, test.theirs)
			a, b := c.hostLinks(t, slotBytes)
			exchange(t, a, b, 6, func() { test.cut(t, 0) })
			c.log.Once(t, "WARN", "died", test.carryOn)
		})
	}
}

func TestRDMAFailsOverTwice(t *testing.T) {
	c := newRDMACouple(t, "rxe0,rxe1", "rxe2")
	a, b := c.hostLinks(t, slotBytes)
	for device := range 2 {
		exchange(t, a, b, 2, func() { guesttest.Unplug(t, device) })
	}
	c.log.Once(t, "over rxe1:1")
	c.log.Once(t, "over tcp")
}

func TestRDMAFailsOverForAnIdleSender(t *testing.T) {
	c := newRDMACouple(t, "rxe0", "rxe2")
	a, b := c.hostLinks(t, slotBytes)
	guesttest.Unplug(t, 2)
	put(t, a, 1, payload(1, slotBytes))
	take(t, b, nil, 1, payload(1, slotBytes))
}

func TestRDMAWithoutTCPOutlastsFlaps(t *testing.T) {
	c := newRDMACouple(t, "rxe0", "rxe2", "GOCCL_TRANSPORT", "ib", "NCCL_IB_TIMEOUT", "20")
	a, b := c.hostLinks(t, slotBytes)
	for tag := range uint64(3) {
		t.Run("down", func(t *testing.T) {
			guesttest.Unplug(t, 0)
			put(t, a, tag, payload(tag, slotBytes))
			for range 5 {
				a.Sleep(transport.Message, 100*time.Millisecond)
			}
		})
		take(t, b, a, tag, payload(tag, slotBytes))
	}
	c.log.Once(t, "WARN", "died", "over rxe0:1 to rxe2:1")
}

func TestRDMAWithNowhereToGoSaysWhy(t *testing.T) {
	c := newRDMACouple(t, "rxe0", "rxe2", "GOCCL_TRANSPORT", "ib")
	a, b := c.hostLinks(t, slotBytes)
	guesttest.Unplug(t, 0)
	for _, end := range []transport.Link{a, b} {
		var err error
		eventually(t, "the link fails", func() bool {
			_, err = end.Peek(0, 1)
			return err != nil
		})
		if !strings.Contains(err.Error(), "forbid tcp") || !strings.Contains(err.Error(), "rxe0:1 is down") {
			t.Errorf("got %v", err)
		}
	}
}

func TestRDMADeviceLinkFailsOver(t *testing.T) {
	for name, test := range failovers {
		for _, direct := range []bool{false, true} {
			t.Run(fmt.Sprint(name, " GPUDirect ", direct), func(t *testing.T) {
				c := newRDMACouple(t, test.ours, test.theirs)
				if direct {
					c.besideGPU(t)
				}
				o, a, b := c.dialDevice(t)
				o.uses(t, config.IB)
				for number := uint32(1); number <= 2*plan.Depth; number++ {
					if number == 3 {
						test.cut(t, 0)
					}
					m := message{1, number, number%2 == 0, geometry.LineBytes}
					for _, ends := range [][2]kernel{{a, b}, {b, a}} {
						ends[0].send(m)
						ends[0].wake()
						ends[1].receive(m)
						ends[0].await("credit returns", ends[0].In+credit(m.lane), uint64(number))
					}
				}
				c.log.Once(t, "WARN", "died", test.carryOn)
			})
		}
	}
}

// directEnds is a sender and a receiver with a buffer of Alloc each.
type directEnds struct {
	a, b     transport.Link
	src, dst []byte
}

const directTag = 77

// newDirectEnds has the receiver expose its buffer, and the sender learn of it.
func newDirectEnds(t *testing.T, c *couple) (e directEnds) {
	e.a, e.b = c.hostLinks(t, slotBytes)
	for _, buffer := range []*[]byte{&e.src, &e.dst} {
		mem, err := hostmem.Alloc(2 * slotBytes)
		must(t, err)
		*buffer = mem
		t.Cleanup(func() {
			if err := hostmem.Free(mem); !errors.Is(err, hostmem.ErrNotAllocated) {
				must(t, err)
			}
		})
	}
	copy(e.src, payload(3, len(e.src)))
	e.b.(transport.Direct).Expose(directTag, e.dst)
	put(t, e.b, 1, []byte{1})
	take(t, e.a, e.b, 1, []byte{1})
	return e
}

// lend sends the first half of src to the second half of dst.
func (e directEnds) lend(t *testing.T) {
	e.a.(transport.Direct).Aim(slotBytes)
	if done, err := e.a.(transport.Direct).Lend(directTag, e.src[:slotBytes]); !done {
		t.Fatalf("no room: %v", err)
	}
}

func pinnedKiB(t *testing.T) (n int) {
	status, err := os.ReadFile("/proc/self/status")
	must(t, err)
	_, err = fmt.Sscan(string(regexp.MustCompile(`VmPin:\s*(\d+)`).FindSubmatch(status)[1]), &n)
	must(t, err)
	return n
}

func TestRDMAMovesAllocMemoryWithoutACopy(t *testing.T) {
	e := newDirectEnds(t, newRDMACouple(t, "rxe0,rxe1", "rxe2,rxe3"))
	before := pinnedKiB(t)
	e.lend(t)
	eventually(t, "the message has left", func() bool { return flush(t, e.a) })
	if !bytes.Equal(e.dst[slotBytes:], e.src[:slotBytes]) || !bytes.Equal(e.dst[:slotBytes], make([]byte, slotBytes)) {
		t.Fatal("the message did not land, unreceived, where it was aimed")
	}
	take(t, e.b, nil, directTag, e.src[:slotBytes])
	if got, want := pinnedKiB(t)-before, 2*len(e.src)>>10; got != want {
		t.Errorf("lending pinned %d KiB, want the buffer on two NICs, %d", got, want)
	}
	must(t, hostmem.Free(e.src))
	if got := pinnedKiB(t); got != before {
		t.Errorf("%d KiB stay pinned after Free", got-before)
	}
}

func TestRDMAFailsOverWithBuffersOnLoan(t *testing.T) {
	e := newDirectEnds(t, newRDMACouple(t, "rxe0,rxe1", "rxe2"))
	guesttest.Unplug(t, 0)
	for range 2 { // the second finds the keys of dst out of date
		e.lend(t)
		take(t, e.b, e.a, directTag, e.src[:slotBytes])
	}
}

func TestRDMAWritesNoWithdrawnBuffer(t *testing.T) {
	e := newDirectEnds(t, newRDMACouple(t, "rxe0", "rxe2"))
	t.Run("while the write is held up", func(t *testing.T) {
		guesttest.Mute(t, 0)
		e.lend(t)
		e.b.(transport.Direct).Withdraw()
	})
	time.Sleep(300 * time.Millisecond) // the sender's NIC would have tried twice more
	if !bytes.Equal(e.dst, make([]byte, len(e.dst))) {
		t.Error("the buffer was written")
	}
	if flushed, err := e.a.(transport.Stream).Flush(); flushed || err == nil {
		t.Errorf("the sender got %v, %v", flushed, err)
	}
}

func TestRDMAMessagesAllocateNothing(t *testing.T) {
	a, b := newRDMACouple(t, "rxe0", "rxe2").hostLinks(t, slotBytes)
	sender, receiver, msg := a.(transport.Stream), b.(transport.Stream), make([]byte, 64)
	allocations := testing.AllocsPerRun(200, func() {
		for done, err := false, error(nil); !done && err == nil; _, _ = receiver.Flush() {
			done, err = sender.Send(1, msg)
		}
		for done, err := false, error(nil); !done && err == nil; {
			done, err = receiver.Receive(1, msg)
		}
	})
	if allocations != 0 {
		t.Errorf("%v allocations for a message", allocations)
	}
}
