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
  // Keys are compared only if there are some. Pairs are written only if there is `room`.
  u64 keys, room, *words_out;
  // The places that have been claimed; and if that is more than the room, those that have been filled.
  u64 *counters;
};

constexpr u32 SLOTS = 3072, NO_ENTRY = 0xffff;
constexpr u64 SLOT_SEED = 0x243f6a8885a308d3ull;

KERNEL match_rows(const __grid_constant__ Match job) {
  __shared__ u64 words[TILE], claim;
  __shared__ u32 heads[SLOTS], pairs;
  __shared__ u16 next[TILE];
  const Item item = job.items[blockIdx.x];
  const bool is_full = threadIdx.x == 0 && *(volatile u64 *)job.counters > job.room;
  for (u32 slot = threadIdx.x; slot < SLOTS; slot += THREADS) heads[slot] = NO_ENTRY;
  if (threadIdx.x == 0) pairs = 0;
  if (__syncthreads_or(is_full || item.probe_start >= item.probe_end)) return;

  u64 built[ROWS], probing[ROWS];
  const auto load = [&](u32 start) { FOR_OWN(k) if (start + place_of(k) < item.probe_end) probing[k] = job.probe.words[start + place_of(k)]; };
  FOR_OWN(k) if (place_of(k) < item.build_len) built[k] = job.build.words[item.build_start + place_of(k)];
  load(item.probe_start);
  FOR_OWN(k) if (place_of(k) < item.build_len) {
    words[place_of(k)] = built[k];
    next[place_of(k)] = atomicExch(&heads[pick(built[k], SLOT_SEED, SLOTS)], place_of(k));
  }
  __syncthreads();

  // The first entry from this one on that has a probe row's keys.
  const auto find = [&](u32 entry, u64 word, u32 row) {
    for (; entry != NO_ENTRY; entry = next[entry])
      if (words[entry] == word &&
          (!job.keys || are_equal(job.build.keys, job.build.value(item.build_start + entry), job.probe.keys, job.probe.value(row), job.keys)))
        break;
    return entry;
  };

  u32 start = item.probe_start;
  while (true) {
    // For each row, its number of partners above the first of them, and its place among the tile's pairs.
    u32 found[ROWS], places[ROWS];
    FOR_OWN(k) {
      const u32 row = start + place_of(k);
      u32 entry = found[k] = row < item.probe_end ? find(heads[pick(probing[k], SLOT_SEED, SLOTS)], probing[k], row) : NO_ENTRY;
      if (entry == NO_ENTRY) continue;
      if (job.probe.marks) job.probe.marks[job.probe.value(row)] = 1;
      // Whoever marks one row of a key marks them all.
      if (!job.room && (!job.build.marks || job.build.marks[job.build.value(item.build_start + entry)])) continue;
      for (; entry != NO_ENTRY; entry = find(next[entry], probing[k], row), found[k] += 1 << 16)
        if (job.build.marks) job.build.marks[job.build.value(item.build_start + entry)] = 1;
      if (job.room) places[k] = atomicAdd(&pairs, found[k] >> 16);
    }
    if (job.room) {
      u64 build_values[ROWS], probe_values[ROWS];
      FOR_OWN(k) if (found[k] >> 16) {
        build_values[k] = job.build.value(item.build_start + (found[k] & 0xffff));
        probe_values[k] = job.probe.value(start + place_of(k));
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
      FOR_OWN(k) if (u32 left = found[k] >> 16) {
        u32 entry = found[k] & 0xffff;
        for (u64 place = claim + places[k], word = words[entry];; place++) {
          job.words_out[place] = word, job.build.values_out[place] = build_values[k], job.probe.values_out[place] = probe_values[k];
          if (--left == 0) break;
          entry = find(next[entry], word, start + place_of(k));
          build_values[k] = job.build.value(item.build_start + entry);
        }
      }
    }
    if ((start += TILE) >= item.probe_end) break;
    load(start);
  }
  if (threadIdx.x == 0) job.items[blockIdx.x].probe_start = start;
}
