package ddp

import (
	"context"
	"errors"
	"fmt"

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
		if !isLoss(err) || r.closed || ctx == nil || ctx.Err() != nil {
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
		if r.comm.Rank() == 0 {
			r.comm.Logger().Warn(fmt.Sprintf("training goes on with %d ranks", r.comm.Size()), "cause", err)
		}
		err = r.agree(ctx, r.sendStaged)
		r.pass = pass{err: err}
	}
	return nil
}

func isLoss(err error) bool {
	_, named := errors.AsType[*comm.RankError](err)
	return named || errors.Is(err, comm.ErrOutsider)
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
