package ib

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/topo"
)

const sysfsDevices = "/sys/class/infiniband"

type port struct {
	Device string
	Number int
	RoCE   bool
}

func (p port) String() string { return fmt.Sprint(p.Device, ":", p.Number) }

func (p port) is(nic *topo.NIC) bool { return nic.Name == p.Device && nic.Port == p.Number }

// inventory is what sysfs says, which takes no library and opens no device.
type inventory struct {
	ports []port // allowed and active
	// absent says why there are none.
	absent string
	// misnamed says that the filter asks for devices, and the machine has only others.
	misnamed bool
}

func takeInventory(class string, filter config.Filter) (inv inventory) {
	dirs, _ := filepath.Glob(filepath.Join(class, "*", "ports", "*")) // the pattern is valid
	var all []string
	matched := false
	for _, dir := range dirs {
		read := func(name string) string {
			text, _ := os.ReadFile(filepath.Join(dir, name)) // an unreadable port is not used
			return strings.TrimSpace(string(text))
		}
		layer := read("link_layer")
		p := port{Device: filepath.Base(filepath.Dir(filepath.Dir(dir))), RoCE: layer == "Ethernet"}
		p.Number, _ = strconv.Atoi(filepath.Base(dir))
		allowed, remark := filter.Match(p.Device, p.Number), ""
		switch matched = matched || allowed; {
		case !p.RoCE && layer != "InfiniBand":
			remark = " (neither InfiniBand nor RoCE)"
		case !strings.HasSuffix(read("state"), ": ACTIVE"):
			remark = " (down)"
		case allowed:
			inv.ports = append(inv.ports, p)
		}
		all = append(all, p.String()+remark)
	}
	switch {
	case len(inv.ports) > 0:
	case len(all) == 0:
		inv.absent = "the lack of an RDMA device"
	case matched:
		inv.absent = "the lack of a usable port among " + strings.Join(all, ", ")
	default:
		inv.absent = fmt.Sprintf("NCCL_IB_HCA=%v, which matches none of %s", filter, strings.Join(all, ", "))
		inv.misnamed = filter.Names()
	}
	return inv
}

// Absent implements transport.Optional.
func (inv *inventory) Absent() string { return inv.absent }

// CheckFilter fails if NCCL_IB_HCA names none of the machine's devices.
func (inv *inventory) CheckFilter() error {
	if inv.misnamed {
		return fmt.Errorf("RDMA is ruled out by %s; correct it, or set NCCL_IB_DISABLE=1", inv.absent)
	}
	return nil
}
