// Package kernels reduces and copies host memory, in one fused pass over any
// number of inputs and outputs.
//
// On amd64 the work is done by generated AVX-512 or AVX2 assembly; elsewhere,
// and under the noasm build tag, by portable Go. [Tier] tells which.
//
// # Numerics
//
// Results are the same, bit for bit, on every tier and at every alignment.
//
//   - Sources are combined strictly left to right in the [Accumulator] type.
//   - Integer Sum and Prod wrap.
//   - Integer Avg sums types of up to 32 bits in int64, and 64-bit types in
//     their own type, wrapping. It then divides by the rank count, truncating
//     toward zero.
//   - Floating-point Avg is the IEEE quotient of the sum and the rank count.
//   - BFloat16 has the range of its accumulator, so its sum could overflow where
//     the mean fits. Avg therefore multiplies each narrow source by
//     s = [AvgScale] on widening, and finishes by dividing by ranks*s. Partial
//     results carry s.
//   - [ScaledSum] rounds its factor to the accumulator's type, and multiplies
//     the whole sum by it before narrowing. Partial results do not carry it.
//   - No multiplication is fused with an addition, and denormals are kept.
//   - Narrowing rounds to nearest, ties to even.
//   - Float8E4M3 and Float8E5M2 are the OCP formats, as are CUDA's __nv_fp8
//     types. E4M3 has no infinity, and its NaN is the magnitude 0x7f. Narrowing
//     to either saturates, as in CUDA and NCCL: whatever is beyond the largest
//     finite value (448 and 57344), infinity too, becomes that value. Min and Max
//     do not narrow, so they keep an infinity.
//   - Min and Max propagate NaN and order -0 below +0.
//   - Every NaN that a reduction stores, finished or partial, is canonical: the
//     sign is clear and all other bits are set.
//
// # Misuse
//
// Callers check their users' arguments first. A [Pass] that breaks its contract
// is a bug in the caller, and panics before any memory is written.
package kernels

//go:generate go run -C _gen . ../reduce_amd64.s
