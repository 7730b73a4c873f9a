package comm_test

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/goccl/goccl/comm"
)

var collectives = []string{
	"AllReduce", "Broadcast", "Reduce", "AllGather", "AllGatherV", "ReduceScatter", "ReduceScatterV",
	"AllToAll", "AllToAllV", "Gather", "Scatter", "Send",
}

// sample is a call of any collective, whose inputs every rank can work out.
type sample struct {
	call
	name        string
	ranks, root int
	// parts[i][j] is the number of elements that are rank i's part for rank j.
	parts [][]int
}

func (t sample) String() string {
	return fmt.Sprintf("%s, %v, root %d, %v", t.name, t.call, t.root, t.parts[0])
}

func newSample(random *rand.Rand, name string, ranks, longest int, anyBits bool) sample {
	all := reductions(random.NormFloat64())
	t := sample{name: name, ranks: ranks, root: random.IntN(ranks)}
	t.call = all[random.IntN(len(all))]
	t.seed, t.anyBits = random.Uint64(), anyBits
	count := func() int { return int(math.Pow(float64(longest/t.dataType.Size()/ranks), random.Float64()*1.1-0.1)) }
	t.count = count()
	for i := range ranks {
		row := slices.Repeat([]int{t.count}, ranks)
		if name == "AllToAllV" || name[len(name)-1] == 'V' && i == 0 {
			for j := range row {
				row[j] = count() * min(1, random.IntN(4))
			}
		} else if i > 0 {
			row = t.parts[0]
		}
		t.parts = append(t.parts, row)
	}
	return t
}

func total(counts []int) (n int) {
	for _, count := range counts {
		n += count
	}
	return n
}

func (t sample) sized(count int) call {
	c := t.call
	c.count = count
	return c
}

// cut returns part j of data, whose parts have the given lengths.
func (t sample) cut(data []byte, counts []int, j int) []byte {
	return data[total(counts[:j])*t.dataType.Size():][:counts[j]*t.dataType.Size()]
}

// src returns a rank's input, or nil if it has none.
func (t sample) src(rank int) []byte {
	switch t.name {
	case "AllGather", "AllGatherV", "Gather":
		return t.sized(t.parts[0][rank]).input(rank)
	case "Broadcast", "Scatter":
		if rank != t.root {
			return nil
		}
	}
	return t.sized(total(t.parts[rank])).input(rank)
}

// dst returns what a rank must get, or nil if it has no output. It is slow and obvious.
func (t sample) dst(rank int) []byte {
	joined := []byte{}
	switch t.name {
	case "Reduce", "Gather":
		if rank != t.root {
			return nil
		}
	}
	switch t.name {
	case "AllReduce", "Reduce":
		return t.sized(total(t.parts[0])).result(t.ranks)
	case "ReduceScatter", "ReduceScatterV":
		return t.cut(t.sized(total(t.parts[0])).result(t.ranks), t.parts[0], rank)
	case "Broadcast":
		return t.src(t.root)
	case "Scatter":
		return t.cut(t.src(t.root), t.parts[0], rank)
	case "Send":
		return t.src((rank + t.ranks - t.root) % t.ranks)
	}
	for from := range t.ranks {
		if part := t.src(from); t.name == "AllToAll" || t.name == "AllToAllV" {
			joined = append(joined, t.cut(part, t.parts[from], rank)...)
		} else {
			joined = append(joined, part...)
		}
	}
	return joined
}

// shift returns how many elements after dst src starts in place, if it can be.
func (t sample) shift(rank int) (int, bool) {
	switch t.name {
	case "AllGather", "AllGatherV", "Gather":
		return total(t.parts[0][:rank]), true
	case "ReduceScatter", "ReduceScatterV", "Scatter":
		return -total(t.parts[0][:rank]), true
	}
	return 0, t.name == "AllReduce" || t.name == "Reduce" || t.name == "Broadcast"
}

func (t sample) calls(rank int, dst, src comm.Buffer) []comm.Call {
	var from []int
	for _, row := range t.parts {
		from = append(from, row[rank])
	}
	return map[string][]comm.Call{
		"AllReduce":      {comm.AllReduce(dst, src, t.op)},
		"Broadcast":      {comm.BroadcastFrom(dst, src, t.root)},
		"Reduce":         {comm.Reduce(dst, src, t.op, t.root)},
		"AllGather":      {comm.AllGather(dst, src)},
		"AllGatherV":     {comm.AllGatherV(dst, src, t.parts[0])},
		"ReduceScatter":  {comm.ReduceScatter(dst, src, t.op)},
		"ReduceScatterV": {comm.ReduceScatterV(dst, src, t.op, t.parts[0])},
		"AllToAll":       {comm.AllToAll(dst, src)},
		"AllToAllV":      {comm.AllToAllV(dst, src, from, t.parts[rank])},
		"Gather":         {comm.Gather(dst, src, t.root)},
		"Scatter":        {comm.Scatter(dst, src, t.root)},
		"Send":           {comm.Recv(dst, (rank+t.ranks-t.root)%t.ranks), comm.Send(src, (rank+t.root)%t.ranks)},
	}[t.name]
}

// A stage is a part of a workspace, with what it holds before and after a sample.
type stage struct {
	memory
	at            int
	before, after []byte
}

// set lays a sample out from the offset at, and returns its calls and the next free offset.
func (t sample) set(rank int, w *workspace, p placement, at int) ([]comm.Call, []stage, int) {
	size, src, dst := t.dataType.Size(), t.src(rank), t.dst(rank)
	newStage := func(shared bool, skew, length int) stage {
		blank := bytes.Repeat([]byte{0xa5}, length+2*guardBytes)
		s := stage{w.pick(shared), at + skew*size, blank, slices.Clone(blank)}
		at += roomFor(length) / 2
		return s
	}
	stages := []stage{newStage(p.sharedSrc, p.srcSkew, max(len(src), len(dst)))}
	srcAt, dstAt := guardBytes, guardBytes
	if shift, can := t.shift(rank); can && p.inPlace && src != nil && dst != nil {
		srcAt, dstAt = srcAt+max(0, shift)*size, dstAt+max(0, -shift)*size
	} else {
		stages = append(stages, newStage(p.sharedDst, p.dstSkew, len(dst)))
	}
	in, out := stages[0], stages[len(stages)-1]
	copy(in.before[srcAt:], src)
	copy(in.after[srcAt:], src)
	copy(out.after[dstAt:], dst)
	var to, from comm.Buffer
	if dst != nil {
		to = out.buffer(out.at+dstAt, len(dst)/size, t.dataType)
	}
	if src != nil {
		from = in.buffer(in.at+srcAt, len(src)/size, t.dataType)
	}
	return t.calls(rank, to, from), stages, at
}

// try runs samples as one group, and compares all their buffers and the bytes round them.
func (r *rank) try(w *workspace, own *rand.Rand, style int, samples ...sample) (err error) {
	var calls []comm.Call
	var stages []stage
	var p placement
	at := 0
	for _, t := range samples {
		p = randomPlacement(own, style)
		more, moreStages, next := t.set(r.Rank(), w, p, at)
		calls, stages, at = append(calls, more...), append(stages, moreStages...), next
	}
	for _, s := range stages {
		err = errors.Join(err, s.write(s.at, s.before))
	}
	q := r.Queue()
	if r.Device {
		q = r.Stream(uintptr(w.stream))
	}
	if p.queued {
		err = errors.Join(err, q.Enqueue(r.ctx, calls...), q.Wait(r.ctx))
	} else {
		err = errors.Join(err, r.Group(r.ctx, calls...))
	}
	for i := 0; i < len(stages) && err == nil; i++ {
		err = stages[i].expect(fmt.Sprint("buffer ", i), stages[i].at, stages[i].after)
	}
	if err != nil {
		return fmt.Errorf("%d samples, the first %v, the last %+v: %w", len(samples), samples[0], p, err)
	}
	return nil
}

func (r *rank) randoms() (agreed, own *rand.Rand) {
	return rand.New(rand.NewPCG(r.Seed, 0)), rand.New(rand.NewPCG(r.Seed, 1+uint64(r.Rank())))
}

var randomCollectives = scenario("random collectives", func(r *rank) error {
	const longest = 2 << 20
	agreed, own := r.randoms()
	anyBits := r.Env["GOCCL_REPRODUCIBLE"] != ""
	return r.with(roomFor(longest), func(w *workspace) error {
		for i := range 3 * len(collectives) {
			t := newSample(agreed, collectives[i%len(collectives)], r.Size(), longest, anyBits)
			if err := r.try(w, own, agreed.IntN(4), t); err != nil {
				return err
			}
		}
		return nil
	})
})

// Runs of AllReduces with one type and op lie between other calls.
var randomGroups = scenario("random groups", func(r *rank) error {
	const groups, most, longest = 5, 24, 256 << 10
	agreed, own := r.randoms()
	return r.with(most*roomFor(longest), func(w *workspace) error {
		for range groups {
			var samples []sample
			for range 1 + agreed.IntN(most) {
				t := newSample(agreed, []string{"AllReduce", "Send", collectives[agreed.IntN(len(collectives))]}[agreed.IntN(3)], r.Size(), longest, false)
				if last := len(samples) - 1; last >= 0 && samples[last].name == "AllReduce" && agreed.IntN(5) > 0 {
					t = newSample(agreed, "AllReduce", r.Size(), longest/8, false)
					t.dataType, t.op = samples[last].dataType, samples[last].op
				}
				samples = append(samples, t)
			}
			if err := r.try(w, own, agreed.IntN(4), samples...); err != nil {
				return err
			}
		}
		return nil
	})
})

// spread returns jobs that cover each transport and each algorithm.
func spread(name string, device bool, ranks int, transports ...string) []job {
	var jobs []job
	for i, algorithm := range []string{"", "Ring", "Tree", "Direct"} {
		env := settings{"GOCCL_TRANSPORT": transports[(i+ranks)%len(transports)], "NCCL_ALGO": algorithm}
		jobs = append(jobs, job{Scenario: name, Ranks: ranks, Device: device, Env: env, Seed: uint64(1000 * ranks)})
	}
	return jobs
}

func TestCollectivesMatchTheReference(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		for _, ranks := range []int{2, 3, 4} {
			asGoroutines(t, spread(randomCollectives, device, ranks, "p2p", "shm", "tcp")...)
		}
		asGoroutines(t, job{Scenario: randomCollectives, Ranks: 1, Device: device}, job{Scenario: randomCollectives, Ranks: 7, Device: device})
	})
}

func TestCollectivesMatchTheReferenceAsProcesses(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		transports := []string{"shm", "tcp"}
		if device {
			transports = append(transports, "p2p")
			asProcesses(t, 3, []string{"GOCCL_TEST_MPS=1"}, job{Scenario: randomCollectives, Ranks: 3, Device: true})
		}
		asProcesses(t, 3, nil, spread(randomCollectives, device, 3, transports...)...)
	})
}

func TestGroupsMatchTheReference(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		asGoroutines(t, spread(randomGroups, device, 3, "p2p", "shm", "tcp")...)
		asGoroutines(t, job{Scenario: randomGroups, Ranks: 1, Device: device}, job{Scenario: randomGroups, Ranks: 6, Device: device})
	})
}

func TestGroupsMatchTheReferenceAsProcesses(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		for _, env := range []string{"GOCCL_TEST_MPS=0", "GOCCL_TEST_MPS=1"} {
			asProcesses(t, 2, []string{env}, job{Scenario: randomGroups, Ranks: 2, Device: device}, job{Scenario: randomGroups, Ranks: 4, Device: device})
		}
	})
}

// The inputs are random bits, and the reference reduces them in rank order.
func TestReproducibleIsRankOrderEverywhere(t *testing.T) {
	eachMemory(t, func(t *testing.T, device bool) {
		jobs := spread(randomCollectives, device, 5, "p2p", "shm", "tcp")
		jobs = append(jobs, job{
			Scenario: randomCollectives, Ranks: 5, Device: device, Env: settings{},
			RankEnv: map[int]settings{0: {"NCCL_HOSTID": "a"}, 3: {"NCCL_HOSTID": "a"}},
		})
		for _, j := range jobs {
			j.Env["GOCCL_REPRODUCIBLE"] = "1"
		}
		asGoroutines(t, jobs...)
	})
}
