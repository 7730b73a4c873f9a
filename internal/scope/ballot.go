package scope

import (
	"encoding/json"
	"maps"
	"slices"
	"sync"
)

// fate is what is known of a member that is out. Two accounts of one merge by or.
type fate uint8

const (
	gone    fate = 1 << iota
	severed      // it has probably exited
	void         // it left, or a caller has named it, so it has no vote
)

// view is the members that are out, by rank. A rank's view only grows, and each is read-only.
type view map[int]fate

// with returns v itself if other adds nothing.
func (v view) with(other view) (merged view, grown bool) {
	merged = v
	for rank, f := range other {
		if f |= gone; merged[rank]|f != merged[rank] {
			if !grown {
				merged, grown = make(view, len(v)+len(other)), true
				maps.Copy(merged, v)
			}
			merged[rank] |= f
		}
	}
	return merged, grown
}

// rest lists the members that are not out.
func (v view) rest(size int) []int {
	ranks := make([]int, 0, size)
	for rank := range size {
		if v[rank] == 0 {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// stage is how far a member has come in its view.
type stage uint8

const (
	absent  stage = iota // it has not called Shrink
	waiting              // for those below it in the tree
	ready                // Card stands for all below it
	refused              // all of the view were ready, but are too few
	decided              // all of the view were ready, and Card stands for them. This is final
)

// ballot is a member's whole state. Members only ever swap these, so a message may
// come twice or late.
type ballot struct {
	From    int
	Version uint64
	Stage   stage
	View    view   `json:",omitempty"`
	Card    []byte `json:",omitempty"`
	// Awaits is a member that this one is waiting for.
	Awaits int
	// Uncertain lists the members that outvoted a refused view.
	Uncertain []int `json:",omitempty"`
}

// caucus is the part of a scope's agreement that other ranks reach. It answers whether
// or not this rank has called Shrink, and after it has returned.
type caucus struct {
	news chan struct{} // there may be something to do

	mu    sync.Mutex
	own   ballot
	heard map[int]ballot // the latest, by rank; nil once decided
	heir  *Scope         // reserved, until it is handed out
}

func newCaucus() *caucus { return &caucus{news: make(chan struct{}, 1), heard: map[int]ballot{}} }

func nudge(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// exchange takes in another's ballot, if body is one, and returns ours.
func (c *caucus) exchange(body []byte) []byte {
	var b ballot
	valid := json.Unmarshal(body, &b) == nil && b.Stage != absent
	c.mu.Lock()
	defer c.mu.Unlock()
	if valid && c.heard != nil && b.Version > c.heard[b.From].Version {
		c.heard[b.From] = b
		nudge(c.news)
	}
	reply, _ := json.Marshal(c.own) // numbers cannot fail
	return reply
}

// read returns our ballot, and those heard that make sense in a scope of that size.
func (c *caucus) read(size int) (own ballot, heard map[int]ballot) {
	c.mu.Lock()
	defer c.mu.Unlock()
	outside := func(rank int) bool { return rank < 0 || rank >= size }
	maps.DeleteFunc(c.heard, func(from int, b ballot) bool {
		return outside(from) || slices.ContainsFunc(slices.AppendSeq(slices.Clone(b.Uncertain), maps.Keys(b.View)), outside)
	})
	return c.own, maps.Clone(c.heard)
}

// publish replaces our ballot. A decision is for all who have spoken to us, and it returns them.
func (c *caucus) publish(b ballot) (askers []int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	b.Version = c.own.Version + 1
	if c.own = b; b.Stage == decided {
		for rank, theirs := range c.heard {
			if theirs.Stage != decided {
				askers = append(askers, rank)
			}
		}
		c.heard = nil
	}
	return askers
}

func (c *caucus) settled() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.own.Stage == decided
}

// disinherit returns the reserved scope, if there is one, which is then the caller's.
func (c *caucus) disinherit() *Scope {
	c.mu.Lock()
	defer c.mu.Unlock()
	heir := c.heir
	c.heir = nil
	return heir
}
