package doctor

import (
	"cmp"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/sysfile"
	"github.com/goccl/goccl/transport/ib"
)

const rdmaClass = "sys/class/infiniband"

type rdmaPort struct {
	device string
	number int
	dir    string
}

func (p rdmaPort) String() string { return fmt.Sprint(p.device, ":", p.number) }

// word returns the name in a file such as "4: ACTIVE".
func (p rdmaPort) word(file string) string {
	_, name, _ := strings.Cut(sysfile.Read(p.dir, file), ": ")
	return cmp.Or(name, "unknown")
}

func (e *exam) checkRDMA() {
	c, filter := e.check("rdma"), e.config.HCAs
	var all []rdmaPort
	for _, device := range sysfile.List(e.path(rdmaClass)) {
		for _, name := range sysfile.List(e.path(rdmaClass, device, "ports")) {
			number, _ := strconv.Atoi(name)
			all = append(all, rdmaPort{device, number, e.path(rdmaClass, device, "ports", name)})
		}
	}
	matching := func(f config.Filter) []rdmaPort {
		return slices.DeleteFunc(slices.Clone(all), func(p rdmaPort) bool { return !f.Match(p.device, p.number) })
	}
	if why := e.config.WhyNot(config.IB); why != "" {
		e.noRDMA = "it is ruled out by " + why
		if len(all) > 0 {
			c.say(Note, fmt.Sprintf("%s leaves %s unused", why, Count(len(all), "RDMA port")), "Unset it, unless that is meant.")
		}
		return
	}
	if len(all) == 0 {
		e.noRDMA = "this host has no RDMA device"
		if c.ok("%s", e.noRDMA); filter.Names() {
			e.check("settings").say(Warning, fmt.Sprintf("NCCL_IB_HCA=%v matches nothing: %s", filter, e.noRDMA),
				"Unset it, or load the NIC's RDMA driver (mlx5_ib). A container needs the device too.")
		}
		return
	}
	e.noRDMA = "no port is usable"
	checkFilter(e.check("settings"), "NCCL_IB_HCA", filter, namesOf(all, rdmaPort.String), func(f config.Filter) bool { return len(matching(f)) > 0 })
	allowed := matching(filter)
	anyActive := slices.ContainsFunc(allowed, func(p rdmaPort) bool { return p.word("state") == "ACTIVE" })
	for _, p := range allowed {
		if e.checkPort(c, p, anyActive) {
			e.ports = append(e.ports, p)
		}
	}
}

// checkPort reports whether a job can use the port.
func (e *exam) checkPort(c check, p rdmaPort, anyActive bool) bool {
	layer, state := sysfile.Read(p.dir, "link_layer"), p.word("state")
	if layer != "InfiniBand" && layer != "Ethernet" {
		c.say(Note, fmt.Sprintf("%v is neither InfiniBand nor RoCE, and is not used", p), "")
		return false
	}
	if state != "ACTIVE" {
		// The second port of a card often has no cable.
		level, remedy := Warning, "Check its cable and its switch port"
		if !anyActive || e.config.HCAs.Names() {
			level = Fault
		}
		if state == "INIT" || state == "ARMED" {
			level, remedy = Fault, "The link is up but unconfigured: start a subnet manager (opensm) on the fabric"
		} else if layer == "Ethernet" {
			remedy += ", and that its interface is up"
		}
		c.say(level, fmt.Sprintf("%v is %s (physical state %s)", p, state, p.word("phys_state")),
			fmt.Sprintf("%s. If it is not meant to be used, exclude it with NCCL_IB_HCA=^=%s, or set NCCL_IB_DISABLE=1.", remedy, p))
		return false
	}
	if err := e.OpenRDMA(p.device); err != nil {
		c.say(Fault, fmt.Sprintf("%s cannot be opened: %v", p.device, err),
			"Install libibverbs and its providers (rdma-core), build with cgo, and give a container /dev/infiniband.")
		return false
	}
	c.ok("%v is active: %s, %s", p, map[string]string{"InfiniBand": layer, "Ethernet": "RoCE"}[layer], cmp.Or(sysfile.Read(p.dir, "rate"), "rate unknown"))
	return layer != "Ethernet" || e.checkGIDs(p)
}

type gid struct {
	index   int
	address netip.Addr
	kind    string // "RoCE v2" or "IB/RoCE v1"
	netdev  string
}

func (g gid) String() string { return fmt.Sprintf("%d (%v, %s)", g.index, g.address, g.kind) }

func (g gid) routes() bool { return g.kind == "RoCE v2" && routable(g.address) }

// gids leaves out the table's empty entries, whose type cannot be read.
func (p rdmaPort) gids() (gids []gid) {
	for _, name := range sysfile.List(p.dir, "gids") {
		address, err := netip.ParseAddr(sysfile.Read(p.dir, "gids", name))
		kind := sysfile.Read(p.dir, "gid_attrs/types", name)
		if err == nil && !address.IsUnspecified() && kind != "" {
			index, _ := strconv.Atoi(name)
			gids = append(gids, gid{index, address.Unmap(), kind, sysfile.Read(p.dir, "gid_attrs/ndevs", name)})
		}
	}
	return gids
}

func (e *exam) checkGIDs(p rdmaPort) (usable bool) {
	c, gids, index := e.check("gids"), p.gids(), e.config.RDMA.GIDIndex
	routing := slices.DeleteFunc(slices.Clone(gids), func(g gid) bool { return !g.routes() })
	at := slices.IndexFunc(gids, func(g gid) bool { return g.index == index })
	const unset = "Unset NCCL_IB_GID_INDEX: goccl then tries each GID with traffic."
	switch {
	case len(gids) == 0:
		c.say(Fault, fmt.Sprintf("%v has no GID", p), "Give its interface an IP address. In a container, that interface must be in the container's network namespace.")
		return false
	case index >= 0 && at < 0:
		c.say(Fault, fmt.Sprintf("NCCL_IB_GID_INDEX=%d matches nothing on %v, which has %s", index, p, some(namesOf(gids, gid.String))), unset)
		return false
	case len(routing) == 0:
		c.say(Warning, fmt.Sprintf("%v has only GIDs that cross no router: %s", p, some(namesOf(gids, gid.String))),
			fmt.Sprintf("Give %s an IP address, and enable RoCE v2.", cmp.Or(gids[0].netdev, "its interface")))
	case at >= 0 && !gids[at].routes():
		c.say(Warning, fmt.Sprintf("NCCL_IB_GID_INDEX picks %v on %v, which crosses no router; %v does", gids[at], p, routing[0]), unset)
	default:
		c.ok("%v can route from GID %s", p, some(namesOf(routing, gid.String)))
	}
	return true
}

func (e *exam) checkLockLimit() {
	const remedy = "Raise it to unlimited: ulimit -l, /etc/security/limits.conf, LimitMEMLOCK=infinity for slurmd or containerd, or docker --ulimit memlock=-1."
	text := fmt.Sprintf("the limit on locked memory is %d KiB", e.LockLimit>>10)
	switch c := e.check("memlock"); {
	case e.LockLimit == math.MaxInt64:
		c.ok("locked memory is unlimited")
	case len(e.ports) == 0:
		c.ok("%s, which only RDMA would mind", text)
	case e.LockLimit < ib.LeastLockLimit:
		c.say(Fault, fmt.Sprintf("%s, and RDMA needs at least %d KiB", text, ib.LeastLockLimit>>10), remedy)
		e.ports, e.noRDMA = nil, "the limit on locked memory is too low"
	case e.LockLimit < ib.AmpleLockLimit:
		c.say(Warning, text+", so RDMA uses smaller buffers and copies more", remedy)
	default:
		c.say(Note, text+", of which a quarter may be buffers that are sent without a copy", remedy)
	}
}

// peerMemoryFiles exist if a module lets ibv_reg_mr take GPU memory.
var peerMemoryFiles = []string{
	"sys/module/nvidia_peermem/version", "sys/kernel/mm/memory_peers/nv_mem/version", "sys/kernel/mm/memory_peers/nv_mem_nc/version",
}

func (e *exam) checkGPUDirect() {
	if e.gpus == nil || len(e.ports) == 0 {
		return
	}
	var ways, lacks []string
	release := sysfile.Read(e.path("proc/sys/kernel/osrelease"))
	var major, minor int
	// Distributions backport it, so an old kernel rules dma-buf out only as far as can be seen.
	if n, _ := fmt.Sscanf(release, "%d.%d", &major, &minor); n == 2 && (major < 5 || major == 5 && minor < 12) {
		lacks = append(lacks, "Linux 5.12 or later (this is "+release+")")
	}
	if slices.ContainsFunc(e.gpus.GPUs, func(g GPU) bool { return !g.DMABuf }) {
		lacks = append(lacks, "a GPU driver that offers it")
	}
	if lacks == nil {
		ways = append(ways, "dma-buf")
	}
	if slices.ContainsFunc(peerMemoryFiles, func(file string) bool { return sysfile.Read(e.path(file)) != "" }) {
		ways = append(ways, "nvidia_peermem")
	}
	e.direct = strings.Join(ways, " or ")
	switch c := e.check("gpudirect"); {
	case ways != nil:
		c.ok("NICs can be given GPU memory through %s", e.direct)
	case len(e.directNICs()) == 0:
		c.say(Note, "there is neither nvidia_peermem nor dma-buf, but no GPU would use them: none is near enough to a NIC", "")
	default:
		c.say(Fault, "GPUDirect RDMA is missing, so data between hosts is staged in host memory: nvidia_peermem is not loaded, and dma-buf needs "+strings.Join(lacks, " and "),
			"Run `modprobe nvidia_peermem`, or install NVIDIA's open kernel modules on Linux 5.12 or later.")
	}
}
