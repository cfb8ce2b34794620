// One pass of a block: sums some sources and writes the result to some targets.

struct Pass {
  char *operands[MAX_OPERANDS];  // First the sources, then the targets.
  bool partial[MAX_OPERANDS];
};

struct Shape {
  u32 sources, operands, contributions;
  bool chained;
};

template <u32 BYTES> struct Unit;
template <> struct Unit<1> { typedef u8 Bits; };
template <> struct Unit<2> { typedef u16 Bits; };
template <> struct Unit<4> { typedef u32 Bits; };
template <> struct Unit<8> { typedef uint2 Bits; };
template <> struct Unit<16> { typedef uint4 Bits; };

// N values, and the same as one instruction loads or stores them.
template <typename X, u32 N> struct Pack { X lanes[N]; };
template <typename X, u32 N> using Packed = typename Unit<sizeof(X) * N>::Bits;

// A pack as it was loaded. Only a MIXED fold has sources of both kinds.
template <u32 N, bool MIXED>
union Loaded {
  Packed<T, N> elements;
  typename Unit<(MIXED ? sizeof(A) : sizeof(T)) * N>::Bits accumulators;

  __device__ __forceinline__ A lane(u32 index, bool partial) const {
    if constexpr (MIXED)
      if (partial) return same_bits<Pack<A, N>>(accumulators).lanes[index];
    return A(same_bits<Pack<T, N>>(elements).lanes[index]);
  }
};

// The host's orders: ((a + b) + (c + d)) + e, or if chained, (((a + b) + c) + d) + e.
template <u32 SPAN>
__device__ __forceinline__ A sum_of(A (&terms)[SPAN], Shape shape) {
  if (SPAN > 2 && shape.chained) {
#pragma unroll
    for (u32 next = 1; next < SPAN; next++)
      if (next < shape.sources) terms[0] = combine(terms[0], terms[next]);
    return terms[0];
  }
#pragma unroll
  for (u32 apart = 1; apart < SPAN; apart *= 2)
#pragma unroll
    for (u32 left = 0; left < SPAN; left += 2 * apart)
      if (left + apart < shape.sources) terms[left] = combine(terms[left], terms[left + apart]);
  return terms[0];
}

// Does the packs from `begin` to `end`, of at most SPAN sources. All loads of DEPTH packs are in
// flight before the first is needed. A SPAN of 1 copies.
template <u32 N, u32 SPAN, u32 DEPTH, bool MIXED>
__device__ __forceinline__ void fold_packs(const Pass &pass, Shape shape, u32 begin, u32 end) {
  typedef Packed<T, N> Elements;
  typedef decltype(Loaded<N, MIXED>::accumulators) Accumulators;
  for (u32 first = begin + threadIdx.x; first < end; first += DEPTH * blockDim.x) {
    Loaded<N, MIXED> loaded[DEPTH][SPAN] = {};
#pragma unroll
    for (u32 deep = 0; deep < DEPTH; deep++)
#pragma unroll
      for (u32 source = 0; source < SPAN; source++) {
        const u32 at = first + deep * blockDim.x;
        if (at >= end || source >= shape.sources) continue;
        if (MIXED && pass.partial[source]) loaded[deep][source].accumulators = ((const Accumulators *)pass.operands[source])[at];
        else loaded[deep][source].elements = ((const Elements *)pass.operands[source])[at];
      }
#pragma unroll
    for (u32 deep = 0; deep < DEPTH; deep++) {
      const u32 at = first + deep * blockDim.x;
      if (at >= end) break;
      Pack<A, N> sums;
      Elements result = loaded[deep][0].elements;
      if constexpr (SPAN > 1) {
        Pack<T, N> finished;
#pragma unroll
        for (u32 lane = 0; lane < N; lane++) {
          A terms[SPAN];
#pragma unroll
          for (u32 source = 0; source < SPAN; source++) terms[source] = loaded[deep][source].lane(lane, pass.partial[source]);
          sums.lanes[lane] = sum_of(terms, shape);
          finished.lanes[lane] = finish(sums.lanes[lane], shape.contributions);
        }
        result = same_bits<Elements>(finished);
      }
#pragma unroll 1
      for (u32 target = shape.sources; target < shape.operands; target++) {
        if (MIXED && pass.partial[target]) ((Accumulators *)pass.operands[target])[at] = same_bits<Accumulators>(sums);
        else if (SPAN > 1 || pass.operands[target] != pass.operands[0]) ((Elements *)pass.operands[target])[at] = result;
      }
    }
  }
}

// Returns how many elements it has done, which are as many as fill its packs.
template <u32 N, u32 SPAN, u32 DEPTH, bool MIXED>
__device__ __forceinline__ u32 fold_whole_packs(const Pass &pass, Shape shape, u32 elements) {
  fold_packs<N, SPAN, DEPTH, MIXED>(pass, shape, 0, elements / N);
  return elements / N * N;
}

// `aligned` says that all operands begin on 16 bytes, and `mixed` that some are partial sums.
__device__ __forceinline__ void fold(const Pass &pass, Shape shape, u32 elements, bool aligned, bool mixed) {
  constexpr u32 PLAIN = 16 / sizeof(T), WIDE = 16 / sizeof(A);
  constexpr bool PARTIALS = sizeof(A) != sizeof(T) || OP == Op::Avg;
  u32 done = 0;
  if (shape.sources == 1 && !mixed) {
    if (shape.operands == 2 && pass.operands[0] == pass.operands[1]) return;
    if (aligned) done = fold_whole_packs<PLAIN, 1, 4, false>(pass, shape, elements);
    return fold_packs<1, 1, 8, false>(pass, shape, done, elements);
  }
#if REDUCES
  if (!aligned) done = 0;
  else if (shape.sources > 8) done = fold_whole_packs<(WIDE + 1) / 2, MAX_RANKS, 1, PARTIALS>(pass, shape, elements);
  else if (PARTIALS && mixed) done = fold_whole_packs<WIDE, 8, 1, true>(pass, shape, elements);
  else if (shape.sources > 4) done = fold_whole_packs<PLAIN, 8, 1, false>(pass, shape, elements);
  else if (shape.sources > 2) done = fold_whole_packs<PLAIN, 4, 1, false>(pass, shape, elements);
  else done = fold_whole_packs<PLAIN, 2, 2, false>(pass, shape, elements);
  if (shape.sources > 4) fold_packs<1, MAX_RANKS, 1, PARTIALS>(pass, shape, done, elements);
  else fold_packs<1, 4, 3, PARTIALS>(pass, shape, done, elements);
#endif
}
