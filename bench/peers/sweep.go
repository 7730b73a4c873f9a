package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/goccl/goccl/internal/cuda"
)

// A result is a cell with what was measured.
type result struct {
	cell
	row
	Peer   string  `json:"fastest_peer,omitempty"`
	Floor  float64 `json:"share_of_floor,omitempty"`
	Failed string  `json:"failure,omitempty"` // of goccl
}

// A report is the sweep's JSON.
type report struct {
	Seed     uint64            `json:"seed"`
	Versions map[string]string `json:"versions"` // of the peers
	Cells    []result          `json:"cells"`
	NotRun   []string          `json:"not_run,omitempty"`
}

func (o *options) resolveSweep() error {
	var usual []string
	if !o.gpu {
		usual = peerNames(false)
	}
	if !o.host {
		usual = append(usual, "nccl", "nccl-tuned")
	}
	switch {
	case o.gpu && o.host:
		return errors.New("--gpu and --host exclude each other")
	case !slices.Contains([]string{"", "p2p", "shm", "tcp", "ib"}, o.transport):
		return fmt.Errorf("--transport is %q: want one of p2p, shm, tcp, ib", o.transport)
	case len(o.bands()) == 0:
		return fmt.Errorf("-b is %v and -e is %v: the sweep needs sizes between them, above 8", o.first, o.last)
	}
	return o.resolvePeers(usual, usual)
}

// chosenCells returns the sample, or those of its cells that the user named.
func (o *options) chosenCells(device bool) ([]*cell, error) {
	var cells []*cell
	if !o.gpu {
		cells = o.sample(false)
	}
	if device {
		cells = append(cells, o.sample(true)...)
	}
	for _, id := range o.cells {
		if !slices.ContainsFunc(cells, func(c *cell) bool { return c.ID == id }) {
			return nil, fmt.Errorf("--cells names %q, which is not in the sample: --list shows it", id)
		}
	}
	return slices.DeleteFunc(cells, func(c *cell) bool { return len(o.cells) > 0 && !slices.Contains(o.cells, c.ID) }), nil
}

func (o *options) hasDeviceCells(log io.Writer) (bool, error) {
	if o.gpu || o.host {
		return o.gpu, nil
	}
	count, err := cuda.Count()
	if errors.Is(err, cuda.ErrNoDriver) {
		fmt.Fprintf(log, "leaving out device memory: %v\n", err)
		return false, nil
	}
	return count > 0, err
}

// runSweep gives every cell a round before any gets another, so that a budget costs samples and not cells.
// It saves the results after each heat, and prints them at the end, also if it is cut short.
func (o *options) runSweep(ctx context.Context, peers []peer, stdout, log io.Writer) error {
	device, err := o.hasDeviceCells(log)
	if err != nil {
		return err
	}
	cells, err := o.chosenCells(device)
	if err != nil {
		return err
	}
	heats, err := o.heats(cells, peers)
	if err != nil {
		return err
	}
	if err := saveJSON(o.jsonPath, o.report(heats)); err != nil {
		return err
	}
	budgeted := ctx
	if o.budget > 0 {
		var cancel context.CancelFunc
		budgeted, cancel = context.WithTimeoutCause(ctx, o.budget, fmt.Errorf("%w after %v (--budget)", errLate, o.budget))
		defer cancel()
	}
	for round := range o.rounds {
		for _, h := range heats {
			if end, limited := budgeted.Deadline(); budgeted.Err() != nil || limited && time.Until(end) < h.took {
				continue
			}
			h.run(budgeted, round, log)
			if err := saveJSON(o.jsonPath, o.report(heats)); err != nil {
				return err
			}
		}
	}
	rep := o.report(heats)
	err = errors.Join(rep.write(stdout), context.Cause(ctx))
	if len(rep.NotRun) > 0 {
		err = errors.Join(err, context.Cause(budgeted))
	}
	for _, h := range heats {
		for _, c := range h.contenders {
			err = errors.Join(err, c.failures(h.Ranks))
		}
	}
	return err
}

func (o *options) report(heats []*heat) *report {
	rep := &report{Seed: o.seed, Versions: map[string]string{}}
	for _, h := range heats {
		for _, c := range h.cells {
			if h.rounds > 0 {
				rep.Cells = append(rep.Cells, newResult(c, h.own[c.job], h.rivals))
			} else {
				rep.NotRun = append(rep.NotRun, c.ID)
			}
		}
		for _, c := range h.rivals {
			if c.Version != "" {
				rep.Versions[c.Name] = c.Version
			}
		}
	}
	return rep
}

// only returns the cell's one point.
func (c *cell) only() point { return c.step.points()[0] }

func newResult(c *cell, own *contender, rivals []*contender) result {
	r := result{cell: *c, row: newRow(append([]*contender{own}, rivals...), c.only(), c.step.iterations)}
	for _, rival := range rivals {
		if time, ran := r.Medians[rival.Name]; ran && time == r.Medians[fastest] {
			r.Peer = rival.Name
		} else if !ran && r.Lacks[rival.Name] == "" {
			r.Lacks[rival.Name] = "failed"
		}
	}
	time, ran := r.Medians[own.Name]
	if !ran {
		r.Failed = "not reached"
		if why := own.Failures[r.Collective]; why != "" {
			r.Failed = why
		}
	} else if f := floorsFrom(own); f != nil && r.Bytes >= pcieFrom {
		r.Floor = f.time(r.point, c.Ranks) * float64(r.Calls) / time
	}
	return r
}
