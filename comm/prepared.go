package comm

import (
	"github.com/goccl/goccl/internal/engine"
	"github.com/goccl/goccl/internal/planner"
	"github.com/goccl/goccl/kernels"
)

// prepared is a call that is ready to run.
type prepared[C engine.HostCall | engine.DeviceCall] struct {
	sig    signature
	call   C
	bounds []int // behind the call's Shape
}

// callCache keeps each call in the one place that its signature allows.
type callCache[C engine.HostCall | engine.DeviceCall] [256]prepared[C]

// place is a quick hash, for caches.
func (s *signature) place() uint8 {
	key := uint64(s.Count)<<16 + uint64(s.Root)<<40 + uint64(s.Kind)<<8 + uint64(s.Type) + uint64(s.Op)<<12 + s.Detail
	return uint8(key * 0x9e3779b97f4a7c15 >> 56)
}

var unsignedOfSize = [...]DataType{1: kernels.Uint8, 2: kernels.Uint16, 4: kernels.Uint32, 8: kernels.Uint64}

// tagOf covers all that the ranks must agree on. Builds whose prices differ could
// otherwise read one protocol's or shape's messages as another's.
func tagOf(sig *signature, choice *planner.Choice) uint64 {
	way := uint64(choice.Lanes) << 2
	if choice.Lines {
		way |= 1
	}
	if choice.Expose {
		way |= 2
	}
	shape := mix(mix(mix(1, way), uint64(choice.Shape.BlockLen)), uint64(choice.Shape.ChunkLen))
	return mix(mix(sig.hash(), choice.Option.ID), shape)
}

// choose plans a collective, whose bounds go into the memory of bounds.
func choose(p *planner.Planner, sig *signature, counts []int, bounds *[]int) (planner.Choice, engine.Call) {
	r := planner.Request{Collective: sig.Kind.collective(), Root: int(sig.Root), Count: int(sig.Count), Type: sig.Type, Op: sig.Op}
	switch {
	case r.Count == 0: // the ranks still meet, over a byte
		r = planner.Request{Count: 1, Type: kernels.Uint8, Op: Max}
	case sig.Op == 0:
		r.Type, r.Op = unsignedOfSize[sig.Type.Size()], Sum
	}
	if counts != nil && sig.Count > 0 {
		r.Bounds = append((*bounds)[:0], 0)
		for rank, count := range counts {
			r.Bounds = append(r.Bounds, r.Bounds[rank]+count)
		}
		*bounds = r.Bounds
	}
	choice := p.Choose(&r)
	return choice, engine.Call{Tag: tagOf(sig, &choice), Type: r.Type, Op: r.Op, Shape: choice.Shape, Expose: choice.Expose}
}
