package topo

import (
	"fmt"
	"slices"
	"strings"
)

// Outline returns a text that is equal for machines that are wired alike. It
// leaves out what differs between the hosts of one cluster: names, addresses,
// and virtual interfaces where there is a real NIC.
func (m *Machine) Outline() string {
	var b strings.Builder
	hasReal := slices.ContainsFunc(m.NICs, func(n *NIC) bool { return n.grade() > 0 })
	about, places := map[*Node]string{}, map[*Node]int{}
	for _, g := range m.GPUs {
		about[g.Node] = fmt.Sprint(g.Index, g.GDR, g.P2P)
	}
	for _, n := range m.NICs {
		if n.grade() > 0 || !hasReal {
			about[n.Node] = fmt.Sprint(n.RDMA, n.GDR)
		}
	}
	var walk func(n *Node)
	walk = func(n *Node) {
		if n.Kind == PortKind && about[n] == "" {
			return
		}
		places[n] = len(places) + 1 // 0 is the NVSwitch
		fmt.Fprintln(&b, n.Kind, about[n])
		for _, child := range n.Children {
			walk(child)
		}
	}
	for _, n := range m.NUMANodes {
		fmt.Fprintln(&b, n.Number, n.Vendor)
		walk(n.Node)
	}
	for _, l := range m.Links {
		if places[l.A] > 0 {
			fmt.Fprintln(&b, l.Kind, places[l.A], places[l.B], l.GBps)
		}
	}
	return b.String()
}
