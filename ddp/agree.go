package ddp

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/goccl/goccl/comm"
)

// noState is the steps of a rank that has yet to get its first parameters.
const noState = -1

// agree gives all ranks the steps, parameters and state of the first that is furthest ahead.
func (r *Replica) agree(ctx context.Context, send func(ctx context.Context, root int) error) error {
	all, err := r.gather(ctx, r.print)
	if err != nil {
		return err
	}
	if other := slices.IndexFunc(all, func(p int64) bool { return p != all[0] }); other >= 0 {
		return fmt.Errorf("%w: ddp: ranks 0 and %d have different parameters, state or options (rank %d has %d parameters and %d buffers of state, of %d bytes in all)",
			comm.ErrMismatch, other, r.comm.Rank(), len(r.tensors), len(r.state)-len(r.tensors), r.stateBytes())
	}
	if all, err = r.gather(ctx, int64(r.finishes)); err != nil {
		return err
	}
	finishes := slices.Max(all)
	if all, err = r.gather(ctx, int64(r.steps)); err != nil {
		return err
	}
	steps := slices.Max(all)
	if steps == noState {
		return errors.New("goccl: ddp: rank 0 was lost before any rank that remains had its parameters")
	}
	root := slices.Index(all, steps)
	if err = send(ctx, root); err == nil && root != r.comm.Rank() {
		err = r.mirror.apply()
	}
	if err == nil {
		r.steps, r.finishes = int(steps), int(finishes)
	}
	return err
}

func (r *Replica) stateBytes() (n int) {
	for _, b := range r.state {
		n += bytesOf(b)
	}
	return n
}

// sendInPlace is for the start, when only the root has anything to lose.
func (r *Replica) sendInPlace(ctx context.Context, root int) (err error) {
	for i := 0; i < len(r.state) && err == nil; i++ {
		err = r.comm.Broadcast(ctx, r.state[i], root)
	}
	return err
}

// sendStaged changes nothing until the whole state has arrived. If the root dies on the
// way, every rank thus still holds the state of some step, and can be the next root.
func (r *Replica) sendStaged(ctx context.Context, root int) error {
	staged := make([]byte, r.stateBytes())
	each := func(do func(b comm.Buffer, part []byte) error) (err error) {
		for i, rest := 0, staged; i < len(r.state) && err == nil; i++ {
			n := bytesOf(r.state[i])
			err, rest = do(r.state[i], rest[:n]), rest[n:]
		}
		return err
	}
	sends := root == r.comm.Rank()
	if sends {
		if err := errors.Join(r.mirror.fill(), each(r.memory.save)); err != nil {
			return err
		}
	}
	if err := r.comm.Broadcast(ctx, comm.Slice(staged), root); err != nil || sends {
		return err
	}
	return each(r.memory.restore)
}
