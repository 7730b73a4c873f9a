package comm

import (
	"context"
	"encoding/binary"

	"github.com/goccl/goccl/internal/engine"
	"github.com/goccl/goccl/internal/planner"
	"github.com/goccl/goccl/kernels"
)

// eachLeg calls add for the one or two transfers of bytes that serve a Send or a Recv.
//
// The first message on the link always bears the signature, so that ends that
// disagree find out at once. If there is nothing to send, or the ends begin by
// exchanging offers, that message is a token of one byte.
func (c *Comm) eachLeg(p *planner.Planner, peer int, src Buffer, sig *signature, add func(t engine.Transfer, lanes int, token bool)) {
	leg := func(choice planner.Choice, token bool) {
		call := engine.Call{Tag: sig.hash(), Type: kernels.Uint8, Op: Sum, Shape: choice.Shape, Expose: choice.Expose}
		add(engine.Transfer{Peer: peer, Send: src.Type() != 0, Call: call}, choice.Lanes, token)
	}
	bytes := int(sig.Count) * sig.Type.Size()
	body := p.Transfer(max(1, bytes), 1)
	if peer != c.rank && (bytes == 0 || body.Expose) {
		leg(p.Transfer(1, 1), true)
	}
	if bytes > 0 {
		leg(body, false)
	}
}

// A summons asks a rank to connect to the sender for transfers: a byte for the
// memory, and the sender's rank. Questions about the history are longer.
const summonsBytes = 5

func (c *Comm) summon(ctx context.Context, peer int, device bool) error {
	summons := []byte{0}
	if device {
		summons[0] = 1
	}
	_, err := c.plane.Ask(ctx, peer, binary.LittleEndian.AppendUint32(summons, uint32(c.rank)))
	return err
}

// answer serves the control plane, which may call it before joining has ended.
func (c *Comm) answer(question []byte) []byte {
	if len(question) != summonsBytes {
		return c.history.answer(question)
	}
	peer, device := int(binary.LittleEndian.Uint32(question[1:])), question[0] != 0
	if peer >= c.size || peer == c.rank {
		return nil
	}
	ready := c.host.ready
	if device {
		ready = c.gpu.ready
	}
	go func() {
		select {
		case <-c.engines.Life.Done():
		case <-ready:
			if device {
				c.gpu.engine.Load().Summoned(peer)
			} else {
				c.host.engine.Summoned(peer)
			}
		}
	}()
	return nil
}
