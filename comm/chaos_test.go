package comm_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/goccl/goccl/internal/cuda/cudatest"
)

const chaosArgument = "chaos-director"

// chaosRun is one lab's part of a chaos test. The seed fixes the jobs, and as far as
// timing allows their faults.
type chaosRun struct {
	Seed   uint64
	Faults int
	Device bool
	// Only names a fault to prefer to all others, on jobs that span hosts.
	Only string
}

// tally is what runs have done and found.
type tally struct {
	Jobs, Faults map[string]int // by transports, and by kind
	Rounds       int
	Shrinks      map[string][]time.Duration // by fault
	// Starved counts the faults after which a process that the machine held up was lost too.
	Starved, Hangs, Wrong, Leaks int
}

func newTally() *tally {
	return &tally{Jobs: map[string]int{}, Faults: map[string]int{}, Shrinks: map[string][]time.Duration{}}
}

func (t *tally) faults() int { return total(slices.Collect(maps.Values(t.Faults))) }

func (t *tally) add(other *tally) {
	for transports, n := range other.Jobs {
		t.Jobs[transports] += n
	}
	for kind, n := range other.Faults {
		t.Faults[kind] += n
	}
	for kind, times := range other.Shrinks {
		t.Shrinks[kind] = append(t.Shrinks[kind], times...)
	}
	t.Rounds, t.Starved = t.Rounds+other.Rounds, t.Starved+other.Starved
	t.Hangs, t.Wrong, t.Leaks = t.Hangs+other.Hangs, t.Wrong+other.Wrong, t.Leaks+other.Leaks
}

func (t *tally) String() string {
	text := fmt.Sprintf("%d faults %v\njobs %v, %d rounds of checked calls on ranks\n%d hangs, %d wrong, %d leaks; %d times a starved rank was lost",
		t.faults(), t.Faults, t.Jobs, t.Rounds, t.Hangs, t.Wrong, t.Leaks, t.Starved)
	for _, kind := range slices.Sorted(maps.Keys(t.Shrinks)) {
		times := slices.Sorted(slices.Values(t.Shrinks[kind]))
		at := func(percent int) time.Duration { return times[(len(times)-1)*percent/100].Round(time.Millisecond) }
		text += fmt.Sprintf("\n%s: %d Shrinks; from the error, median %v, 99%% %v, longest %v", kind, len(times), at(50), at(99), at(100))
	}
	return text
}

// The test binary is also the director and the ranks' processes.
func init() {
	var err error
	switch args := os.Args[1:]; {
	case len(args) == 2 && args[0] == chaosArgument:
		var run chaosRun
		if err = json.Unmarshal([]byte(args[1]), &run); err == nil {
			err = run.direct()
		}
	case len(args) == 3 && args[0] == chaosRankArgument:
		var j chaosJob
		first, bad := strconv.Atoi(args[2])
		if err = errors.Join(bad, json.Unmarshal([]byte(args[1]), &j)); err == nil {
			err = j.runProcess(first)
		}
	default:
		return
	}
	if err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	os.Exit(0)
}

// direct prints a tally on the first line, and stops at the first job that goes wrong.
func (r chaosRun) direct() (err error) {
	t := newTally()
	for job := uint64(0); t.faults() < r.Faults && err == nil; job++ {
		b := &bout{
			tally: t, random: rand.New(rand.NewPCG(r.Seed, job)), events: make(chan event, 1024),
			latest: map[int]event{}, rounds: map[int]int{}, cut: -1,
		}
		if err = b.play(r); err != nil {
			err = b.postMortem(err)
		}
	}
	return errors.Join(json.NewEncoder(os.Stdout).Encode(t), err)
}

// chaos plays runs side by side, each in a lab of its own.
func chaos(t *testing.T, atOnce int, runs ...chaosRun) {
	sum := newTally()
	var mu sync.Mutex
	var group sync.WaitGroup
	turns := make(chan struct{}, atOnce)
	for _, run := range runs {
		turns <- struct{}{}
		group.Go(func() {
			defer func() { <-turns }()
			t.Run(fmt.Sprint("seed=", run.Seed), func(t *testing.T) {
				part := run.inLab(t)
				mu.Lock()
				defer mu.Unlock()
				sum.add(part)
			})
		})
	}
	group.Wait()
	t.Log(sum)
}

func (r chaosRun) inLab(t *testing.T) *tally {
	if r.Device {
		cudatest.Require(t)
	}
	l := newLab(t, chaosHosts)
	// ARP keeps pace with the short silence.
	l.on("echo 100 >/proc/sys/net/ipv4/neigh/eth0/retrans_time_ms", l.Hosts...)
	spec, _ := json.Marshal(r)
	director := l.start(l.Switch, "", launched(t, "")[0], chaosArgument, string(spec))
	err := director.cmd.Wait()
	part := newTally()
	first, story, _ := strings.Cut(director.String(), "\n")
	if err = errors.Join(err, json.Unmarshal([]byte(first), part)); err != nil || part.faults() < r.Faults {
		t.Errorf("%v after %d faults: %s", err, part.faults(), story)
	}
	return part
}

func TestChaos(t *testing.T) {
	t.Parallel() // it mostly waits
	chaos(t, 4, chaosRun{Seed: 1, Faults: 6}, chaosRun{Seed: 2, Faults: 6},
		chaosRun{Seed: 3, Faults: 2, Only: cutOff.name}, chaosRun{Seed: 4, Faults: 2, Only: freezeProcess.name})
}
