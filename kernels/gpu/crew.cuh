// How warps share a pass over plain memory.
#pragma once
#include "block.cuh"

// A Crew is the warps that share a pass, of one block or of several, numbered from 0.
struct Crew {
  u32 warp, warps;
  // If set, warps draw their next tile here. Multiprocessors get unequal
  // bandwidth, so with equal shares the pass would wait for the slowest.
  u32* tickets;

  // deal calls fold for each of the warp's stretches of FOLD packs, with the thread's first
  // pack and with how many are left from there. That is less than 1 past the end, and is
  // cut off above FOLD: 64-bit comparisons would cost registers that the passes lack.
  template <int FOLD, bool MAY_DRAW, class Fold> INLINE void deal(u64 packs, Fold fold) const {
    constexpr u32 LONG_TILE = 4;
    const bool drawn = MAY_DRAW && tickets && packs > 2 * LONG_TILE * FOLD * warps && packs >> 36 == 0;
    const u32 tile = drawn ? LONG_TILE * FOLD : FOLD;
    u32 ticket = 0;
#pragma unroll 1
    for (u64 i = (u64)warp * tile; i < packs;) {
      const u32 thread = thread_index() % WARP;
      // Each tile draws once, so the last draw leaves the counter at 0.
      if (drawn && i % (LONG_TILE * FOLD) == 0 && thread == 0) ticket = draw(tickets, (packs - 1) / (LONG_TILE * FOLD));
      fold(i + thread, (int)(packs - i < 2 * FOLD ? packs - i : 2 * FOLD) - (int)thread);
      if (i += drawn ? FOLD : FOLD * warps; drawn && i % (LONG_TILE * FOLD) == 0) {
        i = (u64)(warps + from_thread_of_warp(ticket, 0)) * (LONG_TILE * FOLD);
      }
    }
  }
};
