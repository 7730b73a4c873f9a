package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/goccl/goccl/internal/control"
	"github.com/goccl/goccl/internal/launch"
	"github.com/goccl/goccl/internal/status"
)

// state is a word for a rank, or for its part in a communicator.
type state string

const (
	stateAlive       state = "alive"
	stateJoining     state = "joining"
	stateClosed      state = "closed"
	stateDead        state = "dead"
	stateFrozen      state = "frozen"
	stateUnreachable state = "unreachable"
	stateDropped     state = "dropped" // it does not answer, and the others have gone on without it

	stateRunning state = "running" // it began or ended a call while we watched
	stateWaiting state = "waiting"
	stateIdle    state = "idle"
	stateBehind  state = "behind"
	stateFailed  state = "failed"
)

// jobStatus numbers ranks as the job does throughout.
type jobStatus struct {
	Size int `json:"size"`
	// Findings are what is amiss, in words.
	Findings      []string      `json:"findings"`
	Ranks         []rankStatus  `json:"ranks"`
	Communicators []*commStatus `json:"communicators"`
}

type rankStatus struct {
	Rank  int    `json:"rank"`
	State state  `json:"state"`
	Why   string `json:"why,omitempty"`
	status.Process
	Address string `json:"address,omitempty"`
}

type commStatus struct {
	Name    string         `json:"name"`
	Size    int            `json:"size"`
	Members []memberStatus `json:"members"`
}

// label cuts short the hash that ends the name of a shrunk communicator.
func (c *commStatus) label() string {
	first, number, _ := strings.Cut(c.Name, ".")
	return fmt.Sprintf("%s.%.6s", first, number)
}

type memberStatus struct {
	Rank  int   `json:"rank"`
	State state `json:"state"`
	status.Member
}

// judge takes two samples of each rank. All of the earlier come before any of the later.
func (l *lead) judge(size int, left []int64, earlier, later []sample) *jobStatus {
	job := &jobStatus{Size: size, Findings: []string{}, Communicators: []*commStatus{}}
	reached, dropped := map[string]uint64{}, map[int]bool{}
	for _, s := range earlier {
		for _, rank := range s.Dropped {
			dropped[rank] = true
		}
		for _, m := range s.Communicators {
			reached[m.Communicator] = max(reached[m.Communicator], m.Calls)
		}
	}
	comms := map[string]*commStatus{}
	for i, s := range later {
		rank := l.judgeRank(s, slices.Contains(left, s.place.GetRank()))
		if s.err != nil && dropped[rank.Rank] {
			rank.State, rank.Why = stateDropped, "Shrink has left it out; "+rank.Why
		}
		job.Ranks = append(job.Ranks, rank)
		for _, m := range s.Communicators {
			c := comms[m.Communicator]
			if c == nil {
				c = &commStatus{Name: m.Communicator, Size: m.Size}
				comms[c.Name], job.Communicators = c, append(job.Communicators, c)
			}
			c.Members = append(c.Members, memberStatus{rank.Rank, judgeMember(m, earlier[i].Communicators, reached[c.Name]), m})
		}
	}
	slices.SortFunc(job.Communicators, func(a, b *commStatus) int { return cmp.Compare(a.Name, b.Name) })
	job.find()
	return job
}

func (l *lead) judgeRank(s sample, left bool) rankStatus {
	r := rankStatus{Rank: int(s.place.GetRank()), State: stateAlive, Process: s.Process}
	if addresses := s.place.GetAddresses(); len(addresses) > 0 {
		r.Address = control.Printable(addresses[0])
	}
	if s.err != nil {
		r.Process = l.processes[s.place.GetName()]
	}
	switch {
	case s.err == nil && s.Absent != "":
		r.State, r.Why = stateJoining, "waiting for "+s.Absent
	case s.err == nil && len(s.Communicators) == 0:
		r.State, r.Why = stateJoining, "it has no communicator open"
	case s.err == nil:
	case left:
		r.State, r.Why = stateClosed, "it has left the job in good order"
	case errors.Is(s.err, control.ErrVacant):
		r.State, r.Why = stateDead, "its process has ended"
	case errors.Is(s.err, control.ErrSilent):
		r.State, r.Why = stateFrozen, "its host answers, but its process does not"
		if process, _ := launch.Inspect(r.PID); process.Stopped {
			r.Why = "its process is stopped, by a signal or a debugger"
		}
	default:
		r.State, r.Why = stateUnreachable, control.Printable(s.err.Error())
	}
	return r
}

// judgeMember is given the most calls that any rank had made earlier.
func judgeMember(m status.Member, earlier []status.Member, reached uint64) state {
	moved := func(e status.Member) bool {
		return e.Communicator == m.Communicator && (e.Calls != m.Calls || e.Transfers != m.Transfers || e.InCall != m.InCall)
	}
	switch {
	case m.Error != "":
		return stateFailed
	case m.Calls < reached:
		return stateBehind
	case slices.ContainsFunc(earlier, moved):
		return stateRunning
	case m.InCall:
		return stateWaiting
	}
	return stateIdle
}

// groups collects ranks by a text, in the order in which the texts first come.
type groups struct {
	texts []string
	ranks map[string][]int
}

func (g *groups) add(text string, rank int) {
	if g.ranks == nil {
		g.ranks = map[string][]int{}
	}
	if g.ranks[text] == nil {
		g.texts = append(g.texts, text)
	}
	g.ranks[text] = append(g.ranks[text], rank)
}

func (j *jobStatus) find() {
	var amiss groups
	for _, r := range j.Ranks {
		if r.State != stateAlive {
			amiss.add(fmt.Sprintf("%s (%s)", r.State, r.Why), r.Rank)
		}
	}
	for _, c := range j.Communicators {
		where := ""
		if c.Name != "" {
			where = " in communicator " + c.label()
		}
		most := slices.MaxFunc(c.Members, func(a, b memberStatus) int { return cmp.Compare(a.Calls, b.Calls) }).Calls
		for _, m := range c.Members {
			switch m.State {
			case stateFailed:
				amiss.add(fmt.Sprintf("failed%s (%s)", where, m.Error), m.Rank)
			case stateBehind:
				amiss.add(fmt.Sprintf("behind%s (at call %d, while others have begun call %d)", where, m.Calls, most), m.Rank)
			}
		}
	}
	for _, text := range amiss.texts {
		j.Findings = append(j.Findings, control.ListRanks(amiss.ranks[text])+": "+text)
	}
}

// doing describes a member's present.
func (m memberStatus) doing() string {
	var last status.Run
	if len(m.Last) > 0 {
		last = m.Last[len(m.Last)-1]
	}
	lasted := time.Duration(m.Seconds * float64(time.Second)).Round(100 * time.Millisecond)
	switch {
	case m.Shrinking:
		return fmt.Sprintf("in Shrink for %v", lasted)
	case m.State == stateFailed && last.Call != "":
		return "last called " + last.Call
	case m.State == stateRunning || m.State == stateFailed:
		return last.Call
	case !m.InCall:
		return fmt.Sprintf("outside any call for %v", lasted)
	}
	return fmt.Sprintf("in %s for %v", cmp.Or(last.Call, "its start-up"), lasted)
}
