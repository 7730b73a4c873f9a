package topo

import (
	"fmt"
	"math"
	"strconv"
	"strings"
)

// LinkKind is a link's technology.
type LinkKind int

// The kinds of link.
const (
	PCIe         LinkKind = iota
	NVLink                // also AMD's xGMI
	ChipToChip            // NVLink-C2C between a GPU and its CPU
	Interconnect          // between NUMA nodes: QPI, UPI, Infinity Fabric
	Line                  // a port's line rate
)

func (k LinkKind) String() string {
	return [...]string{"PCIe", "NVLink", "C2C", "CPU interconnect", "network"}[k]
}

// A Link joins two nodes and carries GBps in each direction at once.
type Link struct {
	Index int // in Machine.Links
	Kind  LinkKind
	A, B  *Node // in the PCIe tree, A is the child
	GBps  float64
	Gen   int // PCIe generation
	Width int // PCIe lanes, or the number of NVLink or C2C links
	// Assumed says that the speed or the width is unknown and a default stands in.
	Assumed bool
}

// Other returns the end that n is not.
func (l *Link) Other(n *Node) *Node {
	if n == l.A {
		return l.B
	}
	return l.A
}

// Spec names the link without its ends: "PCIe Gen3 x16, 12 GB/s".
func (l *Link) Spec() string {
	name := l.Kind.String()
	switch l.Kind {
	case PCIe:
		name += fmt.Sprintf(" Gen%d x%d", l.Gen, l.Width)
	case NVLink, ChipToChip:
		name += fmt.Sprintf(" x%d", l.Width)
	case Line:
		name = fmt.Sprintf("%s Gb/s line", round(l.GBps*8))
	case Interconnect:
	}
	if l.Assumed {
		name += " (assumed)"
	}
	return fmt.Sprintf("%s, %s GB/s", name, round(l.GBps))
}

func (l *Link) String() string {
	if l.Kind == Line {
		return fmt.Sprintf("%s (%s)", l.A, l.Spec())
	}
	return fmt.Sprintf("%s to %s (%s)", l.A, l.B, l.Spec())
}

func round(x float64) string {
	return strconv.FormatFloat(math.Round(x*1000)/1000, 'f', -1, 64)
}

const (
	unknownNICMbps = 10_000
	// intelP2PCost is the extra PCIe load of traffic between GPUs that an Intel
	// CPU cuts into 64-byte packets.
	intelP2PCost = 1.2
)

// pcieLink is the link above a pci element, without its ends.
func pcieLink(pci *element) Link {
	l := Link{Kind: PCIe, Gen: generation(pci.attrs["link_speed"]), Width: pci.number("link_width", 0)}
	if l.Gen == 0 {
		l.Gen, l.Assumed = 3, true
	}
	if l.Width == 0 {
		l.Width, l.Assumed = 16, true
	}
	l.GBps = math.Ldexp(0.75*float64(l.Width), l.Gen-3)
	return l
}

// gpuLinkGBps is the bandwidth of one NVLink or xGMI link of a GPU.
func gpuLinkGBps(gpu *element) float64 {
	sm, gcn := gpu.number("sm", 0), gpu.attrs["gcn"]
	switch {
	case strings.HasPrefix(gcn, "gfx94"), strings.HasPrefix(gcn, "gfx95"):
		return 48
	case strings.HasPrefix(gcn, "gfx90a"):
		return 36
	case gcn != "":
		return 24
	case sm >= 100:
		return 40.1
	case sm >= 90:
		return 20.6
	case sm == 86:
		return 12
	case sm >= 60 && sm < 70:
		return 18
	}
	return 20
}

const (
	vendorIntel = "GenuineIntel"
	vendorAMD   = "AuthenticAMD"
)

// interconnectLink is the link from a NUMA node to any other, without its ends.
func interconnectLink(cpu *element) Link {
	l := Link{Kind: Interconnect}
	arch, vendor := cpu.attrs["arch"], cpu.attrs["vendor"]
	family, model := cpu.number("familyid", 0), cpu.number("modelid", 0)
	switch {
	case strings.HasPrefix(arch, "ppc64"):
		l.GBps = 32
	case arch == "arm64" || arch == "aarch64":
		l.GBps = 6
	case vendor == vendorAMD:
		l.GBps = 16
	case vendor == vendorIntel:
		l.GBps = intelInterconnectGBps(family, model)
	case vendor == "CentaurHauls" || vendor == "Shanghai": // Zhaoxin
		l.GBps = 6
		if family == 7 && model == 0x5b {
			l.GBps = 9
		}
	default:
		l.GBps, l.Assumed = 10, true
	}
	return l
}

func intelInterconnectGBps(family, model int) float64 {
	switch {
	case family > 6 || model >= 0xcf || model == 0xad || model == 0xae: // Emerald and Granite Rapids
		return 40
	case model >= 0x8f: // Sapphire Rapids
		return 22
	case model >= 0x55: // Skylake
		return 10
	}
	return 6
}
