package ib

import (
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/cuda/cudatest"
	"github.com/goccl/goccl/internal/verbs"
	"github.com/goccl/goccl/internal/verbs/guesttest"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/topo/topotest"
	"github.com/goccl/goccl/transport"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func withHCAs(t *testing.T, list string) *config.Config {
	cfg, err := config.Parse(func(name string) (string, bool) {
		return map[string]string{"NCCL_IB_HCA": list}[name], name == "NCCL_IB_HCA"
	})
	must(t, err)
	return cfg
}

func TestInventory(t *testing.T) {
	class := t.TempDir()
	for dir, facts := range map[string][2]string{
		"mlx5_0/ports/1": {"4: ACTIVE", "InfiniBand"},
		"mlx5_1/ports/1": {"4: ACTIVE", "Ethernet"},
		"mlx5_1/ports/2": {"1: DOWN", "Ethernet"},
		"efa_0/ports/1":  {"4: ACTIVE", "Unknown"},
	} {
		must(t, os.MkdirAll(filepath.Join(class, dir), 0o755))
		for i, name := range []string{"state", "link_layer"} {
			must(t, os.WriteFile(filepath.Join(class, dir, name), []byte(facts[i]+"\n"), 0o644))
		}
	}
	const all = "efa_0:1 (neither InfiniBand nor RoCE), mlx5_0:1, mlx5_1:1, mlx5_1:2 (down)"
	for list, want := range map[string]struct {
		ports   string
		refused bool
	}{
		"":                 {ports: "[mlx5_0:1 mlx5_1:1]"},
		"mlx5_1:1,^mlx5_0": {ports: "[mlx5_1:1]"},
		"mlx5_1:2":         {ports: "[]"},
		"^mlx5,efa":        {ports: "[]"},
		"mlx4":             {ports: "[]", refused: true},
	} {
		inv := takeInventory(class, withHCAs(t, list).HCAs)
		if got := fmt.Sprint(inv.ports); got != want.ports || strings.HasSuffix(inv.Absent(), all) != (got == "[]") {
			t.Errorf("%q gives %s, and the reason %q", list, got, inv.Absent())
		}
		if err := inv.CheckFilter(); (err != nil) != want.refused || err != nil && !strings.Contains(err.Error(), all) {
			t.Errorf("%q gives the error %v", list, err)
		}
	}
	// A cluster's conf file also reaches its machines without RDMA.
	if inv := takeInventory(filepath.Join(class, "absent"), withHCAs(t, "mlx5").HCAs); inv.Absent() == "" || inv.CheckFilter() != nil {
		t.Errorf("a machine without RDMA gives %+v", inv)
	}
}

func rocePorts(near int, numbers ...int) offer {
	o := offer{Near: near}
	for _, n := range numbers {
		o.Ports = append(o.Ports, port{fmt.Sprint("mlx5_", n), 1, true})
	}
	return o
}

func TestPairings(t *testing.T) {
	eighty := make([]int, 80)
	for i := range eighty {
		eighty[i] = i
	}
	for name, test := range map[string]struct {
		lead, other offer
		want        string
	}{
		"two near each":   {rocePorts(2, 0, 1), rocePorts(2, 0, 1), "[[0 0] [1 1]] [[0 1] [1 0]]"},
		"namesakes first": {rocePorts(1, 0, 1, 2), rocePorts(1, 2, 1, 0), "[[0 0]] [[0 2] [2 0] [0 1] [1 0] [1 1] [1 2]]"},
		"80 devices":      {rocePorts(80, eighty...), rocePorts(80, eighty...), "[[0 0] [1 1] [2 2] [3 3]] [[0 1] [1 0] [0 2] [2 0] [0 3] [1 2]]"},
		"mixed fabrics":   {offer{Near: 1, Ports: []port{{"ib", 1, false}, {"eth", 1, true}}}, rocePorts(1, 0), "[] [[1 0]]"},
	} {
		if got := fmt.Sprint(pairings(test.lead, test.other)); got != test.want {
			t.Errorf("%s: got %s, want %s", name, got, test.want)
		}
	}
}

// table lists each address as RoCE v1 and then as v2, as NICs do.
func table(mtu int, addresses ...string) portState {
	s := portState{MTU: mtu}
	for _, address := range addresses {
		for _, kind := range []verbs.GIDType{verbs.RoCEv1, verbs.RoCEv2} {
			s.GIDs = append(s.GIDs, verbs.GID{Raw: netip.MustParseAddr(address).As16(), Index: uint32(len(s.GIDs)), Type: kind})
		}
	}
	return s
}

func TestBothEndsTryTheSamePathsLikeliestFirst(t *testing.T) {
	a, b := table(4096, "fe80::1", "192.0.2.1", "2001:db8::1", "198.51.100.1"), table(1024, "fe80::2", "2001:db8::2", "198.51.100.2")
	roce := port{Number: 1, RoCE: true}
	there, back := paths(roce, a, b, true, config.RDMA{}), paths(roce, b, a, false, config.RDMA{})
	var indexes []int
	for i, way := range there {
		indexes = append(indexes, way.GIDIndex)
		if way.PeerGID != b.GIDs[back[i].GIDIndex].Raw || back[i].PeerGID != a.GIDs[way.GIDIndex].Raw || way.MTU != 1024 || !way.Global {
			t.Errorf("path %d is %+v there and %+v back", i, way, back[i])
		}
	}
	if want := []int{7, 3, 5, 1}; !slices.Equal(indexes[:4], want) {
		t.Errorf("the GIDs are tried in the order %v, want first %v", indexes, want)
	}
}

func TestInfiniBandRoutesByLIDWithinASubnet(t *testing.T) {
	at := func(address string, lid uint16) portState {
		return portState{verbs.Port{MTU: 4096, LID: lid}, []verbs.GID{{Raw: netip.MustParseAddr(address).As16()}}}
	}
	settings := config.RDMA{Timeout: 18, Retries: 5, TrafficClass: 106, ServiceLevel: 3, PKeyIndex: 2}
	for address, global := range map[string]bool{"fe80::2": false, "fec0:0:0:1::2": true} {
		want := verbs.Path{
			Port: 2, MTU: 4096, Global: global, PeerGID: netip.MustParseAddr(address).As16(), PeerLID: 9,
			Timeout: 18, Retries: 5, TrafficClass: 106, ServiceLevel: 3, PKeyIndex: 2,
		}
		if got := paths(port{Number: 2}, at("fe80::1", 4), at(address, 9), true, settings); !slices.Equal(got, []verbs.Path{want}) {
			t.Errorf("to %s: got %+v, want %+v", address, got, want)
		}
	}
}

// placed returns a transport that takes the machine's NICs for its own.
func placed(t *testing.T, m *topo.Machine) *Transport {
	tr := &Transport{config: withHCAs(t, "")}
	for _, nic := range m.NICs {
		tr.ports = append(tr.ports, port{nic.Name, nic.Port, false})
	}
	return tr
}

func TestRanksDivideTheNICs(t *testing.T) {
	m, err := topo.Load(topotest.Fixture(t, topotest.Switched), topo.Options{})
	must(t, err)
	users := map[port]int{}
	for seat := range 4 {
		tr := placed(t, m)
		tr.PlaceHost(m, -1, seat, 4)
		for _, p := range tr.host.Ports[:tr.host.Near] {
			users[p]++
		}
		if tr.host.Near != 2 || len(tr.host.Ports) != 8 {
			t.Errorf("seat %d has %+v, want two near ports of eight", seat, tr.host)
		}
	}
	if len(users) != 8 {
		t.Errorf("the ports' users are %v", users)
	}
}

func TestGPUDirectNeedsTheTopology(t *testing.T) {
	for level, want := range map[topo.PathType]bool{topo.Auto: true, topo.LOC: false} {
		m := guesttest.Machine(t, topo.Options{GDRLevel: level}, "mlx5_0")
		tr := placed(t, m)
		if tr.PlaceGPU(m, m.GPUs[0]); tr.direct.hopeful.Load() != want {
			t.Errorf("at level %v GPUDirect is tried: %v", level, !want)
		}
	}
}

func TestNICsReadTheGPUWhereNCCLsWould(t *testing.T) {
	const second = `<pci busid="eeee:02:00.0" class="0x030200" link_speed="16.0 GT/s PCIe" link_width="16"><gpu dev="1" sm="90" gdr="1"/></pci></pci></cpu>`
	lone := guesttest.Hardware("mlx5_0")
	pair := strings.Replace(lone, "</pci></cpu>", second, 1)
	volta := strings.NewReplacer(`sm="90"`, `sm="70"`).Replace
	wire := func(xml string, dev int, target string) string {
		head := fmt.Sprintf(`<gpu dev="%d" sm="90" gdr="1"`, dev)
		return strings.Replace(xml, head+"/>", fmt.Sprintf(`%s><nvlink target=%q count="2" tclass="0x030200"/></gpu>`, head, target), 1)
	}
	for name, test := range map[string]struct {
		xml     string
		setting int
		want    bool
	}{
		"Hopper":          {pair, -1, true},
		"Hopper, refused": {pair, 0, false},
		"Volta on PCIe":   {volta(pair), -1, false},
		"Volta, asked":    {volta(pair), 1, true},
		"a lone Volta":    {volta(lone), -1, true},
		"Volta on NVLink": {volta(wire(wire(pair, 0, "eeee:02:00.0"), 1, "eeee:01:00.0")), -1, true},
	} {
		m, err := topo.Parse(name, []byte(test.xml), topo.Options{})
		must(t, err)
		tr := placed(t, m)
		tr.config.RDMA.GPURead = test.setting
		if tr.PlaceGPU(m, m.GPUs[0]); tr.direct.reads != test.want {
			t.Errorf("%s: NICs read the GPU: %v", name, !test.want)
		}
	}
}

// Staged, what the GPU sends and what the NIC receives both go up the switch's one link.
func TestStagingIsPredictedToHalveTheRate(t *testing.T) {
	m := guesttest.Machine(t, topo.Options{}, "mlx5_0")
	var staged, direct float64
	_, err := fmt.Sscanf(predictLoss(m, m.GPUs[0], true), "predicted %g GB/s each way in place of %g,", &staged, &direct)
	if must(t, err); direct > 24 || direct < 18 || math.Abs(staged/direct-0.5) > 0.06 {
		t.Errorf("%g GB/s staged and %g direct, on PCIe links of 24", staged, direct)
	}
}

// fakeStack is a NIC and a GPU driver, of which each part may refuse.
type fakeStack struct {
	exportErr, dmabufErr, peermemErr error
	calls                            []string
	fd                               int
}

func (f *fakeStack) ExportDMABuf(cuda.Ptr, int) (_ int, err error) {
	if f.exportErr != nil {
		return -1, f.exportErr
	}
	f.fd, err = unix.MemfdCreate("dma-buf", unix.MFD_CLOEXEC)
	return f.fd, err
}

func (f *fakeStack) RegisterDMABuf(int, uintptr, int, verbs.Access) (*verbs.MR, error) {
	f.calls = append(f.calls, "dma-buf")
	return new(verbs.MR), f.dmabufErr
}

func (f *fakeStack) Register(uintptr, int, verbs.Access) (*verbs.MR, error) {
	f.calls = append(f.calls, "peermem")
	return new(verbs.MR), f.peermemErr
}

func TestDMABufComesBeforePeermem(t *testing.T) {
	for _, test := range []struct {
		fakeStack
		want string
	}{
		{fakeStack{}, "[dma-buf] <nil>"},
		{fakeStack{exportErr: unix.ENOTSUP}, "[peermem] <nil>"},
		{fakeStack{dmabufErr: unix.ENOTSUP}, "[dma-buf peermem] <nil>"},
		{fakeStack{dmabufErr: unix.ENOTSUP, peermemErr: unix.EFAULT}, "[dma-buf peermem] dma-buf: operation not supported; nvidia_peermem: bad address"},
	} {
		_, err := registerGPU(&test.fakeStack, &test.fakeStack, gpuPage, gpuPage)
		if got := fmt.Sprint(test.calls, " ", err); got != test.want {
			t.Errorf("got %s, want %s", got, test.want)
		}
		if _, err := unix.FcntlInt(uintptr(test.fd), unix.F_GETFD, 0); test.exportErr == nil && !errors.Is(err, unix.EBADF) {
			t.Error("the dma-buf stays open")
		}
	}
}

func TestRDMAStagesWithOneWarningIfGPUDirectFails(t *testing.T) {
	guesttest.Require(t)
	cudatest.Require(t)
	device, err := cuda.Open(0)
	must(t, err)
	for cause, register := range map[string]func(gpuRegistrar, gpuExporter, cuda.Ptr, int) (*verbs.MR, error){
		"nvidia_peermem: bad address": func(_ gpuRegistrar, g gpuExporter, p cuda.Ptr, size int) (*verbs.MR, error) {
			return registerGPU(&fakeStack{peermemErr: unix.EFAULT}, g, p, size)
		},
		// The NIC keeps the old pages, and the emulated GPU gets new ones.
		"did not reach the GPU": func(n gpuRegistrar, g gpuExporter, p cuda.Ptr, size int) (*verbs.MR, error) {
			mr, err := registerGPU(n, g, p, size)
			const fresh = unix.MAP_FIXED | unix.MAP_PRIVATE | unix.MAP_ANONYMOUS
			if _, _, errno := unix.Syscall6(unix.SYS_MMAP, uintptr(p), uintptr(size), unix.PROT_READ|unix.PROT_WRITE, fresh, 0, 0); errno != 0 {
				t.Error(errno)
			}
			return mr, err
		},
	} {
		var log guesttest.Log
		tr, m := New(withHCAs(t, "=rxe0"), slog.New(slog.NewTextHandler(&log, nil))), guesttest.Machine(t, topo.Options{}, "rxe0")
		tr.PlaceGPU(m, m.GPUs[0])
		tr.direct.register = register
		for range 2 {
			if tr.tryGPUDirect(&transport.DeviceSpec{Device: device, Geometry: gpu.Geometry{Lanes: 1, LineBytes: 512, SlotBytes: 4096}}, 0) != nil {
				t.Errorf("GPUDirect is used despite %q", cause)
			}
		}
		log.Once(t, "WARN", cause, "load nvidia_peermem", "dma-buf", "each way in place of")

		tr.config.Strict = true
		tr.direct.hopeful.Store(true)
		_, err := tr.Device(t.Context(), nil, &transport.DeviceSpec{Device: device, Geometry: gpu.Geometry{Lanes: 1, LineBytes: 512, SlotBytes: 4096}})
		if !errors.Is(err, transport.ErrStrict) || !strings.Contains(err.Error(), cause) {
			t.Errorf("strict settings gave %v", err)
		}
	}
}
