package ddp

import "github.com/goccl/goccl/comm"

// Option adjusts [New]. All ranks give the same, except for [WithStream] and [WithSteps].
type Option func(*options)

type options struct {
	state       []comm.Buffer
	bucketBytes int
	bfloat16    bool
	stream      uintptr
	steps       int
	mirror      mirror
}

type mirror struct{ fill, apply func() error }

// WithState names what else a step changes, such as the optimiser's moments and
// counters. It is broadcast with the parameters, at the start and after a lost rank.
// It may be of any type, and in host memory even if the parameters are on a GPU.
func WithState(buffers ...comm.Buffer) Option {
	return func(o *options) { o.state = append(o.state, buffers...) }
}

// WithMirror is for a framework whose tensors move, or are out of reach. The values
// and state given to New are then only a place for copies: fill copies the framework's
// tensors there, and apply copies them back. In New and after a lost rank, the rank
// that sends calls fill and the rest call apply. Neither may call the Replica.
func WithMirror(fill, apply func() error) Option {
	return func(o *options) { o.mirror = mirror{fill, apply} }
}

// WithBucketBytes is the size from which a bucket takes no further gradient. Smaller
// ones start sooner, and cost more calls. 0 is the default: 1 MiB in host memory,
// and 25 MiB on a GPU.
func WithBucketBytes(bytes int) Option { return func(o *options) { o.bucketBytes = bytes } }

// WithBFloat16 sends float32 and float64 gradients as bfloat16. They are rounded to
// nearest even, and summed in float32; all ranks still get the same bits.
func WithBFloat16() Option { return func(o *options) { o.bfloat16 = true } }

// WithStream names the CUDA stream on which the caller computes gradients and
// updates parameters. The default is CUDA's legacy default stream.
func WithStream(handle uintptr) Option { return func(o *options) { o.stream = handle } }

// WithSteps resumes from a checkpoint that was taken after so many steps. Like the
// parameters and the state, only rank 0 needs to have read it.
func WithSteps(done int) Option { return func(o *options) { o.steps = done } }
