// How the threads that share a row combine their partial results. This is all that differs between
// the variants: the arithmetic and the memory accesses in row.cuh are the same for each.
#pragma once

#include <cooperative_groups.h>

#include <cstdint>

namespace softmax {

// The scale is positive, so the largest input gives the largest logit, and one reduction finds both.
struct alignas(8) Moments {
  float squares, largest;
  static constexpr int step = 0;
  __device__ static Moments none() { return {0.0f, -INFINITY}; }
  __device__ Moments operator+(Moments o) const { return {squares + o.squares, fmaxf(largest, o.largest)}; }
  __device__ Moments across(int lanes) const {
    return {__shfl_xor_sync(~0u, squares, lanes), __shfl_xor_sync(~0u, largest, lanes)};
  }
};

// As wide as Moments, so that both travel the same way.
struct alignas(8) Total {
  float sum, unused;
  static constexpr int step = 1;
  __device__ static Total none() { return {}; }
  __device__ Total operator+(Total o) const { return {sum + o.sum}; }
  __device__ Total across(int lanes) const { return {__shfl_xor_sync(~0u, sum, lanes)}; }
};

constexpr int kWrite = 2;  // The step after the two reductions.

// Dynamic shared memory: barriers, a slot for each warp of the cluster in each reduction, the staged vectors.
extern __shared__ __align__(128) uint64_t shared[];
constexpr int kBarriers = 4;

__host__ __device__ constexpr int header_bytes(int threads, int cluster) {
  return (8 * (kBarriers + 2 * (threads / 32) * cluster) + 127) / 128 * 128;
}

__device__ inline uint32_t address_of(const void* in_shared) { return __cvta_generic_to_shared(in_shared); }

__device__ inline void await(const uint64_t* barrier) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], 0;\n"
      "@!done bra again; }" ::"r"(address_of(barrier))
      : "memory");
#endif
}

__device__ inline void expect_bytes(uint64_t* barrier, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%0], 1;\n"
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_of(barrier)),
      "r"(bytes)
      : "memory");
#endif
}

template <class R>
__device__ R over_lanes(R value, int lanes = 32) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance < lanes) value = value + value.across(distance);
  }
  return value;
}

// Every warp adds up the slots for itself, in the same order, which saves a second barrier.
template <class R>
__device__ R over_slots(const R* slots, int count) {
  R value = R::none();
#pragma unroll 1
  for (int i = threadIdx.x % 32; i < count; i += 32) value = value + slots[i];
  return over_lanes(value);
}

template <class R>
__device__ R over_block(R value) {
  const int warps = blockDim.x / 32;
  R* slots = reinterpret_cast<R*>(shared + kBarriers) + R::step * warps;
  value = over_lanes(value);
  if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = value;
  __syncthreads();
  if (warps > 8) return over_slots(slots, warps);
  // A few broadcast reads take less time than five more shuffles.
  value = slots[0];
#pragma unroll
  for (int i = 1; i < 8; ++i) {
    if (i < warps) value = value + slots[i];
  }
  return value;
}

// Only the threads of one row wait for each other: some lanes of a warp, a block, or a cluster.
template <bool kInWarp>
struct RowScope {
  int parts, part;

  __device__ int cluster() const { return parts; }
  __device__ bool computes(int) const { return true; }
  __device__ bool ends_after(int) const { return false; }

  __device__ void open() const {
#if __CUDA_ARCH__ >= 900
    if (kInWarp || parts == 1) return;
    if (threadIdx.x == 0) {
      expect_bytes(shared + Moments::step, 8 * parts * (blockDim.x / 32));
      expect_bytes(shared + Total::step, 8 * parts * (blockDim.x / 32));
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    // The matching wait comes after the loads, which hide it.
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#endif
  }

  template <class R>
  __device__ R reduce(R value) const {
    if constexpr (kInWarp) return over_lanes(value, blockDim.x);
#if __CUDA_ARCH__ >= 900
    if (parts > 1) return over_cluster(value);
#endif
    return over_block(value);
  }

#if __CUDA_ARCH__ >= 900
  // Each warp pushes its result into every block's shared memory, where a barrier counts the bytes. No
  // block reads another's memory, so each may leave as soon as it has received all of its own.
  template <class R>
  __device__ R over_cluster(R value) const {
    const int warps = blockDim.x / 32, lane = threadIdx.x % 32;
    R* slots = reinterpret_cast<R*>(shared + kBarriers) + R::step * warps * parts;
    value = over_lanes(value);
    if (R::step == 0) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
    if (lane < parts) {
      asm volatile(
          "{ .reg .b32 slot, barrier;\n"
          "mapa.shared::cluster.u32 slot, %0, %2;\n"
          "mapa.shared::cluster.u32 barrier, %1, %2;\n"
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [slot], %3, [barrier]; }" ::"r"(
              address_of(slots + part * warps + threadIdx.x / 32)),
          "r"(address_of(shared + R::step)), "r"(lane), "l"(reinterpret_cast<const uint64_t&>(value))
          : "memory");
    }
    await(shared + R::step);
    return over_slots(slots, warps * parts);
  }
#endif
};

constexpr int kAllSteps = -1;

// The whole grid waits at each reduction, and partial results pass through device memory. The wait is
// a grid barrier when one launch does all steps, and the end of the kernel when it does only one.
template <bool kInWarp>
struct GridScope {
  int parts, part;
  int only;
  uint64_t* partials;  // This row's: `parts` for each reduction. Null past the last row.

  __device__ int cluster() const { return 1; }
  __device__ bool computes(int step) const { return only == kAllSteps || only == step; }
  __device__ bool ends_after(int step) const { return only == step; }
  __device__ void open() const {}

  template <class R>
  __device__ R reduce(R value) const {
    R* slots = reinterpret_cast<R*>(partials) + R::step * parts;
    if (computes(R::step)) {
      value = kInWarp ? over_lanes(value, blockDim.x) : over_block(value);
      if (partials && threadIdx.x == 0) slots[part] = value;
      if (only != kAllSteps) return value;
      cooperative_groups::this_grid().sync();
      if (parts == 1) return value;
    }
    if (!partials) return value;
    return parts == 1 ? slots[0] : over_slots(slots, parts);
  }
};

}  // namespace softmax
