package main

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/ddp"
	"github.com/goccl/goccl/examples/internal/images"
)

// trainer is one rank.
type trainer struct {
	settings
	data    images.Data
	model   *model
	replica *ddp.Replica
	sampler *ddp.Sampler

	size   int   // of the job, when that was last printed
	recent score // since the last line of progress
	// These leave out testing, and backward leaves out communication.
	training, backward time.Duration
}

func train(ctx context.Context, c *comm.Comm, s settings, data images.Data) (err error) {
	// The ranks start from different parameters, and ddp.New gives them those of rank 0.
	m := newModel(slices.Concat([]int{data.Train.Width()}, s.hidden, []int{data.Classes}), s.seed+uint64(c.Rank()))
	t := &trainer{settings: s, data: data, model: m, size: c.Size()}
	if t.sampler, err = ddp.NewSampler(data.Train.Len(), s.batch, s.seed); err != nil {
		return err
	}
	t.steps = cmp.Or(s.steps, s.epochs*t.sampler.StepsPerEpoch())

	var params []ddp.Param
	var options []ddp.Option
	for i, values := range m.values {
		params = append(params, ddp.Slices(values, nil))
		options = append(options, ddp.WithState(comm.Slice(m.velocity[i])))
	}
	if s.bfloat16 {
		options = append(options, ddp.WithBFloat16())
	}
	if t.replica, err = ddp.New(ctx, c, params, options...); err != nil {
		return err
	}
	defer t.replica.Close()
	for i := range params {
		m.grads = append(m.grads, ddp.Grad[float32](t.replica, i))
	}

	t.say("%s: %d images, layers %v, %d steps of %d, ranks: %d", cmp.Or(s.folder, "generated data"), data.Train.Len(), m.widths, t.steps, s.batch, c.Size())
	err = t.replica.Run(ctx, t.steps, func(step int) error {
		if size := t.replica.Comm().Size(); size != t.size {
			t.say("going on from step %d with %d of %d ranks", step, size, t.size)
			t.size, t.recent = size, score{}
		}
		if err := t.step(ctx, step); err != nil {
			return err
		}
		return t.report(ctx, step+1)
	})
	if err == nil {
		t.conclude()
	}
	return err
}

func (t *trainer) step(ctx context.Context, step int) error {
	defer func(start time.Time) { t.training += time.Since(start) }(time.Now())
	r, ignore := t.replica, func(int) {}
	batch := t.sampler.Batch(step, r.Comm())
	for perPass := (len(batch) + t.passes - 1) / t.passes; len(batch) > perPass; batch = batch[perPass:] {
		t.learn(batch[:perPass], ignore)
		r.Accumulate(perPass)
	}
	r.Begin(ctx, len(batch))
	if t.overlap {
		t.learn(batch, r.Ready)
	} else {
		t.learn(batch, ignore)
	}
	return r.Step(ctx, func() error {
		// The rate rises over the first twentieth of the steps, and then falls to zero.
		done := (float64(step) + 0.5) / float64(t.steps)
		t.model.descend(float32(t.rate * min(20*done, 1-done)))
		return nil
	})
}

func (t *trainer) forward(set images.Set, chosen []int) score {
	m := t.model
	m.outputs[0], m.labels = set.Append(m.outputs[0][:0], m.labels[:0], chosen)
	return m.forward()
}

func (t *trainer) learn(batch []int, ready func(int)) {
	t.recent.add(t.forward(t.data.Train, batch))
	start, before := time.Now(), t.replica.Communicating()
	t.model.backward(ready)
	t.backward += time.Since(start) - (t.replica.Communicating() - before)
}

func (t *trainer) test(chosen []int) (s score) {
	for part := range slices.Chunk(chosen, 256) {
		s.add(t.forward(t.data.Test, part))
	}
	return s
}

// total sums a score over the ranks.
func (t *trainer) total(ctx context.Context, s score) (score, error) {
	v := []float64{s.examples, s.right, s.loss}
	err := t.replica.Comm().AllReduce(ctx, comm.Slice(v), comm.Slice(v), comm.Sum)
	return score{v[0], v[1], v[2]}, err
}

func (t *trainer) report(ctx context.Context, done int) error {
	perEpoch := t.sampler.StepsPerEpoch()
	if done%t.every == 0 || done == t.steps {
		s, err := t.total(ctx, t.recent)
		if t.recent = (score{}); err != nil {
			return err
		}
		if math.IsNaN(s.loss) || math.IsInf(s.loss, 0) {
			return fmt.Errorf("the loss is %v by step %d; try a lower -rate", s.loss, done)
		}
		t.say("step %d/%d  epoch %.2f  %v  communicating %.1f%%", done, t.steps, float64(done)/float64(perEpoch), s, t.share())
	}
	if done%perEpoch != 0 || done == t.steps {
		return nil
	}
	s, err := t.total(ctx, t.test(ddp.Shard(t.data.Test.All(), t.replica.Comm())))
	if err == nil {
		t.say("test after epoch %d: %v", done/perEpoch, s)
	}
	return err
}

// conclude makes no call that a lost rank could fail.
func (t *trainer) conclude() {
	c, hash := t.replica.Comm(), sha256.New()
	for _, values := range slices.Concat(t.model.values, t.model.velocity) {
		hash.Write(comm.Slice(values).Bytes())
	}
	fmt.Printf("rank %d of %d: parameters and momentum have the hash %x\n", c.Rank(), c.Size(), hash.Sum(nil)[:8])
	if c.Rank() == 0 {
		each := func(d time.Duration) float64 { return 1000 * d.Seconds() / float64(t.steps) }
		t.say("trained in %.2f s: %.2f ms a step, of which backward %.2f ms and communicating %.2f ms (%.1f%%)",
			t.training.Seconds(), each(t.training), each(t.backward), each(t.replica.Communicating()), t.share())
		t.say("final test: %v", t.test(t.data.Test.All()))
	}
}

func (t *trainer) share() float64 {
	return 100 * t.replica.Communicating().Seconds() / t.training.Seconds()
}

// say prints on the first of the ranks that remain.
func (t *trainer) say(format string, args ...any) {
	if t.replica.Comm().Rank() == 0 {
		fmt.Printf(format+"\n", args...)
	}
}

func (s score) String() string {
	return fmt.Sprintf("loss %.6f  accuracy %.2f%%", s.loss/s.examples, 100*s.right/s.examples)
}
