// The device engine: a kernel per reduction, each of which runs any plan.
//
// Each thread block is a lane. It runs one channel of the plan on its own
// share of the chunks, and meets only the same lane of its peers. Sequence
// numbers live in device memory, so a captured launch can be replayed.
#include "launch.cuh"

#ifndef GOCCL_EMULATED
#define KERNEL(name, Parameter, ...) \
  extern "C" __global__ void __launch_bounds__(THREADS, 2) name(const __grid_constant__ Parameter p) { __VA_ARGS__(p); }
#else
#define KERNEL(name, Parameter, ...) \
  extern "C" void name(const void* p) { __VA_ARGS__(*(const Parameter*)p); }
#endif

KERNEL(transfer, TransferArgs, run_transfers)
KERNEL(put_table, PutArgs, run_put)

// KernelName in kernels.go gives these names.
#define KERNELS(name, Op) KERNEL(bulk_##name, Args, run<Op, false>) KERNEL(lines_##name, Args, run<Op, true>)
#define INTEGER(bits)                          \
  KERNELS(sum_int##bits, IntSum<u##bits>)      \
  KERNELS(prod_int##bits, IntProd<u##bits>)    \
  KERNELS(avg_int##bits, IntAvg<u##bits>)      \
  KERNELS(bitwise_int##bits, Bitwise<u##bits>) \
  KERNELS(extreme_int##bits, IntExtreme<u##bits>)
#define FLOAT(name, Format)               \
  KERNELS(sum_##name, FloatSum<Format>)   \
  KERNELS(prod_##name, FloatProd<Format>) \
  KERNELS(scaledsum_##name, FloatScaled<Format>)

INTEGER(8) INTEGER(16) INTEGER(32) INTEGER(64)
FLOAT(float8, Quarter) FLOAT(float16, Half) FLOAT(bfloat16, Brain) FLOAT(float32, Single) FLOAT(float64, Double)
KERNELS(extreme_float8, FloatExtreme<u8>)
KERNELS(extreme_float16, FloatExtreme<u16>)
KERNELS(extreme_float32, FloatExtreme<u32>)
KERNELS(extreme_float64, FloatExtreme<u64>)
