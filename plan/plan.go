// Package plan describes a collective as data, proves such descriptions right
// and prices them. It does no I/O.
//
// A buffer is cut into blocks, and each block into chunks. A [Plan] is one
// rank's loop body: a list of steps, each of which reads some operands and
// writes others. The loop runs once per chunk, so a plan does not depend on
// the element count; a [Shape] supplies that.
//
// Ranks meet only through messages. Each ordered pair of ranks has one queue
// of [Depth] messages. A step waits until every message it reads has arrived
// and every queue it writes has room, then does its work, then frees the
// former and publishes the latter.
package plan

// Depth is the number of messages that a link holds in each direction.
const Depth = 4

// Local is the Peer of an operand that lies in the rank's own buffers.
const Local = -1

// Buffer names one of a call's two buffers. In place they are the same memory,
// or the shorter is the rank's own block of the longer.
type Buffer uint8

// The buffers of a call.
const (
	NoBuffer Buffer = iota
	Input
	Output
)

// Operand is a chunk of a local buffer, or a message from or to a peer.
//
// A message whose other end is a [Lend] or [Land] step names that step's
// Buffer and Block. Where the peer has exposed that buffer, the operand is the
// peer's memory itself, and no message is sent.
type Operand struct {
	Peer   int
	Buffer Buffer
	Block  int
}

// Kind says what a step does.
type Kind uint8

// The kinds of step.
const (
	// Reduce combines its sources from left to right into every destination.
	Reduce Kind = iota
	// Copy writes its one source, in the element type, to every destination.
	Copy
	// Lend copies a chunk of Input to one peer, whose step is a Reduce or a
	// Copy. It is skipped if that peer can read Input, which it may then do at
	// any time during the call.
	Lend
	// Land copies a message from one peer, whose step is a Reduce or a Copy,
	// to Output. It is skipped if that peer can write Output, which it may then
	// do at any time during the call. No later step reads the chunk.
	Land
)

// Step is one fused pass over a chunk. It names a peer at most once among its
// sources and once among its destinations.
type Step struct {
	Kind       Kind
	Srcs, Dsts []Operand
	// Block is the block whose length the operands have. A step is skipped,
	// on both sides of each message, where the block has no such chunk.
	Block int
	// Lag pipelines the loop: in iteration i the step handles chunk i-Lag.
	Lag int
	// Wide counts the leading sources that are partial results, which travel
	// in the accumulator's type. The others have the element type.
	Wide int
	// Partial says that the destinations get a partial result. Otherwise a
	// Reduce step finishes the result: it averages and narrows.
	Partial bool
	// Joins says that the sources of a Reduce step are the finished results of
	// hosts. It combines and narrows them, but does not average or scale again.
	Joins bool
}

// Channel is a loop body. Channels of a plan own different blocks and never
// wait for each other: a CPU runs them one after another, and a GPU runs them
// side by side, each with queues of its own.
type Channel []Step

// Plan is one rank's share of a collective.
type Plan struct {
	// Name identifies the algorithm in logs. All ranks have the same Name,
	// Blocks, Hops and number of channels.
	Name   string
	Blocks int
	// Hops is the longest chain of messages that one chunk passes through.
	Hops     int
	Channels []Channel
}

// Shape lays a call's elements over a plan's blocks.
type Shape struct {
	Count    int // elements in the buffer
	BlockLen int // elements in a full block; the last blocks may be short or empty
	ChunkLen int // elements in a full chunk
	// Bounds, if set, gives unequal blocks: block b runs from Bounds[b] to
	// Bounds[b+1], and BlockLen is the length of the longest.
	Bounds []int
}

// NewShape cuts count elements into blocks that start at multiples of align
// elements, a power of two.
func NewShape(count, blocks, chunkLen, align int) Shape {
	blockLen := (count + blocks - 1) / blocks
	return Shape{Count: count, BlockLen: (blockLen + align - 1) &^ (align - 1), ChunkLen: chunkLen}
}

// Chunks returns the number of chunks in a full block.
func (s *Shape) Chunks() int { return (s.BlockLen + s.ChunkLen - 1) / s.ChunkLen }

// Offset returns the index of the first element of a chunk.
func (s *Shape) Offset(block, chunk int) int {
	if s.Bounds != nil {
		return s.Bounds[block] + chunk*s.ChunkLen
	}
	return block*s.BlockLen + chunk*s.ChunkLen
}

// Len returns the number of elements in a chunk, or 0 if there is no such chunk.
func (s *Shape) Len(block, chunk int) int {
	if chunk < 0 {
		return 0
	}
	return max(0, min(s.ChunkLen, min(s.Count, s.Offset(block+1, 0))-s.Offset(block, chunk)))
}

// MaxLag returns the number of iterations that the loop runs beyond the chunks.
func (c Channel) MaxLag() int {
	lag := 0
	for i := range c {
		lag = max(lag, c[i].Lag)
	}
	return lag
}
