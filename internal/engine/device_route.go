package engine

import (
	"context"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/devmem"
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
	links []*deviceLink // in the table's order
	byID  map[int]*deviceLink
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
	plan *plan.Plan
	set  *linkSet
	// The fields that no call changes, for each protocol.
	bulk, lines gpu.Args
	relays      []*deviceLink // links that the host relays
	// Mapped partners on another GPU or in another process.
	importers []*deviceLink
	views     views
}

// Route connects what a plan needs. All ranks must do so together, and meet on
// the host at barrier. The geometry's plans have at most maxPeers peers in all.
func (d *Device) Route(ctx context.Context, p *plan.Plan, g gpu.Geometry, maxPeers int, barrier func(context.Context) error) (*DeviceRoute, error) {
	// Allocating and pinning may wait for kernels. So first every rank has
	// launched its earlier calls, and none launches this one until all are done.
	if err := barrier(ctx); err != nil {
		return nil, err
	}
	if err := d.settle(ctx); err != nil {
		return nil, err
	}
	set, err := d.linkSet(g, maxPeers)
	if err != nil {
		return nil, err
	}
	if err := d.connect(ctx, set, p.Peers()); err != nil {
		return nil, err
	}
	r := &DeviceRoute{plan: p, set: set}
	if err := d.assemble(r, p.FitsOneRound()); err != nil {
		return nil, err
	}
	return r, barrier(ctx)
}

func (d *Device) linkSet(g gpu.Geometry, maxPeers int) (*linkSet, error) {
	if set := d.sets[g]; set != nil {
		return set, nil
	}
	table, err := d.upload(make([]byte, max(1, maxPeers)*g.Lanes*gpu.LinkBytes))
	if err != nil {
		return nil, err
	}
	arena := devmem.NewArena(d.GPU.Device, g.Bytes(), maxPeers)
	d.onClose(arena.Close)
	d.sets[g] = &linkSet{table: table, byID: map[int]*deviceLink{}, spec: transport.DeviceSpec{
		Device: d.GPU.Device, Stream: d.stream, Geometry: g, Arena: arena, Gated: d.Gated, Busy: d.busy, Node: d.Node, Distant: d.Distant,
		Broken: func(peer int, err error) { d.Broken(&LinkError{peer, err}) },
	}}
	return d.sets[g], nil
}

func (d *Device) connect(ctx context.Context, set *linkSet, peers []int) error {
	peers = slices.DeleteFunc(peers, func(peer int) bool { return set.byID[peer] != nil })
	made, err := connectAll(ctx, peers, func(ctx context.Context, peer int) (*deviceLink, error) {
		link, kind, err := d.Chooser.Device(ctx, d.Pair(peer, fmt.Sprint("device/", set.spec.Geometry)), &set.spec)
		if err != nil {
			return nil, err
		}
		return &deviceLink{DeviceLink: link, Traffic: Traffic{Peer: peer, Transport: kind}}, nil
	})
	made = slices.DeleteFunc(made, func(l *deviceLink) bool { return l == nil })
	// A relay lingers for its peer, so the links close side by side.
	d.onClose(func() error {
		var group errgroup.Group
		for _, link := range made {
			group.Go(link.Close)
		}
		return group.Wait()
	})
	for _, link := range made {
		if err == nil {
			err = d.enrol(set, link)
		}
	}
	return err
}

// enrol adds a link to the table, in which queued kernels use only earlier rows.
func (d *Device) enrol(set *linkSet, link *deviceLink) error {
	g := set.spec.Geometry
	link.index = len(set.links)
	set.links, set.byID[link.Peer] = append(set.links, link), link
	if d.Gated {
		d.adoptGates(link.Gates)
	}
	row := make([]gpu.Link, g.Lanes)
	for lane := range row {
		offset := cuda.Ptr(lane * g.LaneStride())
		row[lane] = gpu.Link{In: uint64(link.In + offset), Out: uint64(link.Out + offset), Rank: int32(link.Peer), Flags: link.Flags}
	}
	return d.GPU.Write(set.row(link), hostmem.AsBytes(row), d.stream)
}

func (set *linkSet) row(link *deviceLink) cuda.Ptr {
	return set.table + cuda.Ptr(link.index*set.spec.Geometry.Lanes*gpu.LinkBytes)
}

// install uploads the route's code for one protocol, and returns its arguments.
func (d *Device) install(r *DeviceRoute, lines bool) (gpu.Args, error) {
	code, stride, widest := encode(r.plan, r.set, lines)
	programs, err := d.upload(code)
	if err != nil {
		return gpu.Args{}, err
	}
	g := r.set.spec.Geometry
	args := gpu.Args{
		Programs: uint64(programs), ProgramBytes: uint32(stride), Channels: uint32(len(r.plan.Channels)), MaxOperands: uint32(widest),
		Links: uint64(r.set.table), LinkCount: uint32(len(r.set.links)), LinkLanes: uint32(g.Lanes),
		SlotBytes: uint32(g.SlotBytes), LineBytes: uint32(g.LineBytes),
		Lanes: uint64(d.lanes), Finished: uint64(d.finished), Status: uint64(d.statusPtr), Ranks: uint32(d.Size),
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
		if link := r.set.byID[peer]; link.Wake != nil {
			r.relays = append(r.relays, link)
		}
	}
	for _, peer := range partners(slices.Concat(r.plan.Channels...)) {
		// A loan lasts for a launch, and a gated call has many.
		if link := r.set.byID[peer]; link.Flags&gpu.Mapped != 0 && !d.Gated {
			r.bulk.Flags |= gpu.Expose
			if link.Flags&gpu.SameDevice == 0 {
				r.importers = append(r.importers, link)
			}
		}
	}
	d.onClose(r.views.close)
	return nil
}

// Traffic describes every link, once the queued calls have run.
func (d *Device) Traffic(ctx context.Context) ([]Traffic, error) {
	if err := d.settle(ctx); err != nil {
		return nil, err
	}
	var all []Traffic
	for _, set := range d.sets {
		row := make([]gpu.Link, set.spec.Geometry.Lanes)
		for _, link := range set.links {
			if err := d.GPU.Read(hostmem.AsBytes(row), set.row(link), d.stream); err != nil {
				return nil, err
			}
			t := link.Traffic
			for _, lane := range row {
				t.Read, t.Written = t.Read+lane.Read, t.Written+lane.Written
			}
			all = append(all, t)
		}
	}
	return all, nil
}

// Links describes every link, without its counts.
func (d *Device) Links() []Traffic {
	var all []Traffic
	for _, set := range d.sets {
		for _, link := range set.links {
			all = append(all, link.Traffic)
		}
	}
	return all
}
