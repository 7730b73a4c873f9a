package planner

import (
	"slices"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/ring"
	"github.com/goccl/goccl/tree"
)

// An algorithm is one form of one collective.
type algorithm struct {
	id       config.Algorithms // any of these allows it
	pool     int
	channels int
	on       func(c *cluster, root int) builder
	reach    func(*cluster) reach
}

func (a algorithm) direct() bool { return a.pool == pairsPool }

func direct(id config.Algorithms, build func(rank, size, root int) *plan.Plan) algorithm {
	return algorithm{id, pairsPool, 1, func(c *cluster, root int) builder {
		return func(rank int) *plan.Plan { return build(rank, c.size, root) }
	}, directReach}
}

func allReduceForms(w widths) []algorithm {
	return []algorithm{
		direct(config.OneShot, func(rank, size, _ int) *plan.Plan { return plan.OneShot(rank, size) }),
		direct(config.TwoShot, func(rank, size, _ int) *plan.Plan { return plan.TwoShot(rank, size) }),
		{config.Ring, trunkPool, w.rings, func(c *cluster, _ int) builder {
			rings := c.rings(w.rings)
			return func(rank int) *plan.Plan { return ring.AllReduce(rank, rings) }
		}, ringReach},
		{config.Tree, trunkPool, w.trees, func(c *cluster, _ int) builder {
			trees := c.trees(w.trees)
			return func(rank int) *plan.Plan { return tree.Channels(rank, trees) }
		}, treeReach},
		{config.Ring, layeredPool, 1, func(c *cluster, _ int) builder { return c.hierarchical(w.shards, ring.Hierarchical) }, hierRingReach},
		{config.Tree, layeredPool, 1, func(c *cluster, _ int) builder { return c.hierarchical(w.shards, tree.Hierarchical) }, treeReach},
	}
}

// trunkForms returns the chains and the trees of a Broadcast or a Reduce.
func trunkForms(kind plan.Collective, w widths) []algorithm {
	return []algorithm{
		{config.Ring, trunkPool, w.rings, func(c *cluster, root int) builder {
			rings := c.rings(w.rings)
			return func(rank int) *plan.Plan { return ring.Chains(kind, rank, root, rings) }
		}, chainReach},
		{config.Tree, trunkPool, w.trees, func(c *cluster, root int) builder {
			trees := c.trees(w.trees)
			return func(rank int) *plan.Plan { return tree.Rooted(kind, rank, root, trees) }
		}, treeReach},
	}
}

// forms returns all of a collective's algorithms. Of two that cost the same, the first is chosen.
func forms(kind plan.Collective, w widths) []algorithm {
	parts := direct(config.Direct, func(rank, size, root int) *plan.Plan { return plan.Parts(kind, rank, size, root) })
	switch kind {
	case plan.AllReduce:
		return allReduceForms(w)
	case plan.Broadcast:
		return append([]algorithm{
			direct(config.OneShot, plan.Pull), direct(config.OneShot, plan.Push),
			direct(config.TwoShot, plan.AmongOthers.Broadcast), direct(config.TwoShot, plan.AmongAll.Broadcast),
		}, trunkForms(kind, w)...)
	case plan.ReduceTo:
		return append([]algorithm{
			direct(config.OneShot, plan.Collect),
			direct(config.TwoShot, plan.AmongOthers.Reduce), direct(config.TwoShot, plan.AmongAll.Reduce),
		}, trunkForms(kind, w)...)
	case plan.AllGather, plan.ReduceScatter:
		// A part is one block, and so belongs to one channel.
		return []algorithm{parts, {config.Ring, trunkPool, 1, func(c *cluster, _ int) builder {
			first := c.rings(1)[0]
			return func(rank int) *plan.Plan { return ring.Lap(kind, rank, first) }
		}, lapReach}}
	}
	return []algorithm{parts}
}

// inOrder is the chain that stands in for all rings and trees in a reproducible job.
func inOrder(kind plan.Collective) algorithm {
	return algorithm{config.Ring | config.Tree, trunkPool, 1, func(c *cluster, root int) builder {
		return func(rank int) *plan.Plan { return plan.InOrder(kind, rank, c.size, root) }
	}, func(c *cluster) reach {
		r := chainReach(c)
		if kind != plan.ReduceTo {
			r.hops, r.remoteHops = 2*r.hops, 2*r.remoteHops
		}
		if kind == plan.ReduceScatter {
			r.parts = c.size
		}
		return r
	}}
}

// algorithms returns the forms of a collective that the job may use.
func (j *Job) algorithms(kind plan.Collective, w widths) []algorithm {
	all, ordered := forms(kind, w), j.Reproducible && kind.Reduces()
	if ordered {
		all = append(slices.DeleteFunc(all, func(a algorithm) bool { return !a.direct() }), inOrder(kind))
	}
	// Each rule gives way if it would leave nothing.
	prefer := func(wanted func(algorithm) bool) {
		if slices.ContainsFunc(all, wanted) {
			all = slices.DeleteFunc(all, func(a algorithm) bool { return !wanted(a) })
		}
	}
	size, networked := j.Size(), len(j.Hosts) > 1
	if int(kind) < len(j.Algorithms) {
		prefer(func(a algorithm) bool { return a.id&j.Algorithms[kind] != 0 })
	}
	if size > directOnOneHost || size > directAcrossHosts && networked {
		prefer(func(a algorithm) bool { return !a.direct() })
	} else if ordered {
		prefer(algorithm.direct)
	}
	if networked && j.onlyLayered && kind == plan.AllReduce {
		prefer(func(a algorithm) bool { return a.pool != trunkPool })
	} else if !networked || j.onlyFlat || w.seats == 1 || w.seats > directOnOneHost {
		prefer(func(a algorithm) bool { return a.pool != layeredPool })
	}
	if kind == plan.AllReduce && j.mayJoin(w) { // it serves few calls, so it must never be all that a rule leaves
		all = append(all, hierDirect(w))
	}
	return all
}
