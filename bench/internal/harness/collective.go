// Package harness times and validates collectives, on host and device memory.
// The nccl-tests style programs and the comparison with peers both stand on it.
package harness

import (
	"context"

	"github.com/goccl/goccl/comm"
)

// A Collective is all that the harness needs to know about one operation.
type Collective struct {
	Name string
	// BusFactor is bus bandwidth over algorithm bandwidth.
	BusFactor func(ranks int) float64
	// Layout places a rank's buffers in a window of count elements.
	Layout  func(count, rank, ranks int) Layout
	Call    func(c *comm.Comm, ctx context.Context, dst, src comm.Buffer, op comm.Op) error
	Enqueue func(q *comm.Queue, ctx context.Context, dst, src comm.Buffer, op comm.Op) error
}

// A Span is the elements From to To of a window, To excluded.
type Span struct{ From, To int }

// A Layout says where a rank's buffers lie and what the call must produce.
// Out of place, Src and Dst are spans of two windows; in place, of one.
type Layout struct {
	Src, Dst Span
	Results  []Result
}

// A Result is a span of the output that must equal Rank's input from element Origin on.
type Result struct {
	Span
	Rank, Origin int
}

// Reduced is the Rank of a Result that is the reduction of all ranks' inputs.
const Reduced = -1

// AllReduce is comm's AllReduce.
var AllReduce = Collective{
	Name:      "allreduce",
	BusFactor: func(ranks int) float64 { return 2 * float64(ranks-1) / float64(ranks) },
	Layout: func(count, _, _ int) Layout {
		all := Span{To: count}
		return Layout{Src: all, Dst: all, Results: []Result{{Span: all, Rank: Reduced}}}
	},
	Call: (*comm.Comm).AllReduce,
	Enqueue: func(q *comm.Queue, ctx context.Context, dst, src comm.Buffer, op comm.Op) error {
		return q.Enqueue(ctx, comm.AllReduce(dst, src, op))
	},
}

// A Case is one call to time or check.
type Case struct {
	Collective *Collective
	Type       comm.DataType
	Op         comm.Op
	Count      int // elements in the window
	Offset     int // elements before the window
	InPlace    bool
}

// Bytes returns the size of the window.
func (c Case) Bytes() int { return c.Count * c.Type.Size() }
