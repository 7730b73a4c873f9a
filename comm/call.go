package comm

import "github.com/goccl/goccl/plan"

// Call describes one operation, for [Comm.Group] or [Queue.Enqueue]. Each
// function that makes one has a method of the same name that does it at once.
//
// All ranks give a collective the same types, op, root and lengths. A call's
// buffers are all in host memory or all in device memory, and do not overlap
// except as its function describes.
type Call struct {
	dst, src Buffer
	op       Op
	rank     int // the root or the peer
	kind     callKind
	// Elements by rank, in the longer buffer; for AllToAllV in dst and in src.
	counts, srcCounts []int
}

// callKind is a plan.Collective plus one, or one of the rest.
type callKind uint8

const (
	kindAllReduce     = callKind(plan.AllReduce) + 1
	kindBroadcast     = callKind(plan.Broadcast) + 1
	kindReduce        = callKind(plan.ReduceTo) + 1
	kindAllGather     = callKind(plan.AllGather) + 1
	kindReduceScatter = callKind(plan.ReduceScatter) + 1
	kindAllToAll      = callKind(plan.AllToAll) + 1
	kindGather        = callKind(plan.Gather) + 1
	kindScatter       = callKind(plan.Scatter) + 1
)

const (
	kindAllGatherV = callKind(plan.Collectives) + 1 + iota
	kindReduceScatterV
	kindAllToAllV
	kindSend
	kindRecv
	kindBarrier
	kindWarmUp
	kindSplit
	kindShrink
	kindEnd
)

var kindNames = [kindEnd]string{
	kindAllGatherV: "AllGatherV", kindReduceScatterV: "ReduceScatterV", kindAllToAllV: "AllToAllV", kindSend: "Send", kindRecv: "Recv",
	kindBarrier: "Barrier", kindWarmUp: "WarmUp", kindSplit: "Split", kindShrink: "Shrink",
}

func (k callKind) String() string {
	switch {
	case k == 0 || k >= kindEnd:
		return "an unknown call"
	case kindNames[k] == "":
		return k.collective().String()
	}
	return kindNames[k]
}

// collective returns the plan that serves a kind, unless transfers do.
func (k callKind) collective() plan.Collective {
	switch {
	case k <= callKind(plan.Collectives):
		return plan.Collective(k - 1)
	case k == kindAllGatherV:
		return plan.AllGather
	case k == kindReduceScatterV:
		return plan.ReduceScatter
	}
	return plan.AllReduce
}

func (k callKind) twoSided() bool { return k == kindSend || k == kindRecv }

func (k callKind) reduces() bool {
	return k == kindAllReduce || k == kindReduce || k == kindReduceScatter || k == kindReduceScatterV
}

// AllReduce reduces the ranks' src, element by element, into every rank's dst.
// In place, the two are the same.
func AllReduce(dst, src Buffer, op Op) Call {
	return Call{kind: kindAllReduce, dst: dst, src: src, op: op}
}

// Broadcast copies the root's buf to every other rank's.
func Broadcast(buf Buffer, root int) Call { return BroadcastFrom(buf, buf, root) }

// BroadcastFrom copies the root's src to every rank's dst. The other ranks' src is ignored.
func BroadcastFrom(dst, src Buffer, root int) Call {
	return Call{kind: kindBroadcast, dst: dst, src: src, rank: root}
}

// Reduce is [AllReduce] into the root's dst alone. The other ranks' dst is ignored.
func Reduce(dst, src Buffer, op Op, root int) Call {
	return Call{kind: kindReduce, dst: dst, src: src, op: op, rank: root}
}

// AllGather joins the ranks' src, in rank order, in every rank's dst. In place,
// src is the rank's own part of dst.
func AllGather(dst, src Buffer) Call { return Call{kind: kindAllGather, dst: dst, src: src} }

// AllGatherV is [AllGather] where rank r has counts[r] elements, which may be none.
func AllGatherV(dst, src Buffer, counts []int) Call {
	return Call{kind: kindAllGatherV, dst: dst, src: src, counts: counts}
}

// ReduceScatter reduces the ranks' src, and leaves part r of the result in rank
// r's dst. In place, dst is the rank's own part of src.
func ReduceScatter(dst, src Buffer, op Op) Call {
	return Call{kind: kindReduceScatter, dst: dst, src: src, op: op}
}

// ReduceScatterV is [ReduceScatter] where rank r gets counts[r] elements, which may be none.
func ReduceScatterV(dst, src Buffer, op Op, counts []int) Call {
	return Call{kind: kindReduceScatterV, dst: dst, src: src, op: op, counts: counts}
}

// AllToAll copies part j of rank i's src to part i of rank j's dst. It is never in place.
func AllToAll(dst, src Buffer) Call { return Call{kind: kindAllToAll, dst: dst, src: src} }

// AllToAllV is [AllToAll] where this rank sends srcCounts[r] elements to rank r,
// and gets dstCounts[r] from it. Any may be 0.
func AllToAllV(dst, src Buffer, dstCounts, srcCounts []int) Call {
	return Call{kind: kindAllToAllV, dst: dst, src: src, counts: dstCounts, srcCounts: srcCounts}
}

// Gather is [AllGather] into the root's dst alone. The other ranks' dst is ignored.
func Gather(dst, src Buffer, root int) Call {
	return Call{kind: kindGather, dst: dst, src: src, rank: root}
}

// Scatter copies part r of the root's src to rank r's dst. The other ranks' src
// is ignored. In place, the root's dst is its own part of src.
func Scatter(dst, src Buffer, root int) Call {
	return Call{kind: kindScatter, dst: dst, src: src, rank: root}
}

// Send copies src to a peer, whose next [Recv] from this rank has the same type
// and length. It may wait for that Recv, so ranks that send to each other must
// put both calls in a group: ranks that wait in a cycle get [ErrMismatch].
// A rank can send to itself only within a group.
func Send(src Buffer, peer int) Call { return Call{kind: kindSend, src: src, rank: peer} }

// Recv is the other end of [Send].
func Recv(dst Buffer, peer int) Call { return Call{kind: kindRecv, dst: dst, rank: peer} }
