// Ordered accesses to memory that another GPU or the host also uses. All have
// system scope, and none relies on more than 8 bytes being atomic.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define INLINE __device__ __forceinline__

template <class To, class From> INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "sizes differ");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

#ifndef GOCCL_EMULATED

INLINE u64 load_acquire(const u64* p) {
  u64 v;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(v) : "l"(p) : "memory");
  return v;
}
INLINE u64 load_relaxed(const u64* p) {
  u64 v;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(v) : "l"(p) : "memory");
  return v;
}
INLINE void store_relaxed(u64* p, u64 v) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(p), "l"(v) : "memory");
}
INLINE void store_release(u64* p, u64 v) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(p), "l"(v) : "memory");
}
INLINE void fence_sequential() { asm volatile("fence.sc.sys;" ::: "memory"); }

// These stay within one GPU.
INLINE void fence_on_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
INLINE u32 swap_word(u32* p, u32 v) { return atomicExch(p, v); }
INLINE u32 increment(u32* p) {
  u32 old;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(old) : "l"(p) : "memory");
  return old;
}
INLINE void increment_blindly(u32* p) { asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(p) : "memory"); }
INLINE void tally(u64* p, u64 v) { asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(p), "l"(v)); }
// draw counts from 0 to last, and then starts again.
INLINE u32 draw(u32* p, u32 last) { return atomicInc(p, last); }

constexpr int WARP = 32;

// These are read where they are used. The compiler would otherwise work out all that
// follows from them ahead of the loops, and spill it.
INLINE u32 thread_index() {
  u32 v;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(v));
  return v;
}
INLINE u32 thread_count() {
  u32 v;
  asm volatile("mov.u32 %0, %%ntid.x;" : "=r"(v));
  return v;
}

INLINE u32 from_thread_of_warp(u32 v, u32 thread) { return __shfl_sync(~0u, v, thread); }
INLINE u32 funnel_right(u32 low, u32 high, u32 bits) { return __funnelshift_r(low, high, bits); }

// A kernel may start before its stream's previous one has ended, and must not
// touch anything that can change until this returns.
INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// load16 goes past the L1 cache, which may hold a queue slot's last message.
INLINE uint4 load16(const void* p) {
  uint4 v;
  asm volatile("ld.volatile.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(p));
  return v;
}
INLINE void store16(void* p, uint4 v) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(p), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}

// A line is two words, each of which is atomic on its own.
INLINE void load_line(const void* p, u64& a, u64& b) {
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0,%1}, [%2];" : "=l"(a), "=l"(b) : "l"(p));
}
INLINE void store_line(void* p, u64 a, u64 b) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1,%2};" ::"l"(p), "l"(a), "l"(b));
}

INLINE float from_half(u16 h) {
  float f;
  asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h));
  return f;
}
INLINE u16 to_half(float f) {
  u16 h;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f));
  return h;
}

INLINE void relax() {}

extern __shared__ uint4 block_memory[];
INLINE char* shared_memory() { return (char*)block_memory; }

#else  // The same on a CPU, for tests on machines without a GPU.

INLINE u64 load_acquire(const u64* p) { return __atomic_load_n(p, __ATOMIC_ACQUIRE); }
INLINE u64 load_relaxed(const u64* p) { return __atomic_load_n(p, __ATOMIC_RELAXED); }
INLINE void store_relaxed(u64* p, u64 v) { __atomic_store_n(p, v, __ATOMIC_RELAXED); }
INLINE void store_release(u64* p, u64 v) { __atomic_store_n(p, v, __ATOMIC_RELEASE); }
INLINE void fence_sequential() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
INLINE void fence_on_gpu() { fence_sequential(); }
INLINE u32 swap_word(u32* p, u32 v) { return __atomic_exchange_n(p, v, __ATOMIC_SEQ_CST); }
INLINE u32 increment(u32* p) { return __atomic_fetch_add(p, 1, __ATOMIC_ACQ_REL); }
INLINE void increment_blindly(u32* p) { increment(p); }
INLINE void tally(u64* p, u64 v) { __atomic_fetch_add(p, v, __ATOMIC_RELAXED); }
INLINE u32 draw(u32* p, u32 last) {
  u32 old = __atomic_load_n(p, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(p, &old, old >= last ? 0 : old + 1, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) continue;
  return old;
}
constexpr int WARP = 1;
INLINE u32 thread_index() { return threadIdx.x; }
INLINE u32 thread_count() { return blockDim.x; }
INLINE u32 from_thread_of_warp(u32 v, u32) { return v; }
INLINE u32 funnel_right(u32 low, u32 high, u32 bits) { return ((u64)high << 32 | low) >> bits; }
INLINE void await_previous_kernel() {}

// A GPU faults on a misaligned access, so this does too.
template <class P> INLINE P* aligned16(P* p) {
  if ((u64)p % 16) __builtin_trap();
  return p;
}
INLINE uint4 load16(const void* p) { return *aligned16((const uint4*)p); }
INLINE void store16(void* p, uint4 v) { *aligned16((uint4*)p) = v; }
INLINE void load_line(const void* p, u64& a, u64& b) {
  a = load_acquire(aligned16((const u64*)p));
  b = load_acquire((const u64*)p + 1);
}
INLINE void store_line(void* p, u64 a, u64 b) {
  store_relaxed(aligned16((u64*)p), a);
  store_relaxed((u64*)p + 1, b);
}
INLINE float from_half(u16 h) { return bit_cast<_Float16>(h); }
INLINE u16 to_half(float f) { return bit_cast<u16>((_Float16)f); }
INLINE void relax() { emulated_pause(); }
INLINE char* shared_memory() { return (char*)emulated_shared(); }

#endif
