// Package ddp trains one model on many ranks. Each computes gradients on its share
// of a batch, and all apply their average, so that the parameters stay bit-identical.
//
//	r, err := ddp.New(ctx, c, []ddp.Param{ddp.Slices(w, dw), ddp.Slices(b, db)})
//	defer r.Close()
//	err = r.Run(ctx, steps, func(step int) error {
//		batch := sampler.Batch(step, r.Comm())
//		r.Begin(ctx, len(batch))
//		backward(batch, r.Ready) // calls Ready(i) once gradient i is complete
//		return r.Step(ctx, update)
//	})
//
// Gradients travel in buckets, each of which starts while the backward pass goes
// on. If a rank is lost, [Replica.Run] goes on with the rest.
package ddp
