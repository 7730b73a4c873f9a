package comm

import (
	"context"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/engine"
	"github.com/goccl/goccl/internal/planner"
	"github.com/goccl/goccl/internal/status"
	"github.com/goccl/goccl/plan"
)

// WithSettings stands in for the environment, so that the ranks of one process can differ.
func WithSettings(env map[string]string) (Option, error) {
	cfg, err := config.Parse(func(name string) (string, bool) {
		value, set := env[name]
		return value, set
	})
	return func(o *options) { o.config = cfg }, err
}

// Traffic describes the links for one kind of memory.
func (c *Comm) Traffic(ctx context.Context, device bool) ([]engine.Traffic, error) {
	if device && c.gpu.engine.Load() == nil {
		return nil, nil
	}
	if device {
		return c.gpu.engine.Load().Traffic(ctx)
	}
	return c.host.engine.Traffic(), nil
}

// Seat returns where the agreed topology puts this rank.
func (c *Comm) Seat() planner.Seat {
	host, seat := c.job.Place(c.rank)
	return c.topology.wiring[host].Seats[seat]
}

// Planned returns this rank's plan for a call that it has made, and the call's shape.
func (c *Comm) Planned(device bool, count int, t DataType, op Op) (*plan.Plan, plan.Shape) {
	p := c.gpu.planner
	if !device {
		p = c.host.planner()
	}
	choice := p.Choose(&planner.Request{Count: count, Type: t, Op: op})
	return choice.Option.Plan(c.rank), choice.Shape
}

// HostRanks lists the ranks of each host.
func (c *Comm) HostRanks() [][]int { return c.job.Hosts }

// Gated reports whether the rank's kernels may not spin.
func (c *Comm) Gated() bool { return c.gpu.engine.Load().Gated }

// Calls returns the number of passes that the rank has begun.
func (c *Comm) Calls() uint64 { return c.history.calls.Load() }

// Describe returns what goccl status is told.
func (c *Comm) Describe() status.Member { return c.describe() }

// Difference describes the first call on which a peer disagrees, if there is one.
func (c *Comm) Difference(peer int) string {
	difference, _ := c.compare(peer, 0)
	return difference
}
