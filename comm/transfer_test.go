package comm_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda/cudatest"
)

const (
	eager = 1000    // bytes that are sent without waiting for their Recv
	bulky = 3 << 20 // bytes that are lent or, with narrowLinks, take many rounds
)

// narrowLinks gives a rank the fewest thread blocks that transfers can do with.
var narrowLinks = settings{"NCCL_MAX_CTAS": "2"}

// post lays out a rank's messages, and checks those that it has received.
type post struct {
	*rank
	w      *workspace
	used   int
	counts map[[2]int]uint64 // of messages by sender and receiver, at this end
	checks []func() error
	err    error
}

// posting returns a scenario of transfers, for which no link has been made.
func posting(name string, room int, play func(*post) error) string {
	return scenario(name, func(r *rank) error {
		return r.with(room, func(w *workspace) error {
			p := &post{rank: r, w: w, counts: map[[2]int]uint64{}}
			if b := w.shared.buffer(0, 1, comm.TypeInt8); r.Device && r.Size() > 2 {
				p.err = r.AllReduce(r.ctx, b, b, comm.Max)
			}
			err := errors.Join(play(p), p.err)
			for i := 0; i < len(p.checks) && err == nil; i++ {
				err = p.checks[i]()
			}
			return err
		})
	})
}

func (p *post) message(from, to, size int, sending bool) comm.Buffer {
	key := [2]int{from, to}
	if sending {
		key[1] = ^to
	}
	p.counts[key]++
	data := call{dataType: comm.TypeUint8, op: comm.Sum, count: size, seed: p.counts[key]<<8 + uint64(to)}.input(from)
	m, at, before := p.w.pick((p.Seed+p.counts[key])%3 != 0), p.used, data
	if p.used += size + 2*guardBytes; !sending {
		before = make([]byte, size)
	}
	p.err = errors.Join(p.err, m.write(at, guarded(before)))
	p.checks = append(p.checks, func() error {
		return m.expect(fmt.Sprintf("%d bytes from %d to %d", size, from, to), at, guarded(data))
	})
	return m.buffer(at+guardBytes, size, comm.TypeUint8)
}

func (p *post) send(to, size int) comm.Call {
	return comm.Send(p.message(p.Rank(), to, size, true), to)
}

func (p *post) recv(from, size int) comm.Call {
	return comm.Recv(p.message(from, p.Rank(), size, false), from)
}

// after returns the rank that is so many places further round the ring.
func (r *rank) after(places int) int { return (r.Rank() + places + r.Size()) % r.Size() }

func (r *rank) oneByOne(calls ...comm.Call) (err error) {
	for i := 0; i < len(calls) && err == nil; i++ {
		err = r.Group(r.ctx, calls[i])
	}
	return err
}

func (r *rank) queue(w *workspace) *comm.Queue {
	if r.Device {
		return r.Stream(uintptr(w.stream))
	}
	return r.Queue()
}

// Rank 0 groups what its peer does one by one, in either order.
var groupedDifferently = posting("grouped differently", 9*bulky, func(p *post) (err error) {
	for i := 0; i < 4 && err == nil; i++ {
		peer, size := p.after(1), []int{bulky, eager}[i/2]
		calls := []comm.Call{p.send(peer, size), p.recv(peer, size), p.send(peer, 0), p.recv(peer, 0), p.send(peer, 7), p.recv(peer, 7)}
		if p.Rank() == 0 {
			err = p.Group(p.ctx, calls...)
		} else if i%2 == 0 {
			err = p.oneByOne(calls[0], calls[2], calls[4], calls[1], calls[3], calls[5])
		} else {
			err = p.oneByOne(calls[1], calls[3], calls[5], calls[0], calls[2], calls[4])
		}
	}
	return err
})

// A message goes round one hop at a time, and then all go at once.
var roundTheRing = posting("round the ring", 3*bulky, func(p *post) error {
	calls := []comm.Call{p.recv(p.after(-1), eager), p.send(p.after(1), eager)}
	if p.Rank() == 0 {
		calls[0], calls[1] = calls[1], calls[0]
	}
	return errors.Join(p.oneByOne(calls...), p.Group(p.ctx, p.recv(p.after(2), bulky), p.send(p.after(-2), bulky)))
})

// A collective overtakes the first message.
var sentEarly = posting("sent early", 1<<16, func(p *post) error {
	b, peer := p.w.shared.buffer(1<<15, 1, comm.TypeInt8), p.after(1)
	err := p.oneByOne(p.send(peer, eager), comm.AllReduce(b, b, comm.Max), p.recv(peer, eager))
	if err != nil || p.Device && p.Gated() { // a gated link holds one transfer
		return err
	}
	return p.oneByOne(p.send(peer, eager), p.send(peer, 0), p.send(peer, 1), p.recv(peer, eager), p.recv(peer, 0), p.recv(peer, 1))
})

var sentAndLeft = posting("sent and left", 1<<16, func(p *post) error {
	if p.Rank() == 0 {
		return errors.Join(p.oneByOne(p.send(1, eager)), p.Close())
	}
	if !p.Device { // on a GPU the ranks start together
		time.Sleep(soon)
	}
	return errors.Join(p.oneByOne(p.recv(0, eager)), p.Close())
})

// Every rank has messages for every rank, itself too.
var hundredsInAGroup = posting("hundreds in a group", 8<<20, func(p *post) error {
	var sends, recvs []comm.Call
	for i := range 200 {
		size := []int{0, 1, 4097, 13, 300}[i/p.Size()%5]
		if i < p.Size() {
			size = 200_001
		}
		sends, recvs = append(sends, p.send(p.after(i%p.Size()), size)), append(recvs, p.recv(p.after(-i%p.Size()), size))
	}
	q := p.queue(p.w)
	return errors.Join(q.Enqueue(p.ctx, append(recvs, sends...)...), q.Wait(p.ctx))
})

// The first calls on a GPU, which start it, are grouped on rank 0 alone.
var coldGroup = posting("cold group", 4096, func(p *post) error {
	none, a, b := p.w.shared.buffer(0, 0, comm.TypeInt8), p.w.shared.buffer(0, 8, comm.TypeInt8), p.w.shared.buffer(8, 8, comm.TypeInt8)
	calls := []comm.Call{comm.Broadcast(none, 0), comm.Broadcast(a, 0), comm.Broadcast(b, 1)}[p.Seed%2:]
	var err error
	if p.Rank() == 0 {
		err = p.Group(p.ctx, calls...)
	} else {
		err = p.oneByOne(calls...)
	}
	if difference := p.Difference(p.after(1)); difference != "" {
		err = errors.Join(err, errors.New(difference))
	}
	return err
})

// over returns a job for each transport.
func over(transports []string, name string, device bool, ranks int, extra settings) (jobs []job) {
	for _, transport := range transports {
		jobs = append(jobs, job{Scenario: name, Ranks: ranks, Device: device, Env: merged(extra, settings{"GOCCL_TRANSPORT": transport})})
	}
	return jobs
}

func TestTransfersInEveryArrangement(t *testing.T) {
	jobs := func(device bool, transports ...string) (jobs []job) {
		for i, name := range []string{groupedDifferently, sentEarly, sentAndLeft, roundTheRing, hundredsInAGroup} {
			jobs = append(jobs, over(transports, name, device, 2+i/3*2, narrowLinks)...)
		}
		return jobs
	}
	t.Run("host goroutines", func(t *testing.T) { asGoroutines(t, jobs(false, "p2p")...) })
	t.Run("host processes", func(t *testing.T) { asProcesses(t, 2, nil, jobs(false, "shm", "tcp")...) })
	t.Run("device goroutines", func(t *testing.T) { asGoroutines(t, jobs(true, transports...)...) })
	t.Run("device processes", func(t *testing.T) { asProcesses(t, 2, nil, jobs(true, "p2p")...) })
	t.Run("emulated MPS", func(t *testing.T) {
		onEmulator(t)
		asProcesses(t, 2, emulatedMPS, jobs(true, "p2p")...)
	})
}

func TestFirstDeviceCallsMayBeGroupedDifferently(t *testing.T) {
	asGoroutines(t, over([]string{"p2p", "p2p"}, coldGroup, true, 2, nil)...)
}

func (t trial) ints(count int) comm.Buffer { return t.memory.buffer(0, count, comm.TypeInt32) }

func isMismatch(_ trial, err error) error {
	if !errors.Is(err, comm.ErrMismatch) {
		return fmt.Errorf("want ErrMismatch, got: %w", err)
	}
	return nil
}

// unmatched has rank 0 send what rank 1 does not expect. Only the receiver need notice at once.
func unmatched(sent, expected int, as comm.DataType) string {
	return fault(fmt.Sprint("sends ", sent, " for ", expected, as), func(t trial) (err error) {
		switch t.Rank() {
		case 0:
			err = t.Send(t.ctx, t.ints(sent), 1)
		case 1:
			return t.Recv(t.ctx, t.memory.buffer(0, expected, as), 0)
		}
		if err != nil {
			return err
		}
		return t.sumTooLate()
	}, isMismatch)
}

var unmatchedTransfers = []string{
	unmatched(few, few+1, comm.TypeInt32), unmatched(few, few, comm.TypeFloat32), unmatched(0, few, comm.TypeInt32),
	unmatched(few, many, comm.TypeInt32), unmatched(many, few, comm.TypeInt32), unmatched(many-1, many, comm.TypeInt32),
	fault("exchanges other counts", func(t trial) error {
		counts := []int{few, few, few}
		if t.Rank() == 1 {
			counts[2] = 0
		}
		err := t.AllToAllV(t.ctx, t.ints(total(counts)), t.memory.buffer(many, 3*few, comm.TypeInt32), counts, []int{few, few, few})
		if err != nil || t.Rank() == 1 {
			return err
		}
		return t.sumTooLate()
	}, isMismatch),
}

func TestTransfersThatDisagreeAreAMismatch(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		var jobs []job
		for i, name := range unmatchedTransfers {
			jobs = append(jobs, over([]string{"p2p", transports[1+i%2]}, name, device, 3, nil)...)
		}
		asGoroutines(t, jobs...)
		if device && cudatest.Require(t) { // gated
			asProcesses(t, 3, nil, jobs[0], jobs[6], jobs[8], jobs[12])
		}
	})
}

// otherRoots has each rank name a root, and then all agree on more broadcasts.
func otherRoots(count int, roots ...int) string {
	return fault(fmt.Sprint("broadcasts ", count, " from ", roots), func(t trial) error {
		broadcast := func(seed uint64, root int) error {
			c := call{dataType: comm.TypeInt32, op: comm.Sum, count: count, seed: seed}
			if err := t.memory.write(0, c.input(t.Rank())); err != nil {
				return err
			}
			if err := t.Broadcast(t.ctx, t.ints(count), root); err != nil {
				return err
			}
			return t.memory.expect("the broadcast", 0, c.input(root))
		}
		for seed := uint64(0); ; seed++ { // the first three make the links
			root := int(seed % 3)
			if seed == 3 {
				root = roots[t.Rank()]
			}
			if err := broadcast(seed, root); err != nil {
				return err
			}
		}
	}, isMismatch)
}

var differentRoots = []string{otherRoots(few, 0, 1, 0), otherRoots(many, 0, 1, 1), otherRoots(few, 0, 1, 2), otherRoots(few, 1, 2, 0)}

func TestDifferentRootsNeverGiveWrongData(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		for i, name := range differentRoots {
			asGoroutines(t, over(transports[i%3:][:1], name, device, 3, nil)...)
		}
	})
}

// greet makes the links for transfers, unless the trial is cold.
func (t trial) greet() error {
	if t.Env[coldKey] != "" {
		return nil
	}
	ones := []int{1, 1, 1}
	return errors.Join(t.AllToAllV(t.ctx, t.ints(3), t.memory.buffer(16, 3, comm.TypeInt32), ones, ones), t.Barrier(t.ctx))
}

// abandoned has rank 1 wait for rank 2, which goes, and for rank 0, which stays away.
func abandoned(name string, leave func(trial)) string {
	return fault(name, func(t trial) error {
		switch err := t.greet(); {
		case err != nil:
			return err
		case t.Rank() == 0:
			return t.sumTooLate()
		case t.Rank() == 1:
			return t.Group(t.ctx, comm.Recv(t.ints(few), 2), comm.Recv(t.memory.buffer(many, few, comm.TypeInt32), 0))
		}
		time.Sleep(time.Duration(t.Seed%2) * soon)
		leave(t)
		return t.Err()
	}, func(t trial, err error) error {
		if t.Rank() == 2 && errors.Is(err, comm.ErrClosed) {
			return nil
		}
		return blames(err, 2)
	})
}

var (
	senderCloses = abandoned("the sender closes", func(t trial) { t.Close() })
	senderDies   = abandoned("the sender dies", func(trial) { _ = syscall.Kill(os.Getpid(), syscall.SIGKILL) })
)

func TestRecvFromARankThatHasGone(t *testing.T) {
	cold := settings{coldKey: "1"}
	closes := func(name string, jobs []job) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			asGoroutines(t, jobs...)
		})
	}
	closes("host", over(transports[1:], senderCloses, false, 3, nil))
	closes("host, before any link", over(transports[:2], senderCloses, false, 3, cold))
	closes("device", over(transports[:1], senderCloses, true, 3, nil))
	for _, device := range []bool{false, true} {
		for _, c := range startChildren(t, 3, nil, job{Scenario: senderDies, Ranks: 3, Device: device})[:2] {
			c.succeeds(t)
		}
	}
}

// Rank 1 has last waited for rank 0, which leaves while rank 1 waits for another.
var outlivesARank = posting("outlives a rank", 1<<16, func(p *post) error {
	switch p.Rank() {
	case 0:
		time.Sleep(soon)
		return errors.Join(p.oneByOne(p.send(1, eager)), p.Close())
	case 1:
		return errors.Join(p.oneByOne(p.recv(0, eager), p.recv(2, eager)), p.Close())
	}
	time.Sleep(1600 * time.Millisecond)
	return errors.Join(p.oneByOne(p.send(1, eager)), p.Close())
})

func TestTransfersOutliveAnotherRank(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		asProcesses(t, 3, nil, job{Scenario: outlivesARank, Ranks: 3, Device: device})
	})
}

var deadlineInTransfer = fault("deadline in a transfer", func(t trial) error {
	ctx, err := t.ctx, t.greet()
	if t.Rank() == 1 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, soon)
		defer cancel()
	}
	for err == nil {
		err = t.Group(ctx, comm.Send(t.ints(many/2), t.after(1)), comm.Recv(t.memory.buffer(2*many, many/2, comm.TypeInt32), t.after(-1)))
	}
	return err
}, func(_ trial, err error) error { return blames(err, 1, context.DeadlineExceeded) })

func TestEndedContextTakesBackATransfersBuffers(t *testing.T) {
	everywhere(t, func(device bool, transports []string) []job {
		jobs := over(transports, deadlineInTransfer, device, 3, nil)
		for i := range jobs {
			jobs[i].Seed = 1 // the first two have memory that can be lent
		}
		return jobs
	})
}

func TestCloseReleasesTransfersAndGroups(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		jobs := append(over(transports, deadlineInTransfer, device, 3, nil), over(transports, everyMethod, device, 3, nil)...)
		asGoroutines(t, jobs[3:]...) // the runtime and the driver keep what they open
		before, goroutines := held(t, device), goleak.IgnoreCurrent()
		asGoroutines(t, jobs...)
		goleak.VerifyNone(t, goroutines)
		if after := held(t, device); after.descriptors > before.descriptors || after.sharedBytes > before.sharedBytes || after.deviceBytes > before.deviceBytes {
			t.Errorf("the process held %+v, and now holds %+v", before, after)
		}
	})
}
