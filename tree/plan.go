package tree

import (
	"slices"

	"github.com/goccl/goccl/plan"
)

// AllReduce returns a rank's share of the all-reduce over a double binary tree
// across hosts, with a chain inside each host. hosts[t][h] lists the ranks of
// host h in their order in tree t; the first talks to the network. Each tree
// reduces half of the buffer towards its root and spreads the result back.
//
// It returns nil if a host is empty or a tree lacks the rank.
func AllReduce(rank int, hosts [2][][]int) *plan.Plan {
	return Channels(rank, [][2][][]int{hosts})
}

// Channels is [AllReduce] over several double trees, each a channel with an
// equal part of the buffer. Trees whose chains start at different ranks use
// different NICs.
func Channels(rank int, doubles [][2][][]int) *plan.Plan {
	const name = "Tree"
	if len(doubles) == 0 {
		return nil
	}
	p := &plan.Plan{Name: name, Blocks: 2 * len(doubles)}
	for i, hosts := range doubles {
		table, height := timetable(rank, hosts, 2*i)
		if table == nil {
			return nil
		}
		p.Channels = append(p.Channels, table.Channel())
		p.Hops = max(p.Hops, 2*height)
	}
	if p.Hops == 0 {
		return plan.Alone(name)
	}
	return p
}

// timetable moves every chunk one level per tick, up and then down, and starts
// a chunk on each tree every tick. An ordered pair of ranks is at most one edge
// of each tree, so it carries at most two messages a tick, the first tree's
// first. It also returns the height of the taller tree.
func timetable(rank int, hosts [2][][]int, firstBlock int) (table *plan.Timetable, height int) {
	table = &plan.Timetable{Period: 1}
	for t, chains := range hosts {
		tree := chained{Double(len(chains))[t], chains}
		at, ok := tree.locate(rank)
		if !ok {
			return nil, 0
		}
		top := tree.height(func(host int) int { return len(chains[host]) - 1 })
		height = max(height, top)
		block, children := firstBlock+t, tree.children(at)
		depth := tree.Depth(at.host) + at.link
		if depth == 0 {
			table.Add(top, 2*t, plan.Finish(block, children, children))
			continue
		}
		parent := tree.parent(at)
		table.Add(top-depth, 2*t, plan.Fold(block, children, parent))
		table.Add(top+depth, 2*t+1, plan.Spread(block, parent, children))
	}
	return table, height
}

// height returns the greatest depth of the tree if below(h) further levels hang
// from each host h.
func (b Binary) height(below func(host int) int) int {
	height := 0
	for host := range b.hosts {
		height = max(height, b.Depth(host)+below(host))
	}
	return height
}

// chained is a tree of ranks: the heads of the chains form the binary tree.
type chained struct {
	Binary
	chains [][]int
}

// place is a position in a host's chain.
type place struct{ host, link int }

// locate finds a rank. It fails if the rank is missing or any chain is empty.
func (c chained) locate(rank int) (at place, ok bool) {
	for host, chain := range c.chains {
		if len(chain) == 0 {
			return place{}, false
		}
		if link := slices.Index(chain, rank); link >= 0 {
			at, ok = place{host, link}, true
		}
	}
	return at, ok
}

func (c chained) parent(at place) int {
	if at.link > 0 {
		return c.chains[at.host][at.link-1]
	}
	return c.chains[c.Parent(at.host)][0]
}

func (c chained) children(at place) plan.Fan {
	var fan plan.Fan
	if chain, next := c.chains[at.host], at.link+1; next < len(chain) {
		fan.Add(chain[next], next == len(chain)-1)
	}
	if at.link == 0 {
		for _, host := range c.Children(at.host) {
			fan.Add(c.chains[host][0], len(c.chains[host]) == 1 && len(c.Children(host)) == 0)
		}
	}
	return fan
}
