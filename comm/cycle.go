package comm

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/goccl/goccl/internal/control"
	"github.com/goccl/goccl/internal/engine"
)

// A rank whose transfer waits asks the peer what keeps it from the other end, then asks whom
// that waits for, and so on. If the trail leads back, no rank on it can ever move. Every rank
// in such a cycle searches, so each looks only for cycles through itself.

// confirmAfter separates two sightings of a cycle. A Send may have been about to end at the first.
const confirmAfter = 500 * time.Millisecond

// plea asks a rank for its outlook on another's need.
type plea struct {
	From int
	engine.Need
}

// stall returns the rank's waiting transfers on one kind of memory, or nil.
func (c *Comm) stall(device bool) *engine.Stall {
	if d := c.gpu.engine.Load(); device && d != nil {
		return d.Stall()
	}
	if device || !c.host.started() {
		return nil
	}
	s := c.host.engine.Stall()
	if s != nil {
		s.After = c.history.calls.Load()
	}
	return s
}

func (h *hostSide) started() bool {
	select {
	case <-h.ready:
		return true
	default:
		return false
	}
}

func (c *Comm) answerPlea(question []byte) []byte {
	var p plea
	if json.Unmarshal(question, &p) != nil || p.From < 0 || p.From >= c.size {
		return nil
	}
	// What is read before the count, and the count found short, comes before the needed call.
	other, o := c.stall(!p.Device), engine.Outlook{After: c.history.calls.Load()}
	if d := c.gpu.engine.Load(); p.Device && d != nil {
		o = d.Outlook(p.From, p.Need, o.After)
	} else if !p.Device {
		if o.Stall = c.stall(false); c.host.started() && c.host.engine.Meets(p.From, p.Need) {
			o = engine.Outlook{Made: true}
		}
	}
	if !o.Made && o.Stall == nil && other != nil && other.Held {
		o.Stall = other
	}
	reply, _ := json.Marshal(o) // numbers cannot fail
	return reply
}

// hop is one rank's wait for the next.
type hop struct {
	plea
	stall *engine.Stall
}

type stallKey struct {
	rank   int
	device bool
}

// search is one look at a stall of this rank's.
type search struct {
	*Comm
	own  *engine.Stall
	path []hop
	seen map[stallKey]bool
	// collective is set if the last hop's peer waits in one for this rank.
	collective string
	// late is a need of this rank's for which the peer has made no call.
	late *engine.Need
}

// investigate fails the job if a stall is part of a cycle. Otherwise it returns a need whose
// call the peer has yet to make, if there is one.
func (c *Comm) investigate(own *engine.Stall) (late *engine.Need) {
	s := search{Comm: c, own: own, seen: map[stallKey]bool{{c.rank, own.Device}: true}}
	if !s.from(c.rank, own) || !s.confirm() {
		return s.late
	}
	cause := control.Cause{Reason: control.Mismatch, Rank: c.rank, Text: s.describe()}
	c.abort(cause, errorOf(cause))
	return nil
}

func (s *search) from(rank int, stall *engine.Stall) (found bool) {
	for _, need := range stall.Needs {
		s.path = append(s.path, hop{plea{rank, need}, stall})
		if o, answered := s.outlook(plea{rank, need}); answered {
			if stall == s.own && !o.Made {
				s.late = &need
			}
			if s.closes(need, o) {
				return true
			}
			if next := o.Stall; next != nil && !s.seen[stallKey{need.Peer, next.Device}] {
				if s.seen[stallKey{need.Peer, next.Device}] = true; s.from(need.Peer, next) {
					return true
				}
			}
		}
		s.path = s.path[:len(s.path)-1]
	}
	return false
}

func (s *search) outlook(p plea) (o engine.Outlook, answered bool) {
	if p.Peer < 0 || p.Peer >= s.size {
		return o, false
	}
	question, _ := json.Marshal(p) // numbers cannot fail
	reply, err := s.ask(p.Peer, question)
	answered = err == nil && json.Unmarshal(reply, &o) == nil && (o.Stall == nil || len(o.Stall.Needs) <= engine.MaxNeeds)
	return o, answered
}

// closes reports whether the peer of a need is held up by this rank's stall.
func (s *search) closes(need engine.Need, o engine.Outlook) bool {
	s.collective = ""
	if need.Peer == s.rank {
		return o.Stall != nil && o.Stall.Device == s.own.Device && o.Stall.ID == s.own.ID
	}
	if o.After <= s.own.After {
		return false
	}
	theirs, _ := s.historyOf(need.Peer, s.own.After)
	for _, r := range theirs.runs {
		seq, sig := max(r.First, s.own.After+1), r.Signature
		// A call on a stream holds up only the stream.
		if seq <= o.After && sig.waitsFor(need.Peer, s.rank) && (sig.Device && need.Device || !sig.Device && s.own.Held) {
			s.collective = fmt.Sprintf("call %d, %v, which rank %d has not reached", seq, sig, s.rank)
			return true
		}
	}
	return false
}

// waitsFor reports whether a call cannot end on one rank before another has begun it.
func (s signature) waitsFor(rank, other int) bool {
	switch s.Kind {
	case kindBarrier, kindSplit:
		return true
	case kindAllReduce, kindAllGather, kindReduceScatter, kindAllToAll:
		return s.Count > 0
	case kindBroadcast, kindScatter:
		return s.Count > 0 && int(s.Root) == other
	case kindReduce, kindGather:
		return s.Count > 0 && int(s.Root) == rank
	}
	return false
}

// confirm walks the cycle again, and finds whether nothing has moved.
func (s *search) confirm() bool {
	pause, cancel := context.WithTimeout(s.engines.Life, confirmAfter)
	defer cancel()
	<-pause.Done()
	for i, h := range s.path {
		o, answered := s.outlook(h.plea)
		if last := i == len(s.path)-1; !answered || last && !s.closes(h.Need, o) || !last && !o.Stall.Outlasts(s.path[i+1].stall) {
			return false
		}
	}
	return s.stall(s.own.Device).Outlasts(s.own)
}

func (s *search) describe() string {
	const shown = 8
	var waits []string
	for i, h := range s.path {
		if i < shown || i == len(s.path)-1 {
			waits = append(waits, fmt.Sprintf("rank %d in %s", h.From, describeNeed(h.Need)))
		} else if i == shown {
			waits = append(waits, fmt.Sprintf("%d more ranks", len(s.path)-shown-1))
		}
	}
	if s.collective != "" {
		waits = append(waits, fmt.Sprintf("rank %d in %s", s.path[len(s.path)-1].Peer, s.collective))
	}
	return "they wait for each other in a cycle: " + strings.Join(waits, "; ") +
		". Make each rank's calls in one Comm.Group, or change their order"
}

func describeNeed(n engine.Need) string {
	memory := Buffer{about: about{device: n.Device}}.memory()
	if n.Send {
		return fmt.Sprintf("a Send of %s memory to rank %d", memory, n.Peer)
	}
	return fmt.Sprintf("a Recv of %s memory from rank %d", memory, n.Peer)
}
