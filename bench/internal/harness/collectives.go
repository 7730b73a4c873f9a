package harness

import (
	"context"

	"github.com/goccl/goccl/comm"
)

// Collectives lists them all.
var Collectives = []*Collective{&AllReduce, &AllGather, &ReduceScatter, &Broadcast, &Reduce, &AllToAll, &SendRecv, &Gather, &Scatter}

// AllReduce is comm's AllReduce.
var AllReduce = Collective{
	Name: "allreduce", Reduces: true,
	BusFactor: func(ranks int) float64 { return 2 * othersShare(ranks) },
	Layout:    func(s Shape) Layout { return wholeFrom(s, Reduced) },
	Calls:     func(a *Args) []comm.Call { return []comm.Call{comm.AllReduce(a.Dst, a.Src, a.Op)} },
	Run:       func(ctx context.Context, c *comm.Comm, a *Args) error { return c.AllReduce(ctx, a.Dst, a.Src, a.Op) },
}

// AllGather is comm's AllGather.
var AllGather = Collective{
	Name: "allgather", Parted: true, BusFactor: othersShare,
	Layout: gathered,
	Calls:  func(a *Args) []comm.Call { return []comm.Call{comm.AllGather(a.Dst, a.Src)} },
	Run:    func(ctx context.Context, c *comm.Comm, a *Args) error { return c.AllGather(ctx, a.Dst, a.Src) },
}

// ReduceScatter is comm's ReduceScatter.
var ReduceScatter = Collective{
	Name: "reducescatter", Reduces: true, Parted: true, BusFactor: othersShare,
	Layout: func(s Shape) Layout { return partFrom(s, Reduced) },
	Calls:  func(a *Args) []comm.Call { return []comm.Call{comm.ReduceScatter(a.Dst, a.Src, a.Op)} },
	Run: func(ctx context.Context, c *comm.Comm, a *Args) error {
		return c.ReduceScatter(ctx, a.Dst, a.Src, a.Op)
	},
}

// Broadcast is comm's BroadcastFrom.
var Broadcast = Collective{
	Name: "broadcast", Rooted: true, BusFactor: everything,
	Layout: func(s Shape) Layout { return wholeFrom(s, s.Root) },
	Calls:  func(a *Args) []comm.Call { return []comm.Call{comm.BroadcastFrom(a.Dst, a.Src, a.Root)} },
	Run: func(ctx context.Context, c *comm.Comm, a *Args) error {
		return c.BroadcastFrom(ctx, a.Dst, a.Src, a.Root)
	},
}

// Reduce is comm's Reduce.
var Reduce = Collective{
	Name: "reduce", Reduces: true, Rooted: true, BusFactor: everything,
	Layout: func(s Shape) Layout { return atRoot(s, wholeFrom(s, Reduced)) },
	Calls:  func(a *Args) []comm.Call { return []comm.Call{comm.Reduce(a.Dst, a.Src, a.Op, a.Root)} },
	Run: func(ctx context.Context, c *comm.Comm, a *Args) error {
		return c.Reduce(ctx, a.Dst, a.Src, a.Op, a.Root)
	},
}

// AllToAll is comm's AllToAll.
var AllToAll = Collective{
	Name: "alltoall", Parted: true, NeverInPlace: true, BusFactor: othersShare,
	Layout: func(s Shape) Layout {
		l := Layout{Src: s.whole(), Dst: s.whole()}
		for rank := range s.Ranks {
			l.Results = append(l.Results, Result{s.part(rank), rank, s.mine().From})
		}
		return l
	},
	Calls: func(a *Args) []comm.Call { return []comm.Call{comm.AllToAll(a.Dst, a.Src)} },
	Run:   func(ctx context.Context, c *comm.Comm, a *Args) error { return c.AllToAll(ctx, a.Dst, a.Src) },
}

// SendRecv is a group of a Send to the next rank and a Recv from the previous.
var SendRecv = Collective{
	Name: "sendrecv", NeverInPlace: true, BusFactor: everything,
	Layout: func(s Shape) Layout { return wholeFrom(s, s.previous()) },
	Calls: func(a *Args) []comm.Call {
		return []comm.Call{comm.Send(a.Src, a.next()), comm.Recv(a.Dst, a.previous())}
	},
}

// Gather is comm's Gather.
var Gather = Collective{
	Name: "gather", Rooted: true, Parted: true, BusFactor: othersShare,
	Layout: func(s Shape) Layout { return atRoot(s, gathered(s)) },
	Calls:  func(a *Args) []comm.Call { return []comm.Call{comm.Gather(a.Dst, a.Src, a.Root)} },
	Run:    func(ctx context.Context, c *comm.Comm, a *Args) error { return c.Gather(ctx, a.Dst, a.Src, a.Root) },
}

// Scatter is comm's Scatter.
var Scatter = Collective{
	Name: "scatter", Rooted: true, Parted: true, BusFactor: othersShare,
	Layout: func(s Shape) Layout { return partFrom(s, s.Root) },
	Calls:  func(a *Args) []comm.Call { return []comm.Call{comm.Scatter(a.Dst, a.Src, a.Root)} },
	Run:    func(ctx context.Context, c *comm.Comm, a *Args) error { return c.Scatter(ctx, a.Dst, a.Src, a.Root) },
}

func othersShare(ranks int) float64 { return float64(ranks-1) / float64(ranks) }
func everything(int) float64        { return 1 }

func wholeFrom(s Shape, rank int) Layout {
	return Layout{Src: s.whole(), Dst: s.whole(), Results: []Result{{s.whole(), rank, 0}}}
}

func partFrom(s Shape, rank int) Layout {
	return Layout{Src: s.whole(), Dst: s.mine(), Results: []Result{{s.mine(), rank, s.mine().From}}}
}

func gathered(s Shape) Layout {
	l := Layout{Src: s.mine(), Dst: s.whole()}
	for rank := range s.Ranks {
		l.Results = append(l.Results, Result{s.part(rank), rank, s.part(rank).From})
	}
	return l
}

// atRoot expects no output of the other ranks.
func atRoot(s Shape, l Layout) Layout {
	if s.Rank != s.Root {
		l.Results = nil
	}
	return l
}
