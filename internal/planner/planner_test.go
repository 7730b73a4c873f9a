package planner

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/kernels"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/topo"
	"github.com/goccl/goccl/topo/topotest"
)

func settings(t testing.TB, env map[string]string) *config.Config {
	t.Helper()
	cfg, err := config.Parse(func(name string) (string, bool) { return env[name], env[name] != "" })
	if err != nil {
		t.Fatal(err)
	}
	return cfg
}

func fixture(t testing.TB, name string) *topo.Machine {
	return topotest.Load(t, topotest.Fixture(t, name), topo.Options{})
}

func searched(t *testing.T, views []View, networked bool) *Layout {
	t.Helper()
	l, _, err := NewLayout(views, Rules{CrossNIC: 2}, networked)
	if err == nil {
		err = l.Search()
	}
	if err != nil {
		t.Fatal(err)
	}
	return l
}

// randomJob shuffles ranks over hosts of a few kinds: parts of the machines, with
// ranks on GPUs, sharing GPUs, or on CPUs.
func randomJob(t *testing.T, random *rand.Rand, machines []*topo.Machine, reproducible bool) (*Job, []GPU, Wiring) {
	hosts := []int{1, 2, 3, 5, 11}[random.IntN(5)]
	kinds := make([]*Layout, 1+random.IntN(3))
	for i := range kinds {
		views := Overlay(machines[random.IntN(len(machines))])
		random.Shuffle(len(views), func(a, b int) { views[a], views[b] = views[b], views[a] })
		views = views[:min(len(views), 1+random.IntN(12))]
		switch random.IntN(5) {
		case 0:
			views = append(views, views[0])
		case 1:
			views[0].GPU = ""
		}
		kinds[i] = searched(t, views, hosts > 1)
	}
	var members []Member
	member := MemberOf(settings(t, nil))
	for host := range uint64(hosts) {
		member.Machine, member.Host = host, host
		members = append(members, slices.Repeat([]Member{member}, len(dealt(kinds, int(host)).Seats))...)
	}
	random.Shuffle(len(members), func(a, b int) { members[a], members[b] = members[b], members[a] })
	members[len(members)-1].Reproducible = reproducible
	j, err := NewJob(members)
	if err != nil {
		t.Fatal(err)
	}
	gpus, blocks := make([]GPU, len(members)), []int32{3, 132}[random.IntN(2)]
	for rank := range gpus {
		gpus[rank].ResidentBlocks = blocks
		binary.LittleEndian.PutUint64(gpus[rank].UUID[:], uint64(rank))
	}
	var wiring Wiring
	for _, ranks := range j.Hosts {
		wiring = append(wiring, dealt(kinds, int(members[ranks[0]].Host)))
	}
	return j, gpus, wiring
}

func TestRandomJobsGetSoundPlansWithinTheirBounds(t *testing.T) {
	machines := []*topo.Machine{
		fixture(t, topotest.Mesh), fixture(t, topotest.Switched), fixture(t, topotest.SlowSlot),
		topotest.Parse(t, topotest.Host{Switches: 4, GPUs: 8, NICs: 2, GeForce: true}.XML(), topo.Options{}),
	}
	for seed := range uint64(30) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			j, gpus, wiring := randomJob(t, rand.New(rand.NewPCG(seed, 0)), machines, seed%5 == 0)
			if seed%2 == 0 {
				checkPlanner(t, ForDevice(j, gpus, wiring), j.Lanes(gpus))
			} else {
				checkPlanner(t, ForHost(j, wiring), 0)
			}
		})
	}
}

// checkPlanner takes 0 lanes for host memory.
func checkPlanner(t *testing.T, p *Planner, lanes int) {
	size, scratch := p.cluster.size, 0
	peers, ids := map[gpu.Geometry][][]int{}, map[uint64]bool{}
	for kind := range plan.Collectives {
		roots := []int{0}
		if kind.Rooted() {
			roots = slices.Compact([]int{0, size / 3, size - 1})
		}
		for _, root := range roots {
			for _, o := range p.Options(kind, root) {
				if ids[o.ID] {
					t.Fatalf("%s of %v repeats ID %x", o.Name, kind, o.ID)
				}
				if ids[o.ID] = true; peers[o.Geometry] == nil {
					peers[o.Geometry] = make([][]int, size)
					scratch += o.MaxPeers * o.Geometry.Bytes()
				}
				checkPlans(t, o, plan.VerifyOptions{Collective: kind, Root: root, RankOrder: p.model.Reproducible, Hosts: map[bool][][]int{true: p.cluster.hosts}[o.joins]}, peers[o.Geometry])
				checkTuning(t, p, o, Request{Collective: kind, Root: root, Type: kernels.BFloat16, Op: kernels.Sum}, lanes)
			}
		}
	}
	if scratch > p.model.budget {
		t.Errorf("%d bytes of scratch are over the budget of %d", scratch, p.model.budget)
	}
}

// checkPlans adds to each rank's peers.
func checkPlans(t *testing.T, o *Option, call plan.VerifyOptions, peers [][]int) {
	name := fmt.Sprintf("%s of %v with root %d", o.Name, call.Collective, call.Root)
	plans := make([]*plan.Plan, len(peers))
	for rank := range plans {
		plans[rank] = o.Plan(rank)
		if !o.deep && !plans[rank].FitsOneRound() {
			t.Fatalf("%s may use lines, but is too deep for them on rank %d", name, rank)
		}
		if !o.partial && slices.ContainsFunc(plans[rank].Flows(), func(f plan.Flow) bool { return f.Wide > 0 }) {
			t.Fatalf("%s has no room for the partial results of rank %d", name, rank)
		}
		all := slices.Concat(peers[rank], plans[rank].Peers())
		slices.Sort(all)
		if peers[rank] = slices.Compact(all); len(peers[rank]) > o.MaxPeers {
			t.Fatalf("%s gives rank %d %d peers, over the bound of %d", name, rank, len(peers[rank]), o.MaxPeers)
		}
	}
	if first := plans[0]; first.Name != o.Name || first.Blocks != o.blocks || len(first.Channels) != o.channels {
		t.Fatalf("%s has %d blocks in %d channels, but %s was priced with %d in %d",
			first.Name, first.Blocks, len(first.Channels), name, o.blocks, o.channels)
	}
	if err := plan.Verify(plans, plan.NewShape(o.blocks, o.blocks, 1, 1), call); err != nil {
		t.Fatalf("%s: %v", name, err)
	}
}

func checkTuning(t *testing.T, p *Planner, o *Option, r Request, lanes int) {
	for count := 1; count < 1<<32; count *= 37 {
		if r.Count = count; r.Collective.Parted() {
			r.Count *= p.cluster.size
		}
		c := p.Tune(o, &r)
		if c.Shape.ChunkLen < 1 || 2*c.Shape.ChunkLen > o.Geometry.SlotBytes || lanes > 0 && c.Lanes*o.channels > min(lanes, o.Geometry.Lanes) ||
			c.Lines && (c.Expose || o.deep) || r.Collective.Parted() && c.Shape.BlockLen != count {
			t.Fatalf("%s for %+v in %d channels: %+v does not fit %+v and %d lanes", o.Name, r, o.channels, c, o.Geometry, lanes)
		}
	}
}

func TestTreesAndShardsEnterBesideTheNICs(t *testing.T) {
	m := fixture(t, topotest.Mesh)
	l := searched(t, Overlay(m), true)
	if !slices.Equal(l.Owners, []int{2, 6}) || len(l.Chains) != 2 {
		t.Fatalf("owners %v, chains %v", l.Owners, l.Chains)
	}
	for i, chain := range l.Chains {
		for at, seat := range chain[1:] {
			if chain[0] != l.Owners[i] || m.GPUPath(m.GPUs[chain[at]], m.GPUs[seat]).Type != topo.NVL {
				t.Errorf("chain %v starts elsewhere or leaves NVLink", chain)
			}
		}
	}
}

func TestShardsOfHostMemoryGoToTheNICsNode(t *testing.T) {
	var views []View
	for _, node := range []int{1, 0, 1, 0} {
		views = append(views, View{string(fixture(t, topotest.SlowSlot).XML()), Seat{NUMA: node}})
	}
	if l := searched(t, views, true); !slices.Equal(l.Owners, []int{1, 3}) || !slices.Equal(l.Chains[0], []int{1, 3, 0, 2}) {
		t.Errorf("owners %v, chains %v", l.Owners, l.Chains)
	}
}

func TestHostsThatDifferOnlyInNamesAreOneKind(t *testing.T) {
	kind := func(replacements ...string) string {
		xml := strings.NewReplacer(replacements...).Replace(string(fixture(t, topotest.Mesh).XML()))
		return string(searched(t, Overlay(topotest.Parse(t, xml, topo.Options{})), true).Kind())
	}
	plain := kind()
	if kind("mlx5_", "rocep", `"0000:`, `"0007:`, "</cpu>", `<nic><net name="veth9"/></nic></cpu>`) != plain {
		t.Error("names, addresses or a virtual interface make another kind")
	}
	if kind(`count="2"`, `count="1"`) == plain || kind(`speed="200000"`, `speed="100000"`) == plain {
		t.Error("slower links make the same kind")
	}
}

func TestChooseDoesNotAllocate(t *testing.T) {
	p := imagine(t, fixture(t, topotest.Mesh), 2, nil).Sockets
	for kind := range plan.Collectives {
		if n := testing.AllocsPerRun(10, func() {
			p.Choose(&Request{Collective: kind, Root: 3, Count: 1 << 20, Type: kernels.Float16, Op: kernels.Avg})
			p.Transfer(1<<20, 2)
		}); n != 0 {
			t.Errorf("%v: %v allocations", kind, n)
		}
	}
}

// A fused multiply-add rounds once where amd64 rounds twice, so ranks on the two
// could choose differently. What tuning.go computes passes through coarse.
func TestPricesHaveNoFusedArithmetic(t *testing.T) {
	if _, err := exec.LookPath("go"); err != nil {
		t.Skip("the go command is absent")
	}
	build := exec.CommandContext(t.Context(), "go", "build", "-gcflags=-S", ".", "../../plan")
	build.Env = append(os.Environ(), "GOARCH=arm64", "CGO_ENABLED=0")
	listing, err := build.CombinedOutput()
	if err != nil || !bytes.Contains(listing, []byte("FMULD")) {
		t.Fatalf("no listing: %v\n%.2000s", err, listing)
	}
	for _, fused := range regexp.MustCompile(`\(\S+\)\s+FN?M(ADD|SUB)[DS]`).FindAllString(string(listing), -1) {
		if !strings.Contains(fused, "tuning.go") && !strings.Contains(fused, "verify.go") {
			t.Error(fused)
		}
	}
}

func BenchmarkChoose(b *testing.B) {
	p := imagine(b, fixture(b, topotest.Mesh), 2, nil).Sockets
	for i := 0; b.Loop(); i++ {
		p.Choose(floats(1 << (i % 28)))
	}
}
