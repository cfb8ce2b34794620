//! A Bloom filter of all ranks' build keys, which keeps most rows that cannot match off a slow link.

use tutti_ccl::Communicator;

use crate::Result;
use crate::exchange::Parts;
use crate::rows::{Layout, hash, scale};
use crate::store::Store;

/// About one row in twenty then passes wrongly.
const KEYS_PER_WORD: usize = 8;

pub(crate) struct Filter {
    /// As many for each rank.
    words: Vec<u64>,
    ranks: usize,
}

impl Filter {
    /// The bytes of a filter for so many keys on each rank.
    pub fn bytes(ranks: usize, most_rows: usize) -> usize {
        8 * ranks * (most_rows / KEYS_PER_WORD + 1)
    }

    #[inline(always)]
    fn place(&self, hash: u64) -> (usize, u64) {
        let (per_rank, rank) = (self.words.len() / self.ranks, scale((hash >> 32) as u32, self.ranks));
        let bits = hash.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (
            rank * per_rank + scale(hash as u32, per_rank),
            [40, 46, 52, 58].iter().fold(0, |mask, shift| mask | 1 << (bits >> shift & 63)),
        )
    }

    /// A collective call.
    pub fn new(
        comm: &Communicator,
        parts: Parts,
        layout: &Layout,
        build: &Store,
        most_rows: usize,
    ) -> Result<Self> {
        let mut filter = Self { words: vec![0; Self::bytes(parts.ranks, most_rows) / 8], ranks: parts.ranks };
        for bucket in 0..parts.buckets {
            build.scan(bucket, |rows| {
                for row in layout.rows(rows) {
                    let (word, mask) = filter.place(hash(row.word()));
                    filter.words[word] |= mask;
                }
            })?;
        }
        comm.allgather(&mut filter.words)?;
        Ok(filter)
    }

    #[inline(always)]
    pub fn may_have(&self, hash: u64) -> bool {
        let (word, mask) = self.place(hash);
        !self.words[word] & mask == 0
    }
}
