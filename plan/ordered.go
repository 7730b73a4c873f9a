package plan

// InOrder returns a rank's share of a reducing collective whose partial results
// pass from rank 0 up to the last, which finishes them and sends them back down
// as far as they are wanted. So the inputs are combined in rank order, and a
// rank has two peers however large the job is. A Reduce to rank 0 goes straight
// there from the last rank.
//
// It returns nil for another collective, or unless the job has the rank and the root.
func InOrder(c Collective, rank, size, root int) *Plan {
	const name = "Chain"
	if !c.Reduces() || !within(size, rank, root) {
		return nil
	}
	if size == 1 {
		return Alone(name)
	}
	last := size - 1
	p := &Plan{Name: name, Blocks: 1, Hops: 2 * last}
	line := chain{rank: rank, last: last, table: Timetable{Period: 1}}
	switch {
	case c == AllReduce:
		line.add(0, 0, true)
	case c == ReduceScatter:
		p.Blocks, line.table.Period = size, size
		for block := range size {
			line.add(block, block, rank == block)
		}
	case root == 0:
		p.Hops, line.wraps = size, true
		line.add(0, 0, rank == 0)
	default:
		p.Hops -= root
		line.add(0, root, rank == root)
	}
	p.Channels = []Channel{line.table.Channel()}
	return p
}

// chain builds one rank's timetable. Block b starts at tick b and moves a rank a tick.
type chain struct {
	rank, last int
	wraps      bool // results go from the last rank straight to rank 0
	table      Timetable
}

// add schedules a block whose result goes down to rank lowest. Outputs are one block.
func (c *chain) add(block, lowest int, keeps bool) {
	above, below, back := c.rank+1, c.rank-1, 2*c.last-c.rank
	if c.wraps {
		above, below, back = c.last, 0, c.last+1
	}
	var dsts []Operand
	if keeps {
		dsts = append(dsts, Operand{Local, Output, 0})
	}
	if below == lowest && c.rank != lowest {
		dsts = append(dsts, Operand{below, Output, 0})
	} else if below > lowest {
		dsts = append(dsts, Operand{Peer: below})
	}

	up := Step{Kind: Reduce, Block: block, Srcs: []Operand{{Peer: c.rank - 1}, {Local, Input, block}}, Dsts: dsts, Wide: 1}
	if c.rank == 1 {
		up.Srcs[0], up.Wide = Operand{0, Input, block}, 0
	}
	if c.rank == 0 {
		up = Fold(block, Fan{}, 1)
	} else if c.rank < c.last {
		up.Dsts, up.Partial = []Operand{{Peer: c.rank + 1}}, true
	}
	c.table.Add(block+c.rank, 0, up)

	if c.rank == c.last || c.rank < lowest || c.wraps && c.rank != lowest {
		return
	}
	down := copyStep(block, 0, Operand{Peer: above}, dsts...)
	if c.rank == lowest {
		down.Kind = Land
	}
	c.table.Add(block+back, 1, down)
}
