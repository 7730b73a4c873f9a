package planner

import (
	"math/bits"

	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
)

const (
	// EagerTransferBytes is the size up to which no transfer waits for its receiver's offer.
	EagerTransferBytes = 32 << 10
	// eagerDeviceBytes takes its place between GPUs, where offers cost as much as a launch.
	eagerDeviceBytes = 256 << 10
	// So many bytes of a transfer justify one more lane.
	transferLaneBytes, eagerLaneBytes = 64 << 10, 16 << 10
	// transferSlotBytes is the shortest slot that is worth having more lanes for.
	transferSlotBytes = 16 << 10
	// transferChunkBytes is the shortest chunk that is cut so that both ends copy at once.
	transferChunkBytes = 16 << 10
)

// transferOption describes the links of transfers: one for each peer and direction.
func (m *model) transferOption() *Option {
	links := 2 * (m.Size() - 1)
	linkBytes := m.transferBudget / max(1, links)
	o := &Option{Name: "Send", ID: uint64(plan.Collectives) << 8, MaxPeers: links}
	if !m.device {
		o.Geometry = m.geometry(linkBytes, 1)
		return o
	}
	// A power of two divides evenly among the blocks that a group leaves the link.
	fitting := max(1, linkBytes/gpu.Geometry{SlotBytes: transferSlotBytes}.LaneStride())
	lanes := max(1, min(m.maxChannels, 1<<(bits.Len(uint(fitting))-1)))
	room := min(m.chunkBytes, (linkBytes/lanes-gpu.InboxBytes)/plan.Depth)
	o.Geometry = gpu.Geometry{Lanes: lanes, SlotBytes: max(alignBytes, room&^(alignBytes-1))}
	return o
}

// Transfer says how one Send or Recv runs. Both ends choose alike, whoever they
// are. The option has no Plan, and there is no prediction. It does not allocate.
func (p *Planner) Transfer(count, elementSize int) Choice {
	bytes, g := count*elementSize, p.transfer.Geometry
	eager, laneBytes := max(EagerTransferBytes, p.model.eagerBytes), transferLaneBytes
	if p.model.device && p.model.mappable {
		if eager = eagerDeviceBytes; bytes <= eager {
			laneBytes = eagerLaneBytes
		}
	}
	lanes := max(1, min(g.Lanes, ceilDiv(bytes, laneBytes)))
	chunk := max(1, ceilDiv(bytes, lanes))
	if !p.model.device && p.model.sharesMemory() {
		chunk = min(chunk, max(transferChunkBytes, chunk/plan.Depth))
	}
	chunk = min(g.SlotBytes, ceilDiv(chunk, alignBytes)*alignBytes)
	return Choice{
		Option: p.transfer, Shape: plan.Shape{Count: count, BlockLen: count, ChunkLen: chunk / elementSize},
		Lanes: lanes, Expose: p.model.mappable && bytes > eager,
	}
}
