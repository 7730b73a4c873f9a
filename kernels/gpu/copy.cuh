// Copies of bytes. They load and store aligned vectors, however the two ends lie.
#pragma once
#include "crew.cuh"

// shifted returns the 16 bytes that start `by` bytes into low, which high follows.
INLINE uint4 shifted(uint4 low, uint4 high, u32 by) {
  u32 w[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; i++) w[i] = by & 8 ? w[i + 2] : w[i];
#pragma unroll
  for (int i = 0; i < 5; i++) w[i] = by & 4 ? w[i + 1] : w[i];
#pragma unroll
  for (int i = 0; i < 4; i++) w[i] = funnel_right(w[i], w[i + 1], by % 4 * 8);
  return {w[0], w[1], w[2], w[3]};
}

// following returns the next thread's vector. For the warp's last thread that is the first one's `later`.
INLINE uint4 following(uint4 own, uint4 later) {
  const u32 next = (thread_index() + 1) % WARP;
  const uint4 v = thread_index() % WARP ? own : later;
  return {from_thread_of_warp(v.x, next), from_thread_of_warp(v.y, next), from_thread_of_warp(v.z, next), from_thread_of_warp(v.w, next)};
}

// copy_bytes writes to to(0) ... to(count - 1), which lie alike against a 16-byte
// boundary. It reads nothing beside its source.
template <class To> INLINE void copy_bytes(const Crew& crew, const char* from, To to, u32 count, u64 bytes) {
  constexpr int U = 4;
  u32 head = (0 - (u64)to(0)) % 16;
  const u32 shift = ((u64)from + head) % 16;
  if (head < shift) head += 16;
  const u32 margin = head + (shift ? 16 : 0);
  const u64 vectors = bytes > margin ? (bytes - margin) / 16 : 0;
  if (crew.warp == crew.warps - 1) {
#pragma unroll 1
    for (u32 i = thread_index() % WARP; i < (u32)(bytes - 16 * vectors); i += WARP) {
      const u64 at = i < head ? i : i + 16 * vectors;
      const char byte = *(const volatile char*)(from + at);
#pragma unroll 1
      for (u32 d = 0; d < count; d++) to(d)[at] = byte;
    }
  }
  from += head - shift;
  crew.deal<U * WARP, true>(vectors, [&](u64 i, int left) {
    const char* in = from + 16 * i;
    uint4 v[U + 1] = {};
#pragma unroll
    for (int u = 0; u < U; u++) {
      if (u * WARP < left + (shift != 0)) v[u] = load16(in + 16 * u * WARP);
    }
    if (shift) {
      if (thread_index() % WARP == 0 && U * WARP <= left) v[U] = load16(in + 16 * U * WARP);
#pragma unroll
      for (int u = 0; u < U; u++) v[u] = shifted(v[u], following(v[u], v[u + 1]), shift);
    }
#pragma unroll 1
    for (u32 d = 0; d < count; d++) {
      char* out = to(d) + head + 16 * i;
#pragma unroll
      for (int u = 0; u < U; u++) {
        if (u * WARP < left) store16(out + 16 * u * WARP, v[u]);
      }
    }
  });
}

// copy_spans copies a span to the dsts that follow it, in one pass for each run of them that lie alike.
INLINE void copy_spans(Crew crew, const Span* src, u32 dsts, u32 size) {
#pragma unroll 1
  for (u32 first = 1 + (src[0].at == src[1].at), end; first <= dsts; first = end) {
    for (end = first + 1; end <= dsts && ((u64)src[end].at ^ (u64)src[first].at) % 16 == 0;) end++;
    copy_bytes(crew, src->at, [=](u32 d) { return src[first + d].at; }, end - first, src->count * size);
    crew.tickets = nullptr;  // other warps may still be drawing
  }
}
