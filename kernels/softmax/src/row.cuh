// RMS-scaled softmax of one row, or of one block's part of it.
#pragma once

#include "element.cuh"
#include "scope.cuh"

namespace softmax {

struct Problem {
  const void* x;
  void* y;
  int64_t rows, cols;
  int64_t span;  // Vectors in each block's part of a row.
  int parts;     // Blocks for each row.
  int staged;    // Vectors that each block keeps in shared memory.
  float inverse_cols;
  int ahead, bulk, align, early;
  uint64_t load_policy, store_policy;
};

// Where a row waits between the steps.
enum class Home {
  kWarp,    // In the registers of some lanes. A block takes blockDim.y rows.
  kBlock,   // In the registers of one or more blocks.
  kShared,  // In registers and then shared memory. What fits in neither is read again for each step.
};

__device__ inline float exp2_fast(float v) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(v));
  return v;
}

template <int kSize>
__device__ float tree_sum(const float* v) {
  if constexpr (kSize == 1) return v[0];
  else return tree_sum<kSize / 2>(v) + tree_sum<kSize / 2>(v + kSize / 2);
}

template <class P>
__device__ Moments moments_of(const P& pack) {
  float v[P::size], squares = 0.0f;
  pack.unpack(v);
#pragma unroll
  for (float e : v) squares = fmaf(e, e, squares);
  return {squares, pack.largest()};
}

// exp(logit - largest logit) as one multiply-add and one exp2.
struct Exponential {
  float slope, offset;

  template <class P>
  __device__ void operator()(const P& pack, float (&v)[P::size]) const {
    pack.unpack(v);
#pragma unroll
    for (float& e : v) e = exp2_fast(fmaf(e, slope, offset));
  }
  template <class P>
  __device__ Total total(const P& pack) const {
    float v[P::size];
    (*this)(pack, v);
    return {tree_sum<P::size>(v)};
  }
};

template <class P>
__device__ void store_scaled(P* to, float (&v)[P::size], float factor, uint64_t policy) {
#pragma unroll
  for (float& e : v) e *= factor;
  P::pack(v).store(to, policy);
}

// Reduces what did not fit on the chip. Sums are taken in runs, or a very long row would lose digits.
template <class R, class P, class F>
__device__ R over_overflow(const P* in, int64_t begin, int64_t end, F of) {
  R all = R::none();
  const int threads = blockDim.x;
#pragma unroll 1
  for (int64_t run = begin; run < end; run += 256 * threads) {
    const int count = min(end - run, int64_t(256 * threads));
    R some = R::none();
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += threads) some = some + of(P::load(in + run + i));
    all = all + some;
  }
  return all;
}

template <class P, int kHeld, Home kHome, class Scope>
__device__ __forceinline__ void softmax_row(const Problem& p, int64_t row, const Scope& scope) {
  using T = typename P::Element;
  constexpr bool kStages = kHome == Home::kShared;
  // Exponentials are computed twice where keeping them would double the registers of a long row.
  constexpr bool kKeeps = sizeof(T) == 4 || kHeld <= 4;
  const int thread = threadIdx.x, threads = blockDim.x;
  const int64_t cols = row < p.rows ? p.cols : 0;
  const T* x = static_cast<const T*>(p.x) + row * p.cols;
  T* y = static_cast<T*>(p.y) + row * p.cols;

  // A row is a head up to an aligned address, whole vectors, and a tail. The first threads take one
  // element of head or tail each, so the vectors need no masks.
  const int to_aligned = (-uint32_t(reinterpret_cast<uintptr_t>(x)) & (p.align - 1)) / sizeof(T);
  const int head = P::size == 1 ? 0 : min(int64_t(to_aligned), cols);
  const int64_t vectors = uint64_t(cols - head) / P::size;
  const int64_t edge_at = thread < head ? thread : thread + vectors * P::size;
  const bool has_edge = P::size > 1 && scope.part == 0 && edge_at < cols;

  const int64_t first = scope.part * p.span;
  const int64_t count = max(min(vectors - first, p.span), int64_t(0));
  const P* in = reinterpret_cast<const P*>(x + head) + first;
  P* out = reinterpret_cast<P*>(y + head) + first;
  const int staged = kStages ? min(count, int64_t(p.staged)) : 0;
  const int on_chip = min(count, int64_t(staged + kHeld * threads));
  P* stage = reinterpret_cast<P*>(shared + header_bytes(threads, scope.cluster()) / 8);
  const auto holds = [&](int k) { return staged + thread + k * threads < on_chip; };

  scope.open();
#if __CUDA_ARCH__ >= 900
  if (p.early) {
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
  }
#endif
  if constexpr (kStages) {
#if __CUDA_ARCH__ >= 900
    if (p.bulk) {
      if (thread == 0) {
        expect_bytes(shared + 2, staged * 16);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        if (staged)
          asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
          ::"r"(address_of(stage)), "l"(in), "r"(staged * 16), "r"(address_of(shared + 2)), "l"(p.load_policy) : "memory");
      }
      __syncthreads();
    } else
#endif
    // Each thread reads back only what it copied, so no barrier follows.
#pragma unroll 4
    for (int i = thread; i < staged; i += threads) {
      asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(address_of(stage + i)), "l"(in + i), "l"(p.load_policy));
    }
  }
  P held[kHeld ? kHeld : 1];
#pragma unroll
  for (int k = 0; k < kHeld; ++k) {
    held[k] = {};
    if (holds(k)) held[k] = P::load(in + staged + thread + k * threads, p.load_policy);
  }
  Scalar<T> edge = {};
  if (has_edge) edge.value = x[edge_at];
  const auto prefetch = [&](int ahead) {
#if __CUDA_ARCH__ >= 900
    if (kHome != Home::kWarp && thread == 0 && row + ahead + 1 < p.rows && on_chip) {
      const uintptr_t next = reinterpret_cast<uintptr_t>(in) + ahead * p.cols * sizeof(T);
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(next & ~uintptr_t(15)), "r"(on_chip * 16));
    }
#endif
  };
  if (p.ahead > 0) prefetch(p.ahead);

  Moments moments = Moments::none();
  if (scope.computes(Moments::step)) {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      if (holds(k)) moments = moments + moments_of(held[k]);
    }
    if (has_edge) moments = moments + moments_of(edge);
  }
  if constexpr (kStages) {
    if (p.bulk) await(shared + 2);
    asm volatile("cp.async.wait_all;" ::: "memory");
    if (scope.computes(Moments::step)) {
#pragma unroll 4
      for (int i = thread; i < staged; i += threads) moments = moments + moments_of(P(stage[i]));
      moments = moments + over_overflow<Moments>(in, on_chip, count, moments_of<P>);
    }
  }
  if (p.ahead < 0) prefetch(-p.ahead);
  moments = scope.reduce(moments);
  if (scope.ends_after(Moments::step)) return;

  const float slope = 1.4426950408889634f * rsqrtf(fmaf(moments.squares, p.inverse_cols, 1e-6f));
  const Exponential exponential = {slope, -slope * moments.largest};
  float kept[kKeeps && kHeld ? kHeld : 1][P::size], kept_edge[1];
  Total total = Total::none();
#pragma unroll
  for (int k = 0; k < kHeld; ++k) {
    exponential(held[k], kept[kKeeps ? k : 0]);
    if (holds(k)) total.sum += tree_sum<P::size>(kept[kKeeps ? k : 0]);
  }
  exponential(edge, kept_edge);
  if (has_edge) total.sum += kept_edge[0];
  if constexpr (kStages) {
    if (scope.computes(Total::step)) {
#pragma unroll 4
      for (int i = thread; i < staged; i += threads) total = total + exponential.total(P(stage[i]));
      total = total + over_overflow<Total>(in, on_chip, count, [&](P v) { return exponential.total(v); });
    }
  }
  total = scope.reduce(total);
  if (scope.ends_after(Total::step)) return;

  const float factor = __fdividef(1.0f, total.sum);
  // Sixteen-bit results have digits to spare for dividing inside the exponent.
  const Exponential folded = {slope, exponential.offset - __log2f(total.sum)};
  const auto write = [&](P pack, P* to) {
    float v[P::size];
    (sizeof(T) == 2 ? folded : exponential)(pack, v);
    store_scaled(to, v, sizeof(T) == 2 ? 1.0f : factor, p.store_policy);
  };
  if constexpr (kStages) {
#pragma unroll 4
    for (int i = thread; i < staged; i += threads) write(stage[i], out + i);
  }
#pragma unroll
  for (int k = 0; k < kHeld; ++k) {
    if (!holds(k)) continue;
    P* to = out + staged + thread + k * threads;
    if constexpr (kKeeps) store_scaled(to, kept[k], factor, p.store_policy);
    else write(held[k], to);
  }
  if (has_edge) y[edge_at] = T(kept_edge[0] * factor);
  if constexpr (kStages) {
#pragma unroll 4
    for (int64_t i = on_chip + thread; i < count; i += threads) write(P::load(in + i), out + i);
  }
}

template <class P, int kHeld, Home kHome, int kRegisters>
__global__ __maxnreg__(kRegisters) void row_kernel(const __grid_constant__ Problem p) {
  constexpr bool kInWarp = kHome == Home::kWarp;
  int64_t row = kInWarp ? int64_t(blockIdx.x) * blockDim.y + threadIdx.y : blockIdx.x;
  int part = 0;
#if __CUDA_ARCH__ >= 900
  if (!kInWarp) row = __clusterIdx().x, part = __clusterRelativeBlockRank();
#endif
  softmax_row<P, kHeld, kHome>(p, row, RowScope<kInWarp>{p.parts, part});
}

// With kAllSteps this is launched cooperatively, and the resident blocks take the rows in waves.
template <class P, int kHeld, Home kHome, int kRegisters>
__global__ __maxnreg__(kRegisters) void grid_kernel(const __grid_constant__ Problem p, uint64_t* partials,
                                                    int only) {
  constexpr bool kInWarp = kHome == Home::kWarp;
  const int part = blockIdx.x % p.parts;
  const int64_t wave = int64_t(gridDim.x / p.parts) * blockDim.y;
  const int64_t offset = int64_t(blockIdx.x / p.parts) * blockDim.y + threadIdx.y;
#pragma unroll 1
  for (int64_t base = 0; base < p.rows; base += wave) {
    const int64_t row = base + offset;
    uint64_t* own = row < p.rows ? partials + row * 2 * p.parts : nullptr;
    softmax_row<P, kHeld, kHome>(p, row, GridScope<kInWarp>{p.parts, part, only, own});
  }
}

}  // namespace softmax
