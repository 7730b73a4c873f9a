package ring

import "github.com/goccl/goccl/plan"

// Hierarchical returns a rank's share of the hierarchical all-reduce (see
// [plan.Hierarchy.Compose]) in which the owners of each shard form a ring, in
// the order of their hosts. Each of H hosts sends 2(H-1)/H of the buffer.
//
// It returns nil if the hierarchy lacks the rank.
func Hierarchical(rank int, h *plan.Hierarchy) *plan.Plan {
	n := h.Hosts()
	across := plan.Across{
		Name: "HierRing", Blocks: n,
		Timetable: func(host int) *plan.Timetable { return timetable(Identity(n), host, 0) },
	}
	laps := 2 * (n - 1)
	for host := range n {
		across.Hops = max(across.Hops, h.LocalHops(host)+laps+h.LocalHops((host+laps)%n))
		if n > 1 {
			across.Links = append(across.Links, [2]int{host, (host + 1) % n})
		}
	}
	return h.Compose(rank, across)
}
