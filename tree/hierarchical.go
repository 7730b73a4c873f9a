package tree

import "github.com/goccl/goccl/plan"

// Hierarchical returns a rank's share of the hierarchical all-reduce (see
// [plan.Hierarchy.Compose]) in which the owners of each shard form a double
// binary tree. A host sends at most twice the buffer, in a number of hops that
// grows with the logarithm of the number of hosts.
//
// It returns nil if the hierarchy lacks the rank.
func Hierarchical(rank int, h *plan.Hierarchy) *plan.Plan {
	singles := make([][]int, h.Hosts())
	for host := range singles {
		singles[host] = []int{host}
	}
	across := plan.Across{
		Name: "HierTree", Blocks: 2,
		Timetable: func(host int) *plan.Timetable {
			table, _ := timetable(host, [2][][]int{singles, singles}, 0)
			return table
		},
	}
	for _, tree := range Double(h.Hosts()) {
		across.Hops = max(across.Hops, 2*tree.height(h.LocalHops))
		for host := range singles {
			if parent := tree.Parent(host); parent != NoParent {
				across.Links = append(across.Links, [2]int{host, parent})
			}
		}
	}
	return h.Compose(rank, across)
}
