// Fusion. The small calls of a group are copied into one buffer, reduced there
// and copied out again, all in one launch.
#pragma once
#include "block.cuh"

// A warp copies a piece.
INLINE void copy_pieces(const Args& a, bool unpack) {
  constexpr u32 IN_FLIGHT = 4;
  const u32 warps = blockDim.x / WARP, thread = threadIdx.x % WARP;
#pragma unroll 1
  for (u32 i = threadIdx.x / WARP * gridDim.x + blockIdx.x; i < a.piece_count; i += warps * gridDim.x) {
    const Piece piece = a.pieces[i];
    const char* from = unpack ? a.dst + piece.offset : piece.src;
    char* to = unpack ? piece.dst : a.src + piece.offset;
    u32 whole = ((u64)from | (u64)to) % 16 ? 0 : piece.bytes / 16 * 16;
#pragma unroll 1
    for (u32 at = 16 * thread; at < whole; at += 16 * WARP * IN_FLIGHT) {
      uint4 v[IN_FLIGHT] = {};
#pragma unroll
      for (u32 k = 0; k < IN_FLIGHT; k++) {
        if (at + 16 * WARP * k < whole) v[k] = load16(from + at + 16 * WARP * k);
      }
#pragma unroll
      for (u32 k = 0; k < IN_FLIGHT; k++) {
        if (at + 16 * WARP * k < whole) store16(to + at + 16 * WARP * k, v[k]);
      }
    }
#pragma unroll 4
    for (u32 at = whole + thread; at < piece.bytes; at += WARP) to[at] = from[at];
  }
}

// meet_lanes is a barrier for the whole launch, all of whose blocks are resident.
INLINE bool meet_lanes(const Args& a) {
  bool ok = true;
  __syncthreads();
  if (threadIdx.x == 0) {
    u64 meeting = load_acquire(&a.tally->meetings);
    fence_sequential();  // peers will read what this block has packed
    if (draw(&a.tally->arrived, gridDim.x - 1) == gridDim.x - 1) store_release(&a.tally->meetings, meeting + 1);
    for (Patience patience{a.status}; ok && load_acquire(&a.tally->meetings) == meeting;) {
      ok = patience.lasts() || report(a.status, ABORTED, 0);
    }
  }
  return !__syncthreads_or(!ok);
}
