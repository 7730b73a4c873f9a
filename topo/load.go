package topo

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
)

// Options select what a Machine holds and which paths it allows. The zero value
// gives NCCL's defaults and looks for no GPU.
type Options struct {
	// File is NCCL_TOPO_FILE, which Detect merges with what it finds. If it is
	// empty, the file of a virtual machine's nvidia-topologyd is used if present.
	File string
	// Root is the directory in which Detect finds sys, proc and var; "/" if empty.
	Root string
	// GPUs tells Detect of the GPUs: nvml.GPUs, [SysfsGPUs], or nil for none.
	GPUs GPUSource

	// P2PLevel is the farthest path over which a GPU addresses another's memory.
	// Auto is PXB, or SYS for two GPUs on an AMD CPU. LOC turns P2P off.
	P2PLevel PathType
	// GDRLevel is the farthest path over which a NIC addresses a GPU's memory.
	// Auto is P2C. LOC turns GPUDirect RDMA off.
	GDRLevel PathType

	// KeepRDMA and KeepInterface filter the NICs. Nil keeps all. The name is
	// empty for a NIC that a partial file only implies.
	KeepRDMA      func(device string, port int) bool
	KeepInterface func(name string) bool
}

const topologydFile = "var/run/nvidia-topologyd/virtualTopology.xml"

// Detect describes the running host. With a topology file, the file decides
// where devices sit and its attributes win; detection decides which devices
// exist and fills in the rest. Whatever sysfs hides is left out or assumed.
func Detect(opts Options) (*Machine, error) {
	sys := newSysfs(opts.Root)
	var notes []string
	var gpus []GPUInfo
	if opts.GPUs != nil {
		var err error
		if gpus, err = opts.GPUs(); err != nil {
			if len(gpus) == 0 {
				return nil, fmt.Errorf("detect GPUs: %w", err)
			}
			notes = append(notes, fmt.Sprintf("some GPUs are left out: %v", err))
		}
	}
	root, err := sys.scan(gpus, opts)
	if err != nil {
		return nil, err
	}

	file := opts.File
	if file == "" {
		file = filepath.Join(sys.root, topologydFile)
	}
	data, err := readFile(file)
	if opts.File == "" && (errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission)) {
		return build(root, opts, notes), nil
	}
	if err != nil {
		return nil, err
	}
	given, ignored, err := parse(file, data)
	if err != nil {
		return nil, err
	}
	if err := checkCounts(file, given); err != nil {
		return nil, err
	}
	return build(merge(given, root), opts, append(notes, ignored...)), nil
}

// Load describes a host from a topology file alone, without looking at the
// running one. What a partial file leaves out is inferred from PCI classes and
// listed in [Machine.Notes]. Of opts, the levels and the NIC filters apply.
func Load(path string, opts Options) (*Machine, error) {
	data, err := readFile(path)
	if err != nil {
		return nil, err
	}
	return Parse(path, data, opts)
}

// Parse is [Load] for a file's content. Errors are of type [*FileError] and call
// the file name.
func Parse(name string, data []byte, opts Options) (*Machine, error) {
	root, notes, err := parse(name, data)
	if err != nil {
		return nil, err
	}
	if root.attrs[completeAttr] == "" {
		infer(root)
	}
	if err := checkCounts(name, root); err != nil {
		return nil, err
	}
	root.remove(func(e, _ *element) bool { return e.name == "net" && !opts.keeps(e) })
	return build(root, opts, notes), nil
}

func (o Options) keeps(net *element) bool {
	if isRDMA(net) {
		return o.KeepRDMA == nil || o.KeepRDMA(net.attrs["name"], net.number("port", 1))
	}
	return o.KeepInterface == nil || o.KeepInterface(net.attrs["name"])
}

// isRDMA relies on NCCL giving sockets port 0 and RDMA ports a number from 1.
func isRDMA(net *element) bool {
	return net.number("port", net.number("gdr", 0)) > 0
}

// Fuse joins the views that ranks of one host have of it, where each may see
// only its own GPU and NIC. If views disagree, the first wins, as it does for the
// levels. GPUs whose dev numbers collide are numbered anew in bus order.
func Fuse(first *Machine, others ...*Machine) *Machine {
	root := first.root.clone()
	notes := slices.Clone(first.sourceNotes)
	for _, m := range others {
		graft(root, m.root)
		notes = append(notes, m.sourceNotes...)
	}
	return build(root, first.opts, notes)
}

// Restrict returns the machine with only the GPUs of these dev numbers, which
// they keep. It keeps all NUMA nodes and NICs.
func (m *Machine) Restrict(devs ...int) (*Machine, error) {
	for i, dev := range devs {
		if len(m.GPUs) == 0 {
			return nil, errors.New("the machine has no GPU")
		}
		if m.GPUByDev(dev) == nil {
			return nil, fmt.Errorf("no GPU %d: the machine has %v", dev, m.devs())
		}
		if slices.Contains(devs[:i], dev) {
			return nil, fmt.Errorf("GPU %d is listed twice", dev)
		}
	}
	root := m.root.clone()
	root.remove(func(e, _ *element) bool {
		return e.name == "gpu" && !slices.Contains(devs, e.number("dev", -1))
	})
	return build(root, m.opts, m.sourceNotes), nil
}
