package verbs

import "unsafe"

// This file restates the part of infiniband/verbs.h that the package uses, so
// that building needs no headers. TestHeader compares the two: a comment gives
// the C name of what it follows.

// A symbol is a library function. Its address stays zero if the library lacks it.
type symbol struct {
	name    string
	address uintptr
}

var symbols []*symbol

func declare(name string) *symbol {
	symbols = append(symbols, &symbol{name: name})
	return symbols[len(symbols)-1]
}

var (
	getDeviceList  = declare("ibv_get_device_list")
	freeDeviceList = declare("ibv_free_device_list")
	getDeviceName  = declare("ibv_get_device_name")
	openDevice     = declare("ibv_open_device")
	closeDevice    = declare("ibv_close_device")
	queryPort      = declare("ibv_query_port")
	queryGIDTable  = declare("_ibv_query_gid_table")
	allocPD        = declare("ibv_alloc_pd")
	deallocPD      = declare("ibv_dealloc_pd")
	regMR          = declare("ibv_reg_mr")
	deregMR        = declare("ibv_dereg_mr")
	createChannel  = declare("ibv_create_comp_channel")
	destroyChannel = declare("ibv_destroy_comp_channel")
	createCQ       = declare("ibv_create_cq")
	destroyCQ      = declare("ibv_destroy_cq")
	getCQEvent     = declare("ibv_get_cq_event")
	ackCQEvents    = declare("ibv_ack_cq_events")
	createQP       = declare("ibv_create_qp")
	modifyQP       = declare("ibv_modify_qp")
	destroyQP      = declare("ibv_destroy_qp")
	statusText     = declare("ibv_wc_status_str")
	// This alone may be missing.
	regDMABuf = declare("ibv_reg_dmabuf_mr")
)

// Access says what a NIC may do to registered memory, besides reading it to send.
type Access uintptr

// The kinds of access. RemoteWrite needs LocalWrite.
const (
	LocalWrite  Access = 1 // IBV_ACCESS_LOCAL_WRITE
	RemoteWrite Access = 2 // IBV_ACCESS_REMOTE_WRITE
	RemoteRead  Access = 4 // IBV_ACCESS_REMOTE_READ
)

// Opcode is a kind of work.
type Opcode uint32

// The kinds of work. WriteAndTell also completes a receive at the peer.
const (
	Write        Opcode = 0 // IBV_WR_RDMA_WRITE
	WriteAndTell Opcode = 1 // IBV_WR_RDMA_WRITE_WITH_IMM
	Read         Opcode = 4 // IBV_WR_RDMA_READ
)

// GIDType is the protocol that an address belongs to.
type GIDType uint32

// The protocols.
const (
	InfiniBand GIDType = 0 // IBV_GID_TYPE_IB
	RoCEv1     GIDType = 1 // IBV_GID_TYPE_ROCE_V1
	RoCEv2     GIDType = 2 // IBV_GID_TYPE_ROCE_V2
)

const (
	portActive  = 4   // IBV_PORT_ACTIVE
	grhRequired = 1   // IBV_QPF_GRH_REQUIRED
	mtu256      = 1   // IBV_MTU_256
	reliable    = 2   // IBV_QPT_RC
	signalled   = 2   // IBV_SEND_SIGNALED
	inline      = 8   // IBV_SEND_INLINE
	received    = 128 // IBV_WC_RECV

	stateInit    = 1 // IBV_QPS_INIT
	stateReceive = 2 // IBV_QPS_RTR
	stateSend    = 3 // IBV_QPS_RTS
	stateError   = 6 // IBV_QPS_ERR

	setState     = 1 << 0  // IBV_QP_STATE
	setAccess    = 1 << 3  // IBV_QP_ACCESS_FLAGS
	setPKey      = 1 << 4  // IBV_QP_PKEY_INDEX
	setPort      = 1 << 5  // IBV_QP_PORT
	setAddress   = 1 << 7  // IBV_QP_AV
	setMTU       = 1 << 8  // IBV_QP_PATH_MTU
	setTimeout   = 1 << 9  // IBV_QP_TIMEOUT
	setRetries   = 1 << 10 // IBV_QP_RETRY_CNT
	setRNRRetry  = 1 << 11 // IBV_QP_RNR_RETRY
	setRecvPSN   = 1 << 12 // IBV_QP_RQ_PSN
	setReads     = 1 << 13 // IBV_QP_MAX_QP_RD_ATOMIC
	setRNRTimer  = 1 << 15 // IBV_QP_MIN_RNR_TIMER
	setSendPSN   = 1 << 16 // IBV_QP_SQ_PSN
	setPeerReads = 1 << 17 // IBV_QP_MAX_DEST_RD_ATOMIC
	setPeerQP    = 1 << 20 // IBV_QP_DEST_QPN
)

// The library allocates these, so only their starts are declared.

type cContext struct { // ibv_context...
	_        [12]uintptr
	pollCQ   uintptr // ops.poll_cq
	notifyCQ uintptr // ops.req_notify_cq
	_        [12]uintptr
	postSend uintptr // ops.post_send
	postRecv uintptr // ops.post_recv
}

type cMR struct { // ibv_mr...
	_    [9]uint32
	lkey uint32 // lkey
	rkey uint32 // rkey
}

type cChannel struct { // ibv_comp_channel...
	_  uintptr
	fd int32 // fd
}

type cQP struct { // ibv_qp...
	_      [13]uint32
	number uint32 // qp_num
}

// portAttr is what the exported ibv_query_port fills in, with room for newer fields.
type portAttr struct { // ibv_port_attr...
	state     uint32 // state
	_         uint32
	activeMTU uint32 // active_mtu
	_         [11]uint16
	lid       uint16 // lid
	_         [11]byte
	flags     uint8 // flags
	_         [80]byte
}

// GID is one of a port's addresses.
type GID struct { // ibv_gid_entry
	Raw   [16]byte // gid
	Index uint32   // gid_index
	Port  uint32   // port_num
	Type  GIDType  // gid_type
	_     uint32
}

type qpInitAttr struct { // ibv_qp_init_attr
	_         uintptr
	sendCQ    uintptr // send_cq
	recvCQ    uintptr // recv_cq
	_         uintptr
	sends     uint32 // cap.max_send_wr
	receives  uint32 // cap.max_recv_wr
	sendSGEs  uint32 // cap.max_send_sge
	recvSGEs  uint32 // cap.max_recv_sge
	maxInline uint32 // cap.max_inline_data
	kind      uint32 // qp_type
	_         [2]uint32
}

type qpAttr struct { // ibv_qp_attr
	state        uint32 // qp_state
	_            uint32
	mtu          uint32 // path_mtu
	_            [2]uint32
	recvPSN      uint32 // rq_psn
	sendPSN      uint32 // sq_psn
	peerQP       uint32 // dest_qp_num
	access       uint32 // qp_access_flags
	_            [5]uint32
	peerGID      [16]byte // ah_attr.grh.dgid
	_            uint32
	gidIndex     uint8 // ah_attr.grh.sgid_index
	hopLimit     uint8 // ah_attr.grh.hop_limit
	trafficClass uint8 // ah_attr.grh.traffic_class
	_            uint8
	peerLID      uint16 // ah_attr.dlid
	serviceLevel uint8  // ah_attr.sl
	_            [2]uint8
	global       bool  // ah_attr.is_global
	pathPort     uint8 // ah_attr.port_num
	_            [33]uint8
	pkeyIndex    uint16 // pkey_index
	_            [4]uint8
	reads        uint8 // max_rd_atomic
	peerReads    uint8 // max_dest_rd_atomic
	rnrTimer     uint8 // min_rnr_timer
	port         uint8 // port_num
	timeout      uint8 // timeout
	retries      uint8 // retry_cnt
	rnrRetries   uint8 // rnr_retry
	_            [11]uint8
}

type sge struct { // ibv_sge
	address uintptr // addr
	length  uint32  // length
	key     uint32  // lkey
}

type sendWR struct { // ibv_send_wr
	id        uint64  // wr_id
	next      uintptr // next
	sges      uintptr // sg_list
	sgeCount  int32   // num_sge
	opcode    Opcode  // opcode
	flags     uint32  // send_flags
	immediate uint32  // imm_data
	remote    uint64  // wr.rdma.remote_addr
	remoteKey uint32  // wr.rdma.rkey
	_         [19]uint32
}

type recvWR struct { // ibv_recv_wr
	_    uint64
	next uintptr // next
	_    [2]uint64
}

// Completion reports on a piece of work. If it failed, only ID and QP are valid.
type Completion struct { // ibv_wc
	ID     uint64 // wr_id
	status uint32 // status
	opcode uint32 // opcode
	_      [2]uint32
	Word   uint32 // imm_data
	QP     uint32 // qp_num
	_      [4]uint32
}

// address is for memory that does not move: the library's, or the Go heap.
func address[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }
