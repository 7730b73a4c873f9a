package ddp_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/ddp"
	"github.com/goccl/goccl/internal/hostmem"
)

const childVariable = "GOCCL_TEST_CHILD"

// The points at which a rank can be told to die, or to lag.
const (
	beforeBegin = iota
	afterReady
	beforeStep
	inUpdate
	afterStep
	beforeFinish
	whenSending  // the state, in a recovery
	whenReceived // likewise
)

// death comes Delay after a rank first passes Point, at or after Step.
type death struct {
	Point, Step int
	Delay       time.Duration
}

// drama is a job of processes that train a toy, and what befalls them.
type drama struct {
	Ranks  int
	Device bool
	Env    []string
	Deaths map[int]death
	// Laggards hold back from Step, in step LagAt, until the job has failed.
	Laggards []int
	LagAt    int
	// Split has the last rank train on its own.
	Split bool

	ID   comm.ID
	Rank int
}

// outcome is what a rank prints when it has finished.
type outcome struct {
	Hash              string
	Skipped, Repeated int // steps
}

const toySteps, toyExamples, toyBatch = 8, 30, 11

var toySizes = []int{3, 20_000, 700, 1}

// toy has gradients that depend on the parameters and the batch, and an update that
// depends on the momentum and a counter. No step can thus be lost or doubled unseen.
type toy struct {
	place
	values, momenta []comm.Buffer
	// ballast makes recovery long enough to die in. Each page holds the count of updates.
	ballast []int64
}

func newToy(p place, rank int) *toy {
	t := &toy{place: p, ballast: make([]int64, 1<<19)}
	for i, n := range toySizes {
		t.values, t.momenta = append(t.values, p.alloc(n, comm.TypeFloat64)), append(t.momenta, p.alloc(n, comm.TypeFloat64))
		p.write(t.values[i], hostmem.AsBytes(noise(n, rank, i)))
		p.write(t.momenta[i], hostmem.AsBytes(noise(n, rank, i, 1)))
	}
	return t
}

func (t *toy) numbers(b comm.Buffer) []float64 { return hostmem.As[float64](t.read(b)) }

func (t *toy) gradient(i int, batch []int) []float64 {
	var mean float64
	for _, example := range batch {
		mean += math.Sin(float64(example)) / float64(len(batch))
	}
	g := t.numbers(t.values[i])
	for k := range g {
		g[k] -= mean * float64(k%5+1)
	}
	return g
}

func (t *toy) update(gradient func(i int) []float64) {
	for i := range t.values {
		values, momenta := t.numbers(t.values[i]), t.numbers(t.momenta[i])
		for k, g := range gradient(i) {
			momenta[k] = 0.9*momenta[k] + g
			values[k] -= momenta[k] / float64(3+t.ballast[0])
		}
		t.write(t.values[i], hostmem.AsBytes(values))
		t.write(t.momenta[i], hostmem.AsBytes(momenta))
	}
	for k := 0; k < len(t.ballast); k += 512 {
		t.ballast[k]++
	}
}

// check compares t with a toy that one rank has trained undisturbed.
func (t *toy) check() (hash string, err error) {
	want, sampler := newToy(place{}, 0), get(ddp.NewSampler(toyExamples, toyBatch, 1))
	for step := range toySteps {
		want.update(func(i int) []float64 { return want.gradient(i, sampler.Batch(step, nil)) })
	}
	h, wanted := sha256.New(), slices.Concat(want.values, want.momenta)
	for i, b := range slices.Concat(t.values, t.momenta) {
		h.Write(t.read(b))
		if !slices.EqualFunc(t.numbers(b), want.numbers(wanted[i]), func(a, b float64) bool { return math.Abs(a-b) < 1e-10 }) {
			err = fmt.Errorf("tensor %d is not that of an undisturbed run", i)
		}
	}
	if !slices.Equal(t.ballast, want.ballast) {
		err = errors.New("the counters are not those of an undisturbed run")
	}
	return fmt.Sprintf("%x", h.Sum(nil)), err
}

func playChild(text string) {
	var d drama
	must(json.Unmarshal([]byte(text), &d))
	ctx, cancel := context.WithTimeout(context.Background(), jobLimit)
	defer cancel()
	p := newPlace(d.Device)
	c := get(comm.InitRank(ctx, d.ID, d.Rank, d.Ranks))
	defer c.Close()
	must(json.NewEncoder(os.Stdout).Encode(get(d.train(ctx, c, p))))
}

func (d drama) train(ctx context.Context, world *comm.Comm, p place) (o outcome, err error) {
	c := world
	if d.Split {
		c = get(world.Split(ctx, d.Rank/(d.Ranks-1), 0))
		defer c.Close()
	}
	t, sampler := newToy(p, d.Rank), get(ddp.NewSampler(toyExamples, toyBatch, 1))
	var params []ddp.Param
	for _, b := range t.values {
		params = append(params, ddp.Param{Value: b})
	}
	last := -1 // step
	pass := func(point int) error {
		if fate, doomed := d.Deaths[d.Rank]; doomed && fate.Point == point && last >= fate.Step {
			fate.come()
		}
		return nil
	}
	r := get(ddp.New(ctx, c, params, ddp.WithStream(uintptr(p.stream)), ddp.WithBucketBytes(8000),
		ddp.WithState(t.momenta...), ddp.WithState(comm.Slice(t.ballast)),
		ddp.WithMirror(func() error { return pass(whenSending) }, func() error { return pass(whenReceived) })))
	defer r.Close()
	if d.Split {
		_ = world.Barrier(ctx) // the death comes after Split, and may end this
	}

	updates := 0
	step := func(step int) error {
		if step == last {
			o.Repeated++
		}
		last = step
		batch := sampler.Batch(step, r.Comm())
		must(pass(beforeBegin))
		r.Begin(ctx, len(batch))
		for i := range slices.Backward(params) {
			t.write(r.Grad(i), hostmem.AsBytes(t.gradient(i, batch)))
			r.Ready(i)
			must(pass(afterReady))
		}
		must(pass(beforeStep))
		for step == d.LagAt && slices.Contains(d.Laggards, d.Rank) && c.Err() == nil && ctx.Err() == nil {
			time.Sleep(time.Millisecond)
		}
		err := r.Step(ctx, func() error {
			t.update(func(i int) []float64 { return t.numbers(r.Grad(i)) })
			updates++
			return pass(inUpdate)
		})
		if err != nil {
			return err
		}
		if must(pass(afterStep)); step%3 == 2 { // as for a report
			return r.Comm().Barrier(ctx)
		}
		if step == toySteps/2-1 || step == toySteps-1 {
			must(pass(beforeFinish))
		}
		return nil
	}
	// Two runs, so that some ranks may be past Finish while others are in it.
	if err = r.Run(ctx, toySteps/2, step); err == nil {
		err = r.Run(ctx, toySteps, step)
	}
	if o.Skipped = r.Steps() - updates; err == nil {
		o.Hash, err = t.check()
	}
	return o, err
}

func (d death) come() {
	kill := func() {
		pause := unix.NsecToTimespec(int64(d.Delay))
		_ = unix.Nanosleep(&pause, nil) // Go's timers are coarser; a signal only ends it early
		must(syscall.Kill(os.Getpid(), syscall.SIGKILL))
	}
	if d.Delay == 0 {
		kill()
	}
	go kill()
}

// play returns the outcomes of the ranks that have finished, which must all be right and alike.
func (d drama) play(t *testing.T) map[int]outcome {
	t.Helper()
	d.ID = get(comm.NewID())
	ctx, cancel := context.WithTimeout(t.Context(), 2*jobLimit)
	defer cancel()
	children, logs, results := make([]*exec.Cmd, d.Ranks), make([]bytes.Buffer, d.Ranks), make([]bytes.Buffer, d.Ranks)
	for d.Rank = 0; d.Rank < d.Ranks; d.Rank++ {
		child := exec.CommandContext(ctx, get(os.Executable()))
		child.Env = append(slices.Concat(os.Environ(), d.Env), "GORACE=atexit_sleep_ms=0", childVariable+"="+string(get(json.Marshal(d))))
		child.Stdout, child.Stderr, children[d.Rank] = &results[d.Rank], &logs[d.Rank], child
		must(child.Start())
	}
	outcomes, hashes := map[int]outcome{}, map[string]bool{}
	for rank, child := range children {
		err := child.Wait()
		if _, doomed := d.Deaths[rank]; doomed && ctx.Err() == nil && child.ProcessState.Sys().(syscall.WaitStatus).Signal() == syscall.SIGKILL {
			continue
		}
		var o outcome
		if err = errors.Join(err, json.Unmarshal(results[rank].Bytes(), &o)); err != nil {
			t.Errorf("rank %d of %d, deaths %+v, %v: %v\n%s", rank, d.Ranks, d.Deaths, d.Env, err, &logs[rank])
		}
		outcomes[rank], hashes[o.Hash] = o, true
	}
	if len(hashes) != 1 {
		t.Errorf("deaths %+v: the survivors differ: %v", d.Deaths, outcomes)
	}
	return outcomes
}

// In these, ranks 0 and 1 miss an average that the others get.
func apart(step int, more map[int]death) drama {
	d := drama{Ranks: 4, Laggards: []int{0, 1}, LagAt: step, Deaths: map[int]death{3: {Point: afterStep, Step: step}}}
	maps.Copy(d.Deaths, more)
	return d
}

func TestSurvivorsAStepApartAgree(t *testing.T) {
	inBothMemories(t, func(t *testing.T, onDevice bool) {
		steps := []int{1, toySteps - 1}
		if onDevice {
			steps = steps[:1]
		}
		for _, step := range steps {
			// Rank 2 may also hear of the death before its own Step returns.
			for try := 0; !t.Failed(); try++ {
				d := apart(step, nil)
				d.Device = onDevice
				if o := d.play(t); o[0].Skipped == 1 && o[1].Skipped == 1 && o[2].Skipped == 0 {
					break
				} else if try == 30 {
					t.Fatalf("the survivors were never a step apart: %v", o)
				}
			}
		}
	})
}

func TestTheOnlyRankAheadDiesWhileSending(t *testing.T) {
	for _, ms := range []int{0, 1, 4} {
		apart(1, map[int]death{2: {Point: whenSending, Delay: time.Duration(ms) * time.Millisecond}}).play(t)
	}
}

func TestALossInAnotherCommunicatorIsSurvived(t *testing.T) {
	d := drama{Ranks: 3, Split: true, Laggards: []int{0, 1}, LagAt: 1, Deaths: map[int]death{2: {}}}
	// The loss may end step 0 on one rank only. That rank is given the step, and the other repeats step 1.
	o := d.play(t)
	if len(o) != 2 || o[0].Skipped+o[0].Repeated != 1 || o[1].Skipped+o[1].Repeated != 1 || o[0].Repeated+o[1].Repeated == 0 {
		t.Errorf("the loss should disturb one step on each survivor: %v", o)
	}
}

func randomDrama(seed uint64, onDevice bool) drama {
	random := rand.New(rand.NewPCG(seed, 0))
	d := drama{Ranks: 2 + random.IntN(4), Device: onDevice, Deaths: map[int]death{}}
	if random.IntN(3) == 0 && !onDevice {
		d.Env = []string{"GOCCL_TRANSPORT=tcp"}
	}
	for n, rank := range random.Perm(d.Ranks)[:1+random.IntN(d.Ranks-1)] {
		fate := death{Point: random.IntN(beforeFinish + 1), Step: random.IntN(toySteps)}
		if n > 0 && random.IntN(2) == 0 {
			fate = death{Point: whenSending + random.IntN(2)}
		}
		if n == 0 && rank > 0 && random.IntN(6) == 0 {
			fate = death{Point: whenReceived, Step: -1} // in New
		}
		if random.IntN(4) > 0 {
			fate.Delay = time.Duration(math.Pow(500, random.Float64()) * float64(10*time.Microsecond))
		}
		d.Deaths[rank] = fate
	}
	return d
}

func killAtRandom(t *testing.T, onDevice bool, from, to uint64) {
	var deaths, skipped, repeated int
	for seed := from; seed < to; seed++ {
		d := randomDrama(seed, onDevice)
		outcomes := d.play(t)
		if t.Failed() {
			t.Fatal("seed", seed)
		}
		deaths += d.Ranks - len(outcomes)
		for _, o := range outcomes {
			skipped, repeated = skipped+o.Skipped, repeated+o.Repeated
		}
	}
	t.Logf("%d jobs, %d deaths; survivors were given %d steps, and repeated %d", to-from, deaths, skipped, repeated)
	if repeated == 0 {
		t.Error("no death disturbed a step")
	}
}

func TestRanksKilledAtRandom(t *testing.T) { killAtRandom(t, false, 0, 6) }

// From then on the job can do without rank 0.
func TestNewReturnsOnceAllRanksHaveTheParameters(t *testing.T) {
	var received atomic.Bool
	onRanks(t, 2, func(ctx context.Context, c *comm.Comm) error {
		r, err := ddp.New(ctx, c, []ddp.Param{ddp.Slices(vector(4), nil)}, ddp.WithMirror(noUpdate, func() error {
			time.Sleep(50 * time.Millisecond)
			received.Store(true)
			return nil
		}))
		if err != nil {
			return err
		}
		defer r.Close()
		if !received.Load() {
			return errors.New("rank 1 is still without them")
		}
		return nil
	})
}

func TestNewGoesOnWithoutAnyRankButTheFirst(t *testing.T) {
	inBothMemories(t, func(t *testing.T, onDevice bool) {
		for absent := range 2 {
			onRanks(t, 3, func(ctx context.Context, c *comm.Comm) error {
				if c.Rank() == absent {
					return nil
				}
				p := newPlace(onDevice)
				w := p.alloc(1, comm.TypeFloat32)
				p.write(w, encode(w.Type(), []float64{float64(5 + c.Rank())}))
				r, err := ddp.New(ctx, c, []ddp.Param{{Value: w}}, ddp.WithStream(uintptr(p.stream)))
				if absent == 0 {
					return wantError(err, err, "rank 0 was lost before")
				} else if err != nil {
					return err
				}
				defer r.Close()
				if got := decode(w.Type(), p.read(w)); got[0] != 5 || r.Comm().Size() != 2 {
					return fmt.Errorf("%v has %v", r.Comm(), got)
				}
				return r.Run(ctx, 1, func(int) error {
					r.Begin(ctx, 1)
					return r.Step(ctx, noUpdate)
				})
			})
		}
	})
}

func TestAFaultThatKeepsComingBackEndsTheRun(t *testing.T) {
	onRanks(t, 2, func(ctx context.Context, c *comm.Comm) error {
		r, err := ddp.New(ctx, c, []ddp.Param{ddp.Slices(vector(4), nil)})
		if err == nil { // the fault may come back before the other rank is out of New
			defer r.Close()
			ended, end := context.WithCancel(ctx)
			end()
			err = r.Run(ctx, 1, func(int) error {
				r.Begin(ended, 1)
				return r.Step(ended, noUpdate)
			})
		}
		return wantError(err, context.Canceled, "after 3 recoveries")
	})
}
