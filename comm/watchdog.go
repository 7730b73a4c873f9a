package comm

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goccl/goccl/internal/control"
)

const (
	watchEvery = 200 * time.Millisecond
	// A wait is first looked into after firstInquiry, and then ever more rarely:
	// a rank that arrives late and disagrees makes its own inquiry.
	firstInquiry = 400 * time.Millisecond
	rareInquiry  = 5 * time.Second
	lateAfter    = 30 * time.Second
)

// watch looks for what a waiting call cannot see: ranks that disagree may have
// chosen different plans and never meet, and a queued call has no waiter.
//
// It runs on a timer, so that idle communicators hold no goroutines.
func (c *Comm) watch() {
	w := &watchdog{Comm: c, agreed: map[int]uint64{}}
	var looking sync.Mutex
	var timer *time.Timer
	looking.Lock()
	defer looking.Unlock()
	timer = time.AfterFunc(watchEvery, func() {
		looking.Lock()
		defer looking.Unlock()
		if now := time.Now(); c.engines.Life.Err() == nil {
			timer.Reset(watchEvery)
			c.takePulse(now)
			w.checkDepartures()
			w.checkDevice(now)
			w.checkPeers(now)
			w.checkTransfers(now, false, &w.hostTransfers)
			w.checkTransfers(now, true, &w.deviceTransfers)
		}
	})
	c.background.Add(1)
	context.AfterFunc(c.engines.Life, func() {
		defer c.background.Done()
		looking.Lock()
		defer looking.Unlock()
		timer.Stop()
	})
}

type watchdog struct {
	*Comm
	agreed map[int]uint64 // by peer, the calls known to match ours
	// For the oldest collective that may be waiting, and for each memory's transfers.
	collectives, hostTransfers, deviceTransfers vigil
}

// vigil paces the inquiries into one wait after another.
type vigil struct {
	wait    uint64 // 0 for none
	since   time.Time
	inquiry time.Duration
	warned  atomic.Uint64 // the last wait that had its warning
	busy    atomic.Bool   // an inquiry goes on in the background
}

// due returns how long a wait has been seen, and whether to look into it now.
func (v *vigil) due(wait uint64, now time.Time) (time.Duration, bool) {
	if wait != v.wait {
		v.wait, v.since, v.inquiry = wait, now, firstInquiry
	}
	waited := now.Sub(v.since)
	if wait == 0 || waited < v.inquiry {
		return waited, false
	}
	v.inquiry += min(v.inquiry, rareInquiry)
	return waited, true
}

// warns is true once for a wait that has lasted too long. A job that is quick to
// give up a silent rank is as quick to name a late one.
func (w *watchdog) warns(v *vigil, wait uint64, waited time.Duration) bool {
	return (waited >= lateAfter || waited/3 >= w.config.Silence) && v.warned.Swap(wait) != wait
}

// checkTransfers does not wait for its search, which may go all round the job.
func (w *watchdog) checkTransfers(now time.Time, device bool, v *vigil) {
	stall := w.stall(device)
	if stall == nil {
		v.wait = 0
		return
	}
	waited, due := v.due(stall.ID, now)
	if !due || v.busy.Swap(true) {
		return
	}
	w.background.Go(func() {
		defer v.busy.Store(false)
		if late := w.investigate(stall); late != nil && w.warns(v, stall.ID, waited) {
			w.log.Warn(fmt.Sprintf("rank %d is alive but has not made its end of a transfer; rank %d has waited %v in %s",
				late.Peer, w.rank, waited.Round(time.Second), describeNeed(*late)))
		}
	})
}

func (w *watchdog) checkDevice(now time.Time) {
	w.gpu.mu.Lock()
	if ctx := w.gpu.ctx; ctx != nil && ctx.Err() != nil {
		_ = w.fail(ctx, ctx.Err()) // the call returns it
	}
	w.gpu.mu.Unlock()
	device := w.gpu.engine.Load()
	if device == nil || w.Err() != nil {
		return
	}
	// Transfers and replays of a graph are not counted, so one may wait for a rank
	// that has left. Between hosts, its relay may still be sending.
	grace := time.Second
	if len(w.job.Hosts) > 1 {
		grace = w.config.Silence
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	for peer, left := range w.departed.all {
		if now.Sub(left) > grace {
			device.Forget(peer)
		}
	}
}

func (w *watchdog) checkPeers(now time.Time) {
	next := (w.rank + 1) % w.size
	seq := w.currentCall()
	// Wherever ranks disagree, two that follow each other do.
	peers := []int{next}
	if queued := min(w.unchecked.Load(), seq); queued > w.agreed[next] {
		seq = w.agreed[next] + 1
	} else if w.busy.Load() != 0 {
		peers = slices.Compact(append(peers, int(w.engines.Awaited.Load())))
	} else {
		seq = 0
	}
	waited, due := w.collectives.due(seq, now)
	for _, peer := range peers {
		if due && peer != w.rank {
			w.inquire(peer, seq, waited)
		}
	}
}

func (w *watchdog) inquire(peer int, seq uint64, waited time.Duration) {
	difference, calls := w.compare(peer, w.agreed[peer])
	if difference != "" {
		cause := control.Cause{Reason: control.Mismatch, Rank: w.rank, Text: difference}
		w.abort(cause, errorOf(cause))
		return
	}
	if calls < 0 {
		return
	}
	if w.agreed[peer] = uint64(calls); uint64(calls) < seq && w.warns(&w.collectives, seq, waited) {
		w.log.Warn(fmt.Sprintf("rank %d is alive but has not made call %d; rank %d has waited %v for it",
			peer, seq, w.rank, waited.Round(time.Second)))
	}
}

// compare describes the first call after since on which a peer disagrees with
// us. If there is none, it returns how many calls both have made, or -1 if the
// peer did not answer.
func (c *Comm) compare(peer int, since uint64) (difference string, agreed int64) {
	theirs, err := c.historyOf(peer, since)
	if err != nil {
		return "", -1
	}
	ours := c.history.since(since)
	seq, x, y, found := firstDifference(ours, theirs)
	if !found {
		return "", int64(min(ours.calls, theirs.calls))
	}
	if peer < c.rank {
		return fmt.Sprintf("call %d is %v on rank %d, but %v on rank %d", seq, y, peer, x, c.rank), 0
	}
	return fmt.Sprintf("call %d is %v on rank %d, but %v on rank %d", seq, x, c.rank, y, peer), 0
}

func (c *Comm) historyOf(peer int, since uint64) (record, error) {
	reply, err := c.ask(peer, question(since))
	if err != nil {
		return record{}, err
	}
	return parseRecord(reply)
}

// ask gives up soon on a peer that does not answer. Its fate is for the control plane to find.
func (c *Comm) ask(peer int, question []byte) ([]byte, error) {
	ctx, cancel := context.WithTimeout(c.engines.Life, verdictLimit)
	defer cancel()
	return c.plane.Ask(ctx, peer, question)
}
