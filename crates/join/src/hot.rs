//! Keys that so many probe rows have that their rank would hold up the others. Their build rows are copied to all
//! ranks instead, and their probe rows stay where they are.

use itertools::Itertools;
use rustc_hash::FxHashSet;
use tutti_ccl::{Communicator, Op};

use crate::Result;
use crate::exchange::{Parts, Segment};
use crate::hash_table::HashTable;
use crate::matcher::Matcher;
use crate::rows::{Chunk, hash};
use crate::store::Store;
use crate::team::gather_bytes;

/// A sample has so many rows for each rank, and a key is hot if it has a tenth of one rank's share.
const SAMPLE_PER_RANK: usize = 256;
const HOT_FROM: usize = SAMPLE_PER_RANK / 10;
const MOST_IN_SAMPLE: usize = 1 << 16;

/// How many of a wave's rows are looked at. They must be picked at random, since keys may repeat with any period.
pub(crate) fn sample_len(comm: &Communicator, rows: usize) -> usize {
    Some((SAMPLE_PER_RANK * comm.size()).min(MOST_IN_SAMPLE)).filter(|&len| len <= rows).unwrap_or(0)
}

/// A collective call. The words that are hot in any rank's sample, in order.
pub(crate) fn frequent_words(comm: &Communicator, sample: impl Iterator<Item = u64>) -> Result<Vec<u64>> {
    let own = sample.counts().into_iter().filter(|(_, count)| *count >= HOT_FROM);
    let all = gather_bytes(comm, &own.flat_map(|(word, _)| word.to_le_bytes()).collect_vec())?.concat();
    Ok(all.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).sorted().dedup().collect())
}

/// Build rows that all ranks have, in the same order.
pub(crate) struct Replica {
    pub table: HashTable,
    _rows: Segment,
}

impl Replica {
    /// A collective call, with each rank's rows.
    pub fn new(comm: &Communicator, own: &[u8], matcher: &Matcher) -> Result<Self> {
        let (rows, layout) = (Segment::gather(comm, own)?, matcher.build_layout());
        // SAFETY: the rows are kept with the table.
        let table = unsafe {
            HashTable::new(matcher.needs_marks())?
                .fill(layout, layout.count(&rows.bytes), 1, |_| rows.pieces(0))
        }?;
        Ok(Self { table, _rows: rows })
    }

    /// A collective call. After it, a row is marked if any rank has matched it.
    pub fn share_marks(&mut self, comm: &Communicator) -> Result<()> {
        Ok(comm.allreduce(&mut self.table.marks, Op::Max)?)
    }
}

#[derive(Default)]
pub(crate) struct HotKeys {
    pub words: FxHashSet<u64>,
    /// Hot ones whose build rows are too many to copy.
    refused: FxHashSet<u64>,
    /// This rank's build rows with those words.
    own_rows: Vec<u8>,
    pub replica: Option<Replica>,
    /// Copies of build rows that an earlier replica has matched.
    pub matched: Vec<u8>,
}

impl HotKeys {
    fn candidates(&self, comm: &Communicator, chunks: &[Chunk]) -> Result<Vec<u64>> {
        let rows = chunks.iter().map(|chunk| chunk.words.len()).sum();
        let mut rng = fastrand::Rng::with_seed(rows as u64);
        let mut pick = || {
            let row = chunks[0].first_row + rng.usize(..rows) as u64;
            let chunk = &chunks[chunks.partition_point(|chunk| chunk.first_row <= row) - 1];
            Some((row - chunk.first_row) as usize)
                .filter(|&row| chunk.can_match.as_ref().is_none_or(|valid| valid.is_valid(row)))
                .map(|row| chunk.words[row])
        };
        let is_new = |word: &u64| !self.words.contains(word) && !self.refused.contains(word);
        frequent_words(comm, (0..sample_len(comm, rows)).filter_map(|_| pick()).filter(is_new))
    }

    /// A collective call before each wave of probe rows. The copies may take `room` bytes.
    pub fn update(
        &mut self,
        comm: &Communicator,
        chunks: &[Chunk],
        (parts, build): (Parts, &Store),
        matcher: &Matcher,
        room: usize,
    ) -> Result<()> {
        let (candidates, layout) = (self.candidates(comm, chunks)?, matcher.build_layout());
        if candidates.is_empty() {
            return Ok(());
        }
        let mut found = vec![Vec::new(); candidates.len()];
        let own_buckets = candidates
            .iter()
            .map(|&word| parts.of(hash(word)) as usize)
            .filter(|part| part / parts.buckets == parts.rank);
        for bucket in own_buckets.map(|part| part % parts.buckets).unique() {
            build.scan(bucket, |rows| {
                for row in layout.rows(rows) {
                    let rows = candidates.binary_search(&row.word()).ok().map(|index| &mut found[index]);
                    rows.filter(|rows| rows.len() <= room)
                        .into_iter()
                        .for_each(|rows| rows.extend(layout.bytes_of(row)));
                }
            })?;
        }
        let mut sizes = found.iter().chain([&self.own_rows]).map(|rows| rows.len() as u64).collect_vec();
        comm.allreduce(&mut sizes, Op::Sum)?;
        let mut used = sizes[candidates.len()];
        for ((word, rows), size) in candidates.into_iter().zip(found).zip(sizes) {
            if used + size > room as u64 {
                self.refused.insert(word);
                continue;
            }
            used += size;
            self.words.insert(word);
            self.own_rows.extend(rows);
        }
        self.retire(comm, parts, matcher)?;
        self.replica = Some(Replica::new(comm, &self.own_rows, matcher)?);
        Ok(())
    }

    /// A collective call. It drops the replica, and notes which of this rank's rows were matched there.
    pub fn retire(&mut self, comm: &Communicator, parts: Parts, matcher: &Matcher) -> Result<()> {
        let Some(mut replica) = self.replica.take() else { return Ok(()) };
        replica.share_marks(comm)?;
        let own = replica
            .table
            .rows_marked(true, (0, 1))
            .filter(|row| parts.of(hash(row.word())) as usize / parts.buckets == parts.rank);
        own.for_each(|row| self.matched.extend(matcher.build_layout().bytes_of(row)));
        Ok(())
    }
}
