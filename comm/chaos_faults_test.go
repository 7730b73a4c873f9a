package comm_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"
)

// A blow is a fault in the chaos test. It returns the ranks that it has struck.
type blow struct {
	name   string
	strike func(b *bout, victim *actor) ([]int, error)
	// silences says that its victims may be lost without being known to have exited.
	silences bool
	// lasts is how long it goes on, give or take a quarter. Zero is until the job has settled.
	lasts time.Duration
}

var (
	killProcess = blow{name: "kill", strike: func(_ *bout, a *actor) ([]int, error) {
		a.killed = true
		a.signal(syscall.SIGKILL)
		return a.ranks, nil
	}}
	cancelContext = blow{name: "cancel", strike: func(_ *bout, a *actor) ([]int, error) {
		a.signal(syscall.SIGUSR1)
		return nil, nil
	}}
	freezeProcess = blow{name: "freeze", silences: true, strike: stopActor}
	cutOff        = blow{name: "cut off", silences: true, strike: func(b *bout, a *actor) ([]int, error) {
		return b.ranksOn(a.host), b.plug(a.host)
	}}
	freezeHost = blow{name: "freeze a host", silences: true, strike: func(b *bout, victim *actor) ([]int, error) {
		ranks := b.ranksOn(victim.host)
		for _, rank := range ranks {
			_, _ = stopActor(b, b.actorOf(rank))
		}
		return ranks, nil
	}}
	// A short pause must be survived. The next two end about when they would be found out.
	shortPause = blow{name: "pause", strike: stopActor, lasts: chaosSilence / 5}
	longPause  = blow{name: "long pause", silences: true, strike: stopActor, lasts: chaosSilence}
	outage     = blow{name: "outage", silences: true, strike: cutOff.strike, lasts: chaosSilence}

	lastingBlows = []blow{killProcess, cancelContext, freezeProcess}
	localBlows   = []blow{killProcess, killProcess, cancelContext, cancelContext, freezeProcess, shortPause, longPause}
	networkBlows = []blow{cutOff, cutOff, freezeHost, outage}
)

func stopActor(_ *bout, a *actor) ([]int, error) {
	a.frozen, a.frozenAt = true, time.Now()
	a.signal(syscall.SIGSTOP)
	return a.ranks, nil
}

func (b *bout) ranksOn(host int) []int {
	return slices.DeleteFunc(slices.Clone(b.settled), func(rank int) bool { return b.actorOf(rank).host != host })
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func (b *bout) upTo(d time.Duration) time.Duration { return time.Duration(b.random.Int64N(int64(d))) }

// deal strikes one of the ranks. The lowest is struck more often, as the root of every tree.
func (b *bout) deal(f blow, when string, ranks []int) ([]int, error) {
	victim := b.actorOf(ranks[max(0, b.random.IntN(len(ranks)+1)-1)])
	b.note("%s %v%s", f.name, victim.ranks, when)
	b.Faults[f.name+when]++
	return f.strike(b, victim)
}

func (b *bout) spansHosts(ranks []int) bool {
	return slices.ContainsFunc(ranks, func(rank int) bool { return b.actorOf(rank).host != b.actorOf(ranks[0]).host })
}

// play runs a job, and deals it faults until the run has had enough.
func (b *bout) play(run chaosRun) error {
	random, device := b.random, run.Device
	j := chaosJob{Seed: random.Uint64(), PerProcess: pick(random, 1, 1, 2), Device: device, Split: random.IntN(4) == 0, JoinLimit: hangLimit}
	processes, hostCount := 4+random.IntN(5), pick(random, 1, chaosHosts, chaosHosts)
	transport := pick(random, "p2p,shm,tcp", "shm,tcp", "tcp")
	env := fmt.Sprintf("GOCCL_TRANSPORT=%s NCCL_ALGO=%s", transport, pick(random, "", "", "Ring", "Tree"))
	if device {
		processes, j.PerProcess = 4, 1
		env += pick(random, "", " GOCCL_TEST_GPUS=4")
	}
	hosts := make([]int, (processes+2*(j.PerProcess-1))/j.PerProcess)
	for i := range hosts {
		hosts[i] = random.IntN(hostCount)
	}
	early := random.IntN(3) == 0
	if run.Only != "" {
		hosts[0], hosts[1], early = 0, 1, false
	}
	if early {
		j.JoinLimit = 3 * chaosSilence // nothing else ends the wait for a rank that never comes
	}
	b.Jobs[transport]++
	if err := b.start(j, hosts, env); err != nil {
		return err
	}
	err := b.join(early)
	for err == nil && b.faults() < run.Faults && len(b.settled) > j.PerProcess {
		err = b.strike(run.Only)
	}
	if err != nil {
		return err
	}
	return b.finish()
}

// join lets the job start. After an early fault any ranks may go on, or none.
func (b *bout) join(early bool) error {
	all := b.active()
	if b.fault, b.settled = "start-up", all; !early {
		return b.expect(0, all, all)
	}
	blows := lastingBlows
	if b.spansHosts(all) {
		blows = append(slices.Clone(blows), cutOff)
	}
	if err := b.pass(b.upTo(pick(b.random, soon, 3*soon, 10*soon))); err != nil {
		return err
	}
	if _, err := b.deal(pick(b.random, blows...), " at start-up", all); err != nil {
		return err
	}
	// A cancellation that came after all may yet have its effect.
	return errors.Join(b.pass(soon), b.expect(0, nil, all))
}

// strike deals a fault, and sometimes another as the ranks begin to shrink.
func (b *bout) strike(only string) error {
	before, blows := b.settled, localBlows
	if b.spansHosts(before) {
		blows = slices.Concat(blows, networkBlows)
	}
	if i := slices.IndexFunc(blows, func(f blow) bool { return f.name == only }); i >= 0 {
		blows = blows[i : i+1]
	}
	f, generation := pick(b.random, blows...), b.latest[before[0]].Generation
	if err := b.pass(b.upTo(soon)); err != nil {
		return err
	}
	b.fault = f.name
	struck, err := b.deal(f, "", before)
	if err != nil {
		return err
	}
	if f.lasts > 0 {
		return b.outlast(f, before, struck)
	}
	spared := without(before, struck)
	if len(spared) > 2 && len(struck) <= len(b.actors[0].ranks) && b.cut < 0 && b.random.IntN(3) == 0 {
		return b.strikeAgain(f, before, struck, generation)
	}
	switch {
	case !f.silences || outnumber(spared, struck):
		return b.expect(generation+1, spared, spared)
	case b.cut >= 0:
		return b.expect(generation+1, struck, struck)
	}
	return b.expect(generation+1, nil, nil)
}

// outnumber is the quorum.
func outnumber(some, others []int) bool {
	return len(some) > len(others) || len(some) == len(others) && slices.Min(some) < slices.Min(others)
}

// outlast ends a fault, and leaves time for any verdict on it.
func (b *bout) outlast(f blow, before, struck []int) error {
	length := f.lasts*3/4 + b.upTo(f.lasts/2)
	if err := errors.Join(b.pass(length), b.heal(), b.pass(f.lasts*3/2-length)); err != nil {
		return err
	}
	switch spared := without(before, struck); {
	case !f.silences:
		return b.expect(0, before, before)
	case outnumber(spared, struck):
		return b.expect(0, spared, before)
	}
	return b.expect(0, nil, before)
}

func (b *bout) strikeAgain(first blow, before, struck []int, generation int) error {
	err := b.await(func(e event) bool { return e.Kind == failed && e.Generation >= generation })
	if err = errors.Join(err, b.pass(b.upTo(5*time.Millisecond))); err != nil {
		return err
	}
	second := pick(b.random, lastingBlows...)
	b.fault += " and " + second.name
	more, err := b.deal(second, " during Shrink", without(before, struck))
	if err != nil {
		return err
	}
	var silent []int
	if first.silences {
		silent = struck
	}
	if second.silences {
		silent = slices.Concat(silent, more)
	}
	spared := without(before, slices.Concat(struck, more))
	if len(spared) > 0 && outnumber(spared, silent) {
		return errors.Join(b.pass(soon), b.expect(generation+1, spared, spared))
	}
	return b.expect(generation+1, nil, spared) // they may have got through in two steps
}

// expect lets the job settle, checks which ranks go on, and then heals all faults.
func (b *bout) expect(generation int, must, may []int) error {
	if err := b.settle(generation); err != nil {
		return err
	}
	if b.settled = b.active(); subset(must, b.settled) && subset(b.settled, may) {
		return b.heal()
	}
	// A stall may be reported just after its effects.
	if err := b.pass(chaosSilence); err != nil || b.starved {
		b.Starved++
		return errors.Join(err, b.heal())
	}
	b.Wrong++
	return fmt.Errorf("the ranks %v have gone on; want at least %v and at most %v", b.settled, must, may)
}
