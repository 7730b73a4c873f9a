// Package nvml asks NVIDIA's management library about the host's GPUs.
//
// The library is opened by [GPUs], not at start, so a program runs where it is
// absent. That relies on lazy binding: a program linked with "-z now" needs the
// build tag nonvml, which like CGO_ENABLED=0 leaves NVML out.
package nvml
