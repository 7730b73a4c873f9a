package ddp

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"slices"

	"github.com/goccl/goccl/comm"
)

// Param is one tensor of the model. Its elements are floats of 16 bits or more.
type Param struct {
	Value comm.Buffer
	// Grad has the type and length of Value, and is copied to its bucket and back.
	// Leave it zero, and use [Replica.Grad], to compute in the bucket itself.
	Grad comm.Buffer
}

// Float is a Go type of a parameter's elements.
type Float interface{ ~float32 | ~float64 }

// Slices is a Param in host memory. If grad is nil, [Grad] provides it.
func Slices[T Float](value, grad []T) Param {
	if grad == nil {
		return Param{Value: comm.Slice(value)}
	}
	return Param{comm.Slice(value), comm.Slice(grad)}
}

type tensor struct {
	Param
	wire   comm.Buffer // its part of a bucket, which may be Grad itself
	sum    comm.Buffer // of the passes given to Accumulate, each times its examples
	bucket int
	ready  bool
}

type bucket struct {
	comm.Buffer
	tensors, missing int
}

func refuse(format string, args ...any) error {
	return fmt.Errorf("%w: ddp: %s", comm.ErrArgument, fmt.Sprintf(format, args...))
}

func bytesOf(b comm.Buffer) int { return b.Len() * b.Type().Size() }

func (p Param) hasGrad() bool { return p.Grad != comm.Buffer{} }

func check(params []Param, o *options) error {
	switch {
	case !slices.ContainsFunc(params, func(p Param) bool { return p.Value.Len() != 0 }):
		return refuse("there are no parameters")
	case o.bucketBytes < 0:
		return refuse("WithBucketBytes: %d is negative", o.bucketBytes)
	case o.mirror.fill == nil || o.mirror.apply == nil:
		return refuse("WithMirror: a function is nil")
	case o.steps < 0:
		return refuse("WithSteps: %d is negative", o.steps)
	}
	onDevice := params[0].Value.OnDevice()
	var all []named
	for i, p := range params {
		all = append(all, named{p.Value, "parameter", i})
		if p.hasGrad() {
			all = append(all, named{p.Grad, "gradient", i})
		}
	}
	for i, b := range o.state {
		all = append(all, named{b, "state", i})
	}
	for _, b := range all {
		if err := b.Err(); err != nil {
			return fmt.Errorf("%w (%v)", err, b)
		}
		if b.OnDevice() != onDevice && (b.OnDevice() || b.kind != "state") {
			return refuse("%v and parameter 0 are not both in host memory, or both in device memory", b)
		}
	}
	for i, p := range params {
		switch t := p.Value.Type(); {
		case !t.Float() || t.Size() < 2:
			return refuse("parameter %d is of %v, not of a float of 16 bits or more", i, t)
		case p.hasGrad() && (p.Grad.Type() != t || p.Grad.Len() != p.Value.Len()):
			return refuse("parameter %d has %d %v, but its gradient has %d %v", i, p.Value.Len(), t, p.Grad.Len(), p.Grad.Type())
		}
	}
	return checkApart(all)
}

type named struct {
	comm.Buffer
	kind  string
	index int
}

func (n named) String() string { return fmt.Sprint(n.kind, " ", n.index) }

func checkApart(all []named) error {
	all = slices.DeleteFunc(all, func(b named) bool { return b.Len() == 0 })
	slices.SortStableFunc(all, func(a, b named) int { return cmp.Compare(a.Pointer(), b.Pointer()) })
	for i := 1; i < len(all); i++ {
		if a, b := all[i-1], all[i]; b.Pointer()-a.Pointer() < uintptr(bytesOf(a.Buffer)) {
			return refuse("%v overlaps %v; list a shared tensor once", a, b)
		}
	}
	return nil
}

// fingerprint covers what all ranks must have in common.
func fingerprint(params []Param, o *options) int64 {
	h := fnv.New64a()
	fmt.Fprintln(h, len(params), o.bucketBytes, o.bfloat16)
	for _, b := range replicated(params, o) {
		fmt.Fprintln(h, b.Len(), b.Type(), b.OnDevice())
	}
	return int64(h.Sum64())
}

// replicated lists the buffers that are the same on all ranks between steps.
func replicated(params []Param, o *options) []comm.Buffer {
	buffers := make([]comm.Buffer, 0, len(params)+len(o.state))
	for _, p := range params {
		buffers = append(buffers, p.Value)
	}
	return append(buffers, o.state...)
}

// alignment suits cache lines and the vector loads of a GPU.
const alignment = 64

// An arena lays out buffers in one allocation, which is made last.
type arena struct {
	bytes int
	parts []part
}

type part struct {
	into          *comm.Buffer
	offset, count int
	t             comm.DataType
}

func (a *arena) reserve(into *comm.Buffer, count int, t comm.DataType) {
	a.parts = append(a.parts, part{into, a.bytes, count, t})
	a.bytes += (count*t.Size() + alignment - 1) &^ (alignment - 1)
}

func (a *arena) allocate(c *comm.Comm, m memory) error {
	all, err := m.alloc(c, a.bytes)
	if err != nil {
		return err
	}
	for _, p := range a.parts {
		if all.OnDevice() {
			*p.into = comm.Device(all.Pointer()+uintptr(p.offset), p.count, p.t)
		} else {
			*p.into = comm.Bytes(all.Bytes()[p.offset:][:p.count*p.t.Size()], p.t)
		}
	}
	return nil
}

// layOut fills buckets from the last parameter to the first, the usual order of a backward pass.
func (r *Replica) layOut(params []Param, o *options) error {
	limit := cmp.Or(o.bucketBytes, r.memory.bucketBytes())
	r.tensors = make([]tensor, len(params))
	var a arena
	var spans []part
	for i, p := range slices.Backward(params) {
		t, wireType := &r.tensors[i], p.Value.Type()
		if o.bfloat16 && wireType.Size() > 2 {
			wireType = comm.TypeBFloat16
		}
		last := len(spans) - 1
		if last < 0 || spans[last].t != wireType || a.bytes-spans[last].offset >= limit {
			spans, r.buckets, last = append(spans, part{offset: a.bytes, t: wireType}), append(r.buckets, bucket{}), last+1
		}
		t.Param, t.bucket = p, last
		a.reserve(&t.wire, p.Value.Len(), wireType)
		if !p.hasGrad() && wireType == p.Value.Type() {
			alias := a.parts[len(a.parts)-1]
			alias.into = &t.Grad
			a.parts = append(a.parts, alias)
		}
		spans[last].count = (a.bytes - spans[last].offset) / wireType.Size()
		r.buckets[last].tensors++
	}
	for i, p := range params {
		if !p.hasGrad() && o.bfloat16 && p.Value.Type().Size() > 2 {
			a.reserve(&r.tensors[i].Grad, p.Value.Len(), p.Value.Type())
		}
	}
	for i, span := range spans {
		span.into = &r.buckets[i].Buffer
		a.parts = append(a.parts, span)
	}
	return a.allocate(r.comm, r.memory)
}
