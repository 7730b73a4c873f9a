package doctor

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/sysfile"
	"github.com/goccl/goccl/topo"
)

const pciDevices = "sys/bus/pci/devices"

func (e *exam) chain(n *topo.Node) []string {
	if n.BusID == "" {
		return nil
	}
	return sysfile.PCIChain(e.path(pciDevices, n.BusID))
}

// pcieLink is a speed in GT/s and a number of lanes.
type pcieLink struct {
	speed float64
	width int
}

func (l pcieLink) String() string { return fmt.Sprintf("%g GT/s x%d", l.speed, l.width) }

// readLink takes "max" or "current". Virtual functions and built-in devices have no link.
func readLink(dir, which string) (l pcieLink, known bool) {
	speed, _, _ := strings.Cut(sysfile.Read(dir, which+"_link_speed"), " ") // "16.0 GT/s PCIe" or "8 GT/s"
	l.speed, _ = strconv.ParseFloat(speed, 64)
	l.width = sysfile.Int(0, dir, which+"_link_width")
	return l, l.speed > 0 && l.width > 0 && l.width <= 32
}

// deskGBps is the fastest NIC that is likely to sit in a dock, or on a link that sleeps.
const deskGBps = 1.25

func (e *exam) checkPCIeLinks() {
	c, sound := e.check("pcie"), map[string]bool{}
	walk := func(n *topo.Node, isGPU bool) {
		// Every other function has a link above it: the device, and each switch's upstream port.
		chain := e.chain(n)
		for i := len(chain) - 1; i >= 0; i -= 2 {
			name := "the PCIe switch " + filepath.Base(chain[i])
			if i == len(chain)-1 {
				name = fmt.Sprintf("%v (%s)", n, n.BusID)
			}
			if _, seen := sound[chain[i]]; !seen {
				sound[chain[i]] = e.checkPCIeLink(c, name, chain[i], isGPU && i == len(chain)-1)
			}
		}
	}
	for _, g := range e.machine.GPUs {
		// A GPU with a link of its own to the CPU uses PCIe only for control.
		if !slices.ContainsFunc(g.Links, func(l *topo.Link) bool { return l.Kind == topo.ChipToChip }) {
			walk(g.Node, true)
		}
	}
	for _, nic := range e.machine.NICs {
		if nic.RDMA || nic.GBps > deskGBps {
			walk(nic.Node, false)
		}
		if why, throttled := nic.Throttled(); throttled {
			e.sayOfSlot(c, Fault, why, "Move the card to a slot with more lanes or a newer generation.")
		}
	}
	n := 0
	for _, ok := range sound {
		if ok {
			n++
		}
	}
	if n > 0 {
		c.ok("at their device's full rate: %s of GPUs, NICs and their switches", Count(n, "link"))
	} else if !c.spoke() {
		c.ok("this system shows no link of a GPU or a fast NIC")
	}
}

// checkPCIeLink reports whether the link above dir is known to be at its device's rate.
func (e *exam) checkPCIeLink(c check, name, dir string, isGPU bool) bool {
	device, known := readLink(dir, "max")
	now, running := readLink(dir, "current")
	if !known || !running {
		return false
	}
	possible := device
	if slot, known := readLink(filepath.Dir(dir), "max"); known {
		possible = pcieLink{min(device.speed, slot.speed), min(device.width, slot.width)}
	}
	if possible != device {
		e.sayOfSlot(c, Warning, fmt.Sprintf("%s can run at %v, but its slot allows only %v", name, device, possible),
			"Move it to a slot with more lanes or a newer generation, or check the firmware's bifurcation and speed settings.")
	}
	text := fmt.Sprintf("%s runs at %v, but it and its slot can run at %v", name, now, possible)
	switch {
	case now.width < possible.width || now.speed < possible.speed && !isGPU:
		e.sayOfSlot(c, Fault, text, "The link has trained down. Reseat the card and its riser, check the firmware's PCIe settings, and look for AER errors in dmesg.")
	case now.speed < possible.speed:
		c.say(Note, text+"; an idle GPU does that to save power", "Look again under load: nvidia-smi --query-gpu=pcie.link.gen.current --format=csv")
	}
	return now == device
}

func (e *exam) sayOfSlot(c check, level Level, text, remedy string) {
	if e.virtual {
		level, text = Note, text+", if the hypervisor's figures are real"
	}
	c.say(level, text, remedy)
}

// directNICs returns the GPUs and RDMA ports between which a job tries GPUDirect RDMA.
func (e *exam) directNICs() (pairs [][2]*topo.Node) {
	for _, g := range e.machine.GPUs {
		for _, nic := range e.machine.NearestNICs(g) {
			if nic.RDMA && e.machine.NICPath(g, nic).Direct {
				pairs = append(pairs, [2]*topo.Node{g.Node, nic.Node})
			}
		}
	}
	return pairs
}

// peers returns the devices that address each other's memory over PCIe in a job.
func (e *exam) peers() [][2]*topo.Node {
	pairs := e.directNICs()
	for i, a := range e.machine.GPUs {
		for _, b := range e.machine.GPUs[:i] {
			if path := e.machine.GPUPath(b, a); path.Direct && path.Type > topo.C2C && e.config.Transports.Has(config.P2P) {
				pairs = append(pairs, [2]*topo.Node{b.Node, a.Node})
			}
		}
	}
	return pairs
}

// The PCI Express extended capabilities, as in linux/pci_regs.h.
const (
	headerBytes    = 64    // all that the kernel shows without CAP_SYS_ADMIN
	extendedStart  = 0x100 // PCI_CFG_SPACE_SIZE
	capabilityACS  = 0x0d  // PCI_EXT_CAP_ID_ACS
	acsControl     = 0x06  // PCI_ACS_CTRL
	acsRedirection = 0x2c  // PCI_ACS_RR, PCI_ACS_CR and PCI_ACS_EC: what pci=disable_acs_redir clears
)

// redirects reports whether a bridge's config space has ACS send peers' traffic upstream.
func redirects(space []byte) bool {
	// The list of a broken device may have a loop.
	for at, left := extendedStart, len(space)/8; at >= extendedStart && at+8 <= len(space) && left > 0; left-- {
		header := binary.LittleEndian.Uint32(space[at:])
		if header&0xffff == capabilityACS {
			return binary.LittleEndian.Uint16(space[at+acsControl:])&acsRedirection != 0
		}
		at = int(header >> 20 & 0xffc)
	}
	return false
}

// turningBridges returns the bridges between peers that meet in a switch. Other peers
// meet in the CPU whatever ACS says.
func (e *exam) turningBridges() (dirs []string) {
	for _, pair := range e.peers() {
		a, b := e.chain(pair[0]), e.chain(pair[1])
		shared := 0
		for shared < min(len(a), len(b))-1 && a[shared] == b[shared] {
			shared++
		}
		if shared >= 2 { // a root port and a switch's upstream port
			dirs = slices.Concat(dirs, a[shared:len(a)-1], b[shared:len(b)-1])
		}
	}
	slices.Sort(dirs)
	return slices.Compact(dirs)
}

func (e *exam) checkACS() {
	c, bridges := e.check("acs"), e.turningBridges()
	var on, hidden []string
	for _, dir := range bridges {
		if space, _ := os.ReadFile(filepath.Join(dir, "config")); len(space) <= headerBytes {
			hidden = append(hidden, filepath.Base(dir))
		} else if redirects(space) {
			on = append(on, filepath.Base(dir))
		}
	}
	if hidden != nil {
		c.say(Note, "not checked: only root can read the ACS setting of "+some(hidden), "Run goccl doctor as root on the host, or `sudo lspci -vvv | grep ACSCtl`.")
	}
	text := "ACS on " + some(on) + " sends traffic between GPUs, or GPUs and NICs, round by the CPU, which slows it or makes it hang"
	switch {
	case on != nil && e.virtual:
		c.say(Note, text, "A virtual machine needs ACS. Have its host enable ATS on the NICs, which lets their traffic go straight.")
	case on != nil:
		c.say(Fault, text, fmt.Sprintf("Turn ACS off in the firmware, or boot with pci=disable_acs_redir=%s. Until the next boot: `setpci -s BRIDGE ECAP_ACS+0x6.w=0000` for each.",
			strings.Join(on, ";")))
	case hidden != nil:
	case bridges != nil:
		c.ok("none of the %d switch ports between peers redirects their traffic", len(bridges))
	default:
		c.ok("it does not matter: no peers meet in a PCIe switch that this system shows")
	}
}

func (e *exam) checkIOMMU() {
	c, peers := e.check("iommu"), e.peers()
	cmdline := strings.Fields(sysfile.Read(e.path("proc/cmdline")))
	passesThrough := slices.Contains(cmdline, "iommu=pt") || slices.Contains(cmdline, "iommu.passthrough=1")
	var translated []string
	for _, pair := range peers {
		for _, n := range pair {
			group := e.path(pciDevices, n.BusID, "iommu_group")
			// "DMA" and "DMA-FQ" translate, and "identity" does not. Old kernels do not say.
			kind := sysfile.Read(group, "type")
			if (strings.HasPrefix(kind, "DMA") || kind == "" && !passesThrough && len(sysfile.List(group)) > 0) && !slices.Contains(translated, n.String()) {
				translated = append(translated, n.String())
			}
		}
	}
	text := "the IOMMU translates the addresses of " + some(translated)
	switch {
	case len(peers) == 0:
		c.ok("it does not matter: no devices address each other over PCIe")
	case translated == nil:
		c.ok("it is off or passes through for all devices that address each other over PCIe")
	case e.virtual || e.machine.NUMANodes[0].Vendor == "": // only x86 names its vendor
		c.say(Note, text+", as virtual machines and Arm servers may", "If the p2p check fails, or a job warns of GPUDirect RDMA, ask the platform's maker for its setting.")
	default:
		c.say(Fault, text+"; on bare metal NVIDIA supports neither P2P over PCIe nor GPUDirect RDMA that way, and transfers can hang or be lost",
			"Boot with iommu=pt, or turn VT-d or AMD-Vi off in the firmware.")
	}
}
