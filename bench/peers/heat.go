package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"time"
)

// outclassed is a peer's time over the fastest one's, above which it sits out a cell's later rounds.
const outclassed = 4

// A heat is the cells that one start of a peer can serve. It interleaves goccl's jobs with the peers.
type heat struct {
	job        // the peers'
	suite      *options
	cells      []*cell
	contenders []*contender
	rivals     []*contender // those that are peers
	own        map[job]*contender
	work       map[*contender][]step
	rounds     int           // that are complete
	took       time.Duration // by the last round
}

// peerJob returns the job that peers run in place of j. On the host their ranks are always processes.
func (j job) peerJob() job {
	j.Alloc = false
	if j.Processes = j.Processes || !j.Device; !j.Device && j.Transport == "p2p" {
		j.Transport = "shm"
	}
	return j
}

// heats puts few ranks first, since they are quickest.
func (o *options) heats(cells []*cell, peers []peer) (all []*heat, err error) {
	for _, c := range cells {
		i := slices.IndexFunc(all, func(h *heat) bool { return h.job == c.peerJob() })
		if i < 0 {
			i, all = len(all), append(all, &heat{job: c.peerJob(), suite: o.forJob(c.peerJob())})
		}
		all[i].cells = append(all[i].cells, c)
	}
	slices.SortStableFunc(all, func(a, b *heat) int { return a.Ranks - b.Ranks })
	for _, h := range all {
		if err := h.enlist(peers); err != nil {
			return nil, err
		}
	}
	return all, nil
}

// lacks returns why p has no equivalent of a cell, as far as that is known without asking its driver.
func (p peer) lacks(c *cell) string {
	switch {
	case c.Transport == "ib":
		return "is not set up for RDMA"
	case p.name == "gloo" && c.Transport != "tcp":
		return "has only tcp"
	case p.gpu && c.Transport == "shm":
		return "ignores NCCL_P2P_DISABLE on a shared GPU"
	case p.gpu && c.Transport == "tcp" && !c.Processes:
		return "uses the network only between processes"
	case (p.name == "impi-heap" || p.name == "nccl-tuned" && c.Transport == "p2p") && !c.Alloc:
		return "needs its own allocator"
	case p.name == "impi-heap" && c.Transport == "tcp":
		return "is impi over tcp"
	}
	return ""
}

func (h *heat) enlist(peers []peer) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	h.own, h.work = map[job]*contender{}, map[*contender][]step{}
	for _, c := range h.cells {
		if h.own[c.job] == nil {
			h.own[c.job] = newContender("goccl", false, goccl(setting{options: h.suite.forJob(c.job), driver: self, size: c.Ranks}, c.Alloc))
			h.contenders = append(h.contenders, h.own[c.job])
		}
		h.work[h.own[c.job]] = append(h.work[h.own[c.job]], c.step)
	}
	for _, p := range peers {
		if p.gpu != h.Device {
			continue
		}
		rival := h.suite.peerContender(p, h.Ranks)
		h.contenders, h.rivals = append(h.contenders, rival), append(h.rivals, rival)
		for _, c := range h.cells {
			if why := p.lacks(c); why != "" {
				rival.lacks[c.only()] = why
			}
			h.work[rival] = append(h.work[rival], c.step)
		}
	}
	for _, steps := range h.work {
		if err := h.suite.fits(steps, h.Ranks); err != nil {
			return err
		}
		slices.SortStableFunc(steps, byCollective) // a failure ends a run of steps
	}
	return nil
}

func byCollective(a, b step) int {
	return slices.Index(collectiveNames(), a.collective) - slices.Index(collectiveNames(), b.collective)
}

func (h *heat) run(ctx context.Context, round int, log io.Writer) {
	start := time.Now()
	fmt.Fprintf(log, "%d cells of %d ranks over %s\n", len(h.cells), h.Ranks, h.Transport)
	h.suite.runRound(ctx, round, h.contenders, func(c *contender) []step {
		return slices.DeleteFunc(slices.Clone(h.work[c]), func(s step) bool {
			medians := newRow(h.rivals, s.points()[0], 0).Medians
			return medians[c.Name] > outclassed*medians[fastest]
		})
	}, log)
	if h.took = time.Since(start); ctx.Err() == nil {
		h.rounds++
	}
}
