// Runs the programs of all ranks that share this GPU in one cooperative launch, so that no rank
// spins on a kernel that is not running. blockIdx.y is the rank. Block b of every rank takes the
// same elements of every pass, so it waits only for block b of its peers.
//
// The structures mirror those in image.rs.

typedef unsigned int u32;
typedef unsigned long long u64;

enum : u32 { WAIT, PASS, SIGNAL };
enum : u32 { INPUT, OUTPUT, STAGE };

struct Instruction {
  u64 count;  // PASS: elements over all segments. SIGNAL: the mark.
  u32 kind, first, end, sources;
};

// An operand of a pass, or a milestone of a wait, whose mark is in `offset`.
struct Reference {
  u64 offset;
  u32 rank, area;
};

struct Launch {
  const Instruction *instructions;
  const Reference *references;
  volatile u64 *flags;   // One for each block of each rank.
  volatile u64 *failed;  // One more than the rank that a wait gave up on.
  u64 first_frame, segment_len, segments, patience_ns;
  char *areas[MAX_RANKS][3];
  u32 programs[MAX_RANKS + 1];
};

constexpr u32 MARK_BITS = 24, SEGMENT_END = (1u << MARK_BITS) - 1;

__device__ u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Gives up at the deadline, or as soon as any other wait has.
__device__ bool reach(const Launch &launch, u32 rank, u64 goal) {
  const u64 began = nanoseconds();
  for (u32 spins = 1; launch.flags[rank * gridDim.x + blockIdx.x] < goal; spins++) {
    if (spins % 1024 != 0) continue;
    if (*launch.failed) return false;
    if (nanoseconds() - began > launch.patience_ns) {
      *launch.failed = rank + 1;
      return false;
    }
  }
  __threadfence_system();
  return true;
}

__device__ void publish(const Launch &launch, u64 flag) {
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence_system();
    launch.flags[blockIdx.y * gridDim.x + blockIdx.x] = flag;
  }
}

__device__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// The host's order: ((a + b) + (c + d)) + e. Loads skip the first-level cache, which is not coherent.
template <typename V, u32 SPAN>
__device__ __forceinline__ V tree(char *const *sources, u32 count, u64 index) {
  if constexpr (SPAN == 1) {
    return __ldcg(reinterpret_cast<const V *>(sources[0]) + index);
  } else {
    const V left = tree<V, SPAN / 2>(sources, count, index);
    return count > SPAN / 2 ? left + tree<V, SPAN / 2>(sources + SPAN / 2, count - SPAN / 2, index) : left;
  }
}

template <typename V>
__device__ __forceinline__ void fold(char *const *operands, u32 sources, u32 count, u64 index) {
  const V sum = tree<V, MAX_RANKS>(operands, sources, index);
  for (u32 target = sources; target < count; target++) __stcg(reinterpret_cast<V *>(operands[target]) + index, sum);
}

// With SOURCES known, all loads of an element are in flight before the first is needed.
template <u32 SOURCES>
__device__ void pass(char *const *operands, u32 any_sources, u32 count, u64 elements, bool aligned) {
  const u32 sources = SOURCES ? SOURCES : any_sources;
  const u64 stride = u64(gridDim.x) * blockDim.x;
  u64 quad = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  for (; aligned && 4 * quad + 4 <= elements; quad += stride) fold<float4>(operands, sources, count, quad);
  for (; 4 * quad < elements; quad += stride)
    for (u64 index = 4 * quad; index < min(4 * quad + 4, elements); index++) fold<float>(operands, sources, count, index);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) run_programs(const __grid_constant__ Launch launch) {
  __shared__ char *operands[2 * MAX_RANKS + 1];
  for (u64 segment = 0; segment < launch.segments; segment++) {
    const u64 frame = (launch.first_frame + segment) << MARK_BITS, done = segment * launch.segment_len;
    for (u32 next = launch.programs[blockIdx.y]; next < launch.programs[blockIdx.y + 1]; next++) {
      const Instruction instruction = launch.instructions[next];
      const u32 count = instruction.end - instruction.first;
      const bool mine = threadIdx.x < count;
      const Reference reference = mine ? launch.references[instruction.first + threadIdx.x] : Reference{};
      if (instruction.kind == SIGNAL) {
        publish(launch, frame | instruction.count);
      } else if (instruction.kind == WAIT) {
        if (__syncthreads_or(mine && !reach(launch, reference.rank, frame | reference.offset))) return;
      } else if (done < instruction.count) {
        char *const address = launch.areas[reference.rank][reference.area] + reference.offset +
                              (reference.area == STAGE ? 0 : done * sizeof(float));
        __syncthreads();
        if (mine) operands[threadIdx.x] = address;
        const bool aligned = !__syncthreads_or(mine && reinterpret_cast<u64>(address) % sizeof(float4) != 0);
        const u64 elements = min(launch.segment_len, instruction.count - done);
        switch (instruction.sources) {
          case 1: pass<1>(operands, 0, count, elements, aligned); break;
          case 2: pass<2>(operands, 0, count, elements, aligned); break;
          case 4: pass<4>(operands, 0, count, elements, aligned); break;
          case 8: pass<8>(operands, 0, count, elements, aligned); break;
          default: pass<0>(operands, instruction.sources, count, elements, aligned);
        }
      }
    }
    // A stage is written again only when all ranks have finished reading it.
    if (segment + 1 < launch.segments) {
      publish(launch, frame | SEGMENT_END);
      if (__syncthreads_or(threadIdx.x < gridDim.y && !reach(launch, threadIdx.x, frame | SEGMENT_END))) return;
    }
  }
}
