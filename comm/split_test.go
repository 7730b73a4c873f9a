package comm_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda/cudatest"
	"github.com/goccl/goccl/topo/topotest"
)

// split returns the player of a new communicator, which is nil for a negative color.
func (r *rank) split(color, key int) (*rank, error) {
	sub, err := r.Split(r.ctx, color, key)
	if sub == nil {
		return nil, err
	}
	return &rank{sub, r.job, r.ctx}, err
}

// within plays on a new communicator, and closes it.
func (r *rank) within(color, key int, play func(*rank) error) error {
	sub, err := r.split(color, key)
	if sub == nil {
		return err
	}
	return errors.Join(play(sub), sub.Close())
}

const splitCount = 20_000

func (r *rank) withRoom(f func(*workspace) error) error { return r.with(roomFor(4*splitCount), f) }

// sums checks an AllReduce.
func (r *rank) sums(w *workspace, count int, seed uint64) error {
	p := placement{sharedSrc: seed%2 == 0, sharedDst: seed%2 == 0, queued: seed%3 == 0}
	return r.check(w, call{dataType: comm.TypeInt32, op: comm.Sum, count: count, seed: seed}, p)
}

// passes checks a transfer of each rank's mark to the next rank.
func (r *rank) passes(w *workspace, mark func(rank int) byte) error {
	next, previous := (r.Rank()+1)%r.Size(), (r.Rank()+r.Size()-1)%r.Size()
	m := w.ordinary
	err := m.write(0, []byte{mark(r.Rank()), 0xff})
	if err == nil {
		err = r.Group(r.ctx, comm.Send(m.buffer(0, 1, comm.TypeUint8), next), comm.Recv(m.buffer(1, 1, comm.TypeUint8), previous))
	}
	if err != nil {
		return err
	}
	return m.expect("the mark", 1, []byte{mark(previous)})
}

// splitsAtRandom splits, checks the result against a plain sort, and goes on down.
func (r *rank) splitsAtRandom(w *workspace, seed uint64, depth int) error {
	random := rand.New(rand.NewPCG(seed, uint64(depth)))
	var colors, keys, want []int
	for range r.Size() {
		colors, keys = append(colors, []int{-1, 0, 0, 0, 7, 7}[random.IntN(6)]), append(keys, random.IntN(3)-1)
	}
	for key := -1; key <= 1; key++ {
		for rank := range r.Size() {
			if colors[rank] == colors[r.Rank()] && keys[rank] == key {
				want = append(want, rank)
			}
		}
	}
	sub, err := r.split(colors[r.Rank()], keys[r.Rank()])
	switch {
	case err != nil || sub == nil && colors[r.Rank()] < 0:
		return err
	case colors[r.Rank()] < 0 || sub.Size() != len(want) || sub.Rank() != slices.Index(want, r.Rank()):
		return fmt.Errorf("colors %v and keys %v gave %v", colors, keys, sub.Comm)
	}
	err = errors.Join(sub.sums(w, 1+random.IntN(splitCount), seed), sub.passes(w, func(rank int) byte { return byte(want[rank]) }))
	if err == nil && depth > 0 {
		err = sub.splitsAtRandom(w, seed, depth-1)
	}
	return errors.Join(err, sub.Close())
}

var randomSplits = scenario("random splits", func(r *rank) error {
	return r.withRoom(func(w *workspace) (err error) {
		for i := uint64(0); i < 3 && err == nil; i++ {
			if (i+r.Seed)%2 == 0 { // the parent may have links, or none yet
				err = r.sums(w, splitCount, i)
			}
			err = errors.Join(err, r.splitsAtRandom(w, 10*r.Seed+i, 1))
		}
		return err
	})
})

// splitJobs returns a job for each transport.
func splitJobs(name string, ranks int, device bool, over ...string) (jobs []job) {
	for _, transport := range over {
		jobs = append(jobs, job{Scenario: name, Ranks: ranks, Device: device, Env: settings{"GOCCL_TRANSPORT": transport}})
	}
	return jobs
}

// splitEverywhere plays a scenario in each arrangement. Ranks that share the small
// emulated GPU are fewer.
func splitEverywhere(t *testing.T, name string, ranks, tenants int) {
	t.Run("host goroutines", func(t *testing.T) { asGoroutines(t, splitJobs(name, ranks, false, transports...)...) })
	t.Run("host processes", func(t *testing.T) { asProcesses(t, ranks, nil, splitJobs(name, ranks, false, "shm")...) })
	t.Run("device goroutines", func(t *testing.T) { asGoroutines(t, splitJobs(name, tenants, true, transports...)...) })
	t.Run("device processes", func(t *testing.T) {
		asProcesses(t, 2, []string{"CUDA_DEVICE_MAX_CONNECTIONS=32"}, splitJobs(name, 2, true, "p2p")...)
	})
	t.Run("emulated GPU each", func(t *testing.T) {
		onEmulator(t)
		asProcesses(t, ranks, []string{fmt.Sprint("GOCCL_TEST_GPUS=", ranks)}, splitJobs(name, ranks, true, "p2p")...)
	})
}

func TestSplitOrdersByKeyAndNests(t *testing.T) { splitEverywhere(t, randomSplits, 4, 3) }

func TestSplitKeepsTheTopology(t *testing.T) {
	mesh := settings{overlay: topotest.Fixture(t, topotest.Mesh)}
	eachMemory(t, func(t *testing.T, device bool) {
		jobs := []job{onHosts(oneHost, device, mesh, forced["Ring"]), onHosts("abbaab", device, forced["HierRing"])}
		jobs[0].Scenario, jobs[1].Scenario = splitOnNVLinks, splitLate
		asProcesses(t, 1, eightGPUs, jobs...)
	})
}

// A rank keeps its GPU of the overlay, whatever its new number.
var splitOnNVLinks = scenario("split on NVLinks", func(r *rank) error {
	return r.withRoom(func(w *workspace) error {
		if err := r.sums(w, few, 1); err != nil {
			return err
		}
		return r.within([]int{0, 0, 0, 1, 1, 0, 1, 1}[r.Rank()], -r.Rank(), func(sub *rank) error {
			if err := sub.sums(w, splitCount, 1); err != nil {
				return err
			}
			if got, want := sub.Seat(), r.Seat(); got != want || got.GPU == "" {
				return fmt.Errorf("the seat was %+v, and is %+v", want, got)
			}
			return nil
		})
	})
})

// Half of the ranks open and close communicators while the others make calls on the same GPU.
var closesBesideCalls = scenario("closes beside calls", func(r *rank) error {
	return r.withRoom(func(w *workspace) error {
		return r.within(r.Rank()%2, 0, func(half *rank) (err error) {
			for i := 0; i < 6 && err == nil && r.Rank()%2 == 0; i++ {
				err = half.within(0, 0, func(sub *rank) error { return sub.sums(w, few, 1) })
			}
			for start, goOn := time.Now(), []int32{1}; goOn[0] == 1 && err == nil && r.Rank()%2 == 1; {
				if time.Since(start) > 500*time.Millisecond {
					goOn[0] = 0
				}
				err = errors.Join(half.sums(w, few, 1), half.AllReduce(r.ctx, comm.Slice(goOn), comm.Slice(goOn), comm.Min))
			}
			return err
		})
	})
})

func TestCloseDoesNotComeBetweenAnotherCommunicatorsLaunches(t *testing.T) {
	asProcesses(t, 1, nil, job{Scenario: closesBesideCalls, Ranks: 4, Device: true})
}

// A late communicator has the shortest slots.
var splitLate = scenario("split late", func(r *rank) error {
	return r.withRoom(func(w *workspace) error {
		err := r.sums(w, few, 1)
		for i := 0; i < 12 && err == nil; i++ {
			var sub *rank
			if sub, err = r.split(0, 0); err == nil {
				defer sub.Close()
			}
		}
		return errors.Join(err, r.within(0, -r.Rank(), func(sub *rank) error { return sub.sums(w, splitCount, 1) }))
	})
})

// The parent and two children each have a goroutine, and ranks start them in different orders.
var concurrentSplits = scenario("concurrent splits", func(r *rank) error {
	return r.withRoom(func(w0 *workspace) error {
		return r.withRoom(func(w1 *workspace) error {
			return r.withRoom(func(w2 *workspace) error {
				if err := r.sums(w0, splitCount, 0); err != nil { // the parent takes all the blocks
					return err
				}
				return r.within(r.Rank()/2, 0, func(pair *rank) error {
					return r.within(0, -r.Rank(), func(reversed *rank) error {
						err := atOnce([]*rank{r, pair, reversed}, []*workspace{w0, w1, w2})
						return errors.Join(err, r.Barrier(r.ctx))
					})
				})
			})
		})
	})
})

func atOnce(players []*rank, spaces []*workspace) error {
	failures := make([]error, len(players))
	var group sync.WaitGroup
	for i, p := range players {
		group.Go(func() {
			time.Sleep(time.Duration((i+players[0].Rank())%len(players)) * 5 * time.Millisecond)
			for round := 0; round < 4 && failures[i] == nil; round++ {
				failures[i] = errors.Join(
					p.sums(spaces[i], []int{splitCount, few}[round%2], uint64(10*i+round)),
					p.passes(spaces[i], func(rank int) byte { return byte(16*i + rank) }))
			}
		})
	}
	group.Wait()
	return errors.Join(failures...)
}

func TestSplitCommunicatorsRunAtOnce(t *testing.T) { splitEverywhere(t, concurrentSplits, 4, 2) }

// Each failure is of one communicator, the parent's too, and the last child outlives them all.
var separateFailures = scenario("separate failures", func(r *rank) error {
	return r.withRoom(func(w *workspace) error {
		return r.within(0, 0, func(survivor *rank) error {
			for _, fail := range []func(*rank, *workspace) error{cancelAtZero, disagree, closeAtZero} {
				err := r.within(0, -r.Rank(), func(sub *rank) error { return fail(sub, w) })
				if err = errors.Join(err, r.sums(w, few, 1), survivor.sums(w, few, 2)); err != nil {
					return err
				}
			}
			err := errors.Join(cancelAtZero(r, w), survivor.sums(w, few, 3), r.Close())
			return errors.Join(err, survivor.within(0, 0, func(sub *rank) error { return sub.sums(w, splitCount, 4) }))
		})
	})
})

func cancelAtZero(r *rank, w *workspace) error {
	ctx, cancel := context.WithCancel(r.ctx)
	defer cancel()
	if r.Rank() == 0 {
		cancel()
	}
	b := w.shared.buffer(0, few, comm.TypeInt32)
	return blames(r.AllReduce(ctx, b, b, comm.Sum), 0, context.Canceled)
}

func disagree(r *rank, w *workspace) error {
	b := w.shared.buffer(0, few+min(1, r.Rank()), comm.TypeInt32)
	if err := r.AllReduce(r.ctx, b, b, comm.Sum); !errors.Is(err, comm.ErrMismatch) {
		return fmt.Errorf("want a mismatch, got: %w", err)
	}
	return nil
}

func closeAtZero(r *rank, w *workspace) error {
	if r.Rank() == 0 {
		return nil
	}
	return blames(r.sums(w, few, 1), 0)
}

func TestSplitCommunicatorsFailAlone(t *testing.T) { splitEverywhere(t, separateFailures, 3, 2) }

var splitAgainstBarrier = scenario("split against a barrier", func(r *rank) error {
	return r.within(0, 0, func(sub *rank) (err error) {
		if r.Rank() == 0 {
			err = sub.Barrier(r.ctx)
		} else {
			_, err = sub.Split(r.ctx, 0, 0)
		}
		return errors.Join(says(err, "disagree", "Split", "Barrier"), r.Barrier(r.ctx))
	})
})

func TestSplitIsACallLikeAnyOther(t *testing.T) {
	asGoroutines(t, job{Scenario: splitAgainstBarrier, Ranks: 3})
	ctx, comms := local(t, 1)
	_, err := comms[0].Split(noContext, 0, 0)
	if !errors.Is(err, comm.ErrArgument) || !errors.Is(second(new(comm.Comm).Split(ctx, 0, 0)), comm.ErrArgument) {
		t.Errorf("a nil context gave %v, or a zero communicator was not refused", err)
	}
}

var killedMember = scenario("killed member", func(r *rank) error {
	return r.within(0, -r.Rank(), func(reversed *rank) error {
		return r.within(min(1, r.Rank()), 0, func(others *rank) (err error) {
			if r.Rank() == 0 {
				time.AfterFunc(10*soon, func() { _ = syscall.Kill(os.Getpid(), syscall.SIGKILL) })
			}
			for err == nil {
				err = reversed.Barrier(r.ctx)
			}
			for (r.Err() == nil || others.Err() == nil) && r.ctx.Err() == nil {
				time.Sleep(time.Millisecond)
			}
			return errors.Join(blames(err, 2), blames(r.Err(), 0), says(others.Err(), "rank 0, which is not in this communicator"))
		})
	})
})

func TestSplitNamesADeadRankInEachNumbering(t *testing.T) {
	children := startChildren(t, 3, nil, job{Scenario: killedMember, Ranks: 3})
	children[1].succeeds(t)
	children[2].succeeds(t)
}

// What a closed communicator left unreceived must not reach the next one.
var leftovers = scenario("leftovers", func(r *rank) error {
	return r.withRoom(func(w *workspace) (err error) {
		for i := 0; i < 6 && err == nil; i++ {
			err = r.within(0, r.Rank()*(i%3-1), func(sub *rank) error {
				err := sub.passes(w, func(rank int) byte { return byte(16*i + rank) })
				if err == nil && sub.Rank() == 0 && i%2 == 0 {
					err = sub.Send(r.ctx, w.ordinary.buffer(0, 1, comm.TypeUint8), 1)
				}
				return errors.Join(err, sub.Barrier(r.ctx))
			})
		}
		return err
	})
})

func TestSplitInheritsOnlyEmptyLinks(t *testing.T) {
	asGoroutines(t, splitJobs(leftovers, 2, false, transports...)...)
}

// A Send that waits for its Recv keeps the parent's links alive through a Split.
var splitWithAMessage = scenario("split with a message under way", func(r *rank) error {
	return r.withRoom(func(w *workspace) error {
		b := w.ordinary.buffer(0, 1, comm.TypeUint8)
		err := errors.Join(r.sums(w, few, 1), w.ordinary.write(0, []byte{byte(7 + r.Rank())}))
		if err == nil && r.Rank() == 0 {
			err = r.Send(r.ctx, b, 1)
		}
		err = errors.Join(err, r.within(0, 0, func(sub *rank) error {
			if err := sub.Barrier(r.ctx); err != nil || !r.Device {
				return err
			}
			return says(sub.WarmUpDevice(r.ctx), "no room for another", "Send unreceived")
		}))
		if err == nil && r.Rank() == 1 {
			err = r.Recv(r.ctx, b, 0)
		}
		return errors.Join(err, w.ordinary.expect("the message", 0, []byte{7}))
	})
})

func TestSplitKeepsAMessageUnderWay(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) { asGoroutines(t, splitJobs(splitWithAMessage, 2, device, "p2p")...) })
}

// kin is the players of a job in this process, with a workspace each.
type kin struct {
	roots  []*comm.Comm
	ranks  []*rank
	spaces []*workspace
}

// withKin runs a test on two ranks that have used their memory.
func withKin(t *testing.T, device bool, test func(k kin)) {
	if device {
		cudatest.Require(t)
	}
	ctx, roots := local(t, 2)
	k := kin{roots, make([]*rank, 2), make([]*workspace, 2)}
	var ready, ranks sync.WaitGroup
	done := make(chan struct{})
	defer ranks.Wait()
	defer close(done)
	for i, c := range roots {
		k.ranks[i] = &rank{c, job{Device: device}, ctx}
		ready.Add(1)
		ranks.Go(func() {
			arrive := sync.OnceFunc(ready.Done)
			defer arrive()
			if err := k.ranks[i].withRoom(func(w *workspace) error {
				k.spaces[i] = w
				err := k.ranks[i].sums(w, few, 1)
				arrive()
				<-done
				return err
			}); err != nil {
				t.Error(err)
			}
		})
	}
	ready.Wait()
	test(k)
}

func (k kin) each(t *testing.T, f func(*rank, *workspace) error) {
	t.Helper()
	together(t, k.roots, func(c *comm.Comm) error { return f(k.ranks[c.Rank()], k.spaces[c.Rank()]) })
}

// open makes n more communicators, and returns them by rank.
func (k kin) open(t *testing.T, n int, use func(*rank, *workspace) error) (subs [2][]*rank) {
	t.Helper()
	t.Cleanup(func() { k.closeAll(t, subs) })
	k.each(t, func(r *rank, w *workspace) error {
		for range n {
			sub, err := r.split(0, 0)
			if err != nil {
				return err
			}
			subs[r.Rank()] = append(subs[r.Rank()], sub)
			if err := use(sub, w); err != nil {
				return err
			}
		}
		return nil
	})
	return subs
}

func (k kin) closeAll(t *testing.T, subs [2][]*rank) {
	t.Helper()
	k.each(t, func(r *rank, _ *workspace) (err error) {
		for _, sub := range subs[r.Rank()] {
			err = errors.Join(err, sub.Close())
		}
		return err
	})
}

// usesEveryPart makes links for collectives and for transfers, and scratch for fusing.
func usesEveryPart(r *rank, w *workspace) error {
	a, b := w.shared.buffer(0, 8, comm.TypeInt32), w.shared.buffer(64, 8, comm.TypeInt32)
	return errors.Join(r.sums(w, 1000, 1), r.passes(w, func(rank int) byte { return byte(rank) }),
		r.Group(r.ctx, comm.AllReduce(a, a, comm.Sum), comm.AllReduce(b, b, comm.Sum)))
}

func TestSplitByTheHundredStaysWithinTheBudget(t *testing.T) {
	for transport, device := range map[string]bool{"shm": false, "p2p": true} {
		t.Run(transport, func(t *testing.T) {
			t.Setenv("GOCCL_TRANSPORT", transport)
			start := held(t, device)
			withKin(t, device, func(k kin) {
				before, goroutines := held(t, device), runtime.NumGoroutine()
				idle := k.open(t, 100, func(*rank, *workspace) error { return nil })
				if after := held(t, device); after.descriptors > before.descriptors || runtime.NumGoroutine() > goroutines+20 {
					t.Errorf("idle communicators took the process from %+v and %d goroutines to %+v and %d", before, goroutines, after, runtime.NumGoroutine())
				}
				k.closeAll(t, idle)
				n, descriptorsEach := 200, 4 // a socket for each link, and the scratch for fusing
				if device {
					n, descriptorsEach = 60, 12 // the driver has some for each mapping
				}
				k.open(t, n, usesEveryPart)
				// Both ends of a link map each inbox.
				after := held(t, device)
				host, onDevice := (after.sharedBytes-start.sharedBytes)/4, (after.deviceBytes-start.deviceBytes)/2
				if max(host, onDevice) > 64<<20 || after.descriptors > before.descriptors+2*descriptorsEach*n+8 {
					t.Errorf("a rank has %d bytes of host and %d of device scratch, and the process %d descriptors", host, onDevice, after.descriptors)
				}
			})
		})
	}
}

func TestSplitRefusesWhatDoesNotFit(t *testing.T) {
	withKin(t, false, func(k kin) {
		k.each(t, func(r *rank, w *workspace) (err error) {
			var subs []*comm.Comm
			for err == nil {
				var sub *comm.Comm
				if sub, err = r.Split(r.ctx, 0, 0); err == nil {
					subs = append(subs, sub)
				}
			}
			if err = says(err, "no room for another"); len(subs) < 300 {
				err = errors.Join(err, fmt.Errorf("only %d communicators fit", len(subs)))
			}
			for _, sub := range subs {
				err = errors.Join(err, sub.Close())
			}
			return errors.Join(err, r.within(0, 0, func(sub *rank) error { return sub.sums(w, few, 1) }))
		})
	})
}

func sharedMappings(t *testing.T) (lines []string) {
	maps, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		t.Fatal(err)
	}
	return slices.DeleteFunc(strings.Split(string(maps), "\n"), func(line string) bool { return !strings.Contains(line, "memfd:goccl ") })
}

func TestSplitInALoopReusesLinksAndLeaksNothing(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		t.Setenv("GOCCL_TRANSPORT", map[bool]string{false: "shm", true: "p2p"}[device])
		loop := func(t *testing.T) {
			withKin(t, device, func(k kin) {
				once := func(r *rank, w *workspace) error {
					return r.within(0, 0, func(sub *rank) error { return errors.Join(sub.sums(w, few, 1), sub.Barrier(r.ctx)) })
				}
				k.each(t, once)
				before := sharedMappings(t)
				for range 10 {
					k.each(t, once)
				}
				if after := sharedMappings(t); !slices.Equal(before, after) {
					t.Errorf("the mappings were\n%v\nand are\n%v", before, after)
				}
			})
		}
		t.Run("first", loop) // the runtime and the driver keep what they open
		before, goroutines := held(t, device), goleak.IgnoreCurrent()
		t.Run("again", loop)
		goleak.VerifyNone(t, goroutines)
		if after := held(t, device); after.descriptors > before.descriptors || after.sharedBytes > before.sharedBytes || after.deviceBytes > before.deviceBytes {
			t.Errorf("the process held %+v, and now holds %+v", before, after)
		}
	})
}

// On the emulator, two tenants have blocks for three communicators and one more in turns.
func TestSplitBeyondTheBlocksIsAnErrorAndNoHang(t *testing.T) {
	onEmulator(t)
	withKin(t, true, func(k kin) {
		subs := k.open(t, 4, func(r *rank, w *workspace) error { return r.sums(w, few, 1) })
		// Rank 0's kernel of one takes the place, and waits for a rank that is in another.
		b := k.spaces[0].shared.buffer(0, few, comm.TypeInt32)
		ctx, cancel := context.WithCancel(k.ranks[0].ctx)
		defer cancel()
		q := subs[0][2].Stream(uintptr(k.spaces[0].stream))
		if err := q.Enqueue(ctx, comm.AllReduce(b, b, comm.Sum)); err != nil {
			t.Fatal(err)
		}
		k.each(t, func(r *rank, w *workspace) error {
			c := w.ordinary.buffer(0, few, comm.TypeInt32)
			return says(subs[r.Rank()][3].AllReduce(ctx, c, c, comm.Sum), "too many communicators")
		})
		c := k.spaces[1].shared.buffer(0, few, comm.TypeInt32)
		if err := errors.Join(subs[1][2].AllReduce(ctx, c, c, comm.Sum), q.Wait(ctx)); err != nil {
			t.Error(err)
		}
	})
}

func BenchmarkSplit(b *testing.B) {
	comms, err := comm.InitAll(b.Context(), 4)
	if err != nil {
		b.Fatal(err)
	}
	var ranks sync.WaitGroup
	b.ResetTimer()
	for _, c := range comms {
		ranks.Go(func() {
			defer c.Close()
			for range b.N {
				sub, err := c.Split(b.Context(), c.Rank()%2, 0)
				if err != nil || sub.Close() != nil {
					b.Error(err)
					return
				}
			}
		})
	}
	ranks.Wait()
}
