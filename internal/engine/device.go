package engine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/internal/devmem"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/kernels/gpu"
	"github.com/goccl/goccl/transport"
)

const (
	// abandonAfter is how long an aborted kernel waits for a peer's kernel to
	// leave our buffers. Only that of a dead process takes so long.
	abandonAfter = 300 * time.Millisecond
	// drainLimit is how long an aborted call waits for a kernel that a busy
	// GPU does not run.
	drainLimit = 3 * time.Second
)

// DeviceOptions are a device engine's place in the job.
type DeviceOptions struct {
	GPU *GPU
	// Lanes is the most thread blocks that any launch has.
	Lanes int
	// Gated forbids kernels to spin. All ranks must agree on it.
	Gated bool
	// Tenants are this process's ranks on the GPU, or nil if we are alone.
	Tenants *Tenants
	// Node and Distant are as in transport.DeviceSpec.
	Node    hostmem.Node
	Distant func(peer int) string
	// Broken reports the failure of a relayed link.
	Broken func(error)
	// Transfers is the geometry of the links for transfers.
	Transfers gpu.Geometry
	Fallback  Fallback
	// Heap is set if the rank has other communicators.
	Heap *devmem.Heap
	// Lobby is set if the engine has no thread blocks of its own.
	Lobby *Lobby
}

// Device runs plans over device memory.
type Device struct {
	*Rank
	DeviceOptions
	stream    cuda.Stream // for blocking calls
	setUp     cuda.Stream // runs no kernel, so a copy on it never waits for a peer
	status    *gpu.Status
	statusPtr cuda.Ptr
	window    meterWindow
	lanes     cuda.Ptr
	finished  cuda.Ptr
	sets      map[gpu.Geometry]*linkSet
	cleanups  []func() error
	ops       []cuda.StreamOp
	args      gpu.Args
	slab      slab
	tables    tables
	transfers deviceTransfers
	imports   bool
	captured  atomic.Bool
	order

	// launched is what finished will be when all that is queued has run, the
	// last of it on lastStream. Captured launches do not count.
	launched   uint32
	lastStream cuda.Stream
	// notified is the last value that status.Done is due to take.
	notified atomic.Uint32
	// launching holds a place in the lobby until notified does.
	launching atomic.Bool

	mu      sync.Mutex         // guards the rest, and status against Close
	gates   map[*gpu.Gates]int // to their peer
	abandon *time.Timer
	closed  bool
}

// NewDevice returns an engine without links.
func NewDevice(r *Rank, o DeviceOptions) (*Device, error) {
	d := &Device{Rank: r, DeviceOptions: o, sets: map[gpu.Geometry]*linkSet{}}
	if err := d.allocate(); err != nil {
		return nil, errors.Join(err, d.release())
	}
	return d, nil
}

func (d *Device) allocate() (err error) {
	for _, s := range []*cuda.Stream{&d.stream, &d.setUp} {
		if *s, err = d.GPU.NewStream(); err != nil {
			return err
		}
		d.onClose(func() error { return d.GPU.DestroyStream(*s) })
	}
	statusBytes := (gpu.StatusBytes(d.Size)/os.Getpagesize() + 1) * os.Getpagesize()
	page, err := d.Node.Private(statusBytes + os.Getpagesize())
	if err != nil {
		return err
	}
	d.onClose(func() error { return hostmem.Unmap(page) })
	if d.statusPtr, err = d.GPU.Pin(page); err != nil {
		return err
	}
	d.onClose(func() error { return d.GPU.Unpin(page) })
	d.status = gpu.StatusAt(page[:statusBytes])
	d.window = meterWindow{make(chan struct{}, 1), hostmem.As[gpu.Link](page[statusBytes:]), d.statusPtr + cuda.Ptr(statusBytes)}
	d.lanes, err = d.upload(make([]byte, (d.Lanes+2)*gpu.LaneBytes))
	d.finished = d.lanes + cuda.Ptr(d.Lanes*gpu.LaneBytes)
	if err != nil {
		return err
	}
	return d.allowTransfers()
}

// Tokens returns two bytes whose contents do not matter.
func (d *Device) Tokens() (dst, src cuda.Ptr) {
	return d.finished + gpu.LaneBytes, d.finished + gpu.LaneBytes + 16
}

func (d *Device) onClose(f func() error) { d.cleanups = append(d.cleanups, f) }

// Abort releases every kernel and stream that waits, now or later. Any
// goroutine may call it.
func (d *Device) Abort() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed || d.abandon != nil {
		return
	}
	d.status.Abort.Store(gpu.Abort)
	for gates := range d.gates {
		holdOpen(gates)
	}
	d.abandon = time.AfterFunc(abandonAfter, func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		if !d.closed {
			d.status.Abort.Store(gpu.Abandon)
		}
	})
}

// Forget ends the waits for a peer that has left, now or later, and no others.
// Any goroutine may call it.
func (d *Device) Forget(peer int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return
	}
	d.status.MarkGone(peer)
	for gates, owner := range d.gates {
		if owner == peer {
			holdOpen(gates)
		}
	}
}

// Fault returns why a kernel has failed, or nil. Any goroutine may call it.
func (d *Device) Fault() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return nil
	}
	return d.fault()
}

func (d *Device) fault() error {
	aborted, fault := d.status.Aborted.Load(), d.status.Fault.Load()
	switch uint8(fault) {
	case gpu.Mismatch:
		return &LinkError{int(fault >> 8), transport.ErrTag}
	case gpu.Gone:
		return &LinkError{int(fault >> 8), ErrGone}
	case gpu.Overlap:
		return errors.New("two calls ran on the GPU at once: order a graph's replays with the communicator's other calls")
	}
	if aborted == 0 {
		return nil
	}
	if d.Aborted.Load() {
		return ErrAborted
	}
	return ErrRevoked
}

// reached reports whether the launches up to target are known to have ended.
func (d *Device) reached(target uint32) bool { return int32(uint32(d.status.Done.Load())-target) >= 0 }

func (d *Device) busy() bool { return !d.reached(d.notified.Load()) }

// notifyWhenIdle has status.Done catch up with launched. It does not touch the
// caller's streams, which may no longer exist.
func (d *Device) notifyWhenIdle() error {
	if d.notified.Swap(d.launched) == d.launched {
		return nil
	}
	return d.GPU.Batch(d.stream, []cuda.StreamOp{
		cuda.WaitAtLeast32(d.finished, d.launched), cuda.Write32(d.statusPtr+gpu.DoneOffset, d.launched),
	})
}

// idle reports whether all notified launches have ended. Now and then it asks
// the driver, which alone knows of a kernel that crashed.
func (d *Device) idle(polls *int) (bool, error) {
	if !d.busy() {
		return true, nil
	}
	if *polls++; *polls%64 == 0 {
		if err := d.fault(); err != nil && !d.Aborted.Load() {
			return false, err
		}
	}
	if *polls%1024 != 0 {
		return false, nil
	}
	_, err := d.GPU.Query(d.stream)
	return false, err
}

func (d *Device) awaitIdle(ctx context.Context) error {
	polls := 0
	if err := d.await(ctx, func() (bool, error) { return d.idle(&polls) }); err != nil {
		return err
	}
	return d.fault()
}

// Wait returns when all the work on a stream has run.
func (d *Device) Wait(ctx context.Context, s cuda.Stream) error {
	err := d.await(ctx, func() (bool, error) {
		if err := d.fault(); err != nil {
			return false, err
		}
		return d.GPU.Query(s)
	})
	if err != nil {
		return err
	}
	return d.fault()
}

// Drain waits up to limit for all queued calls to end, and reports whether they have.
func (d *Device) Drain(limit time.Duration) bool {
	if d.notifyWhenIdle() != nil {
		return true // the context has crashed, and runs nothing
	}
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	err := new(Rank).await(ctx, func() (bool, error) {
		if !d.busy() {
			return true, nil
		}
		_, err := d.GPU.Query(d.stream)
		return false, err
	})
	return !errors.Is(err, context.DeadlineExceeded)
}

// Recall follows Abort. It returns once no kernel of ours or of a peer's, and no
// NIC, uses the buffers of the calls made so far.
func (d *Device) Recall() {
	if d.Drain(drainLimit) && d.Fault() == nil {
		return
	}
	// A kernel that fails has the NICs stopped, but may not have run, or not have waited.
	for _, set := range d.allSets() {
		for _, link := range set.links {
			if link.Withdraw != nil {
				link.Withdraw()
			}
		}
	}
}

// Close releases everything. The driver may first wait for every kernel on the
// GPU, so this can take any time.
func (d *Device) Close() error {
	// Replays of a graph are not counted, but they too must have left.
	err := errors.Join(d.notifyWhenIdle(), d.GPU.Sync(d.stream))
	for lanes := make([]byte, d.Lanes*gpu.LaneBytes); err == nil; time.Sleep(time.Millisecond) {
		if err = d.GPU.Read(lanes, d.lanes, d.stream); !gpu.AnyRunning(lanes) {
			break
		}
	}
	d.closeMeters()
	if d.Lobby != nil {
		d.Lobby.forget(d)
	}
	d.mu.Lock()
	if d.closed = true; d.abandon != nil {
		d.abandon.Stop()
	}
	d.mu.Unlock()
	if err = errors.Join(err, d.release()); err != nil {
		return fmt.Errorf("releasing GPU %d: %w", d.GPU.Ordinal, err)
	}
	return nil
}

func (d *Device) release() error {
	var err error
	for _, cleanup := range slices.Backward(d.cleanups) {
		err = errors.Join(err, cleanup())
	}
	return err
}
