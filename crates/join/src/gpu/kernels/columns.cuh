// Gathers columns. Without indices, the rows are taken in their order.

struct Take {
  const u8 *from;
  u8 *to;
  const u64 *indices;
  // A row is `units` of `unit` bytes, and the next is `stride` of them further.
  u64 len, unit, units, stride;
};

template <typename Unit> __device__ inline void take_units(const Take &take) {
  Unit values[ROWS];
  FOR_OWN(k) if (row_of(k) < take.len * take.units) {
    const u64 row = take.units == 1 ? row_of(k) : row_of(k) / take.units;
    values[k] = ((const Unit *)take.from)[(take.indices ? take.indices[row] : row) * take.stride + row_of(k) - row * take.units];
  }
  FOR_OWN(k) if (row_of(k) < take.len * take.units) ((Unit *)take.to)[row_of(k)] = values[k];
}

KERNEL take_fixed(const __grid_constant__ Take take) {
  if (take.unit == 8) take_units<u64>(take);
  if (take.unit == 4) take_units<u32>(take);
  if (take.unit == 2) take_units<u16>(take);
  if (take.unit == 1) take_units<u8>(take);
}

struct Lengths {
  const u64 *offsets, *indices;
  u64 len, *lengths;
};

KERNEL take_lengths(const __grid_constant__ Lengths take) {
  FOR_OWN(k) if (row_of(k) < take.len) {
    const u64 row = take.indices ? take.indices[row_of(k)] : row_of(k);
    take.lengths[row_of(k)] = take.offsets[row + 1] - take.offsets[row];
  }
}

// Run twice: without offsets it leaves each tile's sum, and with them it expects the sum of the tiles before.
struct Sums {
  const u64 *lengths;
  u64 len, *of_tiles, *offsets;
};

KERNEL sum_lengths(const __grid_constant__ Sums sums) {
  const u64 first = u64(blockIdx.x) * TILE + threadIdx.x * ROWS;
  u64 lengths[ROWS], own = 0;
  FOR_OWN(k) own += lengths[k] = first + k < sums.len ? sums.lengths[first + k] : 0;
  u64 offset = sum_before(own);
  if (!sums.offsets) {
    if (threadIdx.x == THREADS - 1) sums.of_tiles[blockIdx.x] = offset + own;
    return;
  }
  offset += sums.of_tiles[blockIdx.x];
  FOR_OWN(k) if (first + k <= sums.len) sums.offsets[first + k] = offset, offset += lengths[k];
}

struct Bytes {
  const u8 *from;
  const u64 *from_offsets, *indices, *to_offsets;
  u8 *to;
  // So many threads copy a row together.
  u64 len, team_bits;
};

KERNEL take_bytes(const __grid_constant__ Bytes take) {
  const u32 team = 1 << take.team_bits;
  FOR_OWN(k) if (const u64 row = row_of(k) >> take.team_bits; row < take.len) {
    const u8 *__restrict__ from = take.from + take.from_offsets[take.indices[row]];
    u8 *__restrict__ to = take.to + take.to_offsets[row];
    for (u64 at = row_of(k) % team, len = take.to_offsets[row + 1] - take.to_offsets[row]; at < len; at += team) to[at] = from[at];
  }
}

struct Marks {
  const u8 *from;
  u8 *to;
  const u64 *indices;
  u64 len;
};

KERNEL scatter_marks(const __grid_constant__ Marks marks) {
  FOR_OWN(k) if (row_of(k) < marks.len && marks.from[row_of(k)]) marks.to[marks.indices[row_of(k)]] = 1;
}
