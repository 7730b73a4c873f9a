package topo_test

import (
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/topo/topotest"
)

type fakeHost struct {
	topotest.Sysfs
}

func newFakeHost(t *testing.T, cpumaps ...string) fakeHost {
	return fakeHost{topotest.NewSysfs(t, cpumaps...)}
}

func (h fakeHost) detect(opts topo.Options) *topo.Machine {
	h.T.Helper()
	opts.Root = h.Root
	m, err := topo.Detect(opts)
	h.Must(err)
	checkRoundTrip(h.T, m)
	checkPaths(h.T, m)
	return m
}

func driver(gpus ...topo.GPUInfo) topo.GPUSource {
	return func() ([]topo.GPUInfo, error) { return gpus, nil }
}

const (
	gpuClass, nicClass = "0x030200", "0x020700"
	active, down       = "4: ACTIVE", "1: DOWN"
	virtual            = "sys/devices/virtual"
)

func TestDetectTwoSockets(t *testing.T) {
	h := newFakeHost(t, "0,0000000f", "1,000000f0", "0,00000000")
	left, right := h.Switch(0, 0), h.Switch(0x10000, 1)
	h.Write(left(3, gpuClass), "current_link_speed", "2.5 GT/s PCIe") // idle
	h.Write(right(3, gpuClass), "current_link_width", "8")
	slow := left(4, nicClass)
	h.Write(filepath.Dir(slow), "max_link_speed", "8 GT/s")
	h.RDMA(slow, "mlx5_0", active, down)
	h.RDMA(right(4, nicClass), "mlx5_1", active, active)
	h.RDMA(virtual, "rxe0", active)
	bond, member := h.Interface(virtual, "bond0", "up", "50000"), h.Interface(right(5, "0x020000"), "eth0", "up", "25000")
	h.Link(member, "master", bond)
	h.Link(bond, "lower_eth0", member)
	h.Interface(virtual, "eth1", "down", "")
	h.Interface(virtual, "tun0", "unknown", "-1")
	h.Write(h.Interface(virtual, "lo", "unknown", ""), "flags", "0x9")

	link := func(busID string) []topo.NVLinkEnd {
		return []topo.NVLinkEnd{{Kind: topo.GPUKind, BusID: busID}, {Kind: topo.GPUKind, BusID: busID}, {Kind: topo.GPUKind, BusID: "0000:77:00.0"}}
	}
	m := h.detect(topo.Options{GPUs: driver(
		topo.GPUInfo{Dev: 0, BusID: "00000000:03:00.0", UUID: "GPU-aa", SM: 80, NVLinks: link("00010000:03:00.0")},
		topo.GPUInfo{Dev: 1, BusID: "00010000:03:00.0", UUID: "GPU-bb", SM: 80, NVLinks: link("00000000:03:00.0")},
	)})
	prints(t, "NUMA nodes", m.NUMANodes, "[NUMA node 0 NUMA node 1]")
	prints(t, "CPUs", m.GPUByUUID("BB").NUMA().CPUs, "[4 5 6 7 32]")
	prints(t, "NICs", m.NICs, "[mlx5_0 rxe0 tun0 mlx5_1:1 mlx5_1:2 bond0]")
	prints(t, "idle GPU", m.GPUs[0].Uplink, "GPU 0 to PCIe switch 0000:01:00.0 (PCIe Gen4 x16, 24 GB/s)")
	prints(t, "narrowed GPU", m.GPUs[1].Uplink.Spec(), "PCIe Gen4 x8, 12 GB/s")
	prints(t, "slow port above", m.NICs[0].PCIe.Spec(), "PCIe Gen3 x16, 12 GB/s")
	prints(t, "bond", m.NICs[5].BusID, "10000:05:00.0")
	prints(t, "nearest", m.NearestNICs(m.GPUs[1]), "[mlx5_1:1 mlx5_1:2]")
	prints(t, "sockets", m.Route(m.NUMANodes[0].Node, m.NUMANodes[1].Node).GBps, "22")
	equal(t, "NVLink", describePath(m.GPUPath(m.GPUs[0], m.GPUs[1])), "NVL direct=true 40")

	m = h.detect(topo.Options{
		KeepRDMA:      func(device string, port int) bool { return device == "mlx5_1" && port == 2 },
		KeepInterface: func(name string) bool { return name == "eth0" },
	})
	prints(t, "filtered", m.NICs, "[mlx5_1 eth0]")
}

func TestDetectWithoutSysfs(t *testing.T) {
	h := fakeHost{topotest.Sysfs{T: t, Root: t.TempDir()}}
	prints(t, "nodes", h.detect(topo.Options{}).Nodes, "[NUMA node 0]")
	hidden := []topo.NVLinkEnd{{Kind: topo.NVSwitchKind}, {Kind: topo.NVSwitchKind, BusID: "FFFFFFFF:FF:FF.0"}}
	m := h.detect(topo.Options{GPUs: driver(
		topo.GPUInfo{Dev: 2, BusID: "00000000:0A:00.0", SM: 90, PCIeGen: 5, PCIeWidth: 16, NVLinks: hidden},
		topo.GPUInfo{Dev: 5, UUID: "GPU-without-bus-id", SM: 90, NVLinks: hidden},
	)})
	prints(t, "link from the driver", m.GPUByDev(2).Uplink.Spec(), "PCIe Gen5 x16, 48 GB/s")
	equal(t, "uniform", fmt.Sprint(m.Uniform()), "41.2 true")
}

func TestDetectWithAFailingDriver(t *testing.T) {
	h, lost := newFakeHost(t, "f"), errors.New("GPU 1 is lost")
	if _, err := topo.Detect(topo.Options{Root: h.Root, GPUs: func() ([]topo.GPUInfo, error) { return nil, lost }}); !errors.Is(err, lost) {
		t.Errorf("got %v", err)
	}
	if _, err := topo.Detect(topo.Options{Root: h.Root, GPUs: driver(topo.GPUInfo{BusID: "../x"})}); err == nil {
		t.Error("a bad bus id passed")
	}
	some := func() ([]topo.GPUInfo, error) { return []topo.GPUInfo{{BusID: "01:00.0"}}, lost }
	hasNote(t, h.detect(topo.Options{GPUs: some}), "GPU 1 is lost")
}

// flatVM hides its switches and its devices' NUMA nodes, as cloud machines do.
func flatVM(t *testing.T) (fakeHost, topo.GPUSource) {
	h := newFakeHost(t, "0f", "f0")
	device := func(domain, class string) string {
		dir := h.PCI("sys/devices/vmbus/pci"+domain+":00", domain+":00:00.0", class, -1)
		h.Write(dir, "max_link_speed", "Unknown", "max_link_width", "255")
		return dir
	}
	device("0001", gpuClass)
	device("0004", gpuClass)
	h.RDMA(device("0101", nicClass), "mlx5_0", active)
	links := []topo.NVLinkEnd{{Kind: topo.NVSwitchKind}}
	return h, driver(
		topo.GPUInfo{Dev: 0, BusID: "0001:00:00.0", UUID: "GPU-aa", SM: 80, NVLinks: links},
		topo.GPUInfo{Dev: 1, BusID: "0004:00:00.0", UUID: "GPU-bb", SM: 80, NVLinks: links},
	)
}

func TestPartialFileDecidesStructure(t *testing.T) {
	h, gpus := flatVM(t)
	m := h.detect(topo.Options{GPUs: gpus})
	equal(t, "without a file", describePath(m.NICPath(m.GPUs[0], m.NICs[0])), "PHB direct=false 12")
	equal(t, "NUMA node without a file", m.GPUs[0].NUMA().Number, -1)

	h.Write("var/run/nvidia-topologyd", "virtualTopology.xml", partialFile)
	m = h.detect(topo.Options{GPUs: gpus})
	prints(t, "the file's absent GPU is dropped, and the unlisted one added", m.GPUs, "[GPU 0 GPU 1]")
	equal(t, "path", describePath(m.NICPath(m.GPUByUUID("GPU-aa"), m.NICs[0])), "PIX direct=true 24")
	prints(t, "CPUs", m.GPUs[0].NUMA().CPUs, "[0 1 2 3]")
	equal(t, "NVLinks", m.GPUPath(m.GPUs[0], m.GPUs[1]).Type, topo.NVL)
	prints(t, "NIC", m.NICs[0].Uplink, "mlx5_0 (200 Gb/s line, 25 GB/s)")
}

func TestFullFileWinsButNotOverIdentity(t *testing.T) {
	h, gpus := flatVM(t)
	h.Write("etc", "topo.xml", `<system version="1"><cpu numaid="1" affinity="ff00" host_hash="0x1">
		<pci busid="0001:00:00.0"><gpu sm="90" uuid="GPU-other"><nvlink count="18" tclass="0x068000"/></gpu></pci>
		<pci busid="0009:00:00.0"><gpu dev="0"/></pci>
		<nic><net name="mlx5_0" speed="180000" port="2"/><net name="mlx5_9" port="1"/></nic>
	</cpu><cpu numaid="7"/></system>`)
	m := h.detect(topo.Options{GPUs: gpus, File: filepath.Join(h.Root, "etc/topo.xml")})
	prints(t, "NUMA nodes", m.NUMANodes, "[NUMA node -1 NUMA node 0 NUMA node 1]")
	prints(t, "GPUs", m.GPUs, "[GPU 0 GPU 1]")
	g := m.GPUByUUID("GPU-aa")
	prints(t, "NVLinks", g.Links[0].Spec(), "NVLink x18, 370.8 GB/s")
	prints(t, "CPUs", g.NUMA().CPUs[0], "8")
	prints(t, "NICs", m.NICs, "[mlx5_0]")
	equal(t, "NIC", fmt.Sprint(m.NICs[0].NUMA(), m.NICs[0].GBps, m.NICs[0].Port, m.NICs[0].GDR), "NUMA node 1 22.5 1 true")
}

func TestAssumptionsInADumpYieldToDetection(t *testing.T) {
	h, gpus := flatVM(t)
	laptop, err := topo.Parse("partial.xml", []byte(partialFile), topo.Options{})
	h.Must(err)
	h.Write("etc", "topo.xml", string(laptop.XML()))
	m := h.detect(topo.Options{GPUs: gpus, File: filepath.Join(h.Root, "etc/topo.xml")})
	if xml := string(m.XML()); strings.Contains(xml, "assumed") || m.NICPath(m.GPUs[0], m.NICs[0]).Type != topo.PIX {
		t.Error(xml)
	}
}

func TestDetectSixtyFourGPUsAndThreeHundredPorts(t *testing.T) {
	h := newFakeHost(t, "0f", "f0")
	for s := range 4 {
		plug := h.Switch(s, s/2)
		for i := range 16 {
			h.Write(plug(3+i, gpuClass), "vendor", "0x10de")
		}
		for i := range 25 {
			h.RDMA(plug(19+i, nicClass), fmt.Sprint("mlx5_", 25*s+i), active, active, active)
		}
	}
	m := h.detect(topo.Options{GPUs: topo.SysfsGPUs(h.Root)})
	prints(t, "devices", []int{len(m.GPUs), len(m.NICs)}, "[64 300]")
	for _, g := range m.GPUs {
		if nics := m.NearestNICs(g); len(nics) < 4 || len(nics) > 5 || m.NICPath(g, nics[0]).Type != topo.PIX {
			t.Errorf("%v has %v", g, nics)
		}
	}
}

func TestDetectThisHost(t *testing.T) {
	m := fakeHost{topotest.Sysfs{T: t}}.detect(topo.Options{GPUs: topo.SysfsGPUs("")})
	t.Logf("\n%s", m.XML())
	nodes, _ := filepath.Glob("/sys/devices/system/node/node*/cpu0") // the pattern is valid
	for _, path := range nodes {
		equal(t, "the node of CPU 0", fmt.Sprint("node", m.NUMAOfCPU(0).Number), filepath.Base(filepath.Dir(path)))
	}
}

func BenchmarkDetectWithoutGPUs(b *testing.B) {
	for b.Loop() {
		if _, err := topo.Detect(topo.Options{}); err != nil {
			b.Fatal(err)
		}
	}
}
