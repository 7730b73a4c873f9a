package engine

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/plan"
	"github.com/goccl/goccl/transport"
)

// cachedProgramBytes is the longest code that a block copies to shared memory.
const cachedProgramBytes = 8 << 10

// linkSet is the links of one geometry, with the table that kernels read.
type linkSet struct {
	spec  transport.DeviceSpec
	table cuda.Ptr
	links []*deviceLink       // in the table's order
	byID  map[int]*deviceLink // for collectives
}

type deviceLink struct {
	*transport.DeviceLink
	Traffic
	index int
	// Messages of the gated call in hand.
	sent, received int
}

// DeviceRoute is a plan bound to links, and its code on the GPU.
type DeviceRoute struct {
	plan  *plan.Plan
	links map[int]*deviceLink // by peer
	// The rows of the link table that its kernels see.
	set            *linkSet
	firstRow, rows int
	// width is the lanes that all its links have, on every rank.
	width int
	// capturable is agreed among the ranks that use the route.
	capturable bool
	// The fields that no call changes, for each protocol.
	bulk, lines gpu.Args
	relays      []*deviceLink // links that the host relays
	// Mapped partners on another GPU or in another process, and partners' NICs that can reach the GPU.
	importers, nics []*deviceLink
	views           views
}

// Barrier meets all ranks on the host, and reports whether any raised the flag.
type Barrier func(ctx context.Context, flag bool) (bool, error)

// Route connects what a plan needs. All ranks must do so together, and meet on
// the host at barrier. The geometry's plans have at most maxPeers peers in all.
func (d *Device) Route(ctx context.Context, p *plan.Plan, g gpu.Geometry, maxPeers int, barrier Barrier) (*DeviceRoute, error) {
	// Allocating and pinning may wait for kernels. So first every rank has
	// launched its earlier calls, and none launches this one until all are done.
	if _, err := barrier(ctx, false); err != nil {
		return nil, err
	}
	if err := d.Settle(ctx); err != nil {
		return nil, err
	}
	set, err := d.linkSet(g, maxPeers)
	if err != nil {
		return nil, err
	}
	if err := d.connect(ctx, set, p.Peers()); err != nil {
		return nil, err
	}
	r := &DeviceRoute{plan: p, set: set, links: set.byID, rows: len(set.links)}
	if err := d.assemble(r, p.FitsOneRound()); err != nil {
		return nil, err
	}
	if err := d.agreeOnWidth(ctx, r, barrier); err != nil {
		return nil, err
	}
	relayed, err := barrier(ctx, len(r.relays) > 0)
	r.capturable = !relayed
	return r, err
}

func (d *Device) linkSet(g gpu.Geometry, maxPeers int) (set *linkSet, err error) {
	if d.sets[g] == nil {
		if set, err = d.newLinkSet(g, maxPeers); err != nil {
			return nil, err
		}
		d.sets[g] = set
	}
	return d.sets[g], nil
}

func (d *Device) newLinkSet(g gpu.Geometry, maxLinks int) (*linkSet, error) {
	table, err := d.Reserve(max(1, maxLinks) * g.Lanes * gpu.LinkBytes)
	if err != nil {
		return nil, err
	}
	arena := d.Heap.NewArena(d.GPU.Device, g.Bytes(), maxLinks)
	d.onClose(arena.Close)
	return &linkSet{table: table, byID: map[int]*deviceLink{}, spec: transport.DeviceSpec{
		Device: d.GPU.Device, Stream: d.setUp, Geometry: g, Arena: arena, Gated: d.Gated, Busy: d.busy, Node: d.Node, Distant: d.Distant,
		Broken: func(peer int, err error) { d.Broken(&LinkError{peer, err}) }, Dial: d.Fallback.dial, Transfer: d.GPU.functions[gpu.TransferKernel],
	}}, nil
}

func (d *Device) dial(ctx context.Context, set *linkSet, peer int, topic string) (*deviceLink, error) {
	link, kind, err := d.Chooser.Device(ctx, d.Pair(peer, "device/"+topic), &set.spec)
	if err != nil {
		return nil, err
	}
	return &deviceLink{DeviceLink: link, Peer: peer, Transport: kind}, nil
}

// closeAll closes links side by side, since a relay lingers for its peer.
func closeAll(links []*deviceLink) error {
	var group errgroup.Group
	for _, link := range links {
		group.Go(link.Close)
	}
	return group.Wait()
}

func (d *Device) connect(ctx context.Context, set *linkSet, peers []int) error {
	peers = slices.DeleteFunc(peers, func(peer int) bool { return set.byID[peer] != nil })
	made, err := d.connectAll(ctx, peers, func(ctx context.Context, peer int) (*deviceLink, error) {
		return d.dial(ctx, set, peer, fmt.Sprint(set.spec.Geometry))
	})
	made = slices.DeleteFunc(made, func(l *deviceLink) bool { return l == nil })
	d.onClose(func() error { return closeAll(made) })
	for _, link := range made {
		if err == nil {
			set.byID[link.Peer], err = link, d.enrol(set, link)
		}
	}
	return err
}

// enrol adds a link to the table, in which queued kernels use only earlier rows.
func (d *Device) enrol(set *linkSet, link *deviceLink) error {
	g := set.spec.Geometry
	link.index = len(set.links)
	set.links = append(set.links, link)
	if d.Gated {
		d.adoptGates(link.Gates, link.Peer)
	}
	row := make([]gpu.Link, g.Lanes)
	for lane := range row {
		offset := cuda.Ptr(lane * g.LaneStride())
		row[lane] = gpu.Link{In: uint64(link.In + offset), Out: uint64(link.Out + offset), Rank: int32(link.Peer), Flags: link.Flags, Outbox: link.Outbox}
	}
	if err := d.GPU.Write(set.row(link.index), hostmem.AsBytes(row), d.setUp); err != nil {
		return err
	}
	d.meters.add(&meter{peer: link.Peer, transport: link.Transport, owner: d, rows: set.row(link.index), lanes: g.Lanes})
	return nil
}

func (set *linkSet) row(index int) cuda.Ptr {
	return set.table + cuda.Ptr(index*set.spec.Geometry.Lanes*gpu.LinkBytes)
}

// Imports reports whether how a buffer is exposed depends on its allocation.
func (d *Device) Imports() bool { return d.imports }

func (r *DeviceRoute) row(peer int) int { return r.links[peer].index - r.firstRow }

// install uploads the route's code for one protocol, and returns its arguments.
func (d *Device) install(r *DeviceRoute, lines bool) (gpu.Args, error) {
	code, stride, widest := encode(r.plan, r.row, lines)
	programs, err := d.upload(code)
	if err != nil {
		return gpu.Args{}, err
	}
	g := r.set.spec.Geometry
	args := gpu.Args{
		Programs: uint64(programs), ProgramBytes: uint32(stride), Channels: uint32(len(r.plan.Channels)), MaxOperands: uint32(widest),
		Links: uint64(r.set.row(r.firstRow)), LinkCount: uint32(r.rows), LinkLanes: uint32(g.Lanes),
		SlotBytes: uint32(g.SlotBytes), LineBytes: uint32(g.LineBytes),
		Lanes: uint64(d.lanes), Tally: uint64(d.finished), Status: uint64(d.statusPtr), Ranks: uint32(d.Size),
	}
	if lines || stride <= cachedProgramBytes {
		args.CachedBytes = uint32(stride)
	}
	if args.SharedBytes() > maxSharedBytes {
		err = fmt.Errorf("a kernel cannot serve the %d peers of %s; use Ring or Tree", len(r.set.links), r.plan.Name)
	}
	return args, err
}

// assemble installs the route's code and sorts out its links.
func (d *Device) assemble(r *DeviceRoute, lines bool) (err error) {
	if r.bulk, err = d.install(r, false); err == nil && lines {
		r.lines, err = d.install(r, true)
	}
	if err != nil {
		return err
	}
	for _, peer := range r.plan.Peers() {
		if link := r.links[peer]; link.Wake != nil {
			r.relays = append(r.relays, link)
		}
	}
	for _, p := range partners(slices.Concat(r.plan.Channels...)) {
		// A loan lasts for a launch, and a gated call has many.
		if link := r.links[p.peer]; link.Flags&gpu.Mapped != 0 && !d.Gated {
			r.bulk.Flags |= gpu.Expose
			if link.Flags&gpu.SameDevice == 0 {
				r.importers, d.imports = append(r.importers, link), true
			}
		} else if link.Lend != nil && !d.Gated && p.lends != [3]bool{} {
			r.nics, d.imports = append(r.nics, link), true
		}
	}
	d.onClose(r.views.close)
	return nil
}

func (d *Device) allSets() []*linkSet {
	return append(slices.Collect(maps.Values(d.sets)), d.transfers.set)
}

// Traffic describes every link, once the queued calls have run.
func (d *Device) Traffic(ctx context.Context) ([]Traffic, error) {
	if err := d.Settle(ctx); err != nil {
		return nil, err
	}
	d.window.turn <- struct{}{}
	defer func() { <-d.window.turn }()
	err := d.readMeters()
	return d.Metered(true), err
}

// Links describes every link, without its counts.
func (d *Device) Links() []Traffic {
	var all []Traffic
	for _, set := range d.allSets() {
		for _, link := range set.links {
			all = append(all, link.Traffic)
		}
	}
	return all
}
