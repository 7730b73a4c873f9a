// Package harness times and validates collectives, on host and device memory.
// The nccl-tests style programs and the comparison with peers both stand on it.
package harness

import (
	"context"

	"github.com/goccl/goccl/comm"
)

// A Collective is all that the harness needs to know about one operation.
type Collective struct {
	Name            string
	Reduces, Rooted bool
	Parted          bool // a window has an equal part for each rank
	NeverInPlace    bool
	// BusFactor is bus bandwidth over algorithm bandwidth.
	BusFactor func(ranks int) float64
	Layout    func(s Shape) Layout
	// Calls describes the operation, for a queue or a group.
	Calls func(a *Args) []comm.Call
	// Run is the blocking method. Without one, Calls run as a group.
	Run func(ctx context.Context, c *comm.Comm, a *Args) error
}

// Placements returns the values of Case.InPlace that c allows.
func (c *Collective) Placements() []bool {
	if c.NeverInPlace {
		return []bool{false}
	}
	return []bool{false, true}
}

// Parts returns the number by which a window's elements must divide.
func (c *Collective) Parts(ranks int) int {
	if c.Parted {
		return ranks
	}
	return 1
}

// A Shape is what a rank's layout depends on.
type Shape struct {
	Count             int // elements in the window
	Rank, Ranks, Root int
}

func (s Shape) whole() Span   { return Span{To: s.Count} }
func (s Shape) mine() Span    { return s.part(s.Rank) }
func (s Shape) next() int     { return (s.Rank + 1) % s.Ranks }
func (s Shape) previous() int { return (s.Rank + s.Ranks - 1) % s.Ranks }

func (s Shape) part(rank int) Span {
	length := s.Count / s.Ranks
	return Span{rank * length, (rank + 1) * length}
}

// Args are the arguments of one call.
type Args struct {
	Shape
	Dst, Src comm.Buffer
	Op       comm.Op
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

// A Case is one call, or one group of like calls, to time or check.
type Case struct {
	Collective *Collective
	Type       comm.DataType
	Op         comm.Op
	Root       int
	Count      int // elements in the window of each call, which holds its larger buffer
	Offset     int // elements before the first window
	Calls      int // in a group; 0 is as 1
	InPlace    bool
	// Queued, on the host, gives the calls to the background queue one by one, and then waits for them.
	Queued bool
	// Blocking, on a device, uses the blocking methods and not the rank's stream.
	Blocking bool
}

// Bytes returns the size of a window.
func (c Case) Bytes() int { return c.Count * c.Type.Size() }

func (c Case) calls() int  { return max(c.Calls, 1) }
func (c Case) extent() int { return Extent(c.Bytes(), c.calls()) }

// groupGap is the bytes between the windows of a group, so that no library can take them for one.
const groupGap = 256

// Extent returns the bytes from the start of a group's first window to the end of its last.
func Extent(bytes, calls int) int { return calls*(bytes+groupGap) - groupGap }
