// The arithmetic of each reduction, bit for bit that of package kernels.
//
// An op has an element type T and an accumulator A. widen turns an element
// into a partial result, combine joins two, and finish gives the element.
#pragma once
#include "layout.cuh"

template <class U> constexpr U SIGN = (U)1 << (8 * sizeof(U) - 1);

INLINE bool is_signed(u32 type) { return type <= UINT64 && type % 2 == 1; }

template <class U> struct IntSum {
  using T = U;
  using A = U;
  INLINE IntSum(const Args&) {}
  INLINE A widen(T x) const { return x; }
  INLINE A combine(A a, A b) const { return a + b; }
  INLINE T finish(A a) const { return a; }
};

template <class U> struct IntProd : IntSum<U> {
  INLINE IntProd(const Args& m) : IntSum<U>(m) {}
  INLINE U combine(U a, U b) const { return 1u * a * b; }
};

__device__ __noinline__ u64 divide(u64 sum, u32 ranks, bool is_signed) {
  bool negative = is_signed && (i64)sum < 0;
  u64 quotient = (negative ? 0 - sum : sum) / ranks;
  return negative ? 0 - quotient : quotient;
}

template <class U> struct IntAvg {
  using T = U;
  using A = u64;
  u64 sign;
  u32 ranks;
  INLINE IntAvg(const Args& m) : sign(is_signed(m.type) ? SIGN<U> : 0), ranks(m.ranks) {}
  INLINE A widen(T x) const { return (x ^ sign) - sign; }
  INLINE A combine(A a, A b) const { return a + b; }
  INLINE T finish(A a) const { return divide(a, ranks, sign); }
};

// Min and Max of any type are the unsigned minimum of order-preserving keys.
template <class U> struct IntExtreme {
  using T = U;
  using A = U;
  U flip;
  INLINE IntExtreme(const Args& m) : flip((is_signed(m.type) ? SIGN<U> : 0) ^ (m.op == MAX ? (U)~0ull : 0)) {}
  INLINE A widen(T x) const { return x ^ flip; }
  INLINE A combine(A a, A b) const { return a < b ? a : b; }
  INLINE T finish(A a) const { return a ^ flip; }
};

// NaN has key 0, and so wins.
template <class U> struct FloatExtreme : IntExtreme<U> {
  static constexpr U MAGNITUDE = SIGN<U> - 1;
  U infinity;
  INLINE FloatExtreme(const Args& m) : IntExtreme<U>(m) {
    int fraction = m.type == FLOAT16 ? 10 : m.type == BFLOAT16 ? 7 : m.type == FLOAT32 ? 23 : 52;
    infinity = MAGNITUDE >> fraction << fraction;
  }
  INLINE U widen(U x) const {
    U key = x & SIGN<U> ? ~x : x | SIGN<U>;
    return (x & MAGNITUDE) > infinity ? 0 : key ^ this->flip;
  }
  INLINE U finish(U a) const {
    U key = a ^ this->flip;
    return a == 0 ? MAGNITUDE : key & SIGN<U> ? key & MAGNITUDE : (U)~key;
  }
};

struct Half {
  using T = u16;
  using A = float;
  static INLINE A up(T x, float) { return from_half(x); }
  static INLINE T down(A a) { return to_half(a); }
};

struct Brain {
  using T = u16;
  using A = float;
  static INLINE A up(T x, float scale) { return bit_cast<float>((u32)x << 16) * scale; }
  static INLINE T down(A a) {
    u32 bits = bit_cast<u32>(a);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

template <class U, class F> struct Native {
  using T = U;
  using A = F;
  static INLINE A up(T x, float) { return bit_cast<F>(x); }
  static INLINE T down(A a) { return bit_cast<U>(a); }
};

using Single = Native<u32, float>;
using Double = Native<u64, double>;

// Sum and Avg.
template <class Format> struct FloatSum {
  using T = typename Format::T;
  using A = typename Format::A;
  float scale;
  A divisor;
  INLINE FloatSum(const Args& m) : scale(m.scale), divisor(m.op == AVG ? (A)m.ranks * m.scale : 1) {}
  INLINE A widen(T x) const { return Format::up(x, scale); }
  INLINE A combine(A a, A b) const { return a + b; }
  INLINE T finish(A a) const {
    if (divisor != 1) a /= divisor;
    return a != a ? SIGN<T> - 1 : Format::down(a);
  }
};

template <class Format> struct FloatProd : FloatSum<Format> {
  using A = typename Format::A;
  INLINE FloatProd(const Args& m) : FloatSum<Format>(m) {}
  INLINE A combine(A a, A b) const { return a * b; }
};
