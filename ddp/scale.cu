// The device's twin of hostMemory.scale: dst = factor*src, plus dst if add is set.

// The element types, as device.go numbers them.
enum { FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };

struct Args {
  void* dst;
  const void* src;
  unsigned long long count;
  double factor;
  unsigned dst_type, src_type, add, padding;
};

template <class To, class From> __device__ To cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

__device__ static float from_half(unsigned short h) {
#ifdef GOCCL_EMULATED
  return cast<_Float16>(h);
#else
  float f;
  asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h));
  return f;
#endif
}

__device__ static unsigned short to_half(float f) {
#ifdef GOCCL_EMULATED
  return cast<unsigned short>((_Float16)f);
#else
  unsigned short h;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f));
  return h;
#endif
}

// Rounds to nearest even.
__device__ static unsigned short to_brain(float f) {
  unsigned bits = cast<unsigned>(f);
  return f != f ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class T> __device__ T load(const void* p, unsigned type, unsigned long long i) {
  if (type == FLOAT32) return ((const float*)p)[i];
  if (type == FLOAT64) return ((const double*)p)[i];
  unsigned short bits = ((const unsigned short*)p)[i];
  return type == FLOAT16 ? from_half(bits) : cast<float>((unsigned)bits << 16);
}

template <class T> __device__ void sweep(const Args& a) {
  const T factor = a.factor;
#pragma unroll 1
  for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < a.count; i += gridDim.x * blockDim.x) {
    T value = a.factor == 0 ? 0 : factor * load<T>(a.src, a.src_type, i);
    if (a.add) value += load<T>(a.dst, a.dst_type, i);
    if (a.dst_type == FLOAT32) {
      ((float*)a.dst)[i] = value;
    } else if (a.dst_type == FLOAT64) {
      ((double*)a.dst)[i] = value;
    } else {
      ((unsigned short*)a.dst)[i] = a.dst_type == FLOAT16 ? to_half(value) : to_brain(value);
    }
  }
}

extern "C" __global__ void ddp_scale(Args a) {
  if (a.dst_type == FLOAT64 || a.src_type == FLOAT64) {
    sweep<double>(a);
  } else {
    sweep<float>(a);
  }
}
