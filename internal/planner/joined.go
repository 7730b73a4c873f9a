package planner

import (
	"math/bits"
	"slices"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/kernels"
	"github.com/goccl/goccl/plan"
)

// joinedHosts is the most hosts for HierDirect, which links all owners of a shard.
const joinedHosts = sampleHosts

// hierDirect narrows each host's result and then joins those.
func hierDirect(w widths) algorithm {
	return algorithm{config.TwoShot, layeredPool, 1, func(c *cluster, _ int) builder {
		return c.hierarchical(w.shards, func(rank int, h *plan.Hierarchy) *plan.Plan { return h.Direct(rank) })
	}, directReach}
}

func (a algorithm) joins() bool { return a.id == config.TwoShot && a.pool == layeredPool }

// mayJoin reports whether the job has HierDirect among its AllReduces.
func (j *Job) mayJoin(w widths) bool {
	return len(j.Hosts) > 1 && len(j.Hosts) <= joinedHosts && w.seats > 1 && w.seats <= directOnOneHost &&
		!j.Reproducible && !j.onlyFlat && j.Algorithms[plan.AllReduce].Has(config.TwoShot)
}

// mustJoin reports whether the settings ask for a plan that is both direct and hierarchical.
func (j *Job) mustJoin() bool {
	return j.onlyLayered && j.Algorithms[plan.AllReduce]&^config.Direct == 0
}

// Serves reports whether an option may run a request. HierDirect is only for
// floats of 16 bits: a host's result would saturate in 8, and nothing else gains.
func (p *Planner) Serves(o *Option, r *Request) bool {
	switch {
	case !o.joins:
		return true
	case r.Type != kernels.Float16 && r.Type != kernels.BFloat16:
		return false
	case r.Op == kernels.Avg:
		// Unless each host has 1/2^k of the ranks, its part of the mean of equal
		// numbers is rounded. The parts then add up to another number, or overflow.
		size := p.cluster.size
		return !slices.ContainsFunc(p.cluster.hosts, func(ranks []int) bool {
			return size%len(ranks) != 0 || bits.OnesCount(uint(size/len(ranks))) != 1
		})
	}
	return r.Op == kernels.Sum || r.Op == kernels.Prod || r.Op.Kind() == kernels.Scaled
}
