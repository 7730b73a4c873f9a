package plan

// Collective is a kind of call.
//
// A [Shape] describes the longer of its buffers. A buffer that holds just one
// rank's part is block 0, with the length of the step's Block.
type Collective uint8

// The collectives.
const (
	AllReduce Collective = iota
	Broadcast            // the root's Input to every Output
	ReduceTo             // into the root's Output
	// In these, block r is rank r's part.
	AllGather
	ReduceScatter
	AllToAll
	Gather
	Scatter

	Collectives // their number
)

var collectiveNames = [Collectives]string{
	"AllReduce", "Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllToAll", "Gather", "Scatter",
}

func (c Collective) String() string { return collectiveNames[c] }

// Rooted reports whether the collective has a root.
func (c Collective) Rooted() bool {
	return c == Broadcast || c == ReduceTo || c == Gather || c == Scatter
}

// Reduces reports whether the collective does arithmetic.
func (c Collective) Reduces() bool { return c == AllReduce || c == ReduceTo || c == ReduceScatter }

// Parted reports whether the collective has one block for each rank.
func (c Collective) Parted() bool { return c >= AllGather }

// Send returns the plan that lends all of Input to a peer.
func Send(peer int) *Plan {
	step := Step{Kind: Lend, Srcs: []Operand{{Local, Input, 0}}, Dsts: []Operand{{Peer: peer}}}
	return &Plan{Name: "Send", Blocks: 1, Hops: 1, Channels: []Channel{{step}}}
}

// Recv returns the other end of [Send].
func Recv(peer int) *Plan {
	step := Step{Kind: Copy, Srcs: []Operand{{peer, Input, 0}}, Dsts: []Operand{{Local, Output, 0}}}
	return &Plan{Name: "Send", Blocks: 1, Hops: 1, Channels: []Channel{{step}}}
}
