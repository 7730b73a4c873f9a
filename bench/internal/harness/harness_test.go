package harness

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda/cudatest"
)

// onBothMemories runs work on the ranks of a host job and of a device job.
func onBothMemories(t *testing.T, job Job, work func(*testing.T, context.Context, *Rank) error) {
	run := func(t *testing.T) {
		if err := job.Run(t.Context(), func(ctx context.Context, r *Rank) error { return work(t, ctx, r) }); err != nil {
			t.Fatal(err)
		}
	}
	t.Run("host", run)
	t.Run("device", func(t *testing.T) {
		cudatest.Require(t)
		job.Devices = []int{0}
		run(t)
	})
}

func TestEveryTypeAndOpPasses(t *testing.T) {
	onBothMemories(t, Job{Ranks: 3, Bytes: 4096, Mappable: true}, func(t *testing.T, ctx context.Context, r *Rank) (err error) {
		eachTypeAndOp(func(typ comm.DataType, op comm.Op) {
			c := Case{Collective: &AllReduce, Type: typ, Op: op, Count: 37, Offset: 1, InPlace: op%2 == 0}
			wrong, checkErr := r.Check(ctx, c, false)
			if err = errors.Join(err, checkErr); wrong != 0 {
				t.Errorf("%v %v: %d wrong", typ, op, wrong)
			}
		})
		return err
	})
}

// withFault returns an AllReduce that calls fault after each call.
func withFault(ctx context.Context, r *Rank, skip bool, fault func() error) *Collective {
	faulty := AllReduce
	call := func(dst, src comm.Buffer, op comm.Op) error {
		if skip {
			return nil
		}
		return errors.Join(r.once(ctx, &AllReduce, window{dst: dst, src: src}, op), fault())
	}
	faulty.Call = func(_ *comm.Comm, _ context.Context, dst, src comm.Buffer, op comm.Op) error {
		return call(dst, src, op)
	}
	faulty.Enqueue = func(_ *comm.Queue, _ context.Context, dst, src comm.Buffer, op comm.Op) error {
		return call(dst, src, op)
	}
	return &faulty
}

func flipBit(m memory, at int) error {
	b, err := m.slice(at, at+1).load()
	if err != nil {
		return err
	}
	return m.slice(at, at+1).store([]byte{b[0] ^ 1})
}

func TestCheckFindsFaults(t *testing.T) {
	const count = tileBytes/4 + 1001 // more than one tile
	onBothMemories(t, Job{Ranks: 2, Bytes: 4 * count}, func(t *testing.T, ctx context.Context, r *Rank) error {
		for _, fault := range []struct {
			name          string
			skip, inPlace bool
			do            func() error
			wrong         int
		}{
			{name: "none", do: func() error { return nil }},
			{name: "no write over a right result", skip: true, wrong: count},
			{name: "last element", do: func() error { return flipBit(r.dst, 4*count-4) }, wrong: 1},
			{name: "in place", inPlace: true, do: func() error { return flipBit(r.dst, 0) }, wrong: 1},
			{name: "input", do: func() error { return flipBit(r.src, 4*period) }, wrong: 1},
		} {
			c := Case{Collective: withFault(ctx, r, fault.skip, fault.do), Type: comm.TypeFloat32, Op: comm.Sum, Count: count, InPlace: fault.inPlace}
			wrong, err := r.Check(ctx, c, false)
			if err != nil {
				return err
			}
			if wrong != fault.wrong {
				t.Errorf("%s: %d wrong, want %d", fault.name, wrong, fault.wrong)
			}
		}
		return nil
	})
}

// An all-gather stands for the collectives whose buffers differ in length.
func TestLayoutOfParts(t *testing.T) {
	const ranks, part = 3, period + 5
	job := Job{Ranks: ranks, Bytes: ranks * part}
	err := job.Run(t.Context(), func(ctx context.Context, r *Rank) error {
		gather := Collective{
			Layout: func(count, rank, ranks int) Layout {
				l := Layout{Src: Span{rank * part, (rank + 1) * part}, Dst: Span{To: count}}
				for owner := range ranks {
					l.Results = append(l.Results, Result{Span{owner * part, (owner + 1) * part}, owner, owner * part})
				}
				return l
			},
			Call: func(c *comm.Comm, ctx context.Context, dst, _ comm.Buffer, op comm.Op) error {
				padded := make([]byte, ranks*part)
				copy(padded[c.Rank()*part:][:part], r.src.(hostMemory)[c.Rank()*part:])
				return c.AllReduce(ctx, dst, comm.Slice(padded), op)
			},
		}
		wrong, err := r.Check(ctx, Case{Collective: &gather, Type: comm.TypeUint8, Op: comm.Sum, Count: ranks * part}, false)
		if wrong != 0 {
			t.Errorf("%d wrong", wrong)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestRepeatsInPlaceDoNotDrift(t *testing.T) {
	const bytes = 256
	onBothMemories(t, Job{Ranks: 2, Bytes: bytes}, func(t *testing.T, ctx context.Context, r *Rank) error {
		for op := comm.Sum; op <= comm.Avg; op++ {
			c := Case{Collective: &AllReduce, Type: comm.TypeFloat32, Op: op, Count: bytes / 4 / 4, InPlace: true}
			micros, err := r.Time(ctx, c, Method{Warmups: 1, Iterations: 9, Rotate: true, Rewrite: op == comm.Avg})
			if err != nil {
				return err
			}
			left, err := r.dst.slice(0, bytes).load()
			if err != nil {
				return err
			}
			if micros <= 0 || slices.Max(left) != 0 {
				t.Errorf("%v took %v us and left %v", op, micros, left)
			}
		}
		return nil
	})
}

func TestTimedLoopAllocatesNothing(t *testing.T) {
	err := Job{Ranks: 1, Bytes: 1024}.Run(t.Context(), func(ctx context.Context, r *Rank) (err error) {
		c := Case{Collective: &AllReduce, Type: comm.TypeFloat32, Op: comm.Sum, Count: 2}
		l := r.newLoop(c, Method{Iterations: 10, Rotate: true, Rewrite: true})
		if n := testing.AllocsPerRun(100, func() { err = l.complete(ctx, 10) }); n != 0 {
			t.Errorf("%v allocations", n)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

func TestShare(t *testing.T) {
	onBothMemories(t, Job{Ranks: 3}, func(t *testing.T, ctx context.Context, r *Rank) error {
		for _, prefix := range []string{"a longer note ", ""} {
			got, err := Share(ctx, r, fmt.Sprint(prefix, r.Rank()))
			if err != nil {
				return err
			}
			if want := []string{prefix + "0", prefix + "1", prefix + "2"}; !slices.Equal(got, want) {
				t.Errorf("got %q, want %q", got, want)
			}
		}
		return nil
	})
}

func TestOneRanksErrorEndsTheJob(t *testing.T) {
	broken := errors.New("broken")
	err := Job{Ranks: 3}.Run(t.Context(), func(_ context.Context, r *Rank) error {
		if r.Rank() == 1 {
			return broken
		}
		return nil
	})
	if !errors.Is(err, broken) {
		t.Fatalf("got %v", err)
	}
}
