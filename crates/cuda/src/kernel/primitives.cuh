// All that the kernels need of PTX. Ordering is at system scope, so it holds between GPUs and with the host.

__device__ inline u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__device__ inline u64 load_acquire(const u64 *word) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

__device__ inline void store_release(u64 *word, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

__device__ inline void store_relaxed(u64 *word, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

// Two words, of which each is read, or written, whole.
__device__ inline void load_pair(const u64 *pair, u64 &first, u64 &second) {
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(first), "=l"(second) : "l"(pair) : "memory");
}

__device__ inline void store_pair(u64 *pair, u64 first, u64 second) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(pair), "l"(first), "l"(second) : "memory");
}

__device__ inline float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline u16 float_to_half(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline char *dynamic_shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}

constexpr u32 WARP = 32;

// The value of the thread so many lanes below in the warp, or its own. All threads of the block must call it together.
__device__ inline u64 from_lane_below(u64 value, u32 lanes) { return __shfl_up_sync(~0u, value, lanes); }
