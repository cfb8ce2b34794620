// One pass that sorts the rows of each segment into bins. A row is a word and a value, in two arrays.

struct alignas(16) Tile {
  u32 segment, start, len, unused;
};

struct Pass {
  // Without tiles, all `len` rows are one segment.
  const Tile *tiles;
  u64 len;
  // Without values, a row's number is its value. Rows whose flag is 0 go to one more bin, after the others.
  const u64 *words, *values;
  const u8 *flags;
  u64 seed, fanout;
  // For each segment and bin, where its next row goes.
  u32 *counters;
  // If it is not 0, each bin has this room and counts from its own start. What does not fit goes to `dump`.
  u64 room, dump;
  u64 *words_out, *values_out;
};

__device__ inline Tile tile_of(const Pass &pass) {
  return pass.tiles ? pass.tiles[blockIdx.x] : Tile{0, blockIdx.x * TILE, u32(min(pass.len - blockIdx.x * TILE, u64(TILE)))};
}

__device__ inline u32 bin_of(const Pass &pass, u64 word, u32 row) {
  return pass.flags && !pass.flags[row] ? pass.fanout : pick(word, pass.seed, pass.fanout);
}

KERNEL count_bins(const __grid_constant__ Pass pass) {
  __shared__ u32 counts[MOST_BINS];
  const Tile tile = tile_of(pass);
  const u32 bins = pass.fanout + 1;
  u64 words[ROWS];
  FOR_OWN(k) words[k] = pass.words && place_of(k) < tile.len ? pass.words[tile.start + place_of(k)] : 0;
  for (u32 bin = threadIdx.x; bin < bins; bin += THREADS) counts[bin] = 0;
  __syncthreads();
  FOR_OWN(k) if (place_of(k) < tile.len) atomicAdd(&counts[bin_of(pass, words[k], tile.start + place_of(k))], 1u);
  __syncthreads();
  for (u32 bin = threadIdx.x; bin < bins; bin += THREADS)
    if (counts[bin]) atomicAdd(&pass.counters[tile.segment * bins + bin], counts[bin]);
}

// The tile is sorted in shared memory, so that each bin's rows are written side by side.
KERNEL scatter_bins(const __grid_constant__ Pass pass) {
  __shared__ u64 staged[TILE];
  __shared__ u16 staged_bins[TILE];
  __shared__ u32 starts[MOST_BINS], shifts[MOST_BINS];
  const Tile tile = tile_of(pass);
  const u32 bins = pass.fanout + 1;
  u64 words[ROWS], values[ROWS];
  u32 places[ROWS], targets[ROWS];
  FOR_OWN(k) words[k] = pass.words && place_of(k) < tile.len ? pass.words[tile.start + place_of(k)] : 0;
  FOR_OWN(k) values[k] = pass.values && place_of(k) < tile.len ? pass.values[tile.start + place_of(k)] : tile.start + place_of(k);
  for (u32 bin = threadIdx.x; bin < bins; bin += THREADS) starts[bin] = 0;
  __syncthreads();
  FOR_OWN(k) if (place_of(k) < tile.len) {
    const u32 bin = bin_of(pass, words[k], tile.start + place_of(k));
    places[k] = bin << 16 | atomicAdd(&starts[bin], 1u);
  }
  __syncthreads();

  const u32 each = (bins + THREADS - 1) / THREADS, first = threadIdx.x * each, end = min(first + each, bins);
  u32 own = 0;
  for (u32 bin = first; bin < end; bin++) own += starts[bin];
  for (u32 bin = first, start = sum_before(own); bin < end; bin++) {
    const u32 count = starts[bin];
    if (const u32 index = tile.segment * bins + bin; count) {
      const u32 claim = atomicAdd(&pass.counters[index], count);
      shifts[bin] = pass.room && claim + count > pass.room ? u32(pass.dump) : index * u32(pass.room) + claim - start;
    }
    starts[bin] = start, start += count;
  }
  __syncthreads();

  FOR_OWN(k) if (place_of(k) < tile.len) {
    const u32 bin = places[k] >> 16;
    places[k] = starts[bin] + (places[k] & 0xffff);
    staged[places[k]] = words[k], staged_bins[places[k]] = bin;
  }
  __syncthreads();
  FOR_OWN(k) if (place_of(k) < tile.len) {
    targets[k] = shifts[staged_bins[place_of(k)]] + place_of(k);
    if (pass.words) pass.words_out[targets[k]] = staged[place_of(k)];
  }
  __syncthreads();
  FOR_OWN(k) if (place_of(k) < tile.len) staged[places[k]] = values[k];
  __syncthreads();
  FOR_OWN(k) if (place_of(k) < tile.len) pass.values_out[targets[k]] = staged[place_of(k)];
}
