package comm_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/signal"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"go.uber.org/goleak"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/cuda/cudatest"
	"github.com/goccl/goccl/internal/hostmem"
)

// The processes of the chaos test. Each is a training loop that checks every result and
// shrinks after every error. It joins at the first byte of its input and leaves at the end
// of that. SIGUSR1 cancels its context.

const (
	chaosRankArgument = "chaos-rank"
	chaosSilence      = time.Second
	// A process that stands still this long may, with the ranks that wait for it, pass for frozen.
	chaosStall = chaosSilence * 2 / 5
	chaosBytes = 256 << 10
)

// chaosJob is what its processes are told, besides a launcher's variables.
type chaosJob struct {
	Seed          uint64
	PerProcess    int
	Device, Split bool
	JoinLimit     time.Duration
}

type eventKind string

const (
	// Of a rank.
	working eventKind = "working" // a round of calls was right
	failed  eventKind = "failed"
	shrunk  eventKind = "shrunk"
	retired eventKind = "retired"
	wrong   eventKind = "wrong"
	// Of a process, in the name of its first rank.
	started eventKind = "started"
	stalled eventKind = "stalled"
	leaked  eventKind = "leaked"
)

// event is a line of a process's output.
type event struct {
	Rank       int // in the job, like Members
	Kind       eventKind
	Generation int           `json:",omitempty"` // the number of Shrinks so far
	Members    []int         `json:",omitempty"`
	Took       time.Duration `json:",omitempty"` // a stall, or from the error to the end of Shrink
	Text       string        `json:",omitempty"`
}

func (e event) String() string {
	line, _ := json.Marshal(e)
	return string(line)
}

func (j chaosJob) runProcess(first int) error {
	life, end := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer end()
	if err := j.warmUp(life); err != nil {
		return err
	}
	go reportStalls(first)
	join := make(chan struct{})
	go func() {
		_, _ = os.Stdin.Read(make([]byte, 1))
		close(join)
		_, _ = io.Copy(io.Discard, os.Stdin)
		end()
	}()
	before, goroutines := openResources(), goleak.IgnoreCurrent()
	j.runRanks(life, first, join)
	if err := goleak.Find(goroutines); err != nil {
		fmt.Println(event{Rank: first, Kind: leaked, Text: err.Error()})
	}
	for resource, count := range openResources() {
		if count > before[resource] {
			fmt.Println(event{Rank: first, Kind: leaked, Text: fmt.Sprint(count-before[resource], " of ", resource)})
		}
	}
	return nil
}

// warmUp has the runtime and the driver open what they keep.
func (j chaosJob) warmUp(ctx context.Context) error {
	if time.Sleep(time.Nanosecond); !j.Device { // a timer starts the poller
		return nil
	}
	if _, err := cudatest.Setup(); err != nil {
		return err
	}
	alone, err := comm.InitAll(ctx, 1)
	if err != nil {
		return err
	}
	return errors.Join((&rank{alone[0], job{Device: true}, ctx}).cycle(0), alone[0].Close())
}

// openResources counts the process's descriptors and shared mappings, by kind.
func openResources() map[string]int {
	counts := map[string]int{}
	files, _ := os.ReadDir("/proc/self/fd")
	for _, file := range files {
		if target, err := os.Readlink("/proc/self/fd/" + file.Name()); err == nil {
			counts["descriptor "+strings.TrimRight(target, "[0123456789]")]++
		}
	}
	maps, _ := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(maps)) {
		if _, name, shared := strings.Cut(line, "/memfd:"); shared {
			counts["mapping "+strings.TrimSpace(name)]++
		}
	}
	return counts
}

func reportStalls(rank int) {
	for {
		start := time.Now()
		if time.Sleep(chaosSilence / 20); time.Since(start) > chaosStall {
			fmt.Println(event{Rank: rank, Kind: stalled, Took: time.Since(start)})
		}
	}
}

func (j chaosJob) runRanks(life context.Context, first int, join <-chan struct{}) {
	ctx, stop := signal.NotifyContext(life, syscall.SIGUSR1)
	defer stop()
	fmt.Println(event{Rank: first, Kind: started})
	<-join
	joining, cancel := context.WithTimeout(ctx, j.JoinLimit)
	defer cancel()
	comms, err := comm.InitLocal(joining, j.PerProcess)
	var ranks sync.WaitGroup
	for i := range j.PerProcess {
		ranks.Go(func() {
			t, err := trainer{self: first + i, life: life, stop: func() {}}, err
			if err == nil {
				t.rank = &rank{comms[i], job{Device: j.Device, Seed: j.Seed}, ctx}
				err = errors.Join(t.train(j.Split), t.Close())
			}
			t.stop()
			t.report(retired, err)
		})
	}
	ranks.Wait()
}

// trainer is a rank of the chaos test.
type trainer struct {
	*rank
	life       context.Context
	stop       context.CancelFunc // of rank.ctx
	self       int
	members    []int
	generation int
}

func (t *trainer) report(kind eventKind, err error) {
	e := event{Rank: t.self, Kind: kind, Generation: t.generation, Members: t.members}
	if err != nil {
		e.Text = err.Error()
	}
	fmt.Println(e)
}

// train returns why the rank cannot go on.
func (t *trainer) train(split bool) (why error) {
	t.members = allBut(t.Size())
	if split {
		sub, err := t.Split(t.ctx, 0, 0)
		if err != nil {
			return err
		}
		if err, t.Comm = t.Close(), sub; err != nil {
			return err
		}
	}
	room := roomFor(chaosBytes)
	err := t.with(room, func(one *workspace) error {
		return t.with(room, func(other *workspace) error {
			why = t.alternate(one, other, room)
			return nil
		})
	})
	if err != nil {
		t.report(wrong, err)
	}
	return why
}

// alternate rests a workspace after each failure, and checks that nobody writes it meanwhile.
func (t *trainer) alternate(active, resting *workspace, room int) (why error) {
	mark := bytes.Repeat([]byte{0x5a}, room)
	fill := func(w *workspace) error { return errors.Join(w.shared.write(0, mark), w.ordinary.write(0, mark)) }
	for damage := fill(resting); why == nil; active, resting = resting, active {
		err := t.work(active, room)
		detected := time.Now()
		if _, expected := errors.AsType[*comm.RankError](err); !expected {
			t.report(wrong, err)
		}
		t.report(failed, err)
		damage = errors.Join(damage, fill(active))
		why = t.shrink(detected)
		const what = "a buffer, since its call failed,"
		if damage = errors.Join(damage, resting.shared.expect(what, 0, mark), resting.ordinary.expect(what, 0, mark)); damage != nil {
			t.report(wrong, damage)
			return damage
		}
	}
	return why
}

// work makes rounds of calls until one fails.
func (t *trainer) work(w *workspace, room int) error {
	agreed := rand.New(rand.NewPCG(t.Seed, uint64(t.generation)))
	own := rand.New(rand.NewPCG(agreed.Uint64(), uint64(t.self)))
	for {
		if err := t.pound(w.shared, room, byte(agreed.IntN(200))); err != nil {
			return err
		}
		for range 3 {
			s := newSample(agreed, collectives[agreed.IntN(len(collectives))], t.Size(), chaosBytes, false)
			if len(t.HostRanks()) > 1 && s.dataType.Float() && s.dataType.Size() == 2 {
				continue // each host may round
			}
			if err := t.try(w, own, agreed.IntN(4), s); err != nil {
				return err
			}
		}
		t.report(working, nil)
	}
}

// pound has ranks spend much of their time in each other's buffers, where faults do most harm.
func (t *trainer) pound(m memory, size int, base byte) error {
	err := m.write(0, bytes.Repeat([]byte{base + byte(t.Rank())}, size))
	b := m.buffer(0, size, comm.TypeUint8)
	for i := 0; i < 4 && err == nil && (i == 0 || !t.Device); i++ {
		err = t.AllReduce(t.ctx, b, b, comm.Max)
	}
	if err != nil {
		return err
	}
	if !t.Device && new(hostmem.Finder).Find(m.host) == nil {
		return errors.New("the allocation is no longer zero-copy")
	}
	return m.expect("the maximum", 0, bytes.Repeat([]byte{base + byte(t.Size()-1)}, size))
}

func (t *trainer) shrink(detected time.Time) error {
	for t.life.Err() == nil {
		if t.ctx.Err() != nil {
			t.stop()
			t.ctx, t.stop = signal.NotifyContext(t.life, syscall.SIGUSR1)
		}
		rest, err := t.Shrink(t.ctx)
		switch {
		case errors.Is(err, context.Canceled):
			continue
		case err != nil:
			if !errors.Is(err, comm.ErrMinority) && !errors.Is(err, comm.ErrExcluded) {
				t.report(wrong, err)
			}
			return err
		}
		members := rest.OldRanks()
		for i, old := range members {
			members[i] = t.members[old]
		}
		t.Comm, t.members = rest, members
		if t.generation++; !slices.IsSorted(members) || members[rest.Rank()] != t.self {
			t.report(wrong, fmt.Errorf("it has become %v", rest))
		}
		fmt.Println(event{Rank: t.self, Kind: shrunk, Generation: t.generation, Members: members, Took: time.Since(detected)})
		return nil
	}
	return t.life.Err()
}
