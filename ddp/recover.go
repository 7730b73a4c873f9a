package ddp

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/goccl/goccl/comm"
)

// maxSetbacks ends a job whose fault comes back although no rank is lost.
const maxSetbacks = 3

// Run calls train until the parameters have had so many updates, and then calls
// [Replica.Finish]. train gets [Replica.Steps], and calls Step unless it fails.
//
// Its errors go to [Replica.Recover]. After a lost rank a step may thus be tried
// again, or be skipped on a rank that has been given its result. So derive the batch
// and the learning rate from the step, and ask [Replica.Comm] for rank and size.
func (r *Replica) Run(ctx context.Context, steps int, train func(step int) error) error {
	if train == nil {
		return refuse("Run needs a function")
	}
	for r.steps < steps {
		step := r.steps
		err := train(step)
		if err == nil && r.steps == step {
			r.mu.Lock()
			r.note(refuse("the function given to Run returned nil without making step %d", step))
			err = r.err
			r.mu.Unlock()
		}
		if err = r.Recover(ctx, err); err != nil {
			return err
		}
	}
	return r.Finish(ctx)
}

// Recover takes what Step or a call on [Replica.Comm] returned. If a rank has
// failed, it shrinks the communicator to the ranks that remain, and gives all
// of them the steps, parameters and state of one that is furthest ahead. They may have
// been a step apart, as an average can complete on some ranks only. Further ranks may
// be lost meanwhile. It needs host memory for one copy of the parameters and state.
//
// After nil, start over from [Replica.Steps]; accumulated gradients are gone. Any
// other error is returned as it is. A rank that gets one should close its
// communicator, since the others wait to learn whether it remains.
func (r *Replica) Recover(ctx context.Context, err error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	for err != nil {
		if !r.isLoss(err) || r.closed || ctx == nil || ctx.Err() != nil {
			if r.open {
				r.note(err)
			}
			return err
		}
		r.abandon(err)
		if r.err = err; r.setbacks == maxSetbacks {
			return fmt.Errorf("%w (again, after %d recoveries)", err, maxSetbacks)
		}
		if failure := r.shrink(ctx); failure != nil {
			return fmt.Errorf("%w; this rank cannot go on: %w", err, failure)
		}
		err = r.agree(ctx)
		r.pass = pass{err: err}
	}
	return nil
}

// isLoss also knows the failure of a communicator from Split whose job has lost a rank elsewhere.
func (r *Replica) isLoss(err error) bool {
	if _, ok := errors.AsType[*comm.RankError](err); ok {
		return true
	}
	return errors.Is(err, r.comm.Err()) && !errors.Is(err, comm.ErrMismatch) && !errors.Is(err, comm.ErrClosed)
}

func (r *Replica) shrink(ctx context.Context) error {
	old := r.comm
	rest, err := old.Shrink(ctx)
	if err != nil {
		return err
	}
	if r.setbacks++; rest.Size() < old.Size() {
		r.setbacks = 0
	}
	r.comm, r.ownsComm = rest, true
	return nil
}

// agree changes nothing until the whole state has arrived. If its sender dies on the
// way, every rank thus still holds the state of some step, and can be the next sender.
func (r *Replica) agree(ctx context.Context) error {
	all, err := r.gather(ctx, int64(r.finishes))
	if err != nil {
		return err
	}
	finishes := slices.Max(all)
	if all, err = r.gather(ctx, int64(r.steps)); err != nil {
		return err
	}
	steps := slices.Max(all)
	root, size := slices.Index(all, steps), 0
	for _, b := range r.state {
		size += bytesOf(b)
	}
	staged := make([]byte, size)
	each := func(do func(b comm.Buffer, part []byte) error) (err error) {
		for i, rest := 0, staged; i < len(r.state) && err == nil; i++ {
			n := bytesOf(r.state[i])
			err, rest = do(r.state[i], rest[:n]), rest[n:]
		}
		return err
	}
	sends := root == r.comm.Rank()
	if sends {
		if err = r.mirror.fill(); err == nil {
			err = each(r.memory.save)
		}
	}
	if err == nil {
		err = r.comm.Broadcast(ctx, comm.Slice(staged), root)
	}
	if err == nil && !sends {
		if err = each(r.memory.restore); err == nil {
			err = r.mirror.apply()
		}
	}
	if err == nil {
		r.steps, r.finishes = int(steps), int(finishes)
	}
	return err
}

// Finish follows the last step of a loop that does not use Run. It returns once every
// remaining rank has that step's result: a rank that left sooner might be the only one
// to have it. It recovers from lost ranks, and training may go on afterwards.
func (r *Replica) Finish(ctx context.Context) error {
	// A rank that is past this barrier knows that all came to it, and tells them in a recovery.
	for past := r.finishes + 1; r.finishes < past; {
		r.mu.Lock()
		r.expect("Finish", false, 0)
		err := r.err
		r.mu.Unlock()
		if err == nil {
			err = r.comm.Barrier(ctx)
		}
		if err == nil {
			r.finishes = past
		} else if err = r.Recover(ctx, err); err != nil {
			return err
		}
	}
	return nil
}
