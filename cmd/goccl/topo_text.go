package main

import (
	"fmt"
	"math/bits"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/goccl/goccl/internal/planner"
	"github.com/goccl/goccl/internal/printable"
	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/tree"
)

// page is text for a terminal. Only its own layout holds control characters.
type page struct{ strings.Builder }

func (p *page) line(text string) { p.WriteString(printable.Text(text) + "\n") }

func (p *page) heading(text string) {
	p.line("")
	p.line(text)
}

func (p *page) table(rows [][]string) {
	w := tabwriter.NewWriter(p, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for i := range row {
			row[i] = printable.Text(row[i])
		}
		fmt.Fprintln(w, "  "+strings.Join(row, "\t"))
	}
	_ = w.Flush() // a Builder cannot fail
}

func plural(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

func number(x float64) string { return strconv.FormatFloat(significant(x), 'f', -1, 64) }

func byteSize(n int) string {
	unit := min(3, bits.TrailingZeros(uint(n))/10)
	return fmt.Sprint(n>>(10*unit), " ", []string{"B", "KiB", "MiB", "GiB"}[unit])
}

// spans writes ascending numbers as 0-3,8.
func spans(numbers []int) string {
	var parts []string
	for i := 0; i < len(numbers); i++ {
		first := i
		for i+1 < len(numbers) && numbers[i+1] == numbers[i]+1 {
			i++
		}
		if parts = append(parts, strconv.Itoa(numbers[first])); i > first {
			parts[len(parts)-1] += "-" + strconv.Itoa(numbers[i])
		}
	}
	return strings.Join(parts, ",")
}

func arrows(devs []int) string {
	return strings.Join(strings.Fields(strings.Trim(fmt.Sprint(devs), "[]")), " → ")
}

func (r *topoReport) title() string {
	m := r.machine
	return fmt.Sprintf("%s: %s with %s, %s and %s", r.Source, plural(r.Nodes, "host"),
		plural(len(m.GPUs), "GPU"), plural(len(m.NICs), "network port"), plural(len(m.NUMANodes), "NUMA node"))
}

func (r *topoReport) text() string {
	p := new(page)
	p.line(r.title())
	p.heading("Hardware")
	for _, node := range r.machine.NUMANodes {
		writeBranch(p, r.machine, node.Node, "  ", "  ")
	}
	switch r.writeMatrix(p); {
	case len(r.GPUs) == 0:
		p.heading("There is no GPU, so there are no rings to pack and nothing to predict.")
	case r.Algorithm == "":
		p.heading("One GPU has no link to cross, so there is nothing to predict. Try --nodes 2.")
	default:
		r.writeRings(p)
		r.writeTrees(p)
		r.writePredictions(p)
	}
	if len(r.Notes) > 0 {
		p.heading("Notes")
	}
	for _, note := range r.Notes {
		p.line("  " + note)
	}
	return p.String()
}

// shownChildren returns a node's children, less the virtual interfaces after the
// first few, and the number left out.
func shownChildren(m *topo.Machine, n *topo.Node) (children []*topo.Node, hidden int) {
	const mostVirtual = 3
	virtual := 0
	for _, child := range n.Children {
		if n.Kind == topo.NUMAKind && slices.ContainsFunc(m.NICs, func(nic *topo.NIC) bool { return nic.Node == child && !nic.RDMA }) {
			if virtual++; virtual > mostVirtual {
				continue
			}
		}
		children = append(children, child)
	}
	return children, len(n.Children) - len(children)
}

func writeBranch(p *page, m *topo.Machine, n *topo.Node, lead, indent string) {
	p.line(lead + describeNode(n))
	children, hidden := shownChildren(m, n)
	for i, child := range children {
		if i < len(children)-1 || hidden > 0 {
			writeBranch(p, m, child, indent+"├─ ", indent+"│  ")
		} else {
			writeBranch(p, m, child, indent+"└─ ", indent+"   ")
		}
	}
	if hidden > 0 {
		p.line(indent + "└─ " + plural(hidden, "more virtual interface"))
	}
}

func describeNode(n *topo.Node) string {
	text := n.String()
	switch {
	case n.Kind == topo.NUMAKind && len(n.NUMA().CPUs) > 0:
		text += "  CPUs " + spans(n.NUMA().CPUs)
	case n.Kind == topo.GPUKind || n.Kind == topo.CardKind:
		text += " at " + n.BusID
	}
	if n.Uplink != nil {
		text += "  [" + n.Uplink.Spec() + "]"
	}
	// Links outside the tree, with those of one kind together.
	var specs []string
	ends := map[string][]string{}
	for _, l := range n.Links {
		if l != n.Uplink && l != l.Other(n).Uplink {
			if ends[l.Spec()] == nil {
				specs = append(specs, l.Spec())
			}
			ends[l.Spec()] = append(ends[l.Spec()], l.Other(n).String())
		}
	}
	for _, spec := range specs {
		text += fmt.Sprintf("  [%s to %s]", spec, strings.Join(ends[spec], ", "))
	}
	return text
}

// writeMatrix lists the NICs that some GPU would use or, without GPUs, the best.
func (r *topoReport) writeMatrix(p *page) {
	m := r.machine
	var nodes []*topo.Node
	var nics []*topo.NIC
	header := []string{""}
	for _, g := range m.GPUs {
		nodes, header, nics = append(nodes, g.Node), append(header, fmt.Sprint("GPU", g.Dev)), append(nics, m.NearestNICs(g)...)
	}
	for _, node := range m.NUMANodes {
		nics = append(nics, m.BestNICs(node.Node)...)
	}
	for _, nic := range m.NICs {
		if slices.Contains(nics, nic) {
			nodes, header = append(nodes, nic.Node), append(header, nic.String())
		}
	}
	if len(nodes) == 0 {
		return
	}
	rows := [][]string{append(header, "NUMA")}
	for i, from := range nodes {
		row := []string{header[i+1]}
		for j, to := range nodes {
			switch {
			case i == j:
				row = append(row, "X")
			case max(i, j) < len(m.GPUs):
				row = append(row, pathCell(m.GPUPath(m.GPUs[i], m.GPUs[j])))
			default:
				row = append(row, m.Route(from, to).Type.String())
			}
		}
		rows = append(rows, append(row, strconv.Itoa(from.NUMA().Number)))
	}
	p.heading("Paths")
	p.table(rows)
	p.line("  NV#: # NVLinks. PIX: one PCIe switch. PXB: several. PHB: a CPU. SYS: between NUMA nodes.")
}

func pathCell(path topo.Path) string {
	if path.Type == topo.NVL && path.Direct {
		return fmt.Sprint("NV", path.Bottleneck.Width)
	}
	return path.Type.String()
}

func (r *topoReport) ringSummary() string {
	return fmt.Sprintf("%s of %s GB/s = %s GB/s; the links allow at most %s GB/s",
		plural(len(r.Rings), "ring"), number(r.Rings[0].GBps), number(r.RingsGBps), number(r.BoundGBps))
}

func (ring reportRing) String() string {
	if ring.In == "" {
		return arrows(append(slices.Clone(ring.GPUs), ring.GPUs[0]))
	}
	return ring.In + " → " + arrows(ring.GPUs) + " → " + ring.Out
}

func (r *topoReport) writeRings(p *page) {
	p.heading("Rings: " + r.ringSummary())
	for _, ring := range r.Rings {
		p.line("  " + ring.String())
	}
}

func (r *topoReport) writeTrees(p *page) {
	const mostListed = 16
	members, label := r.Nodes, func(i int) int { return i }
	switch {
	case r.Nodes > 1:
		p.heading("Trees: a double binary tree of hosts, with a chain in each from a GPU nearest a NIC")
	case len(r.Chains) > 0:
		p.heading("Trees: a chain along each ring")
	default:
		p.heading("Trees: a double binary tree of GPUs")
		members, label = len(r.GPUs), func(i int) int { return r.GPUs[i].Dev }
	}
	for i, t := range tree.Double(members) {
		if members > mostListed {
			p.line(fmt.Sprintf("  tree %d: root %d, %d levels below it", i, label(t.Root()), bits.Len(uint(members-1))))
		} else if members > 1 {
			p.line(fmt.Sprintf("  tree %d: %s", i, nested(t, t.Root(), label)))
		}
	}
	for _, chain := range r.Chains {
		p.line("  chain: " + arrows(chain))
	}
}

// nested writes a subtree as its root, then its children in brackets.
func nested(t tree.Binary, root int, label func(int) int) string {
	var children []string
	for _, child := range t.Children(root) {
		children = append(children, nested(t, child, label))
	}
	if children == nil {
		return strconv.Itoa(label(root))
	}
	return fmt.Sprintf("%d(%s)", label(root), strings.Join(children, " "))
}

func (r *topoReport) prediction() string {
	return fmt.Sprintf("Predicted bus bandwidth: %s GB/s with %s at %s", number(r.BusGBps), r.Algorithm, byteSize(planner.LargeBytes))
}

func (r *topoReport) writePredictions(p *page) {
	p.heading("Predicted algorithm by size (AllReduce of float32; figures for the last size of each row)")
	rows, first := [][]string{{"sizes", "algorithm", "protocol", "chunk", "time (µs)", "bus GB/s"}}, 0
	for i, price := range r.BySize {
		if next := i + 1; next == len(r.BySize) || r.BySize[next].Algorithm != price.Algorithm || r.BySize[next].Protocol != price.Protocol {
			sizes := slices.Compact([]string{byteSize(r.BySize[first].Bytes), byteSize(price.Bytes)})
			rows, first = append(rows, []string{
				strings.Join(sizes, " to "), price.Algorithm, price.Protocol, byteSize(price.ChunkBytes), number(price.Micros), number(price.BusGBps),
			}), next
		}
	}
	p.table(rows)

	p.heading(r.prediction())
	var others []string
	for _, price := range r.ByAlgorithm {
		others = append(others, price.Algorithm+" "+number(price.BusGBps))
	}
	p.line("  By algorithm: " + strings.Join(others, ", "))
	switch far := r.BusGBps < 0.75*r.RingsGBps; {
	case r.BusGBps > r.BoundGBps:
		p.line("  That is above the rings' bound because " + r.Algorithm + " sends less than a ring over the limiting links.")
	case far && r.Nodes > 1 && r.TCPBusGBps == 0:
		p.line("  That is well below the rings' rate because, without RDMA, a core must move each rank's data through sockets.")
	case far:
		p.line("  That is well below the rings' rate because a kernel's few thread blocks, the latency of each step, or the settings leave the links idle.")
	}
	if r.TCPBusGBps > 0 {
		p.line("  That assumes RDMA. Hosts that cannot use it fall back to TCP, for which the prediction is " + number(r.TCPBusGBps) + " GB/s.")
	}
	p.line("Limit: " + r.Limit)
}
