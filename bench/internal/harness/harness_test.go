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

func TestEveryCollectivePasses(t *testing.T) {
	const ranks, count = 3, 3 * 101
	onBothMemories(t, Job{Ranks: ranks, Bytes: 8192}, func(t *testing.T, ctx context.Context, r *Rank) error {
		for _, collective := range Collectives {
			c := Case{Collective: collective, Type: comm.TypeInt32, Op: comm.Sum, Root: 1, Count: count, Offset: 1}
			for _, c.InPlace = range collective.Placements() {
				for _, c.Calls = range []int{1, 3} {
					wrong, err := r.Check(ctx, c, false)
					if err != nil {
						return fmt.Errorf("%s: %w", collective.Name, err)
					}
					if wrong != 0 {
						t.Errorf("%s, %+v: %d wrong", collective.Name, c, wrong)
					}
				}
			}
		}
		return nil
	})
}

func TestCheckNoticesEveryCollectiveLeftUndone(t *testing.T) {
	const ranks, count = 3, 3 * 101
	onBothMemories(t, Job{Ranks: ranks, Bytes: 8192}, func(t *testing.T, ctx context.Context, r *Rank) error {
		outputs := map[*Collective]int{
			&AllReduce: ranks * count, &AllGather: ranks * count, &Broadcast: ranks * count, &AllToAll: ranks * count, &SendRecv: ranks * count,
			&ReduceScatter: count, &Reduce: count, &Gather: count, &Scatter: count,
		}
		for _, collective := range Collectives {
			// Of a group of two, only the first call is made.
			half, made := *collective, false
			half.Calls = func(a *Args) []comm.Call {
				if made {
					return nil
				}
				made = true
				return collective.Calls(a)
			}
			wrong, err := r.Check(ctx, Case{Collective: &half, Type: comm.TypeInt32, Op: comm.Sum, Root: 2, Count: count, Calls: 2}, false)
			if err != nil {
				return err
			}
			all, err := r.Share(ctx, wrong)
			if err != nil {
				return err
			}
			if total := all[0] + all[1] + all[2]; total != outputs[collective] {
				t.Errorf("%s: %d wrong, want %d", collective.Name, total, outputs[collective])
			}
		}
		return nil
	})
}

func flipBit(m memory, at int) error {
	b, err := m.slice(at, at+1).load()
	if err != nil {
		return err
	}
	return m.slice(at, at+1).store([]byte{b[0] ^ 1})
}

func TestInspectFindsFaults(t *testing.T) {
	const count = tileBytes/4 + 1001 // more than one tile
	onBothMemories(t, Job{Ranks: 2, Bytes: 4 * count}, func(t *testing.T, ctx context.Context, r *Rank) error {
		for _, fault := range []struct {
			name    string
			inPlace bool
			m       memory
			at      int
		}{{"last element", false, r.dst, 4*count - 4}, {"in place", true, r.dst, 0}, {"input", false, r.src, 4 * period}} {
			c := Case{Collective: &AllReduce, Type: comm.TypeFloat32, Op: comm.Sum, Count: count, InPlace: fault.inPlace}
			before, err := r.Check(ctx, c, false)
			if err := errors.Join(err, flipBit(fault.m, fault.at)); err != nil {
				return err
			}
			after, err := r.inspect(c, 0, AllReduce.Layout(r.shape(c)), data{c.Type, c.Op, r.Size(), r.checks})
			if err != nil {
				return err
			}
			if before != 0 || after != 1 {
				t.Errorf("%s: %d wrong before the fault, and %d after", fault.name, before, after)
			}
		}
		return nil
	})
}

func TestKeepGreatest(t *testing.T) {
	onBothMemories(t, Job{Ranks: 2}, func(t *testing.T, ctx context.Context, r *Rank) error {
		values, want := make([]float64, leastAllocation/8+3), make([]float64, leastAllocation/8+3)
		for i := range values {
			values[i], want[i] = float64(i*((i+r.Rank())%2)), float64(i)
		}
		err := r.keepGreatest(ctx, values)
		if !slices.Equal(values, want) {
			t.Errorf("rank %d has other values than the greatest", r.Rank())
		}
		return err
	})
}

func TestRepeatsInPlaceDoNotDrift(t *testing.T) {
	const bytes = 256
	onBothMemories(t, Job{Ranks: 2, Bytes: bytes}, func(t *testing.T, ctx context.Context, r *Rank) error {
		for _, op := range ops {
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
			got, err := r.Share(ctx, fmt.Sprint(prefix, r.Rank()))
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
