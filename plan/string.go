package plan

import (
	"fmt"
	"strings"
)

func (b Buffer) String() string { return nameOf(b, "buffer", "none", "in", "out") }

func (k Kind) String() string { return nameOf(k, "kind", "reduce", "copy", "lend", "land") }

func nameOf[T ~uint8](value T, what string, names ...string) string {
	if int(value) < len(names) {
		return names[value]
	}
	return fmt.Sprintf("%s(%d)", what, uint8(value))
}

// String gives "in[2]" for block 2 of the rank's input, "r1" for a message from
// or to rank 1, and "r1.out[2]" for one that rank 1 lands in block 2.
func (o Operand) String() string {
	switch {
	case o.Peer == Local:
		return fmt.Sprintf("%v[%d]", o.Buffer, o.Block)
	case o.Buffer == NoBuffer:
		return fmt.Sprintf("r%d", o.Peer)
	}
	return fmt.Sprintf("r%d.%v[%d]", o.Peer, o.Buffer, o.Block)
}

// String gives the step on one line. A star marks a partial result.
func (s Step) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "lag %d block %d %v", s.Lag, s.Block, s.Kind)
	if s.Joins {
		b.WriteString(" hosts")
	}
	write := func(o Operand, wide bool) {
		b.WriteString(" " + o.String())
		if wide {
			b.WriteByte('*')
		}
	}
	for i, src := range s.Srcs {
		write(src, i < s.Wide)
	}
	b.WriteString(" ->")
	for _, dst := range s.Dsts {
		write(dst, s.Partial)
	}
	return b.String()
}

// String lists the steps of each channel, numbered as in [Verify]'s errors.
func (p *Plan) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "%s: blocks %d, hops %d\n", p.Name, p.Blocks, p.Hops)
	for c, channel := range p.Channels {
		fmt.Fprintf(&b, "channel %d\n", c)
		for i, step := range channel {
			fmt.Fprintf(&b, "%4d: %v\n", i, step)
		}
	}
	return b.String()
}
