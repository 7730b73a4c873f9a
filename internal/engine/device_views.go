package engine

import (
	"context"
	"sync"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/devmem"
	"github.com/goccl/goccl/internal/hostmem"
)

// views are the tables, in device memory, that tell a route's kernel where the
// partners see each allocation. A table lasts until the allocation is freed.
type views struct {
	mu     sync.Mutex
	tables map[*devmem.Region]viewTable
	spare  []cuda.Ptr
}

type viewTable struct {
	ptr     cuda.Ptr
	unwatch func()
}

// viewsOf returns a region's table, and on first use has the partners map it and the NICs register it.
func (d *Device) viewsOf(ctx context.Context, r *DeviceRoute, region *devmem.Region) (cuda.Ptr, error) {
	v := &r.views
	v.mu.Lock()
	table, known := v.tables[region]
	if !known && len(v.spare) > 0 {
		table.ptr, v.spare = v.spare[len(v.spare)-1], v.spare[:len(v.spare)-1]
	}
	v.mu.Unlock()
	if known {
		return table.ptr, nil
	}
	return d.share(ctx, r, region, table)
}

// share fills a table, which may have no memory yet.
func (d *Device) share(ctx context.Context, r *DeviceRoute, region *devmem.Region, table viewTable) (cuda.Ptr, error) {
	v := &r.views
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(d.Life, cancel)()
	entries := make([]cuda.Ptr, r.bulk.LinkCount)
	for _, link := range r.importers {
		address, err := link.Share(ctx, region)
		if err != nil {
			return 0, &LinkError{link.Peer, err}
		}
		if address != 0 {
			entries[r.row(link.Peer)] = address - region.Ptr + 1
		}
	}
	for _, link := range r.nics {
		entries[r.row(link.Peer)] = cuda.Ptr(link.Lend(region))
	}
	var err error
	if table.ptr == 0 {
		table.ptr, err = d.upload(hostmem.AsBytes(entries))
	} else {
		err = d.GPU.Write(table.ptr, hostmem.AsBytes(entries), d.setUp)
	}
	if err != nil {
		return 0, err
	}

	v.mu.Lock()
	defer v.mu.Unlock()
	if v.tables == nil {
		v.tables = map[*devmem.Region]viewTable{}
	}
	table.unwatch = region.OnFree(func() { v.forget(region, table.ptr) })
	v.tables[region] = table
	return table.ptr, nil
}

func (v *views) forget(region *devmem.Region, table cuda.Ptr) {
	v.mu.Lock()
	defer v.mu.Unlock()
	delete(v.tables, region)
	v.spare = append(v.spare, table)
}

func (v *views) close() error {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, table := range v.tables {
		table.unwatch()
	}
	return nil
}
