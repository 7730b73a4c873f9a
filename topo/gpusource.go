package topo

import (
	"fmt"
	"hash/crc32"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/goccl/goccl/internal/sysfile"
)

// A GPUSource lists a host's GPUs. A host without GPUs or without their driver
// gives neither GPUs nor an error. If only some GPUs fail, it gives the rest and
// an error.
type GPUSource func() ([]GPUInfo, error)

// GPUInfo is what a driver knows of a GPU. Zero stands for unknown.
type GPUInfo struct {
	Dev                int
	BusID, UUID        string
	SM                 int
	NoGDR, NoP2P       bool // see the GDR and P2P of GPU
	PCIeGen, PCIeWidth int  // used where sysfs is silent, as in virtual machines
	NVLinks            []NVLinkEnd
	C2CLinks, C2CMBps  int // their number, and the speed of each
}

// An NVLinkEnd is the far end of one active NVLink.
type NVLinkEnd struct {
	Kind  NodeKind // GPUKind, NVSwitchKind, or NUMAKind for a CPU
	BusID string   // may be empty, except for a GPU
}

// SysfsGPUs finds NVIDIA GPUs on the PCI bus under root, as in [Options]. It needs
// no driver, and knows nothing of UUIDs and NVLinks.
func SysfsGPUs(root string) GPUSource {
	return func() ([]GPUInfo, error) {
		var gpus []GPUInfo
		dir := newSysfs(root).path(pciDevices)
		for _, busID := range sysfile.List(dir) {
			if sysfile.Read(dir, busID, "vendor") == vendorNVIDIA && strings.HasPrefix(sysfile.Read(dir, busID, "class"), classGPU) {
				gpus = append(gpus, GPUInfo{
					Dev: len(gpus), BusID: busID, SM: gpuModels[sysfile.Read(dir, busID, "device")].sm,
				})
			}
		}
		return gpus, nil
	}
}

func (s *sysfs) addGPU(info GPUInfo) error {
	if info.BusID == "" {
		// Invented from the UUID, so that all ranks give one GPU the same.
		info.BusID = fmt.Sprintf("%08x:ff:00.0", crc32.ChecksumIEEE([]byte(info.UUID)))
	}
	busID, err := canonicalBusID(info.BusID)
	if err != nil {
		return fmt.Errorf("detect GPUs: GPU %d has bus id %q: %w", info.Dev, info.BusID, err)
	}
	pci := s.place(filepath.Join(s.path(pciDevices), busID))
	if pci.attrs["busid"] != busID { // sysfs hides it
		pci = pci.add(newElement("pci", "busid", busID, "class", "0x030200"))
	}
	if pci.child("gpu") != nil {
		return fmt.Errorf("detect GPUs: two have bus id %s", busID)
	}
	fill(pci, newElement("pci", "link_speed", linkSpeed(info.PCIeGen), "link_width", linkWidth(info.PCIeWidth)))
	gpu := pci.add(newElement("gpu", "dev", strconv.Itoa(info.Dev), "uuid", info.UUID,
		"gdr", flag(!info.NoGDR), "p2p", flag(!info.NoP2P)))
	if info.SM > 0 {
		gpu.set("sm", strconv.Itoa(info.SM))
	}
	links := map[NVLinkEnd]*element{}
	for _, end := range info.NVLinks {
		if links[end] == nil {
			links[end] = gpu.add(end.element())
		}
		links[end].set("count", strconv.Itoa(links[end].number("count", 0)+1))
	}
	if info.C2CLinks > 0 {
		gpu.add(newElement("c2c", "count", strconv.Itoa(info.C2CLinks), "bw", strconv.Itoa(info.C2CMBps)))
	}
	return nil
}

func (end NVLinkEnd) element() *element {
	target, err := canonicalBusID(end.BusID)
	if err != nil {
		target = hiddenSwitch
	}
	class := map[NodeKind]string{GPUKind: "0x030200", NVSwitchKind: classNVSwitch, NUMAKind: classCPU}[end.Kind]
	return newElement("nvlink", "target", target, "tclass", class)
}
