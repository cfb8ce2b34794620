// Takes the place of the kernels' PTX, and of what CUDA C has built in, so that a C++ compiler can
// build them for the host. The threads of a block are fibers of one thread.

#include <sched.h>
#include <time.h>
#include <ucontext.h>

#include <cstdlib>
#include <cstring>

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static thread_local

struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
template <typename X> X min(X a, X b) { return a < b ? a : b; }

// Blocks are small here, whatever the launch says.
#undef THREADS
#define THREADS 16
constexpr u32 WARP = 4;
constexpr uint2 blockDim = {THREADS, 1};
static thread_local uint2 threadIdx, blockIdx, gridDim;
static thread_local ucontext_t scheduler, fibers[blockDim.x];
static thread_local bool votes[2], spins;

inline bool __syncthreads_or(bool vote) {
  votes[0] |= vote;
  swapcontext(&fibers[threadIdx.x], &scheduler);
  return votes[1];
}

inline void __syncthreads() { __syncthreads_or(false); }

inline u64 from_lane_below(u64 value, u32 lanes) {
  static thread_local u64 values[THREADS];
  values[threadIdx.x] = value, __syncthreads();
  value = values[threadIdx.x - (threadIdx.x % WARP < lanes ? 0 : lanes)];
  return __syncthreads(), value;
}

template <typename X> X atomicAdd(X *word, X value) { return __atomic_fetch_add(word, value, __ATOMIC_RELAXED); }
template <typename X> X atomicExch(X *word, X value) { return __atomic_exchange_n(word, value, __ATOMIC_RELAXED); }

inline u64 nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}

inline u64 load_acquire(const u64 *word) {
  static thread_local u32 loads;
  if (++loads % 64 == 0) spins = true, swapcontext(&fibers[threadIdx.x], &scheduler);
  return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

inline void store_release(u64 *word, u64 value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
inline void store_relaxed(u64 *word, u64 value) { store_release(word, value); }
inline void load_pair(const u64 *pair, u64 &first, u64 &second) { first = load_acquire(pair), second = load_acquire(pair + 1); }
inline void store_pair(u64 *pair, u64 first, u64 second) { store_release(pair, first), store_release(pair + 1, second); }
inline float half_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
inline u16 float_to_half(float value) { return __builtin_bit_cast(u16, _Float16(value)); }

inline char *dynamic_shared_memory() {
  alignas(16) static thread_local char bytes[48 << 10];
  return bytes;
}

using Kernel = void (*)(const void *parameter);

struct Entry {
  void (*run_block)(Kernel kernel, const void *parameter, uint2 block, uint2 grid);
  Kernel kernel;
  size_t parameter_bytes;
};

static void run_block(Kernel kernel, const void *parameter, uint2 block, uint2 grid) {
  constexpr size_t STACK = 32 << 10;
  static thread_local const void *current;
  static thread_local Kernel run_thread;
  static thread_local u32 ended;
  char stacks[blockDim.x][STACK];
  run_thread = kernel, current = parameter, blockIdx = block, gridDim = grid, ended = 0;
  for (u32 thread = 0; thread < blockDim.x; thread++) {
    getcontext(&fibers[thread]);
    fibers[thread].uc_stack = {stacks[thread], 0, STACK};
    fibers[thread].uc_link = &scheduler;
    makecontext(&fibers[thread], [] { run_thread(current), ended++; }, 0);
  }
  // Threads take turns in both directions, so that a missing barrier shows.
  for (u32 phase = block.x; ended == 0; phase++) {
    votes[1] = votes[0], votes[0] = false;
    for (u32 behind = (1 << blockDim.x) - 1; behind; behind ? sched_yield() : 0)
      for (u32 turn = 0; turn < blockDim.x; turn++) {
        threadIdx.x = phase % 2 ? turn : blockDim.x - 1 - turn;
        if (spins = false; behind >> threadIdx.x & 1) swapcontext(&scheduler, &fibers[threadIdx.x]);
        if (!spins) behind &= ~(1 << threadIdx.x);
      }
  }
  // Otherwise some threads wait at a barrier that others have not reached.
  if (ended != blockDim.x) abort();
}
