package comm

import (
	"fmt"
	"sync/atomic"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/devmem"
)

// A Registration is a promise that a buffer stays allocated until Deregister.
type Registration struct {
	span     atomic.Pointer[devmem.Span]
	zeroCopy bool
}

// Register lets other processes map b, device memory that someone else
// allocated, and NICs with GPUDirect RDMA reach it, so that calls on any part of
// it need no staging. It is local: ranks need not call it together, and peers
// and NICs take the memory up on first use. The registration serves every
// communicator of the process, and outlasts Close.
//
// That works for memory from cuMemAlloc or cudaMalloc, of which peers map the
// whole allocation, and for virtual memory within one mapping that can be
// exported as a file descriptor. Any other buffer is accepted, and staged. So is
// all memory between processes that share a GPU without MPS.
func Register(c *Comm, b Buffer) (*Registration, error) {
	if err := c.checkAlloc(0); err != nil {
		return nil, err
	}
	if !b.valid() {
		return nil, refuse("Register: the buffer " + b.whyInvalid())
	}
	r := new(Registration)
	if !b.OnDevice() || b.count == 0 {
		return r, nil
	}
	info, err := cuda.PointerInfo(cuda.Ptr(b.address))
	if err != nil {
		return nil, fmt.Errorf("%w: the buffer: %w", ErrArgument, err)
	}
	if err := c.checkAllocation("the buffer", &b, &info); err != nil {
		return nil, err
	}
	if r.zeroCopy = devmem.Find(info.Base) != nil; r.zeroCopy {
		return r, nil
	}
	device, err := cuda.Open(info.Ordinal)
	if err != nil {
		return nil, fmt.Errorf("goccl: Register: %w", err)
	}
	span, err := devmem.Register(device, &info, cuda.Ptr(b.address), b.size())
	if err != nil {
		return nil, fmt.Errorf("goccl: Register: %w", err)
	}
	r.span.Store(span)
	r.zeroCopy = span != nil
	return r, nil
}

// ZeroCopy reports whether the buffer is device memory that other processes can map.
func (r *Registration) ZeroCopy() bool { return r != nil && r.zeroCopy }

// Deregister ends the registration, after which the memory may be freed. No
// call, queued call or graph may be using it. Calling it again does nothing.
//
// It waits until the peers have unmapped the memory, but no longer than a
// second for one that is frozen or whose driver first waits for a kernel. Such
// a peer never touches the memory again, and unmaps it as soon as it can.
func (r *Registration) Deregister() error {
	if r == nil {
		return nil
	}
	if span := r.span.Swap(nil); span != nil {
		if err := span.Close(); err != nil {
			return fmt.Errorf("goccl: Deregister: %w", err)
		}
	}
	return nil
}
