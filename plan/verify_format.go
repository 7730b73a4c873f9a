package plan

import (
	"errors"
	"fmt"
	"math"
)

// checkFormat applies the rules that hold whatever the plans compute.
func checkFormat(plans []*Plan, shape Shape, call call) error {
	switch {
	case len(plans) == 0:
		return fmt.Errorf("%w: there are no ranks", ErrMalformed)
	case call.Collective >= Collectives:
		return fmt.Errorf("%w: there is no collective %d", ErrMalformed, uint8(call.Collective))
	case call.Root < 0 || call.Root >= len(plans):
		return fmt.Errorf("%w: root %d is not one of %d ranks", ErrMalformed, call.Root, len(plans))
	}
	channelOf := map[int]int{}
	for rank, p := range plans {
		if err := checkHeader(p, plans[0]); err != nil {
			return fmt.Errorf("%w: rank %d: %w", ErrMalformed, rank, err)
		}
		for c, channel := range p.Channels {
			for i := range channel {
				step := &channel[i]
				err := call.checkStep(step, rank, len(plans), p.Blocks)
				if owner, ok := channelOf[step.Block]; err == nil && ok && owner != c {
					err = fmt.Errorf("the block belongs to channel %d", owner)
				}
				if err != nil {
					return fmt.Errorf("%w: %v (%v): %w", ErrMalformed, stepRef{rank, c, i}, step, err)
				}
				channelOf[step.Block] = c
			}
		}
	}
	if err := checkShape(shape, plans[0].Blocks); err != nil {
		return err
	}
	return call.checkParts(shape, plans[0].Blocks, len(plans))
}

func checkHeader(p, first *Plan) error {
	header := func(p *Plan) string {
		return fmt.Sprintf("%q with %d blocks, %d hops and %d channels", p.Name, p.Blocks, p.Hops, len(p.Channels))
	}
	switch {
	case p == nil:
		return errors.New("there is no plan")
	case p.Blocks < 1 || len(p.Channels) == 0:
		return fmt.Errorf("the plan is %s; it needs a block and a channel", header(p))
	case header(p) != header(first):
		return fmt.Errorf("the plan is %s, but rank 0's is %s", header(p), header(first))
	}
	return nil
}

func checkShape(s Shape, blocks int) error {
	switch {
	case s.Count < 0 || s.BlockLen < 0 || s.ChunkLen < 1:
		return fmt.Errorf("%w: shape %+v has a negative length or empty chunks", ErrMalformed, s)
	case s.BlockLen > (math.MaxInt-s.ChunkLen)/blocks:
		return fmt.Errorf("%w: the offsets of shape %+v overflow", ErrMalformed, s)
	case s.BlockLen*blocks < s.Count:
		return fmt.Errorf("%w: %d blocks do not cover shape %+v", ErrMalformed, blocks, s)
	}
	return nil
}

func (c call) checkStep(s *Step, rank, size, blocks int) error {
	switch {
	case s.Block < 0 || s.Block >= blocks:
		return fmt.Errorf("the plan has %d blocks", blocks)
	case s.Lag < 0:
		return errors.New("the lag is negative")
	case len(s.Srcs) == 0 || len(s.Dsts) == 0:
		return errors.New("a step needs a source and a destination")
	case s.Kind == Reduce && !c.Collective.Reduces():
		return fmt.Errorf("%v does no arithmetic", c.Collective)
	case s.Wide < 0 || s.Wide > len(s.Srcs):
		return fmt.Errorf("%d of its %d sources are wide", s.Wide, len(s.Srcs))
	}
	for _, operands := range [][]Operand{s.Srcs, s.Dsts} {
		if err := c.checkOperands(operands, s, rank, size, blocks); err != nil {
			return err
		}
	}
	if err := checkKind(s); err != nil {
		return err
	}
	return checkBuffers(s)
}

func (c call) checkOperands(operands []Operand, s *Step, rank, size, blocks int) error {
	seen := make(map[int]bool, len(operands))
	for _, o := range operands {
		switch {
		case o.Peer < Local || o.Peer >= size || o.Peer == rank:
			return fmt.Errorf("%v is not one of the other ranks in a job of %d", o, size)
		case seen[o.Peer]:
			return fmt.Errorf("%v names a peer twice on one side", o)
		case o.Buffer > Output || o.Peer == Local && o.Buffer == NoBuffer:
			return fmt.Errorf("%v names no buffer", o)
		case o.Buffer != NoBuffer:
			if err := c.checkPlace(o, s, rank, blocks); err != nil {
				return err
			}
		}
		seen[o.Peer] = true
	}
	return nil
}

func checkKind(s *Step) error {
	src, dst := s.Srcs[0], s.Dsts[0]
	switch {
	case s.Kind > Land:
		return errors.New("there is no such kind of step")
	case s.Joins && (s.Kind != Reduce || s.Wide != 0 || s.Partial):
		return errors.New("only a reduce without partial results joins")
	case s.Kind == Reduce:
		return nil
	case len(s.Srcs) != 1:
		return errors.New("only a reduce has several sources")
	case s.Wide != 0 || s.Partial:
		return errors.New("only a reduce handles partial results")
	case s.Kind == Lend && (len(s.Dsts) != 1 || src != Operand{Local, Input, src.Block} || dst.Buffer != NoBuffer):
		return errors.New("a lend copies Input to one peer's reduce or copy")
	case s.Kind == Land && (len(s.Dsts) != 1 || dst != Operand{Local, Output, dst.Block} || src.Buffer != NoBuffer):
		return errors.New("a land copies from one peer's reduce or copy to Output")
	}
	return nil
}

func checkBuffers(s *Step) error {
	for i, src := range s.Srcs {
		switch {
		case src.Peer != Local && src.Buffer == Output:
			return fmt.Errorf("%v cannot be lent: only Input can", src)
		case i < s.Wide && src.Buffer != NoBuffer:
			return fmt.Errorf("%v has the element type, so it is not wide", src)
		}
	}
	for _, dst := range s.Dsts {
		switch {
		case dst.Buffer == Input:
			return fmt.Errorf("%v is an input, which is never written", dst)
		case s.Partial && dst.Buffer != NoBuffer:
			return fmt.Errorf("%v has the element type, so it cannot hold a partial result", dst)
		}
	}
	return nil
}
