package main

import (
	"context"
	"errors"

	"github.com/gomlx/compute/shapes"
	"github.com/gomlx/gomlx/core/tensors"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/ddp"
	"github.com/goccl/goccl/examples/internal/images"
)

// replica is all that joins GoMLX to goccl.
type replica struct {
	*ddp.Replica
	network *network
}

// replicate gives ddp copies of the variables, since GoMLX replaces their tensors in every step.
func replicate(ctx context.Context, c *comm.Comm, n *network) (replica, error) {
	var params []ddp.Param
	var copies []comm.Buffer // of n.variables
	for _, v := range n.weights {
		params = append(params, ddp.Slices(make([]float32, v.Shape().Size()), nil))
		copies = append(copies, params[len(params)-1].Value)
	}
	for _, v := range n.state {
		copies = append(copies, comm.Slice(make([]byte, v.Shape().ByteSize())))
	}
	fill := func() (err error) {
		for i, v := range n.variables() {
			err = errors.Join(err, fromTensor(copies[i], v.MustValue()))
		}
		return err
	}
	apply := func() error {
		for i, v := range n.variables() {
			value, err := toTensor(copies[i], v.Shape())
			if err != nil {
				return err
			}
			if err := v.SetValue(value); err != nil {
				return err
			}
		}
		return nil
	}
	r, err := ddp.New(ctx, c, params, ddp.WithState(copies[len(params):]...), ddp.WithMirror(fill, apply))
	return replica{r, n}, err
}

func fromTensor(dst comm.Buffer, src *tensors.Tensor) error {
	return src.ConstBytes(func(data []byte) { copy(dst.Bytes(), data) })
}

func toTensor(src comm.Buffer, shape shapes.Shape) (*tensors.Tensor, error) {
	t := tensors.FromShape(shape)
	return t, t.MutableBytes(func(data []byte) { copy(data, src.Bytes()) })
}

// localLoss is that of one rank's examples.
type localLoss struct{ sum, examples float64 }

// learn makes one step. GoMLX gives all gradients at once, so there is no use for Ready.
func (r replica) learn(ctx context.Context, set images.Set, batch []int) (l localLoss, err error) {
	if len(batch) > 0 {
		outputs, err := r.network.gradients.Call(inputs(set, batch)...)
		if err != nil {
			return l, err
		}
		l.examples = float64(len(batch))
		l.sum = l.examples * float64(tensors.ToScalar[float32](outputs[0]))
		for i, gradient := range outputs[1:] {
			if err := errors.Join(fromTensor(r.Grad(i), gradient), gradient.FinalizeAll()); err != nil {
				return l, err
			}
		}
	}
	r.Begin(ctx, len(batch))
	return l, r.Step(ctx, func() (err error) {
		gradients := make([]any, len(r.network.weights))
		for i, v := range r.network.weights {
			if gradients[i], err = toTensor(r.Grad(i), v.Shape()); err != nil {
				return err
			}
		}
		_, err = r.network.update.Call(gradients...)
		return err
	})
}
