package plan

import (
	"errors"
	"fmt"
	"slices"
)

// The classes of error that [Verify] returns, for [errors.Is].
var (
	// ErrMalformed is a plan or shape that breaks a rule of the format.
	ErrMalformed = errors.New("malformed plan")
	// ErrMessage is a message whose ends disagree, or that nobody reads.
	ErrMessage = errors.New("mismatched message")
	// ErrDeadlock is a step that waits for ever.
	ErrDeadlock = errors.New("deadlock")
	// ErrHazard is a chunk that is written while it is in use, or read while it
	// does not hold what the reader needs.
	ErrHazard = errors.New("memory hazard")
	// ErrResult is an output that is not what the collective makes of the
	// inputs, or not the same bits on all ranks.
	ErrResult = errors.New("wrong result")
	// ErrHops is a Plan.Hops that is not the longest chain of messages.
	ErrHops = errors.New("wrong hop count")
	// ErrTooLarge is a job beyond the limits of [Verify].
	ErrTooLarge = errors.New("too large to verify")
)

// The limits of [Verify], over all ranks.
const (
	maxVerifyChannels = 1 << 12
	maxVerifyChunks   = 1 << 21
	maxVerifySteps    = 1 << 26
)

// VerifyOptions describes the call that [Verify] imagines.
type VerifyOptions struct {
	Collective Collective
	Root       int
	// RankOrder demands that inputs are combined from left to right, rank 0's first.
	RankOrder bool
	// Hosts lists sets of ranks whose inputs may be finished by themselves, for
	// one step that Joins them. Nil demands that a result is narrowed only once.
	Hosts [][]int
	// Exposed reports whether peer can reach one of owner's buffers directly.
	// Where the two are the same memory, the answer for Input holds for both.
	// Nil exposes nothing.
	Exposed func(owner, peer int, buffer Buffer) bool
}

// Verify proves that plans, indexed by rank, are a correct collective of the
// given shape, or names the rank, the step and the fault.
//
// It runs the plans on symbols: out of place and in place, with the channels
// one after another and side by side, with nothing exposed and with
// opts.Exposed, and in rounds if [Plan.FitsOneRound] holds on all ranks. In place,
// a buffer of one part is the rank's own block of the other, AllToAll is left out,
// and copying a chunk onto itself does not write it. It proves that
//
//   - the plans follow the rules of the format, never write Input, and touch no
//     buffer that a rank lacks;
//   - every output chunk holds the input chunk that belongs there or, in a
//     reduction, every rank's exactly once, finished once (as a whole, or host by
//     host and then joined once), and combined in the same order on all ranks;
//   - both ends of each message agree on its chunk, length and width, and on
//     whether it is lent or landed;
//   - queues of [Depth] messages never deadlock, also if a step waits for all
//     that its wave needs (see [Channel.Waves]), and end up empty;
//   - no chunk is written while in use or read after it was overwritten;
//   - no chunk passes through more than Hops messages and, if no block is
//     empty, some chunk passes through that many.
//
// The proof covers every schedule. A step waits for fixed queues, each with one
// writer and one reader, so all schedules move the same messages and stop at
// the same place. Accesses to memory must be ordered by the messages
// themselves. Waiting for room does not count, as a transport may buffer more.
//
// It refuses jobs whose ranks together have more than 4096 channels, 2^21
// chunks or 2^26 steps to run.
func Verify(plans []*Plan, shape Shape, opts VerifyOptions) error {
	return verify(plans, shape, call{VerifyOptions: opts})
}

// VerifyTransfer is [Verify] for a send on rank 0 and its receive on rank 1.
func VerifyTransfer(send, recv *Plan, shape Shape, exposed func(owner, peer int, buffer Buffer) bool) error {
	return verify([]*Plan{send, recv}, shape, call{VerifyOptions{Collective: Broadcast, Exposed: exposed}, true})
}

func verify(plans []*Plan, shape Shape, c call) error {
	if err := checkFormat(plans, shape, c); err != nil {
		return err
	}
	if err := checkLimits(plans, shape); err != nil {
		return err
	}
	for _, m := range verifyModes(plans, c) {
		if err := newMachine(plans, shape, m).run(); err != nil {
			return fmt.Errorf("%w (%v)", err, m)
		}
	}
	return nil
}

// runMode is one way in which an engine may run the plans.
type runMode struct {
	call
	inPlace, sideBySide, inRounds bool
}

// verifyModes always begins with nothing exposed, as only messages that are
// really sent show whether their ends agree.
func verifyModes(plans []*Plan, c call) []runMode {
	hidden := c
	hidden.Exposed = nil
	exposures, places, several := []call{hidden}, []bool{false}, len(plans[0].Channels) > 1
	if c.Exposed != nil {
		exposures = append(exposures, c)
	}
	if c.mayAlias(c.Root) {
		places = append(places, true)
	}
	var modes []runMode
	for _, exposure := range exposures {
		for _, inPlace := range places {
			modes = append(modes, runMode{call: exposure, inPlace: inPlace})
			if several {
				modes = append(modes, runMode{call: exposure, inPlace: inPlace, sideBySide: true})
			}
		}
	}
	if !slices.ContainsFunc(plans, func(p *Plan) bool { return !p.FitsOneRound() }) {
		for _, inPlace := range places {
			modes = append(modes, runMode{call: hidden, inPlace: inPlace, sideBySide: several, inRounds: true})
		}
	}
	return modes
}

func (m runMode) aliased(rank int) bool { return m.inPlace && m.mayAlias(rank) }

func (m runMode) exposed(owner, peer int, buffer Buffer) bool {
	if m.Exposed == nil || buffer == NoBuffer {
		return false
	}
	if m.aliased(owner) && !m.Collective.Parted() {
		buffer = Input
	}
	return m.Exposed(owner, peer, buffer)
}

func (m runMode) String() string {
	s := "out of place"
	if m.inPlace {
		s = "in place"
	}
	if m.sideBySide {
		s += ", channels side by side"
	}
	if m.inRounds {
		s += ", in rounds"
	}
	if m.Exposed != nil {
		s += ", buffers exposed"
	}
	return s
}

// checkLimits counts in floating point, which no shape or lag overflows.
func checkLimits(plans []*Plan, shape Shape) error {
	ranks, chunks, steps := len(plans), float64(shape.Chunks()), 0.0
	for _, p := range plans {
		for _, channel := range p.Channels {
			steps += float64(max(len(channel), 1)) * (chunks + float64(channel.MaxLag()))
		}
	}
	switch {
	case ranks*len(plans[0].Channels) > maxVerifyChannels:
		return fmt.Errorf("%w: the ranks have more than %d channels", ErrTooLarge, maxVerifyChannels)
	case float64(ranks)*float64(plans[0].Blocks)*max(chunks, 1) > maxVerifyChunks:
		return fmt.Errorf("%w: the ranks have more than %d chunks", ErrTooLarge, maxVerifyChunks)
	case steps > maxVerifySteps:
		return fmt.Errorf("%w: the ranks run more than %d steps", ErrTooLarge, maxVerifySteps)
	}
	return nil
}

// stepRef names a step of a rank's plan.
type stepRef struct{ rank, channel, index int }

func (r stepRef) String() string {
	return fmt.Sprintf("rank %d channel %d step %d", r.rank, r.channel, r.index)
}

// event is a step at work on one chunk.
type event struct {
	stepRef
	step  *Step
	chunk int
}

func (e event) String() string {
	return fmt.Sprintf("%v (%v) chunk %d", e.stepRef, e.step, e.chunk)
}

func (e event) fault(class error, format string, args ...any) error {
	return fmt.Errorf("%w: %v: %s", class, e, fmt.Sprintf(format, args...))
}
