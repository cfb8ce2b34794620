// Makes a row's word from its keys, and compares keys. A null reads as zeros, or as empty.

struct Field {
  const u8 *values;
  const u64 *offsets;
  const u8 *valid;
  // For a float that is a key, `infinity` has the bits of that number. With `must_be_valid`, a null matches nothing.
  u64 width, shift, infinity, must_be_valid;
};

struct Value {
  const u8 *bytes;
  u64 len, infinity;

  __device__ Value(const Field &field, u64 row) : infinity(field.infinity) {
    const bool is_null = field.valid && !field.valid[row];
    const u64 start = field.offsets ? field.offsets[row] : row * field.width;
    bytes = is_null ? nullptr : field.values + start;
    len = !field.offsets ? field.width : is_null ? 0 : field.offsets[row + 1] - start;
  }

  // Up to eight bytes. Allocations are aligned and padded, so both words are there to be read.
  __device__ u64 piece(u64 at) const {
    if (!bytes) return 0;
    const u64 *words = (const u64 *)(u64(bytes + at) & ~7ull);
    const u32 skipped = u64(bytes + at) % 8 * 8, wanted = min(len - at, 8ull) * 8;
    const u64 bits = (words[0] >> skipped | (skipped + wanted > 64 ? words[1] << (64 - skipped) : 0)) & ~0ull >> (64 - wanted);
    const u64 magnitude = bits & ~(1ull << (wanted - 1));
    return !infinity ? bits : magnitude > infinity ? infinity + 1 : magnitude ? bits : 0;
  }
};

__device__ __noinline__ bool are_equal(const Field *fields, u64 row, const Field *others, u64 other_row, u32 count) {
  for (u32 field = 0; field < count; field++) {
    const Value one(fields[field], row), other(others[field], other_row);
    if (one.len != other.len) return false;
    for (u64 at = 0; at < one.len; at += 8)
      if (one.piece(at) != other.piece(at)) return false;
  }
  return true;
}

// If it is exact, the fields fit into the word. Otherwise the word is their hash.
struct Words {
  const Field *fields;
  u64 count, is_exact, len, *words;
  u8 *can_match;
};

KERNEL make_words(const __grid_constant__ Words job) {
  u64 words[ROWS] = {};
  bool is_blocked[ROWS] = {};
  for (u32 index = 0; index < job.count; index++) {
    const Field field = job.fields[index];
    FOR_OWN(k) if (row_of(k) < job.len) {
      const Value value(field, row_of(k));
      is_blocked[k] |= field.must_be_valid && !value.bytes;
      if (job.is_exact) words[k] |= value.len ? value.piece(0) << 8 * field.shift : 0;
      else {
        words[k] = mix(words[k] + value.len + 1);
        for (u64 at = 0; at < value.len; at += 8) words[k] = mix(words[k]) ^ value.piece(at);
      }
    }
  }
  FOR_OWN(k) if (row_of(k) < job.len) {
    job.words[row_of(k)] = words[k];
    if (job.can_match) job.can_match[row_of(k)] = !is_blocked[k];
  }
}

// A row is ordinary if it can match, and its word is not in the sorted list.
struct Hot {
  const u64 *words;
  const u8 *can_match;
  const u64 *hot;
  u64 count, len;
  u8 *is_ordinary;
};

KERNEL flag_ordinary(const __grid_constant__ Hot job) {
  FOR_OWN(k) if (row_of(k) < job.len) {
    const u64 word = job.words[row_of(k)], *found = job.hot;
    for (u32 left = job.count; left > 1; left -= left / 2) found += found[left / 2] <= word ? left / 2 : 0;
    job.is_ordinary[row_of(k)] = *found != word && (!job.can_match || job.can_match[row_of(k)]);
  }
}
