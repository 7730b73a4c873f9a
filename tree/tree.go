// Package tree builds double binary trees across hosts and their plans. It
// does no I/O.
//
// A single binary tree leaves its leaves, half of the hosts, with a third of
// the traffic of the others. Two trees, in which the inner hosts of one are
// the leaves of the other, each carry half of the buffer and load all hosts
// alike (Sanders, Speck and Träff, "Two-tree algorithms for full bandwidth
// broadcast, reduction and scan", 2009). For six hosts:
//
//	0───────┐            ┌───────5
//	    ┌───4─┐        ┌─1───┐
//	  ┌─2─┐   5        0   ┌─3─┐
//	  1   3                2   4
//
// In the first tree a host's height is its lowest set bit. The second is the
// first mirrored or, for an odd number of hosts, shifted by one; then host 0
// is the one host that has children in both.
package tree

import (
	"math/bits"
	"slices"
)

// NoParent is the parent of a root.
const NoParent = -1

// Binary is one of the two trees over the hosts 0 to n-1.
type Binary struct {
	hosts  int
	second bool
}

// Double returns the two trees over a positive number of hosts.
func Double(hosts int) [2]Binary {
	return [2]Binary{{hosts, false}, {hosts, true}}
}

// Root returns the host that has no parent.
func (b Binary) Root() int { return b.host(0) }

// Parent returns a host's parent, or [NoParent].
func (b Binary) Parent(host int) int {
	node := b.node(host)
	if node == 0 {
		return NoParent
	}
	bit := node & -node
	if parent := node&^bit | bit<<1; parent < b.hosts {
		return b.host(parent)
	}
	return b.host(node &^ bit)
}

// Children returns a host's children, at most two, sorted.
func (b Binary) Children(host int) []int {
	var children []int
	node := b.node(host)
	// The right child lies the largest power of two ahead that stays within
	// both the hosts and the node's own subtree.
	reach := b.hosts - 1 - node
	if node > 0 {
		half := (node & -node) / 2
		reach = min(reach, half)
		if half > 0 {
			children = append(children, b.host(node-half))
		}
	}
	if reach > 0 {
		children = append(children, b.host(node+1<<(bits.Len(uint(reach))-1)))
	}
	slices.Sort(children)
	return children
}

// Depth returns the number of edges between a host and the root.
func (b Binary) Depth(host int) int {
	depth := 0
	for host = b.Parent(host); host != NoParent; host = b.Parent(host) {
		depth++
	}
	return depth
}

// node returns the host of the first tree whose place a host takes.
func (b Binary) node(host int) int { return b.relabel(host, b.hosts-1) }

// host is the inverse of node.
func (b Binary) host(node int) int { return b.relabel(node, 1) }

func (b Binary) relabel(i, shift int) int {
	switch {
	case !b.second:
		return i
	case b.hosts%2 == 0:
		return b.hosts - 1 - i
	}
	return (i + shift) % b.hosts
}
