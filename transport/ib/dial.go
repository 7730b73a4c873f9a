package ib

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/internal/spin"
	"github.com/goccl/goccl/internal/verbs"
	"github.com/goccl/goccl/transport"
)

const (
	// A probe needs only the peer's NIC to answer, not its process. Once one path
	// has answered, a likelier one has probeGrace left to do so.
	probeLimit = time.Second
	probeGrace = 100 * time.Millisecond
	// probeBytes fills a packet of any MTU, so that a path which drops those is found out.
	probeBytes = 4096
)

// agree swaps the outcome of a step, so that both ends go on or neither does.
func agree[T any](ctx context.Context, p *transport.Pair, ours T, failure error) (T, error) {
	type outcome struct {
		Value   T
		Failure string
	}
	told := outcome{Value: ours}
	if failure != nil {
		told.Failure = failure.Error()
	}
	theirs, err := p.Swap(ctx, told)
	if theirs.Failure != "" {
		err = fmt.Errorf("rank %d: %s", p.Peer, theirs.Failure)
	}
	return theirs.Value, cmp.Or(failure, err)
}

// findRails returns the stripes that work, or else the first spare that does, and why
// others failed. A pairing with one strike is tried last, and one with two never.
func (c *channel) findRails(ctx context.Context) (found []*rail, failures []string) {
	struck := func(list []pairing, times int) []pairing {
		return slices.DeleteFunc(slices.Clone(list), func(p pairing) bool { return c.strikes[p] != times })
	}
	stripes := struck(c.stripes, 0)
	for i, p := range slices.Concat(stripes, struck(c.spares, 0), struck(c.stripes, 1), struck(c.spares, 1)) {
		if i >= len(stripes) && len(found) > 0 || ctx.Err() != nil {
			break
		}
		r := &rail{pairing: p, port: c.ours.Ports[p[c.side]], peerPort: c.theirs.Ports[p[1-c.side]]}
		if err := c.layRail(ctx, r); err != nil {
			failures = append(failures, fmt.Sprintf("%v: %v", r, errors.Join(err, r.close())))
		} else {
			found = append(found, r)
		}
	}
	return found, failures
}

// greeting describes one end of a rail.
type greeting struct {
	State   portState
	Memory  peerMemory
	Pattern [sha256.Size]byte // of the probe
}

func (c *channel) layRail(ctx context.Context, r *rail) error {
	ours, err := c.equip(r)
	theirs, err := agree(ctx, c.pair, ours, blameLimit(err))
	if err != nil {
		return err
	}
	r.peer = theirs.Memory
	ways := paths(r.port, ours.State, theirs.State, c.pair.Leads(), c.config.RDMA)
	if len(ways) == 0 {
		return errors.New("the ports have no kind of GID in common")
	}
	if r.path, err = c.addLanes(ctx, r, ways, 1); err != nil {
		return err
	}
	if more := max(c.ours.QPs, c.theirs.QPs) - 1; more > 0 {
		if _, err = c.addLanes(ctx, r, slices.Repeat([]verbs.Path{r.path}, more), more); err != nil {
			return err
		}
	}
	if sha256.Sum256(c.probeIn) != theirs.Pattern {
		err = errors.New("a test pattern did not arrive intact")
	}
	for _, l := range r.lanes {
		err = cmp.Or(err, l.Expect(receiveDepth))
	}
	if err == nil && c.gpu != nil {
		if r.loop, err = newLoopback(r.nic, r.path, ours.State, r.in); err == nil {
			err = c.gpu.witness(r.loop)
		}
	}
	_, err = agree(ctx, c.pair, true, blameLimit(err))
	return err
}

// equip opens our end of a rail.
func (c *channel) equip(r *rail) (g greeting, err error) {
	if r.nic, err = openNIC(r.port.Device); err != nil {
		return g, err
	}
	if g.State, err = r.nic.state(r.port, c.config.RDMA.GIDIndex); err != nil {
		return g, err
	}
	if r.cq, err = r.nic.NewCQ(max(c.ours.QPs, c.theirs.QPs)*(sendDepth+receiveDepth) + maxPaths); err != nil {
		return g, err
	}
	if r.control, err = r.nic.register(c.control, verbs.LocalWrite|verbs.RemoteWrite); err != nil {
		return g, err
	}
	if r.out, err = r.nic.register(c.out, verbs.LocalWrite); err != nil {
		return g, err
	}
	if r.in, err = c.in.register(r.nic); err != nil {
		return g, err
	}
	rand.Read(c.probeOut)
	g.Pattern = sha256.Sum256(c.probeOut)
	g.Memory = peerMemory{
		Probe: uint64(hostmem.Address(c.probeIn)), Notes: uint64(c.notesIn[0].address()), ControlKey: r.control.RemoteKey,
		Inbox: uint64(c.in.start), InboxKey: r.in.RemoteKey,
	}
	return g, c.bell.Watch(r.cq.FD())
}

// probe is a queue pair on trial.
type probe struct {
	*verbs.QP
	verdict error
}

var errNoAnswer = fmt.Errorf("no answer within %v", probeLimit)

// addLanes tries all ways at once, keeps the first `want` that carry traffic in both
// directions, and returns the first of them.
func (c *channel) addLanes(ctx context.Context, r *rail, ways []verbs.Path, want int) (first verbs.Path, err error) {
	probes, err := c.connectProbes(ctx, r, ways)
	defer func() {
		for _, p := range probes {
			if p.QP != nil {
				err = errors.Join(err, p.Close())
			}
		}
	}()
	if err != nil {
		return first, err
	}
	theirs, err := c.runProbes(ctx, r, probes, want)
	if err != nil {
		return first, err
	}
	var reasons []string
	for i, kept := 0, 0; i < len(probes); i++ {
		if p := &probes[i]; p.verdict != nil || !theirs[i] {
			reasons = append(reasons, fmt.Sprintf("GID %d to %v: %v", ways[i].GIDIndex, netip.AddrFrom16(ways[i].PeerGID).Unmap(),
				cmp.Or(p.verdict, errors.New("nothing comes back"))))
			continue
		}
		if kept == 0 {
			first = ways[i]
		}
		r.lanes, probes[i].QP = append(r.lanes, &lane{QP: probes[i].QP, rail: r}), nil
		if kept++; kept == want {
			return first, nil
		}
	}
	return first, errors.New(strings.Join(slices.Compact(reasons), ", "))
}

func (c *channel) connectProbes(ctx context.Context, r *rail, ways []verbs.Path) (probes []probe, err error) {
	var names []verbs.QPName
	for err == nil && len(probes) < len(ways) {
		var qp *verbs.QP
		if qp, err = r.nic.NewQP(r.cq, sendDepth, receiveDepth); err == nil {
			probes, names = append(probes, probe{QP: qp}), append(names, qp.Name)
		}
	}
	theirs, err := agree(ctx, c.pair, names, blameLimit(err))
	if err == nil && len(theirs) != len(probes) {
		err = fmt.Errorf("the peer tries %d paths, and we try %d", len(theirs), len(probes))
	}
	if err != nil {
		return probes, err
	}
	for i := range probes {
		probes[i].verdict = cmp.Or(probes[i].Connect(ways[i], theirs[i]), errNoAnswer)
	}
	return probes, nil
}

// runProbes gives each probe its verdict, and returns which of the peer's have worked.
func (c *channel) runProbes(ctx context.Context, r *rail, probes []probe, want int) ([]bool, error) {
	swap := func(state error) ([]bool, error) {
		ours := make([]bool, len(probes))
		for i, p := range probes {
			ours[i] = errors.Is(p.verdict, state)
		}
		theirs, err := c.pair.Swap(ctx, ours)
		return append(theirs, make([]bool, len(probes))...), err
	}
	ready, err := swap(errNoAnswer)
	if err != nil {
		return nil, err
	}
	for i := range probes {
		if p := &probes[i]; errors.Is(p.verdict, errNoAnswer) && !ready[i] {
			p.verdict = errors.New("the peer has no route back")
		} else if errors.Is(p.verdict, errNoAnswer) {
			p.Add(verbs.Work{
				Op: verbs.Write, Local: hostmem.Address(c.probeOut), Bytes: probeBytes, LocalKey: r.control.LocalKey,
				Remote: r.peer.Probe, RemoteKey: r.peer.ControlKey,
			})
			p.verdict = cmp.Or(p.Post(), errNoAnswer)
		}
	}
	limit := probeLimit
	for b := (spin.Backoff{}); b.Waited < limit && ctx.Err() == nil; b.Pause() {
		if decided, enough := judge(r.cq, probes, want); decided {
			break
		} else if enough {
			limit = min(limit, b.Waited+probeGrace)
		}
	}
	// The end that gave up first looks once more, when the other has too.
	if _, err := swap(nil); err != nil {
		return nil, err
	}
	judge(r.cq, probes, want)
	return swap(nil)
}

// judge reads the probes' completions. It reports whether waiting can change nothing,
// and whether enough have worked.
func judge(cq *verbs.CQ, probes []probe, want int) (decided, enough bool) {
	for more := true; more; {
		var batch []verbs.Completion
		batch, more, _ = cq.Poll() // a broken queue shows as no answer
		for _, done := range batch {
			if i := slices.IndexFunc(probes, func(p probe) bool { return p.Name.Number == done.QP }); i >= 0 {
				probes[i].verdict = done.Err()
			}
		}
	}
	decided = true
	for _, p := range probes {
		if p.verdict == nil {
			want--
		} else if errors.Is(p.verdict, errNoAnswer) && want > 0 {
			decided = false
		}
	}
	return decided, want <= 0
}
