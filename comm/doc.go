// Package comm runs collective operations among the ranks of a job, over host
// and CUDA memory.
//
// A rank joins with [Init], [InitAll], [InitLocal] or [InitRank], and gets a
// [Comm]. Every rank must then make the same calls in the same order, each from
// a goroutine of its own.
//
// # Failure
//
// A call with bad arguments returns an error that wraps [ErrArgument]. It has
// touched nothing and does not count as made. Any other error is final: the
// call, or the next one, fails on every rank with the first cause, and the
// communicator can only be closed. A context that ends is such a cause.
//
// When a blocking call returns, with an error too, no peer or kernel uses its
// buffers any more. After an error dst is undefined. A src that is not also
// dst is never written.
//
// # Numbers
//
// All ranks get the same bits, and the same job gets the same bits on every
// run. Floats of 16 bits are accumulated in float32 and rounded once, to
// nearest even; across hosts, an AllReduce that is not reproducible may also
// round each host's result. Integer sums and products wrap. An integer average
// truncates, and for types of up to 32 bits does not wrap. Min and Max
// propagate NaN.
package comm
