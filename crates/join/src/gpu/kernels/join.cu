// The kernels of the join. Each takes one structure of words, which the Rust code fills in the same order.
// THREADS, TILE and MOST_BINS come from mod.rs.

#include "types.cuh"

#include "primitives.cuh"

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 2)

// A block works on a tile of rows, and thread t on rows t, t + THREADS and so on.
constexpr u32 ROWS = TILE / THREADS;
#define FOR_OWN(k) _Pragma("unroll") for (u32 k = 0; k < ROWS; k++)

__device__ inline u32 place_of(u32 k) { return k * THREADS + threadIdx.x; }
__device__ inline u64 row_of(u32 k) { return u64(blockIdx.x) * TILE + place_of(k); }

__device__ inline u64 mix(u64 bits) {
  bits = (bits ^ bits >> 31) * 0xbf58476d1ce4e5b9ull;
  return (bits ^ bits >> 29) * 0x94d049bb133111ebull;
}

// One of `len` numbers. Those for different seeds have nothing to do with each other.
__device__ inline u32 pick(u64 word, u64 seed, u32 len) { return (mix(word + seed) >> 32) * len >> 32; }

// The sum over the threads before this one. All threads must call it, and meet at a barrier before they do so again.
__device__ inline u64 sum_before(u64 own) {
  __shared__ u64 of_warps[THREADS / WARP];
  const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  u64 sum = own;
#pragma unroll
  for (u32 lanes = 1; lanes < WARP; lanes *= 2) {
    const u64 below = from_lane_below(sum, lanes);
    sum += lane >= lanes ? below : 0;
  }
  if (lane == WARP - 1) of_warps[warp] = sum;
  __syncthreads();
  for (u32 other = 0; other < warp; other++) sum += of_warps[other];
  return sum - own;
}

#include "columns.cuh"
#include "keys.cuh"
#include "match.cuh"
#include "partition.cuh"
