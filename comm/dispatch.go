package comm

import (
	"context"
	"fmt"
	"slices"
)

// batch is calls that have been vetted. It is kept from call to call for its memory.
type batch struct {
	calls     []Call
	sigs      []signature
	parts     [3]Buffer
	footprint footprint
	// A series is collectives that were queued one by one, and so no group.
	series bool
}

func (b *batch) forget() {
	clear(b.calls)
	b.calls, b.sigs, b.series = b.calls[:0], b.sigs[:0], false
}

// do does one blocking call.
func (c *Comm) do(ctx context.Context, k *Call) error {
	if c == nil || c.size == 0 {
		return errNilComm
	}
	var sig signature
	if err := c.vet(k, &sig); err != nil {
		return err
	}
	if sig.Device || sig.Kind == kindSend || sig.Kind == kindAllToAllV {
		return c.group(ctx, []Call{*k}, nil)
	}
	if err := c.acquire(ctx); err != nil {
		return err
	}
	c.tally.count(k, &sig)
	err := c.host.collective(ctx, k, &sig)
	if err != nil {
		err = c.fail(ctx, err)
	}
	c.release()
	return err
}

// group blocks if q is nil, and otherwise queues the calls on its CUDA stream.
func (c *Comm) group(ctx context.Context, calls []Call, q *Queue) error {
	if err := c.acquire(ctx); err != nil {
		return err
	}
	defer c.release()
	b := &c.batch
	defer b.forget()
	if err := c.vetGroup(b, calls); err != nil || len(calls) == 0 {
		return err
	}
	switch {
	case b.sigs[0].Device:
		return c.runOnDevice(ctx, b, q)
	case q != nil:
		return refuse("a CUDA stream takes device memory, and these calls are in host memory; see Comm.Queue")
	}
	c.countBatch(b)
	if err := c.run(ctx, &c.host, b); err != nil {
		return c.fail(ctx, err)
	}
	return nil
}

// vetGroup fills an empty batch.
func (c *Comm) vetGroup(b *batch, calls []Call) error {
	b.calls, b.sigs = append(b.calls, calls...), slices.Grow(b.sigs, len(calls))[:len(calls)]
	for i := range b.calls {
		err := c.vet(&b.calls[i], &b.sigs[i])
		if err == nil && b.sigs[i].Device != b.sigs[0].Device {
			err = refuse("a group's calls are all in host memory, or all in device memory")
		}
		if err != nil && len(calls) > 1 {
			return fmt.Errorf("%w (call %d of the group)", err, i)
		} else if err != nil {
			return err
		}
	}
	if err := c.pairOwnTransfers(b); err != nil {
		return err
	}
	return b.footprint.check(b.calls, c.rank)
}

// pairOwnTransfers turns each Send to this rank, and its Recv, into one Recv
// that has both buffers.
func (c *Comm) pairOwnTransfers(b *batch) error {
	recv := 0
	own := func(k *Call, kind callKind) bool { return k.kind == kind && k.rank == c.rank }
	for i := range b.calls {
		send := &b.calls[i]
		if !own(send, kindSend) {
			continue
		}
		for recv < len(b.calls) && !own(&b.calls[recv], kindRecv) {
			recv++
		}
		switch {
		case recv == len(b.calls):
			return refuse(fmt.Sprintf("Send: peer %d is this rank, and the group has no Recv for it", c.rank))
		case b.sigs[recv] != b.sigs[i]:
			return refuse(fmt.Sprintf("Recv: dst does not match the rank's %v to itself", b.sigs[i]))
		case overlap(&b.calls[recv].dst, &send.src, 0):
			return refuse("Recv: dst overlaps the src that the rank sends to itself")
		}
		b.calls[recv].src, recv = send.src, recv+1
	}
	if slices.ContainsFunc(b.calls[recv:], func(k Call) bool { return own(&k, kindRecv) }) {
		return refuse(fmt.Sprintf("Recv: peer %d is this rank, and the group has no Send for it", c.rank))
	}
	return nil
}

// side is host or device memory's way to do the parts of a batch.
type side interface {
	// transfer adds a transfer to those that flush does together. It has both
	// buffers if the peer is this rank.
	transfer(peer int, dst, src *Buffer, sig *signature)
	flush(ctx context.Context) error
	// collectives does one or more of a batch's calls from at on, and returns how many.
	collectives(ctx context.Context, b *batch, at int) (int, error)
	// fused does calls as one, packed into scratch.
	fused(ctx context.Context, calls []Call, sig *signature) error
	fusionBytes() int
}

func (c *Comm) run(ctx context.Context, s side, b *batch) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	// Ranks have different transfers, so these must not part collectives that can go as one.
	kept := 0
	for i := range b.calls {
		switch k := &b.calls[i]; {
		case k.kind == kindRecv || k.kind == kindSend && k.rank != c.rank:
			s.transfer(k.rank, &k.dst, &k.src, &b.sigs[i])
		case k.kind != kindSend:
			if kept < i {
				b.calls[kept], b.sigs[kept] = *k, b.sigs[i]
			}
			kept++
		}
	}
	err := s.flush(ctx)
	clear(b.calls[kept:])
	b.calls, b.sigs = b.calls[:kept], b.sigs[:kept]
	for i := 0; i < len(b.calls) && err == nil; {
		k, sig, n := &b.calls[i], &b.sigs[i], 1
		if k.kind == kindAllToAllV {
			err = c.exchange(ctx, s, k, sig)
		} else {
			if !b.series {
				n = c.fuse(b.sigs[i:], s.fusionBytes())
			}
			if n > 1 {
				err = s.fused(ctx, b.calls[i:i+n], sig)
			} else {
				n, err = s.collectives(ctx, b, i)
			}
		}
		i += n
	}
	return err
}

// exchange does AllToAllV as a transfer each way with every rank.
func (c *Comm) exchange(ctx context.Context, s side, k *Call, sig *signature) error {
	seq, err := c.begin(ctx, sig)
	if err != nil {
		return err
	}
	c.unchecked.Store(seq)
	// On the stack they would escape through the interface.
	dst, src, none := &c.batch.parts[0], &c.batch.parts[1], &c.batch.parts[2]
	defer clear(c.batch.parts[:])
	dstAt, srcAt := 0, 0
	for peer := range c.size {
		*dst, *src = k.dst.Range(dstAt, dstAt+k.counts[peer]), k.src.Range(srcAt, srcAt+k.srcCounts[peer])
		dstAt, srcAt = dstAt+dst.count, srcAt+src.count
		if sig.Count = int64(dst.count); peer == c.rank {
			s.transfer(peer, dst, src, sig)
			continue
		}
		s.transfer(peer, dst, none, sig)
		sig.Count = int64(src.count)
		s.transfer(peer, none, src, sig)
	}
	return s.flush(ctx)
}
