// Joins a tile of build rows, in a hash table in shared memory, with a run of probe rows.

// The run's start moves on as its pairs are written, so a launch that has filled the output can be repeated.
struct alignas(16) Item {
  u32 build_start, build_len, probe_start, probe_end;
};

struct Side {
  // Values are the rows' numbers, unless no marks are asked for and the words are exact.
  const u64 *words, *values;
  const Field *keys;
  u8 *marks;
  u64 *values_out;

  __device__ u64 value(u32 at) const { return values ? values[at] : at; }
};

struct Match {
  Item *items;
  Side build, probe;
  // Keys are compared only if there are some.
  u64 keys, room, *words_out;
  // The places that have been claimed; and if that is more than the room, those that have been filled.
  u64 *counters;
};

constexpr u32 SLOTS = 3072, NO_ENTRY = 0xffff;

struct Table {
  u64 words[TILE];
  u32 heads[SLOTS];
  u16 next[TILE];

  __device__ u32 &head(u64 word) {
    const u32 bits = u32(word) * 0x9e3779b1u + u32(word >> 32) * 0x85ebca6bu;
    return heads[u64((bits ^ bits >> 15) * 0xc2b2ae35u) * SLOTS >> 32];
  }

  // A barrier must come between this and `fill`.
  __device__ void clear() {
    for (u32 slot = threadIdx.x; slot < SLOTS; slot += THREADS) heads[slot] = NO_ENTRY;
  }

  __device__ void fill(const u64 (&own)[ROWS], u32 len) {
    FOR_OWN(k) if (place_of(k) < len) words[place_of(k)] = own[k], next[place_of(k)] = atomicExch(&head(own[k]), place_of(k));
    __syncthreads();
  }
};

__device__ inline void load_tile(u64 (&own)[ROWS], const u64 *words, u32 start, u32 end) {
  FOR_OWN(k) own[k] = start + place_of(k) < end ? words[start + place_of(k)] : 0;
}

__device__ inline bool have_equal_keys(const Match &job, u32 build_row, u32 probe_row) {
  return are_equal(job.build.keys, job.build.value(build_row), job.probe.keys, job.probe.value(probe_row), job.keys);
}

// For joins without pairs.
KERNEL mark_rows(const __grid_constant__ Match job) {
  __shared__ Table table;
  const Item item = job.items[blockIdx.x];
  u64 words[ROWS];
  load_tile(words, job.build.words, item.build_start, item.build_start + item.build_len);
  table.clear();
  __syncthreads();
  table.fill(words, item.build_len);
  for (u32 start = item.probe_start; start < item.probe_end; start += TILE) {
    load_tile(words, job.probe.words, start, item.probe_end);
    FOR_OWN(k) if (const u32 row = start + place_of(k); row < item.probe_end) {
      bool is_first = true;
      for (u32 entry = table.head(words[k]); entry != NO_ENTRY; entry = table.next[entry]) {
        if (table.words[entry] != words[k] || (job.keys && !have_equal_keys(job, item.build_start + entry, row))) continue;
        u8 &mark = job.build.marks ? job.build.marks[job.build.value(item.build_start + entry)] : job.probe.marks[job.probe.value(row)];
        // Whoever marks one build row of a key marks them all.
        if (job.build.marks && is_first && mark) break;
        mark = 1, is_first = false;
        if (!job.build.marks) break;
      }
    }
  }
}

template <bool COMPARES> __device__ inline void find_pairs(const Match &job) {
  __shared__ Table table;
  __shared__ u64 claim;
  __shared__ u32 pairs;
  const Item item = job.items[blockIdx.x];
  const bool is_full = threadIdx.x == 0 && *(volatile u64 *)job.counters > job.room;
  table.clear();
  if (threadIdx.x == 0) pairs = 0;
  if (__syncthreads_or(is_full || item.probe_start >= item.probe_end)) return;
  u64 built[ROWS], words[ROWS];
  load_tile(built, job.build.words, item.build_start, item.build_start + item.build_len);
  load_tile(words, job.probe.words, item.probe_start, item.probe_end);
  table.fill(built, item.build_len);
  const auto is_partner = [&](u32 entry, u64 word, u32 row) {
    return table.words[entry] == word && (!COMPARES || have_equal_keys(job, item.build_start + entry, row));
  };

  u32 start = item.probe_start;
  while (true) {
    // For each row, its number of partners above the first of them, and its place among the tile's pairs.
    u32 found[ROWS], places[ROWS];
    u64 build_values[ROWS], probe_values[ROWS];
    FOR_OWN(k) {
      const u32 row = start + place_of(k);
      found[k] = 0;
#pragma unroll 1
      for (u32 entry = row < item.probe_end ? table.head(words[k]) : NO_ENTRY; entry != NO_ENTRY; entry = table.next[entry])
        if (is_partner(entry, words[k], row)) found[k] = (found[k] ? found[k] : entry) + (1 << 16);
    }
    FOR_OWN(k) if (found[k]) {
      build_values[k] = job.build.value(item.build_start + (found[k] & 0xffff));
      probe_values[k] = job.probe.value(start + place_of(k));
      places[k] = atomicAdd(&pairs, found[k] >> 16);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      claim = pairs ? atomicAdd(job.counters, u64(pairs)) : 0;
      if (claim + pairs > job.room) {
        if (claim <= job.room) job.counters[1] = claim;
        claim = ~0ull;
      }
      pairs = 0;
    }
    __syncthreads();
    if (claim == ~0ull) break;
    FOR_OWN(k) if (found[k]) {
      u32 entry = found[k] & 0xffff, left = found[k] >> 16, place = u32(claim) + places[k];
      const u64 word = table.words[entry];
      if (job.probe.marks) job.probe.marks[probe_values[k]] = 1;
#pragma unroll 1
      for (u64 value = build_values[k];; place++, value = job.build.value(item.build_start + entry)) {
        job.words_out[place] = word, job.build.values_out[place] = value, job.probe.values_out[place] = probe_values[k];
        if (job.build.marks) job.build.marks[value] = 1;
        if (--left == 0) break;
        do entry = table.next[entry];
        while (!is_partner(entry, word, start + place_of(k)));
      }
    }
    if ((start += TILE) >= item.probe_end) break;
    load_tile(words, job.probe.words, start, item.probe_end);
  }
  if (threadIdx.x == 0) job.items[blockIdx.x].probe_start = start;
}

KERNEL pair_by_words(const __grid_constant__ Match job) { find_pairs<false>(job); }
KERNEL pair_by_keys(const __grid_constant__ Match job) { find_pairs<true>(job); }
