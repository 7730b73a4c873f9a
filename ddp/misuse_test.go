package ddp_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/ddp"
)

func wantError(err, kind error, text string) error {
	if err == nil || !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		return fmt.Errorf("want %w and %q, got: %w", kind, text, err)
	}
	return nil
}

func vector(n int) []float32 { return make([]float32, n) }

func TestNewRefuses(t *testing.T) {
	w, device := vector(4), comm.Device(uintptr(4096), 4, comm.TypeFloat32)
	one := []ddp.Param{ddp.Slices(w, nil)}
	onRanks(t, 1, func(ctx context.Context, c *comm.Comm) (failures error) {
		try := func(want string, params []ddp.Param, options ...ddp.Option) {
			_, err := ddp.New(ctx, c, params, options...)
			failures = errors.Join(failures, wantError(err, comm.ErrArgument, want))
		}
		try("no parameters", nil)
		try("has 4 float32, but its gradient has 3", []ddp.Param{ddp.Slices(w, vector(3))})
		try("its gradient has 4 float64", []ddp.Param{{comm.Slice(w), comm.Slice(make([]float64, 4))}})
		try("parameter 0 is of int32", []ddp.Param{{Value: comm.Slice([]int32{1})}})
		try("zero Buffer; make one with Slice or Device (parameter 1)", append(one, ddp.Param{}))
		try("parameter 0 overlaps gradient 0", []ddp.Param{ddp.Slices(w, w)})
		try("parameter 0 overlaps state 0", one, ddp.WithState(comm.Slice(w[3:])))
		try("gradient 0 and parameter 0 are not both", []ddp.Param{{comm.Slice(w), device}})
		try("state 0 and parameter 0 are not both", one, ddp.WithState(device))
		try("WithBucketBytes", one, ddp.WithBucketBytes(-1))
		try("WithSteps", one, ddp.WithSteps(-1))
		try("WithMirror", one, ddp.WithMirror(nil, nil))
		try("Option is nil", one, nil)
		_, err := ddp.New(ctx, nil, one)
		return errors.Join(failures, wantError(err, comm.ErrArgument, "communicator is nil"), c.Barrier(ctx))
	})
}

func TestNewVetsDevicePointers(t *testing.T) {
	inDeviceMemory(t)
	p := newPlace(true)
	value := p.alloc(1<<20, comm.TypeFloat32)
	onRanks(t, 1, func(ctx context.Context, c *comm.Comm) (failures error) {
		for want, address := range map[string]uintptr{"is not CUDA memory": 4096, "goes beyond its allocation": p.alloc(4, comm.TypeFloat32).Pointer()} {
			_, err := ddp.New(ctx, c, []ddp.Param{{value, comm.Device(address, value.Len(), value.Type())}})
			failures = errors.Join(failures, wantError(err, comm.ErrArgument, want))
		}
		return failures
	})
}

func TestDifferentModelsAreAMismatch(t *testing.T) {
	onRanks(t, 3, func(ctx context.Context, c *comm.Comm) error {
		moved := c.Rank() / 2 // the total stays the same
		_, err := ddp.New(ctx, c, []ddp.Param{ddp.Slices(vector(4+moved), nil), ddp.Slices(vector(4-moved), nil)})
		return wantError(err, comm.ErrMismatch, "ranks 0 and 2 have different parameters")
	})
}

// The rank at fault stays alive and keeps its communicator, so only being told ends the other's wait.
func TestMisuseFailsTheStepOnAllRanks(t *testing.T) {
	for want, misuse := range map[string]func(context.Context, *ddp.Replica){
		"Ready was called without Begin": func(_ context.Context, r *ddp.Replica) { r.Ready(0) },
		"Step was called without Begin":  func(context.Context, *ddp.Replica) {},
		"-1 is no number of examples":    func(ctx context.Context, r *ddp.Replica) { r.Begin(ctx, -1) },
		"Ready(2): there are 2":          func(ctx context.Context, r *ddp.Replica) { r.Begin(ctx, 1); r.Ready(2) },
		"Ready(1) was called twice":      func(ctx context.Context, r *ddp.Replica) { r.Begin(ctx, 1); r.Ready(1); r.Ready(1) },
		"Accumulate was called between":  func(ctx context.Context, r *ddp.Replica) { r.Begin(ctx, 1); r.Accumulate(1) },
		"out of data": func(ctx context.Context, r *ddp.Replica) {
			_ = r.Run(ctx, 1, func(int) error { r.Begin(ctx, 1); return fmt.Errorf("%w: out of data", comm.ErrArgument) })
		},
		"closed": func(ctx context.Context, r *ddp.Replica) { r.Begin(ctx, 1); r.Ready(1); r.Close() },
	} {
		started, told := make(chan struct{}), make(chan struct{})
		onRanks(t, 2, func(ctx context.Context, c *comm.Comm) error {
			r := get(ddp.New(ctx, c, []ddp.Param{ddp.Slices(vector(4), nil), ddp.Slices(vector(4), nil)}, ddp.WithBucketBytes(1)))
			defer r.Close()
			update := func() error { return errors.New("the optimiser ran") }
			if c.Rank() == 1 {
				<-started
				misuse(ctx, r)
				err := r.Recover(ctx, r.Step(ctx, update))
				<-told
				return wantError(err, comm.ErrArgument, want)
			}
			close(started)
			defer close(told)
			r.Begin(ctx, 1)
			err := r.Step(ctx, update)
			if lost, ok := errors.AsType[*comm.RankError](err); !ok || lost.Rank != 1 || !strings.Contains(err.Error(), want) {
				return fmt.Errorf("want rank 1 blamed for %q, got: %w", want, err)
			}
			return nil
		})
	}
}

func TestRunEndsOnOtherErrors(t *testing.T) {
	onRanks(t, 1, func(ctx context.Context, c *comm.Comm) error {
		r := get(ddp.New(ctx, c, []ddp.Param{ddp.Slices(vector(4), nil)}))
		defer r.Close()
		own := errors.New("out of data")
		err := r.Run(ctx, 5, func(int) error {
			r.Begin(ctx, 1)
			return r.Step(ctx, func() error { return own })
		})
		if r.Steps() != 0 {
			return errors.New("a failed update was counted")
		}
		return errors.Join(wantError(err, own, ""), wantError(r.Run(ctx, 5, func(int) error { return nil }), comm.ErrArgument, "without making step 0"))
	})
}
