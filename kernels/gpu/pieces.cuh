// Fusion. The small calls of a group are copied into one buffer, take one
// collective there and are copied out again, all in one launch.
#pragma once
#include "copy.cuh"

// A warp copies a piece.
INLINE void copy_pieces(const Args& a, bool unpack) {
  const u32 warps = blockDim.x / WARP;
#pragma unroll 1
  for (u32 i = threadIdx.x / WARP * gridDim.x + blockIdx.x; i < a.piece_count; i += warps * gridDim.x) {
    const Piece piece = a.pieces[i];
    const char* from = unpack ? a.dst + piece.offset : piece.src;
    char* to = unpack ? piece.dst : a.src + piece.offset;
    if (unpack ? piece.dst : piece.src) copy_bytes(Crew{0, 1, nullptr}, from, [=](u32) { return to; }, 1, piece.bytes);
  }
}

// meet_lanes is a barrier for the whole launch, all of whose blocks are resident.
INLINE bool meet_lanes(const Args& a) {
  bool ok = true;
  __syncthreads();
  // Peers and NICs may read what this block has packed.
  const bool lent = a.flags & (EXPOSE | NIC_LOANS);
  if (gridDim.x == 1 && !lent) return true;
  if (threadIdx.x == 0) {
    u64 meeting = load_acquire(&a.tally->meetings);
    lent ? fence_sequential() : fence_on_gpu();
    if (draw(&a.tally->arrived, gridDim.x - 1) == gridDim.x - 1) {
      lent ? fence_sequential() : fence_on_gpu();
      store_relaxed(&a.tally->meetings, meeting + 1);
    }
    for (Patience patience{a.status}; ok && load_acquire(&a.tally->meetings) == meeting;) {
      ok = patience.lasts() || report(a.status, ABORTED, 0);
    }
  }
  return !__syncthreads_or(!ok);
}
