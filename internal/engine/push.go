package engine

import "github.com/goccl/goccl/plan"

// golden spreads a call's number over its tag.
const golden = 0x9e3779b97f4a7c15

// pushPlan returns one end of a transfer through a NIC, which may both read the sender's buffer and
// write the receiver's. It would not do for mapped peers: each would leave the copy to the other.
func pushPlan(direction, peer int) *plan.Plan {
	if direction == outbound {
		p := plan.Send(peer)
		p.Channels[0][0].Dsts[0].Buffer = plan.Output
		return p
	}
	p := plan.Recv(peer)
	p.Channels[0][0] = plan.Spread(0, peer, plan.Fan{})
	return p
}
