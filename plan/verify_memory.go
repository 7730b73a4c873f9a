package plan

import "fmt"

// access is a thread's use of a chunk, at a time of that thread's own clock.
type access struct {
	event
	thread int
	time   int32
}

// cell is the memory of a chunk of Output, and in place of Input too. Out of
// place Input needs none, as the format lets nothing write it.
type cell struct {
	content symbol
	write   *access
	reads   []*access // since the write
}

func (m *machine) cell(rank, block, chunk int) *cell {
	return &m.cells[(rank*m.plans[0].Blocks+block)*m.shape.Chunks()+chunk]
}

// follows reports whether a happens before the thread's present step in every
// schedule.
func (t *thread) follows(a *access) bool { return t.clock[a.thread] >= a.time }

// read returns what a step finds in a buffer.
func (m *machine) read(t *thread, now *access, src Operand) (symbol, error) {
	rank, block := m.locate(t.rank, src)
	buffer := src.Buffer
	if buffer == Input && !m.aliased(rank) {
		return m.input(rank, block), nil
	}
	c := m.cell(rank, block, now.chunk)
	c.reads = append(c.reads, now)
	switch {
	case buffer == Input && c.write == nil:
		return m.input(rank, block), nil
	case buffer == Input:
		return symbol{}, now.fault(ErrHazard, "it reads rank %d's input after it is overwritten by %v", rank, c.write.event)
	case c.write == nil || !t.follows(c.write):
		return symbol{}, now.fault(ErrHazard, "it can read rank %d's output before that is written", rank)
	case c.write.step.Kind == Land:
		return symbol{}, now.fault(ErrHazard, "it reads a chunk landed by %v, which a peer may write at any time", c.write.event)
	}
	return c.content, nil
}

// write stores a step's result in an Output.
func (m *machine) write(t *thread, now *access, dst Operand, content symbol) error {
	rank, block := m.locate(t.rank, dst)
	if s := now.step; m.aliased(rank) && s.Kind == Copy && s.Srcs[0].Peer == Local && dst.Peer == Local {
		return nil // onto itself
	}
	c := m.cell(rank, block, now.chunk)
	if c.write != nil && !t.follows(c.write) {
		return now.fault(ErrHazard, "it can write rank %d's output at the same time as %v", rank, c.write.event)
	}
	for _, read := range c.reads {
		if !t.follows(read) {
			return now.fault(ErrHazard, "it can overwrite rank %d's chunk while that is read by %v", rank, read.event)
		}
	}
	*c = cell{content: content, write: now}
	return nil
}

// checkOutputs runs after all threads have ended.
func (m *machine) checkOutputs() error {
	p := m.plans[0]
	var longest *cell
	var ordered *sum
	if m.RankOrder {
		ordered = m.inRankOrder()
	}
	allBlocksRan := true
	for block := range p.Blocks {
		allBlocksRan = allBlocksRan && m.shape.Len(block, 0) > 0
		for chunk := 0; chunk < m.shape.Chunks() && m.shape.Len(block, chunk) > 0; chunk++ {
			for rank := range m.plans {
				if !m.wants(rank, block) {
					continue
				}
				if err := m.checkOutput(rank, block, chunk, ordered); err != nil {
					return err
				}
				if c := m.cell(rank, block, chunk); c.write != nil && (longest == nil || c.content.hops > longest.content.hops) {
					longest = c
				}
			}
		}
	}
	if longest == nil {
		return nil
	}
	if hops := longest.content.hops; hops > p.Hops || hops < p.Hops && allBlocksRan {
		return longest.write.fault(ErrHops, "it ends the longest chain, of %d messages, but Hops is %d", hops, p.Hops)
	}
	return nil
}

// checkOutput relies on rank 0's chunk having passed. A reduction must be ordered, unless that is nil.
func (m *machine) checkOutput(rank, block, chunk int, ordered *sum) error {
	c, first := m.cell(rank, block, chunk), m.cell(0, block, chunk)
	owner, inputBlock := m.origin(rank, block)
	copies := !m.Collective.Reduces() || len(m.plans) == 1
	switch {
	case c.write == nil && copies && owner == rank && m.aliased(rank):
		return nil // it is there already
	case c.write == nil:
		return fmt.Errorf("%w: no step writes rank %d's output at block %d chunk %d", ErrResult, rank, block, chunk)
	case copies && (c.content.sum != &m.inputs[owner] || c.content.block != inputBlock):
		return c.write.fault(ErrResult, "it leaves in block %d of rank %d's output something other than block %d of rank %d's input",
			block, rank, inputBlock, owner)
	case copies:
		return nil
	case !c.content.finished || c.content.ofHost:
		return c.write.fault(ErrResult, "it leaves rank %d's output without rank %d's input", rank, m.missing(c.content.sum))
	case m.Collective == AllReduce && c.content.sum != first.content.sum:
		return c.write.fault(ErrResult, "rank %d's output is combined in another order than rank 0's, from %v", rank, first.write.event)
	case ordered != nil && c.content.sum != ordered:
		return c.write.fault(ErrResult, "rank %d's output is not combined in rank order", rank)
	}
	return nil
}
