package plan

import "fmt"

// extent is how much of a shape one of a rank's buffers holds.
type extent uint8

const (
	absent  extent = iota
	ownPart        // the block of the rank's number, which operands call block 0
	whole
)

// call is what a job's plans are meant to do.
type call struct {
	VerifyOptions
	// transfer makes a Broadcast between two ranks a Send: the root has no Output.
	transfer bool
}

func (c call) extent(rank int, buffer Buffer) extent {
	// The root's side of a rooted collective, and the short side of a parted one.
	var rooted, short Buffer
	switch c.Collective {
	case Broadcast:
		rooted = Input
	case ReduceTo:
		rooted = Output
	case AllGather:
		short = Input
	case ReduceScatter:
		short = Output
	case Gather:
		rooted, short = Output, Input
	case Scatter:
		rooted, short = Input, Output
	}
	switch {
	case buffer == rooted && rank != c.Root, c.transfer && buffer == Output && rank == c.Root:
		return absent
	case buffer == short:
		return ownPart
	}
	return whole
}

// mayAlias reports whether a rank's buffers can be in place. Blocks of one number
// in the shape are then the same memory.
func (c call) mayAlias(rank int) bool {
	return c.Collective != AllToAll && c.extent(rank, Input) != absent && c.extent(rank, Output) != absent
}

// locate returns whose buffer an operand of a rank's step names, and which block of the shape.
func (c call) locate(rank int, o Operand) (owner, block int) {
	if owner = o.Peer; owner == Local {
		owner = rank
	}
	if c.extent(owner, o.Buffer) == ownPart {
		return owner, owner
	}
	return owner, o.Block
}

// checkPlace applies the rules for an operand that names a buffer.
func (c call) checkPlace(o Operand, s *Step, rank, blocks int) error {
	owner, block := c.locate(rank, o)
	switch extent := c.extent(owner, o.Buffer); {
	case extent == absent:
		return fmt.Errorf("%v is a buffer that rank %d does not have", o, owner)
	case o.Block < 0 || o.Block >= blocks || extent == ownPart && o.Block != 0:
		return fmt.Errorf("%v is beyond its buffer", o)
	case block != s.Block && c.Collective != AllToAll: // whose blocks change places, and are all as long
		return fmt.Errorf("%v is not in the step's block", o)
	}
	return nil
}

// origin returns whose input, and which block of it, a collective that only
// copies leaves in a block of a rank's output.
func (c call) origin(rank, block int) (owner, inputBlock int) {
	switch c.Collective {
	case AllGather, Gather:
		return block, block
	case AllToAll:
		return block, rank
	}
	return c.Root, block
}

// wants reports whether a rank's output has a block.
func (c call) wants(rank, block int) bool {
	extent := c.extent(rank, Output)
	return extent == whole || extent == ownPart && block == rank
}

func (c call) checkParts(s Shape, blocks, size int) error {
	switch {
	case c.Collective.Parted() && blocks != size:
		return fmt.Errorf("%w: %v has a block for each of %d ranks, not %d", ErrMalformed, c.Collective, size, blocks)
	case s.Bounds == nil && c.Collective.Parted() && s.BlockLen*size != s.Count:
		return fmt.Errorf("%w: shape %+v is not %d equal parts", ErrMalformed, s, size)
	case s.Bounds == nil:
		return nil
	case !c.Collective.Parted() || c.Collective == AllToAll:
		return fmt.Errorf("%w: %v has no unequal parts", ErrMalformed, c.Collective)
	}
	ok, longest := len(s.Bounds) == size+1 && s.Bounds[0] == 0 && s.Bounds[size] == s.Count, 0
	for b := 0; ok && b < size; b++ {
		ok, longest = s.Bounds[b] <= s.Bounds[b+1], max(longest, s.Bounds[b+1]-s.Bounds[b])
	}
	if !ok || longest != s.BlockLen {
		return fmt.Errorf("%w: the bounds of shape %+v do not cut it into %d parts, the longest a block", ErrMalformed, s, size)
	}
	return nil
}
