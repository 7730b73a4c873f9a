// Package shm links ranks on one host through shared host memory. Kernels use
// it too, once it is pinned.
package shm

import (
	"context"
	"errors"

	"github.com/goccl/goccl/internal/config"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/transport"
	"github.com/goccl/goccl/transport/internal/slots"
)

// Transport implements transport.Transport.
type Transport struct{}

// Kind implements transport.Transport.
func (Transport) Kind() config.Transports { return config.SHM }

func connect(ctx context.Context, p *transport.Pair, inboxBytes int, node hostmem.Node) (conn *transport.FileConn, in, out []byte, err error) {
	if !p.SameHost {
		return nil, nil, nil, transport.NotApplicable("the ranks are on different hosts")
	}
	if conn, err = p.Unix(ctx); err != nil {
		return nil, nil, nil, err
	}
	if in, out, err = conn.SwapMemory(ctx, inboxBytes, node); err != nil {
		conn.Close()
	}
	return conn, in, out, err
}

type hostLink struct {
	slots.Link
	conn    *transport.FileConn
	in, out []byte
	lender
	borrower
}

// Host implements transport.Transport.
func (Transport) Host(ctx context.Context, p *transport.Pair, slotBytes int) (transport.Link, error) {
	conn, in, out, err := connect(ctx, p, slots.InboxBytes(slotBytes), hostmem.FirstTouch)
	if err != nil {
		return nil, err
	}
	return &hostLink{
		Link: slots.NewLink(in, out, slotBytes, p.Leads()), conn: conn, in: in, out: out,
		sent: map[*hostmem.Region]bool{}, mapped: map[uint64][]byte{},
	}, nil
}

func (l *hostLink) Close() error {
	err := errors.Join(l.conn.Close(), hostmem.Unmap(l.in), hostmem.Unmap(l.out))
	for _, mapping := range l.mapped {
		err = errors.Join(err, hostmem.Unmap(mapping))
	}
	return err
}

// Device implements transport.Transport.
func (Transport) Device(ctx context.Context, p *transport.Pair, spec *transport.DeviceSpec) (*transport.DeviceLink, error) {
	conn, in, out, err := connect(ctx, p, spec.PinnedBytes(), spec.Node)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	link := new(transport.DeviceLink)
	if err := link.PinInboxes(spec, in, out); err != nil {
		return nil, errors.Join(err, link.Close())
	}
	return link, nil
}
