// Element types, and packs of them that move in one instruction.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace softmax {

__device__ inline float widen(float v) { return v; }
__device__ inline float widen(__half v) { return __half2float(v); }
__device__ inline float widen(__nv_bfloat16 v) { return __bfloat162float(v); }

// Without this policy, loads that bypass L1 are as slow as ones marked evict-first: 1.5% on an H100.
__device__ inline uint64_t normal_eviction() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Sixteen bytes of T.
template <class T>
struct Vector {
  using Element = T;
  static constexpr int size = 16 / sizeof(T);
  uint4 bits;

  __device__ static Vector load(const Vector* from, uint64_t policy) {
    Vector v;
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(v.bits.x), "=r"(v.bits.y), "=r"(v.bits.z), "=r"(v.bits.w)
                 : "l"(from), "l"(policy));
    return v;
  }

  // As one instruction, which the compiler does not always make of an assignment.
  __device__ void store(Vector* to) const {
    asm volatile("st.global.v4.u32 [%4], {%0, %1, %2, %3};" ::"r"(bits.x), "r"(bits.y), "r"(bits.z),
                 "r"(bits.w), "l"(to));
  }

  __device__ void unpack(float (&out)[size]) const {
    const uint32_t words[4] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (sizeof(T) == 4) {
        out[i] = __uint_as_float(words[i]);
      } else if constexpr (std::is_same_v<T, __half>) {
        const float2 pair = __half22float2(reinterpret_cast<const __half2&>(words[i]));
        out[2 * i] = pair.x, out[2 * i + 1] = pair.y;
      } else {
        out[2 * i] = __uint_as_float(words[i] << 16), out[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000);
      }
    }
  }

  __device__ static Vector pack(const float (&in)[size]) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (sizeof(T) == 4) {
        words[i] = __float_as_uint(in[i]);
      } else if constexpr (std::is_same_v<T, __half>) {
        reinterpret_cast<__half2&>(words[i]) = __floats2half2_rn(in[2 * i], in[2 * i + 1]);
      } else {
        reinterpret_cast<__nv_bfloat162&>(words[i]) = __floats2bfloat162_rn(in[2 * i], in[2 * i + 1]);
      }
    }
    return {{words[0], words[1], words[2], words[3]}};
  }

  // Sixteen-bit types are compared in pairs, before widening.
  __device__ float largest() const {
    if constexpr (sizeof(T) == 4) {
      return fmaxf(fmaxf(__uint_as_float(bits.x), __uint_as_float(bits.y)),
                   fmaxf(__uint_as_float(bits.z), __uint_as_float(bits.w)));
    } else {
      using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
      const Pair* pairs = reinterpret_cast<const Pair*>(&bits);
      const Pair top = __hmax2(__hmax2(pairs[0], pairs[1]), __hmax2(pairs[2], pairs[3]));
      return widen(__hmax(top.x, top.y));
    }
  }
};

// One T, for the ragged ends of a row and for rows too short to hold many vectors.
template <class T>
struct Scalar {
  using Element = T;
  static constexpr int size = 1;
  T value;

  __device__ static Scalar load(const Scalar* from, uint64_t) { return *from; }
  __device__ void store(Scalar* to) const { *to = *this; }
  __device__ void unpack(float (&out)[1]) const { out[0] = widen(value); }
  __device__ static Scalar pack(const float (&in)[1]) { return {T(in[0])}; }
  __device__ float largest() const { return widen(value); }
};

}  // namespace softmax
