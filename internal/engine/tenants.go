package engine

import (
	"context"
	"sync"
	"sync/atomic"
)

// Tenants paces the ranks that share both a process and a GPU. A kernel of one
// spins until the others have launched theirs, and meanwhile it blocks whatever
// waits for the whole device, or sits behind it in a hardware queue.
type Tenants struct {
	house *house
	key   string
	index int
	calls uint64
	// fewQueues says that two ranks' streams may share a hardware queue.
	fewQueues bool
}

type house struct {
	users int
	calls []counter
}

// counter has its cache lines to itself.
type counter struct {
	atomic.Uint64
	_ [120]byte
}

var (
	housesMu sync.Mutex
	houses   = map[string]*house{}
)

// JoinTenants makes this rank number index of the count that pass the same key.
// The driver spreads their streams over the given number of hardware queues.
func JoinTenants(key string, index, count, queues int) *Tenants {
	housesMu.Lock()
	defer housesMu.Unlock()
	h := houses[key]
	if h == nil {
		h = &house{calls: make([]counter, count)}
		houses[key] = h
	}
	h.users++
	// Each rank has two streams of ours, and some of the caller's.
	return &Tenants{house: h, key: key, index: index, fewQueues: queues < 4*count}
}

// Leave ends the rank's tenancy.
func (t *Tenants) Leave() {
	housesMu.Lock()
	defer housesMu.Unlock()
	if t.house.users--; t.house.users == 0 {
		delete(houses, t.key)
	}
}

// First reports whether this is the first of the tenants.
func (t *Tenants) First() bool { return t.index == 0 }

// FewQueues reports whether two ranks' streams may share a hardware queue.
func (t *Tenants) FewQueues() bool { return t.fewQueues }

// around paces the launch of a collective.
//
// A blocking call waits first, so that its kernel does not spin while a neighbour
// frees memory or loads a module. With few queues every call does, or the
// neighbour's copies could sit behind our kernel; and it waits afterwards too, or
// the neighbour's kernel could sit behind the work that follows ours.
func (t *Tenants) around(ctx context.Context, d *Device, launch func() error) error {
	waits := d.blocking || t.fewQueues
	if err := t.arrive(ctx, d.Rank, waits); err != nil {
		return err
	}
	// Nor may another communicator's Close, say, come between our launch and a neighbour's.
	// Once a neighbour has launched, such a call may be waiting for us.
	hasTurn := waits && !d.Gated && d.GPU.TryBeginLaunches()
	if waits && !d.Gated && !hasTurn {
		if err := d.await(ctx, func() (bool, error) {
			hasTurn = d.GPU.TryBeginLaunches()
			return hasTurn || t.overtaken(), nil
		}); err != nil {
			return err
		}
	}
	if hasTurn {
		defer d.GPU.EndLaunches()
	}
	if err := launch(); err != nil {
		return err
	}
	return t.arrive(ctx, d.Rank, hasTurn || t.fewQueues)
}

func (t *Tenants) overtaken() bool {
	for i := range t.house.calls {
		if t.house.calls[i].Load() > t.calls {
			return true
		}
	}
	return false
}

func (t *Tenants) arrive(ctx context.Context, r *Rank, wait bool) error {
	t.calls++
	if t.house.calls[t.index].Store(t.calls); !wait {
		return nil
	}
	next := 0
	return r.await(ctx, func() (bool, error) {
		for next < len(t.house.calls) && t.house.calls[next].Load() >= t.calls {
			next++
		}
		return next == len(t.house.calls), nil
	})
}
