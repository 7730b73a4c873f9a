package comm_test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/goccl/goccl/internal/netlab"
)

// The director of the chaos test runs on a lab's switch, where it can signal the processes
// and pull the hosts' cables. It starts jobs, and judges what becomes of them.

const (
	chaosHosts = 3
	hangLimit  = 30 * time.Second
)

// actor is a process of a job.
type actor struct {
	*exec.Cmd
	host  int
	ranks []int
	input io.WriteCloser
	log   bytes.Buffer
	// What the director has done to it.
	killed, frozen bool
	frozenAt       time.Time
	frozenFor      time.Duration // last time
}

func (a *actor) signal(s syscall.Signal) { _ = a.Process.Signal(s) } // it may have exited

// bout is one job, from its start to its last exit.
type bout struct {
	*tally
	random *rand.Rand
	actors []*actor
	events chan event
	story  []string

	latest  map[int]event // of each rank, working or retired
	rounds  map[int]int   // since the latest fault
	groups  [][]int       // that have worked together
	starved bool          // the machine has held a process up, which others may have taken for a fault
	settled []int         // the ranks that the job had when it last settled
	exits   int
	fault   string // the latest
	cut     int    // the host whose cable is out, or -1
}

func (b *bout) note(format string, args ...any) {
	b.story = append(b.story, time.Now().Format("05.000 ")+fmt.Sprintf(format, args...))
}

// start returns once all processes are about to join.
func (b *bout) start(j chaosJob, hosts []int, env string) error {
	b.note("%+v on hosts %v with %s", j, hosts, env)
	spec, _ := json.Marshal(j)
	for i, host := range hosts {
		a := &actor{host: host}
		for local := range j.PerProcess {
			a.ranks = append(a.ranks, i*j.PerProcess+local)
		}
		a.Cmd = exec.Command(netlab.On, fmt.Sprint("host", host), os.Args[0], chaosRankArgument, string(spec), strconv.Itoa(a.ranks[0]))
		a.Env = append(os.Environ(), strings.Fields(fmt.Sprintf(
			"RANK=%d WORLD_SIZE=%d MASTER_ADDR=host%d MASTER_PORT=29500 GOCCL_TOKEN=%d GOCCL_SILENCE_TIMEOUT=%v %s",
			i, len(hosts), hosts[0], j.Seed, chaosSilence, env))...)
		if err := b.launch(a); err != nil {
			return err
		}
	}
	for range hosts {
		if err := b.await(func(e event) bool { return e.Kind == started }); err != nil {
			return err
		}
	}
	for _, a := range b.actors {
		if _, err := a.input.Write([]byte{1}); err != nil {
			return err
		}
	}
	return nil
}

// exit is the event that follows all of a process's own.
const exit eventKind = "exit"

func (b *bout) launch(a *actor) (err error) {
	a.Stderr = &a.log
	if a.input, err = a.StdinPipe(); err != nil {
		return err
	}
	output, err := a.StdoutPipe()
	if err == nil {
		err = a.Start()
	}
	if err != nil {
		return err
	}
	b.actors = append(b.actors, a)
	go func() {
		lines := bufio.NewScanner(output)
		for lines.Buffer(nil, 1<<20); lines.Scan(); {
			var e event
			if json.Unmarshal(lines.Bytes(), &e) != nil {
				e = event{Rank: a.ranks[0], Kind: wrong, Text: lines.Text()}
			}
			b.events <- e
		}
		last := event{Rank: a.ranks[0], Kind: exit}
		if err := a.Wait(); err != nil {
			last.Text = err.Error()
		}
		b.events <- last
	}()
	return nil
}

func (b *bout) actorOf(rank int) *actor { return b.actors[rank/len(b.actors[0].ranks)] }

// await takes in events up to one that is wanted.
func (b *bout) await(wanted func(event) bool) error {
	for limit := time.After(hangLimit); ; {
		select {
		case e := <-b.events:
			if err := b.judge(e); err != nil || wanted(e) {
				return err
			}
		case <-limit:
			b.Hangs++
			return fmt.Errorf("the job hangs, with the ranks at %v", b.latest)
		}
	}
}

// pass takes in events for a while.
func (b *bout) pass(d time.Duration) error {
	for over := time.After(d); ; {
		select {
		case e := <-b.events:
			if err := b.judge(e); err != nil {
				return err
			}
		case <-over:
			return nil
		}
	}
}

func (b *bout) judge(e event) error {
	if e.Kind != working || b.latest[e.Rank].Generation != e.Generation {
		b.note("%v", e)
	}
	switch a := b.actorOf(e.Rank); e.Kind {
	case working:
		b.Rounds++
		b.rounds[e.Rank]++
		b.latest[e.Rank] = e
		return b.checkOneLine(e.Members)
	case retired:
		b.latest[e.Rank] = e
	case shrunk:
		b.Shrinks[b.fault] = append(b.Shrinks[b.fault], e.Took)
	case stalled:
		b.starved, a.frozenFor = b.starved || e.Took > a.frozenFor+chaosStall, 0
	case wrong:
		b.Wrong++
		return errors.New(e.String())
	case leaked:
		b.Leaks++
		return errors.New(e.String())
	case exit:
		if b.exits++; e.Text != "" && !a.killed {
			b.Wrong++
			return fmt.Errorf("the process of rank %d has crashed: %s", e.Rank, e.Text)
		}
	}
	return nil
}

// checkOneLine demands that of any two groups that have worked, one came of the other.
func (b *bout) checkOneLine(members []int) error {
	for _, group := range b.groups {
		if slices.Equal(group, members) {
			return nil
		}
		if !subset(group, members) && !subset(members, group) {
			b.Wrong++
			return fmt.Errorf("the ranks %v and the ranks %v have both gone on", group, members)
		}
	}
	b.groups = append(b.groups, members)
	return nil
}

func subset(some, all []int) bool { return len(without(some, all)) == 0 }

func without(all, some []int) []int {
	return slices.DeleteFunc(slices.Clone(all), func(rank int) bool { return slices.Contains(some, rank) })
}

// active lists the ranks that can run and have not retired.
func (b *bout) active() (ranks []int) {
	for _, a := range b.actors {
		for _, rank := range a.ranks {
			if !a.killed && !a.frozen && b.latest[rank].Kind != retired {
				ranks = append(ranks, rank)
			}
		}
	}
	return ranks
}

// settle waits until the active ranks work together, in that generation or a later one.
func (b *bout) settle(generation int) error {
	if err := b.drain(); err != nil {
		return err
	}
	clear(b.rounds)
	settled := func(event) bool {
		active := b.active()
		return !slices.ContainsFunc(active, func(rank int) bool {
			e := b.latest[rank]
			return b.rounds[rank] < 2 || e.Generation < generation || !slices.Equal(e.Members, active)
		})
	}
	if settled(event{}) {
		return nil
	}
	return b.await(settled)
}

func (b *bout) drain() (err error) {
	for n := len(b.events); n > 0 && err == nil; n-- {
		err = b.judge(<-b.events)
	}
	return err
}

// plug connects all hosts but one, or all for -1.
func (b *bout) plug(allBut int) error {
	command := fmt.Sprintf("link set port%d nomaster", allBut)
	if allBut == b.cut {
		return nil
	} else if allBut < 0 {
		command = fmt.Sprintf("link set port%d master switch", b.cut)
	}
	b.cut = allBut
	b.note("%s", command)
	if out, err := exec.Command("ip", strings.Fields(command)...).CombinedOutput(); err != nil {
		return fmt.Errorf("ip %s: %w: %s", command, err, out)
	}
	return nil
}

// heal wakes the frozen processes, and reconnects the host.
func (b *bout) heal() error {
	for _, a := range b.actors {
		if a.frozen {
			b.note("wake %v", a.ranks)
			a.frozen, a.frozenFor = false, time.Since(a.frozenAt)
			a.signal(syscall.SIGCONT)
		}
	}
	return b.plug(-1)
}

// finish ends the job, and looks for what it has left behind.
func (b *bout) finish() error {
	b.fault = "leaving"
	for _, a := range b.actors {
		_ = a.input.Close() // Wait may have done so
	}
	for b.exits < len(b.actors) {
		if err := b.await(func(e event) bool { return e.Kind == exit }); err != nil {
			return err
		}
	}
	// The lab has its first process, and this one.
	if all, _ := filepath.Glob("/proc/[0-9]*"); len(all) != 2 {
		b.Leaks++
		return fmt.Errorf("the lab still has the processes %v", all)
	}
	return nil
}

// postMortem ends a job that has gone wrong, and tells its story, with the stacks of its processes.
func (b *bout) postMortem(err error) error {
	for _, a := range b.actors {
		a.signal(syscall.SIGQUIT)
		a.signal(syscall.SIGCONT)
	}
	for b.exits < len(b.actors) {
		if e := <-b.events; e.Kind == exit {
			b.exits++
		}
	}
	for _, a := range b.actors {
		b.story = append(b.story, fmt.Sprintf("ranks %v wrote:\n%s", a.ranks, &a.log))
	}
	return fmt.Errorf("%w\n%s", err, strings.Join(b.story, "\n"))
}
