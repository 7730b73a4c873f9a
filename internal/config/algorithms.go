package config

import (
	"errors"
	"fmt"
	"strings"
)

// Algorithms is a set of algorithms.
type Algorithms uint8

// The algorithms.
const (
	OneShot Algorithms = 1 << iota
	TwoShot
	Ring
	Tree

	Direct        = OneShot | TwoShot
	AllAlgorithms = Direct | Ring | Tree
)

var (
	algorithmNames     = []string{"OneShot", "TwoShot", "Ring", "Tree"}
	ncclOnlyAlgorithms = []string{"CollNet", "CollNetDirect", "CollNetChain", "NVLS", "NVLSTree", "PAT"}
	collectiveNames    = []string{"AllReduce", "Broadcast", "Reduce", "AllGather", "ReduceScatter"}
)

// Has reports whether the set holds all of a.
func (set Algorithms) Has(a Algorithms) bool { return set&a == a }

// String returns the set as NCCL_ALGO takes it, such as "Ring,Tree".
func (set Algorithms) String() string { return setNames(uint8(set), algorithmNames) }

// applyAlgo parses "[list];collective:list;...". A later part replaces an
// earlier one for its collective.
func applyAlgo(c *Config, v Value) error {
	var passedOver []string
	for i, part := range strings.Split(v.Text, ";") {
		if strings.TrimSpace(part) == "" {
			continue
		}
		collective, list, named := strings.Cut(part, ":")
		collective = strings.TrimSpace(collective)
		switch {
		case !named && i > 0:
			return fmt.Errorf("%q lacks a collective: only the first list may; separate algorithms with commas", part)
		case !named:
			collective, list = "AllReduce", part
		case indexFold(collectiveNames, collective) < 0:
			return fmt.Errorf("unknown collective %q: want one of %s", collective, strings.Join(collectiveNames, ", "))
		}
		allowed, foreign, err := parseAlgorithmList(list)
		if err != nil {
			return err
		}
		if strings.EqualFold(collective, "AllReduce") {
			c.AllReduce, passedOver = allowed, foreign
		}
	}
	if passedOver != nil {
		c.notef("%v: goccl has no %s; AllReduce chooses from %v", v, strings.Join(passedOver, " or "), c.AllReduce)
	}
	return nil
}

// parseAlgorithmList returns what a list allows, and the algorithms it asks
// for that only NCCL has. A list of nothing but those allows everything.
func parseAlgorithmList(list string) (allowed Algorithms, foreign []string, err error) {
	list, inverted := strings.CutPrefix(strings.TrimSpace(list), "^")
	for _, name := range splitList(list) {
		if inverted {
			name = strings.TrimPrefix(name, "^")
		}
		switch i := indexFold(algorithmNames, name); {
		case i >= 0:
			allowed |= 1 << i
		case strings.EqualFold(name, "Direct"):
			allowed |= Direct
		case indexFold(ncclOnlyAlgorithms, name) >= 0:
			foreign = append(foreign, name)
		default:
			return 0, nil, fmt.Errorf("unknown algorithm %q: want any of Ring, Tree, Direct, OneShot, TwoShot", name)
		}
	}
	switch {
	case allowed == 0 && foreign == nil:
		return 0, nil, errors.New("a list names no algorithm")
	case inverted && allowed == AllAlgorithms:
		return 0, nil, errors.New("excludes every algorithm")
	case inverted:
		return AllAlgorithms &^ allowed, nil, nil
	case allowed == 0:
		return AllAlgorithms, foreign, nil
	}
	return allowed, foreign, nil
}
