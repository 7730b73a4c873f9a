package plan

import (
	"fmt"
	"math/big"
	"slices"
)

// symbol stands for the contents of a chunk or a message.
type symbol struct {
	sum      *sum
	block    int // of the inputs
	wide     bool
	finished bool
	ofHost   bool // finished, but of one host's inputs only
	hops     int
}

// sum is a reduction tree. Equal trees are the same pointer.
type sum struct {
	ranks big.Int // bit r is set if the tree holds rank r's input
}

// isOf reports whether the tree holds the inputs of these ranks and no others.
func (s *sum) isOf(ranks []int) bool {
	var set big.Int
	for _, rank := range ranks {
		if rank < 0 || s.ranks.Bit(rank) == 0 {
			return false
		}
		set.SetBit(&set, rank, 1)
	}
	return set.Cmp(&s.ranks) == 0
}

// algebra builds the symbols of one job.
type algebra struct {
	inputs []sum
	pairs  map[[2]*sum]*sum
}

func newAlgebra(size int) algebra {
	a := algebra{make([]sum, size), map[[2]*sum]*sum{}}
	for rank := range a.inputs {
		a.inputs[rank].ranks.SetBit(new(big.Int), rank, 1)
	}
	return a
}

// input returns a block of a rank's input. In a job of one, that is also the result.
func (a algebra) input(rank, block int) symbol { return symbol{sum: &a.inputs[rank], block: block} }

// inRankOrder returns the sum of all inputs from left to right.
func (a algebra) inRankOrder() (s *sum) {
	for rank := range a.inputs {
		s, _ = a.add(s, &a.inputs[rank]) // none is counted twice
	}
	return s
}

// missing returns the first rank whose input s lacks, or -1.
func (a algebra) missing(s *sum) int {
	for rank := range a.inputs {
		if s.ranks.Bit(rank) == 0 {
			return rank
		}
	}
	return -1
}

// reduce returns what a Reduce step makes of its sources.
func (a algebra) reduce(e event, srcs []symbol, hosts [][]int) (symbol, error) {
	result := symbol{block: e.step.Block, wide: e.step.Partial, finished: !e.step.Partial}
	for i, src := range srcs {
		switch {
		case e.step.Joins && !src.ofHost:
			return symbol{}, e.fault(ErrResult, "%v is not the finished result of a host", e.step.Srcs[i])
		case !e.step.Joins && src.finished:
			return symbol{}, e.fault(ErrResult, "%v is already finished", e.step.Srcs[i])
		}
		var err error
		if result.sum, err = a.add(result.sum, src.sum); err != nil {
			return symbol{}, e.fault(ErrResult, "with %v, %v", e.step.Srcs[i], err)
		}
		result.hops = max(result.hops, src.hops)
	}
	if !result.finished {
		return result, nil
	}
	if rank := a.missing(result.sum); rank >= 0 {
		if result.ofHost = !e.step.Joins && slices.ContainsFunc(hosts, result.sum.isOf); !result.ofHost {
			return symbol{}, e.fault(ErrResult, "it finishes a result that lacks rank %d's input", rank)
		}
	}
	return result, nil
}

// add returns left+right; left may be nil.
func (a algebra) add(left, right *sum) (*sum, error) {
	if left == nil {
		return right, nil
	}
	pair := [2]*sum{left, right}
	if s, ok := a.pairs[pair]; ok {
		return s, nil
	}
	s := new(sum)
	if both := s.ranks.And(&left.ranks, &right.ranks); both.Sign() != 0 {
		return nil, fmt.Errorf("rank %d's input is counted twice", both.TrailingZeroBits())
	}
	s.ranks.Or(&left.ranks, &right.ranks)
	a.pairs[pair] = s
	return s, nil
}
