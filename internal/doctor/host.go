package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/planner"
	"github.com/goccl/goccl/internal/sysfile"
	"github.com/goccl/goccl/internal/verbs"
	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/transport/ib"
)

// Host is where the checks get their facts.
type Host struct {
	Name string
	// Root is the directory that holds sys and proc.
	Root    string
	Environ []string
	// Config is nil if the settings are malformed, and then ConfigErr says how.
	Config    *config.Config
	ConfigErr error
	Detect    func(topo.Options) (*topo.Machine, error)
	// Interfaces are those that are up.
	Interfaces []Interface
	Cores      int   // that the process may run on
	LockLimit  int64 // bytes that it may register with a NIC
	OpenRDMA   func(device string) error
	// TestGPUs is nil on a rank that leaves its host's GPUs to another.
	TestGPUs func(context.Context) (*GPUTest, error)
}

// Interface is a network interface, with the addresses that other hosts might reach.
type Interface struct {
	Name  string
	Addrs []netip.Addr
}

// ThisHost returns the host that the process runs on.
func ThisHost(detect func(topo.Options) (*topo.Machine, error)) *Host {
	name, _ := os.Hostname() // it only labels the report
	cfg, err := config.Load()
	return &Host{
		Name: name, Root: "/", Environ: os.Environ(), Config: cfg, ConfigErr: err, Detect: detect,
		Interfaces: interfaces(), Cores: runtime.NumCPU(), LockLimit: ib.LockLimit(), OpenRDMA: openRDMA, TestGPUs: testGPUs,
	}
}

func interfaces() (up []Interface) {
	all, _ := net.Interfaces() // without any, the network check says so
	for _, nic := range all {
		if nic.Flags&net.FlagUp == 0 {
			continue
		}
		found := Interface{Name: nic.Name}
		addrs, _ := nic.Addrs()
		for _, a := range addrs {
			if prefix, err := netip.ParsePrefix(a.String()); err == nil && routable(prefix.Addr()) {
				found.Addrs = append(found.Addrs, prefix.Addr())
			}
		}
		up = append(up, found)
	}
	return up
}

// routable leaves out IPv6 link-local addresses, whose zone means nothing on another host.
func routable(ip netip.Addr) bool { return ip.IsGlobalUnicast() || ip.Is4() && ip.IsLinkLocalUnicast() }

func openRDMA(name string) error {
	device, err := verbs.Open(name)
	if err != nil {
		return err
	}
	return device.Close()
}

// exam is the checks of one host, and what they learn for each other.
type exam struct {
	*Host
	report  *Report
	config  *config.Config
	machine *topo.Machine
	virtual bool

	ports   []rdmaPort // that a job can use
	noRDMA  string     // why there are none
	sockets []string   // the interfaces that it can use
	gpus    *GPUTest   // nil if CUDA is absent or was not tried
	direct  string     // how NICs reach GPU memory, or ""
}

func (h *Host) examine(ctx context.Context) *exam {
	e := &exam{Host: h, report: &Report{Host: h.Name, Ranks: 1, Findings: []Finding{}, Links: []Link{}}}
	e.virtual = e.inVirtualMachine()
	e.checkSettings()
	e.checkTopology(ctx)
	e.checkInterfaces()
	e.checkRDMA()
	e.checkLockLimit()
	e.checkGPUs(ctx)
	e.checkGPUDirect()
	e.checkPCIeLinks() // after the GPUs have been woken
	e.checkACS()
	e.checkIOMMU()
	e.checkCPU()
	e.listUses()
	return e
}

func (e *exam) check(name string) check { return check{e.report, name} }

func (h *Host) path(parts ...string) string { return filepath.Join(h.Root, filepath.Join(parts...)) }

func (h *Host) getenv(name string) string {
	for _, entry := range h.Environ {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}

// outwait leaves f behind when ctx ends: a sick GPU can hold its driver's calls for ever.
func outwait[T any](ctx context.Context, f func() (*T, error)) (*T, error) {
	var value *T
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = f()
		done <- err
	}()
	select {
	case err := <-done:
		return value, err
	case <-ctx.Done():
		return nil, fmt.Errorf("the GPU driver does not answer: %w", context.Cause(ctx))
	}
}

func (e *exam) inVirtualMachine() bool {
	first, _, _ := strings.Cut(sysfile.Read(e.path("proc/cpuinfo")), "\n\n")
	return slices.Contains(strings.Fields(first), "hypervisor") || sysfile.Read(e.path("sys/class/dmi/id/sys_vendor")) == "QEMU"
}

func (e *exam) checkTopology(ctx context.Context) {
	c, opts := e.check("topology"), planner.TopoOptions(e.config)
	const remedy = "Correct the file or its name, or unset the setting. `goccl topo --file FILE` reads it as a job does."
	detect := func() (*topo.Machine, error) { return e.Detect(opts) }
	m, err := outwait(ctx, detect)
	if err != nil && opts.File != "" && ctx.Err() == nil {
		if _, fileErr := topo.Load(opts.File, opts); fileErr != nil {
			c.say(Fault, "NCCL_TOPO_FILE: "+fileErr.Error(), remedy)
			opts.File = ""
			m, err = outwait(ctx, detect)
		}
	}
	if _, inFile := errors.AsType[*topo.FileError](err); inFile {
		c.say(Fault, err.Error(), remedy)
	} else if err != nil {
		c.say(Fault, err.Error(), "See whether nvidia-smi works. After a driver update, reboot or reload its modules.")
	}
	if e.machine = m; err != nil {
		e.machine = new(topo.Machine)
	}
	if overlay := e.config.TopoOverlay; overlay != "" {
		if _, err := topo.Load(overlay, opts); err != nil {
			c.say(Fault, "GOCCL_TOPO_OVERLAY: "+err.Error(), remedy)
		} else {
			c.say(Note, "jobs plan for "+overlay+", not for this hardware", "Unset GOCCL_TOPO_OVERLAY, unless that is meant.")
		}
	}
}
