package planner

import (
	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
)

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
	budget     int // bytes of scratch for all links of a rank
	geometry   func(linkBytes int) gpu.Geometry
	rates      func(rank, protocol int) plan.Rates
	protocols  [protocols]bool
	fixed      [protocols]float64 // seconds per call
	laneBytes  int                // of a block, that justify one more lane
	chunkBytes int                // the most that stays in cache
}

// Ports of plan.LinkRate.
const (
	localPort = iota
	networkPort
)

// A rank's 64 MiB of host scratch hold its host links and, over tcp, both
// directions of its device links.
const (
	hostBudget    = 22 << 20
	relayedBudget = 20 << 20
	deviceBudget  = 40 << 20
)

// network is the price of a socket, over loopback or between machines.
func (j *Job) network(a, b int) plan.LinkRate {
	if j.Members[a].Machine == j.Members[b].Machine {
		link := loopbackLink
		link.Port = networkPort
		return link
	}
	return plan.LinkRate{Latency: 25 * us, Message: 2 * us, Bandwidth: 1.2 * gb, Port: networkPort}
}

// ForHost returns a rank's planner for host memory.
func ForHost(j *Job, rank int) *Planner {
	m := model{budget: hostBudget, protocols: [protocols]bool{bulk: true}, laneBytes: 1, chunkBytes: hostChunk}
	if len(j.Hosts) == 1 && j.Transports&(config.P2P|config.SHM) != 0 && j.Crowding(0) <= 1 {
		m.chunkBytes = cachedHostChunk
	}
	m.geometry = func(linkBytes int) gpu.Geometry {
		// A link in memory has two buffers for each message that it holds.
		return gpu.Geometry{Lanes: 1, SlotBytes: max(alignBytes, min(m.chunkBytes, linkBytes/(2*plan.Depth)&^(alignBytes-1)))}
	}
	m.rates = func(rank, _ int) plan.Rates {
		crowding := max(1, j.Crowding(rank))
		r := coreRates(crowding)
		r.Link = func(peer int) plan.LinkRate {
			if j.Expected(rank, peer, false) == config.TCP {
				return crowdedLink(j.network(rank, peer), crowding)
			}
			return crowdedLink(memoryLink, crowding)
		}
		return r
	}
	return newPlanner(j, rank, m)
}

// Lanes returns the most thread blocks that a rank may launch. The kernels of
// ranks that share a GPU wait for each other, so all must fit on it at once.
func (j *Job) Lanes(gpus []GPU) int {
	tenants := map[[16]byte]int{}
	for _, g := range gpus {
		tenants[g.UUID]++
	}
	lanes := int(gpus[0].ResidentBlocks)
	for _, g := range gpus {
		lanes = min(lanes, int(g.ResidentBlocks)/tenants[g.UUID])
		if g.MaxBlocks > 0 {
			lanes = min(lanes, int(g.MaxBlocks))
		} else if tenants[g.UUID] == 1 {
			lanes = min(lanes, ownLanes)
		}
	}
	if j.Gated(gpus) { // no kernel waits
		return max(1, lanes)
	}
	return lanes
}

// ForDevice returns a rank's planner for device memory. Lanes must not be 0.
func ForDevice(j *Job, gpus []GPU, rank int) *Planner {
	gated, lanes := j.Gated(gpus), j.Lanes(gpus)
	m := model{budget: deviceBudget, laneBytes: laneBytes, chunkBytes: deviceChunk}
	m.protocols[lines] = j.Protocols.Has(config.Lines) && !gated
	m.protocols[bulk] = j.Protocols.Has(config.Bulk) || gated
	m.fixed = deviceFixed
	if len(j.Hosts) > 1 || !j.Transports.Has(config.P2P) {
		lanes, m.chunkBytes = min(lanes, stagedLanes), stagedDeviceChunk
	}
	if len(j.Hosts) > 1 || j.Transports&(config.P2P|config.SHM) == 0 {
		m.budget = relayedBudget
	}
	if gated { // every round costs a turn on the GPU
		m.chunkBytes = m.budget
	}
	m.geometry = func(linkBytes int) gpu.Geometry { return deviceGeometry(linkBytes, lanes, m.chunkBytes) }
	m.rates = func(rank, protocol int) plan.Rates { return j.deviceRates(gpus, gated, rank, protocol) }
	return newPlanner(j, rank, m)
}

// deviceGeometry fits a link into linkBytes: by shorter slots, then by fewer
// lanes, then by shorter lines.
func deviceGeometry(linkBytes, lanes, chunkBytes int) gpu.Geometry {
	least := gpu.Geometry{LineBytes: lineBytes, SlotBytes: laneBytes}
	g := gpu.Geometry{Lanes: max(1, min(lanes, linkBytes/least.LaneStride())), LineBytes: lineBytes}
	room := (linkBytes/g.Lanes - gpu.InboxBytes) / plan.Depth
	if g.SlotBytes = min(chunkBytes, (room-lineBytes)/laneBytes*laneBytes); g.SlotBytes < laneBytes {
		g.LineBytes = max(2*alignBytes, room/2&^(2*alignBytes-1))
		g.SlotBytes = g.LineBytes
	}
	return g
}

func (j *Job) deviceRates(gpus []GPU, gated bool, rank, protocol int) plan.Rates {
	tenants := 0.0
	for _, g := range gpus {
		if g.UUID == gpus[rank].UUID {
			tenants++
		}
	}
	r := gpuRates(protocol, tenants)
	r.Link = func(peer int) plan.LinkRate {
		link := plan.LinkRate{Latency: 1.5 * us, Bandwidth: 200 * gb}
		switch j.Expected(rank, peer, true) {
		case config.P2P:
			if gpus[rank].UUID == gpus[peer].UUID {
				link = sameGPULink(tenants)
			}
			link.Mapped = protocol == bulk && !gated && j.Members[rank].Process == j.Members[peer].Process
		case config.SHM:
			link = stagedLink(tenants)
		default:
			link = j.network(rank, peer)
			link.Latency += relayLatency
		}
		return framedLink(link, protocol, gated, tenants)
	}
	return r
}
