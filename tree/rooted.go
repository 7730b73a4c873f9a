package tree

import (
	"slices"

	"github.com/goccl/goccl/plan"
)

// Rooted returns a rank's share of a Broadcast or a Reduce over the trees of
// [Channels]. Each keeps its edges and is hung from the root, so no root needs
// a link that the all-reduce does not have.
//
// It returns nil for another collective, if there is no tree, if a host is empty
// or if a tree lacks the rank or the root.
func Rooted(c plan.Collective, rank, root int, doubles [][2][][]int) *plan.Plan {
	const name = "Tree"
	if len(doubles) == 0 || c != plan.Broadcast && c != plan.ReduceTo {
		return nil
	}
	p := &plan.Plan{Name: name, Blocks: 2 * len(doubles)}
	for i, hosts := range doubles {
		// As in the all-reduce, a chunk moves one level a tick.
		table := plan.Timetable{Period: 1}
		for t, chains := range hosts {
			limb, height, ok := chained{Double(len(chains))[t], chains}.hang(rank, root)
			if !ok {
				return nil
			}
			tick := limb.Depth
			if c == plan.ReduceTo {
				tick = height - limb.Depth
			}
			table.Add(tick, t, limb.Step(c, 2*i+t))
			p.Hops = max(p.Hops, height)
		}
		p.Channels = append(p.Channels, table.Channel())
	}
	if p.Hops == 0 {
		return plan.Alone(name)
	}
	return p
}

// hang returns a rank's place in the tree when it hangs from root, and its height then.
func (c chained) hang(rank, root int) (limb plan.Limb, height int, ok bool) {
	top, ok := c.locate(root)
	if !ok {
		return limb, 0, false
	}
	type visit struct {
		at, from place
		depth    int
	}
	ok = false
	for stack := []visit{{top, top, 0}}; len(stack) > 0; {
		v := stack[len(stack)-1]
		stack, height = stack[:len(stack)-1], max(height, v.depth)
		here := c.rank(v.at) == rank
		if here {
			limb.Depth, limb.Parent, ok = v.depth, c.rank(v.from), true
		}
		for _, child := range c.beyond(v.at, v.from) {
			if stack = append(stack, visit{child, v.at, v.depth + 1}); here {
				limb.Children.Add(c.rank(child), len(c.beyond(child, v.at)) == 0)
			}
		}
	}
	return limb, height, ok
}

func (c chained) rank(at place) int { return c.chains[at.host][at.link] }

// beyond returns a place's neighbours, except from.
func (c chained) beyond(at, from place) []place {
	var near []place
	if at.link+1 < len(c.chains[at.host]) {
		near = append(near, place{at.host, at.link + 1})
	}
	if at.link > 0 {
		near = append(near, place{at.host, at.link - 1})
	} else {
		for _, host := range append(c.Children(at.host), c.Parent(at.host)) {
			if host != NoParent {
				near = append(near, place{host, 0})
			}
		}
	}
	return slices.DeleteFunc(near, func(p place) bool { return p == from })
}
