package gpu

import (
	"sync/atomic"
	"unsafe"

	"github.com/goccl/goccl/plan"
)

// The structures below mirror layout.cuh. Addresses are the device's.

// Args is a kernel's one parameter.
type Args struct {
	Src, Dst           uint64
	Count, BlockLen    uint64 // elements, as in plan.Shape
	Tag                uint64 // the call's signature; the low 56 bits are compared
	Rounds, FirstRound uint64 // a round is one chunk for each lane of a channel
	Programs           uint64 // one per channel, ProgramBytes apart
	Links              uint64 // Link[LinkCount][LinkLanes]
	Lanes              uint64 // LaneBytes of zeroed memory per lane
	Tally              uint64 // zeroed memory that starts with a uint32, the lanes of Counted launches that have ended
	Status             uint64
	// A view table has, per link, 1 + the distance from a buffer to the peer's
	// mapping of it, or 0. For a NIC it has 1 << plan.Buffer for each role in
	// which that may use the buffer. The table's address may be 0 too.
	SrcViews, DstViews uint64
	Bounds             uint64 // as in plan.Shape, or 0
	Pieces, PieceCount uint64 // for Pack and Unpack

	ChunkLen, Channels        uint32
	ProgramBytes, CachedBytes uint32 // CachedBytes is ProgramBytes if the code is copied to shared memory, else 0
	LinkCount, LinkLanes      uint32
	MaxOperands               uint32
	SlotBytes, LineBytes      uint32
	Flags, FinishedTarget     uint32
	Type, Op, Ranks           uint32
	Size, WideSize            uint32 // bytes in an element and in a partial result
	Scale                     float32
	OnlyStep                  uint32  // if not 0, run step OnlyStep-1 of FirstRound and no more
	Factor                    float64 // of a scaled sum, whose Op is kernels.Scaled
}

// Args.Flags.
const (
	Counted           = 1 << iota // each lane adds one to Tally
	Notify                        // the lane that reaches FinishedTarget writes it to Status.Done
	SrcPeerAccessible             // other GPUs of this process can use Src as it is
	DstPeerAccessible
	Expose    // offer the buffers to mapped partners
	NewCall   // advance each lane's count of calls
	Pack      // first copy the pieces into Src
	Unpack    // last copy the pieces out of Dst
	DrawTiles // nothing else is running the program, whose counters the warps may use
	// Numbered makes the count of calls part of the tag. A message that a
	// mistaken rank has left behind then matches no later call.
	Numbered
	NICLoans // lend the buffers to the NICs that can reach them
)

// Piece is a part of a small call in a fused one. It is copied from Src to Offset in
// Args.Src, and from Offset in Args.Dst to Dst. Either address may be 0, for no copy.
type Piece struct{ Src, Dst, Offset, Bytes uint64 }

// Partner is a link over which a channel lends or borrows. The masks have
// 1 << plan.Buffer for each of our buffers that the peer uses, and the reverse.
type Partner struct {
	Link           uint32
	Lends, Borrows uint16
}

// Transfer is a plan of one step, with the fields of Args that are its own. It
// has Lanes lanes, which Blocks thread blocks run in turn.
type Transfer struct {
	Src, Dst, Count, Tag      uint64 // the elements are bytes
	Program, Link, Views      uint64
	Rounds, ChunkLen, Flags   uint32
	Lanes, FirstBlock, Blocks uint32
}

// TransferArgs is the parameter of TransferKernel.
type TransferArgs struct {
	Args
	Table, Count uint64 // Table is 0 if Few holds the transfers
	Few          [8]Transfer
}

// PutArgs is the parameter of PutKernel.
type PutArgs struct {
	To, Count uint64
	Words     [500]uint64
}

// The kernels that reduce nothing.
const (
	TransferKernel = "transfer"  // runs many transfers side by side
	PutKernel      = "put_table" // writes its parameter to device memory
)

// SharedBytes returns the shared memory that a block needs.
func (a *Args) SharedBytes() int {
	const fixed, portAndSignal = 320, 32
	return int(fixed + a.MaxOperands*portAndSignal + a.LinkCount*LinkBytes + a.CachedBytes)
}

// Bytes returns a parameter's own memory.
func Bytes[P Args | TransferArgs | PutArgs](p *P) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p))
}

// Link is one lane's end of a link. The kernel owns the blank fields.
type Link struct {
	In, Out uint64 // our inbox, and the peer's
	_       [4]uint32
	// Payload bytes that the lane has taken from the peer and given to it.
	Read, Written uint64
	Rank          int32
	Flags         uint32
	_             uint32
	// Outbox is the distance, in OutboxUnit, from the bulk slots of Out to those that
	// a NIC sends from.
	Outbox int32
	_      [2]uint64
}

// OutboxUnit lets 32 bits span the addresses of a process.
const OutboxUnit = 1 << 16

// Link.Flags.
const (
	Mapped = 1 << iota // the two GPUs can reach each other's memory
	SameProcess
	SameDevice // and the same process
	NIC        // Out is a stand-in, whose relay follows each bulk message's Detour
)

// Sizes of the kernel's structures.
const (
	LinkBytes  = 80
	LaneBytes  = 32
	InboxBytes = 512
)

// Program heads a channel's code. Its steps, operands and partners follow.
type Program struct {
	Steps, Operands uint32
	Partners        uint32 // links over which the channel lends or borrows
	MaxLag          uint32
	// With every buffer exposed, only these steps remain; they are independent
	// and send nothing. MergedEnd is 0 if that is not so.
	MergedFirst, MergedEnd uint32
	_                      [2]uint32
}

// Step is a plan.Step. The kernel owns the blank field.
type Step struct {
	Kind uint16
	// In lines, the first step of a wave that receives checks the headers of so many operands.
	Heeded                              uint16
	Lag, FirstOperand, Srcs, Dsts, Wide uint32
	Partial, Joins                      uint8  // only bulk joins, and only floats of 16 bits
	Wave                                uint16 // the steps of its wave, from this one on
	_                                   uint32
}

// Operand is a plan.Operand whose peer is an index into Args.Links.
type Operand struct {
	Link             int32
	Block, StepBlock uint32
	Buffer, Outgoing uint8
	// With lines: the message's place among a round's on its link, in its direction.
	Ordinal, PerRound uint8
}

// Status lies in pinned host memory.
type Status struct {
	Abort atomic.Uint64 // written by the host
	_     [15]uint64
	Done  atomic.Uint64
	Fault atomic.Uint64 // a peer's rank above a byte that holds the fault
	// Aborted is set by a lane that gave up waiting, which is never the cause.
	Aborted atomic.Uint64
}

// Levels of Status.Abort.
const (
	Abort   = 1 // end every wait, but wait out peers that are using our buffers
	Abandon = 2 // end those waits too
)

// Faults.
const (
	Mismatch = 2 + iota
	Overlap  // two launches of one communicator ran at once
	Gone     // a lane waited for a rank that has left
)

// StatusBytes returns the size of a Status and of the bits that follow it.
func StatusBytes(ranks int) int { return int(unsafe.Sizeof(Status{})) + (ranks+63)/64*8 }

// MarkGone ends the kernels' waits for a rank. The status must have StatusBytes.
func (s *Status) MarkGone(rank int) {
	(*atomic.Uint64)(unsafe.Add(unsafe.Pointer(s), int(unsafe.Sizeof(*s))+rank/64*8)).Or(1 << (rank % 64))
}

// StatusAt views mem as a Status.
func StatusAt(mem []byte) *Status {
	return (*Status)(unsafe.Pointer(&mem[:unsafe.Sizeof(Status{})][0]))
}

// Inbox starts each lane's share of a link's memory. The peer writes it.
type Inbox struct {
	Credit  atomic.Uint64
	_       [15]uint64
	Headers [plan.Depth]Header

	// The rest passes between a kernel and the relay of a NIC link, in the stand-in.
	Detours [plan.Depth]Detour
	_       [9]uint64
	// Closed says that the lane has failed while a NIC may use its buffers.
	Closed atomic.Uint64
	// The peer's messages under TargetTag, which is written last, may land in this buffer.
	// Their own tags then come with all of LandedBits flipped.
	Target, TargetBytes, TargetTag atomic.Uint64
	_                              [3]uint64
	// Returned is the number of the last message whose source the NIC no longer needs.
	Returned atomic.Uint64
}

// AllReturned says that a link has ended, and its NICs will touch no buffer again.
const AllReturned = ^uint64(0)

// LandedBits are those of a Header.Tag that hold the signature.
const LandedBits = ^uint64(0xff)

// Detour is written before its message's Tag.
type Detour struct {
	Source atomic.Uint64 // where the payload lies
	Aim    atomic.Uint64 // 1 + its offset in the peer's output, or 0
}

// Header announces message number n, counted from 1, in slot n % plan.Depth.
// Each word lies above the low byte of n. In bulk, Tag is written after the
// payload; with lines, both go ahead of it.
type Header struct {
	Tag    atomic.Uint64 // the signature
	Length atomic.Uint64 // bytes on the wire, and LinesBit
}

// LinesBit marks a message that lies in the lines of its slot.
const LinesBit = 1 << 32

// LineFlag returns the high half of every word of a message in lines.
func LineFlag(number uint32) uint32 { return number | 1<<31 }

// Geometry is the layout of one direction of a link: per lane an Inbox,
// plan.Depth slots of lines, and plan.Depth bulk slots.
type Geometry struct {
	Lanes     int
	LineBytes int // half of it is payload
	SlotBytes int
}

// LaneStride returns the distance between lanes.
func (g Geometry) LaneStride() int { return InboxBytes + plan.Depth*(g.LineBytes+g.SlotBytes) }

// Bytes returns the size of one direction.
func (g Geometry) Bytes() int { return g.Lanes * g.LaneStride() }

// Slot returns where in one direction's memory a lane's message lies, and its room.
func (g Geometry) Slot(lane int, number uint32, lines bool) (offset, room int) {
	offset, slot := lane*g.LaneStride()+InboxBytes, int(number%plan.Depth)
	if lines {
		return offset + slot*g.LineBytes, g.LineBytes
	}
	return offset + plan.Depth*g.LineBytes + slot*g.SlotBytes, g.SlotBytes
}

// Inbox views a lane's Inbox in one direction's memory.
func (g Geometry) Inbox(mem []byte, lane int) *Inbox {
	return (*Inbox)(unsafe.Pointer(&mem[lane*g.LaneStride():][:InboxBytes][0]))
}

// Gates are semaphores in pinned host memory on which a stream waits, in place
// of a kernel that spins. The low half of each is 1 while it is open; a set
// high half holds it open for good.
type Gates [2 * plan.Depth]atomic.Uint64

// Indexes into Gates, to which a message's number modulo plan.Depth is added.
const (
	GateFull  = 0          // the peer's message has arrived
	GateEmpty = plan.Depth // the peer has room for ours
)

// GateBytes is the size of Gates.
const GateBytes = 2 * plan.Depth * 8

// GatesAt views mem as Gates.
func GatesAt(mem []byte) *Gates { return (*Gates)(unsafe.Pointer(&mem[:GateBytes][0])) }

// DoneOffset is where Done lies in a Status.
const DoneOffset = 128

// AnyRunning reports whether a copy of Args.Lanes shows a kernel at work.
func AnyRunning(lanes []byte) bool {
	for at := 0; at < len(lanes); at += LaneBytes {
		if lanes[at] != 0 {
			return true
		}
	}
	return false
}
