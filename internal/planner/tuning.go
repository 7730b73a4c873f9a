package planner

import (
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
)

// This file holds what calls cost on one host's cores and on one GPU. The rates
// of the links between GPUs and between hosts come from the topology.

const (
	// The longest chunks, in bytes.
	cachedHostChunk    = 128 << 10 // one host, and a core for each rank
	crowdedHostChunk   = 64 << 10  // one host, whose ranks share cores and so their caches
	loopbackChunk      = 62 << 10  // with its headers, one TCP segment
	hostChunk          = 256 << 10
	deviceChunk        = 64 << 10
	relayedDeviceChunk = 256 << 10 // over a network
	// shortestChunk ends the search for a chunk.
	shortestChunk = 4 << 10

	// ownLanes leaves most of a GPU that a rank has to itself to the model.
	ownLanes = 32
	// stagedLanes fill PCIe.
	stagedLanes = 16
	// A lane's threads each take one line, or 16 bytes of bulk.
	lineBytes = 16 * gpu.Threads
	laneBytes = 16 * gpu.Threads

	// relayLatency is what passing a GPU's message to a socket and back adds.
	relayLatency = 15 * us
	// relayedLinesRate is low because the relay goes through lines word by word, while the GPU polls them.
	relayedLinesRate = 0.5 * gb
)

var (
	// deviceFixed is the seconds per call.
	deviceFixed = [protocols]float64{bulk: 5 * us, lines: 3 * us}

	memoryLink   = plan.LinkRate{Latency: 0.14 * us, Message: 0.015 * us, Bandwidth: 60 * gb}
	loopbackLink = plan.LinkRate{Latency: 2 * us, Message: 2 * us, Bandwidth: 6 * gb}
)

// coreRates prices a rank on a CPU; crowding is ranks per core, at least 1.
func coreRates(crowding float64) plan.Rates {
	return plan.Rates{Step: 0.01 * us * crowding, Memory: 65 * gb / crowding}
}

// crowdedLink makes a hop wait for every other rank's turn on the core.
func crowdedLink(link plan.LinkRate, crowding float64) plan.LinkRate {
	link.Latency, link.Message = link.Latency+(crowding-1)*2.5*us, link.Message*crowding
	return link
}

// gpuRates prices a rank that is one of a GPU's tenants.
func gpuRates(protocol int, tenants float64) plan.Rates {
	if protocol == lines { // their flags take room in memory too
		return plan.Rates{Step: 0.4 * us, Memory: 1900 * gb / tenants}
	}
	// A step ends in a fence, which takes longer for each tenant that also makes them.
	// A rank with a GPU of its own is priced as one of two, the fewest that were measured.
	return plan.Rates{Step: (0.35 + float64(0.65*max(2, tenants))) * us, Memory: 2500 * gb / tenants}
}

// sameGPULink joins two tenants through the GPU's memory.
func sameGPULink(tenants float64) plan.LinkRate {
	return plan.LinkRate{Latency: 1.5 * us, Bandwidth: 5000 * gb / tenants}
}

// stagedLink joins two tenants through host memory.
func stagedLink(tenants float64) plan.LinkRate {
	return plan.LinkRate{Latency: 4 * us, Bandwidth: 20 * gb / tenants}
}

// framedLink adjusts a device link to the protocol, and to processes that take
// turns on a GPU.
func framedLink(link plan.LinkRate, protocol int, gated bool, tenants float64) plan.LinkRate {
	if protocol == lines {
		link.Latency, link.Bandwidth = link.Latency-0.4*us, link.Bandwidth/2
	}
	if gated {
		link.Latency += 150 * us * tenants
		link.Message += 20 * us
	}
	return link
}
