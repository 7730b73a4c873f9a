package planner

import (
	"math"
	"slices"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/ring"
)

// hostBuffers is the slots' worth of memory that a host link has in each direction.
const hostBuffers = 2*plan.Depth + 1

// How messages are framed. The host has only bulk.
const (
	bulk = iota
	lines
	protocols
)

const (
	us = 1e-6
	gb = 1e9
)

// model is what differs between host and device memory.
type model struct {
	fabric
	maxChannels int
	scratch
	geometry   func(linkBytes, channels int) gpu.Geometry
	rates      func(rank, protocol int) plan.Rates
	fixed      [protocols]float64 // seconds per call
	laneBytes  int                // of a block, that justify one more lane
	chunkBytes int                // the most that stays in cache
	eagerBytes int                // of a message, up to which a sender on the host runs ahead and offers nothing
	gated      bool
	hostCopies int  // of each device link, in host memory
	mappable   bool // some ranks may be able to map each other's buffers
	// mappedShare is how often they are taken to succeed over a link that is Mapped.
	// Between processes that depends on who allocated a buffer, which only its rank knows.
	mappedShare float64
}

// scratch is a rank's bytes for the links of collectives, for those of transfers, and for fusing.
type scratch struct{ budget, transferBudget, fusionBytes int }

// A rank has 64 MiB of device scratch, and as much on the host. There the host's
// own share leaves 40 MiB for device links that are staged, or for both
// directions of those that are relayed over ib or tcp.
var (
	hostScratch    = scratch{16 << 20, 6 << 20, 2 << 20}
	deviceScratch  = scratch{40 << 20, 20 << 20, 4 << 20}
	stagedScratch  = scratch{32 << 20, 8 << 20, 4 << 20}
	relayedScratch = scratch{16 << 20, 4 << 20, 4 << 20}
)

// protocols returns how kernels may frame a collective's messages.
func (m *model) protocols(c plan.Collective) config.Protocols {
	switch {
	case m.gated:
		return config.Bulk
	case int(c) < len(m.Protocols):
		return m.Protocols[c]
	}
	return m.Protocols[plan.AllReduce]
}

// sharesMemory reports whether all ranks can reach each other without a socket.
func (j *Job) sharesMemory() bool {
	return len(j.Hosts) == 1 && j.Transports&(config.P2P|config.SHM) != 0
}

// mayMap reports whether some ranks share a host, and some allow one of the transports.
func (j *Job) mayMap(over config.Transports) bool {
	return len(j.Hosts) < j.Size() && slices.ContainsFunc(j.Members, func(m Member) bool { return m.Transports&over != 0 })
}

// staged reports whether some ranks' GPUs are known to talk through host memory.
func (f *fabric) staged() bool {
	l := f.wiring[0]
	for a := 0; l.wired() && a < len(l.Seats); a++ {
		for b := range a {
			if f.wiring.Distant(f.Job, f.Hosts[0][a], f.Hosts[0][b]) != "" {
				return true
			}
		}
	}
	return !f.Transports.Has(config.P2P)
}

func newFabric(j *Job, w Wiring, device bool) fabric {
	if w == nil {
		w = Wiring{plainLayout(j.Size())}
	}
	return fabric{j, w, device}
}

// ForHost returns the planner for host memory.
func ForHost(j *Job, w Wiring) *Planner {
	m := model{
		fabric: newFabric(j, w, false), scratch: j.registrable(hostScratch, 2), maxChannels: ring.MaxRings,
		mappable: j.mayMap(config.P2P | config.SHM), mappedShare: 0.5, laneBytes: 1, chunkBytes: hostChunk, eagerBytes: eagerBytes,
	}
	if j.processes == 1 && j.Transports.Has(config.P2P) {
		m.mappedShare = 1
	}
	if j.sharesMemory() && j.Crowding(0) <= 1 {
		m.chunkBytes = cachedHostChunk
	} else if j.sharesMemory() {
		m.chunkBytes, m.eagerBytes = crowdedHostChunk, exposedBytes
	} else if len(j.Hosts) == 1 && j.Transports == config.TCP {
		m.chunkBytes = loopbackChunk
	}
	m.geometry = func(linkBytes, _ int) gpu.Geometry {
		return gpu.Geometry{Lanes: 1, SlotBytes: max(alignBytes, min(m.chunkBytes, linkBytes/hostBuffers&^(alignBytes-1)))}
	}
	m.rates = func(rank, _ int) plan.Rates { return m.hostRates(rank) }
	return newPlanner(m)
}

func (f *fabric) hostRates(rank int) plan.Rates {
	crowding := max(1, f.Crowding(rank))
	r := coreRates(crowding)
	if f.Overlaid { // the rank plays a GPU
		r, crowding = gpuRates(bulk, 1), 1
		r.Overlap = true
	}
	r.Link = func(peer int) plan.LinkRate {
		link, known := f.known(rank, peer)
		if !known {
			if link = memoryLink; f.networked(rank, peer) {
				link = f.network(rank, peer)
			}
		}
		link.Mapped = !f.Overlaid && f.Expected(rank, peer, false) != config.TCP
		return crowdedLink(link, crowding)
	}
	return r
}

func tenancy(gpus []GPU) map[[16]byte]int {
	tenants := make(map[[16]byte]int, len(gpus))
	for _, g := range gpus {
		tenants[g.UUID]++
	}
	return tenants
}

// Lanes returns the most thread blocks that a rank may launch. The kernels of
// ranks that share a GPU wait for each other, so all must fit on it at once.
func (j *Job) Lanes(gpus []GPU) int {
	tenants := tenancy(gpus)
	lanes := int(gpus[0].ResidentBlocks)
	for _, g := range gpus {
		lanes = min(lanes, int(g.ResidentBlocks)/tenants[g.UUID])
		if g.MaxBlocks > 0 {
			lanes = min(lanes, int(g.MaxBlocks))
		} else if tenants[g.UUID] == 1 {
			lanes = min(lanes, ownLanes)
		}
	}
	if j.allowance != nil {
		lanes = min(lanes, j.allowance.Blocks)
	}
	if j.Gated(gpus) { // no kernel waits
		return max(1, lanes)
	}
	return lanes
}

// ForDevice returns the planner for device memory. Lanes must not be 0.
func ForDevice(j *Job, gpus []GPU, w Wiring) *Planner {
	gated, lanes := j.Gated(gpus), j.Lanes(gpus)
	m := model{fabric: newFabric(j, w, true), scratch: deviceScratch, laneBytes: laneBytes, chunkBytes: deviceChunk}
	m.gated, m.mappable, m.mappedShare = gated, !gated && j.mayMap(config.P2P), 1
	if j.processes > len(j.Hosts) {
		m.mappedShare = 0.5
	}
	m.fixed = deviceFixed
	relayed := len(j.Hosts) > 1 && !j.rdma
	if relayed || !j.Transports.Has(config.P2P) {
		lanes = min(lanes, stagedLanes)
	}
	if relayed || j.Transports&(config.P2P|config.SHM) == 0 {
		m.chunkBytes = relayedDeviceChunk
		m.scratch = j.registrable(relayedScratch, 4) // half is the host's, and there are two directions
		m.hostCopies = 2
	} else if m.staged() {
		m.scratch, m.hostCopies = stagedScratch, 1
	}
	if j.rdma { // the question is what the NICs can carry, whatever buffers that takes
		m.budget = math.MaxInt32
	}
	if gated { // every round costs a turn on the GPU
		m.chunkBytes = m.budget
	}
	m.maxChannels = lanes
	m.geometry = func(linkBytes, channels int) gpu.Geometry {
		return deviceGeometry(linkBytes, channels, lanes, m.chunkBytes)
	}
	tenants := tenancy(gpus)
	m.rates = func(rank, protocol int) plan.Rates {
		return m.deviceRates(gpus, float64(tenants[gpus[rank].UUID]), gated, rank, protocol)
	}
	return newPlanner(m)
}

// deviceGeometry fits a link into linkBytes: by shorter slots, then by fewer
// lanes, down to one for each channel, then by shorter lines.
func deviceGeometry(linkBytes, channels, lanes, chunkBytes int) gpu.Geometry {
	least := gpu.Geometry{LineBytes: lineBytes, SlotBytes: laneBytes}
	g := gpu.Geometry{Lanes: max(channels, min(lanes, linkBytes/least.LaneStride())), LineBytes: lineBytes}
	room := (linkBytes/g.Lanes - gpu.InboxBytes) / plan.Depth
	if g.SlotBytes = min(chunkBytes, (room-lineBytes)/laneBytes*laneBytes); g.SlotBytes < laneBytes {
		g.LineBytes = max(2*alignBytes, room/2&^(2*alignBytes-1))
		g.SlotBytes = g.LineBytes
	}
	return g
}

func (f *fabric) deviceRates(gpus []GPU, tenants float64, gated bool, rank, protocol int) plan.Rates {
	if f.Overlaid {
		tenants = 1
	}
	r := gpuRates(protocol, tenants)
	r.Overlap = f.layout(rank).wired() && tenants == 1
	r.Waves = protocol == bulk && !gated
	r.Link = func(peer int) plan.LinkRate {
		link, known := f.known(rank, peer)
		expected := f.Expected(rank, peer, true)
		switch {
		case known:
		case expected == config.P2P && gpus[rank].UUID == gpus[peer].UUID:
			link = sameGPULink(tenants)
		case expected == config.P2P:
			link = plan.LinkRate{Latency: nvlinkLatency, Bandwidth: unknownPeerRate}
		case expected == config.SHM:
			link = stagedLink(tenants)
		default:
			link = f.network(rank, peer)
			if link.Latency += relayLatency; protocol == lines {
				link.Bandwidth = min(link.Bandwidth, relayedLinesRate)
			}
		}
		link.Mapped = expected == config.P2P && protocol == bulk && !gated && f.wiring.Distant(f.Job, rank, peer) == ""
		return framedLink(link, protocol, gated, tenants)
	}
	return r
}
