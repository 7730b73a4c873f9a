// The device engine: a kernel per reduction, each of which runs any plan.
//
// Each thread block is a lane. It runs one channel of the plan on its own
// share of the chunks, and meets only the same lane of its peers. Sequence
// numbers live in device memory, so a captured launch can be replayed.
#include "lines.cuh"
#include "steps.cuh"

constexpr int THREADS = 512;

// enter copies the lane's links and code to shared memory, with one load a
// thread. It returns false if the lane must not run.
INLINE bool enter(const Args& a, const char* code) {
  constexpr u32 LINK_PIECES = sizeof(Link) / 16;
  const u32 link_pieces = a.link_count * LINK_PIECES;
  Lane* lane = a.lanes + blockIdx.x;
  u32 busy = 0, failed = 0;
  await_previous_kernel();
  if (threadIdx.x == blockDim.x - 1) busy = swap_word(&lane->running, 1), failed = lane->failed;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < link_pieces + a.cached_bytes / 16; i += blockDim.x) {
    const uint4* piece = (const uint4*)code + (i - link_pieces);
    if (i < link_pieces) piece = (const uint4*)&stored_link(a, i / LINK_PIECES) + i % LINK_PIECES;
    ((uint4*)links(a))[i] = load16(piece);
  }
  if (busy || failed) report(a.status, busy ? OVERLAP : ABORTED, 0);
  return !__syncthreads_or(busy || failed);
}

INLINE void leave(const Args& a, bool ok) {
  __syncthreads();
  if (threadIdx.x != 0) return;
  a.lanes[blockIdx.x].running = 0;
  if (!ok) a.lanes[blockIdx.x].failed = 1;
  if (a.flags & NOTIFY) {
    if (increment(a.finished) + 1 == a.finished_target) store_release(&a.status->done, a.finished_target);
  } else if (a.flags & COUNTED) {
    increment_blindly(a.finished);
  }
}

template <class Op, bool IN_LINES> INLINE void run(const Args& a) {
  Channel c = {nullptr, 0, blockIdx.x, gridDim.x};
  if (a.channels > 1) c = {nullptr, blockIdx.x % a.channels, blockIdx.x / a.channels, gridDim.x / a.channels};
  const char* code = a.programs + c.number * a.program_bytes;
  c.code = (const Program*)(IN_LINES || a.cached_bytes ? program_cache(a) : code);
  if constexpr (IN_LINES) {
    leave(a, enter(a, code) && run_lines<Op>(a, c));
  } else {
    // The pass needs the registers, and a spilled one is lost from L1 at every acquire.
    Channel& shared = *(Channel*)shared_memory();
    if (threadIdx.x == 0) shared = c;
    leave(a, enter(a, code) && run_bulk<Op>(a, shared));
  }
}

#ifndef GOCCL_EMULATED
#define KERNEL(name, ...) \
  extern "C" __global__ void __launch_bounds__(THREADS, 2) name(const __grid_constant__ Args a) { run<__VA_ARGS__>(a); }
#else
#define KERNEL(name, ...) \
  extern "C" void name(const void* args) { run<__VA_ARGS__>(*(const Args*)args); }
#endif

// KernelName in kernels.go gives these names.
#define KERNELS(name, Op) KERNEL(bulk_##name, Op, false) KERNEL(lines_##name, Op, true)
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
