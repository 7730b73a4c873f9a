// What kernel source sees in place of CUDA's built-ins when compiled for the CPU.
// A kernel is then `extern "C" void NAME(const void* args)`, run once per thread.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define __device__
#define __global__
#define __forceinline__
#define __noinline__
#define __launch_bounds__(...)

struct emulated_index {
  unsigned x;
};
extern __thread emulated_index threadIdx, blockIdx, blockDim, gridDim;

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

// Every thread of a block must reach the same barrier, or the process aborts.
int __syncthreads_or(int predicate, const char* file = __builtin_FILE(), int line = __builtin_LINE());

inline void __syncthreads(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  __syncthreads_or(0, file, line);
}

// The block's dynamic shared memory, which starts as junk.
void* emulated_shared();

// Every spin loop calls this: nothing else lets the block's other threads run.
void emulated_pause();
