package engine

import (
	"errors"

	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/transport"
)

// A call with partners starts by offering each its buffers, and ends once each
// has given them back. Offers are read only when a step needs them, so ranks
// with private buffers lose no time.

func (h *Host) offer() error {
	for _, p := range h.route.partners {
		offer, err := h.reserve(p, p.signals, transport.OfferBytes)
		if err != nil {
			return err
		}
		p.lent[plan.Input], p.lent[plan.Output], err = p.mapper.Offer(offer, h.own[plan.Input], h.own[plan.Output])
		if err == nil {
			err = p.signals.Commit(h.tag)
		}
		if err != nil {
			return &LinkError{p.Peer, err}
		}
	}
	h.pending = true
	return nil
}

func (h *Host) accept() error {
	h.pending = false
	for _, p := range h.route.partners {
		offer, err := h.peek(p, p.signals, transport.OfferBytes)
		if err != nil {
			return err
		}
		p.guard.Enter()
		if p.guard.Revoked() {
			return &LinkError{p.Peer, ErrRevoked}
		}
		src, dst, err := p.mapper.Accept(offer, len(h.own[plan.Input]))
		if err != nil {
			return &LinkError{p.Peer, err}
		}
		p.signals.Release()
		p.borrowed[plan.Input], p.borrowed[plan.Output] = src, dst
		if p.inside = src != nil || dst != nil; !p.inside {
			p.guard.Leave()
		}
	}
	return nil
}

func (h *Host) settle() error {
	if h.pending {
		if err := h.accept(); err != nil {
			return err
		}
	}
	for _, p := range h.route.partners {
		if !p.inside {
			continue
		}
		p.borrowed, p.inside = side{}, false
		p.guard.Leave()
		if _, err := h.reserve(p, p.signals, 1); err != nil {
			return err
		}
		if err := p.signals.Commit(h.tag); err != nil {
			return &LinkError{p.Peer, err}
		}
	}
	for _, p := range h.route.partners {
		if p.lent == [3]bool{} {
			continue
		}
		if _, err := h.peek(p, p.signals, 1); err != nil {
			return err
		}
		p.signals.Release()
		p.lent = [3]bool{}
		if err := p.mapper.Settle(); err != nil {
			return err
		}
	}
	return nil
}

// reclaim ends all loans after a failure.
func (h *Host) reclaim(failure error) error {
	for _, p := range h.route.partners {
		p.borrowed = side{}
		p.guard.Leave()
		p.guard.Revoke()
	}
	for _, p := range h.route.partners {
		if p.lent == [3]bool{} {
			continue
		}
		if err := p.mapper.Reclaim(h.own[plan.Output]); err != nil {
			failure = errors.Join(failure, err)
		}
	}
	return failure
}
