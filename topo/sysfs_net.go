package topo

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/goccl/goccl/internal/sysfile"
)

// addRDMAPorts adds the active InfiniBand and RoCE ports.
func (s *sysfs) addRDMAPorts(opts Options) {
	class := s.path("sys/class/infiniband")
	for _, device := range sysfile.List(class) {
		for _, port := range sysfile.List(class, device, "ports") {
			dir := filepath.Join(class, device, "ports", port)
			net := newElement("net")
			net.setChecked("name", device)
			net.setChecked("port", port)
			if !opts.keeps(net) || !strings.HasSuffix(sysfile.Read(dir, "state"), ": ACTIVE") {
				continue
			}
			rate, _, _ := strings.Cut(sysfile.Read(dir, "rate"), " ") // "200 Gb/sec (4X HDR)"
			if gbits, err := strconv.ParseFloat(rate, 64); err == nil {
				net.setChecked("speed", strconv.Itoa(int(gbits*1000)))
			}
			if guid := sysfile.Read(class, device, "sys_image_guid"); guid != "" {
				net.setChecked("guid", "0x"+strings.ReplaceAll(guid, ":", ""))
			}
			holder := s.place(filepath.Join(class, device))
			// Whether the driver then registers GPU memory shows only on trying.
			net.set("gdr", flag(holder.name == "pci"))
			addPort(holder, net)
		}
	}
}

// addInterfaces adds the running interfaces but for loopback. A bond or a bridge
// stands for its members.
func (s *sysfs) addInterfaces(opts Options) {
	const up, loopback = 0x1, 0x8 // IFF_UP, IFF_LOOPBACK
	class := s.path("sys/class/net")
	for _, name := range sysfile.List(class) {
		dir := filepath.Join(class, name)
		net := newElement("net", "port", "0", "gdr", "0")
		net.setChecked("name", name)
		if !opts.keeps(net) || sysfile.Int(0, dir, "flags")&(up|loopback) != up {
			continue
		}
		if state := sysfile.Read(dir, "operstate"); state != "up" && state != "unknown" {
			continue
		}
		if master, err := os.Readlink(filepath.Join(dir, "master")); err == nil &&
			(opts.KeepInterface == nil || opts.KeepInterface(filepath.Base(master))) {
			continue
		}
		net.setChecked("speed", sysfile.Read(dir, "speed"))
		addPort(s.place(physical(dir)), net)
	}
}

// physical follows a bond, bridge or VLAN down to its first member on a PCI bus.
// It returns dir if there is none.
func physical(dir string) string {
	const maxNesting = 8 // the kernel's MAX_NEST_DEV
	level := []string{dir}
	for range maxNesting {
		var below []string
		for _, d := range level {
			if len(sysfile.PCIChain(d)) > 0 {
				return d
			}
			for _, name := range sysfile.List(d) {
				if strings.HasPrefix(name, "lower_") {
					below = append(below, filepath.Join(d, name))
				}
			}
		}
		level = below
	}
	return dir
}

func addPort(holder, net *element) {
	nic := holder.child("nic")
	if nic == nil {
		nic = holder.add(newElement("nic"))
	}
	nic.add(net)
}
