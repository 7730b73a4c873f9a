package topo

import (
	"slices"
	"strconv"
)

// merge lays a file over what was detected, and consumes both.
func merge(file, detected *element) *element {
	file.remove(func(e, _ *element) bool { return e.attrs[assumedAttr] != "" })

	// One file serves a whole cluster, so it cannot know what identifies a host.
	present := map[string]bool{}
	for _, pci := range detected.all("gpu") {
		present[pci.attrs["busid"]] = true
	}
	for gpu := range file.all("gpu") {
		delete(gpu.attrs, "uuid")
	}
	for cpu := range file.all("cpu") {
		delete(cpu.attrs, "host_hash")
	}
	claimed := claimNets(file, detected)
	file.remove(func(e, parent *element) bool {
		return e.name == "gpu" && !present[parent.attrs["busid"]] || e.name == "net" && !claimed[e]
	})
	detected.remove(func(e, _ *element) bool { return claimed[e] })

	graft(file, detected)
	prune(file)
	real := index(detected)
	file.remove(func(e, _ *element) bool {
		return e.name == "cpu" && len(e.children) == 0 && real[hostKey(e)] == nil
	})
	return file
}

// claimNets completes each net of the file from the detected one of that name,
// wherever either sits, and returns the nets of both that found a partner. Port
// numbers only break ties: NCCL counts them across a card's functions.
func claimNets(file, detected *element) map[*element]bool {
	byName := map[string][]*element{}
	for net := range detected.all("net") {
		byName[net.attrs["name"]] = append(byName[net.attrs["name"]], net)
	}
	claimed := map[*element]bool{}
	for net := range file.all("net") {
		ports := byName[net.attrs["name"]]
		i := max(0, slices.IndexFunc(ports, func(p *element) bool { return p.attrs["port"] == net.attrs["port"] }))
		if len(ports) == 0 || claimed[ports[i]] {
			continue
		}
		delete(net.attrs, "port")
		delete(net.attrs, "guid")
		fill(net, ports[i])
		claimed[net], claimed[ports[i]] = true, true
	}
	return claimed
}

// hostKey identifies an element throughout a host. It is empty for elements
// that are identified only among their siblings.
func hostKey(e *element) string {
	switch e.name {
	case "cpu":
		return "cpu " + e.attrs["numaid"]
	case "pci":
		return "pci " + e.attrs["busid"]
	}
	return ""
}

func index(root *element) map[string]*element {
	byKey := map[string]*element{}
	for _, name := range []string{"cpu", "pci"} {
		for e := range root.all(name) {
			byKey[hostKey(e)] = e
		}
	}
	return byKey
}

// graft copies into dst what src has and dst lacks. An element that dst already
// has keeps its parent and its attributes.
func graft(dst, src *element) {
	byKey := index(dst)
	var into func(dst, src *element)
	into = func(dst, src *element) {
		fill(dst, src)
		hasLinks := dst.child("nvlink", "xgmi") != nil
		for _, c := range src.children {
			if hasLinks && (c.name == "nvlink" || c.name == "xgmi") {
				continue // a GPU's links come from one source, or they would add up
			}
			key := hostKey(c)
			twin := byKey[key]
			if key == "" {
				twin = sibling(dst, c)
			}
			if twin == nil {
				twin = dst.add(newElement(c.name))
				byKey[key] = twin
			}
			into(twin, c)
		}
	}
	into(dst, src)
}

func sibling(parent, like *element) *element {
	if like.name == "nvlink" || like.name == "xgmi" {
		return nil // several may lead to the same hidden switch
	}
	for _, c := range parent.children {
		if c.name == like.name && c.attrs["name"] == like.attrs["name"] &&
			c.attrs["port"] == like.attrs["port"] && c.attrs["target"] == like.attrs["target"] {
			return c
		}
	}
	return nil
}

func fill(dst, src *element) {
	for name, value := range src.attrs {
		if _, ok := dst.attrs[name]; !ok {
			dst.attrs[name] = value
		}
	}
}

// prune drops the PCI branches that lead to no GPU and no port.
func prune(root *element) {
	root.remove(func(e, _ *element) bool {
		return (e.name == "pci" || e.name == "nic") && e.child("pci", "gpu", "nic", "net") == nil
	})
}

// numberGPUs numbers all GPUs in bus order, as NVML does, unless each already
// has a number of its own.
func numberGPUs(root *element) {
	var slots []*element
	taken := map[string]bool{}
	for gpu, pci := range root.all("gpu") {
		slots = append(slots, pci)
		taken[gpu.attrs["dev"]] = true
	}
	if len(taken) == len(slots) && !taken[""] {
		return
	}
	slices.SortFunc(slots, func(a, b *element) int { return compareBusIDs(a.attrs["busid"], b.attrs["busid"]) })
	for dev, pci := range slots {
		pci.child("gpu").set("dev", strconv.Itoa(dev))
	}
}

// numberNets numbers the ports in document order, and names those without a name.
func numberNets(root *element) {
	dev := 0
	for net := range root.all("net") {
		net.set("dev", strconv.Itoa(dev))
		if net.attrs["name"] == "" {
			net.set("name", "nic"+strconv.Itoa(dev))
		}
		dev++
	}
}
