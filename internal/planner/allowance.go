package planner

import (
	"math"
	"slices"

	"github.com/goccl/goccl/kernels/gpu"
)

// ScratchBytes is what all communicators of a rank may hold together, on the
// host and again on the device.
const ScratchBytes = 64 << 20

// Allowance is an amount of what a rank's communicators divide among them.
type Allowance struct {
	Host, Device int // bytes of scratch
	Blocks       int // resident thread blocks
}

// Plus returns a + times*b.
func (a Allowance) Plus(times int, b Allowance) Allowance {
	return Allowance{a.Host + times*b.Host, a.Device + times*b.Device, a.Blocks + times*b.Blocks}
}

// Min returns what both have.
func (a Allowance) Min(b Allowance) Allowance {
	return Allowance{min(a.Host, b.Host), min(a.Device, b.Device), min(a.Blocks, b.Blocks)}
}

// Subset returns the job of some of j's ranks. The others still crowd its cores.
func (j *Job) Subset(ranks []int) (*Job, error) {
	members := make([]Member, len(ranks))
	for i, rank := range ranks {
		members[i] = j.Members[rank]
	}
	sub, err := NewJob(members)
	if err != nil {
		return nil, err
	}
	sub.crowding, sub.Reproducible = j.crowding, j.Reproducible
	sub.rdmaBytes = min(sub.rdmaBytes, j.rdmaBytes)
	return sub, nil
}

// Within returns j with planners that keep to a, as far as the shortest slots allow.
func (j *Job) Within(a Allowance) *Job {
	limited := *j
	limited.allowance = &a
	return &limited
}

// keepToAllowance shrinks all parts of the scratch alike.
func (m *model) keepToAllowance() {
	a := m.allowance
	if a == nil {
		return
	}
	links, share := m.budget+m.transferBudget, 1.0
	limit := func(allowed, wanted int) { share = math.Min(share, float64(allowed)/float64(wanted)) }
	if !m.device {
		limit(a.Host, links+m.fusionBytes)
	} else if limit(a.Device, m.deviceCopies()*links+m.fusionBytes); m.hostCopies > 0 {
		limit(a.Host, m.hostCopies*links)
	}
	for _, part := range []*int{&m.budget, &m.transferBudget, &m.fusionBytes} {
		*part = int(float64(*part) * share)
	}
}

const (
	pageBytes = 4 << 10
	// Besides its buffers, a link in memory has ledgers, and more headers the longer its slots are.
	hostLedgerBytes, hostHeaderBytes = 2 << 10, 16 << 10
	// An arena of inboxes takes whole granules, unless it is short enough to share one.
	granuleBytes     = 2 << 20
	sharedArenaBytes = granuleBytes / 2
)

func roundUp(n, unit int) int { return ceilDiv(n, unit) * unit }

// HostLinkBytes returns what one end of a link for host memory holds at most.
func HostLinkBytes(slotBytes int) int {
	return roundUp(hostBuffers*slotBytes+min(slotBytes/4, hostHeaderBytes)+hostLedgerBytes, pageBytes)
}

// Footprint returns the most scratch that a rank holds once all links are made.
func (p *Planner) Footprint() (f Allowance) {
	m := &p.model
	sets := append(slices.Compact(slices.Clone(p.pools[:])), pool{p.transfer.Geometry, p.transfer.MaxPeers})
	if !m.device {
		for _, set := range sets {
			f.Host += set.peers * HostLinkBytes(set.geometry.SlotBytes)
		}
		f.Host += roundUp(m.fusionBytes, pageBytes)
		return f
	}
	for _, set := range sets {
		arena := set.peers * set.geometry.Bytes()
		if arena > sharedArenaBytes {
			arena = roundUp(arena, granuleBytes)
		}
		f.Device += m.deviceCopies() * arena
		f.Host += m.hostCopies * set.peers * roundUp(set.geometry.Bytes()+gpu.GateBytes, pageBytes)
	}
	f.Device += m.fusionBytes
	return f
}
