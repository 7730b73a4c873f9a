package cuda_test

import (
	"errors"
	"math"
	"testing"
	"time"

	"github.com/goccl/goccl/internal/cuda"
)

func TestLaunch(t *testing.T) {
	const count = 1000
	r := newRig(t)
	add, p := r.addKernel(), r.zeros(4*count+4)
	if blocks := get(r.Occupancy(add, 64, 1024)); blocks < 1 {
		t.Errorf("occupancy is %d", blocks)
	}
	release := r.hold(r.stream)
	check(t, r.launchAdd(add, r.stream, p, count, 3))
	check(t, r.launchAdd(add, r.stream, p, count, 40))
	release()
	r.wantWords(p, count, 43)
	r.wantWords(p+4*count, 1, 0)

	wantError(t, r.Launch(add, 1, 4096, 0, r.stream, make([]byte, 16)), "cuLaunchKernelEx: CUDA_ERROR_INVALID_VALUE")
	wantError(t, r.Launch(add, 1<<32+1, 1, 0, r.stream, make([]byte, 16)), "invalid launch")
	_, err := r.Function(r.module(), "subtract")
	wantError(t, err, `"subtract": cuModuleGetFunction: CUDA_ERROR_NOT_FOUND`)
}

func TestEventOrdersStreams(t *testing.T) {
	r := newRig(t)
	other, event, a, b := r.newStream(), r.newEvent(), r.zeros(4), r.zeros(4)
	release := r.hold(other)
	check(t, r.FillAsync(a, 1, 4, other))
	check(t, r.Record(event, other))
	check(t, r.WaitEvent(r.stream, event))
	check(t, r.CopyAsync(b, a, 4, r.stream))
	r.wantBusy(r.stream)
	release()
	r.wantWords(b, 1, 0x01010101)
	if !get(r.Query(r.stream)) {
		t.Error("the stream is still busy")
	}
}

func TestWaits(t *testing.T) {
	for name, c := range map[string]struct {
		wait          func(cuda.Ptr) cuda.StreamOp
		blocks, frees uint64
	}{
		"at least": {func(p cuda.Ptr) cuda.StreamOp { return cuda.WaitAtLeast32(p, 5) }, 4, 6},
		"wrapped":  {func(p cuda.Ptr) cuda.StreamOp { return cuda.WaitAtLeast32(p, 1) }, math.MaxUint32, 1},
		"any bit":  {func(p cuda.Ptr) cuda.StreamOp { return cuda.WaitAnyBit64(p, 3<<40) }, math.MaxUint32, 2 << 40},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			if c.frees > math.MaxUint32 && !r.StreamOps64 {
				t.Skip("the device has no 64-bit stream operations")
			}
			gate, p := r.flag()
			done, q := r.flag()
			gate.Store(c.blocks)
			check(t, r.Batch(r.stream, []cuda.StreamOp{c.wait(p), cuda.Write32(q, 7)}))
			r.wantBusy(r.stream)
			early := done.Load()
			gate.Store(c.frees)
			check(t, r.Sync(r.stream))
			if early != 0 || done.Load() != 7 {
				t.Errorf("the word was %d during the wait and %d after, want 0 and 7", early, done.Load())
			}
		})
	}
}

func TestLongBatch(t *testing.T) {
	r := newRig(t)
	for _, count := range []int{0, 255, 256, 600} {
		p := r.zeros(4*count + 4)
		var ops []cuda.StreamOp
		for i := range count {
			ops = append(ops, cuda.Write32(p+cuda.Ptr(4*i), 9))
		}
		check(t, r.Batch(r.stream, ops))
		r.wantWords(p, count, 9)
	}
}

func TestFreeWaitsForTheDevice(t *testing.T) {
	r := newRig(t)
	p := get(r.Alloc(4 << 20))
	time.AfterFunc(50*time.Millisecond, r.hold(r.stream))
	check(t, r.Free(p))
	if !get(r.Query(r.stream)) {
		t.Error("Free returned while a stream was busy")
	}
}

func TestCaptureAndReplay(t *testing.T) {
	r := newRig(t)
	add, p, mark := r.addKernel(), r.zeros(40), r.zeros(4)
	side, fork, join := r.newStream(), r.newEvent(), r.newEvent()
	check(t, r.BeginCapture(r.stream))
	check(t, r.Record(fork, r.stream))
	check(t, r.WaitEvent(side, fork))
	if !get(r.Capturing(r.stream)) || !get(r.Capturing(side)) {
		t.Error("a stream is not capturing")
	}
	check(t, r.launchAdd(add, side, p, 10, 5))
	check(t, r.Record(join, side))
	check(t, r.WaitEvent(r.stream, join))
	check(t, r.Batch(r.stream, []cuda.StreamOp{cuda.Write32(mark, 1)}))
	graph := get(r.EndCapture(r.stream))
	if get(r.Capturing(r.stream)) || get(r.Capturing(side)) {
		t.Error("a stream is still capturing")
	}
	r.wantWords(p, 10, 0)
	for range 3 {
		check(t, r.Replay(graph, r.stream))
	}
	check(t, r.DestroyGraph(graph))
	r.wantWords(p, 10, 15)
	r.wantWords(mark, 1, 1)
}

func TestCallsLeaveACaptureIntact(t *testing.T) {
	r := newRig(t)
	captured, p := r.newStream(), r.zeros(4)
	check(t, r.BeginCapture(captured))
	check(t, r.FillAsync(p, 1, 4, captured))

	q := get(r.Alloc(4))
	check(t, r.Write(q, make([]byte, 4), r.stream))
	check(t, r.launchAdd(r.addKernel(), r.stream, q, 1, 2))
	get(r.Query(r.stream))
	r.wantWords(q, 1, 2)
	check(t, r.Free(q))
	r.flag()
	if r.VMM {
		check(t, r.newShared(1).Close())
	}

	graph := get(r.EndCapture(captured))
	check(t, r.Replay(graph, r.stream))
	r.wantWords(p, 1, 0x01010101)
	check(t, r.DestroyGraph(graph))
}

func TestSyncRuinsItsOwnCapture(t *testing.T) {
	r := newRig(t)
	check(t, r.BeginCapture(r.stream))
	wantError(t, r.Sync(r.stream), "STREAM_CAPTURE_UNSUPPORTED")
	_, err := r.EndCapture(r.stream)
	wantError(t, err, "STREAM_CAPTURE_INVALIDATED")
	check(t, r.Sync(r.stream))
}

func hotCalls(r *rig) map[string]func() error {
	add, p, event := r.addKernel(), r.zeros(4), r.newEvent()
	return map[string]func() error{
		"Launch":      func() error { return r.launchAdd(add, r.stream, p, 1, 1) },
		"Batch":       func() error { return r.Batch(r.stream, []cuda.StreamOp{cuda.Write32(p, 1)}) },
		"Event":       func() error { return errors.Join(r.Record(event, r.stream), r.WaitEvent(r.stream, event)) },
		"Capturing":   func() error { _, err := r.Capturing(r.stream); return err },
		"Query":       func() error { _, err := r.Query(r.stream); return err },
		"PointerInfo": func() error { _, err := cuda.PointerInfo(p); return err },
	}
}

func TestHotCallsDoNotAllocate(t *testing.T) {
	for name, call := range hotCalls(newRig(t)) {
		if allocations := testing.AllocsPerRun(100, func() { check(t, call()) }); allocations != 0 {
			t.Errorf("%s allocates %v times", name, allocations)
		}
	}
}

func BenchmarkHotCalls(b *testing.B) {
	r := newRig(b)
	for name, call := range hotCalls(r) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if err := call(); err != nil {
					b.Fatal(err)
				}
			}
		})
		check(b, r.Sync(r.stream))
	}
}

// A new goroutine's stack grows, and so moves, at some depth inside the call.
func TestCallsSurviveStackGrowth(t *testing.T) {
	r := newRig(t)
	p := r.zeros(256)
	want := get(cuda.PointerInfo(p))
	var descend func(depth int) cuda.Info
	descend = func(depth int) cuda.Info {
		if depth == 0 {
			return get(cuda.PointerInfo(p))
		}
		return descend(depth - 1)
	}
	results := make(chan cuda.Info)
	for depth := range 300 {
		go func() { results <- descend(depth) }()
		if got := <-results; got != want {
			t.Fatalf("at depth %d got %+v, want %+v", depth, got, want)
		}
	}
}
