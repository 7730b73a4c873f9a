package harness

import (
	"cmp"
	"context"
	"slices"
)

// CopyRate returns the bytes per second, read plus written, at which input is
// copied to output: by rank 0's device while the other ranks are idle, or on the
// host by all ranks at once. All ranks call it together.
func (r *Rank) CopyRate(ctx context.Context) (float64, error) {
	if r.gpu == nil {
		return r.bestRate(ctx, 2*r.Size()*r.bytes, func() error { return r.dst.store(r.src.(hostMemory)[:r.bytes]) })
	}
	return r.deviceRate(ctx, 2*r.bytes, func() error {
		return r.gpu.CopyAsync(r.dst.(deviceMemory).ptr, r.src.(deviceMemory).ptr, r.bytes, r.gpu.stream)
	}, r.drain)
}

// PCIeRates returns the bytes per second that rank 0's device copies up to pinned
// memory, down from it, and each way when it does both. All ranks call it together.
func (r *Rank) PCIeRates(ctx context.Context) (up, down, both float64, err error) {
	g, bytes := r.gpu, min(r.bytes, 64<<20)
	var copyUp, copyDown, wait func() error
	if r.Rank() == 0 {
		_, host, err := r.pin(g.Device, 2*bytes)
		if err != nil {
			return 0, 0, 0, err
		}
		second, err := g.NewStream()
		if err != nil {
			return 0, 0, 0, err
		}
		r.onRelease(func() error { return g.DestroyStream(second) })
		pinned := deviceMemory{g, host, 2 * bytes}
		other := pinned.slice(bytes, 2*bytes).(deviceMemory)
		copyUp = func() error { return g.CopyAsync(pinned.ptr, r.src.(deviceMemory).ptr, bytes, g.stream) }
		copyDown = func() error { return g.CopyAsync(r.dst.(deviceMemory).ptr, other.ptr, bytes, second) }
		wait = func() error { return cmp.Or(g.Sync(second), r.drain()) }
	}
	if up, err = r.deviceRate(ctx, bytes, copyUp, wait); err != nil {
		return 0, 0, 0, err
	}
	if down, err = r.deviceRate(ctx, bytes, copyDown, wait); err != nil {
		return 0, 0, 0, err
	}
	both, err = r.deviceRate(ctx, bytes, func() error { return cmp.Or(copyUp(), copyDown()) }, wait)
	return up, down, both, err
}

// deviceRate times copies that only rank 0 starts and waits for.
func (r *Rank) deviceRate(ctx context.Context, bytes int, start, wait func() error) (float64, error) {
	const copies = 10
	return r.bestRate(ctx, copies*bytes, func() error {
		if r.Rank() != 0 {
			return nil
		}
		for range copies {
			if err := start(); err != nil {
				return err
			}
		}
		return wait()
	})
}

// bestRate returns bytes over the slowest rank's time for work, at best.
func (r *Rank) bestRate(ctx context.Context, bytes int, work func() error) (float64, error) {
	seconds := make([]float64, 4)
	for i := range seconds {
		elapsed, err := r.clock(ctx, work)
		if err != nil {
			return 0, err
		}
		seconds[i] = elapsed.Seconds()
	}
	err := r.keepGreatest(ctx, seconds)
	return float64(bytes) / slices.Min(seconds), err
}
