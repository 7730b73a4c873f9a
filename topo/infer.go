package topo

import (
	"slices"
	"strconv"
	"strings"
)

const (
	// assumedAttr marks an inferred element. Its value is the note for the user.
	assumedAttr = "assumed"
	// completeAttr marks a system that lists all its devices, even if that is none.
	completeAttr = "complete"
	// hiddenSwitch is NCCL's target for an NVSwitch that the host cannot see.
	hiddenSwitch = "fffffff:ff:ff.0"
)

// gpuModels describes data-centre GPUs by PCI device id. Eight or more of those
// with switchLinks come only on boards with NVSwitches.
var gpuModels = map[string]struct{ sm, switchLinks int }{
	"0x1db1": {70, 0},   // V100 SXM2 16 GB
	"0x1db5": {70, 0},   // V100 SXM2 32 GB
	"0x20b0": {80, 12},  // A100 SXM4 40 GB
	"0x20b2": {80, 12},  // A100 SXM4 80 GB
	"0x20b5": {80, 0},   // A100 PCIe 80 GB
	"0x2330": {90, 18},  // H100 SXM5
	"0x2335": {90, 18},  // H200 SXM5
	"0x2901": {100, 18}, // B200
}

// infer adds to a partial file what detection would add on the host itself.
func infer(root *element) {
	if root.count("gpu") == 0 {
		inferGPUs(root)
	}
	if root.count("nvlink")+root.count("xgmi") == 0 && root.count("gpu") >= 8 {
		inferNVSwitch(root)
	}
	if root.count("net") == 0 {
		inferNICs(root)
	}
}

func inferGPUs(root *element) {
	var unclassed []*element
	for pci := range root.all("pci") {
		class, vendor := pci.attrs["class"], pci.attrs["vendor"]
		switch {
		case len(pci.children) > 0 || vendor != "" && vendor != vendorNVIDIA:
		case class == "":
			unclassed = append(unclassed, pci)
		case strings.HasPrefix(class, classGPU):
			gpu := pci.add(newElement("gpu", assumedAttr,
				"the file lists no GPUs: each PCI device of the display class is taken for one, numbered in bus order"))
			if model, ok := gpuModels[pci.attrs["device"]]; ok {
				gpu.set("sm", strconv.Itoa(model.sm))
			}
		}
	}
	if root.count("gpu") > 0 {
		return
	}
	note := "the file gives no PCI classes: every device is taken for a GPU, in the file's order, though some may be NICs"
	if odd := oddOneOut(root); slices.Contains(unclassed, odd) {
		unclassed = slices.DeleteFunc(unclassed, func(pci *element) bool { return pci == odd })
		note = "the file gives no PCI classes: every device is taken for a GPU, in the file's order, except " +
			odd.attrs["busid"] + ", which is out of order and one more than the other NUMA nodes have"
	}
	for dev, pci := range unclassed {
		pci.add(newElement("gpu", "dev", strconv.Itoa(dev), assumedAttr, note))
	}
}

// oddOneOut returns the device, if any, that follows a NUMA node's others out of
// bus order, and without which all nodes hold equally many. GPUs come in runs.
func oddOneOut(root *element) *element {
	for _, cpu := range root.children {
		n := len(cpu.children)
		even := !slices.ContainsFunc(root.children, func(other *element) bool { return other != cpu && len(other.children) != n-1 })
		if n > 2 && len(root.children) > 1 && even && cpu.children[n-1].attrs["busid"] < cpu.children[n-2].attrs["busid"] {
			return cpu.children[n-1]
		}
	}
	return nil
}

func inferNVSwitch(root *element) {
	for gpu, pci := range root.all("gpu") {
		if links := gpuModels[pci.attrs["device"]].switchLinks; links > 0 {
			gpu.add(newElement("nvlink", "target", hiddenSwitch, "tclass", classNVSwitch, "count", strconv.Itoa(links),
				assumedAttr, "the file lists no NVLinks: these GPUs come on NVSwitch boards, so NVSwitch is assumed"))
		}
	}
}

func inferNICs(root *element) {
	for pci := range root.all("pci") {
		if strings.HasPrefix(pci.attrs["class"], classNIC) {
			// The line rate that such a slot is sold with: 100 Gb/s for Gen3 x16.
			mbps := int(pcieLink(pci).GBps * 100_000 / 12)
			pci.add(newElement("nic")).add(newElement("net", "speed", strconv.Itoa(mbps), "port", "1", "gdr", "1", assumedAttr,
				"the file lists no network ports: each PCI device of the network class is taken for an RDMA port as fast as its slot"))
		}
	}
	if root.count("net") == 0 {
		root.child("cpu").add(newElement("nic")).add(newElement("net", "speed", strconv.Itoa(unknownNICMbps), "port", "0",
			assumedAttr, "the file lists no NIC: one interface of 10 Gb/s is assumed"))
	}
}
