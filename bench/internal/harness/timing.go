package harness

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/goccl/goccl/comm"
)

// The bytes that timed calls reduce. In place they are zeros, which every
// reduction leaves as they are: repeats cannot drift into denormals or NaNs.
const (
	outOfPlaceByte = 0x3f
	inPlaceByte    = 0
)

// maxWindows bounds the buffer positions that a rotating loop prepares.
const maxWindows = 1024

// A Method says how to time a Case.
type Method struct {
	Warmups, Iterations int
	Wait                bool // wait for each queued call
	Lockstep            bool // meet after each call
	Rewrite             bool // rewrite the input before each call; that is timed too
	Rotate              bool // move to the next window of the buffers after each call
	Replays             int  // if positive, capture the iterations in a CUDA graph and replay it so often
}

// A window is the arguments of one call.
type window struct {
	dst, src comm.Buffer
	input    memory // behind src
}

// A loop holds all that can be worked out before the clock starts.
type loop struct {
	*Rank
	Case
	Method
	windows []window
	filler  byte
}

// Time returns this rank's microseconds per call. All ranks call it together.
func (r *Rank) Time(ctx context.Context, c Case, m Method) (float64, error) {
	l := r.newLoop(c, m)
	src, _ := r.windows(c)
	if err := src.slice(0, len(l.windows)*c.Bytes()).set(l.filler); err != nil {
		return 0, err
	}
	if err := r.meet(ctx); err != nil {
		return 0, err
	}
	if err := l.complete(ctx, m.Warmups); err != nil {
		return 0, err
	}
	elapsed, err := l.time(ctx)
	return elapsed.Seconds() * 1e6 / float64(m.Iterations) / float64(max(m.Replays, 1)), err
}

// Route returns the algorithm for c, and the transports that this rank has used so far.
func (r *Rank) Route(c Case) (comm.Route, error) {
	b := r.newLoop(c, Method{}).windows[0].dst
	return r.Explain(comm.AllReduce(b, b, c.Op))
}

// windows returns the memory from the first window of c on.
func (r *Rank) windows(c Case) (src, dst memory) {
	from := c.Offset * c.Type.Size()
	dst = r.dst.slice(from, r.bytes)
	if c.InPlace {
		return dst, dst
	}
	return r.src.slice(from, r.bytes), dst
}

func (r *Rank) newLoop(c Case, m Method) *loop {
	l := &loop{Rank: r, Case: c, Method: m, filler: outOfPlaceByte}
	if c.InPlace {
		l.filler = inPlaceByte
	}
	size, count := c.Type.Size(), 1
	if m.Rotate && c.Count > 0 {
		count = min((r.bytes/size-c.Offset)/c.Count, m.Iterations, maxWindows)
	}
	layout := c.Collective.Layout(c.Count, r.Rank(), r.Size())
	src, dst := r.windows(c)
	for i := range count {
		part := func(m memory, s Span) memory { return m.slice(i*c.Bytes()+s.From*size, i*c.Bytes()+s.To*size) }
		input := part(src, layout.Src)
		l.windows = append(l.windows, window{part(dst, layout.Dst).buffer(c.Type), input.buffer(c.Type), input})
	}
	return l
}

// time runs the iterations between two meetings of the ranks.
func (l *loop) time(ctx context.Context) (time.Duration, error) {
	if l.Replays > 0 {
		return l.timeGraph(ctx)
	}
	return l.clock(ctx, func() error { return l.complete(ctx, l.Iterations) })
}

func (l *loop) timeGraph(ctx context.Context) (_ time.Duration, err error) {
	g := l.gpu
	if err := l.meet(ctx); err != nil {
		return 0, err
	}
	if err := g.BeginCapture(g.stream); err != nil {
		return 0, err
	}
	captureErr := l.repeat(ctx, l.Iterations)
	graph, err := g.EndCapture(g.stream)
	if err != nil {
		return 0, cmp.Or(captureErr, err)
	}
	defer func() { err = errors.Join(err, g.DestroyGraph(graph)) }()
	if captureErr != nil {
		return 0, captureErr
	}
	return l.clock(ctx, func() error {
		for range l.Replays {
			if err := g.Replay(graph, g.stream); err != nil {
				return err
			}
		}
		return l.finish(ctx)
	})
}

func (r *Rank) clock(ctx context.Context, work func() error) (time.Duration, error) {
	if err := r.meet(ctx); err != nil {
		return 0, err
	}
	start := time.Now()
	if err := work(); err != nil {
		return 0, err
	}
	elapsed := time.Since(start)
	return elapsed, r.meet(ctx)
}

func (l *loop) complete(ctx context.Context, calls int) error {
	if err := l.repeat(ctx, calls); err != nil {
		return err
	}
	return l.finish(ctx)
}

// repeat is the timed loop. A call can take 100 ns, so it adds only predictable branches.
func (l *loop) repeat(ctx context.Context, calls int) (err error) {
	next := 0
	for range calls {
		w := &l.windows[next]
		if next++; next == len(l.windows) {
			next = 0
		}
		if l.Rewrite {
			if err := w.input.rewrite(l.filler); err != nil {
				return err
			}
		}
		if l.gpu == nil {
			err = l.Collective.Call(l.Comm, ctx, w.dst, w.src, l.Op)
		} else if err = l.Collective.Enqueue(l.gpu.queue, ctx, w.dst, w.src, l.Op); err == nil && l.Wait {
			err = l.finish(ctx)
		}
		if err == nil && l.Lockstep {
			err = l.Barrier(ctx)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// once makes one call outside the buffers under test, and waits for every rank to finish it.
func (r *Rank) once(ctx context.Context, c *Collective, w window, op comm.Op) error {
	l := loop{Rank: r, Case: Case{Collective: c, Op: op}, windows: []window{w}}
	if err := l.complete(ctx, 1); err != nil {
		return err
	}
	return r.meet(ctx)
}

// CopyRate returns the bytes per second, read plus written, at which rank 0's
// device copies that rank's input to its output while the other ranks are idle.
// All ranks call it together, and the others get zero.
func (r *Rank) CopyRate(ctx context.Context) (float64, error) {
	const batches, copies = 4, 10
	best := 0.0
	for range batches {
		elapsed, err := r.clock(ctx, func() error {
			for i := 0; i < copies && r.Rank() == 0; i++ {
				if err := r.gpu.CopyAsync(r.dst.(deviceMemory).ptr, r.src.(deviceMemory).ptr, r.bytes, r.gpu.stream); err != nil {
					return err
				}
			}
			return r.drain()
		})
		if err != nil {
			return 0, err
		}
		if r.Rank() == 0 {
			best = max(best, 2*copies*float64(r.bytes)/elapsed.Seconds())
		}
	}
	return best, nil
}
