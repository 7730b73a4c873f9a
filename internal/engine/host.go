package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/goccl/goccl/kernels"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/transport"
)

// Host runs plans over host memory.
type Host struct {
	*Rank
	peers     map[hostKey]*hostPeer
	transfers hostTransfers
}

type hostKey struct{ peer, slotBytes int }

// side holds a rank's buffers by plan.Buffer, or nil for those out of reach.
type side [3][]byte

type hostPeer struct {
	Peer   int
	meter  *meter
	link   transport.Queue
	whole  spare            // the link as it would be handed on
	stream transport.Stream // or nil
	holder transport.Holder // or nil
	nic    transport.Direct // or nil
	// These are set for a transport.Mapper.
	mapper  transport.Mapper
	signals transport.Queue
	guard   transport.Guard
	stores  stores

	// In the call in hand: which of our buffers the peer uses, and the reverse.
	lent     [3]bool
	borrowed side
	inside   bool
}

// HostRoute is a plan bound to links. It runs one call at a time.
type HostRoute struct {
	*Rank
	channels []hostChannel
	mappers  []hostPartner
	streams  []*hostPeer
	landers  []transport.Direct // whose peers' NICs may write our output
	// Operands of the widest step.
	operands, srcs, dsts [][]byte       // the last two are halves of the first
	transfers            *hostTransfers // set if it serves Send and Recv, whose peers may leave at any time
	never                bool
	opening              int // steps, or noOpening

	// The call in hand.
	ctx      context.Context
	tag      uint64
	own      side
	partners []hostPartner // mappers, or none
	stream   bool
	pass     kernels.Pass
	// With polling, a wait and the end of a round return errBlocked, and the call can be resumed.
	polling bool
	// followed leaves the final flush to the next call, which comes at once.
	followed bool
	progress
}

type hostPartner struct {
	*hostPeer
	lends [3]bool
	// Offers go only the ways in which the plan could use a loan.
	offers, accepts bool
}

// progress is how far a call has come.
type progress struct {
	offered, accepted    int // partners
	channel, round, step int
}

type hostChannel struct {
	steps  []hostStep
	maxLag int
}

type hostStep struct {
	kind       plan.Kind
	partial    bool
	reducer    uint8 // index into a call's reducers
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
	aimed  bool // a message for the peer's output, which its NIC may write
}

// NewHost returns an engine without links. Any goroutine may call transferSlot,
// which gives the slot size of the links for transfers.
func NewHost(r *Rank, transferSlot func() int) *Host {
	h := &Host{Rank: r, peers: map[hostKey]*hostPeer{}}
	h.transfers.duplexes.init(r, false, func(ctx context.Context, peer, direction int, topic string) (*hostPeer, error) {
		return h.connect(ctx, peer, "host/"+topic, transferSlot(), direction)
	})
	return h
}

// Route connects what a plan needs. Its peers must do the same.
func (h *Host) Route(ctx context.Context, p *plan.Plan, slotBytes int) (*HostRoute, error) {
	ranks := p.Peers()
	missing := slices.DeleteFunc(slices.Clone(ranks), func(peer int) bool { return h.peers[hostKey{peer, slotBytes}] != nil })
	made, err := h.connectAll(ctx, missing, func(ctx context.Context, peer int) (*hostPeer, error) {
		return h.connect(ctx, peer, fmt.Sprint("host/", slotBytes), slotBytes, forCollectives)
	})
	for _, peer := range made {
		if peer != nil {
			h.peers[hostKey{peer.Peer, slotBytes}] = peer
		}
	}
	if err != nil {
		return nil, err
	}
	return h.newRoute(p, func(rank int) *hostPeer { return h.peers[hostKey{rank, slotBytes}] }), nil
}

func (h *Host) newRoute(p *plan.Plan, peer func(rank int) *hostPeer) *HostRoute {
	r := &HostRoute{Rank: h.Rank, opening: opening(p)}
	for _, rank := range p.Peers() {
		if peer(rank).stream != nil {
			r.streams = append(r.streams, peer(rank))
		}
		if peer(rank).nic != nil { // it reaches the buffers of one call at a time
			r.opening = noOpening
		}
	}
	for _, partner := range partners(slices.Concat(p.Channels...)) {
		if peer(partner.peer).mapper != nil {
			r.mappers = append(r.mappers, hostPartner{peer(partner.peer), partner.lends, partner.lends != [3]bool{}, partner.borrows != [3]bool{}})
		} else if nic := peer(partner.peer).nic; nic != nil && partner.lends[plan.Output] {
			r.landers = append(r.landers, nic)
		}
	}
	srcs, dsts := 0, 0
	for _, channel := range p.Channels {
		bound := hostChannel{maxLag: channel.MaxLag()}
		for _, s := range channel {
			bound.steps = append(bound.steps, r.bind(s, peer))
			srcs, dsts = max(srcs, len(s.Srcs)), max(dsts, len(s.Dsts))
		}
		r.channels = append(r.channels, bound)
	}
	r.operands = make([][]byte, srcs+dsts)
	r.srcs, r.dsts = r.operands[:srcs], r.operands[srcs:]
	return r
}

func (h *Host) connect(ctx context.Context, rank int, topic string, slotBytes, role int) (_ *hostPeer, err error) {
	pair, use := h.Pair(rank, topic), linkUse{h.JobRank(rank), slotBytes, role}
	var found spare
	if h.Name != "" {
		found, err = h.inherit(ctx, *pair, use)
	}
	if err == nil && found.link == nil {
		found.linkUse, found.name = use, h.Name+topic
		found.link, found.kind, err = h.Chooser.Host(ctx, pair, slotBytes)
	}
	if err != nil {
		return nil, err
	}
	link := found.link
	peer := &hostPeer{Peer: rank, meter: h.meters.add(&meter{peer: rank, transport: found.kind}), link: link, whole: found}
	peer.stream, _ = link.(transport.Stream)
	peer.holder, _ = link.(transport.Holder)
	peer.nic, _ = link.(transport.Direct)
	if mapper, ok := link.(transport.Mapper); ok {
		peer.mapper, peer.signals, peer.guard = mapper, mapper.Signals(), mapper.Guard()
	}
	return peer, nil
}

func (r *HostRoute) bind(s plan.Step, peer func(int) *hostPeer) hostStep {
	operands := func(list []plan.Operand) (bound []hostOperand) {
		for _, o := range list {
			b := hostOperand{buffer: &r.own[o.Buffer], block: o.Block}
			if o.Peer != plan.Local {
				b.peer = peer(o.Peer)
				b.buffer = &b.peer.borrowed[o.Buffer]
				b.aimed = o.Buffer == plan.Output && b.peer.nic != nil
			}
			bound = append(bound, b)
		}
		return bound
	}
	step := hostStep{
		kind: s.Kind, partial: s.Partial, reducer: uint8(word(s.Joins)), block: s.Block, lag: s.Lag, wide: s.Wide,
		srcs: operands(s.Srcs), dsts: operands(s.Dsts), skip: &r.never,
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
func (h *Host) Traffic() []Traffic { return h.Metered(false) }

// Close releases the links. If no call has failed, they may be kept as spares.
func (h *Host) Close(keep bool) error {
	var err error
	for _, peer := range slices.AppendSeq(h.transfers.duplexes.close(), maps.Values(h.peers)) {
		// A NIC knows buffers by their calls' tags, which recur in the next communicator.
		if keep && peer.nic == nil {
			h.Spares.put(peer.whole)
		} else {
			err = errors.Join(err, peer.whole.link.Close())
		}
	}
	clear(h.peers)
	return err
}
