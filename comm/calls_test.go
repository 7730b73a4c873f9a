package comm_test

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/goccl/goccl/comm"
)

func merged(a, b settings) settings {
	all := settings{}
	maps.Copy(all, a)
	maps.Copy(all, b)
	return all
}

// evenSample has count int32 in every part.
func evenSample(name string, ranks, root, count int, seed uint64) sample {
	return sample{call{comm.TypeInt32, comm.Sum, count, seed, false}, name, ranks, root, slices.Repeat([][]int{slices.Repeat([]int{count}, ranks)}, ranks)}
}

// bound is a sample with its buffers, which are out of place.
type bound struct {
	sample
	memory
	in, out   comm.Buffer
	at, dstAt int
}

func (r *rank) bind(t sample, m memory, at int) bound {
	src, dst := t.src(r.Rank()), t.dst(r.Rank())
	return bound{t, m, m.buffer(at, len(src)/4, t.dataType), m.buffer(at+len(src), len(dst)/4, t.dataType), at, at + len(src)}
}

// verify gives samples new inputs, and checks what do makes of them.
func (r *rank) verify(do func() error, samples ...bound) (err error) {
	r.Seed++
	for i := range samples {
		b := &samples[i]
		b.seed = r.Seed<<16 + uint64(i)
		err = errors.Join(err, b.write(b.at, b.src(r.Rank())))
	}
	err = errors.Join(err, do())
	for i := 0; i < len(samples) && err == nil; i++ {
		err = samples[i].expect(samples[i].name, samples[i].dstAt, samples[i].dst(r.Rank()))
	}
	return err
}

// method does a sample through its blocking method. It does not allocate.
func (r *rank) method(b *bound) error {
	ctx, dst, src, counts := r.ctx, b.out, b.in, b.parts[0]
	switch b.name {
	case "AllReduce":
		return r.AllReduce(ctx, dst, src, b.op)
	case "Broadcast":
		return r.BroadcastFrom(ctx, dst, src, b.root)
	case "Reduce":
		return r.Reduce(ctx, dst, src, b.op, b.root)
	case "AllGather":
		return r.AllGather(ctx, dst, src)
	case "AllGatherV":
		return r.AllGatherV(ctx, dst, src, counts)
	case "ReduceScatter":
		return r.ReduceScatter(ctx, dst, src, b.op)
	case "ReduceScatterV":
		return r.ReduceScatterV(ctx, dst, src, b.op, counts)
	case "AllToAll":
		return r.AllToAll(ctx, dst, src)
	case "AllToAllV":
		return r.AllToAllV(ctx, dst, src, counts, counts)
	case "Gather":
		return r.Gather(ctx, dst, src, b.root)
	case "Scatter":
		return r.Scatter(ctx, dst, src, b.root)
	}
	if r.Rank() == 0 { // the root is 1, so the ranks form one ring
		return errors.Join(r.Send(ctx, src, r.after(1)), r.Recv(ctx, dst, r.after(-1)))
	}
	return errors.Join(r.Recv(ctx, dst, r.after(-1)), r.Send(ctx, src, r.after(1)))
}

// eachCollective calls f with every collective, at each of the counts.
func (r *rank) eachCollective(w *workspace, counts []int, f func(*bound) error) error {
	for _, count := range counts {
		for i, name := range collectives {
			b := r.bind(evenSample(name, r.Size(), 1, count, 0), w.pick(i%3 != 0), 0)
			if err := f(&b); err != nil {
				return fmt.Errorf("%s of %d: %w", name, count, err)
			}
		}
	}
	return nil
}

// fusable returns AllReduces of odd lengths, side by side in m.
func (r *rank) fusable(m memory, n int) (samples []bound, calls []comm.Call) {
	at := 0
	for i := range n {
		b := r.bind(evenSample("AllReduce", r.Size(), 0, i*37%101, 0), m, at)
		samples, calls, at = append(samples, b), append(calls, comm.AllReduce(b.out, b.in, b.op)), b.dstAt+4*b.out.Len()
	}
	return samples, calls
}

const callRoom = 2 << 20

var everyMethod = scenario("every method", func(r *rank) error {
	return r.with(callRoom, func(w *workspace) error {
		samples, calls := r.fusable(w.ordinary, 5)
		return errors.Join(
			r.eachCollective(w, []int{0, 33}, func(b *bound) error { return r.verify(func() error { return r.method(b) }, *b) }),
			r.verify(func() error { return r.Group(r.ctx, calls...) }, samples...),
		)
	})
})

func TestEveryBlockingMethod(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) { asGoroutines(t, job{Scenario: everyMethod, Ranks: 4, Device: device}) })
}

// badCalls returns, by the words of its error, each call that rank 1 of 3 must not make.
func badCalls(m memory) map[string][]comm.Call {
	at := func(from, count int) comm.Buffer { return m.buffer(4*from, count, comm.TypeInt32) }
	a, b, long, sum, even := at(0, 4), at(50, 4), at(100, 12), comm.Sum, []int{4, 4, 4}
	return map[string][]comm.Call{
		"Broadcast: root 3":                    {comm.Broadcast(a, 3)},
		"Reduce: root -1":                      {comm.Reduce(a, b, sum, -1)},
		"Gather: root 4294967297":              {comm.Gather(long, a, 1<<32+1)},
		"Scatter: root 3":                      {comm.Scatter(a, long, 3)},
		"Send: peer 3":                         {comm.Send(a, 3)},
		"Recv: peer -1":                        {comm.Recv(a, -1)},
		"Send: peer 1 is this rank":            {comm.Send(a, 1)},
		"Recv: peer 1 is this rank":            {comm.Send(a, 1), comm.Recv(b, 1), comm.Recv(long, 1)},
		"Recv: dst does not match":             {comm.Send(a, 1), comm.Recv(long, 1)},
		"Recv: dst overlaps":                   {comm.Send(a, 1), comm.Recv(at(1, 4), 1)},
		"Send: src":                            {comm.Send(comm.Buffer{}, 0)},
		"Reduce: dst":                          {comm.Reduce(comm.Buffer{}, a, sum, 1)},
		"Broadcast: dst has length 12":         {comm.BroadcastFrom(long, a, 1)},
		"AllGather: dst has length 4":          {comm.AllGather(b, a)},
		"Gather: dst has length 4":             {comm.Gather(b, a, 1)},
		"ReduceScatter: src has length 4":      {comm.ReduceScatter(b, a, sum)},
		"Scatter: src has length 4":            {comm.Scatter(b, a, 1)},
		"3 ranks cannot share":                 {comm.AllToAll(a, b)},
		"counts has 0 entries":                 {comm.AllGatherV(long, a, nil)},
		"counts[2] is -1":                      {comm.AllGatherV(long, a, []int{9, 4, -1})},
		"counts[0] is 9223372036854775807":     {comm.AllGatherV(long, a, []int{1<<63 - 1, 4, 1<<63 - 1})},
		"counts add up to 13":                  {comm.ReduceScatterV(a, long, sum, []int{4, 4, 5})},
		"dst has length 4, but counts[1]":      {comm.ReduceScatterV(a, long, sum, []int{4, 3, 5})},
		"dstCounts has 2 entries":              {comm.AllToAllV(long, at(0, 12), even[1:], even)},
		"srcCounts add up to 12":               {comm.AllToAllV(long, a, even, even)},
		"4 in dstCounts but 2 in srcCounts":    {comm.AllToAllV(long, a, even, []int{1, 2, 1})},
		"AllToAll: dst and src overlap":        {comm.AllToAll(long, long)},
		"AllToAllV: dst and src overlap":       {comm.AllToAllV(long, at(111, 12), even, even)},
		"Broadcast: dst and src overlap":       {comm.BroadcastFrom(at(3, 4), a, 1)},
		"Reduce: dst and src overlap":          {comm.Reduce(a, at(1, 4), sum, 1)},
		"src starts at element 4 of dst":       {comm.AllGather(long, at(100, 4))},
		"src starts at element 6 of dst":       {comm.AllGatherV(long, at(104, 4), []int{6, 4, 2})},
		"dst starts at element 4 of src":       {comm.ReduceScatter(at(108, 4), long, sum)},
		"Scatter: dst and src overlap":         {comm.Scatter(at(97, 4), long, 1)},
		"Gather: dst and src overlap":          {comm.Gather(long, at(111, 4), 1)},
		"but src has type":                     {comm.AllGather(long, m.buffer(0, 4, comm.TypeFloat32))},
		"Recv: dst overlaps the src of call 0": {comm.Send(a, 0), comm.Recv(a, 2)},
		"AllReduce: dst overlaps the dst":      {comm.AllReduce(a, a, sum), comm.AllReduce(b, b, sum), comm.AllReduce(a, a, sum)},
		"the zero Call":                        {{}},
		"(call 2 of the group)":                {comm.Send(a, 0), comm.Broadcast(b, 0), comm.Recv(long, 7)},
	}
}

var refusesBadCalls = scenario("refuses bad calls", func(r *rank) error {
	return r.with(roomFor(1024), func(w *workspace) error {
		mark := bytes.Repeat([]byte{1, 2, 3}, 300)
		err := w.ordinary.write(0, mark)
		for words, calls := range badCalls(w.ordinary) {
			for i := 0; i < 2 && r.Rank() == 1; i++ {
				start := []func() error{func() error { return r.Group(r.ctx, calls...) }, func() error { return r.queue(w).Enqueue(r.ctx, calls...) }}[i]
				if got := start(); !errors.Is(got, comm.ErrArgument) || !strings.Contains(got.Error(), words) {
					err = errors.Join(err, fmt.Errorf("want %q, got: %w", words, got))
				}
			}
		}
		return errors.Join(err, r.queue(w).Wait(r.ctx), w.ordinary.expect("the memory", 0, mark), r.check(w, call{comm.TypeInt32, comm.Sum, 9, 0, false}, placement{}))
	})
})

func TestBadCallsNameTheArgumentAndChangeNothing(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		asGoroutines(t, job{Scenario: refusesBadCalls, Ranks: 3, Device: device})
	})
}

func (r *rank) replays(w *workspace, calls []comm.Call, samples ...bound) error {
	if err := w.gpu.BeginCapture(w.stream); err != nil {
		return err
	}
	q := r.queue(w)
	err := q.Enqueue(r.ctx, calls...)
	graph, endErr := w.gpu.EndCapture(w.stream)
	err = errors.Join(err, endErr)
	for i := 0; i < 2 && err == nil; i++ {
		err = r.verify(func() error {
			return errors.Join(r.Barrier(r.ctx), w.gpu.Replay(graph, w.stream), q.Wait(r.ctx), r.Barrier(r.ctx))
		}, samples...)
	}
	if err != nil {
		return err
	}
	return errors.Join(w.gpu.DestroyGraph(graph), r.Barrier(r.ctx))
}

var replaysEverything = scenario("replays everything", func(r *rank) error {
	return r.with(callRoom, func(w *workspace) error {
		err := r.eachCollective(w, []int{5, 30_001}, func(b *bound) error { return r.replays(w, b.calls(r.Rank(), b.out, b.in), *b) })
		for _, n := range []int{3, 200} {
			if samples, calls := r.fusable(w.ordinary, n); err == nil {
				err = r.replays(w, calls, samples...)
			}
		}
		return err
	})
})

func TestGraphsReplayEveryCollective(t *testing.T) {
	asGoroutines(t, job{Scenario: replaysEverything, Ranks: 3, Device: true})
	asProcesses(t, 2, nil, job{Scenario: replaysEverything, Ranks: 2, Device: true})
	t.Run("emulated MPS", func(t *testing.T) {
		onEmulator(t)
		asProcesses(t, 3, emulatedMPS, job{Scenario: replaysEverything, Ranks: 3, Device: true})
	})
}

const launchLog = "GOCCL_TEST_LAUNCHES"

// launches returns the blocks of each kernel that the emulator has launched for this process.
func launches() (blocks []int) {
	text, _ := os.ReadFile(fmt.Sprint(os.Getenv(launchLog), os.Getpid())) // absent before the first
	for line := range strings.FieldsSeq(string(text)) {
		n, _ := strconv.Atoi(line)
		blocks = append(blocks, n)
	}
	return blocks
}

var fusesIntoOne = scenario("fuses into one", func(r *rank) error {
	return r.with(callRoom, func(w *workspace) error {
		samples, calls := r.fusable(w.ordinary, 200)
		group := func() error { return r.Group(r.ctx, calls...) }
		err := r.verify(group, samples...)
		passes, kernels := r.Calls(), len(launches())
		err = errors.Join(err, r.verify(group, samples...))
		if passes, kernels = r.Calls()-passes, len(launches())-kernels; passes != 1 || r.Device && kernels != 1 {
			err = errors.Join(err, fmt.Errorf("the group took %d passes and %d launches", passes, kernels))
		}
		return err
	})
})

var keepsToItsBlocks = scenario("keeps to its blocks", func(r *rank) error {
	return r.with(4*callRoom, func(w *workspace) error {
		earlier := len(launches())
		err := r.eachCollective(w, []int{200_000}, func(b *bound) error { return r.Group(r.ctx, b.calls(r.Rank(), b.out, b.in)...) })
		if most := slices.Max(append(launches()[earlier:], 0)); strconv.Itoa(most) != r.Env["NCCL_MAX_CTAS"] {
			err = errors.Join(err, fmt.Errorf("the largest launch had %d blocks", most))
		}
		return err
	})
})

func TestFusedGroupIsOnePass(t *testing.T) { asGoroutines(t, job{Scenario: fusesIntoOne, Ranks: 3}) }

func TestLaunchesAreFewAndCapped(t *testing.T) {
	onEmulator(t)
	asProcesses(t, 2, append([]string{launchLog + "=" + filepath.Join(t.TempDir(), "launches")}, emulatedMPS...),
		job{Scenario: fusesIntoOne, Ranks: 2, Device: true},
		job{Scenario: keepsToItsBlocks, Ranks: 2, Device: true, Env: settings{"NCCL_MAX_CTAS": "2"}},
		job{Scenario: keepsToItsBlocks, Ranks: 2, Device: true, Env: settings{"NCCL_MAX_CTAS": "3"}})
}

var warmsUp = scenario("warms up", func(r *rank) error {
	return r.with(callRoom, func(w *workspace) error {
		warmUp := map[bool]func() error{false: func() error { return r.WarmUp(r.ctx) }, true: func() error { return r.WarmUpDevice(r.ctx) }}[r.Device]
		if err := warmUp(); err != nil {
			return err
		}
		before, err := r.Traffic(r.ctx, r.Device)
		for root := 0; root < r.Size() && err == nil; root += 2 {
			err = r.eachCollective(w, []int{1, 20_000}, func(b *bound) error {
				t := r.bind(evenSample(b.name, r.Size(), root, b.count, 0), b.memory, 0)
				return r.Group(r.ctx, t.calls(r.Rank(), t.out, t.in)...)
			})
		}
		if after, failure := r.Traffic(r.ctx, r.Device); failure != nil || len(after) != len(before) {
			err = errors.Join(err, failure, fmt.Errorf("%d links have become %d", len(before), len(after)))
		}
		return err
	})
})

func TestWarmUpLeavesNothingToConnect(t *testing.T) {
	for _, algorithm := range []string{"", "Ring", "Tree"} {
		asGoroutines(t, job{Scenario: warmsUp, Ranks: 5, Env: settings{"NCCL_ALGO": algorithm, "GOCCL_TRANSPORT": "tcp"}})
	}
	asGoroutines(t, job{Scenario: warmsUp, Ranks: 3, Device: true})
}

// Over tcp nothing is lent, so each byte on a link is counted once, by its receiver.
var movesTheLeast = scenario("moves the least", func(r *rank) error {
	const count = 1 << 16
	n := r.Size()
	parts := map[string]int{"AllReduce": 2 * n * (n - 1), "Gather": n - 1, "Scatter": n - 1, "Send": n * n}
	return r.with(4*callRoom, func(w *workspace) error {
		return r.eachCollective(w, []int{count}, func(b *bound) error {
			before, err := r.carried()
			err = errors.Join(err, r.method(b))
			after, afterErr := r.carried()
			got := []uint64{after.read - before.read}
			if err = errors.Join(err, afterErr, r.AllReduce(r.ctx, comm.Slice(got), comm.Slice(got), comm.Sum)); err != nil {
				return err
			}
			want, special := parts[b.name]
			if !special {
				want = n * (n - 1)
			}
			if tokens := uint64(n * n); got[0]-uint64(want*4*count) > tokens {
				return fmt.Errorf("the links carried %d bytes, want %d", got[0], want*4*count)
			}
			return nil
		})
	})
})

func TestCollectivesMoveTheFewestBytes(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		asGoroutines(t, over([]string{"tcp"}, movesTheLeast, device, 4, nil)...)
	})
}

// allocationsOf takes the best of a few runs, as the control plane allocates now and then.
func allocationsOf(f func()) float64 {
	n := math.Inf(1)
	for range 6 {
		n = min(n, testing.AllocsPerRun(2, f))
	}
	return n
}

var nothingAllocates = scenario("nothing allocates", func(r *rank) error {
	return r.with(callRoom, func(w *workspace) error {
		count := func(name string, do func() error) (err error) {
			if n := allocationsOf(func() { err = errors.Join(err, do()) }); n != 0 {
				err = errors.Join(err, fmt.Errorf("%s allocates %v times", name, n))
			}
			return err
		}
		_, calls := r.fusable(w.ordinary, 20)
		return errors.Join(
			r.eachCollective(w, []int{3, 20_000}, func(b *bound) error { return count("the method", func() error { return r.method(b) }) }),
			count("a group", func() error { return r.Group(r.ctx, calls...) }),
		)
	})
})

func TestNoCollectiveAllocates(t *testing.T) {
	asProcesses(t, 2, nil, over(transports[1:], nothingAllocates, false, 2, nil)...)
	t.Run("device", func(t *testing.T) { asProcesses(t, 2, nil, job{Scenario: nothingAllocates, Ranks: 2, Device: true}) })
	t.Run("emulated MPS", func(t *testing.T) {
		onEmulator(t)
		asProcesses(t, 2, emulatedMPS, job{Scenario: nothingAllocates, Ranks: 2, Device: true})
	})
}
