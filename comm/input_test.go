package comm_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/hostmem"
)

// refusal is an error, and what it must say.
type refusal struct {
	err  error
	says string
}

func allRefused(refusals ...refusal) (wrong error) {
	for i, r := range refusals {
		if !errors.Is(r.err, comm.ErrArgument) || !strings.Contains(r.err.Error(), r.says) {
			wrong = errors.Join(wrong, fmt.Errorf("case %d: want ErrArgument that says %q, got: %w", i, r.says, r.err))
		}
	}
	return wrong
}

func second[T any](_ T, err error) error { return err }

func says(err error, texts ...string) error {
	for _, text := range texts {
		if err == nil || !strings.Contains(err.Error(), text) {
			return fmt.Errorf("want an error that says %q, got: %w", text, err)
		}
	}
	return nil
}

// noContext is what a careless caller passes.
var noContext context.Context

func (r *rank) badCalls(m memory) []refusal {
	const f32 = comm.TypeFloat32
	sum := func(dst, src comm.Buffer) error { return r.AllReduce(r.ctx, dst, src, comm.Sum) }
	a, b := m.buffer(0, 16, f32), m.buffer(64, 16, f32)
	same := func(b comm.Buffer) error { return sum(b, b) }
	return []refusal{
		{sum(a, b.Range(0, 15)), "dst has length 16 but src has length 15"},
		{sum(a.Range(0, 0), b), "dst has length 0"},
		{sum(a, m.buffer(64, 16, comm.TypeInt32)), "dst has type float32 but src has type int32"},
		{sum(a, m.buffer(60, 16, f32)), "overlap"},
		{sum(m.buffer(4, 16, f32), a), "overlap"},
		{sum(comm.Buffer{}, a), "dst is the zero Buffer"},
		{sum(a, comm.Buffer{}), "src is the zero Buffer"},
		{same(comm.Buffer{}), "zero Buffer"},
		{same(a.Range(-1, 3)), "Range outside"},
		{same(a.Range(3, 2)), "Range outside"},
		{same(a.Range(0, 17).Range(0, 1)), "Range outside"},
		{same(a.Range(math.MinInt, math.MaxInt)), "Range outside"},
		{same(comm.Bytes(make([]byte, 7), f32)), "not a multiple"},
		{same(comm.Bytes(make([]byte, 8), 0)), "unknown element"},
		{same(comm.Device(a.Pointer(), 1, 200)), "unknown element"},
		{same(comm.Device(a.Pointer(), -1, f32)), "count of -1"},
		{same(comm.Device(a.Pointer(), 1<<62, f32)), "count of"},
		{sum(comm.Slice(make([]float32, 16)), comm.Device(a.Pointer(), 16, f32)), "dst is in host memory but src is in device memory"},
		{r.AllReduce(r.ctx, a, b, 0), "reduction"},
		{r.AllReduce(r.ctx, a, b, 99), "reduction"},
		{r.AllReduce(r.ctx, a, b, comm.Xor), "xor is for integers, but the elements are float32"},
		{second(r.Explain(comm.AllReduce(comm.Float8E4M3([]uint8{1}), comm.Float8E4M3([]uint8{1}), comm.And))), "elements are float8e4m3"},
		{second(r.Explain(comm.AllReduce(comm.Float8E5M2([]uint8{1}), comm.Float8E5M2([]uint8{1}), comm.Or))), "elements are float8e5m2"},
		{second(r.Explain(comm.AllReduce(comm.Slice([]int8{1}), comm.Slice([]int8{1}), comm.ScaledSum(2)))), "scaledsum(2) is for floating-point types"},
		{r.AllReduce(r.ctx, a, b, comm.ScaledSum(math.NaN())), "not finite"},
		{r.AllReduce(noContext, a, b, comm.Sum), "context is nil"},
		{r.Barrier(noContext), "context is nil"},
		{r.Stream(0).Wait(noContext), "context is nil"},
		{r.Stream(0).Enqueue(r.ctx, comm.AllReduce(comm.Slice([]int8{1}), comm.Slice([]int8{1}), comm.Sum)), "takes device memory"},
		{second(r.Explain(comm.AllReduce(comm.Buffer{}, comm.Buffer{}, comm.Sum))), "zero Buffer"},
		{second(comm.Alloc[int8](r.Comm, -1)), "count of -1"},
		{second(comm.Alloc[float64](r.Comm, math.MaxInt)), "count of"},
		{second(comm.AllocDevice(r.Comm, -1, f32)), "count of -1"},
		{second(comm.AllocDevice(r.Comm, 1, 0)), "unknown"},
		{comm.Free(make([]byte, 1)), "does not start an allocation"},
		{comm.FreeDevice(comm.Slice([]int8{1})), "does not start an allocation"},
		{comm.FreeDevice(comm.Buffer{}), "does not start an allocation"},
	}
}

func (r *rank) badDeviceCalls(w *workspace) []refusal {
	const f32 = comm.TypeFloat32
	good, q := w.ordinary.buffer(0, 16, f32), r.Stream(uintptr(w.stream))
	var refusals []refusal
	for says, bad := range map[string]comm.Buffer{
		"0x0 is not CUDA memory": comm.Device(uintptr(0), 16, f32),
		"not CUDA memory":        comm.Device(hostmem.Address(make([]byte, 64)), 16, f32),
		"not aligned":            w.ordinary.buffer(129, 16, f32),
	} {
		refusals = append(refusals,
			refusal{r.AllReduce(r.ctx, good, bad, comm.Sum), says}, refusal{q.Enqueue(r.ctx, comm.AllReduce(bad, good, comm.Sum)), says})
	}
	for _, m := range []memory{w.ordinary, w.shared} {
		long := m.buffer(0, 1<<30, f32)
		refusals = append(refusals, refusal{r.AllReduce(r.ctx, long, long, comm.Sum), "its allocation ends"})
	}
	return append(refusals, refusal{comm.FreeDevice(good), "does not start an allocation"},
		refusal{comm.FreeDevice(w.shared.buffer(4, 1, f32)), "does not start an allocation"})
}

// Only one rank errs, so a refused call that counted would put the ranks out of step.
var badArguments = scenario("bad arguments", func(r *rank) error {
	return r.with(roomFor(64), func(w *workspace) error {
		before := bytes.Repeat([]byte{1, 2, 3}, 100)
		err := w.ordinary.write(0, before)
		if r.Rank() == 1 {
			if err = errors.Join(err, allRefused(r.badCalls(w.ordinary)...)); r.Device {
				err = errors.Join(err, allRefused(r.badDeviceCalls(w)...), says(second(comm.AllocDevice(r.Comm, 1<<42, comm.TypeInt8)), "AllocDevice"))
			}
			err = errors.Join(err, says(second(comm.Alloc[int64](r.Comm, 1<<46)), "more than the machine has"))
		}
		return errors.Join(err, w.ordinary.expect("the buffers", 0, before),
			r.check(w, call{dataType: comm.TypeFloat32, op: comm.Sum, count: 16}, placement{}))
	})
})

func TestBadArgumentsChangeNothing(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		asGoroutines(t, job{Scenario: badArguments, Ranks: 2, Device: device})
	})
}

var wrongGPU = scenario("wrong GPU", func(r *rank) error {
	return r.with(roomFor(4), func(w *workspace) error {
		other, err := cuda.Open(1 - w.gpu.Ordinal)
		if err != nil {
			return err
		}
		ptr, err := other.Alloc(4)
		b := comm.Device(ptr, 1, comm.TypeInt32)
		return errors.Join(err, allRefused(refusal{r.AllReduce(r.ctx, b, b, comm.Sum), fmt.Sprint("dst is on GPU ", other.Ordinal)}),
			r.check(w, call{dataType: comm.TypeInt32, op: comm.Sum, count: 1}, placement{}))
	})
})

func TestWrongGPUIsRefused(t *testing.T) {
	onEmulator(t)
	asProcesses(t, 1, []string{"GOCCL_TEST_GPUS=2"}, job{Scenario: wrongGPU, Ranks: 2, Device: true})
	if err := says(second(comm.InitAll(t.Context(), 1, comm.WithDevice(99))), "there is no GPU 99"); err != nil {
		t.Error(err)
	}
}

// everyCall makes each call that needs a working communicator.
func everyCall(ctx context.Context, c *comm.Comm) []error {
	host, device := comm.Slice([]int8{1}), comm.Device(uintptr(0), 0, comm.TypeInt8)
	return []error{
		c.AllReduce(ctx, host, host, comm.Sum), c.AllReduce(ctx, device, device, comm.Sum), c.Barrier(ctx), c.Err(),
		c.Stream(0).Enqueue(ctx, comm.AllReduce(device, device, comm.Sum)), c.Stream(0).Wait(ctx), second(c.Explain(comm.AllReduce(host, host, comm.Sum))),
		second(comm.Alloc[int8](c, 1)), second(comm.AllocDevice(c, 1, comm.TypeInt8)),
	}
}

func TestNilAndZeroValuesAreRefused(t *testing.T) {
	var refusals []refusal
	for _, c := range []*comm.Comm{nil, new(comm.Comm)} {
		for _, err := range append(everyCall(t.Context(), c), c.Close()) {
			refusals = append(refusals, refusal{err, "did not come from Init"})
		}
		if c.Rank() != 0 || c.Size() != 0 {
			t.Errorf("got %v", c)
		}
	}
	device := comm.Device(uintptr(0), 0, comm.TypeInt8)
	for _, q := range []*comm.Queue{nil, new(comm.Queue)} {
		refusals = append(refusals, refusal{q.Enqueue(t.Context(), comm.AllReduce(device, device, comm.Sum)), "nil"}, refusal{q.Wait(t.Context()), "nil"})
	}
	if err := allRefused(refusals...); err != nil {
		t.Error(err)
	}
}

func TestClosedCommunicatorLeavesAllocValid(t *testing.T) {
	ctx, comms := local(t, 1)
	mem, err := comm.Alloc[int32](comms[0], 10)
	if err = errors.Join(err, comms[0].Close(), comms[0].Close()); err != nil {
		t.Fatal(err)
	}
	for i, err := range everyCall(ctx, comms[0]) {
		if !errors.Is(err, comm.ErrClosed) {
			t.Errorf("call %d: got %v, want ErrClosed", i, err)
		}
	}
	mem[9] = 1
	err = errors.Join(allRefused(refusal{comm.Free(mem[1:]), "does not start"}), comm.Free(mem), comm.Free[int8](nil))
	if err = errors.Join(err, allRefused(refusal{comm.Free(mem), "already freed"})); err != nil {
		t.Error(err)
	}
}

func TestBadJobsAreRefused(t *testing.T) {
	ctx := t.Context()
	id, err := comm.NewID()
	err = errors.Join(err, allRefused(
		refusal{second(comm.InitRank(ctx, comm.ID{}, 0, 1)), "ID is zero"},
		refusal{second(comm.InitRank(ctx, id, -1, 2)), "rank -1"},
		refusal{second(comm.InitRank(ctx, id, 2, 2)), "rank 2 is not in a job of size 2"},
		refusal{second(comm.InitRank(ctx, id, 0, 0)), "0 ranks"},
		refusal{second(comm.InitRank(ctx, id, 0, math.MaxInt)), "size must be"},
		refusal{second(comm.InitRank(noContext, id, 0, 1)), "context is nil"},
		refusal{second(comm.InitAll(ctx, -1)), "-1 ranks"},
		refusal{second(comm.InitAll(ctx, math.MaxInt)), "size must be"},
		refusal{second(comm.InitLocal(ctx, 0)), "0 ranks"},
		refusal{second(comm.Init(noContext)), "context is nil"},
		refusal{second(comm.Init(ctx, nil)), "Option is nil"},
		refusal{second(comm.Init(ctx, comm.WithDevice(-1))), "device -1"},
		refusal{second(comm.NewID(comm.WithAddress("localhost"))), "missing port"},
		refusal{second(comm.NewID(comm.WithAddress("localhost:0"))), "port"},
		refusal{second(comm.NewID(comm.WithAddress("localhost:65536"))), "port"},
		refusal{second(comm.NewID(comm.WithAddress(strings.Repeat("a", 2000) + ":1"))), "characters"},
	))
	if err != nil {
		t.Error(err)
	}
}

func TestJoiningEndsWithItsContext(t *testing.T) {
	for rank := range 2 {
		id, err := comm.NewID()
		if err != nil {
			t.Fatal(err)
		}
		ctx, cancel := context.WithTimeout(t.Context(), soon)
		_, err = comm.InitRank(ctx, id, rank, 2)
		if cancel(); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("rank %d alone got %v", rank, err)
		}
	}
}
