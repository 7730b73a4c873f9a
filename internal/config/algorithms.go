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

// Collectives is the number of collectives that NCCL_ALGO and NCCL_PROTO can name.
// Settings for them are in the order of package plan's.
const Collectives = 5

func forAll[S Algorithms | Protocols](set S) (sets [Collectives]S) {
	for i := range sets {
		sets[i] = set
	}
	return sets
}

// Has reports whether the set holds all of a.
func (set Algorithms) Has(a Algorithms) bool { return set&a == a }

// String returns the set as NCCL_ALGO takes it, such as "Ring,Tree".
func (set Algorithms) String() string { return setNames(uint8(set), algorithmNames) }

// Hierarchy says which forms the algorithms may take across hosts. Zero allows both.
type Hierarchy uint8

// The forms.
const (
	Flat Hierarchy = 1 + iota
	Layered
)

func parseHierarchy(text string) (Hierarchy, error) {
	layered, err := parseBool(text)
	if layered {
		return Layered, err
	}
	return Flat, err
}

// Protocols is a set of the ways in which kernels frame their messages.
type Protocols uint8

// The protocols, which NCCL calls LL and Simple.
const (
	Lines Protocols = 1 << iota
	Bulk

	AllProtocols = Lines | Bulk
)

// Has reports whether the set holds all of p.
func (set Protocols) Has(p Protocols) bool { return set&p == p }

// vocabulary is the words of a setting in the grammar of NCCL_ALGO.
type vocabulary struct {
	noun    string
	names   []string // by bit
	aliases map[string]uint8
	foreign []string // what only NCCL has
	want    string
}

var (
	algorithmWords = vocabulary{
		noun: "algorithm", names: algorithmNames, aliases: map[string]uint8{"direct": uint8(Direct)},
		foreign: ncclOnlyAlgorithms, want: "Ring, Tree, Direct, OneShot, TwoShot",
	}
	protocolWords = vocabulary{noun: "protocol", names: []string{"LL", "Simple"}, foreign: []string{"LL128"}, want: "LL, Simple"}
)

func applyAlgo(c *Config, v Value) error  { return applyLists(c, v, &algorithmWords, &c.Algorithms) }
func applyProto(c *Config, v Value) error { return applyLists(c, v, &protocolWords, &c.Protocols) }

// applyLists parses "[list];collective:list;...". The first list is for all
// collectives, and a later part replaces an earlier one for its collective.
func applyLists[S Algorithms | Protocols](c *Config, v Value, w *vocabulary, sets *[Collectives]S) error {
	var passedOver []string
	for i, part := range strings.Split(v.Text, ";") {
		if strings.TrimSpace(part) == "" {
			continue
		}
		collective, list, named := strings.Cut(part, ":")
		collective = strings.TrimSpace(collective)
		switch {
		case !named && i > 0:
			return fmt.Errorf("%q lacks a collective: only the first list may; separate %ss with commas", part, w.noun)
		case !named:
			list = part
		case indexFold(collectiveNames, collective) < 0:
			return fmt.Errorf("unknown collective %q: want one of %s", collective, strings.Join(collectiveNames, ", "))
		}
		allowed, foreign, err := w.parseList(list)
		if err != nil {
			return err
		}
		for i, name := range collectiveNames {
			if !named || strings.EqualFold(collective, name) {
				sets[i] = S(allowed)
			}
		}
		if !named || strings.EqualFold(collective, "AllReduce") {
			passedOver = foreign
		}
	}
	if passedOver != nil {
		c.notef("%v: goccl has no %s; AllReduce chooses from %v", v, strings.Join(passedOver, " or "), setNames(uint8(sets[0]), w.names))
	}
	return nil
}

// parseList returns what a list allows, and the names it asks
// for that only NCCL has. A list of nothing but those allows everything.
func (w *vocabulary) parseList(list string) (allowed uint8, foreign []string, err error) {
	all := uint8(1)<<len(w.names) - 1
	list, inverted := strings.CutPrefix(strings.TrimSpace(list), "^")
	for _, name := range splitList(list) {
		if inverted {
			name = strings.TrimPrefix(name, "^")
		}
		switch i := indexFold(w.names, name); {
		case i >= 0:
			allowed |= 1 << i
		case w.aliases[strings.ToLower(name)] != 0:
			allowed |= w.aliases[strings.ToLower(name)]
		case indexFold(w.foreign, name) >= 0:
			foreign = append(foreign, name)
		default:
			return 0, nil, fmt.Errorf("unknown %s %q: want any of %s", w.noun, name, w.want)
		}
	}
	switch {
	case allowed == 0 && foreign == nil:
		return 0, nil, errors.New("a list names no " + w.noun)
	case inverted && allowed == all:
		return 0, nil, errors.New("excludes every " + w.noun)
	case inverted:
		return all &^ allowed, nil, nil
	case allowed == 0:
		return all, foreign, nil
	}
	return allowed, foreign, nil
}
