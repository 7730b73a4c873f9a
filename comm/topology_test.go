package comm_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/topo/topotest"
)

// A job's settings also carry what its scenario should find.
const (
	overlay       = "GOCCL_TOPO_OVERLAY"
	wantAlgorithm = "WANT_ALGORITHM"
	wantChannels  = "WANT_CHANNELS"
	// wantGateways lists the only seats that may talk to other hosts.
	wantGateways = "WANT_GATEWAYS"
	// wantNVLink says that only NVLinks carry data, each in proportion to its width.
	wantNVLink = "WANT_NVLINK"
)

type volume struct{ read, written uint64 }

// volumes returns the payload of a rank's plan, by peer: all of it, and what
// remains of it where buffers are lent, which only the borrower counts.
func volumes(p *plan.Plan, shape plan.Shape, size, wideSize int) (all, unlent map[int]volume) {
	all, unlent = map[int]volume{}, map[int]volume{}
	for _, s := range slices.Concat(p.Channels...) {
		elements := max(0, min(shape.BlockLen, shape.Count-s.Block*shape.BlockLen))
		bytes := map[bool]uint64{false: uint64(elements * size), true: uint64(elements * wideSize)}
		sums := []map[int]volume{all, unlent}
		if s.Kind == plan.Lend || s.Kind == plan.Land {
			sums = sums[:1]
		}
		for _, sum := range sums {
			for i, o := range s.Srcs {
				sum[o.Peer] = volume{sum[o.Peer].read + bytes[i < s.Wide], sum[o.Peer].written}
			}
			for _, o := range s.Dsts {
				sum[o.Peer] = volume{sum[o.Peer].read, sum[o.Peer].written + bytes[s.Partial]}
			}
		}
	}
	delete(all, plan.Local)
	return all, unlent
}

// moved makes a call, and returns its plan and the plan's traffic once the links'
// counters have confirmed that.
func (r *rank) moved(w *workspace, c call, wideSize int) (*plan.Plan, map[int]volume, error) {
	counted := map[int]volume{}
	tally := func(sign int) error {
		links, err := r.Traffic(r.ctx, r.Device)
		for _, l := range links {
			counted[l.Peer] = volume{counted[l.Peer].read + uint64(sign)*l.Read, counted[l.Peer].written + uint64(sign)*l.Written}
		}
		return err
	}
	if err := errors.Join(tally(-1), r.check(w, c, placement{}), tally(1)); err != nil {
		return nil, nil, err
	}
	p, shape := r.Planned(r.Device, c.count, c.dataType, c.op)
	all, unlent := volumes(p, shape, c.dataType.Size(), wideSize)
	for peer := range r.Size() {
		if got := counted[peer]; got != all[peer] && got != unlent[peer] {
			return nil, nil, fmt.Errorf("%s of %v: the link to rank %d carried %+v, want %+v or, with loans, %+v", p.Name, c, peer, got, all[peer], unlent[peer])
		}
	}
	return p, all, nil
}

// plannedCount divides evenly over the rings of these tests' machines.
const plannedCount = 6 * 8 * 32 * 1024

var followsThePlan = scenario("follows the plan", func(r *rank) error {
	count := plannedCount
	if r.Env["NCCL_ALGO"] != "" && r.Env[wantNVLink] == "" { // size need not decide
		count /= 8
	}
	return r.with(roomFor(4*count), func(w *workspace) error {
		if err := r.check(w, call{comm.TypeInt32, comm.Max, 5, r.Seed, false}, placement{inPlace: true}); err != nil {
			return err
		}
		if _, _, err := r.moved(w, call{comm.TypeBFloat16, comm.Avg, 100_003, r.Seed, false}, 4); err != nil {
			return err
		}
		p, traffic, err := r.moved(w, call{comm.TypeFloat32, comm.Sum, count, r.Seed, false}, 4)
		switch {
		case err != nil:
			return err
		case r.Env[wantAlgorithm] != "" && p.Name != r.Env[wantAlgorithm]:
			return fmt.Errorf("ran %s", p.Name)
		case r.Env[wantChannels] != "" && strconv.Itoa(len(p.Channels)) != r.Env[wantChannels]:
			return fmt.Errorf("ran %d channels", len(p.Channels))
		}
		return errors.Join(r.checkGateways(traffic), r.checkNVLinks(traffic))
	})
})

func (r *rank) host(rank int) string { return r.RankEnv[rank]["NCCL_HOSTID"] }

func (r *rank) checkGateways(traffic map[int]volume) error {
	seat, talks := 0, false
	for other := range r.Rank() {
		if r.host(other) == r.host(r.Rank()) {
			seat++
		}
	}
	for peer := range traffic {
		talks = talks || r.host(peer) != r.host(r.Rank())
	}
	if want := r.Env[wantGateways]; want != "" && talks != slices.Contains(strings.Fields(want), strconv.Itoa(seat)) {
		return fmt.Errorf("seat %d talks to other hosts: %v", seat, talks)
	}
	return nil
}

// checkNVLinks holds a ring's traffic against the file, with no help from the planner.
func (r *rank) checkNVLinks(traffic map[int]volume) error {
	if r.Env[wantNVLink] == "" {
		return nil
	}
	m, err := topo.Load(r.Env[overlay], topo.Options{})
	if err != nil {
		return err
	}
	const linksPerGPU, sent = 6, 4 * plannedCount * 2 * 7 / 8
	for peer, g := range m.GPUs {
		var want uint64
		if path := m.GPUPath(m.GPUs[r.Rank()], g); path.Type == topo.NVL {
			want = uint64(sent * path.Bottleneck.Width / linksPerGPU)
		}
		if traffic[peer] != (volume{want, want}) {
			return fmt.Errorf("%v has %+v, want %d each way", g, traffic[peer], want)
		}
	}
	return nil
}

// onHosts returns a job whose i-th rank is on the host named by the i-th letter.
func onHosts(hosts string, device bool, env ...settings) job {
	j := job{Scenario: followsThePlan, Ranks: len(hosts), Device: device, Env: settings{}, RankEnv: map[int]settings{}}
	for _, more := range env {
		maps.Copy(j.Env, more)
	}
	for rank, host := range hosts {
		j.RankEnv[rank] = settings{"NCCL_HOSTID": string(host)}
	}
	return j
}

const oneHost = "aaaaaaaa"

var (
	sixRings = settings{wantAlgorithm: "Ring", wantChannels: "6", wantNVLink: "1"}
	forced   = map[string]settings{
		"Ring":     {wantAlgorithm: "Ring", "NCCL_ALGO": "Ring", "GOCCL_HIERARCHICAL": "0"},
		"Tree":     {wantAlgorithm: "Tree", "NCCL_ALGO": "Tree", "GOCCL_HIERARCHICAL": "0"},
		"HierRing": {wantAlgorithm: "HierRing", "NCCL_ALGO": "Ring", "GOCCL_HIERARCHICAL": "1"},
		"HierTree": {wantAlgorithm: "HierTree", "NCCL_ALGO": "Tree", "GOCCL_HIERARCHICAL": "1"},
	}
)

// eightGPUs gives the emulator room for a lane on each ring. A real GPU has it.
var eightGPUs = []string{"GOCCL_TEST_GPUS=8"}

func TestTopologyChoosesInsideAHost(t *testing.T) {
	mesh, switched := settings{overlay: topotest.Fixture(t, topotest.Mesh)}, settings{overlay: topotest.Fixture(t, topotest.SlowSlot)}
	pcie := settings{overlay: topotest.File(t, topotest.Host{Switches: 1, GPUs: 8, GeForce: true}.XML())}
	eachMemory(t, func(t *testing.T, device bool) {
		asProcesses(t, 1, eightGPUs,
			onHosts(oneHost, device, mesh, sixRings),
			onHosts(oneHost, device, mesh, forced["Tree"], settings{wantChannels: "6"}),
			onHosts(oneHost, device, switched, settings{wantAlgorithm: "TwoShot"}),
			onHosts(oneHost, device, pcie, settings{wantAlgorithm: "Ring"}),
		)
	})
}

func TestTopologyAcrossHosts(t *testing.T) {
	// GPUs 2 and 3 are beside the NICs.
	file := settings{overlay: topotest.File(t, strings.NewReplacer(`dev="0"`, `dev="2"`, `dev="2"`, `dev="3"`, `dev="3"`, `dev="0"`).
		Replace(topotest.Host{Switches: 4, GPUs: 4, NICs: 2, SwitchLinks: 12}.XML()))}
	eachMemory(t, func(t *testing.T, device bool) {
		for name, force := range forced {
			gateways := settings{wantGateways: "2 3"}
			if name == "Ring" { // it leaves by another GPU than it enters
				gateways = nil
			}
			asGoroutines(t, onHosts("abbaabab", device, file, force, gateways))
		}
	})
}

func TestTopologyOfUnequalHosts(t *testing.T) {
	mesh, switched := topotest.Fixture(t, topotest.Mesh), topotest.Fixture(t, topotest.Switched)
	eachMemory(t, func(t *testing.T, device bool) {
		for _, force := range append(slices.Collect(maps.Values(forced)), nil) {
			real, laid := onHosts("abacab", device, force), onHosts("abacaba", device, force, settings{overlay: switched})
			laid.RankEnv[1][overlay], laid.RankEnv[5][overlay] = mesh, mesh
			asGoroutines(t, real, laid)
		}
	})
}

func TestTopologyOfTheCorpus(t *testing.T) {
	file := func(name string) settings { return settings{overlay: topotest.Corpus(t, name)[0]} }
	dgx, h100, pcie := file("dgx1-v100.xml"), file("oci-h100.xml"), file("pcie-8x3090-ib.xml")
	eachMemory(t, func(t *testing.T, device bool) {
		asProcesses(t, 1, eightGPUs,
			onHosts(oneHost, device, dgx, sixRings),
			onHosts(oneHost, device, h100, settings{wantAlgorithm: "TwoShot"}),
			onHosts(oneHost, device, pcie, settings{wantAlgorithm: "Ring"}),
			onHosts("aaaabbbb", device, h100, forced["Ring"]),
			onHosts("aaaabbbb", device, h100, forced["HierRing"], settings{wantGateways: "0 1 2 3"}),
		)
	})
}

// Processes that take turns on one real GPU would shun a ring's many hops.
func TestTopologyBetweenProcesses(t *testing.T) {
	mesh := settings{overlay: topotest.Fixture(t, topotest.Mesh)}
	eachMemory(t, func(t *testing.T, device bool) {
		asProcesses(t, 2, eightGPUs, onHosts(oneHost, device, mesh, forced["Ring"], sixRings))
	})
}

// keepsItsDistance has GPUs 0 and 1 on one switch, and 2 and 3 on another socket.
var keepsItsDistance = scenario("keeps its distance", func(r *rank) error {
	return r.with(roomFor(4096), func(w *workspace) error {
		if err := r.check(w, call{comm.TypeFloat32, comm.Sum, 1024, r.Seed, false}, placement{}); err != nil {
			return err
		}
		links, err := r.Traffic(r.ctx, true)
		for _, l := range links {
			want := config.SHM
			if l.Peer/2 == r.Rank()/2 || r.Env["NCCL_P2P_LEVEL"] == "SYS" && r.RankEnv[3] == nil {
				want = config.P2P
			}
			if l.Transport != want || len(links) != 3 {
				return fmt.Errorf("the link to rank %d, one of %d, is %v", l.Peer, len(links), l.Transport)
			}
		}
		return err
	})
})

func TestTopologyKeepsDistantGPUsOffP2P(t *testing.T) {
	file, log := topotest.File(t, topotest.Host{Switches: 2, GPUs: 4}.XML()), filepath.Join(t.TempDir(), "log")
	at := func(level string, rankEnv map[int]settings) job {
		env := settings{overlay: file, "NCCL_ALGO": "OneShot", "NCCL_P2P_LEVEL": level, "NCCL_DEBUG_FILE": log}
		return job{Scenario: keepsItsDistance, Ranks: 4, Device: true, Env: env, RankEnv: rankEnv}
	}
	asGoroutines(t, at("", nil), at("PIX", nil), at("SYS", nil), at("SYS", map[int]settings{3: {"NCCL_P2P_LEVEL": "PHB"}}))
	if warnings, _ := os.ReadFile(log); len(warnings) > 0 {
		t.Errorf("warned: %s", warnings)
	}
}

var prefersItsNode = scenario("prefers its node", func(r *rank) error {
	return r.with(roomFor(4096), func(w *workspace) error {
		if err := r.check(w, call{comm.TypeFloat32, comm.Sum, 1024, r.Seed, false}, placement{}); err != nil {
			return err
		}
		mappings, err := os.ReadFile(numaMaps)
		if err == nil && !regexp.MustCompile(`prefer:\d+ file=/memfd:goccl`).Match(mappings) {
			err = errors.New("no inbox is bound to a NUMA node")
		}
		return err
	})
})

const numaMaps = "/proc/self/numa_maps"

// An emulated GPU is on no bus, and so on the first node.
func TestTopologyBindsInboxesToTheGPUsNode(t *testing.T) {
	onEmulator(t)
	if _, _, errno := unix.Syscall6(unix.SYS_GET_MEMPOLICY, 0, 0, 0, 0, 0, 0); errno != 0 {
		t.Skipf("this system has no memory policies: %v", errno)
	}
	asGoroutines(t, job{Scenario: prefersItsNode, Ranks: 2, Device: true, Env: settings{"GOCCL_TRANSPORT": "shm"}})
}

// Each rank knows only its own GPU, so the rings exist only once their views are fused.
func TestTopologyFileIsMergedWithEachRanksGPU(t *testing.T) {
	onEmulator(t)
	mesh, err := os.ReadFile(topotest.Fixture(t, topotest.Mesh))
	if err != nil {
		t.Fatal(err)
	}
	xml := string(mesh)
	for _, g := range topotest.Parse(t, xml, topo.Options{}).GPUs {
		xml = strings.ReplaceAll(xml, g.BusID, fmt.Sprintf("eeee:%02x:00.0", g.Dev+1))
	}
	dump := filepath.Join(t.TempDir(), "dump.xml")
	asProcesses(t, 2, eightGPUs, onHosts(oneHost, true, settings{
		"NCCL_TOPO_FILE": topotest.File(t, xml), "NCCL_TOPO_DUMP_FILE": dump, "NCCL_TOPO_DUMP_FILE_RANK": "5",
		wantAlgorithm: "Ring", wantChannels: "6",
	}))
	if m := topotest.Load(t, dump, topo.Options{}); len(m.GPUs) != 8 || m.GPUPath(m.GPUs[0], m.GPUs[1]).Type != topo.NVL {
		t.Errorf("the dump lacks the other ranks' GPUs:\n%s", m.XML())
	}
}

func initWith(t *testing.T, ranks int, env settings) error {
	t.Helper()
	option, err := comm.WithSettings(env)
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), jobLimit)
	defer cancel()
	comms, err := comm.InitAll(ctx, ranks, option, comm.WithLogger(slog.New(slog.DiscardHandler)))
	for _, c := range comms {
		c.Close()
	}
	return err
}

func TestTopologySettingsAtInit(t *testing.T) {
	broken := topotest.File(t, "<system>\n<cpu numaid=\"0\">\n<pci busid=\"nowhere\"/>")
	missing := filepath.Join(t.TempDir(), "no", "such.xml")
	for want, env := range map[string]settings{
		broken + ":3":               {"NCCL_TOPO_FILE": broken},
		"topo.xml:3":                {overlay: broken},
		missing:                     {"NCCL_TOPO_FILE": missing},
		"NCCL_TOPO_DUMP_FILE":       {"NCCL_TOPO_DUMP_FILE": missing},
		"a host has 3 ranks, but /": {overlay: topotest.File(t, topotest.Host{Switches: 1, GPUs: 2}.XML())},
	} {
		if err := initWith(t, 3, env); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v gives %v, want %q in it", env, err, want)
		}
	}
	dump := filepath.Join(t.TempDir(), "dump.xml")
	if err := initWith(t, 2, settings{"NCCL_TOPO_DUMP_FILE": dump}); err != nil {
		t.Fatal(err)
	}
	if m := topotest.Load(t, dump, topo.Options{}); len(m.GPUs) > 0 || len(m.NUMANodes) == 0 {
		t.Errorf("a job on host memory dumped:\n%s", m.XML())
	}
}
