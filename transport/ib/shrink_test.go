package ib_test

import (
	"errors"
	"testing"

	"github.com/goccl/goccl/comm"
)

// Rank 0 leaves while the others wait for it with their memory exposed.
func TestRDMAJobShrinks(t *testing.T) {
	const size, n = 3, 30_000
	j := newJob(t, size)
	j.each(func(c *comm.Comm) error {
		return with(c, "Alloc", 2*size*n, func(m *memory) error {
			err := errors.Join(collectives(j.ctx, c, m, n), c.Barrier(j.ctx))
			if err != nil || c.Rank() == 0 {
				return errors.Join(err, c.Close())
			}
			if collectives(j.ctx, c, m, n) == nil {
				return errors.New("the calls have done without rank 0")
			}
			rest, err := c.Shrink(j.ctx)
			if err != nil {
				return err
			}
			return errors.Join(collectives(j.ctx, rest, m, size*n/rest.Size()), rest.Close())
		})
	})
	if len(j.log.Lines("via NET/IB")) == 0 || len(j.log.Lines("level=WARN")) > 0 {
		t.Errorf("want RDMA and no warning, got\n%s", &j.log)
	}
}
