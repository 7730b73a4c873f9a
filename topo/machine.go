package topo

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
)

// A Machine is one host. Nothing reachable from it may be modified.
type Machine struct {
	NUMANodes []*NUMANode // by id
	GPUs      []*GPU      // by dev
	NICs      []*NIC
	Nodes     []*Node // every vertex of the graph
	Links     []*Link
	// Notes say in plain words what was assumed or left out.
	Notes []string

	root        *element
	graph       machineGraph
	opts        Options
	sourceNotes []string // the Notes that cannot be derived from root
	nearest     func() [][]*NIC
}

// NodeKind says what a node is.
type NodeKind int

// The kinds of node.
const (
	NUMAKind     NodeKind = iota
	SwitchKind            // a PCIe switch
	GPUKind               // a GPU
	NVSwitchKind          // all NVSwitches, which act as one
	CardKind              // a network adapter, whose ports share its PCIe link
	PortKind              // an RDMA port or a network interface
)

// A Node is a vertex of the graph. NUMA nodes are the roots of the PCIe tree.
type Node struct {
	Kind     NodeKind
	BusID    string // as in sysfs; empty outside the PCIe tree. A port has its card function's.
	Uplink   *Link  // to the parent; nil for NUMA nodes and the NVSwitch
	Children []*Node
	Links    []*Link // all of them, fastest first

	id    int
	label string
	numa  *NUMANode
	// arrivals gives, for each node id, the last link of the route from here.
	arrivals func() []*Link
}

// ID is the node's index in Machine.Nodes.
func (n *Node) ID() int64 { return int64(n.id) }

func (n *Node) String() string { return n.label }

// NUMA returns the NUMA node at the root of n's PCIe tree; nil for the NVSwitch.
func (n *Node) NUMA() *NUMANode { return n.numa }

// A NUMANode is a set of CPUs with the memory and PCIe root ports nearest them.
type NUMANode struct {
	*Node
	Number int   // the kernel's; -1 holds the devices whose node is unknown
	CPUs   []int // ascending; empty if unknown
	Vendor string
}

// A GPU is a device with memory of its own.
type GPU struct {
	*Node
	Index int    // in Machine.GPUs
	Dev   int    // NVML's index; CUDA's ordinals may differ
	UUID  string // empty if unknown
	SM    int    // compute capability times ten; 0 if unknown
	GDR   bool   // NICs can address its memory
	P2P   bool   // other GPUs can address its memory over PCIe
}

// A NIC is an RDMA port or a network interface. Its Uplink is its line.
type NIC struct {
	*Node
	Index int    // in Machine.NICs
	Name  string // of the RDMA device or the interface
	Port  int    // from 1; 0 for an interface
	RDMA  bool
	GDR   bool    // it can address GPU memory
	GBps  float64 // line rate
	PCIe  *Link   // above its card; nil if it is virtual
}

// Throttled explains why the NIC cannot reach its line rate, if its PCIe link is
// known to be too slow.
func (n *NIC) Throttled() (why string, ok bool) {
	// The estimate for a matching slot lies just under the line rate.
	const slack = 1.1
	if n.PCIe == nil || n.PCIe.Assumed || n.Uplink.Assumed || n.GBps <= n.PCIe.GBps*slack {
		return "", false
	}
	return fmt.Sprintf("%s can carry %s GB/s but sits behind %s", n, round(n.GBps), n.PCIe.Spec()), true
}

// XML returns the machine in NCCL's format, for NCCL_TOPO_DUMP_FILE or another
// rank. [Parse] reads it back.
func (m *Machine) XML() []byte {
	var b bytes.Buffer
	m.root.write(&b, 0)
	return b.Bytes()
}

func find[T any](items []*T, match func(*T) bool) *T {
	if i := slices.IndexFunc(items, match); i >= 0 {
		return items[i]
	}
	return nil
}

// GPUByDev returns the GPU with this dev number, or nil.
func (m *Machine) GPUByDev(dev int) *GPU {
	return find(m.GPUs, func(g *GPU) bool { return g.Dev == dev })
}

// GPUByBusID returns the GPU at an address as sysfs, NVML, CUDA or lspci spell
// it, or nil.
func (m *Machine) GPUByBusID(busID string) *GPU {
	busID, err := canonicalBusID(busID)
	if err != nil {
		return nil
	}
	return find(m.GPUs, func(g *GPU) bool { return g.BusID == busID })
}

// GPUByUUID returns the GPU with this UUID, with or without "GPU-", or nil.
func (m *Machine) GPUByUUID(uuid string) *GPU {
	bare := func(s string) string { return strings.TrimPrefix(strings.ToLower(s), "gpu-") }
	return find(m.GPUs, func(g *GPU) bool { return g.UUID != "" && bare(g.UUID) == bare(uuid) })
}

// NUMAOfCPU returns the NUMA node that holds a CPU, or nil.
func (m *Machine) NUMAOfCPU(cpu int) *NUMANode {
	return find(m.NUMANodes, func(n *NUMANode) bool { return n.Number >= 0 && slices.Contains(n.CPUs, cpu) })
}

func (m *Machine) devs() []int {
	devs := make([]int, len(m.GPUs))
	for i, g := range m.GPUs {
		devs[i] = g.Dev
	}
	return devs
}
