package comm

import (
	"context"
	"encoding/binary"
	"errors"

	"github.com/goccl/goccl/internal/engine"
	"github.com/goccl/goccl/internal/planner"
	"github.com/goccl/goccl/kernels"
)

// leg is a transfer of bytes, of which one or two serve a Send or a Recv.
//
// The first message on the link always bears the signature, so that ends that
// disagree find out at once. If there is nothing to send, or the ends begin by
// exchanging offers, that message is a token of one byte.
type leg struct {
	engine.Call
	lanes int
	token bool
}

// legCache keeps the legs of recent transfers.
type legCache [16]struct {
	sig  signature
	legs [2]leg // the token and the body
}

func (cache *legCache) of(p *planner.Planner, sig *signature, toSelf bool) []leg {
	entry := &cache[int(sig.place())%len(cache)]
	if entry.sig != *sig {
		entry.sig = *sig
		for i, bytes := range [...]int{1, max(1, sig.bytes())} {
			choice := p.Transfer(bytes, 1)
			call := engine.Call{Tag: tagOf(sig, &choice), Type: kernels.Uint8, Op: Sum, Shape: choice.Shape, Expose: choice.Expose}
			entry.legs[i] = leg{call, choice.Lanes, i == 0}
		}
	}
	first, end := 1, 2
	if sig.Count == 0 {
		end = 1
	}
	if !toSelf && (sig.Count == 0 || entry.legs[1].Expose) {
		first = 0
	}
	return entry.legs[first:end]
}

// A summons asks a rank to connect to the sender for transfers: a byte for the
// memory, and the sender's rank. Questions about the history are longer, and pleas longer still.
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
	if len(question) > questionBytes {
		return c.answerPlea(question)
	}
	if len(question) != summonsBytes {
		return c.history.answer(question)
	}
	peer, device := int(binary.LittleEndian.Uint32(question[1:])), question[0] != 0
	if peer >= c.size || peer == c.rank {
		return nil
	}
	ready := c.host.ready
	if device {
		c.gpu.opening.Lock()
		ready = c.gpu.ready
		c.gpu.opening.Unlock()
	}
	go func() {
		select {
		case <-c.engines.Life.Done():
		case <-ready:
			if !device {
				c.host.engine.Summoned(peer)
			} else if engine, err := c.gpu.open(); err == nil {
				engine.Summoned(peer)
			} else if !errors.Is(err, errNoEngine) {
				_ = c.fail(context.Background(), err) // the next call returns it
			}
		}
	}()
	return nil
}
