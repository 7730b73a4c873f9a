// The fused pass over plain memory: every source read once, every destination
// written once.
#pragma once
#include "block.cuh"
#include "ops.cuh"

template <class T, int N> struct Pack {
  T v[N];
};

template <class T, int N> INLINE Pack<T, N> load_pack(const char* base, u64 index) {
  const char* p = base + index * sizeof(Pack<T, N>);
  if constexpr (N == 1) {
    return {*(const volatile T*)p};
  } else {
    Pack<uint4, N * sizeof(T) / 16> raw;
#pragma unroll
    for (u32 i = 0; i < sizeof raw / 16; i++) raw.v[i] = load16(p + 16 * i);
    return bit_cast<Pack<T, N>>(raw);
  }
}

template <class T, int N> INLINE void store_pack(char* base, u64 index, const Pack<T, N>& pack) {
  char* p = base + index * sizeof pack;
  if constexpr (N == 1) {
    *(T*)p = pack.v[0];
  } else {
    auto raw = bit_cast<Pack<uint4, N * sizeof(T) / 16>>(pack);
#pragma unroll
    for (u32 i = 0; i < sizeof raw / 16; i++) store16(p + 16 * i, raw.v[i]);
  }
}

// Bulk covers the first srcs + dsts ports. The warps that share the pass, of
// one block or of several, are numbered from 0.
struct Bulk {
  u64 count;
  u32 warp, warps;
  // If set, warps draw their next tile here. Multiprocessors get unequal
  // bandwidth, so with equal shares the pass would wait for the slowest.
  u32* tickets;
  bool aligned;  // all ports are on 16-byte boundaries
  u32 srcs, dsts, wide, partial;
  u32 first_dst;  // srcs, or one more to pass over a copy onto itself

  template <class P, int U> INLINE void scatter(const P (&packs)[U], u64 skip, u64 i, u64 end) const {
#pragma unroll 1
    for (u32 d = first_dst; d < srcs + dsts; d++) {
#pragma unroll
      for (int u = 0; u < U; u++) {
        if (i + u * WARP < end) store_pack(ports()[d].at + skip * sizeof packs[0].v[0], i + u * WARP, packs[u]);
      }
    }
  }

  // fold handles U packs of N elements, a warp apart from pack i. A thread
  // keeps those of S sources in flight.
  template <int N, int U, int S, class Op> INLINE void fold(const Op& op, u64 skip, u64 i, u64 end) const {
    using T = typename Op::T;
    using A = typename Op::A;
    constexpr bool SAME_WIDTH = sizeof(A) == sizeof(T);
    Pack<A, N> acc[U] = {};
    u32 s = 0;
    if constexpr (!SAME_WIDTH) {
      for (; s < wide; s++) {
#pragma unroll
        for (int u = 0; u < U; u++) {
          if (i + u * WARP >= end) continue;
          auto in = load_pack<A, N>(ports()[s].at + skip * sizeof(A), i + u * WARP);
#pragma unroll
          for (int e = 0; e < N; e++) acc[u].v[e] = s == 0 ? in.v[e] : op.combine(acc[u].v[e], in.v[e]);
        }
      }
    }
    for (; s < srcs; s += S) {
      Pack<T, N> in[S][U] = {};
#pragma unroll
      for (int k = 0; k < S * U; k++) {
        u64 at = i + k % U * WARP;
        if (s + k / U < srcs && at < end) in[k / U][k % U] = load_pack<T, N>(ports()[s + k / U].at + skip * sizeof(T), at);
      }
#pragma unroll
      for (int k = 0; k < S; k++) {
        if (s + k >= srcs) break;
#pragma unroll
        for (int e = 0; e < U * N; e++) {
          T x = in[k][e / N].v[e % N];
          A value = op.widen(x);
          if constexpr (SAME_WIDTH) value = s + k < wide ? bit_cast<A>(x) : value;
          A& sum = acc[e / N].v[e % N];
          sum = s + k == 0 ? value : op.combine(sum, value);
        }
      }
    }
    if (partial) {
      return scatter(acc, skip, i, end);
    }
    Pack<T, N> out[U];
#pragma unroll
    for (int e = 0; e < U * N; e++) out[e / N].v[e % N] = op.finish(acc[e / N].v[e % N]);
    scatter(out, skip, i, end);
  }

  // sweep handles `end` packs, after the first `skip` elements.
  template <int N, int U, int S, class Op> INLINE void sweep(const Op& op, u64 skip, u64 end) const {
    constexpr u32 FOLD = U * WARP, LONG_TILE = 4;
    bool drawn = N > 1 && tickets && end > 2 * LONG_TILE * FOLD * warps && end >> 36 == 0;
    u32 folds = drawn ? LONG_TILE : 1, last = (end - 1) / (LONG_TILE * FOLD);
    for (u64 tile = warp; tile * folds * FOLD < end;) {
      // Each tile draws once, so the last draw leaves the counter at 0.
      u32 ticket = drawn && threadIdx.x % WARP == 0 ? draw(tickets, last) : 0;
#pragma unroll 1
      for (u32 f = 0; f < folds; f++) fold<N, U, S>(op, skip, (tile * folds + f) * FOLD + threadIdx.x % WARP, end);
      tile = warps + (drawn ? from_first_of_warp(ticket) : tile);
    }
  }

  // head returns the elements before all ports reach a 16-byte boundary
  // together, or count if they never do.
  INLINE u64 head(u32 size, bool mixed_widths) const {
    u32 first = (u64)ports()[0].at, differ = mixed_widths ? first : 0;
#pragma unroll 1
    for (u32 o = 1; o < srcs + dsts; o++) differ |= first ^ (u32)(u64)ports()[o].at;
    u64 elements = (0 - first) % 16 / size;
    return differ % 16 || elements > count ? count : elements;
  }

  // run is the whole pass. A copy is a sum of one source.
  template <class Op, bool COPYING = false> INLINE void run(const Op& op) const {
    using T = typename Op::T;
    constexpr int N = 16 / sizeof(T), SPREAD = sizeof(typename Op::A) / sizeof(T);
    u64 start = aligned ? 0 : head(sizeof(T), SPREAD > 1 && (wide || partial));
    u64 packs = (count - start) / N, tail = start + packs * N;
    if constexpr (COPYING) {
      sweep<N, 4, 1>(op, start, packs);
    } else if constexpr (sizeof(T) < 4 || SPREAD > 1) {  // these have no registers for more
      sweep<N, 1, (SPREAD > 2 ? 1 : 4)>(op, start, packs);
    } else if (srcs > 2) {
      sweep<N, 1, 4>(op, start, packs);
    } else {
      sweep<N, 2, 2>(op, start, packs);
    }
    if (packs * N == count) return;
#pragma unroll 1
    for (int end = 0; end < 2; end++) {
      sweep<1, (COPYING ? 4 : 2), (COPYING ? 1 : 2)>(op, end ? tail : 0, end ? count - tail : start);
    }
  }
};
