// Package p2p links ranks that can use each other's memory directly: host
// memory within a process, and device memory through peer access or CUDA IPC.
package p2p

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/internal/slots"
)

// Transport implements transport.Transport.
type Transport struct {
	inlineProbe bool
	logger      *slog.Logger // may be nil
}

// New returns the transport for a rank. The zero value has the default settings and no log.
func New(cfg *config.Config, log *slog.Logger) Transport { return Transport{cfg.InlineProbe, log} }

// Kind implements transport.Transport.
func (Transport) Kind() config.Transports { return config.P2P }

// end is what one rank shows the other. It is on the Go heap, so it lives as
// long as either needs it, and the race detector sees how they synchronise.
type end struct {
	inbox []byte
	// The peer reads an offer's buffers before it ends the loan.
	src, dst []byte
}

// waiting holds ends by name while a link is being made.
var (
	waitingMu sync.Mutex
	waiting   = map[string]*end{}
)

type hostLink struct {
	slots.Link
	ours, theirs *end
}

// Host implements transport.Transport.
func (Transport) Host(ctx context.Context, p *transport.Pair, slotBytes int) (transport.Link, error) {
	if !p.SameHost {
		return nil, transport.NotApplicable("the ranks are on different hosts")
	}
	if !p.SameProcess {
		return nil, transport.NotApplicable("it carries host memory only within a process")
	}
	const align = 128
	inbox := make([]byte, slots.InboxBytes(slotBytes)+align)
	ours, name := &end{inbox: inbox[-hostmem.Address(inbox)%align:]}, rand.Text()
	setWaiting(name, ours)
	defer setWaiting(name, nil)

	theirName, err := p.Swap(ctx, name)
	if err != nil {
		return nil, err
	}
	waitingMu.Lock()
	theirs := waiting[theirName]
	waitingMu.Unlock()
	if theirs == nil {
		return nil, errors.New("the peer is not in this process")
	}
	// Our end stays listed until the peer has it.
	if _, err := p.Swap(ctx, true); err != nil {
		return nil, err
	}
	return &hostLink{slots.NewLink(ours.inbox, theirs.inbox, slotBytes, p.Leads()), ours, theirs}, nil
}

func setWaiting(name string, e *end) {
	waitingMu.Lock()
	defer waitingMu.Unlock()
	if waiting[name] = e; e == nil {
		delete(waiting, name)
	}
}

func (l *hostLink) Offer(offer, src, dst []byte) (srcLent, dstLent bool, err error) {
	// Without a loan we do not wait for the peer, who must then not look.
	if offer[0] = 0; src != nil || dst != nil {
		offer[0], l.ours.src, l.ours.dst = 1, src, dst
	}
	return src != nil, dst != nil, nil
}

func (l *hostLink) Accept(offer []byte) (src, dst []byte, err error) {
	if offer[0] == 0 {
		return nil, nil, nil
	}
	return l.theirs.src, l.theirs.dst, nil
}

func (l *hostLink) Settle() error {
	l.ours.src, l.ours.dst = nil, nil
	return nil
}

// Reclaim can wait: a goroutine of our own process is never frozen apart from
// us, and it looks at the guard between chunks.
func (l *hostLink) Reclaim([]byte) error {
	for !l.PeerLeaves(time.Second) {
		continue
	}
	return l.Settle()
}

func (*hostLink) Close() error { return nil }
