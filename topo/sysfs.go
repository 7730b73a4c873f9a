package topo

import (
	"bufio"
	"cmp"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"

	"github.com/goccl/goccl/internal/sysfile"
)

const (
	pciDevices = "sys/bus/pci/devices"
	numaNodes  = "sys/devices/system/node"
)

// A sysfs collects the element tree of the host under root. It visits only the
// devices in use and the switches above them.
type sysfs struct {
	root   string
	system *element
	model  *element            // the attributes that all cpu elements share
	byKey  map[string]*element // by hostKey
}

func newSysfs(root string) *sysfs {
	return &sysfs{root: cmp.Or(root, "/"), system: newElement("system"), byKey: map[string]*element{}}
}

func (s *sysfs) path(name string) string { return filepath.Join(s.root, name) }

func (s *sysfs) scan(gpus []GPUInfo, opts Options) (*element, error) {
	s.model = cpuModel(s.path("proc/cpuinfo"))
	for _, name := range sysfile.List(s.path(numaNodes)) {
		if number, err := strconv.Atoi(strings.TrimPrefix(name, "node")); err == nil {
			// Nodes without CPUs, such as GPU memory, count only if a device is on them.
			if cpu := s.readNUMANode(number); len(maskCPUs(cpu.attrs["affinity"])) > 0 {
				s.adopt(s.system, cpu)
			}
		}
	}
	if len(s.system.children) == 0 {
		s.adopt(s.system, s.readNUMANode(0))
	}
	for _, gpu := range gpus {
		if err := s.addGPU(gpu); err != nil {
			return nil, err
		}
	}
	s.addRDMAPorts(opts)
	s.addInterfaces(opts)
	return s.system, nil
}

// cpuModel reads only the first processor: the kernel is slow to list them all.
func cpuModel(path string) *element {
	arch := map[string]string{"amd64": "x86_64", "ppc64le": "ppc64"}[runtime.GOARCH]
	model := newElement("cpu", "arch", cmp.Or(arch, runtime.GOARCH))
	f, err := os.Open(path)
	if err != nil {
		return model
	}
	defer f.Close()
	attrs := map[string]string{"vendor_id": "vendor", "cpu family": "familyid", "model": "modelid"}
	for lines := bufio.NewScanner(f); lines.Scan() && lines.Text() != ""; {
		key, value, _ := strings.Cut(lines.Text(), ":")
		if attr, ok := attrs[strings.TrimSpace(key)]; ok {
			model.setChecked(attr, value)
		}
	}
	if model.attrs["vendor"] != "" {
		model.set("arch", "x86_64")
	}
	return model
}

// setChecked sets an attribute only to a value that a file could hold.
func (e *element) setChecked(name, value string) {
	if value, err := schema[e.name].canonical(name, value); err == nil {
		e.set(name, value)
	}
}

func (s *sysfs) readNUMANode(number int) *element {
	cpu := s.model.clone()
	cpu.set("numaid", strconv.Itoa(number))
	cpu.setChecked("affinity", sysfile.Read(s.path(numaNodes), "node"+strconv.Itoa(number), "cpumap"))
	return cpu
}

// adopt adds e to parent, and remembers it.
func (s *sysfs) adopt(parent, e *element) *element {
	s.byKey[hostKey(e)] = e
	return parent.add(e)
}

// numaNode returns the cpu element for a device's numa_node. An unknown node is
// the only one if there is only one, and otherwise node -1 as in NCCL.
func (s *sysfs) numaNode(number int) *element {
	if number < 0 && len(s.system.children) == 1 {
		return s.system.children[0]
	}
	if cpu := s.byKey["cpu "+strconv.Itoa(number)]; cpu != nil {
		return cpu
	}
	return s.adopt(s.system, s.readNUMANode(number))
}

// place returns the pci element of the device at link, after adding it and the
// switches above it. A device on no PCI bus gets the first NUMA node.
func (s *sysfs) place(link string) *element {
	chain := sysfile.PCIChain(link)
	if len(chain) == 0 {
		return s.system.children[0]
	}
	at := s.numaNode(max(-1, sysfile.Int(-1, chain[len(chain)-1], "numa_node")))
	// A switch appears as two functions, an upstream and a downstream port.
	for i := (len(chain) - 1) % 2; i < len(chain); i += 2 {
		known := s.byKey["pci "+filepath.Base(chain[i])]
		if known == nil {
			known = s.adopt(at, readPCI(chain[i]))
		}
		at = known
	}
	return at
}

// readPCI describes a function and the link to the port above it.
func readPCI(dir string) *element {
	pci := newElement("pci")
	pci.setChecked("busid", filepath.Base(dir))
	for _, attr := range []string{"class", "vendor", "device", "subsystem_vendor", "subsystem_device"} {
		pci.setChecked(attr, sysfile.Read(dir, attr))
	}
	// A link runs at what its weaker end allows, or has trained to less. An idle
	// GPU lowers the speed of its link, so only a NIC's current speed is believed.
	speeds := []string{"max_link_speed", "../max_link_speed"}
	if strings.HasPrefix(pci.attrs["class"], classNIC) {
		speeds = append(speeds, "current_link_speed")
	}
	widths := []string{"max_link_width", "../max_link_width", "current_link_width"}
	pci.set("link_speed", linkSpeed(lowest(speeds, func(file string) int { return generation(sysfile.Read(dir, file)) })))
	pci.set("link_width", linkWidth(lowest(widths, func(file string) int { return sysfile.Int(0, dir, file) })))
	return pci
}

// lowest returns the least positive value, or 0.
func lowest(files []string, value func(file string) int) int {
	least := 0
	for _, file := range files {
		if v := value(file); v > 0 && (least == 0 || v < least) {
			least = v
		}
	}
	return least
}
