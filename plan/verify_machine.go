package plan

import (
	"fmt"
	"slices"
	"strings"
)

// machine runs all ranks' plans on symbols, in one mode.
type machine struct {
	runMode
	algebra
	plans   []*Plan
	shape   Shape
	lanes   int // threads per rank, each with queues of its own
	threads []*thread
	queues  map[queueKey][]message
	cells   []cell
	waves   [][][]int // by rank and channel, as Waves returns them
}

// queueKey names a queue by the threads at its ends.
type queueKey struct{ from, to int }

type message struct {
	sender  event
	dst     Operand // as the sender names it
	content symbol
	clock   []int32
}

// thread runs some of a rank's channels, one after another.
type thread struct {
	id int
	// clock is a vector clock: clock[u] steps of thread u happen before the
	// present one in every schedule.
	clock []int32
	// The present step is event, or nil once the channels up to end are done.
	event
	end, iteration int
	// held counts, by sender, the messages that the present round has taken.
	held map[int]int
}

func newMachine(plans []*Plan, shape Shape, mode runMode) *machine {
	channels := len(plans[0].Channels)
	if mode.inRounds {
		plans = asRounds(plans)
	}
	m := &machine{
		runMode: mode, algebra: newAlgebra(len(plans)), plans: plans, shape: shape, lanes: 1,
		queues: map[queueKey][]message{}, cells: make([]cell, len(plans)*plans[0].Blocks*shape.Chunks()),
	}
	if mode.sideBySide {
		m.lanes = channels
	}
	for rank, p := range plans {
		m.waves = append(m.waves, nil)
		for _, channel := range p.Channels {
			m.waves[rank] = append(m.waves[rank], channel.Waves())
		}
	}
	for id := range len(plans) * m.lanes {
		t := &thread{id: id, held: map[int]int{}, clock: make([]int32, len(plans)*m.lanes)}
		t.stepRef = stepRef{rank: id / m.lanes, channel: id % m.lanes, index: -1}
		t.end = t.channel + channels/m.lanes
		m.advance(t)
		m.threads = append(m.threads, t)
	}
	return m
}

// advance moves a thread to its next step that is not skipped.
func (m *machine) advance(t *thread) {
	t.index++
	for ; t.channel < t.end; t.channel, t.iteration = t.channel+1, 0 {
		steps := m.plans[t.rank].Channels[t.channel]
		for {
			for ; t.index < len(steps); t.index++ {
				t.step, t.chunk = &steps[t.index], t.iteration-steps[t.index].Lag
				if !m.skips(t.event) {
					return
				}
			}
			t.index = 0
			clear(t.held)
			if t.iteration++; t.iteration >= m.shape.Chunks()+steps.MaxLag() {
				break
			}
		}
	}
	t.step = nil
}

func (m *machine) skips(e event) bool {
	s := e.step
	return e.chunk >= m.shape.Chunks() || !m.inRounds && m.shape.Len(s.Block, e.chunk) == 0 ||
		s.Kind == Lend && m.exposed(e.rank, s.Dsts[0].Peer, Input) ||
		s.Kind == Land && m.exposed(e.rank, s.Srcs[0].Peer, Output)
}

// isMessage reports whether an operand of the thread's step goes through a queue.
func (m *machine) isMessage(t *thread, o Operand) bool {
	return o.Peer != Local && !m.exposed(o.Peer, t.rank, o.Buffer)
}

// partner returns the thread of a peer that shares queues with t.
func (m *machine) partner(t *thread, peer int) int { return peer*m.lanes + t.id%m.lanes }

// awaited returns the thread that keeps t's step from running, if any, and
// what t needs from it.
func (m *machine) awaited(t *thread) (*thread, string) {
	if m.inRounds && t.index == 0 {
		if other := m.crowded(t); other != nil {
			return other, "room for a round in the queue to"
		}
	}
	end := m.waves[t.rank][t.channel][t.index]
	if m.inRounds { // they have lost their lags
		end = t.index + 1
	}
	for e := t.event; e.index < end; e.index++ {
		if e.step = &m.plans[t.rank].Channels[t.channel][e.index]; m.skips(e) {
			continue
		}
		if other, what := m.lacking(t, e.step); other != nil {
			return other, what
		}
	}
	return nil, ""
}

// lacking is awaited for one step of the thread's wave.
func (m *machine) lacking(t *thread, step *Step) (*thread, string) {
	for _, src := range step.Srcs {
		if from := m.partner(t, src.Peer); m.isMessage(t, src) && len(m.queues[queueKey{from, t.id}]) == 0 {
			return m.threads[from], "a message from"
		}
	}
	for _, dst := range step.Dsts {
		if to := m.partner(t, dst.Peer); m.isMessage(t, dst) && len(m.queues[queueKey{t.id, to}]) == Depth {
			return m.threads[to], "room in the queue to"
		}
	}
	return nil, ""
}

func (m *machine) run() error {
	for moved := true; moved; {
		moved = false
		for _, t := range m.threads {
			for ; t.step != nil; m.advance(t) {
				if other, _ := m.awaited(t); other != nil {
					break
				}
				if err := m.execute(t); err != nil {
					return err
				}
				moved = true
			}
		}
	}
	for _, t := range m.threads {
		if t.step != nil {
			return m.deadlock(t)
		}
	}
	if err := m.checkQueuesEmpty(); err != nil {
		return err
	}
	return m.checkOutputs()
}

// execute runs a step that waits for nothing.
func (m *machine) execute(t *thread) error {
	if m.shape.Len(t.step.Block, t.chunk) == 0 {
		return m.passEmpty(t)
	}
	t.clock[t.id]++
	now := &access{t.event, t.id, t.clock[t.id]}
	srcs, err := m.gather(t, now)
	if err != nil {
		return err
	}
	result := srcs[0]
	if t.step.Kind == Reduce {
		if result, err = m.reduce(t.event, srcs, m.Hosts); err != nil {
			return err
		}
	}
	clock := slices.Clone(t.clock)
	for _, dst := range t.step.Dsts {
		rank, content := t.rank, result
		if dst.Peer != Local {
			rank = dst.Peer
			content.hops++
		}
		if m.isMessage(t, dst) {
			key := queueKey{t.id, m.partner(t, rank)}
			m.queues[key] = append(m.queues[key], message{t.event, dst, content, clock})
		} else if err := m.write(t, now, dst, content); err != nil {
			return err
		}
	}
	return nil
}

// gather returns a step's sources. Messages come first, as a step has all of
// them before it touches memory.
func (m *machine) gather(t *thread, now *access) (srcs []symbol, err error) {
	srcs = make([]symbol, len(t.step.Srcs))
	for i, src := range t.step.Srcs {
		if m.isMessage(t, src) {
			if srcs[i], err = m.receive(t, i); err != nil {
				return nil, err
			}
		}
	}
	for i, src := range t.step.Srcs {
		switch {
		case src.Peer == Local:
			srcs[i], err = m.read(t, now, src)
		case !m.isMessage(t, src):
			srcs[i], err = m.read(t, now, src)
			srcs[i].hops++
		}
		if err != nil {
			return nil, err
		}
	}
	return srcs, nil
}

// receive takes the message for source i of the thread's step.
func (m *machine) receive(t *thread, i int) (symbol, error) {
	key := queueKey{m.partner(t, t.step.Srcs[i].Peer), t.id}
	msg := m.queues[key][0]
	m.queues[key] = m.queues[key][1:]
	t.held[key.from]++
	if why := m.disagreement(msg, t.event, i); why != "" {
		return symbol{}, t.fault(ErrMessage, "%v comes from %v: %s", t.step.Srcs[i], msg.sender, why)
	}
	for u, time := range msg.clock {
		t.clock[u] = max(t.clock[u], time)
	}
	return msg.content, nil
}

// disagreement says how a message differs from what source i of a step expects.
// Except in AllToAll each step keeps to one block, so this also keeps chunks from being mixed.
func (m *machine) disagreement(msg message, reader event, i int) string {
	sent, step := msg.sender.step, reader.step
	got, want := m.shape.Len(sent.Block, msg.sender.chunk), m.shape.Len(step.Block, reader.chunk)
	switch {
	case got != want:
		return fmt.Sprintf("it has %d elements, not %d", got, want)
	case sent.Block != step.Block && m.Collective != AllToAll || msg.sender.chunk != reader.chunk:
		return "it is another part of the buffer"
	case msg.content.wide != (i < step.Wide):
		return "only one end takes it to be wide"
	case (sent.Kind == Lend) != (step.Srcs[i].Buffer == Input):
		return "only one end takes it to be lent"
	case (step.Kind == Land) != (msg.dst.Buffer == Output):
		return "only one end takes it to be landed"
	case sent.Kind == Lend && sent.Srcs[0].Block != step.Srcs[i].Block, step.Kind == Land && step.Dsts[0].Block != msg.dst.Block:
		return "its ends name different blocks"
	}
	return ""
}

// deadlock follows the waits from t round their cycle, or to a thread that has ended.
func (m *machine) deadlock(t *thread) error {
	const shown = 8
	var waits []string
	for seen := map[*thread]bool{}; !seen[t]; {
		seen[t] = true
		if t.step == nil {
			waits = append(waits, fmt.Sprintf("rank %d has no steps left", t.rank))
			break
		}
		other, what := m.awaited(t)
		waits = append(waits, fmt.Sprintf("%v waits for %s rank %d", t.event, what, other.rank))
		t = other
	}
	if hidden := len(waits) - shown; hidden > 1 {
		waits = slices.Replace(waits, shown/2, shown/2+hidden, fmt.Sprintf("%d more ranks wait", hidden))
	}
	return fmt.Errorf("%w: %s", ErrDeadlock, strings.Join(waits, "; "))
}

// checkQueuesEmpty reports the first leftover in the order of the ranks.
func (m *machine) checkQueuesEmpty() error {
	for _, t := range m.threads {
		for _, peer := range m.plans[t.rank].Peers() {
			if left := m.queues[queueKey{t.id, m.partner(t, peer)}]; len(left) > 0 {
				return left[0].sender.fault(ErrMessage, "rank %d never reads the message", peer)
			}
		}
	}
	return nil
}
