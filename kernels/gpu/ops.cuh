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

// And keeps the bits that both sides have, Xor those that one has, and Or all of these.
template <class U> struct Bitwise : IntSum<U> {
  U both, one;
  INLINE Bitwise(const Args& m) : IntSum<U>(m), both(m.op == XOR ? 0 : (U)~0ull), one(m.op == AND ? 0 : (U)~0ull) {}
  INLINE U combine(U a, U b) const { return (a & b & both) | ((a ^ b) & one); }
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
  U last_number;  // greater magnitudes are NaN
  INLINE FloatExtreme(const Args& m) : IntExtreme<U>(m) {
    int fraction = m.type == FLOAT16 ? 10 : m.type == BFLOAT16 ? 7 : m.type == FLOAT32 ? 23 : 52;
    if constexpr (sizeof(U) == 1) fraction = m.type == FLOAT8_E5M2 ? 2 : 1;  // E4M3 has just one NaN
    last_number = MAGNITUDE >> fraction << fraction;
  }
  INLINE U widen(U x) const {
    U key = x & SIGN<U> ? ~x : x | SIGN<U>;
    return (x & MAGNITUDE) > last_number ? 0 : key ^ this->flip;
  }
  INLINE U finish(U a) const {
    U key = a ^ this->flip;
    return a == 0 ? MAGNITUDE : key & SIGN<U> ? key & MAGNITUDE : (U)~key;
  }
};

// Both 8-bit formats, without the conversions that only sm_89 and later have.
struct Quarter {
  using T = u8;
  using A = float;
  bool e4m3;
  INLINE Quarter(const Args& m) : e4m3(m.type == FLOAT8_E4M3) {}

  // E5M2 is the upper byte of a half. E4M3 fits one bit lower, where it is read
  // as 2^8 times too small; the exponent's top bit is then set for NaN alone.
  INLINE A up(T x) const {
    u32 bits = (u32)(signed char)x << (e4m3 ? 7 : 8);
    return from_half(bits ^ ((bits + 0x80) & (e4m3 ? 0x4000 : 0))) * (e4m3 ? 256.0f : 1.0f);
  }

  // This is float8.narrow of package kernels.
  INLINE T down(A a) const {
    u32 dropped = e4m3 ? 20 : 21, least = (e4m3 ? 121 : 113) << 23, limit = bit_cast<u32>(e4m3 ? 448.0f : 57344.0f);
    u32 bits = bit_cast<u32>(a), magnitude = bits & ~SIGN<u32>;
    magnitude = magnitude < limit ? magnitude : limit;
    u32 exponent = (magnitude > least ? magnitude : least) & 0xffu << 23;
    u32 significand = bit_cast<u32>(bit_cast<float>(magnitude) + bit_cast<float>(exponent + (dropped << 23)));
    return (bits >> 24 & 0x80) + ((exponent - least) >> dropped) + significand;
  }
};

struct Half {
  using T = u16;
  using A = float;
  INLINE Half(const Args&) {}
  static INLINE A up(T x) { return from_half(x); }
  static INLINE T down(A a) { return to_half(a); }
};

struct Brain {
  using T = u16;
  using A = float;
  float scale;
  INLINE Brain(const Args& m) : scale(m.scale) {}
  INLINE A up(T x) const { return bit_cast<float>((u32)x << 16) * scale; }
  static INLINE T down(A a) {
    u32 bits = bit_cast<u32>(a);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

template <class U, class F> struct Native {
  using T = U;
  using A = F;
  INLINE Native(const Args&) {}
  static INLINE A up(T x) { return bit_cast<F>(x); }
  static INLINE T down(A a) { return bit_cast<U>(a); }
};

using Single = Native<u32, float>;
using Double = Native<u64, double>;

template <class Format> struct FloatOp {
  using T = typename Format::T;
  using A = typename Format::A;
  Format format;
  INLINE FloatOp(const Args& m) : format(m) {}
  INLINE A widen(T x) const { return format.up(x); }
  INLINE A combine(A a, A b) const { return a + b; }
  INLINE T finish(A a) const { return a != a ? SIGN<T> - 1 : format.down(a); }
};

// Sum and Avg.
template <class Format> struct FloatSum : FloatOp<Format> {
  using A = typename Format::A;
  A divisor;
  INLINE FloatSum(const Args& m) : FloatOp<Format>(m), divisor(m.op == AVG ? (A)m.ranks * m.scale : 1) {}
  INLINE auto finish(A a) const {
    if (divisor != 1) a /= divisor;
    return FloatOp<Format>::finish(a);
  }
};

// As part of FloatSum, the factor would cost that kernel registers that it lacks.
template <class Format> struct FloatScaled : FloatOp<Format> {
  using A = typename Format::A;
  A factor;
  INLINE FloatScaled(const Args& m) : FloatOp<Format>(m), factor(m.factor) {}
  INLINE auto finish(A a) const { return FloatOp<Format>::finish(a * factor); }
};

template <class Format> struct FloatProd : FloatOp<Format> {
  using A = typename Format::A;
  INLINE FloatProd(const Args& m) : FloatOp<Format>(m) {}
  INLINE A combine(A a, A b) const { return a * b; }
};

// unscale makes an op fit for sources that are already averaged or scaled. Only
// floats of 16 bits have such sources.
template <class Op> INLINE void unscale(Op&) {}
INLINE void unscale(FloatSum<Half>& op) { op.divisor = 1; }
INLINE void unscale(FloatSum<Brain>& op) { op.divisor = op.format.scale = 1; }
INLINE void unscale(FloatScaled<Half>& op) { op.factor = 1; }
INLINE void unscale(FloatScaled<Brain>& op) { op.factor = 1; }

template <class Op> INLINE Op op_of(const Args& a, const Step& step) {
  Op op(a);
  if (step.joins) unscale(op);
  return op;
}

template <class Op> constexpr bool SCALES = false;
template <class Format> constexpr bool SCALES<FloatScaled<Format>> = true;

// reduces says whether a step does arithmetic. A lone rank's plan is a copy,
// which a scaled sum must still multiply.
template <class Op> INLINE bool reduces(const Args& a, const Step& step) {
  return step.kind == REDUCE || (SCALES<Op> && a.ranks == 1);
}
