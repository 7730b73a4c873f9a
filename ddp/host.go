package ddp

import (
	"context"
	"errors"

	"github.com/goccl/goccl/comm"
	"github.com/goccl/goccl/internal/hostmem"
	"github.com/goccl/goccl/kernels"
)

// chunk is the elements that scale takes through its stages at once, in the cache.
const chunk = 2048

type hostMemory struct {
	allocations [][]byte
	scratch     [2][chunk]float64
	pass        kernels.Pass
}

func (*hostMemory) bucketBytes() int { return 1 << 20 }

func (h *hostMemory) alloc(c *comm.Comm, bytes int) (comm.Buffer, error) {
	mem, err := comm.Alloc[byte](c, bytes)
	h.allocations = append(h.allocations, mem)
	return comm.Slice(mem), err
}

func (*hostMemory) start(ctx context.Context, c *comm.Comm, call comm.Call) error {
	return c.Queue().Enqueue(ctx, call)
}

func (*hostMemory) wait(ctx context.Context, c *comm.Comm) error { return c.Queue().Wait(ctx) }

func (*hostMemory) save(b comm.Buffer, to []byte) error {
	copy(to, b.Bytes())
	return nil
}

func (*hostMemory) restore(b comm.Buffer, from []byte) error {
	copy(b.Bytes(), from)
	return nil
}

func (h *hostMemory) close() (err error) {
	for _, mem := range h.allocations {
		err = errors.Join(err, comm.Free(mem))
	}
	return err
}

// scale can add only to float32 and float64.
func (h *hostMemory) scale(dst, src comm.Buffer, factor float64, add bool) error {
	switch {
	case factor == 0 && add:
	case factor == 0:
		clear(dst.Bytes())
	case factor == 1 && !add && dst.Type() == src.Type():
		copy(dst.Bytes(), src.Bytes())
	default:
		for from := 0; from < src.Len(); from += chunk {
			to := min(from+chunk, src.Len())
			h.scaleChunk(dst.Range(from, to), src.Range(from, to), factor, add)
		}
	}
	return nil
}

func (h *hostMemory) scaleChunk(dst, src comm.Buffer, factor float64, add bool) {
	temporary := func(which int, t comm.DataType) comm.Buffer {
		return comm.Bytes(hostmem.AsBytes(h.scratch[which][:])[:src.Len()*t.Size()], t)
	}
	// step writes to dst if it is the last, and otherwise to scratch.
	step := func(last bool, which int, t comm.DataType) comm.Buffer {
		if last && !add && t == dst.Type() {
			return dst
		}
		return temporary(which, t)
	}
	if src.Type().Size() == 2 {
		src = h.reduce(step(factor == 1, 0, comm.TypeFloat32), comm.Sum, src)
	}
	if factor != 1 {
		src = h.reduce(step(true, 0, src.Type()), comm.ScaledSum(factor), src)
	}
	// The kernels do not convert between float32 and float64.
	switch wide := dst.Type() == comm.TypeFloat64; {
	case wide && src.Type() == comm.TypeFloat32:
		src = convert[float64, float32](step(true, 1, comm.TypeFloat64), src)
	case !wide && src.Type() == comm.TypeFloat64:
		src = convert[float32, float64](step(true, 1, comm.TypeFloat32), src)
	}
	if add {
		h.reduce(dst, comm.Sum, src, dst)
	} else if src != dst {
		h.reduce(dst, comm.Sum, src)
	}
}

// reduce returns dst, which like the sources is of one type or of its accumulator's.
func (h *hostMemory) reduce(dst comm.Buffer, op comm.Op, srcs ...comm.Buffer) comm.Buffer {
	p, t := &h.pass, dst.Type()
	*p = kernels.Pass{Dsts: append(p.Dsts[:0], dst.Bytes()), Srcs: p.Srcs[:0], Count: dst.Len()}
	for _, src := range srcs {
		p.Srcs = append(p.Srcs, src.Bytes())
	}
	if from := srcs[0].Type(); from.Size() < t.Size() {
		t, p.Partial = from, true
	} else if from != t {
		p.Wide = len(srcs)
	}
	reducer := kernels.NewReducer(t, op, 1)
	reducer.Reduce(p)
	return dst
}

func convert[To, From Float](dst, src comm.Buffer) comm.Buffer {
	to := hostmem.As[To](dst.Bytes())
	for i, v := range hostmem.As[From](src.Bytes()) {
		to[i] = To(v)
	}
	return dst
}
