// Package comm runs collective operations among the ranks of a job, over host
// and CUDA memory.
//
// A rank joins with [Init], [InitAll], [InitLocal] or [InitRank], and gets a
// [Comm]. Every rank must then make the same calls in the same order, each from
// a goroutine of its own. Calls take a [Buffer], such as that of [Slice] or
// [Device], with the destination first as in copy.
//
// The methods of Comm block. Each collective is also a function that returns a
// [Call], for [Comm.Group], for a CUDA stream with [Comm.Stream], or for the
// background with [Comm.Queue]. [Comm.Split] makes communicators of some ranks.
//
// Settings come from the environment, under NCCL's names. NCCL_DEBUG=INFO logs
// each link, [Comm.Counters] counts the traffic, and the command goccl status
// shows where each rank of a running job is.
//
// # Failure
//
// A call with bad arguments returns an error that wraps [ErrArgument]. It has
// touched nothing and does not count as made. Any other error is final: the
// call, or the next one, fails on every rank with the first cause. A context that
// ends is such a cause. The communicator can then be closed, or replaced with one
// of the survivors by [Comm.Shrink].
//
// When a blocking call returns, with an error too, no peer or kernel uses its
// buffers any more. After an error dst is undefined. A src that is not also
// dst is never written.
//
// # Numbers
//
// All ranks get the same bits, and the same job gets the same bits on every
// run. Floats of 8 and 16 bits are accumulated in float32 and rounded once, to
// nearest even; across hosts, an AllReduce that is not reproducible may also
// round each host's result. Integer sums and products wrap. An integer average
// truncates, and for types of up to 32 bits does not wrap. Min and Max
// propagate NaN.
package comm
