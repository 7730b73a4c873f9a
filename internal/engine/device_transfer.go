package engine

import (
	"cmp"
	"context"
	"slices"

	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
)

// DeviceTransfer is a Transfer of bytes, with its buffers.
type DeviceTransfer struct {
	Transfer
	Lanes    int
	Dst, Src Memory
	// After is how many collectives the rank has begun.
	After uint64

	line *deviceLine
	call DeviceCall
	// Where a gated transfer starts among the rounds of its line.
	firstRound int
}

type deviceTransfers struct {
	duplexes duplexes[deviceLink]
	set      *linkSet
	lines    map[int]*[2]deviceLine // by peer and direction

	active []*deviceLine
	relays []*deviceLink
	table  []gpu.Transfer
	args   gpu.TransferArgs
	aside  *sideStream
	stalls deviceStalls
}

// deviceLine is the route of one link, or of copies within the rank.
type deviceLine struct {
	DeviceRoute
	// turn orders the lines so that both ends of a link give it the same place.
	turn int
	// A NIC knows buffers by their tags, so those of its line are numbered.
	numbered bool
	count    uint64
	// In the launch in hand.
	lanes, firstBlock, blocks, rounds int
}

func (d *Device) allowTransfers() (err error) {
	t := &d.transfers
	if t.set, err = d.newLinkSet(d.Transfers, 2*(d.Size-1)); err != nil {
		return err
	}
	t.lines = map[int]*[2]deviceLine{}
	t.duplexes.init(d.Rank, true, func(ctx context.Context, peer, _ int, topic string) (*deviceLink, error) {
		return d.dial(ctx, t.set, peer, topic)
	})
	d.onClose(func() error { return closeAll(t.duplexes.close()) })
	return nil
}

// Summoned connects to a peer that has a transfer to make. Any goroutine may call it.
func (d *Device) Summoned(peer int) { d.transfers.duplexes.start(peer, false) }

// ConnectTransfers makes the links for transfers with every peer.
func (d *Device) ConnectTransfers(ctx context.Context) error {
	list := make([]DeviceTransfer, d.Size)
	for peer := range list {
		list[peer].Peer = peer
	}
	return d.connectTransfers(ctx, list)
}

func (d *Device) connectTransfers(ctx context.Context, list []DeviceTransfer) error {
	t := &d.transfers
	for i := range list {
		if peer := list[i].Peer; peer != d.Self && t.lines[peer] == nil {
			t.duplexes.start(peer, true)
		}
	}
	for i := range list {
		x := &list[i]
		if t.lines[x.Peer] == nil {
			lines, err := d.newLines(ctx, x.Peer)
			if err != nil {
				return err
			}
			t.lines[x.Peer] = lines
		}
		x.line = &t.lines[x.Peer][x.direction()]
	}
	return nil
}

func (d *Device) newLines(ctx context.Context, peer int) (_ *[2]deviceLine, err error) {
	set, lines := d.transfers.set, new([2]deviceLine)
	plans, links := []*plan.Plan{plan.Alone("Copy"), plan.Alone("Copy")}, [2]*deviceLink{}
	if peer != d.Self {
		plans = []*plan.Plan{inbound: plan.Recv(peer), outbound: plan.Send(peer)}
		if links, err = d.transfers.duplexes.await(ctx, peer); err != nil {
			return nil, err
		}
	}
	distances := []int{inbound: d.Self - peer, outbound: peer - d.Self}
	for direction, link := range links {
		line := &lines[direction]
		line.turn = 2*((distances[direction]+d.Size)%d.Size) + 1 - direction
		line.plan, line.set, line.width = plans[direction], set, d.Transfers.Lanes
		if link != nil {
			if line.numbered = link.Flags&gpu.NIC != 0; line.numbered {
				line.plan = pushPlan(direction, peer)
			}
			if err := d.enrol(set, link); err != nil {
				return nil, err
			}
			line.links, line.firstRow, line.rows = map[int]*deviceLink{peer: link}, link.index, 1
			line.width = d.Fallback.lanes(d.Transfers, hostCopies(link.Transport))
		}
		if err := d.assemble(&line.DeviceRoute, false); err != nil {
			return nil, err
		}
	}
	return lines, nil
}

// Transfer adds transfers to the series, as one launch in which none waits for
// another, except for an earlier one with the same peer and direction.
func (d *Device) Transfer(ctx context.Context, list []DeviceTransfer) error {
	if err := d.connectTransfers(ctx, list); err != nil {
		return err
	}
	t := &d.transfers
	slices.SortStableFunc(list, func(a, b DeviceTransfer) int { return cmp.Compare(a.line.turn, b.line.turn) })
	t.active, t.relays = t.active[:0], t.relays[:0]
	lanes := 0
	for i := range list {
		x := &list[i]
		if i == 0 || x.line != list[i-1].line {
			x.line.lanes, x.line.rounds = 0, 0
			t.active, t.relays = append(t.active, x.line), append(t.relays, x.line.relays...)
		}
		x.Lanes = d.fit(&x.line.DeviceRoute, x.Lanes)
		x.call = d.Prepare(&x.line.DeviceRoute, x.Call, x.Lanes, false)
		// The next transfer starts at the first gate again, which takes a round to reopen.
		x.firstRound, x.line.rounds = x.line.rounds, x.line.rounds+int(x.call.args.Rounds)+1
		x.line.lanes, lanes = max(x.line.lanes, x.Lanes), max(lanes, x.Lanes)
		if err := d.bind(ctx, &d.args, &x.call, &x.Dst, &x.Src); err != nil {
			return err
		}
		x.call.args = d.args
	}
	if d.capturing && len(t.relays) > 0 {
		return errRelayed
	}
	for i := range list {
		if x := &list[i]; x.line.numbered {
			x.line.count++
			x.call.args.Tag += x.line.count * golden
		}
	}
	if d.Gated {
		return d.counted(ctx, 1, lanes, t.relays, true, func(_, target uint32) error {
			d.noteTransfers(list, target)
			return d.launchGatedTransfers(list)
		})
	}
	blocks := d.dealBlocks()
	if err := d.tabulate(list); err != nil {
		return err
	}
	return d.counted(ctx, blocks, lanes, t.relays, true, func(flags, target uint32) error {
		d.noteTransfers(list, target)
		t.args.Flags, t.args.FinishedTarget = flags, target
		return d.launch(d.GPU.functions[gpu.TransferKernel], blocks, gpu.Threads, &t.args.Args, gpu.Bytes(&t.args))
	})
}

// dealBlocks shares the rank's thread blocks among the active lines. If there
// are more lines than blocks, sends and receives still never share one.
func (d *Device) dealBlocks() (blocks int) {
	active := d.transfers.active
	if len(active) > d.Lanes {
		for _, line := range active {
			line.firstBlock, line.blocks = line.turn%max(1, d.Lanes&^1), 1
		}
		return d.Lanes
	}
	slices.SortFunc(active, func(a, b *deviceLine) int { return cmp.Compare(a.lanes, b.lanes) })
	for i, line := range active {
		line.firstBlock, line.blocks = blocks, min(line.lanes, (d.Lanes-blocks)/(len(active)-i))
		blocks += line.blocks
	}
	return blocks
}

func (d *Device) tabulate(list []DeviceTransfer) (err error) {
	t := &d.transfers
	t.table = t.table[:0]
	t.args.Args = list[0].call.args
	t.args.LinkCount, t.args.Table, t.args.Count = 1, 0, uint64(len(list))
	for i := range list {
		x, a := &list[i], &list[i].call.args
		t.args.CachedBytes = max(t.args.CachedBytes, a.CachedBytes)
		t.table = append(t.table, gpu.Transfer{
			Src: a.Src, Dst: a.Dst, Count: a.Count, Tag: a.Tag, Program: a.Programs, Link: a.Links * uint64(a.LinkCount),
			Views: a.SrcViews | a.DstViews, Rounds: uint32(a.Rounds), ChunkLen: a.ChunkLen, Flags: a.Flags,
			Lanes: uint32(x.Lanes), FirstBlock: uint32(x.line.firstBlock), Blocks: uint32(x.line.blocks),
		})
	}
	if copy(t.args.Few[:], t.table) < len(t.table) {
		t.args.Table, err = d.table(hostmem.As[uint64](hostmem.AsBytes(t.table)))
	}
	return err
}
