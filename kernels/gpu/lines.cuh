// The pass for small calls. A message travels as 16-byte lines, in which each
// 4 bytes of data share an atomic word with the message's flag, so the sender
// needs no fence. Partial results must be as wide as elements.
#pragma once
#include "bulk.cuh"

// Lines covers the first srcs + dsts ports, 8 bytes a thread.
struct Lines {
  const Status* status;
  u32 bytes;
  u32 srcs, dsts, wide, partial;

  INLINE bool whole(const char* p, u32 unit) const { return (u64)p % 8 == 0 && 8 * unit + 8 <= bytes; }

  // fetch starts a load. Plain memory comes back in the form of a line with flag 0.
  INLINE void fetch(const Port& port, u32 unit, u64& a, u64& b) const {
    if (port.flag) return load_line(port.at + 16 * unit, a, b);
    const char* p = port.at + 8 * unit;
    u64 v = 0;
    if (whole(p, unit)) {
      v = *(const u64*)p;
    } else {
#pragma unroll 1
      for (u32 i = 0; i < 8 && 8 * unit + i < bytes; i++) v |= (u64)(u8)p[i] << 8 * i;
    }
    a = (u32)v, b = v >> 32;
  }

  INLINE void put(const Port& port, u32 unit, u64 v) const {
    u64 flag = (u64)port.flag << 32;
    if (flag) return store_line(port.at + 16 * unit, flag | (u32)v, flag | v >> 32);
    char* p = port.at + 8 * unit;
    if (whole(p, unit)) {
      *(u64*)p = v;
    } else {
#pragma unroll 1
      for (u32 i = 0; i < 8 && 8 * unit + i < bytes; i++) p[i] = v >> 8 * i;
    }
  }
};

// run_lines keeps S sources in flight. It returns false if the call was aborted while it waited for data.
template <int S, class Op> INLINE bool run_lines(const Lines& p, const Op& op) {
  using T = typename Op::T;
  using A = typename Op::A;
  constexpr int N = 8 / sizeof(T);
  constexpr bool SAME_WIDTH = sizeof(A) == sizeof(T);
  Patience patience{p.status};
  for (u32 unit = threadIdx.x; 8 * unit < p.bytes; unit += blockDim.x) {
    Pack<A, N> acc = {};
    for (u32 s = 0; s < p.srcs; s += S) {
      u64 a[S], b[S];
      for (bool arrived = false; !arrived;) {
#pragma unroll
        for (int k = 0; k < S; k++) {
          if (s + k < p.srcs) p.fetch(ports()[s + k], unit, a[k], b[k]);
        }
        arrived = true;
#pragma unroll
        for (int k = 0; k < S; k++) {
          if (s + k < p.srcs) arrived &= a[k] >> 32 == ports()[s + k].flag && b[k] >> 32 == ports()[s + k].flag;
        }
        if (!arrived && !patience.lasts()) return false;
      }
#pragma unroll
      for (int k = 0; k < S; k++) {
        if (s + k >= p.srcs) break;
        auto in = bit_cast<Pack<T, N>>(b[k] << 32 | (u32)a[k]);
#pragma unroll
        for (int e = 0; e < N; e++) {
          A value = op.widen(in.v[e]);
          if constexpr (SAME_WIDTH) value = s + k < p.wide ? bit_cast<A>(in.v[e]) : value;
          acc.v[e] = s + k == 0 ? value : op.combine(acc.v[e], value);
        }
      }
    }
    Pack<T, N> out;
#pragma unroll
    for (int e = 0; e < N; e++) {
      out.v[e] = op.finish(acc.v[e]);
      if constexpr (SAME_WIDTH) out.v[e] = p.partial ? bit_cast<T>(acc.v[e]) : out.v[e];
    }
    for (u32 d = p.srcs; d < p.srcs + p.dsts; d++) p.put(ports()[d], unit, bit_cast<u64>(out));
  }
  return true;
}
