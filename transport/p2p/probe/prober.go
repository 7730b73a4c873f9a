package probe

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/goccl/goccl/internal/cuda"
	"github.com/goccl/goccl/kernels/gpu"
)

// startLimit is for a child to make its context.
const startLimit = 8 * time.Second

// Prober runs probes from one GPU.
type Prober struct {
	Device *cuda.Device
	// Stream, on which no kernel may wait, serves copies to and from the host.
	Stream cuda.Stream
	// Kernel is gpu.TransferKernel, if the process has loaded it.
	Kernel cuda.Function
	// Inline forbids a child process. The deadlines hold without one, but a kernel that
	// is stuck then stays so, and a driver call that waits for the whole GPU waits for it.
	Inline bool
	// NoChild, if set, learns why a probe runs inline although that was not asked for.
	NoChild func(why error)
}

// Run loads and overwrites another GPU's Target. The file stays the caller's.
func (p Prober) Run(ctx context.Context, target *os.File, seed uint64) error {
	if p.Inline {
		return p.runInline(ctx, target, seed)
	}
	// Mapping moves no data, and a pair without P2P is refused here at the cost of no child.
	mapped, err := p.Device.Import(int(target.Fd()), Bytes)
	if err == nil {
		err = mapped.Close()
	}
	if err != nil {
		return err
	}
	s := enter(p.Device)
	defer s.leave()
	var b berth
	select {
	case b = <-s.turn:
		defer func() { s.turn <- b }()
	case <-s.overdue.Done():
		defer b.vacate()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	b.fill(ctx, p.Device)
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case b.child != nil:
		if err = (&trial{Prober: p, runner: b.child, overdue: s.markOverdue}).run(ctx, target, seed); err != nil {
			b.vacate()
		}
		return err
	case s.overdue.Err() != nil:
		return fmt.Errorf("another probe has stalled, and this one has no process to run in: %w", b.unable)
	case p.NoChild != nil:
		p.NoChild(b.unable)
	}
	return p.runInline(ctx, target, seed)
}

// Test is a whole probe of a GPU that this process sees. It needs no Stream.
func (p Prober) Test(ctx context.Context, to *cuda.Device) (err error) {
	if p.Stream, err = p.Device.NewStream(); err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, p.Device.DestroyStream(p.Stream)) }()
	stream, err := to.NewStream()
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, to.DestroyStream(stream)) }()
	target, err := NewTarget(to, stream)
	if err != nil {
		return err
	}
	if err = p.Run(ctx, target.File, target.Seed); err == nil {
		err = target.Check()
	}
	return cmp.Or(err, target.Close())
}

// berth is a child, or why none starts, or neither yet.
type berth struct {
	child  *cuda.Child
	unable error
}

func (b *berth) fill(ctx context.Context, d *cuda.Device) {
	if b.child != nil || b.unable != nil {
		return
	}
	err := within(ctx, startLimit, func(ctx context.Context) error {
		image, err := gpu.Image()
		if err == nil {
			b.child, err = d.StartChild(ctx, image, gpu.TransferKernel)
		}
		return err
	})
	if ctx.Err() == nil { // else the next probe may do better
		b.unable = err
	}
}

func (b *berth) vacate() {
	if b.child != nil {
		_ = b.child.Close() // it is killed in any case
		b.child = nil
	}
}

// station lets the probes from one GPU share a child, since a context is slow to make
// and takes hundreds of MiB. They take turns, so that a stall has one culprit. It lasts
// while any probe runs or waits.
type station struct {
	device *cuda.Device
	users  int // guarded by stations
	turn   chan berth
	// Once a probe is overdue, the others wait no longer, and start a child each.
	overdue     context.Context
	markOverdue context.CancelFunc
}

var stations = struct {
	sync.Mutex
	byDevice map[*cuda.Device]*station
}{byDevice: map[*cuda.Device]*station{}}

func enter(d *cuda.Device) *station {
	stations.Lock()
	defer stations.Unlock()
	s := stations.byDevice[d]
	if s == nil {
		s = &station{device: d, turn: make(chan berth, 1)}
		s.overdue, s.markOverdue = context.WithCancel(context.Background())
		s.turn <- berth{}
		stations.byDevice[d] = s
	}
	s.users++
	return s
}

func (s *station) leave() {
	stations.Lock()
	s.users--
	last := s.users == 0
	if last {
		delete(stations.byDevice, s.device)
	}
	if stations.Unlock(); last {
		b := <-s.turn
		b.vacate()
	}
}
