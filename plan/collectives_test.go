package plan_test

import (
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/ring"
	"github.com/goccl/goccl/tree"
)

// A site is ranks on hosts, with rings and trees over them.
type site struct {
	size, root int
	rings      [][]int
	trees      [][2][][]int
}

func plainSite(size, root int) site {
	hosts := evenHosts(size, 1)
	return site{size, root, [][]int{ring.Identity(size)}, [][2][][]int{{hosts, hosts}}}
}

func drawSite(t *rapid.T) site {
	hosts := drawHosts(t)
	ranks := slices.Concat(hosts...)
	s := site{size: len(ranks), root: rapid.SampledFrom(ranks).Draw(t, "root")}
	for range rapid.IntRange(1, 3).Draw(t, "channels") {
		var double [2][][]int
		for _, ranks := range hosts {
			double = [2][][]int{append(double[0], drawOrder(t, ranks)), append(double[1], drawOrder(t, ranks))}
		}
		s.rings, s.trees = append(s.rings, drawOrder(t, ranks)), append(s.trees, double)
	}
	return s
}

type form struct {
	kind    plan.Collective
	name    string
	build   func(kind plan.Collective, rank int, s site) *plan.Plan
	ordered bool
	// extra is the buffers that all ranks together send beyond the lower bound, and
	// busiest the most that one sends or receives, with n ranks.
	extra, busiest func(n, root float64) float64
}

func (f form) String() string { return fmt.Sprint(f.kind, "/", f.name) }

func (f form) plans(s site) job {
	return allRanks(s.size, func(rank int) *plan.Plan { return f.build(f.kind, rank, s) })
}

func allForms() []form {
	rooted := func(build func(rank, size, root int) *plan.Plan) func(plan.Collective, int, site) *plan.Plan {
		return func(_ plan.Collective, rank int, s site) *plan.Plan { return build(rank, s.size, s.root) }
	}
	parts := func(c plan.Collective, rank int, s site) *plan.Plan { return plan.Parts(c, rank, s.size, s.root) }
	inOrder := func(c plan.Collective, rank int, s site) *plan.Plan { return plan.InOrder(c, rank, s.size, s.root) }
	lap := func(c plan.Collective, rank int, s site) *plan.Plan { return ring.Lap(c, rank, s.rings[0]) }
	chains := func(c plan.Collective, rank int, s site) *plan.Plan { return ring.Chains(c, rank, s.root, s.rings) }
	trees := func(c plan.Collective, rank int, s site) *plan.Plan { return tree.Rooted(c, rank, s.root, s.trees) }
	exactly := func(x float64) func(_, _ float64) float64 { return func(_, _ float64) float64 { return x } }
	none, one := exactly(0), exactly(1)
	others := func(n, _ float64) float64 { return n - 1 }
	share := func(n, _ float64) float64 { return (n - 1) / n }
	twice := func(n, _ float64) float64 { return 2 * (n - 1) / n }
	wayBack := func(n, root float64) float64 {
		if root == 0 {
			return 1
		}
		return n - 1 - root
	}
	return []form{
		{plan.Broadcast, "Push", rooted(plan.Push), false, none, others},
		{plan.Broadcast, "Pull", rooted(plan.Pull), false, none, others},
		{plan.Broadcast, "Relayed", rooted(plan.AmongOthers.Broadcast), false, none, one},
		{plan.Broadcast, "TwoShot", rooted(plan.AmongAll.Broadcast), false, none, twice},
		{plan.Broadcast, "Ring", chains, false, none, one},
		{plan.Broadcast, "Tree", trees, false, none, exactly(4)},
		{plan.ReduceTo, "OneShot", rooted(plan.Collect), true, none, others},
		// Finished shards go to the root.
		{plan.ReduceTo, "Relayed", rooted(plan.AmongOthers.Reduce), true, one, one},
		{plan.ReduceTo, "TwoShot", rooted(plan.AmongAll.Reduce), true, share, twice},
		{plan.ReduceTo, "Ring", chains, false, none, one},
		{plan.ReduceTo, "Tree", trees, false, none, exactly(4)},
		{plan.AllGather, "Direct", parts, false, none, share},
		{plan.AllGather, "Ring", lap, false, none, share},
		{plan.ReduceScatter, "Direct", parts, true, none, share},
		{plan.ReduceScatter, "Ring", lap, false, none, share},
		{plan.AllToAll, "Direct", parts, false, none, share},
		{plan.Gather, "Direct", parts, false, none, share},
		{plan.Scatter, "Direct", parts, false, none, share},
		// Rank order finishes everything on the last rank.
		{plan.AllReduce, "Chain", inOrder, true, none, exactly(2)},
		{plan.ReduceTo, "Chain", inOrder, true, wayBack, exactly(2)},
		{plan.ReduceScatter, "Chain", inOrder, true, func(n, _ float64) float64 { return (n - 1) / 2 }, exactly(2)},
	}
}

func drawShapeOf(t *rapid.T, kind plan.Collective, blocks int) plan.Shape {
	if !kind.Parted() {
		return drawShape(t, blocks)
	}
	s := plan.Shape{ChunkLen: rapid.IntRange(1, 3).Draw(t, "chunk length")}
	part := rapid.OneOf(rapid.IntRange(0, 3), rapid.IntRange(0, 3*plan.Depth*s.ChunkLen))
	if kind == plan.AllToAll || rapid.Bool().Draw(t, "equal") {
		s.BlockLen = part.Draw(t, "part")
		s.Count = s.BlockLen * blocks
		return s
	}
	s.Bounds = []int{0}
	for _, n := range rapid.SliceOfN(part, blocks, blocks).Draw(t, "parts") {
		s.Count, s.BlockLen, s.Bounds = s.Count+n, max(s.BlockLen, n), append(s.Bounds, s.Count+n)
	}
	return s
}

func TestEveryFormVerifies(t *testing.T) {
	for _, f := range allForms() {
		t.Run(f.String(), rapid.MakeCheck(func(t *rapid.T) {
			s := drawSite(t)
			plans := f.plans(s)
			if plans[0].Name != f.name {
				t.Errorf("the plan is named %q", plans[0].Name)
			}
			opts := exposing(rapid.IntRange(1, 4).Draw(t, "quarters exposed"), rapid.Uint64().Draw(t, "exposure"))
			opts.Collective, opts.Root, opts.RankOrder = f.kind, s.root, f.ordered
			if err := plan.Verify(plans, drawShapeOf(t, f.kind, plans[0].Blocks), opts); err != nil {
				t.Fatal(err)
			}
		}))
	}
}

// fullShape has more chunks than a queue holds.
func fullShape(j job) plan.Shape { return plan.NewShape(j[0].Blocks*10, j[0].Blocks, 1, 1) }

func verifyAs(j job, kind plan.Collective, root int) error {
	return plan.Verify(j, fullShape(j), plan.VerifyOptions{Collective: kind, Root: root, Exposed: allExposed.Exposed})
}

func TestEveryFormVerifiesForEveryRoot(t *testing.T) {
	for _, f := range allForms() {
		for size := 1; size <= 7; size++ {
			for root := 0; root < size && (root == 0 || f.kind.Rooted()); root++ {
				if err := verifyAs(f.plans(plainSite(size, root)), f.kind, root); err != nil {
					t.Errorf("%v, root %d of %d: %v", f, root, size, err)
				}
			}
		}
	}
}

// leastSent is the fewest buffers that n ranks together can send.
func leastSent(kind plan.Collective, n float64) float64 {
	switch kind {
	case plan.AllReduce:
		return 2 * (n - 1)
	case plan.Gather, plan.Scatter:
		return (n - 1) / n
	}
	return n - 1
}

func TestBytesMovedMeetTheLowerBounds(t *testing.T) {
	const slack = 1e-9
	for _, f := range allForms() {
		t.Run(f.String(), rapid.MakeCheck(func(t *rapid.T) {
			s := drawSite(t)
			if s.size == 1 {
				s = plainSite(2, 1)
			}
			n, root, sent := float64(s.size), float64(s.root), 0.0
			for rank, p := range f.plans(s) {
				moved := map[bool]float64{}
				for _, flow := range p.Flows() {
					moved[flow.Out] += float64(flow.Narrow+flow.Wide) / float64(p.Blocks)
				}
				if sent += moved[true]; max(moved[true], moved[false]) > f.busiest(n, root)+slack {
					t.Errorf("rank %d sends %v buffers and receives %v", rank, moved[true], moved[false])
				}
			}
			if want := leastSent(f.kind, n) + f.extra(n, root); sent < want-slack || sent > want+slack {
				t.Errorf("%v ranks send %v buffers, want %v", n, sent, want)
			}
		}))
	}
}

// A GPU runs such steps as one pass over whole blocks.
func TestDirectFormsLeaveAdjacentStepsWithoutMessages(t *testing.T) {
	for _, f := range allForms() {
		if f.name == "Ring" || f.name == "Tree" || f.name == "Chain" {
			continue
		}
		for rank, p := range f.plans(plainSite(5, 2)) {
			previous, blocks := -1, map[int]bool{}
			for i, s := range p.Channels[0] {
				if s.Kind == plan.Lend || s.Kind == plan.Land {
					continue
				}
				sends := slices.ContainsFunc(slices.Concat(s.Srcs, s.Dsts), func(o plan.Operand) bool { return o.Buffer == plan.NoBuffer })
				if sends || blocks[s.Block] || previous >= 0 && i != previous+1 {
					t.Errorf("%v: step %d of rank %d in\n%v", f, i, rank, p)
				}
				previous, blocks[s.Block] = i, true
			}
		}
	}
}

func TestNoFormForAStranger(t *testing.T) {
	for _, f := range allForms() {
		if f.build(f.kind, 3, plainSite(3, 0)) != nil || f.build(f.kind, -1, plainSite(3, 0)) != nil ||
			f.kind.Rooted() && f.build(f.kind, 0, plainSite(3, 3)) != nil {
			t.Errorf("%v has a plan for a rank or root outside the job", f)
		}
	}
}

func TestVerifyNoticesAnyLossInAnyForm(t *testing.T) {
	for _, f := range allForms() {
		whole := f.plans(plainSite(4, 1))
		for rank, p := range whole {
			for index, step := range p.Channels[0] {
				for lost := range len(step.Srcs) + len(step.Dsts) {
					j := cloneJob(whole)
					if s := stepOf(j, rank, index); lost < len(s.Srcs) {
						s.Srcs = slices.Delete(s.Srcs, lost, lost+1)
					} else {
						s.Dsts = slices.Delete(s.Dsts, lost-len(s.Srcs), lost-len(s.Srcs)+1)
					}
					if verifyAs(j, f.kind, 1) == nil {
						t.Errorf("%v: accepted\n%v", f, j[rank])
					}
				}
			}
		}
	}
}

func TestVerifyTellsCollectivesAndRootsApart(t *testing.T) {
	for _, f := range allForms() {
		j := f.plans(plainSite(3, 1))
		for kind := range plan.Collectives {
			for root := range 3 {
				if right := kind == f.kind && (root == 1 || !kind.Rooted()); !right && verifyAs(j, kind, root) == nil {
					t.Errorf("%v with root 1 passes for %v with root %d", f, kind, root)
				}
			}
		}
	}
}

func partsOf(kind plan.Collective, size int) job {
	return allRanks(size, func(rank int) *plan.Plan { return plan.Parts(kind, rank, size, 0) })
}

func TestVerifyRejectsBrokenCollectives(t *testing.T) {
	pull := allRanks(2, func(rank int) *plan.Plan { return plan.Pull(rank, 2, 0) })
	for _, c := range []struct {
		kind   plan.Collective
		job    job
		damage func(job)
		class  error
		want   string
	}{
		{plan.Broadcast, pull, func(j job) { stepOf(j, 1, 0).Srcs = localOperand(plan.Input, 0) }, plan.ErrMalformed, "rank 1 does not have"},
		{plan.Broadcast, pull, func(j job) { stepOf(j, 1, 0).Kind = plan.Reduce }, plan.ErrMalformed, "no arithmetic"},
		{plan.AllGather, partsOf(plan.AllGather, 2), func(j job) { stepOf(j, 1, 0).Srcs[0].Block = 1 }, plan.ErrMalformed, "beyond its buffer"},
		{plan.AllToAll, partsOf(plan.AllToAll, 2), func(j job) { stepOf(j, 1, 2).Srcs[0].Block = 0 }, plan.ErrMessage, "different blocks"},
		{plan.AllToAll, partsOf(plan.AllToAll, 2), func(j job) { stepOf(j, 1, 1).Srcs[0].Block = 0 }, plan.ErrResult, "other than block 1 of rank 1's input"},
		{plan.ReduceScatter, partsOf(plan.ReduceScatter, 2), func(j job) { // reduces twice
			edit(j, 0, func(c plan.Channel) plan.Channel { return append(c, c[1]) })
			edit(j, 1, func(c plan.Channel) plan.Channel { return slices.Insert(c, 0, c[0]) })
		}, plan.ErrHazard, "(in place)"},
	} {
		j := cloneJob(c.job)
		c.damage(j)
		wantFault(t, plan.Verify(j, plan.NewShape(j[0].Blocks, j[0].Blocks, 1, 1), plan.VerifyOptions{Collective: c.kind}), c.class, c.want)
	}
}

func TestVerifyRejectsBadParts(t *testing.T) {
	j, opts := partsOf(plan.AllGather, 2), plan.VerifyOptions{Collective: plan.AllGather}
	for _, bounds := range [][]int{nil, {}, {0, 3}, {1, 1, 3}, {0, 2, 2}, {0, 4, 3}, {0, 0, 3}} {
		wantFault(t, plan.Verify(j, plan.Shape{Count: 3, BlockLen: 2, ChunkLen: 1, Bounds: bounds}, opts), plan.ErrMalformed, "parts")
	}
	opts.Root = 2
	wantFault(t, plan.Verify(j, fullShape(j), opts), plan.ErrMalformed, "root 2")
}

func TestVerifyChecksRankOrder(t *testing.T) {
	opts := plan.VerifyOptions{RankOrder: true}
	for _, j := range []job{oneShots(5), twoShots(5)} {
		if err := plan.Verify(j, manyChunks(j), opts); err != nil {
			t.Error(err)
		}
	}
	j := ringPlans(ring.Identity(3))
	wantFault(t, plan.Verify(j, manyChunks(j), opts), plan.ErrResult, "rank order")
}

// The ends of a queue may skip an empty block at different places, but a round sends it.
func TestVerifyRunsRounds(t *testing.T) {
	j := twoShots(2)
	for _, p := range j {
		p.Channels[0][0].Lag = 1
	}
	slices.Reverse(j[1].Channels[0][:2])
	wantFault(t, plan.Verify(j, plan.NewShape(1, 2, 1, 1), plan.VerifyOptions{}), plan.ErrMessage, "in rounds")
}

func TestTransfersVerify(t *testing.T) {
	for quarters := range 5 {
		if err := plan.VerifyTransfer(plan.Send(1), plan.Recv(0), plan.NewShape(21, 1, 2, 1), exposing(quarters, 1).Exposed); err != nil {
			t.Error(err)
		}
	}
	shape := plan.NewShape(1, 1, 1, 1)
	wantFault(t, plan.VerifyTransfer(plan.Recv(1), plan.Send(0), shape, nil), plan.ErrMalformed, "does not have")
	idle := plan.Send(1)
	idle.Channels[0] = nil
	wantFault(t, plan.VerifyTransfer(idle, plan.Recv(0), shape, nil), plan.ErrDeadlock)
}
