package topo

import (
	"slices"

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
func (m *Machine) Graph() Graph { return m.graph }

type machineGraph struct {
	nodes []graph.Node
	peers [][]graph.Node     // by node id, in the order of its Links
	links map[[2]int64]*Link // the fastest, by its ends in either order
}

func newGraph(nodes []*Node) machineGraph {
	g := machineGraph{peers: make([][]graph.Node, len(nodes)), links: map[[2]int64]*Link{}}
	for _, n := range nodes {
		g.nodes = append(g.nodes, n)
		for _, l := range n.Links {
			if peer := l.Other(n); g.fastest(n.ID(), peer.ID()) == nil {
				g.links[[2]int64{n.ID(), peer.ID()}] = l
				g.peers[n.id] = append(g.peers[n.id], peer)
			}
		}
	}
	return g
}

func (g machineGraph) fastest(x, y int64) *Link { return g.links[[2]int64{x, y}] }

func (g machineGraph) Node(id int64) graph.Node {
	if id < 0 || id >= int64(len(g.nodes)) {
		return nil
	}
	return g.nodes[id]
}

func (g machineGraph) Nodes() graph.Nodes { return iterate(g.nodes) }

func (g machineGraph) From(id int64) graph.Nodes {
	if g.Node(id) == nil {
		return graph.Empty
	}
	return iterate(g.peers[id])
}

// iterate copies, because gonum's algorithms may take the slice and sort it.
func iterate(nodes []graph.Node) graph.Nodes { return iterator.NewOrderedNodes(slices.Clone(nodes)) }

func (g machineGraph) WeightedEdge(x, y int64) graph.WeightedEdge {
	if l := g.fastest(x, y); l != nil {
		return simple.WeightedEdge{F: g.nodes[x], T: g.nodes[y], W: l.GBps}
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
