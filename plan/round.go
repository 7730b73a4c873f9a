package plan

// roundOperands bounds the operands that a runner holds at once.
const roundOperands = 512

// FitsOneRound reports whether a rank may take each chunk through all its
// steps, in order of Lag, before it frees any message. That needs room for all
// of a chunk's messages on every link.
func (p *Plan) FitsOneRound() bool {
	type queue struct {
		peer int
		out  bool
	}
	for _, channel := range p.Channels {
		messages, operands, deepest := map[queue]int{}, 0, 0
		for i := range channel {
			channel[i].eachOperand(func(o Operand, out, _ bool) {
				if operands++; o.Peer != Local {
					messages[queue{o.Peer, out}]++
					deepest = max(deepest, messages[queue{o.Peer, out}])
				}
			})
		}
		if deepest > Depth || operands > roundOperands {
			return false
		}
	}
	return true
}
