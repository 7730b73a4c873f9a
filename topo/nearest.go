package topo

import (
	"cmp"
	"slices"
)

// grade orders NICs by kind. A job uses one kind only, and the speed that a
// bridge or a tunnel claims says nothing of the wire behind it.
func (n *NIC) grade() int {
	switch {
	case n.RDMA:
		return 2
	case n.PCIe != nil:
		return 1
	}
	return 0
}

// BestNICs returns the NICs that tie for best from a node of the PCIe tree. RDMA
// ports beat interfaces, and physical interfaces beat virtual ones; then the
// wider path wins, and then the nearer.
func (m *Machine) BestNICs(from *Node) []*NIC {
	var best []*NIC
	var bestPath Path
	for _, nic := range m.NICs {
		p, order := m.Route(from, nic.Node), 1
		if len(best) > 0 {
			order = cmp.Or(nic.grade()-best[0].grade(), cmp.Compare(p.GBps, bestPath.GBps), int(bestPath.Type-p.Type))
		}
		if order > 0 {
			best, bestPath = best[:0], p
		}
		if order >= 0 {
			best = append(best, nic)
		}
	}
	return best
}

// NearestNICs returns a GPU's share of its [Machine.BestNICs]. GPUs with the same
// best NICs divide them evenly, and share one only if there are too few. It is
// empty only if the machine has no NIC.
func (m *Machine) NearestNICs(g *GPU) []*NIC { return m.nearest()[g.Index] }

func (m *Machine) shareNICs() [][]*NIC {
	best := make([][]*NIC, len(m.GPUs))
	for i, g := range m.GPUs {
		best[i] = m.BestNICs(g.Node)
	}
	shares := make([][]*NIC, len(m.GPUs))
	for i, nics := range best {
		place, rivals := 0, 0
		for j, other := range best {
			if j == i {
				place = rivals
			}
			if slices.Equal(other, nics) {
				rivals++
			}
		}
		shares[i] = Share(nics, place, rivals)
	}
	return shares
}

// Share divides NICs evenly among rivals, and returns those of the one in the given
// place. Rivals share a NIC only if there are too few.
func Share(nics []*NIC, place, rivals int) []*NIC {
	if len(nics) == 0 {
		return nil
	}
	start := place * len(nics) / rivals
	end := max(start+1, (place+1)*len(nics)/rivals)
	return nics[start:end:end]
}
