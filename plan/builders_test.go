package plan_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/ring"
	"github.com/goccl/goccl/tree"
)

var updatePlans = flag.Bool("update-plans", false, "rewrite the golden plans")

// The properties run on a fixed seed unless -rapid.seed gives another.
func init() {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		panic(err)
	}
}

func allRanks(size int, build func(rank int) *plan.Plan) []*plan.Plan {
	plans := make([]*plan.Plan, size)
	for rank := range plans {
		plans[rank] = build(rank)
	}
	return plans
}

func oneShots(size int) []*plan.Plan {
	return allRanks(size, func(rank int) *plan.Plan { return plan.OneShot(rank, size) })
}

func twoShots(size int) []*plan.Plan {
	return allRanks(size, func(rank int) *plan.Plan { return plan.TwoShot(rank, size) })
}

func ringPlans(rings ...[]int) []*plan.Plan {
	return allRanks(len(rings[0]), func(rank int) *plan.Plan { return ring.AllReduce(rank, rings) })
}

func treePlans(hosts [][]int) []*plan.Plan {
	return allRanks(len(slices.Concat(hosts...)), func(rank int) *plan.Plan {
		return tree.AllReduce(rank, [2][][]int{hosts, hosts})
	})
}

type hierarchical func(int, *plan.Hierarchy) *plan.Plan

func (build hierarchical) plans(t rapid.TB, hosts, owners [][]int) []*plan.Plan {
	h, err := plan.NewHierarchy(hosts, owners)
	if err != nil {
		t.Fatal(err)
	}
	return allRanks(len(slices.Concat(hosts...)), func(rank int) *plan.Plan { return build(rank, h) })
}

// dealt gives every rank a shard.
func (build hierarchical) dealt(t rapid.TB, hosts [][]int) []*plan.Plan {
	return build.plans(t, hosts, plan.DealShards(hosts))
}

var hierRing, hierTree hierarchical = ring.Hierarchical, tree.Hierarchical

var hierDirect hierarchical = func(rank int, h *plan.Hierarchy) *plan.Plan { return h.Direct(rank) }

// hostsOf numbers the ranks of hosts of the given sizes in order.
func hostsOf(sizes ...int) [][]int {
	hosts, rank := make([][]int, len(sizes)), 0
	for host, size := range sizes {
		for range size {
			hosts[host] = append(hosts[host], rank)
			rank++
		}
	}
	return hosts
}

func evenHosts(hosts, ranks int) [][]int { return hostsOf(slices.Repeat([]int{ranks}, hosts)...) }

func drawOrder(t *rapid.T, ranks []int) []int { return rapid.Permutation(ranks).Draw(t, "order") }

// drawHosts draws hosts of unequal size, with the ranks in any order.
func drawHosts(t *rapid.T) [][]int {
	most := rapid.IntRange(1, 4).Draw(t, "largest host")
	hosts := hostsOf(rapid.SliceOfN(rapid.IntRange(1, most), 1, 9).Draw(t, "host sizes")...)
	order := drawOrder(t, slices.Concat(hosts...))
	for _, ranks := range hosts {
		for i := range ranks {
			ranks[i] = order[ranks[i]]
		}
	}
	return hosts
}

func drawRings(t *rapid.T) []*plan.Plan {
	ranks := ring.Identity(rapid.IntRange(1, 12).Draw(t, "size"))
	rings := make([][]int, rapid.IntRange(1, 3).Draw(t, "rings"))
	for i := range rings {
		rings[i] = drawOrder(t, ranks)
	}
	return ringPlans(rings...)
}

func drawTrees(t *rapid.T) []*plan.Plan {
	hosts := drawHosts(t)
	doubles := make([][2][][]int, rapid.IntRange(1, 3).Draw(t, "channels"))
	for i := range doubles {
		for which := range 2 {
			for _, ranks := range hosts {
				doubles[i][which] = append(doubles[i][which], drawOrder(t, ranks))
			}
		}
	}
	return allRanks(len(slices.Concat(hosts...)), func(rank int) *plan.Plan { return tree.Channels(rank, doubles) })
}

// draw gives the shards to any ranks, so some own several and some none.
func (build hierarchical) draw(t *rapid.T) []*plan.Plan { return build.drawOn(t, drawHosts(t)) }

func (build hierarchical) drawOn(t *rapid.T, hosts [][]int) []*plan.Plan {
	if rapid.Bool().Draw(t, "dealt") {
		return build.dealt(t, hosts)
	}
	owners := make([][]int, rapid.IntRange(1, 6).Draw(t, "shards"))
	for shard := range owners {
		for _, ranks := range hosts {
			owners[shard] = append(owners[shard], rapid.SampledFrom(ranks).Draw(t, "owner"))
		}
	}
	return build.plans(t, hosts, owners)
}

// drawShape favours buffers that leave blocks empty, and buffers with more
// chunks than a queue holds.
func drawShape(t *rapid.T, blocks int) plan.Shape {
	chunkLen := rapid.IntRange(1, 5).Draw(t, "chunk length")
	full := blocks * chunkLen
	count := rapid.OneOf(
		rapid.IntRange(0, 3), rapid.IntRange(0, 3*full), rapid.IntRange(2*plan.Depth*full, 3*plan.Depth*full),
	).Draw(t, "count")
	return plan.NewShape(count, blocks, chunkLen, 1<<rapid.IntRange(0, 3).Draw(t, "log2 alignment"))
}

// exposing exposes each buffer to each peer with a chance of so many quarters.
func exposing(quarters int, seed uint64) plan.VerifyOptions {
	return plan.VerifyOptions{Exposed: func(owner, peer int, buffer plan.Buffer) bool {
		return int(rand.NewPCG(seed, uint64(owner<<32|peer<<2)|uint64(buffer)).Uint64()%4) < quarters
	}}
}

var allExposed = exposing(4, 0)

func TestBuildersVerify(t *testing.T) {
	size := rapid.IntRange(1, 12)
	for name, draw := range map[string]func(*rapid.T) []*plan.Plan{
		"OneShot":  func(t *rapid.T) []*plan.Plan { return oneShots(size.Draw(t, "size")) },
		"TwoShot":  func(t *rapid.T) []*plan.Plan { return twoShots(size.Draw(t, "size")) },
		"Ring":     drawRings,
		"Tree":     drawTrees,
		"HierRing": hierRing.draw,
		"HierTree": hierTree.draw,
	} {
		t.Run(name, rapid.MakeCheck(func(t *rapid.T) {
			plans := draw(t)
			if plans[0].Name != name {
				t.Errorf("the plan is named %q", plans[0].Name)
			}
			opts := exposing(rapid.IntRange(1, 4).Draw(t, "quarters exposed"), rapid.Uint64().Draw(t, "exposure"))
			if err := plan.Verify(plans, drawShape(t, plans[0].Blocks), opts); err != nil {
				t.Fatal(err)
			}
		}))
	}
}

func TestHierDirectVerifies(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		opts := exposing(rapid.IntRange(1, 4).Draw(t, "quarters exposed"), rapid.Uint64().Draw(t, "exposure"))
		opts.Hosts = drawHosts(t)
		plans := hierDirect.drawOn(t, opts.Hosts)
		if len(opts.Hosts) == 1 {
			if plans[0] != nil {
				t.Fatal("one host has a plan")
			}
		} else if err := plan.Verify(plans, drawShape(t, plans[0].Blocks), opts); err != nil {
			t.Fatal(err)
		}
	})
}

func TestVerifyLimitsNarrowing(t *testing.T) {
	hosts := evenHosts(2, 2)
	for want, c := range map[string]struct {
		hosts  [][]int
		change func(*plan.Step)
	}{
		"finishes a result that lacks":      {[][]int{{0, 2}, {1, 3}}, func(*plan.Step) {}},
		"is already finished":               {hosts, func(s *plan.Step) { s.Joins = false }},
		"not the finished result of a host": {hosts, func(s *plan.Step) { s.Joins = s.Kind == plan.Reduce }},
		"without partial results joins":     {hosts, func(s *plan.Step) { s.Joins = true }},
	} {
		plans := hierDirect.dealt(t, hosts)
		for i := range plans[0].Channels[0] {
			c.change(&plans[0].Channels[0][i])
		}
		if err := plan.Verify(plans, manyChunks(plans), plan.VerifyOptions{Hosts: c.hosts}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// Every shape of tree up to 40 hosts, with enough chunks to fill the pipeline.
func TestTreesVerifyForEveryHostCount(t *testing.T) {
	for hosts := 1; hosts <= 40; hosts++ {
		for _, plans := range [][]*plan.Plan{treePlans(evenHosts(hosts, 1)), hierTree.dealt(t, evenHosts(hosts, 2))} {
			blocks := plans[0].Blocks
			if err := plan.Verify(plans, plan.NewShape(20*blocks, blocks, 1, 1), plan.VerifyOptions{}); err != nil {
				t.Errorf("%s over %d hosts: %v", plans[0].Name, hosts, err)
			}
		}
	}
}

// Many shards on few ranks share queues in every way: inside hosts, between
// hosts, and with different partners on each host.
func TestCrowdedOwnersVerify(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, hosts := range [][][]int{hostsOf(3, 4), hostsOf(4, 5, 3), hostsOf(5, 1, 4, 3)} {
		owners := make([][]int, 24)
		for shard := range owners {
			for _, ranks := range hosts {
				owners[shard] = append(owners[shard], ranks[random.IntN(len(ranks))])
			}
		}
		for _, build := range []hierarchical{hierRing, hierTree} {
			plans := build.plans(t, hosts, owners)
			if err := plan.Verify(plans, manyChunks(plans), exposing(2, 1)); err != nil {
				t.Errorf("%s with owners %v: %v", plans[0].Name, owners, err)
			}
		}
	}
}

// builders returns each builder for a job on the given hosts.
func builders(t rapid.TB, hosts [][]int) map[string]func(rank int) *plan.Plan {
	rings := [][]int{slices.Concat(hosts...)}
	h, err := plan.NewHierarchy(hosts, plan.DealShards(hosts))
	if err != nil {
		t.Fatal(err)
	}
	return map[string]func(int) *plan.Plan{
		"OneShot":  func(rank int) *plan.Plan { return plan.OneShot(rank, len(rings[0])) },
		"TwoShot":  func(rank int) *plan.Plan { return plan.TwoShot(rank, len(rings[0])) },
		"Ring":     func(rank int) *plan.Plan { return ring.AllReduce(rank, rings) },
		"Tree":     func(rank int) *plan.Plan { return tree.AllReduce(rank, [2][][]int{hosts, hosts}) },
		"HierRing": func(rank int) *plan.Plan { return ring.Hierarchical(rank, h) },
		"HierTree": func(rank int) *plan.Plan { return tree.Hierarchical(rank, h) },
	}
}

func TestOneRankCopies(t *testing.T) {
	for name, build := range builders(t, hostsOf(1)) {
		want := name + ": blocks 1, hops 0\nchannel 0\n   0: lag 0 block 0 copy in[0] -> out[0]\n"
		if got := build(0).String(); got != want {
			t.Errorf("got\n%swant\n%s", got, want)
		}
	}
}

func TestNoPlanForAStranger(t *testing.T) {
	for name, build := range builders(t, hostsOf(2, 1)) {
		for _, rank := range []int{-1, 3} {
			if p := build(rank); p != nil {
				t.Errorf("%s: rank %d of 3 gets\n%v", name, rank, p)
			}
		}
	}
}

func TestPeers(t *testing.T) {
	want := map[string][]int{
		"OneShot": {0, 1, 3, 4, 5}, "TwoShot": {0, 1, 3, 4, 5}, "Ring": {1, 3},
		"Tree": {0, 3, 4}, "HierRing": {0, 3, 4}, "HierTree": {0, 3, 4},
	}
	for name, build := range builders(t, hostsOf(2, 2, 2)) {
		if got := build(2).Peers(); !slices.Equal(got, want[name]) {
			t.Errorf("%s: rank 2 has peers %v, want %v", name, got, want[name])
		}
	}
}

func TestShareIsLinearInRanks(t *testing.T) {
	const size = 100_000
	for name, build := range builders(t, evenHosts(size/8, 8)) {
		operands := 0
		for _, step := range build(size / 3).Channels[0] {
			operands += len(step.Srcs) + len(step.Dsts)
		}
		if operands > 7*size {
			t.Errorf("%s: one of %d ranks has %d operands", name, size, operands)
		}
	}
}

func BenchmarkBuildOneOf100000Ranks(b *testing.B) {
	for _, perHost := range []int{1, 8} {
		for name, build := range builders(b, evenHosts(100_000/perHost, perHost)) {
			b.Run(fmt.Sprintf("%s/%d", name, perHost), func(b *testing.B) {
				for b.Loop() {
					build(33_333)
				}
			})
		}
	}
}

func TestGoldenPlans(t *testing.T) {
	for name, plans := range map[string][]*plan.Plan{
		"oneshot":  oneShots(3),
		"twoshot":  twoShots(3),
		"ring":     ringPlans([]int{0, 2, 1, 3}),
		"tree":     treePlans(hostsOf(2, 1, 1, 1)),
		"hierring": hierRing.dealt(t, hostsOf(2, 1, 2)),
		"hiertree": hierTree.dealt(t, hostsOf(2, 2)),
	} {
		var got strings.Builder
		for rank, p := range plans {
			fmt.Fprintf(&got, "# rank %d\n%v", rank, p)
		}
		path := filepath.Join("testdata", name+".golden")
		if *updatePlans {
			if err := os.WriteFile(path, []byte(got.String()), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		want, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		if got.String() != string(want) {
			t.Errorf("%s differs (-update-plans rewrites it); got\n%s", path, &got)
		}
	}
}
