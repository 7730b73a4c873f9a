package verbs

import (
	"math/bits"
	"math/rand/v2"
	"unsafe"
)

// QP is one end of a reliable connection.
type QP struct {
	Name QPName

	context   *cContext
	handle    uintptr
	maxInline int
	// The library follows addresses between these, which lie on the heap.
	works    []sendWR
	sges     []sge
	receives []recvWR
	queued   int
	refused  uintptr
}

// QPName is what the other end must know of a queue pair.
type QPName struct{ Number, FirstPacket uint32 }

// NewQP returns a queue pair with room for that much unfinished work.
func (d *Device) NewQP(cq *CQ, sends, receives int) (_ *QP, err error) {
	// No query says how much a device takes inline.
	for _, maxInline := range []uint32{256, 64, 0} {
		attr := qpInitAttr{
			sendCQ: cq.handle, recvCQ: cq.handle, sends: uint32(sends), receives: uint32(receives),
			sendSGEs: 1, recvSGEs: 1, maxInline: maxInline, kind: reliable,
		}
		var p unsafe.Pointer
		if p, err = createQP.create(d.domain, uintptr(unsafe.Pointer(&attr))); err != nil {
			continue
		}
		q := &QP{
			Name: QPName{(*cQP)(p).number, rand.Uint32N(1 << 24)}, context: d.context, handle: uintptr(p), maxInline: int(attr.maxInline),
			works: make([]sendWR, sends), sges: make([]sge, sends), receives: make([]recvWR, receives),
		}
		for i := 1; i < receives; i++ {
			q.receives[i-1].next = address(&q.receives[i])
		}
		return q, nil
	}
	return nil, err
}

// Path is the way to a peer's port, and how to use it.
type Path struct {
	Port, MTU int
	// Global sends from the GID at GIDIndex to PeerGID. RoCE always does.
	Global   bool
	GIDIndex int
	PeerGID  [16]byte
	PeerLID  uint16

	PKeyIndex, ServiceLevel, TrafficClass int
	// An unanswered packet is sent again after 4.096 µs << Timeout, Retries times.
	Timeout, Retries int
}

func (q *QP) modify(attr qpAttr, mask uintptr) error {
	return check(modifyQP.name, callInt(modifyQP.address, q.handle, uintptr(unsafe.Pointer(&attr)), setState|mask, 0, 0))
}

// Connect makes q ready to send to peer, which may be q itself.
func (q *QP) Connect(p Path, peer QPName) error {
	const rnrTimer, forEver = 12, 7 // wait 0.64 ms for a receive, and never give up
	err := q.modify(qpAttr{
		state: stateInit, pkeyIndex: uint16(p.PKeyIndex), port: uint8(p.Port), access: uint32(RemoteWrite | RemoteRead),
	}, setPKey|setPort|setAccess)
	if err != nil {
		return err
	}
	err = q.modify(qpAttr{
		state: stateReceive, mtu: uint32(mtu256 + bits.Len(uint(p.MTU/512))), peerQP: peer.Number, recvPSN: peer.FirstPacket,
		peerReads: 1, rnrTimer: rnrTimer, pathPort: uint8(p.Port), peerLID: p.PeerLID, serviceLevel: uint8(p.ServiceLevel),
		global: p.Global, peerGID: p.PeerGID, gidIndex: uint8(p.GIDIndex), hopLimit: 255, trafficClass: uint8(p.TrafficClass),
	}, setAddress|setMTU|setPeerQP|setRecvPSN|setPeerReads|setRNRTimer)
	if err != nil {
		return err
	}
	return q.modify(qpAttr{
		state: stateSend, timeout: uint8(p.Timeout), retries: uint8(p.Retries), rnrRetries: forEver, sendPSN: q.Name.FirstPacket, reads: 1,
	}, setTimeout|setRetries|setRNRRetry|setSendPSN|setReads)
}

// Work moves bytes between registered memory here and at the peer.
type Work struct {
	Op        Opcode
	ID        uint64
	Local     uintptr
	Bytes     int
	LocalKey  uint32
	Remote    uint64
	RemoteKey uint32
	Word      uint32 // for WriteAndTell
	OnGPU     bool   // Local is
}

// Add queues work for Post. A short write from host memory travels inside its request.
func (q *QP) Add(w Work) {
	i := q.queued
	q.sges[i] = sge{w.Local, uint32(w.Bytes), w.LocalKey}
	q.works[i] = sendWR{id: w.ID, sges: address(&q.sges[i]), sgeCount: 1, opcode: w.Op, immediate: w.Word, remote: w.Remote, remoteKey: w.RemoteKey}
	if w.Op != Read && !w.OnGPU && w.Bytes <= q.maxInline {
		q.works[i].flags = inline
	}
	if q.queued++; i > 0 {
		q.works[i-1].next = address(&q.works[i])
	}
}

// Post hands the queued work to the NIC. Only the last reports success, which
// speaks for all before it.
func (q *QP) Post() error {
	if q.queued == 0 {
		return nil
	}
	q.works[q.queued-1].flags |= signalled
	q.queued = 0
	return check("ibv_post_send", callInt(q.context.postSend, q.handle, uintptr(unsafe.Pointer(&q.works[0])), uintptr(unsafe.Pointer(&q.refused)), 0, 0))
}

// Expect makes room for n > 0 more of the peer's WriteAndTell.
func (q *QP) Expect(n int) error {
	first := &q.receives[len(q.receives)-n]
	return check("ibv_post_recv", callInt(q.context.postRecv, q.handle, uintptr(unsafe.Pointer(first)), uintptr(unsafe.Pointer(&q.refused)), 0, 0))
}

// Halt fails all unfinished work, and refuses the peer's from now on.
func (q *QP) Halt() error { return q.modify(qpAttr{state: stateError}, 0) }

// Close destroys q. Once it returns, q touches no memory.
func (q *QP) Close() error { return destroyQP.destroy(q.handle) }
