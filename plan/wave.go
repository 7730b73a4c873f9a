package plan

import "slices"

// waveSteps bounds a wave, all of whose operands a runner holds at once.
const waveSteps = 16

// Waves returns, for each step, the end of its wave. A wave is a lone step, or
// neighbours that each copy another block to one place, and that either send to
// different peers or receive from different peers. A runner may wait for all that a
// wave needs, do its steps side by side, and then signal once. [Verify] proves
// that such waits do not deadlock. In rounds it need not: a wave that receives sends
// nothing, and credit returns after the round, so no peer can tell when it waits.
func (c Channel) Waves() []int {
	ends := make([]int, len(c))
	for first := 0; first < len(c); {
		end := first + 1
		for end < min(len(c), first+waveSteps) && !slices.ContainsFunc(c[first:end], c[end].clashes) {
			end++
		}
		for ; first < end; first++ {
			ends[first] = end
		}
	}
	return ends
}

// clashes reports whether two steps cannot share a wave.
func (s *Step) clashes(other Step) bool {
	if !s.moves() || !other.moves() || s.Lag != other.Lag || s.Block == other.Block {
		return true
	}
	from, to, otherFrom, otherTo := s.Srcs[0].Peer, s.Dsts[0].Peer, other.Srcs[0].Peer, other.Dsts[0].Peer
	receives, sends := from != Local || otherFrom != Local, to != Local || otherTo != Local
	return receives && (sends || from == otherFrom) || sends && to == otherTo
}

func (s *Step) moves() bool { return s.Kind != Reduce && len(s.Dsts) == 1 }
