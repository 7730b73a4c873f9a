// A reduction over plain memory, in one pass: every source read once, every destination
// written once.
#pragma once
#include "crew.cuh"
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

// Bulk covers the first srcs + dsts spans.
struct Bulk {
  Crew crew;
  bool aligned;  // all spans are on 16-byte boundaries
  u32 srcs, dsts, wide, partial;

  template <class P, int U> INLINE void scatter(const P (&packs)[U], u64 first, int left) const {
#pragma unroll 1
    for (u32 d = srcs; d < srcs + dsts; d++) {
      char* to = spans()[d].at + first * sizeof packs[0].v[0];
#pragma unroll
      for (int u = 0; u < U; u++) {
        if (u * WARP < left) store_pack(to, u * WARP, packs[u]);
      }
    }
  }

  // fold handles U packs of N elements, a warp apart from element `first` on. A thread
  // keeps those of S sources in flight.
  template <int N, int U, int S, class Op> INLINE void fold(const Op& op, u64 first, int left) const {
    using T = typename Op::T;
    using A = typename Op::A;
    constexpr bool SAME_WIDTH = sizeof(A) == sizeof(T);
    Pack<A, N> acc[U] = {};
    u32 s = 0;
    if constexpr (!SAME_WIDTH) {
      for (; s < wide; s++) {
#pragma unroll
        for (int u = 0; u < U; u++) {
          if (u * WARP >= left) continue;
          auto in = load_pack<A, N>(spans()[s].at + first * sizeof(A), u * WARP);
#pragma unroll
          for (int e = 0; e < N; e++) acc[u].v[e] = s == 0 ? in.v[e] : op.combine(acc[u].v[e], in.v[e]);
        }
      }
    }
    for (; s < srcs; s += S) {
      Pack<T, N> in[S][U] = {};
#pragma unroll
      for (int k = 0; k < S; k++) {
        if (s + k >= srcs) break;
        const char* from = spans()[s + k].at + first * sizeof(T);
#pragma unroll
        for (int u = 0; u < U; u++) {
          if (u * WARP < left) in[k][u] = load_pack<T, N>(from, u * WARP);
        }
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
      return scatter(acc, first, left);
    }
    Pack<T, N> out[U];
#pragma unroll
    for (int e = 0; e < U * N; e++) out[e / N].v[e % N] = op.finish(acc[e / N].v[e % N]);
    scatter(out, first, left);
  }

  // sweep handles `end` packs, after the first `skip` elements.
  template <int N, int U, int S, class Op> INLINE void sweep(const Op& op, u64 skip, u64 end) const {
    crew.deal<U * WARP, (N > 1)>(end, [&](u64 i, int left) { fold<N, U, S>(op, skip + i * N, left); });
  }

  // head returns the elements before all spans reach a 16-byte boundary
  // together, or count if they never do.
  INLINE u64 head(u32 size, bool mixed_widths) const {
    const u64 count = spans()->count;
    u32 first = (u64)spans()[0].at, differ = mixed_widths ? first : 0;
#pragma unroll 1
    for (u32 o = 1; o < srcs + dsts; o++) differ |= first ^ (u32)(u64)spans()[o].at;
    u64 elements = (0 - first) % 16 / size;
    return differ % 16 || elements > count ? count : elements;
  }

  // run is the whole pass.
  template <class Op> INLINE void run(const Op& op) const {
    using T = typename Op::T;
    constexpr int N = 16 / sizeof(T), SPREAD = sizeof(typename Op::A) / sizeof(T);
    u64 start = aligned ? 0 : head(sizeof(T), SPREAD > 1 && (wide || partial));
    const u64 packs = (spans()->count - start) / N;
    if constexpr (sizeof(T) < 4 || SPREAD > 1) {  // these have no registers for more
      sweep<N, 1, (SPREAD > 2 ? 1 : 4)>(op, start, packs);
    } else if (srcs > 2) {
      sweep<N, 1, 4>(op, start, packs);
    } else {
      sweep<N, 2, 2>(op, start, packs);
    }
    const u64 count = spans()->count, tail = start + packs * N;
    if (packs * N == count) return;
#pragma unroll 1
    for (int end = 0; end < 2; end++) sweep<1, (sizeof(T) < 8 ? 4 : 2), 4>(op, end ? tail : 0, end ? count - tail : start);
  }
};
