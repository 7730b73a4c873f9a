package topotest

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
)

// Sysfs is a directory that is laid out as the kernel lays out sysfs.
type Sysfs struct {
	T    *testing.T
	Root string
}

// NewSysfs returns an Intel host with a NUMA node for each mask of CPUs.
func NewSysfs(t *testing.T, cpumaps ...string) Sysfs {
	h := Sysfs{t, t.TempDir()}
	h.Write("proc", "cpuinfo", "processor\t: 0\nvendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 143\nmodel name\t: Xeon\n\nmodel\t: 1")
	for i, cpumap := range cpumaps {
		h.Write(fmt.Sprint("sys/devices/system/node/node", i), "cpumap", cpumap)
	}
	return h
}

// Must ends the test on an error.
func (h Sysfs) Must(err error) {
	h.T.Helper()
	if err != nil {
		h.T.Fatal(err)
	}
}

// Write makes files in dir. It takes name, content, name, content.
func (h Sysfs) Write(dir string, files ...string) {
	h.Must(os.MkdirAll(filepath.Join(h.Root, dir), 0o755))
	for i := 0; i < len(files); i += 2 {
		h.Must(os.WriteFile(filepath.Join(h.Root, dir, files[i]), []byte(files[i+1]+"\n"), 0o644))
	}
}

// Link makes a symbolic link in dir.
func (h Sysfs) Link(dir, name, target string) {
	h.Write(dir)
	relative, err := filepath.Rel(dir, target)
	h.Must(err)
	h.Must(os.Symlink(relative, filepath.Join(h.Root, dir, name)))
}

// PCI adds a function with a Gen4 x16 link below parent, and returns its directory.
func (h Sysfs) PCI(parent, busID, class string, numa int) string {
	dir := filepath.Join(parent, busID)
	h.Write(dir, "class", class, "numa_node", fmt.Sprint(numa), "max_link_speed", "16.0 GT/s PCIe", "max_link_width", "16")
	h.Link("sys/bus/pci/devices", busID, dir)
	return dir
}

// Switch adds a root port and a switch in a domain of their own, and returns
// a function that plugs a device into the switch.
func (h Sysfs) Switch(domain, numa int) func(bus int, class string) string {
	const bridge = "0x060400"
	rootPort := h.PCI(fmt.Sprintf("sys/devices/pci%04x:00", domain), fmt.Sprintf("%04x:00:01.0", domain), bridge, numa)
	upstream := h.PCI(rootPort, fmt.Sprintf("%04x:01:00.0", domain), bridge, numa)
	return func(bus int, class string) string {
		downstream := h.PCI(upstream, fmt.Sprintf("%04x:02:%02x.0", domain, bus), bridge, numa)
		return h.PCI(downstream, fmt.Sprintf("%04x:%02x:00.0", domain, bus), class, numa)
	}
}

// RDMA gives a device an InfiniBand port in each state, and returns the directory of the ports.
func (h Sysfs) RDMA(device, name string, states ...string) string {
	dir := filepath.Join(device, "infiniband", name)
	for i, state := range states {
		h.Write(fmt.Sprint(dir, "/ports/", i+1), "state", state, "link_layer", "InfiniBand", "rate", "200 Gb/sec (4X HDR)")
	}
	h.Link("sys/class/infiniband", name, dir)
	return filepath.Join(dir, "ports")
}

// Interface gives a device a network interface, and returns its directory.
func (h Sysfs) Interface(device, name, state, speed string) string {
	dir := filepath.Join(device, "net", name)
	h.Write(dir, "operstate", state, "speed", speed, "flags", "0x1003")
	h.Link("sys/class/net", name, dir)
	return dir
}
