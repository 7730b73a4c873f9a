package main

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/goccl/goccl/internal/printable"
	"github.com/goccl/goccl/topo"
)

// The picture has the PCIe tree from left to right, a row for each device, and
// then the NVSwitch or the NVLink mesh. Places are fixed here, in inches, because
// Graphviz's own layouts tangle a tree that has a mesh among its leaves.
const (
	columnWidth = 2.7
	rowHeight   = 0.56
	boxWidth    = 2.1

	limitColour  = "#d62728"
	nvlinkColour = "#4c8c2b"
	plainColour  = "#777777"
)

var fills = map[topo.NodeKind]string{
	topo.NUMAKind: "#dbe7f5", topo.SwitchKind: "#eeeeee", topo.GPUKind: "#d9efc8",
	topo.NVSwitchKind: "#b5dd97", topo.CardKind: "#fde6c4", topo.PortKind: "#fff6e6",
}

var dotEscapes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "&", "&amp;")

// dotLabel quotes lines, each of which ends in the escape that aligns it.
func dotLabel(end string, lines ...string) string {
	var b strings.Builder
	for _, line := range lines {
		b.WriteString(dotEscapes.Replace(printable.Text(line)) + end)
	}
	return `"` + b.String() + `"`
}

type drawing struct {
	strings.Builder
	*topoReport
	leafColumn int
	rows       float64 // used so far
}

func (r *topoReport) dot() string {
	d := &drawing{topoReport: r}
	for _, node := range r.machine.NUMANodes {
		d.leafColumn = max(d.leafColumn, branchDepth(node.Node))
	}
	fmt.Fprintf(d, "graph topology {\n  layout=neato; outputorder=edgesfirst; pad=0.3; fontname=Helvetica; fontsize=12; labeljust=l\n")
	fmt.Fprintf(d, "  label=%s\n", dotLabel(`\l`, r.caption()...))
	fmt.Fprintf(d, "  node [shape=box, style=\"filled,rounded\", fontname=Helvetica, fontsize=10, width=%v, height=0.44, color=%q]\n", boxWidth, plainColour)
	fmt.Fprintf(d, "  edge [fontname=Helvetica, fontsize=10]\n")
	for _, node := range r.machine.NUMANodes {
		d.branch(node.Node, 0)
		d.rows += 0.4
	}
	d.crossLinks()
	d.mesh()
	return d.String() + "}\n"
}

func (r *topoReport) caption() []string {
	const mostRings, width = 8, 130
	lines := []string{" ", r.title()}
	if r.Algorithm == "" {
		return lines
	}
	lines = append(lines, r.ringSummary())
	for _, ring := range r.Rings[:min(len(r.Rings), mostRings)] {
		lines = append(lines, "    "+ring.String())
	}
	if more := len(r.Rings) - mostRings; more > 0 {
		lines = append(lines, fmt.Sprintf("    and %d more", more))
	}
	prediction := r.prediction()
	if r.TCPBusGBps > 0 {
		prediction += " over RDMA, " + number(r.TCPBusGBps) + " GB/s over TCP"
	}
	lines = append(lines, prediction, "Limit (red):")
	for word := range strings.FieldsSeq(r.Limit) {
		if len(lines[len(lines)-1])+len(word) > width {
			lines = append(lines, "   ")
		}
		lines[len(lines)-1] += " " + word
	}
	return lines
}

// branchDepth counts columns. A card's ports are drawn in its box.
func branchDepth(n *topo.Node) int {
	depth := 0
	for _, child := range n.Children {
		if n.Kind != topo.CardKind {
			depth = max(depth, 1+branchDepth(child))
		}
	}
	return depth
}

func (d *drawing) box(id string, kind topo.NodeKind, x, row float64, more string, lines ...string) {
	fmt.Fprintf(d, "  %s [label=%s, fillcolor=%q, pos=\"%.2f,%.2f!\"%s]\n", id, dotLabel(`\n`, lines...), fills[kind], x, -row*rowHeight, more)
}

func nodeID(n *topo.Node) string { return fmt.Sprint("n", n.ID()) }

func (d *drawing) edge(from, to string, l *topo.Link, more string) {
	colour := plainColour
	if slices.Contains(d.limits, l) {
		colour = limitColour
	} else if l.Kind == topo.NVLink {
		colour = nvlinkColour
	}
	fmt.Fprintf(d, "  %s -- %s [color=%q, penwidth=%.1f, tooltip=%s%s]\n", from, to, colour,
		min(5, max(0.8, l.GBps/14)), dotLabel("", l.Spec()), more)
}

// branch draws a subtree and returns the row of its root.
func (d *drawing) branch(n *topo.Node, column int) (row float64) {
	lines, more := []string{n.String()}, ""
	children, hidden := shownChildren(d.machine, n)
	if n.Kind == topo.CardKind {
		lines, children = nil, nil
		for _, port := range n.Children {
			if lines = append(lines, fmt.Sprintf("%v, %s Gb/s", port, number(8*port.Uplink.GBps))); slices.Contains(d.limits, port.Uplink) {
				more = fmt.Sprintf(", color=%q, penwidth=2", limitColour)
			}
		}
	}
	if n.Uplink != nil {
		lines = append(lines, strings.Replace(n.Uplink.Spec(), " (assumed)", "?", 1))
	} else if cpus := n.NUMA().CPUs; len(cpus) > 0 && len(spans(cpus)) < 24 {
		lines = append(lines, "CPUs "+spans(cpus))
	}
	if hidden > 0 {
		lines = append(lines, plural(hidden, "more virtual interface"))
	}
	if len(children) == 0 {
		height := max(1, 0.2+0.32*float64(len(lines)))
		if row, d.rows = d.rows+height/2, d.rows+height; n.Kind != topo.NUMAKind {
			column = d.leafColumn
		}
	}
	for _, child := range children {
		row += d.branch(child, column+1) / float64(len(children))
		d.edge(nodeID(n)+":e", nodeID(child)+":w", child.Uplink, "")
	}
	d.box(nodeID(n), n.Kind, float64(column)*columnWidth, row, more, lines...)
	return row
}

func inMesh(l *topo.Link) bool { return l.A.Kind == topo.GPUKind && l.B.Kind == topo.GPUKind }

// crossLinks draws what lies outside both the tree and the mesh.
func (d *drawing) crossLinks() {
	labelled, hasSwitch := false, false
	for _, l := range d.machine.Links {
		switch {
		case l == l.A.Uplink || inMesh(l):
		case l.B.Kind == topo.NVSwitchKind:
			if d.edge(nodeID(l.A)+":e", nodeID(l.B), l, ""); !hasSwitch {
				x := float64(d.leafColumn)*columnWidth + boxWidth + max(1, d.rows/8)
				d.box(nodeID(l.B), l.B.Kind, x, d.rows/2, ", height=0.9", "NVSwitch", l.Spec())
			}
			hasSwitch = true
		case l.Kind == topo.Interconnect && !labelled:
			d.edge(nodeID(l.A), nodeID(l.B), l, ", label="+dotLabel("", number(l.GBps)+" GB/s "))
			labelled = true
		default:
			d.edge(nodeID(l.A), nodeID(l.B), l, "")
		}
	}
}

// mesh draws the GPUs again, on a circle, if NVLinks join them directly.
func (d *drawing) mesh() {
	m, legend := d.machine, []string{}
	for _, l := range m.Links {
		if inMesh(l) {
			d.edge("mesh_"+nodeID(l.A), "mesh_"+nodeID(l.B), l, "")
			legend = append(legend, l.Spec())
		}
	}
	if len(legend) == 0 {
		return
	}
	radius := max(1, 0.22*float64(len(m.GPUs)))
	x := float64(d.leafColumn)*columnWidth + boxWidth + radius
	for i, g := range m.GPUs {
		sin, cos := math.Sincos(2 * math.Pi * (float64(i) + 0.5) / float64(len(m.GPUs)))
		d.box("mesh_"+nodeID(g.Node), g.Kind, x+radius*sin, d.rows/2-radius*cos/rowHeight, ", width=0.65, height=0.35", g.String())
	}
	slices.Sort(legend)
	d.box("legend", topo.GPUKind, x, d.rows/2+(radius+0.6)/rowHeight, ", shape=plaintext, style=\"\"", slices.Compact(legend)...)
}
