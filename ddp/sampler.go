package ddp

import (
	"math/rand/v2"

	"github.com/goccl/goccl/comm"
)

// Shard returns c's rank's part of items. The parts follow each other in rank
// order, leave nothing out, and differ in length by at most one.
func Shard[T any](items []T, c *comm.Comm) []T {
	rank, size := c.Rank(), max(1, c.Size())
	start := func(rank int) int { return rank*(len(items)/size) + min(rank, len(items)%size) }
	return items[start(rank):start(rank+1):start(rank+1)]
}

// Sampler deals a data set out in batches, shuffled anew for each epoch. A step's
// batch depends only on the seed, so the ranks together see the same examples
// however many they are. An epoch has each example once; its last batch may be short.
// Each rank needs a Sampler of its own.
type Sampler struct {
	examples, batch int
	seed            uint64
	epoch           int
	order           []int // of epoch
}

// NewSampler takes the sizes of the data set and of a batch over all ranks.
func NewSampler(examples, batch int, seed uint64) (*Sampler, error) {
	if examples < 1 || batch < 1 {
		return nil, refuse("cannot make batches of %d from %d examples", batch, examples)
	}
	return &Sampler{examples: examples, batch: min(batch, examples), seed: seed}, nil
}

// StepsPerEpoch returns the number of batches that cover the data set.
func (s *Sampler) StepsPerEpoch() int { return (s.examples-1)/s.batch + 1 }

// Batch returns the indices of the examples that c's rank has in a step, which may
// be none. Steps count from 0, through all epochs. The caller must not change the result.
func (s *Sampler) Batch(step int, c *comm.Comm) []int {
	if epoch := step / s.StepsPerEpoch(); s.order == nil || epoch != s.epoch {
		s.epoch, s.order = epoch, rand.New(rand.NewPCG(s.seed, uint64(epoch))).Perm(s.examples)
	}
	from := step % s.StepsPerEpoch() * s.batch
	return Shard(s.order[from:min(from+s.batch, s.examples)], c)
}
