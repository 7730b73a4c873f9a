package plan

import "slices"

// This file holds what differs when plans run as [Plan.FitsOneRound] allows.

// asRounds returns the plans with their steps in order of Lag, and no lag left.
func asRounds(plans []*Plan) []*Plan {
	rounds := make([]*Plan, len(plans))
	for rank, p := range plans {
		rounds[rank] = &Plan{Name: p.Name, Blocks: p.Blocks, Hops: p.Hops}
		for _, channel := range p.Channels {
			channel = slices.SortedStableFunc(slices.Values(channel), func(a, b Step) int { return a.Lag - b.Lag })
			for i := range channel {
				channel[i].Lag = 0
			}
			rounds[rank].Channels = append(rounds[rank].Channels, channel)
		}
	}
	return rounds
}

// crowded returns a peer whose queue lacks room for all that the thread's round sends it.
func (m *machine) crowded(t *thread) *thread {
	sent := map[int]int{}
	for _, step := range m.plans[t.rank].Channels[t.channel] {
		for _, dst := range step.Dsts {
			if dst.Peer == Local {
				continue
			}
			key := queueKey{t.id, m.partner(t, dst.Peer)}
			if sent[dst.Peer]++; len(m.queues[key])+m.threads[key.to].held[t.id]+sent[dst.Peer] > Depth {
				return m.threads[key.to]
			}
		}
	}
	return nil
}

// passEmpty runs a step on a chunk that its block lacks. Its messages take up
// room, but order no accesses to memory.
func (m *machine) passEmpty(t *thread) error {
	for i, src := range t.step.Srcs {
		if src.Peer != Local {
			if _, err := m.receive(t, i); err != nil {
				return err
			}
		}
	}
	for _, dst := range t.step.Dsts {
		if dst.Peer != Local {
			key := queueKey{t.id, m.partner(t, dst.Peer)}
			m.queues[key] = append(m.queues[key], message{t.event, dst, symbol{wide: t.step.Partial}, nil})
		}
	}
	return nil
}
