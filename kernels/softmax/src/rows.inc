// The CPU kernel for vectors of LANES floats. softmax.cpp includes this once for each instruction set.

constexpr int kLanes = LANES;
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));

inline Floats splat(float value) { return value - Floats{}; }

template <class V>
inline V read(const void* from, size_t bytes = sizeof(V)) {
  V v = {};
  std::memcpy(&v, from, bytes);
  return v;
}

struct Float32 {
  using Stored = Floats;
  static Floats widen(Floats v) { return v; }
  static Floats narrow(Floats v) { return v; }
};

// `narrow` sees only probabilities and NaN, and rounds to the nearest even.
struct Bfloat16 {
  using Stored = Shorts;
  static Floats widen(Shorts v) {
#if LANES == 16
    return Floats(Words(_mm512_cvtepu16_epi32(__m256i(v))) << 16);
#elif LANES == 8
    return Floats(Words(_mm256_cvtepu16_epi32(__m128i(v))) << 16);
#else
    return Floats(__builtin_convertvector(v, Words) << 16);
#endif
  }
  static Shorts narrow(Floats v) {
    const Words bits = Words(v);
    return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Shorts);
  }
};

struct Float16 {
  using Stored = Shorts;
#if LANES == 16
  static Floats widen(Shorts v) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(v)); }
  static Shorts narrow(Floats v) {
    return Shorts(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
  }
#elif LANES == 8
  static Floats widen(Shorts v) { return _mm256_cvtph_ps(__m128i(v)); }
  static Shorts narrow(Floats v) { return Shorts(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
#else
  // Multiplying by a power of two moves the exponent's bias, and is right for subnormals too.
  static Floats widen(Shorts v) {
    const Words bits = __builtin_convertvector(v, Words), magnitude = (bits & 0x7fff) << 13;
    const Words finite = Words(Floats(magnitude) * 0x1p112f);
    return Floats((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (bits & 0x8000) << 16);
  }
  // Adding 0.5 leaves a subnormal result, rounded, in the low bits.
  static Shorts narrow(Floats v) {
    const Words bits = Words(v), subnormal = Words(v + 0.5f) - 0x3f000000;
    const Words normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    return __builtin_convertvector(v < 0x1p-14f ? subnormal : v == v ? normal : Words{} + 0x7e00, Shorts);
  }
#endif
};

// 2^t for t <= 0, and zero where that would be subnormal: those are slow on many CPUs.
inline Floats exp2_of(Floats t) {
  const Floats shifted = t + 0x1.8p23f;  // The nearest integer, in the low bits.
  const Floats f = t - (shifted - 0x1.8p23f);
  // Taylor's series of 2^f, which for |f| <= 1/2 is within 2e-7.
  Floats p = f * 1.5403530e-4f + 1.3333558e-3f;
  p = p * f + 9.6181291e-3f;
  p = p * f + 5.5504109e-2f;
  p = p * f + 2.4022651e-1f;
  p = p * f + 6.9314718e-1f;
  p = p * f + 1.0f;
  return t > -125.0f ? Floats(Words(p) + (Words(shifted) << 23)) : Floats{};
}

inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }

inline float sum_of(Floats v) {
  float sum = 0.0f;
  for (int i = 0; i < kLanes; ++i) sum += v[i];
  return sum;
}

// Sums are taken in runs of this many elements and added in double, or a long row would lose digits.
constexpr int64_t kRun = 128 * kLanes;

template <class T>
void rows_of(const void* x, void* y, int64_t begin, int64_t end, int64_t cols, float* scratch) {
  using Stored = typename T::Stored;
  constexpr int64_t size = sizeof(Stored) / kLanes;
  const int64_t rest = cols % kLanes, whole = cols - rest;
  for (int64_t row = begin; row < end; ++row) {
    const char* in = static_cast<const char*>(x) + row * cols * size;
    char* out = static_cast<char*>(y) + row * cols * size;
    // Padded with zeros, which add nothing to the squares. The other steps look only at the real lanes.
    const Floats tail = rest ? T::widen(read<Stored>(in + whole * size, rest * size)) : Floats{};

    double squares = sum_of(tail * tail);
    Floats top = splat(-std::numeric_limits<float>::infinity());
    for (int64_t run = 0; run < whole; run += kRun) {
      const int64_t stop = std::min(run + kRun, whole);
      Floats even = {}, odd = {};
      int64_t i = run;
      for (; i + 2 * kLanes <= stop; i += 2 * kLanes) {
        const Floats a = T::widen(read<Stored>(in + i * size)),
                     b = T::widen(read<Stored>(in + (i + kLanes) * size));
        even += a * a, odd += b * b, top = larger(top, larger(a, b));
      }
      if (i < stop) {
        const Floats a = T::widen(read<Stored>(in + i * size));
        even += a * a, top = larger(top, a);
      }
      squares += sum_of(even + odd);
    }
    float largest = top[0];
    for (int i = 1; i < kLanes; ++i) largest = top[i] > largest ? top[i] : largest;
    for (int i = 0; i < rest; ++i) largest = tail[i] > largest ? tail[i] : largest;

    // The scale is positive, so the largest input gives the largest logit.
    const float slope = float(1.4426950408889634 / __builtin_sqrt(squares / cols + 1e-6));
    const Floats last = exp2_of((tail - largest) * slope);
    double total = 0.0;
    for (int i = 0; i < rest; ++i) total += last[i];
    for (int64_t run = 0; run < whole; run += kRun) {
      const int64_t stop = std::min(run + kRun, whole);
      Floats sum = {};
      for (int64_t i = run; i < stop; i += kLanes) {
        // This step is all arithmetic, so the memory bus can fetch for the next two meanwhile.
        __builtin_prefetch(out + i * size, 1, 2);
        __builtin_prefetch(in + (cols + i) * size, 0, 2);
        const Floats e = exp2_of((T::widen(read<Stored>(in + i * size)) - largest) * slope);
        std::memcpy(scratch + i, &e, sizeof e);
        sum += e;
      }
      total += sum_of(sum);
    }

    const float factor = __builtin_isfinite(squares) ? float(1.0 / total) : __builtin_nanf("");
    for (int64_t i = 0; i < whole; i += kLanes) {
      const Stored v = T::narrow(read<Floats>(scratch + i) * factor);
      std::memcpy(out + i * size, &v, sizeof v);
    }
    if (rest) {
      const Stored v = T::narrow(last * factor);
      std::memcpy(out + whole * size, &v, rest * size);
    }
  }
}

constexpr Rows kByDtype[] = {rows_of<Float32>, rows_of<Bfloat16>, rows_of<Float16>};

#undef LANES
