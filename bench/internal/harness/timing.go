package harness

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/goccl/goccl/comm"
)

// The bytes that timed calls reduce. In place they are zeros, which every
// reduction leaves as they are: repeats cannot drift into denormals or NaNs.
const (
	outOfPlaceByte = 0x3f
	inPlaceByte    = 0
)

// maxWindows bounds the buffer positions that a rotating loop prepares, unless one group has more.
const maxWindows = 1024

// A Method says how to time a Case.
type Method struct {
	Warmups, Iterations int
	Wait                bool // wait for each queued iteration
	Lockstep            bool // meet after each iteration
	Rewrite             bool // rewrite the input before each call; that is timed too
	Rotate              bool // move to the next windows of the buffers after each iteration
	Replays             int  // if positive, capture the iterations in a CUDA graph and replay it so often
}

// An iteration is one call or group, ready to start.
type iteration struct {
	args   Args // of its first call
	calls  []comm.Call
	inputs []memory // behind each Src
}

// A loop holds all that can be worked out before the clock starts.
type loop struct {
	*Rank
	Case
	Method
	turns    []iteration // used in rotation
	turn     int
	blocking func(context.Context, *comm.Comm, *Args) error // nil if calls must run as a group
	filler   byte
}

// Time returns this rank's microseconds per iteration. All ranks call it together.
func (r *Rank) Time(ctx context.Context, c Case, m Method) (float64, error) {
	l, err := r.warmLoop(ctx, c, m)
	if err != nil {
		return 0, err
	}
	elapsed, err := l.time(ctx)
	return elapsed.Seconds() * 1e6 / float64(m.Iterations) / float64(max(m.Replays, 1)), err
}

// TimeEach waits for each iteration, and returns the slowest rank's microseconds
// for each. It uses no graph. All ranks call it together.
func (r *Rank) TimeEach(ctx context.Context, c Case, m Method) ([]float64, error) {
	m.Wait = true
	l, err := r.warmLoop(ctx, c, m)
	if err != nil {
		return nil, err
	}
	times := make([]float64, m.Iterations)
	_, err = r.clock(ctx, func() error {
		start, before := time.Now(), time.Duration(0)
		for i := range times {
			if err := l.repeat(ctx, 1); err != nil {
				return err
			}
			now := time.Since(start)
			times[i], before = (now-before).Seconds()*1e6, now
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return times, r.keepGreatest(ctx, times)
}

func (r *Rank) warmLoop(ctx context.Context, c Case, m Method) (*loop, error) {
	l := r.newLoop(c, m)
	src, _ := r.windows(c, 0)
	if err := src.slice(0, len(l.turns)*c.extent()).set(l.filler); err != nil {
		return nil, err
	}
	if err := r.meet(ctx); err != nil {
		return nil, err
	}
	return l, l.complete(ctx, m.Warmups)
}

// Route returns the algorithm for one call of c, and the transports that this rank has used so far.
func (r *Rank) Route(c Case) (comm.Route, error) {
	c.Calls = 1
	return r.Explain(r.newLoop(c, Method{}).turns[0].calls[0])
}

func (r *Rank) shape(c Case) Shape { return Shape{c.Count, r.Rank(), r.Size(), c.Root} }

// windows returns the memory from the window of one of c's calls on.
func (r *Rank) windows(c Case, call int) (src, dst memory) {
	from := c.Offset*c.Type.Size() + call*(c.Bytes()+groupGap)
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
	if c.calls() == 1 {
		l.blocking = c.Collective.Run
	}
	size, count := c.Type.Size(), 1
	if m.Rotate && c.Count > 0 {
		count = min((r.bytes-c.Offset*size)/c.extent(), m.Iterations, max(maxWindows/c.calls(), 1))
	}
	layout := c.Collective.Layout(r.shape(c))
	l.turns = make([]iteration, count)
	for i := range l.turns {
		t := &l.turns[i]
		part := func(m memory, s Span) memory { return m.slice(i*c.extent()+s.From*size, i*c.extent()+s.To*size) }
		for call := range c.calls() {
			src, dst := r.windows(c, call)
			input := part(src, layout.Src)
			args := Args{r.shape(c), part(dst, layout.Dst).buffer(c.Type), input.buffer(c.Type), c.Op}
			if call == 0 {
				t.args = args
			}
			t.calls, t.inputs = append(t.calls, c.Collective.Calls(&args)...), append(t.inputs, input)
		}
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

func (l *loop) complete(ctx context.Context, iterations int) error {
	if err := l.repeat(ctx, iterations); err != nil {
		return err
	}
	return l.finish(ctx)
}

// repeat is the timed loop. A call can take 100 ns, so it adds only predictable branches.
func (l *loop) repeat(ctx context.Context, iterations int) (err error) {
	for range iterations {
		t := &l.turns[l.turn]
		if l.turn++; l.turn == len(l.turns) {
			l.turn = 0
		}
		for i := 0; l.Rewrite && i < len(t.inputs); i++ {
			if err := t.inputs[i].rewrite(l.filler); err != nil {
				return err
			}
		}
		if l.Blocking && l.Rewrite { // such a call does not follow the stream
			if err := l.drain(); err != nil {
				return err
			}
		}
		switch {
		case l.gpu != nil && !l.Blocking:
			if err = l.gpu.queue.Enqueue(ctx, t.calls...); err == nil && l.Wait {
				err = l.finish(ctx)
			}
		case l.Queued:
			err = l.queueEach(ctx, t.calls)
		case l.blocking != nil:
			err = l.blocking(ctx, l.Comm, &t.args)
		default:
			err = l.Group(ctx, t.calls...)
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

func (l *loop) queueEach(ctx context.Context, calls []comm.Call) error {
	queue := l.Queue()
	for call := range slices.Chunk(calls, len(calls)/l.calls()) {
		if err := queue.Enqueue(ctx, call...); err != nil {
			return errors.Join(err, queue.Wait(ctx))
		}
	}
	return queue.Wait(ctx)
}
