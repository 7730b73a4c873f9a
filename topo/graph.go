package topo

import (
	"gonum.org/v1/gonum/graph"
	"gonum.org/v1/gonum/graph/iterator"
	"gonum.org/v1/gonum/graph/simple"
)

// A Graph is a machine for gonum's algorithms. Its nodes are [*Node], in a fixed
// order, and an edge weighs the GB/s of the fastest link between its ends.
type Graph interface {
	graph.Undirected
	graph.WeightedUndirected
}

// Graph returns the machine's nodes and links.
func (m *Machine) Graph() Graph { return machineGraph(m.Nodes) }

type machineGraph []*Node

func (g machineGraph) Node(id int64) graph.Node {
	if id < 0 || id >= int64(len(g)) {
		return nil
	}
	return g[id]
}

func (g machineGraph) Nodes() graph.Nodes {
	nodes := make([]graph.Node, len(g))
	for i, n := range g {
		nodes[i] = n
	}
	return iterator.NewOrderedNodes(nodes)
}

func (g machineGraph) From(id int64) graph.Nodes {
	if g.Node(id) == nil {
		return graph.Empty
	}
	var nodes []graph.Node
	for _, l := range g[id].Links {
		if peer := l.Other(g[id]); g.fastest(id, peer.ID()) == l {
			nodes = append(nodes, peer)
		}
	}
	return iterator.NewOrderedNodes(nodes)
}

func (g machineGraph) fastest(x, y int64) *Link {
	if g.Node(x) == nil || g.Node(y) == nil {
		return nil
	}
	few, many := g[x], g[y]
	if len(few.Links) > len(many.Links) {
		few, many = many, few
	}
	return find(few.Links, func(l *Link) bool { return l.Other(few) == many })
}

func (g machineGraph) WeightedEdge(x, y int64) graph.WeightedEdge {
	if l := g.fastest(x, y); l != nil {
		return simple.WeightedEdge{F: g[x], T: g[y], W: l.GBps}
	}
	return nil
}

func (g machineGraph) Weight(x, y int64) (float64, bool) {
	if l := g.fastest(x, y); l != nil {
		return l.GBps, true
	}
	return 0, x == y
}

func (g machineGraph) WeightedEdgeBetween(x, y int64) graph.WeightedEdge { return g.WeightedEdge(x, y) }
func (g machineGraph) Edge(x, y int64) graph.Edge                        { return g.WeightedEdge(x, y) }
func (g machineGraph) EdgeBetween(x, y int64) graph.Edge                 { return g.WeightedEdge(x, y) }
func (g machineGraph) HasEdgeBetween(x, y int64) bool                    { return g.fastest(x, y) != nil }
