//! A hash table without chains. The entries of a slot lie side by side, so duplicates cost no more than other rows.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::Result;
use crate::buffer::Buffer;
use crate::rows::{Layout, Row, hash, scale};

/// What the table needs for each row, besides the row.
pub(crate) const BYTES_PER_ROW: usize = 17;
pub(crate) const MOST_ROWS: usize = u32::MAX as usize;

pub(crate) struct HashTable {
    /// For each slot, a Bloom filter of its keys in the low half, and where its entries end in the high one.
    directory: Buffer,
    /// For each row, its address, and below that 16 bits of its hash.
    entries: Buffer,
    /// Where each bucket's slots begin in the directory.
    starts: Vec<usize>,
    /// For each entry, 1 if it has been matched. It is empty if nobody asks.
    pub marks: Vec<u8>,
    has_marks: bool,
    /// The hashes and addresses of the bucket that is being filled.
    rows: Vec<[u64; 2]>,
}

/// One bucket of a table.
#[derive(Clone, Copy)]
pub(crate) struct Bucket<'a> {
    /// Its slots, after the one before them.
    directory: &'a [u64],
    entries: &'a [u64],
    rows: PhantomData<Row<'a>>,
}

/// Looking two bits up takes fewer instructions than shifting them into place.
static BLOOMS: [u32; 1024] = {
    let (mut blooms, mut index) = ([0; 1024], 0);
    while index < blooms.len() {
        blooms[index] = 1 << (index % 32) | 1 << (index / 32);
        index += 1;
    }
    blooms
};

#[inline(always)]
fn bloom(hash: u64) -> u64 {
    BLOOMS[(hash >> 32) as usize % BLOOMS.len()].into()
}

impl HashTable {
    /// One with no buckets.
    pub fn new(has_marks: bool) -> Result<Self> {
        let (starts, marks, rows) = Default::default();
        Ok(Self { directory: Buffer::new(0)?, entries: Buffer::new(0)?, starts, has_marks, marks, rows })
    }

    /// Replaces the rows, and keeps the memory. `pieces` gives those of a bucket. There are `len` in all, and at most [`MOST_ROWS`].
    ///
    /// # Safety
    /// The rows must stay where they are for as long as they are looked up.
    pub unsafe fn fill<'a, I: Iterator<Item = &'a [u8]>>(
        self,
        layout: &Layout,
        len: usize,
        buckets: usize,
        pieces: impl Fn(usize) -> I,
    ) -> Result<Self> {
        let mut table = Self {
            directory: Buffer::reuse(Some(self.directory), 8 * (len + buckets + 1))?,
            entries: Buffer::reuse(Some(self.entries), 8 * len)?,
            starts: vec![1],
            marks: vec![0; if self.has_marks { len } else { 0 }],
            ..self
        };
        let (directory, entries): (&mut [u64], &mut [u64]) =
            (cast_slice_mut(&mut table.directory), cast_slice_mut(&mut table.entries));
        let (rows, mut filled) = (&mut table.rows, 0);
        directory[0] = 0;
        for bucket in 0..buckets {
            rows.clear();
            pieces(bucket).for_each(|piece| {
                layout.rows(piece).for_each(|row| rows.push([hash(row.word()), row.address()]))
            });
            let slots = &mut directory[table.starts[bucket]..][..rows.len() + 1];
            slots.fill(0);
            for &[hash, _] in rows.iter() {
                let slot = &mut slots[scale(hash as u32, slots.len())];
                *slot = (*slot + (1 << 32)) | bloom(hash);
            }
            for slot in slots.iter_mut() {
                (*slot, filled) = (filled << 32 | *slot & 0xffff_ffff, filled + (*slot >> 32));
            }
            for &[hash, address] in rows.iter() {
                let slot = &mut slots[scale(hash as u32, slots.len())];
                // Linux hands out addresses of 48 bits, unless it is asked for more.
                entries[(*slot >> 32) as usize] = address << 16 | hash & 0xffff;
                *slot += 1 << 32;
            }
            table.starts.push(table.starts[bucket] + slots.len());
        }
        assert_eq!(filled as usize, len);
        Ok(table)
    }

    /// With the table's marks.
    pub fn bucket(&mut self, bucket: usize) -> (Bucket<'_>, &mut [u8]) {
        let directory = &cast_slice(&self.directory)[self.starts[bucket] - 1..self.starts[bucket + 1]];
        (Bucket { directory, entries: cast_slice(&self.entries), rows: PhantomData }, &mut self.marks)
    }

    /// The rows that have been matched, or those that have not. Of several equal `shares`, it takes one.
    pub fn rows_marked(&self, mark: bool, (share, shares): (usize, usize)) -> impl Iterator<Item = Row<'_>> {
        let (all, len) = (
            Bucket { directory: &[], entries: cast_slice(&self.entries), rows: PhantomData },
            self.marks.len(),
        );
        (len * share / shares..len * (share + 1) / shares)
            .filter(move |&entry| self.marks[entry] == u8::from(mark))
            .map(move |entry| all.row(entry))
    }
}

impl<'a> Bucket<'a> {
    #[inline(always)]
    fn slot(self, hash: u64) -> usize {
        scale(hash as u32, self.directory.len() - 1)
    }

    /// The places of the words whose slots may have them, of which none is empty.
    #[inline(always)]
    pub fn sieve(self, words: impl Iterator<Item = u64>, places: &mut [u16]) -> &[u16] {
        let mut count = 0;
        let slots = &self.directory[1..];
        assert!(!slots.is_empty());
        for (place, hash) in words.take(places.len()).map(hash).enumerate() {
            // SAFETY: the count is at most the place, and `scale` stays below the length.
            unsafe {
                *places.get_unchecked_mut(count) = place as u16;
                count +=
                    usize::from(!slots.get_unchecked(scale(hash as u32, slots.len())) & bloom(hash) == 0);
            }
        }
        &places[..count]
    }

    /// The entries of a hash's slot.
    #[inline(always)]
    pub fn entries(self, hash: u64) -> Range<usize> {
        let slot = self.slot(hash);
        (self.directory[slot] >> 32) as usize..(self.directory[slot + 1] >> 32) as usize
    }

    /// Whether an entry may have this hash.
    #[inline(always)]
    pub fn is_like(self, entry: usize, hash: u64) -> bool {
        self.entries[entry] as u16 == hash as u16
    }

    #[inline(always)]
    pub fn row(self, entry: usize) -> Row<'a> {
        // SAFETY: every entry has been filled with a row, which the table's maker keeps in place.
        unsafe { Row::at(self.entries[entry] >> 16) }
    }
}
