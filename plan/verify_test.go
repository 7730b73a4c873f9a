package plan_test

import (
	"errors"
	"math"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/ring"
)

type job = []*plan.Plan

// stepOf returns a step of a rank's first channel; testdata lists them.
func stepOf(j job, rank, index int) *plan.Step { return &j[rank].Channels[0][index] }

func edit(j job, rank int, change func(plan.Channel) plan.Channel) {
	j[rank].Channels[0] = change(j[rank].Channels[0])
}

func localOperand(buffer plan.Buffer, block int) []plan.Operand {
	return []plan.Operand{{Peer: plan.Local, Buffer: buffer, Block: block}}
}

func localCopy(from, to plan.Buffer, block, lag int) plan.Step {
	return plan.Step{Kind: plan.Copy, Block: block, Lag: lag, Srcs: localOperand(from, block), Dsts: localOperand(to, block)}
}

// manyChunks overfills any queue that a plan does not drain, and leaves the
// last block short.
func manyChunks(j job) plan.Shape { return plan.NewShape(j[0].Blocks*20-1, j[0].Blocks, 2, 1) }

func wantFault(t *testing.T, err, class error, words ...string) {
	t.Helper()
	if !errors.Is(err, class) {
		t.Fatalf("got %v, want a %v", err, class)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("%q does not say %q", err, word)
		}
	}
}

// In TwoShot over three ranks, steps 0 and 1 lend, 2 reduces, 3 and 4 land.
func TestVerifyRejectsMalformedSteps(t *testing.T) {
	for _, c := range []struct {
		step   int
		damage func(*plan.Step)
		want   string
	}{
		{2, func(s *plan.Step) { s.Block = 3 }, "the plan has 3 blocks"},
		{2, func(s *plan.Step) { s.Lag = -1 }, "lag is negative"},
		{2, func(s *plan.Step) { s.Srcs = nil }, "needs a source"},
		{2, func(s *plan.Step) { s.Dsts = nil }, "needs a source and a destination"},
		{2, func(s *plan.Step) { s.Wide = 4 }, "4 of its 3 sources"},
		{2, func(s *plan.Step) { s.Kind = 9 }, "no such kind"},
		{2, func(s *plan.Step) { s.Kind = plan.Copy }, "several sources"},
		{2, func(s *plan.Step) { s.Srcs[0].Peer = 3 }, "not one of the other ranks"},
		{2, func(s *plan.Step) { s.Srcs[0].Peer = 1 }, "not one of the other ranks"},
		{2, func(s *plan.Step) { s.Srcs[0].Peer = 2 }, "twice"},
		{2, func(s *plan.Step) { s.Dsts[1].Peer = 0 }, "twice"},
		{2, func(s *plan.Step) { s.Srcs[1].Buffer = plan.NoBuffer }, "names no buffer"},
		{2, func(s *plan.Step) { s.Srcs[0].Buffer = 7 }, "names no buffer"},
		{2, func(s *plan.Step) { s.Srcs[0].Block = 0 }, "not in the step's block"},
		{2, func(s *plan.Step) { s.Srcs[0].Buffer = plan.Output }, "cannot be lent"},
		{2, func(s *plan.Step) { s.Wide = 1 }, "not wide"},
		{2, func(s *plan.Step) { s.Partial = true }, "cannot hold a partial result"},
		{2, func(s *plan.Step) { s.Dsts[0].Buffer = plan.Input }, "never written"},
		{2, func(s *plan.Step) { s.Dsts[1].Buffer = plan.Input }, "never written"},
		{0, func(s *plan.Step) { s.Partial = true }, "only a reduce handles partial"},
		{0, func(s *plan.Step) { s.Srcs[0].Buffer = plan.Output }, "a lend copies"},
		{0, func(s *plan.Step) { s.Dsts = append(s.Dsts, plan.Operand{Peer: 0}) }, "a lend copies"},
		{0, func(s *plan.Step) { s.Dsts[0].Buffer, s.Dsts[0].Block = plan.Output, s.Block }, "a lend copies"},
		{3, func(s *plan.Step) { s.Srcs[0].Buffer, s.Srcs[0].Block = plan.Input, s.Block }, "a land copies"},
		{3, func(s *plan.Step) { s.Dsts[0] = plan.Operand{Peer: 0} }, "a land copies"},
	} {
		t.Run(c.want, func(t *testing.T) {
			j := twoShots(3)
			c.damage(stepOf(j, 1, c.step))
			wantFault(t, plan.Verify(j, manyChunks(j), allExposed), plan.ErrMalformed, "rank 1 channel 0 step ", c.want)
		})
	}
}

var brokenJobs = []struct {
	name   string
	job    job
	damage func(job)
	class  error
	want   []string
}{
	{"missing plan", twoShots(2), func(j job) { j[1] = nil }, plan.ErrMalformed, []string{"rank 1: there is no plan"}},
	{"no channel", twoShots(2), func(j job) { j[0].Channels = nil }, plan.ErrMalformed, []string{"rank 0", "needs a block and a channel"}},
	{"another algorithm", twoShots(2), func(j job) { j[1] = plan.OneShot(1, 2) }, plan.ErrMalformed, []string{`rank 1: the plan is "OneShot"`}},
	{"channels share a block", twoShots(2), func(j job) {
		for _, p := range j {
			p.Channels = []plan.Channel{p.Channels[0][:1], p.Channels[0][1:]}
		}
	}, plan.ErrMalformed, []string{"rank 0 channel 1 step 1", "belongs to channel 0"}},

	{"wide read as narrow", ringPlans(ring.Identity(3)), func(j job) { stepOf(j, 1, 1).Wide = 0 },
		plan.ErrMessage, []string{"rank 1 channel 0 step 1", "from rank 0 channel 0 step 3", "wide"}},
	{"narrow read as wide", oneShots(2), func(j job) { stepOf(j, 1, 1).Wide = 1 }, plan.ErrMessage, []string{"wide"}},
	{"lend not named", twoShots(2), func(j job) { stepOf(j, 0, 1).Srcs[1].Buffer = plan.NoBuffer }, plan.ErrMessage, []string{"lent"}},
	{"copy named as a lend", twoShots(2), func(j job) { stepOf(j, 0, 0).Kind = plan.Copy }, plan.ErrMessage, []string{"lent"}},
	{"land not named", twoShots(2), func(j job) { stepOf(j, 0, 1).Dsts[1].Buffer = plan.NoBuffer }, plan.ErrMessage, []string{"landed"}},
	{"copy named as a land", twoShots(2), func(j job) { stepOf(j, 0, 2).Kind = plan.Copy }, plan.ErrMessage, []string{"landed"}},
	{"queue out of order", twoShots(2), func(j job) { stepOf(j, 0, 2).Lag = 1 }, plan.ErrMessage, []string{"another part of the buffer"}},
	{"reader has ended", twoShots(2), func(j job) {
		edit(j, 0, func(c plan.Channel) plan.Channel {
			extra := plan.Fold(1, plan.Fan{}, 1)
			extra.Lag = 100
			return append(c, extra)
		})
	}, plan.ErrDeadlock, []string{"waits for room in the queue to rank 1", "rank 1 has no steps left"}},

	{"all receive first", oneShots(3), func(j job) {
		for _, p := range j {
			slices.Reverse(p.Channels[0])
		}
	}, plan.ErrDeadlock, []string{"rank 0 channel 0 step 0", "waits for a message from rank 1", "waits for a message from rank 0"}},
	{"long cycle", ringPlans(ring.Identity(20)), func(j job) {
		for _, p := range j {
			p.Channels[0] = p.Channels[0][1:]
		}
	}, plan.ErrDeadlock, []string{"12 more ranks wait"}},
	{"more in flight than Depth", oneShots(2), func(j job) { stepOf(j, 0, 1).Lag, stepOf(j, 1, 1).Lag = plan.Depth, plan.Depth },
		plan.ErrDeadlock, []string{"chunk 4 waits for room in the queue to rank 1"}},

	{"input sent after it is overwritten", oneShots(2), func(j job) { slices.Reverse(j[0].Channels[0]) },
		plan.ErrHazard, []string{"rank 0 channel 0 step 1", "after it is overwritten", "(in place)"}},
	{"one-shot lends its input", oneShots(2), func(j job) {
		stepOf(j, 0, 0).Kind, stepOf(j, 1, 1).Srcs[0].Buffer = plan.Lend, plan.Input
	}, plan.ErrHazard, []string{"rank 0 channel 0 step 1", "while that is read by rank 1", "(in place, buffers exposed)"}},
	{"output read too early", oneShots(2), func(j job) { stepOf(j, 1, 0).Srcs[0].Buffer = plan.Output },
		plan.ErrHazard, []string{"rank 1 channel 0 step 0", "before that is written"}},
	{"landed chunk read", twoShots(2), func(j job) {
		edit(j, 0, func(c plan.Channel) plan.Channel { return append(c, localCopy(plan.Output, plan.Output, 1, 2)) })
	}, plan.ErrHazard, []string{"rank 0 channel 0 step 3", "landed by"}},
	{"landed chunk written by its owner", twoShots(2), func(j job) {
		edit(j, 0, func(c plan.Channel) plan.Channel {
			return slices.Insert(c, 1, localCopy(plan.Input, plan.Output, 1, 0))
		})
	}, plan.ErrHazard, []string{"at the same time as", "(out of place, buffers exposed)"}},

	{"input left out", oneShots(2), func(j job) { stepOf(j, 1, 1).Srcs = stepOf(j, 1, 1).Srcs[:1] },
		plan.ErrResult, []string{"rank 1 channel 0 step 1", "lacks rank 1's input"}},
	{"input counted twice", oneShots(2), func(j job) {
		// Rank 0 returns rank 1's input in place of its own.
		edit(j, 0, func(plan.Channel) plan.Channel {
			return plan.Channel{{Kind: plan.Copy, Srcs: []plan.Operand{{Peer: 1}}, Dsts: []plan.Operand{{Peer: 1}}}}
		})
	}, plan.ErrResult, []string{"rank 1's input is counted twice"}},
	{"finished twice", oneShots(2), func(j job) {
		again := localCopy(plan.Output, plan.Output, 0, 0)
		again.Kind = plan.Reduce
		edit(j, 1, func(c plan.Channel) plan.Channel { return append(c, again) })
	}, plan.ErrResult, []string{"rank 1 channel 0 step 2", "already finished"}},
	{"finished too early", ringPlans(ring.Identity(3)), func(j job) { stepOf(j, 1, 3).Partial = false }, plan.ErrResult, []string{"lacks rank 2's input"}},
	{"orders differ", oneShots(3), func(j job) { slices.Reverse(stepOf(j, 2, 1).Srcs) },
		plan.ErrResult, []string{"rank 2 channel 0 step 1", "another order"}},
	{"output not written", twoShots(2), func(j job) { stepOf(j, 0, 1).Dsts = stepOf(j, 0, 1).Dsts[1:] },
		plan.ErrResult, []string{"no step writes rank 0's output at block 0 chunk 0"}},
	{"output is one input", oneShots(2), func(j job) {
		edit(j, 0, func(c plan.Channel) plan.Channel { return append(c, localCopy(plan.Input, plan.Output, 0, 0)) })
	}, plan.ErrResult, []string{"without rank 1's input"}},

	{"too few hops", twoShots(2), func(j job) { j[0].Hops, j[1].Hops = 1, 1 }, plan.ErrHops, []string{"of 2 messages, but Hops is 1"}},
	{"too many hops", twoShots(2), func(j job) { j[0].Hops, j[1].Hops = 3, 3 }, plan.ErrHops, []string{"of 2 messages, but Hops is 3"}},
	{"endless lag", twoShots(2), func(j job) { stepOf(j, 0, 0).Lag = math.MaxInt }, plan.ErrTooLarge, []string{"steps"}},
}

func cloneJob(j job) job {
	return allRanks(len(j), func(rank int) *plan.Plan {
		p := *j[rank]
		p.Channels = slices.Clone(p.Channels)
		for c := range p.Channels {
			p.Channels[c] = slices.Clone(p.Channels[c])
			for i, s := range p.Channels[c] {
				p.Channels[c][i].Srcs, p.Channels[c][i].Dsts = slices.Clone(s.Srcs), slices.Clone(s.Dsts)
			}
		}
		return &p
	})
}

func TestVerifyRejectsBrokenJobs(t *testing.T) {
	for _, c := range brokenJobs {
		t.Run(c.name, func(t *testing.T) {
			j, shape := cloneJob(c.job), manyChunks(c.job)
			if err := plan.Verify(j, shape, allExposed); err != nil {
				t.Fatalf("before the damage: %v", err)
			}
			c.damage(j)
			wantFault(t, plan.Verify(j, shape, allExposed), c.class, c.want...)
		})
	}
}

func TestVerifyRejectsUnequalLengths(t *testing.T) {
	j := twoShots(2)
	*stepOf(j, 0, 0) = plan.Fold(0, plan.Fan{}, 1)
	wantFault(t, plan.Verify(j, plan.NewShape(3, 2, 2, 1), allExposed), plan.ErrMessage, "it has 2 elements, not 1")
}

func TestVerifyRejectsLeftoverMessages(t *testing.T) {
	j := oneShots(2)
	edit(j, 1, func(c plan.Channel) plan.Channel { return slices.Insert(c, 0, c[0]) })
	wantFault(t, plan.Verify(j, plan.NewShape(1, 1, 1, 1), allExposed), plan.ErrMessage, "rank 1 channel 0 step 1", "rank 0 never reads")
}

func TestVerifyRejectsChannelsInAnotherOrder(t *testing.T) {
	j := ringPlans(ring.Identity(2), ring.Identity(2))
	slices.Reverse(j[1].Channels)
	wantFault(t, plan.Verify(j, manyChunks(j), allExposed), plan.ErrMalformed, "belongs to channel")
}

func TestVerifyAcceptsAFullQueue(t *testing.T) {
	j := oneShots(2)
	stepOf(j, 0, 1).Lag, stepOf(j, 1, 1).Lag = plan.Depth-1, plan.Depth-1
	if err := plan.Verify(j, manyChunks(j), allExposed); err != nil {
		t.Error(err)
	}
}

// Whichever rank lends, and so whichever the verifier happens to run first, the
// race is found exactly when the lender's input is exposed to the reader.
func TestVerifyFindsRacesOnlyWhereExposed(t *testing.T) {
	for lender := range 2 {
		j := oneShots(2)
		stepOf(j, lender, 0).Kind, stepOf(j, 1-lender, 1).Srcs[lender].Buffer = plan.Lend, plan.Input
		only := func(rank int) plan.VerifyOptions {
			return plan.VerifyOptions{Exposed: func(owner, _ int, _ plan.Buffer) bool { return owner == rank }}
		}
		wantFault(t, plan.Verify(j, manyChunks(j), only(lender)), plan.ErrHazard, "in place")
		if err := plan.Verify(j, manyChunks(j), only(1-lender)); err != nil {
			t.Error(err)
		}
	}
}

func TestVerifyRejectsBadShapes(t *testing.T) {
	j := twoShots(2)
	for _, shape := range []plan.Shape{
		{Count: -1, BlockLen: 1, ChunkLen: 1},
		{Count: 2, BlockLen: 1, ChunkLen: 0},
		{Count: 3, BlockLen: 1, ChunkLen: 1},
		{Count: 2, BlockLen: math.MaxInt, ChunkLen: 1},
		{Count: 2, BlockLen: 2, ChunkLen: math.MaxInt},
	} {
		wantFault(t, plan.Verify(j, shape, allExposed), plan.ErrMalformed)
	}
	wantFault(t, plan.Verify(j, plan.Shape{Count: 1 << 40, BlockLen: 1 << 39, ChunkLen: 1}, allExposed), plan.ErrTooLarge)
	wantFault(t, plan.Verify(nil, manyChunks(j), allExposed), plan.ErrMalformed, "no ranks")
	wantFault(t, plan.Verify(treePlans(evenHosts(1, 4097)), manyChunks(j), allExposed), plan.ErrTooLarge, "channels")
	if err := plan.Verify(j, plan.NewShape(1<<33+1, 2, 1<<30, 64), allExposed); err != nil {
		t.Errorf("a count above 2^32: %v", err)
	}
}

// Every step and operand of a plan is needed, so losing any must be noticed.
func TestVerifyNoticesAnyLoss(t *testing.T) {
	draws := []func(*rapid.T) job{drawRings, drawTrees, hierRing.draw, hierTree.draw}
	rapid.Check(t, func(t *rapid.T) {
		j := draws[rapid.IntRange(0, len(draws)-1).Draw(t, "builder")](t)
		pick := func(n int, what string) int { return rapid.IntRange(0, n-1).Draw(t, what) }
		p := j[pick(len(j), "rank")]
		channel := &p.Channels[pick(len(p.Channels), "channel")]
		index := pick(len(*channel), "step")
		if side := pick(3, "loss"); side == 2 {
			*channel = slices.Delete(*channel, index, index+1)
		} else {
			operands := []*[]plan.Operand{&(*channel)[index].Srcs, &(*channel)[index].Dsts}[side]
			i := pick(len(*operands), "operand")
			*operands = slices.Delete(*operands, i, i+1)
		}
		if plan.Verify(j, manyChunks(j), allExposed) == nil {
			t.Fatalf("accepted\n%v", p)
		}
	})
}
