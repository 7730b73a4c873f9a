package scope

import (
	"context"
	"encoding/binary"
	"errors"
	"slices"
)

// Gather is [control.Plane.Gather], except that a rank which fails in it must Abort.
//
// The blocks go up a binomial tree, each after its length, and the whole comes
// back down: 2 log2(ranks) rounds, and two messages for each rank.
func (s *Scope) Gather(ctx context.Context, topic string, mine []byte) ([][]byte, error) {
	if s.root() {
		return s.during(ctx, func(ctx context.Context) ([][]byte, error) { return s.hub.plane.Gather(ctx, topic, mine) }, s.healthy)
	}
	topic = "gather/" + topic
	held := append(binary.LittleEndian.AppendUint32(nil, uint32(len(mine))), mine...)
	var children []int
	for span := 1; s.rank&span == 0 && s.rank+span < len(s.members); span *= 2 {
		blocks, err := s.Recv(ctx, s.rank+span, topic)
		if err != nil {
			return nil, err
		}
		held, children = append(held, blocks...), append(children, s.rank+span)
	}
	if parent := s.rank & (s.rank - 1); s.rank > 0 {
		err := s.Send(ctx, parent, topic, held)
		if err == nil {
			held, err = s.Recv(ctx, parent, topic)
		}
		if err != nil {
			return nil, err
		}
	}
	for _, child := range slices.Backward(children) {
		if err := s.Send(ctx, child, topic, held); err != nil {
			return nil, err
		}
	}
	return cut(held, len(s.members))
}

func cut(joined []byte, count int) (blocks [][]byte, _ error) {
	for len(joined) >= 4 {
		n := int(binary.LittleEndian.Uint32(joined))
		if n > len(joined)-4 {
			break
		}
		blocks, joined = append(blocks, joined[4:4+n:4+n]), joined[4+n:]
	}
	if len(joined) > 0 || len(blocks) != count {
		return nil, errors.New("a gather came back malformed")
	}
	return blocks, nil
}
