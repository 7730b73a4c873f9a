package doctor

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/topo/topotest"
)

// server is a sound host: two GPUs and a RoCE NIC under one PCIe switch.
type server struct {
	topotest.Sysfs
	*Host
	gpu0, nic, port string // directories
	test            *GPUTest
}

func newServer(t *testing.T) *server {
	s := &server{Sysfs: topotest.NewSysfs(t, "ff")}
	plug := s.Switch(0, 0)
	s.gpu0, s.nic = plug(3, "0x030200"), plug(5, "0x020000")
	for _, dir := range []string{s.gpu0, plug(4, "0x030200"), s.nic} {
		s.Write(dir, "current_link_speed", "16.0 GT/s PCIe", "current_link_width", "16")
		s.acs(dir, 0x01) // source validation alone
	}
	s.port = s.RDMA(s.nic, "mlx5_0", "4: ACTIVE") + "/1"
	s.Write(s.port, "link_layer", "Ethernet", "phys_state", "5: LinkUp")
	s.Write(s.port+"/gids", "0", "fe80:0000:0000:0000:0000:00ff:fe00:0001", "1", "0000:0000:0000:0000:0000:ffff:0a00:0001", "2", "0000:0000:0000:0000:0000:0000:0000:0000")
	s.Write(s.port+"/gid_attrs/types", "0", "IB/RoCE v1", "1", "RoCE v2")
	s.Write(s.port+"/gid_attrs/ndevs", "0", "eth0", "1", "eth0")
	s.Write("proc/sys/kernel", "osrelease", "6.8.0-45-generic")
	s.test = &GPUTest{GPUs: []GPU{{"A100", "0000:03:00.0", true}, {"A100", "0000:04:00.0", true}}, Outcomes: [][]error{{nil, nil}, {nil, nil}}}
	s.Host = &Host{
		Name: "server", Root: s.Sysfs.Root, Cores: 8, LockLimit: math.MaxInt64,
		Interfaces: []Interface{{Name: "lo"}, {"eth0", []netip.Addr{netip.MustParseAddr("10.0.0.1")}}},
		OpenRDMA:   func(string) error { return nil },
		TestGPUs:   func(context.Context) (*GPUTest, error) { return s.test, nil },
		Detect: func(opts topo.Options) (*topo.Machine, error) {
			opts.Root, opts.GPUs = s.Sysfs.Root, func() ([]topo.GPUInfo, error) {
				return []topo.GPUInfo{{Dev: 0, BusID: "0000:03:00.0", SM: 80}, {Dev: 1, BusID: "0000:04:00.0", SM: 80}}, nil
			}
			return topo.Detect(opts)
		},
	}
	return s
}

// acs gives the port above a device a config space whose second capability is ACS.
func (s *server) acs(device string, control uint16) {
	space := make([]byte, 4096)
	binary.LittleEndian.PutUint32(space[0x100:], 0x148<<20|0x01)
	binary.LittleEndian.PutUint32(space[0x148:], 0x0d)
	binary.LittleEndian.PutUint16(space[0x14e:], control)
	s.Write(filepath.Dir(device), "config", string(space))
}

func (s *server) cgroup(own, mount string) {
	s.Write("proc/self", "cgroup", own, "mountinfo", "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"+mount)
}

func (s *server) virtual() {
	s.Write("proc", "cpuinfo", "vendor_id\t: GenuineIntel\nflags\t: fpu hypervisor")
}

func (s *server) report(ctx context.Context) *Report {
	s.Config, s.ConfigErr = config.Parse(func(name string) (string, bool) { return s.getenv(name), true })
	return s.examine(ctx).report
}

func env(entries ...string) func(*server) { return func(s *server) { s.Environ = entries } }

// expect wants the findings that are worse than a note, and maybe some others, each as "level check: text".
func expect(t *testing.T, r *Report, wanted ...string) {
	t.Helper()
	matches := func(f Finding, want string) bool {
		head, text, _ := strings.Cut(want, ": ")
		return head == fmt.Sprint(f.Level, " ", f.Check) && strings.Contains(f.Text+" "+f.Remedy, text)
	}
	for _, want := range wanted {
		if !slices.ContainsFunc(r.Findings, func(f Finding) bool { return matches(f, want) }) {
			t.Errorf("no %q in\n%s", want, r.Text())
		}
	}
	for _, f := range r.Findings[:r.Faults+r.Warnings] {
		if f.Remedy == "" || !slices.ContainsFunc(wanted, func(want string) bool { return matches(f, want) }) {
			t.Errorf("unwanted, or without a remedy: %+v", f)
		}
	}
}

func TestFindings(t *testing.T) {
	for name, test := range map[string]struct {
		spoil func(*server)
		want  []string
	}{
		"sound": {func(*server) {}, []string{
			"ok acs: none of the 3", "ok iommu: off or passes", "ok p2p: 0→1, 1→0", "ok gpudirect: dma-buf", "ok pcie: 3 links",
			"ok rdma: mlx5_0:1 is active: RoCE", "ok gids: 1 (10.0.0.1, RoCE v2)", "ok memlock: unlimited", "ok cpu: 8 cores", "ok cuda: GPU 1",
		}},
		"ACS":         {func(s *server) { s.acs(s.nic, 0x1d) }, []string{"fault acs: pci=disable_acs_redir=0000:02:05.0"}},
		"ACS in a VM": {func(s *server) { s.acs(s.nic, 0x1d); s.virtual() }, []string{"note acs: ATS"}},
		"ACS hidden": {func(s *server) { s.Must(os.Truncate(s.path(s.nic, "../config"), 64)) },
			[]string{"note acs: only root can read the ACS setting of 0000:02:05.0"}},
		"IOMMU":                 {func(s *server) { s.Write(s.gpu0+"/iommu_group", "type", "DMA-FQ") }, []string{"fault iommu: addresses of GPU 0;"}},
		"IOMMU passing through": {func(s *server) { s.Write(s.gpu0+"/iommu_group", "type", "identity") }, []string{"ok iommu: "}},
		"IOMMU of an old kernel": {func(s *server) { s.Write(s.nic+"/iommu_group", "reserved_regions", "") },
			[]string{"fault iommu: mlx5_0"}},
		"GPU with lost lanes": {func(s *server) { s.Write(s.gpu0, "current_link_width", "4") },
			[]string{"fault pcie: GPU 0 (0000:03:00.0) runs at 16 GT/s x4, but it and its slot can run at 16 GT/s x16"}},
		"idle GPU": {func(s *server) { s.Write(s.gpu0, "current_link_speed", "2.5 GT/s") }, []string{"note pcie: idle"}},
		"NIC in a slow slot": {func(s *server) {
			s.Write(s.nic, "current_link_speed", "8 GT/s")
			s.Write(filepath.Dir(s.nic), "max_link_speed", "8 GT/s")
		}, []string{"fault pcie: mlx5_0 can carry 25 GB/s but sits behind PCIe Gen3 x16, 12 GB/s", "warning pcie: its slot allows only 8 GT/s x16"}},
		"switch trained down": {func(s *server) { s.Write(s.nic+"/../..", "current_link_speed", "8 GT/s", "current_link_width", "16") },
			[]string{"fault pcie: the PCIe switch 0000:01:00.0 runs at 8 GT/s"}},
		"only port down": {func(s *server) { s.Write(s.port, "state", "1: DOWN", "phys_state", "3: Disabled") },
			[]string{"fault rdma: mlx5_0:1 is DOWN (physical state Disabled)"}},
		"spare port down":   {func(s *server) { s.RDMA("sys/devices/virtual", "mlx5_1", "1: DOWN") }, []string{"warning rdma: NCCL_IB_HCA=^=mlx5_1:1"}},
		"no subnet manager": {func(s *server) { s.RDMA("sys/devices/virtual", "mlx5_1", "2: INIT") }, []string{"fault rdma: opensm"}},
		"no verbs": {func(s *server) { s.OpenRDMA = func(string) error { return errors.New("no library") } },
			[]string{"fault rdma: mlx5_0 cannot be opened: no library"}},
		"no GID":              {func(s *server) { s.Must(os.RemoveAll(s.path(s.port, "gid_attrs"))) }, []string{"fault gids: has no GID"}},
		"no GID that routes":  {func(s *server) { s.Must(os.Remove(s.path(s.port, "gids/1"))) }, []string{"warning gids: Give eth0 an IP address"}},
		"empty GID asked for": {env("NCCL_IB_GID_INDEX=2"), []string{"fault gids: NCCL_IB_GID_INDEX=2 matches nothing"}},
		"local GID asked for": {env("NCCL_IB_GID_INDEX=0"), []string{"warning gids: crosses no router"}},
		"memlock of 64 KiB":   {func(s *server) { s.LockLimit = 64 << 10 }, []string{"fault memlock: is 64 KiB"}},
		"memlock of 8 MiB":    {func(s *server) { s.LockLimit = 8 << 20 }, []string{"warning memlock: ulimit -l"}},
		"memlock without RDMA": {func(s *server) { s.LockLimit, s.Environ = 64<<10, []string{"NCCL_IB_DISABLE=1"} },
			[]string{"ok memlock: only RDMA", "note rdma: NCCL_IB_DISABLE=1 leaves 1 RDMA port unused"}},
		"no GPUDirect": {func(s *server) { s.Write("proc/sys/kernel", "osrelease", "5.4.0") }, []string{"fault gpudirect: modprobe nvidia_peermem"}},
		"peermem alone": {func(s *server) { s.test.GPUs[1].DMABuf = false; s.Write("sys/module/nvidia_peermem", "version", "550") },
			[]string{"ok gpudirect: through nvidia_peermem"}},
		"no peer access": {func(s *server) { s.test.Outcomes[0][1] = ErrNoPeerAccess }, []string{"note p2p: 0→1: the driver offers no"}},
		"GPU without kernels": {func(s *server) { s.test.Outcomes[1][1] = errors.New("no binary") },
			[]string{"fault cuda: GPU 1 (A100, 0000:04:00.0) fails a copy"}},
		"GPUs without a driver": {func(s *server) { s.TestGPUs = func(context.Context) (*GPUTest, error) { return nil, cuda.ErrNoDriver } },
			[]string{"warning cuda: the host has 2 GPUs"}},
		"quota above the cgroup": {func(s *server) {
			s.cgroup("0::/pod/app", "30 22 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw")
			s.Write("sys/fs/cgroup/pod/app", "cpu.max", "max 100000")
			s.Write("sys/fs/cgroup/pod", "cpu.max", "150000 100000", "cpu.stat", "nr_periods 9\nnr_throttled 7")
		}, []string{"warning cpu: /sys/fs/cgroup/pod allows 1.5 CPUs on 8 cores, and has been throttled 7 times: too few for 2 ranks"}},
		"quota in a version 1 container": {func(s *server) {
			s.cgroup("4:cpu,cpuacct:/docker/ab", "30 22 0:26 /docker/ab /sys/fs/cgroup/cpu ro - cgroup cgroup rw,cpu,cpuacct")
			s.Write("sys/fs/cgroup/cpu", "cpu.cfs_quota_us", "400000", "cpu.cfs_period_us", "100000")
		}, []string{"note cpu: allows 4 CPUs"}},
		"malformed settings": {env("NCCL_ALGO=rng", "NCCL_IB_TC=x"), []string{"fault settings: NCCL_ALGO", "fault settings: NCCL_IB_TC"}},
		"misspelt settings": {env("NCCL_IB_HAC=x", "nccl_debug=INFO", "NCL_SOCKET_IFNAME=x", "NCCL_IB_RETRY_COUNT=1", "NCCL_STRICT=1", "GOCCL_FAST=1"), []string{
			"fault settings: mean NCCL_IB_HCA?", "fault settings: mean NCCL_DEBUG?", "fault settings: mean NCCL_SOCKET_IFNAME?",
			"fault settings: mean NCCL_IB_RETRY_CNT?", "fault settings: mean GOCCL_STRICT?", "warning settings: GOCCL_FAST",
		}},
		"other libraries' settings": {env("NCCL_PXN_DISABLE=1", "NCCL_NVB_DISABLE=1", "NCCL_MIN_CTAS=4", "NCCL_NET_GDR_READ=1", "NCCL_ROOT=/",
			"NCCL_HOME=/", "NCCL_VERSION=2", "NCCL_DEBUG_SUBSYS=ALL", "NCCL_IB_FIFO_TC=1", "RCCL_DEBUG=INFO", "NCCL_=1", "NCCL=1"),
			[]string{"note settings: NCCL_PXN_DISABLE"}},
		"lists that match nothing": {env("NCCL_IB_HCA=mlx4", "NCCL_SOCKET_IFNAME=ib0", "GOCCL_DEVICE=2"), []string{
			"fault settings: NCCL_IB_HCA=mlx4 matches nothing Correct or unset it. This host has: mlx5_0:1",
			"fault settings: This host has: lo, eth0", "fault settings: GOCCL_DEVICE=2 matches nothing",
		}},
		"entry that matches nothing": {env("NCCL_IB_HCA=mlx5_0,mlx5_7:1"), []string{"warning settings: mlx5_7:1 in NCCL_IB_HCA"}},
		"no transport":               {env("GOCCL_TRANSPORT=p2p"), []string{"fault settings: no transport can connect two processes"}},
		"absent files": {env("NCCL_TOPO_FILE=/absent/t.xml", "NCCL_DEBUG_FILE=/absent/log"),
			[]string{"fault topology: NCCL_TOPO_FILE", "fault settings: NCCL_DEBUG_FILE cannot be written", "ok acs: none of the 3"}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newServer(t)
			test.spoil(s)
			expect(t, s.report(t.Context()), test.want...)
		})
	}
}

func TestUsesGiveTheirReasons(t *testing.T) {
	s := newServer(t)
	uses := func() string { return fmt.Sprint(s.report(t.Context()).Uses) }
	t.Log("\n" + s.report(t.Context()).Text())
	for _, step := range []struct {
		spoil func(*server)
		want  string
	}{
		{env(), "{between GPUs p2p kernels use each other's memory over PCIe (PIX)} {GPU 0 to hosts ib nearest is mlx5_0 (PIX), with GPUDirect RDMA}"},
		{env("NCCL_NET_GDR_LEVEL=LOC"), "staged in host memory, since that is beyond NCCL_NET_GDR_LEVEL"},
		{env("NCCL_P2P_LEVEL=NVL"), "{between GPUs shm shared host memory; not p2p, since their path, PIX, is beyond"},
		{env("NCCL_SHM_DISABLE=1"), "{between processes ib RDMA over mlx5_0:1; not shm, since it is ruled out by NCCL_SHM_DISABLE=1}"},
		{func(s *server) { s.LockLimit = 1024 }, "{between hosts tcp sockets over eth0; not ib, since the limit on locked memory is too low}"},
	} {
		if step.spoil(s); !strings.Contains(uses(), step.want) {
			t.Errorf("no %q in %s", step.want, uses())
		}
	}
}

func TestDriverThatHangsIsAFault(t *testing.T) {
	s := newServer(t)
	ctx, cancel := context.WithCancel(t.Context())
	s.TestGPUs = func(context.Context) (*GPUTest, error) {
		time.AfterFunc(time.Millisecond, cancel)
		<-t.Context().Done()
		return nil, nil
	}
	expect(t, s.report(ctx), "fault cuda: does not answer")
}

func TestTextShowsNoSecretAndNoControlCharacter(t *testing.T) {
	s := newServer(t)
	s.Environ, s.Name = []string{"GOCCL_TOKEN=first-secret", "GOCCL_TOKN=second-secret", "GOCCL_\x1b[2J=1"}, "a\nb"
	text := s.report(t.Context()).Text()
	if strings.Contains(text, "-secret") || !strings.Contains(text, `GOCCL_\x1b[2J`) || !strings.Contains(text, `on a\nb`) {
		t.Error(text)
	}
}
