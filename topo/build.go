package topo

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync"
)

// A builder turns an element tree into a graph. The tree is valid, so it cannot fail.
type builder struct {
	*Machine
	source   map[*Node]*element
	switches map[string]*Node // by bus id
	cards    map[card]*Node
	nvswitch *Node
	noted    map[string]bool
}

// A card is known by its place and by its bus id without the function.
type card struct {
	parent *Node
	slot   string
}

// build takes ownership of root.
func build(root *element, opts Options, notes []string) *Machine {
	prune(root)
	numberGPUs(root)
	numberNets(root)
	root.set(completeAttr, "1")
	root.set("version", cmp.Or(root.attrs["version"], "1"))
	m := &Machine{root: root, opts: opts, sourceNotes: notes}
	b := builder{
		Machine: m, source: map[*Node]*element{}, switches: map[string]*Node{},
		cards: map[card]*Node{}, noted: map[string]bool{},
	}
	for _, note := range notes {
		b.note(note)
	}
	for _, cpu := range root.children {
		b.addChildren(b.numaNode(cpu), cpu)
	}
	slices.SortFunc(m.NUMANodes, func(x, y *NUMANode) int { return x.Number - y.Number })
	slices.SortFunc(m.GPUs, func(x, y *GPU) int { return x.Dev - y.Dev })
	for i, g := range m.GPUs {
		g.Index = i
	}
	b.joinNUMANodes()
	b.joinSwitches()
	b.joinGPUs()
	b.noteAssumptions()
	for _, n := range m.Nodes {
		slices.SortStableFunc(n.Links, func(x, y *Link) int { return cmp.Compare(y.GBps, x.GBps) })
		n.arrivals = sync.OnceValue(func() []*Link { return m.explore(n) })
	}
	m.graph = newGraph(m.Nodes)
	m.nearest = sync.OnceValue(m.shareNICs)
	return m
}

func (b *builder) note(text string) {
	if text != "" && !b.noted[text] {
		b.noted[text] = true
		b.Notes = append(b.Notes, text)
	}
}

func (b *builder) node(kind NodeKind, label string, source *element) *Node {
	n := &Node{Kind: kind, id: len(b.Nodes), label: label}
	b.Nodes = append(b.Nodes, n)
	b.source[n] = source
	return n
}

func (b *builder) join(from, to *Node, l Link) *Link {
	l.Index, l.A, l.B = len(b.Links), from, to
	b.Links = append(b.Links, &l)
	from.Links, to.Links = append(from.Links, &l), append(to.Links, &l)
	return &l
}

// hang puts a new node into the PCIe tree.
func (b *builder) hang(n, parent *Node, busID string, uplink Link) *Node {
	n.BusID, n.numa, n.Uplink = busID, parent.numa, b.join(n, parent, uplink)
	parent.Children = append(parent.Children, n)
	return n
}

func (b *builder) numaNode(cpu *element) *Node {
	number := cpu.number("numaid", -1)
	if known := find(b.NUMANodes, func(n *NUMANode) bool { return n.Number == number }); known != nil {
		return known.Node
	}
	n := b.node(NUMAKind, fmt.Sprintf("NUMA node %d", number), cpu)
	n.numa = &NUMANode{Node: n, Number: number, CPUs: maskCPUs(cpu.attrs["affinity"]), Vendor: cpu.attrs["vendor"]}
	b.NUMANodes = append(b.NUMANodes, n.numa)
	return n
}

// addChildren hangs what e holds below parent.
func (b *builder) addChildren(parent *Node, e *element) {
	for _, c := range e.children {
		switch c.name {
		case "pci":
			b.addChildren(b.switchFor(parent, c), c)
		case "gpu":
			b.addGPU(parent, e, c)
		case "nic":
			b.addNIC(parent, e, c)
		}
	}
}

// switchFor returns the node below which the contents of pci go: a new one if
// pci is a switch, else parent.
func (b *builder) switchFor(parent *Node, pci *element) *Node {
	if pci.child("pci") == nil {
		return parent
	}
	busID, n := pci.attrs["busid"], parent
	if !isInnerSwitch(b.source[parent], pci) {
		n = b.hang(b.node(SwitchKind, "PCIe switch "+busID, pci), parent, busID, pcieLink(pci))
	}
	b.switches[busID] = n
	return n
}

// isInnerSwitch recognises Broadcom's PEX switches, which present one chip with
// full bandwidth between all ports as two levels.
func isInnerSwitch(outer, inner *element) bool {
	is := func(pci *element, prefix string) bool {
		a := pci.attrs
		return strings.HasPrefix(a["vendor"]+a["device"]+a["subsystem_vendor"]+a["subsystem_device"], prefix)
	}
	const gen4, gen5 = "0x1000" + "0xc010" + "0x1000", "0x1000" + "0xc030" + "0x1000"
	return is(outer, gen4+"0xa") && is(inner, gen4+"0xa") || is(outer, gen5+"0x0") && is(inner, gen5+"0x1")
}

func (b *builder) addGPU(parent *Node, pci, e *element) {
	g := &GPU{Dev: e.number("dev", 0), UUID: e.attrs["uuid"], SM: e.number("sm", 0), GDR: e.number("gdr", 1) == 1}
	g.Node = b.hang(b.node(GPUKind, fmt.Sprintf("GPU %d", g.Dev), e), parent, pci.attrs["busid"], pcieLink(pci))
	// NCCL's files do not record peer access. The GPUs without GPUDirect RDMA are
	// GeForce cards, and since Ampere those have no peer access over PCIe either.
	g.P2P = e.number("p2p", e.number("gdr", 1)) == 1
	if !g.P2P && e.attrs["p2p"] == "" {
		b.note("GPUs without GPUDirect RDMA are taken for GeForce cards, which have no P2P over PCIe")
	}
	b.GPUs = append(b.GPUs, g)
}

func (b *builder) addNIC(parent *Node, holder, nic *element) {
	busID := holder.attrs["busid"]
	var slot *Link
	if holder.name == "pci" {
		key := card{parent, busID[:len(busID)-1]}
		if b.cards[key] == nil {
			b.cards[key] = b.hang(b.node(CardKind, "NIC "+nic.children[0].attrs["name"], holder), parent, busID, pcieLink(holder))
		}
		parent, slot = b.cards[key], b.cards[key].Uplink
	}
	for _, net := range nic.children {
		line := Link{Kind: Line, GBps: float64(net.number("speed", 0)) / 8000, Assumed: net.attrs[assumedAttr] != ""}
		if line.GBps <= 0 {
			line.GBps, line.Assumed = unknownNICMbps/8000.0, true
			b.note("ports of unknown speed count as 10 Gb/s")
		}
		n := &NIC{
			Index: len(b.NICs), Name: net.attrs["name"], RDMA: isRDMA(net),
			GDR: net.number("gdr", 0) > 0, GBps: line.GBps, PCIe: slot,
		}
		if n.RDMA {
			n.Port = net.number("port", 1)
		}
		label := n.Name
		if slices.ContainsFunc(nic.children, func(o *element) bool { return o != net && o.attrs["name"] == n.Name }) {
			label = fmt.Sprintf("%s:%d", n.Name, n.Port)
		}
		n.Node = b.hang(b.node(PortKind, label, net), parent, busID, line)
		b.NICs = append(b.NICs, n)
	}
}

func (b *builder) joinNUMANodes() {
	for i, from := range b.NUMANodes {
		for _, to := range b.NUMANodes[i+1:] {
			b.join(from.Node, to.Node, interconnectLink(b.source[to.Node]))
		}
	}
}

// joinSwitches adds the links that Broadcom switches have to each other.
func (b *builder) joinSwitches() {
	for e, pci := range b.root.all("pcilink") {
		from, to := b.switches[pci.attrs["busid"]], b.switches[e.attrs["target"]]
		if from != nil && to != nil && from != to && from.linkTo(to, PCIe) == nil {
			b.join(from, to, pcieLink(pci))
		}
	}
}

func (n *Node) linkTo(peer *Node, kind LinkKind) *Link {
	return find(n.Links, func(l *Link) bool { return l.Kind == kind && l.Other(n) == peer })
}

func (b *builder) joinGPUs() {
	byBusID := map[string]*Node{}
	for _, g := range b.GPUs {
		byBusID[g.BusID] = g.Node
	}
	for _, g := range b.GPUs {
		gpu := b.source[g.Node]
		var peers []*Node
		counts := map[*Node]int{}
		for _, e := range gpu.children {
			count := e.number("count", 0)
			if e.name == "c2c" {
				if mbps := count * e.number("bw", 0); mbps > 0 {
					b.join(g.Node, g.numa.Node, Link{Kind: ChipToChip, Width: count, GBps: float64(mbps) / 1000})
				}
			} else if peer := b.farEnd(g, e, byBusID); peer != nil && count > 0 {
				if counts[peer] == 0 {
					peers = append(peers, peer)
				}
				counts[peer] += count
			}
		}
		for _, peer := range peers {
			l := Link{Kind: NVLink, Width: counts[peer], GBps: float64(counts[peer]) * gpuLinkGBps(gpu)}
			// Both GPUs list their link. If they disagree, the lower figure holds.
			if known := g.linkTo(peer, NVLink); known == nil {
				b.join(g.Node, peer, l)
			} else if l.GBps < known.GBps {
				known.Width, known.GBps = l.Width, l.GBps
			}
		}
	}
}

// farEnd returns where an NVLink leads, or nil if that is outside the machine.
func (b *builder) farEnd(g *GPU, link *element, gpus map[string]*Node) *Node {
	target, class := link.attrs["target"], link.attrs["tclass"]
	switch {
	case class == classCPU:
		return g.numa.Node
	case class == classNVSwitch || class == "" && target == hiddenSwitch:
		if b.nvswitch == nil {
			b.nvswitch = b.node(NVSwitchKind, "NVSwitch", link)
		}
		return b.nvswitch
	case target == g.BusID:
		b.note("NVLinks that lead back to their own GPU are ignored")
		return nil
	}
	return gpus[target]
}

func (b *builder) noteAssumptions() {
	for _, name := range []string{"gpu", "nvlink", "net"} {
		for e := range b.root.all(name) {
			b.note(e.attrs[assumedAttr])
		}
	}
	if len(b.GPUs) > 1 && b.root.count("nvlink")+b.root.count("xgmi") == 0 &&
		slices.ContainsFunc(b.GPUs, func(g *GPU) bool { return g.UUID == "" && g.GDR }) {
		b.note("no NVLinks are listed, so the GPUs are priced on PCIe; detection on the host itself finds any that exist")
	}
	for _, l := range b.Links {
		switch {
		case l.Assumed && l.Kind == PCIe:
			b.note("PCIe links of unknown speed count as Gen3, and those of unknown width as x16")
		case l.Assumed && l.Kind == Interconnect:
			b.note("the CPU model is unknown: the links between NUMA nodes count as " + round(l.GBps) + " GB/s")
		}
	}
}
