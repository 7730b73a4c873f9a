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
	// Each rank has a stream of ours and at least one of the caller's.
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

func (t *Tenants) arrive() {
	t.calls++
	t.house.calls[t.index].Store(t.calls)
}

// arriveAndWait comes before a blocking call's launch, so that its kernel does
// not spin while a neighbour frees memory or loads a module.
func (t *Tenants) arriveAndWait(ctx context.Context, r *Rank) error {
	t.arrive()
	next := 0
	return r.await(ctx, func() (bool, error) {
		for next < len(t.house.calls) && t.house.calls[next].Load() >= t.calls {
			next++
		}
		return next == len(t.house.calls), nil
	})
}

// queued comes after a queued call's launch. In a shared hardware queue, work
// that followed our kernel would hold back the neighbour's that it waits for.
func (t *Tenants) queued(ctx context.Context, r *Rank) error {
	if t.fewQueues {
		return t.arriveAndWait(ctx, r)
	}
	t.arrive()
	return nil
}
