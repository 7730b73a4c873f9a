package engine

import (
	"errors"

	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/transport"
)

// A call with partners starts by offering each its buffers, and ends once each
// has given them back. Offers are read only when a step needs them, so ranks
// with private buffers lose no time.

func (r *HostRoute) offer() error {
	for ; r.offered < len(r.partners); r.offered++ {
		p := &r.partners[r.offered]
		if !p.offers {
			continue
		}
		offer, err := r.reserve(p.hostPeer, p.signals, transport.OfferBytes)
		if err != nil {
			return err
		}
		p.lent[plan.Input], p.lent[plan.Output], err = p.mapper.Offer(offer, r.lendable(p, plan.Input), r.lendable(p, plan.Output))
		if err == nil {
			err = p.signals.Commit(r.tag)
		}
		if err != nil {
			return &LinkError{p.Peer, err}
		}
	}
	return nil
}

func (r *HostRoute) lendable(p *hostPartner, b plan.Buffer) []byte {
	if !p.lends[b] || len(r.own[b]) == 0 {
		return nil
	}
	return r.own[b]
}

func (r *HostRoute) accept() error {
	for ; r.accepted < len(r.partners); r.accepted++ {
		p := &r.partners[r.accepted]
		if !p.accepts {
			continue
		}
		offer, err := r.peek(p.hostPeer, p.signals, transport.OfferBytes)
		if err != nil {
			return err
		}
		p.guard.Enter()
		if p.guard.Revoked() {
			return &LinkError{p.Peer, ErrRevoked}
		}
		src, dst, err := p.mapper.Accept(offer)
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

func (r *HostRoute) settle() error {
	if err := r.accept(); err != nil {
		return err
	}
	for _, p := range r.partners {
		if !p.inside {
			continue
		}
		if _, err := r.reserve(p.hostPeer, p.signals, 1); err != nil {
			return err
		}
		p.borrowed, p.inside = side{}, false
		p.guard.Leave()
		if err := p.signals.Commit(r.tag); err != nil {
			return &LinkError{p.Peer, err}
		}
	}
	for _, p := range r.partners {
		if p.lent == [3]bool{} {
			continue
		}
		if _, err := r.peek(p.hostPeer, p.signals, 1); err != nil {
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

// revoke tells the partners of a failure.
func (r *HostRoute) revoke() {
	for _, p := range r.partners {
		p.borrowed = side{}
		p.guard.Leave()
		p.guard.Revoke()
	}
}

// reclaim ends all loans after a failure.
func (r *HostRoute) reclaim(failure error) error {
	r.revoke()
	for _, p := range r.streams {
		if p.nic != nil {
			p.nic.Withdraw()
		}
	}
	for _, p := range r.partners {
		if p.lent == [3]bool{} {
			continue
		}
		if err := p.mapper.Reclaim(r.own[plan.Output]); err != nil {
			failure = errors.Join(failure, err)
		}
	}
	return failure
}
