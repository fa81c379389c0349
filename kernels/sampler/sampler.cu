// The draft producer of contract.py as one kernel, with a block for each row.
//
// The row is read once, at a maximum and a comparison per element: each thread only remembers which of its
// 16-byte chunks holds its largest logit. The 32 largest logits of the row all belong to the 32 threads with
// the largest maxima, so just those threads' chunks are read again, from the cache, and ranked in earnest.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>

namespace {

constexpr int kWarp = 32;  // Also the number of logits kept: one to a lane.
constexpr int kMostThreads = 1024;
constexpr int kLoadsInFlight = 4;
constexpr int kTicketBits = 24;
constexpr unsigned kAllLanes = 0xffffffffu;
enum Flag { kNotANumber = 1, kAllMasked = 2, kBadTemperature = 4 };

struct Arguments {
  const void* logits;
  const float* temperatures;
  int32_t *ids, *counts, *tokens, *flags;
  int64_t row_stride;
  uint64_t seed, step;
  int32_t rows, vocabulary;
};

// Keys order by logit, then by lower index, in one comparison. 0 is "nothing", and sorts last.
using Key = unsigned long long;

__device__ Key make_key(float logit, int index) {
  if (!(logit > -INFINITY)) return 0;
  uint32_t bits = __float_as_uint(logit == 0.0f ? 0.0f : logit);  // -0 ties with +0.
  bits = bits >> 31 ? ~bits : bits | 0x80000000u;
  return Key(bits) << 32 | ~uint32_t(index);
}

__device__ int index_of(Key key) { return int(~uint32_t(key)); }

__device__ float logit_of(Key key) {
  uint32_t bits = key >> 32;
  return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits);
}

__device__ int lane() { return threadIdx.x % kWarp; }

// Sorts bitonic runs of `width` lanes.
__device__ Key finish_runs(Key key, int width, bool descending) {
  for (int gap = width / 2; gap > 0; gap /= 2) {
    Key other = __shfl_xor_sync(kAllLanes, key, gap);
    bool wants_larger = ((lane() & gap) == 0) == descending;
    if ((other > key) == wants_larger) key = other;
  }
  return key;
}

__device__ Key sort_warp(Key key) {
#pragma unroll
  for (int width = 2; width <= kWarp; width *= 2) key = finish_runs(key, width, (lane() & width) == 0);
  return key;
}

// From a descending list in each warp to the block's 32 largest keys, descending, in every warp.
__device__ Key merge_warps(Key key, Key* lists) {
  __syncthreads();  // Other warps may still be reading the last merge's result.
  lists[threadIdx.x] = key;
  __syncthreads();
  for (unsigned active = blockDim.x / 2; active >= kWarp; active /= 2) {
    if (threadIdx.x < active) {
      // Against the other list reversed, the larger of each pair are the best 32 of both, in bitonic order.
      Key other = lists[active + (threadIdx.x ^ (kWarp - 1))];
      lists[threadIdx.x] = key = finish_runs(other > key ? other : key, kWarp, true);
    }
    __syncthreads();
  }
  return lists[lane()];
}

// Adds each lane's candidate to the warp's descending list. Few are left by now, so they go in one by one.
__device__ Key insert(Key list, Key candidate) {
  Key last = __shfl_sync(kAllLanes, list, kWarp - 1);
  for (unsigned waiting = __ballot_sync(kAllLanes, candidate > last); waiting; waiting &= waiting - 1) {
    Key key = __shfl_sync(kAllLanes, candidate, __ffs(waiting) - 1);
    Key above = __shfl_up_sync(kAllLanes, list, 1);
    if (key > list) list = lane() == 0 || above > key ? key : above;
  }
  return list;
}

// A row in chunks that are aligned in memory, so the first and the last may hang over its ends.
template <typename T>
struct Row {
  static constexpr int kWidth = 16 / sizeof(T);
  struct alignas(16) Chunk {
    T values[kWidth];
  };

  const T* logits;
  int length, lead;

  __device__ Row(const T* logits, int length)
      : logits(logits), length(length), lead(reinterpret_cast<uintptr_t>(logits) % 16 / sizeof(T)) {}

  __device__ int chunks() const { return (lead + length + kWidth - 1) / kWidth; }
  __device__ int first_id(int chunk) const { return chunk * kWidth - lead; }
  __device__ bool whole(int chunk) const { return first_id(chunk) >= 0 && first_id(chunk) + kWidth <= length; }
  __device__ Chunk load_whole(int chunk) const { return *reinterpret_cast<const Chunk*>(logits + first_id(chunk)); }

  // What lies outside the row reads as masked.
  __device__ Chunk load(int chunk) const {
    if (whole(chunk)) return load_whole(chunk);
    Chunk edge;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      int id = first_id(chunk) + i;
      edge.values[i] = id >= 0 && id < length ? logits[id] : T(-INFINITY);
    }
    return edge;
  }
};

// This thread's largest logit, keyed by the first chunk that holds it.
template <typename T>
__device__ Key scan(const Row<T>& row, bool& invalid) {
  float best = -INFINITY;
  int best_chunk = 0;
  auto visit = [&](const typename Row<T>::Chunk& loaded, int chunk) {
    float largest = -INFINITY;
#pragma unroll
    for (T value : loaded.values) {
      invalid |= !(float(value) < INFINITY);
      largest = fmaxf(largest, float(value));
    }
    if (largest > best) best = largest, best_chunk = chunk;
  };

  const int stride = blockDim.x;
  int chunk = threadIdx.x;
  while (chunk < row.chunks()) {
    if (row.whole(chunk) && row.whole(chunk + (kLoadsInFlight - 1) * stride)) {
      typename Row<T>::Chunk loaded[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) loaded[i] = row.load_whole(chunk + i * stride);
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i, chunk += stride) visit(loaded[i], chunk);
    } else {
      visit(row.load(chunk), chunk);
      chunk += stride;
    }
  }
  return make_key(best, best_chunk);
}

// This warp's share of the leading threads' logits, as a descending list. Lane i rereads for leader i.
template <typename T>
__device__ Key rescan(const Row<T>& row, Key leader) {
  Key last_leader = __shfl_sync(kAllLanes, leader, kWarp - 1);
  float threshold = last_leader ? logit_of(last_leader) : -INFINITY;
  const int stride = blockDim.x, warps = stride / kWarp;
  Key list = 0;
  for (int base = threadIdx.x / kWarp * stride; base < row.chunks(); base += warps * stride) {
    int chunk = leader ? base + (index_of(leader) & (stride - 1)) : row.chunks();
    auto loaded = row.load(chunk);
#pragma unroll
    for (int i = 0; i < Row<T>::kWidth; ++i) {
      float logit = float(loaded.values[i]);
      list = insert(list, logit >= threshold ? make_key(logit, row.first_id(chunk) + i) : 0);
    }
  }
  return list;
}

// The softmax of the warp's logits in whole tickets, by the largest-remainder method.
__device__ int apportion(Key key, float temperature) {
  // Doubles, because a float's 24 bits would leave counts of up to 2^24 several tickets off.
  double largest = logit_of(__shfl_sync(kAllLanes, key, 0));
  double weight = key ? exp((logit_of(key) - largest) / temperature) : 0.0;
  double sum = weight;
  for (int gap = kWarp / 2; gap > 0; gap /= 2) sum += __shfl_xor_sync(kAllLanes, sum, gap);
  double share = weight / sum * (1 << kTicketBits);
  int count = int(share);
  double remainder = share - count;
  int spare = 1 << kTicketBits, rank = 0;
#pragma unroll
  for (int other = 0; other < kWarp; ++other) {
    double theirs = __shfl_sync(kAllLanes, remainder, other);
    rank += theirs > remainder || (theirs == remainder && other < lane());
    spare -= __shfl_sync(kAllLanes, count, other);
  }
  return count + (rank < spare);
}

// The top bits of the first word of Philox4x32-10.
__device__ int draw_ticket(uint64_t seed, uint64_t step, uint32_t row) {
  uint32_t a = row, b = 0, c = uint32_t(step), d = step >> 32, low_key = uint32_t(seed), high_key = seed >> 32;
  for (int round = 0; round < 10; ++round, low_key += 0x9e3779b9u, high_key += 0xbb67ae85u) {
    uint64_t first = uint64_t(a) * 0xd2511f53u, second = uint64_t(c) * 0xcd9e8d57u;
    a = (second >> 32) ^ b ^ low_key, b = uint32_t(second);
    c = (first >> 32) ^ d ^ high_key, d = uint32_t(first);
  }
  return a >> (32 - kTicketBits);
}

template <typename T>
__global__ void __launch_bounds__(kMostThreads, 1) produce(Arguments in) {
  __shared__ Key lists[kMostThreads];
  const int64_t index = blockIdx.x;
  const Row<T> row(static_cast<const T*>(in.logits) + index * in.row_stride, in.vocabulary);
  const float temperature = in.temperatures[index];

  bool invalid = false;
  Key leader = merge_warps(sort_warp(scan(row, invalid)), lists);
  int flags = __syncthreads_or(invalid) ? kNotANumber : lists[0] == 0 ? kAllMasked : 0;
  if (!(temperature > 0.0f && temperature < INFINITY)) flags |= kBadTemperature;
  Key key = flags ? 0 : merge_warps(rescan(row, leader), lists);
  if (threadIdx.x >= kWarp) return;

  int count = flags ? 0 : apportion(key, temperature);
  int end = count;
  for (int gap = 1; gap < kWarp; gap *= 2) {
    int before = __shfl_up_sync(kAllLanes, end, gap);
    if (lane() >= gap) end += before;
  }
  int id = key ? index_of(key) : -1;
  int ticket = draw_ticket(in.seed, in.step, blockIdx.x);
  in.ids[index * kWarp + lane()] = id;
  in.counts[index * kWarp + lane()] = count;
  if (flags ? lane() == 0 : end - count <= ticket && ticket < end) in.tokens[index] = id;
  if (lane() == 0) in.flags[index] = flags;
}

template <typename T>
cudaError_t launch(const Arguments& in, int processors, cudaStream_t stream) {
  // Small blocks merge less, and hide one another's merging. Too few rows to fill the GPU need large ones.
  int threads = in.rows > 2 * processors ? 256 : in.rows > processors ? 512 : kMostThreads;
  while (threads > kWarp && threads * Row<T>::kWidth >= in.vocabulary) threads /= 2;
  produce<T><<<in.rows, threads, 0, stream>>>(in);
  return cudaGetLastError();
}

}  // namespace

// Returns null, or what went wrong. `dtype` is 0 for float32, 1 for float16 and 2 for bfloat16.
extern "C" const char* sampler_produce(const void* arguments, int dtype, int device, int processors, void* stream) {
  auto typed = dtype == 0 ? launch<float> : dtype == 1 ? launch<__half> : launch<__nv_bfloat16>;
  cudaError_t error = cudaSetDevice(device);
  if (error == cudaSuccess) error = typed(*static_cast<const Arguments*>(arguments), processors, cudaStream_t(stream));
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
