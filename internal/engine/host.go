package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/goccl/goccl/kernels"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/transport"
)

// Host runs plans over host memory.
type Host struct {
	*Rank
	peers map[hostKey]*hostPeer

	// The call in hand.
	ctx     context.Context
	route   *HostRoute
	tag     uint64
	own     side
	stream  bool
	pending bool // the partners' offers have yet to be read
	never   bool
	pass    kernels.Pass
}

type hostKey struct{ peer, slotBytes int }

// side holds a rank's buffers by plan.Buffer, or nil for those out of reach.
type side [3][]byte

type hostPeer struct {
	Traffic
	link   transport.Link
	stream transport.Stream // or nil
	// These are set for a transport.Mapper.
	mapper  transport.Mapper
	signals transport.Queue
	guard   transport.Guard

	// In the call in hand: which of our buffers the peer uses, and the reverse.
	lent     [3]bool
	borrowed side
	inside   bool
}

// HostRoute is a plan bound to links.
type HostRoute struct {
	channels []hostChannel
	peers    []*hostPeer
	partners []*hostPeer // mappers that the plan lends to or borrows from
	streams  []*hostPeer
	// Operands of the widest step.
	operands, srcs, dsts [][]byte // the last two are halves of the first
}

type hostChannel struct {
	steps  []hostStep
	maxLag int
}

type hostStep struct {
	kind       plan.Kind
	partial    bool
	streams    bool  // a copy between our memory and one socket
	skip       *bool // the peer does the work, on a buffer that we have lent it
	block, lag int
	wide       int
	srcs, dsts []hostOperand
}

type hostOperand struct {
	peer   *hostPeer // nil if local
	buffer *[]byte   // an element of a side; the operand is a message while that is nil
	block  int
}

// NewHost returns an engine without links.
func NewHost(r *Rank) *Host { return &Host{Rank: r, peers: map[hostKey]*hostPeer{}} }

// Route connects what a plan needs. Its peers must do the same.
func (h *Host) Route(ctx context.Context, p *plan.Plan, slotBytes int) (*HostRoute, error) {
	ranks := p.Peers()
	missing := slices.DeleteFunc(slices.Clone(ranks), func(peer int) bool { return h.peers[hostKey{peer, slotBytes}] != nil })
	made, err := connectAll(ctx, missing, func(ctx context.Context, peer int) (*hostPeer, error) {
		return h.connect(ctx, peer, slotBytes)
	})
	for _, peer := range made {
		if peer != nil {
			h.peers[hostKey{peer.Peer, slotBytes}] = peer
		}
	}
	if err != nil {
		return nil, err
	}
	r := new(HostRoute)
	for _, rank := range ranks {
		peer := h.peers[hostKey{rank, slotBytes}]
		if r.peers = append(r.peers, peer); peer.stream != nil {
			r.streams = append(r.streams, peer)
		}
	}
	for _, rank := range partners(slices.Concat(p.Channels...)) {
		if peer := h.peers[hostKey{rank, slotBytes}]; peer.mapper != nil {
			r.partners = append(r.partners, peer)
		}
	}
	srcs, dsts := 0, 0
	for _, channel := range p.Channels {
		bound := hostChannel{maxLag: channel.MaxLag()}
		for _, s := range channel {
			bound.steps = append(bound.steps, h.bind(s, slotBytes))
			srcs, dsts = max(srcs, len(s.Srcs)), max(dsts, len(s.Dsts))
		}
		r.channels = append(r.channels, bound)
	}
	r.operands = make([][]byte, srcs+dsts)
	r.srcs, r.dsts = r.operands[:srcs], r.operands[srcs:]
	return r, nil
}

func (h *Host) connect(ctx context.Context, rank, slotBytes int) (*hostPeer, error) {
	link, kind, err := h.Chooser.Host(ctx, h.Pair(rank, fmt.Sprint("host/", slotBytes)), slotBytes)
	if err != nil {
		return nil, err
	}
	peer := &hostPeer{Traffic: Traffic{Peer: rank, Transport: kind}, link: link}
	peer.stream, _ = link.(transport.Stream)
	if mapper, ok := link.(transport.Mapper); ok {
		peer.mapper, peer.signals, peer.guard = mapper, mapper.Signals(), mapper.Guard()
	}
	return peer, nil
}

func (h *Host) bind(s plan.Step, slotBytes int) hostStep {
	operands := func(list []plan.Operand) (bound []hostOperand) {
		for _, o := range list {
			b := hostOperand{buffer: &h.own[o.Buffer], block: o.Block}
			if o.Peer != plan.Local {
				b.peer = h.peers[hostKey{o.Peer, slotBytes}]
				b.buffer = &b.peer.borrowed[o.Buffer]
			}
			bound = append(bound, b)
		}
		return bound
	}
	step := hostStep{
		kind: s.Kind, partial: s.Partial, block: s.Block, lag: s.Lag, wide: s.Wide,
		srcs: operands(s.Srcs), dsts: operands(s.Dsts), skip: &h.never,
	}
	from, to := step.srcs[0].peer, step.dsts[0].peer
	switch s.Kind {
	case plan.Lend:
		step.skip = &to.lent[plan.Input]
	case plan.Land:
		step.skip = &from.lent[plan.Output]
	}
	step.streams = s.Kind != plan.Reduce && len(s.Dsts) == 1 && (from == nil) != (to == nil) && cmp.Or(from, to).stream != nil
	return step
}

// Traffic describes every link.
func (h *Host) Traffic() []Traffic {
	var all []Traffic
	for _, peer := range h.peers {
		all = append(all, peer.Traffic)
	}
	return all
}

// Close releases the links.
func (h *Host) Close() error {
	var err error
	for _, peer := range h.peers {
		err = errors.Join(err, peer.link.Close())
	}
	clear(h.peers)
	return err
}
