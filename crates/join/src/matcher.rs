//! Looks rows up in a hash table. Each step runs over a whole morsel without branches, so that its cache misses overlap.

use crate::hash_table::{Bucket, HashTable};
use crate::output::Output;
use crate::rows::{Layout, MORSEL, Row, hash};
use crate::{How, Result};

/// Which probe rows have been matched, where they meet the build rows in several passes.
#[derive(Default)]
pub(crate) struct History {
    matched: Vec<bool>,
    at: usize,
    is_last_pass: bool,
}

impl History {
    pub fn begin_pass(&mut self, is_last: bool) {
        (self.at, self.is_last_pass) = (0, is_last);
    }

    fn merge(&mut self, matched: &mut [bool]) {
        self.matched.resize(self.matched.len().max(self.at + matched.len()), false);
        for (now, ever) in matched.iter_mut().zip(&mut self.matched[self.at..]) {
            *now |= *ever;
            *ever = *now;
        }
        self.at += matched.len();
    }
}

pub(crate) struct Matcher<'a> {
    pub output: Output<'a>,
    how: How,
    /// The side that is in the hash tables.
    pub build: usize,
}

impl<'a> Matcher<'a> {
    pub fn new(output: Output<'a>, how: How, build: usize) -> Self {
        Self { output, how, build }
    }

    pub fn build_layout(&self) -> &'a Layout {
        self.output.layouts[self.build]
    }

    pub fn probe_layout(&self) -> &'a Layout {
        self.output.layouts[1 - self.build]
    }

    /// Whether the tables must remember which rows have been matched.
    pub fn needs_marks(&self) -> bool {
        self.how.keeps(self.build).is_some()
    }

    /// Takes rows that cannot match.
    pub fn pass_over(&mut self, side: usize, rows: &[u8]) -> Result<()> {
        if self.how.keeps(side) == Some(false) {
            self.output.add_alone(side, self.output.layouts[side].rows(rows))
        } else {
            Ok(())
        }
    }

    /// Takes a table whose marks are final. Of several equal shares of its rows, this rank answers for one.
    pub fn finish(&mut self, table: &HashTable, share: (usize, usize)) -> Result<()> {
        self.how
            .keeps(self.build)
            .map_or(Ok(()), |mark| self.output.add_alone(self.build, table.rows_marked(mark, share)))
    }

    pub fn probe<'r>(
        &mut self,
        table: &mut HashTable,
        bucket: usize,
        pieces: impl Iterator<Item = &'r [u8]>,
        mut history: Option<&mut History>,
    ) -> Result<()> {
        let ((bucket, marks), mut rows) = (table.bucket(bucket), Vec::with_capacity(MORSEL));
        for mut piece in pieces.map(|piece| self.probe_layout().rows(piece)).collect::<Vec<_>>() {
            loop {
                piece.fill(&mut rows, MORSEL);
                if rows.len() < MORSEL {
                    break;
                }
                self.probe_morsel(bucket, marks, &rows, history.as_deref_mut())?;
                rows.clear();
            }
        }
        self.probe_morsel(bucket, marks, &rows, history)
    }

    fn probe_morsel(
        &mut self,
        bucket: Bucket,
        marks: &mut [u8],
        rows: &[Row],
        history: Option<&mut History>,
    ) -> Result<()> {
        let (mut hashes, mut candidates, mut count) = ([0; MORSEL], [0u16; MORSEL], 0);
        hashes.iter_mut().zip(rows).for_each(|(hashed, row)| *hashed = hash(row.word()));
        for (index, &hash) in hashes[..rows.len()].iter().enumerate() {
            candidates[count % MORSEL] = index as u16;
            count += usize::from(bucket.may_have(hash));
        }
        let (candidates, mut matched) =
            (candidates[..count].iter().map(|&index| usize::from(index)), [false; MORSEL]);
        candidates.clone().for_each(|index| bucket.expect(bucket.entries(hashes[index]).start));
        if self.how.has_pairs() {
            let (mut pairs, mut count) = ([(0, 0); 2 * MORSEL], 0);
            for index in candidates {
                for entry in bucket.entries(hashes[index]) {
                    pairs[count] = (index as u32, entry as u32);
                    count += usize::from(bucket.is_like(entry, hashes[index]));
                    if count == pairs.len() {
                        self.add_pairs(
                            bucket,
                            marks,
                            rows,
                            &pairs[..std::mem::take(&mut count)],
                            &mut matched,
                        )?;
                    }
                }
            }
            self.add_pairs(bucket, marks, rows, &pairs[..count], &mut matched)?;
        } else {
            candidates.for_each(|index| {
                matched[index] = self.mark(bucket, marks, self.probe_layout(), rows[index])
            });
        }
        self.output.summary.joined_rows += rows.len() as u64;

        let (probe, matched) = (1 - self.build, &mut matched[..rows.len()]);
        let Some(wanted) = self.how.keeps(probe) else { return Ok(()) };
        if let Some(history) = history {
            history.merge(matched);
            if !history.is_last_pass {
                return Ok(());
            }
        }
        self.output.add_alone(
            probe,
            rows.iter().zip(matched).filter(|(_, matched)| **matched == wanted).map(|(&row, _)| row),
        )
    }

    /// Gives out those of some pairs of probe rows and entries whose keys are really equal.
    fn add_pairs(
        &mut self,
        bucket: Bucket,
        marks: &mut [u8],
        rows: &[Row],
        pairs: &[(u32, u32)],
        matched: &mut [bool],
    ) -> Result<()> {
        let (build, probe) = (self.build_layout(), self.probe_layout());
        pairs.iter().for_each(|&(_, entry)| {
            tutti_kernels::prefetch(bucket.row(entry as usize).address() as *const u8)
        });
        let mut sides = [Vec::with_capacity(pairs.len()), Vec::with_capacity(pairs.len())];
        for (index, entry) in pairs.iter().map(|&(index, entry)| (index as usize, entry as usize)) {
            if probe.has_keys_of(rows[index], build, bucket.row(entry)) {
                matched[index] = true;
                marks.get_mut(entry).into_iter().for_each(|mark| *mark = 1);
                sides[0].push(bucket.row(entry));
                sides[1].push(rows[index]);
            }
        }
        self.output.add([&sides[self.build], &sides[1 - self.build]])
    }

    /// Marks the entries with a row's keys, and says whether there is one. Duplicates are gone through at most once.
    fn mark(&self, bucket: Bucket, marks: &mut [u8], layout: &Layout, row: Row) -> bool {
        let (hash, build) = (hash(row.word()), self.build_layout());
        let mut equal = bucket.entries(hash).filter(|&entry| {
            bucket.is_like(entry, hash) && layout.has_keys_of(row, build, bucket.row(entry))
        });
        let Some(first) = equal.next() else { return false };
        if marks.get(first) == Some(&0) {
            equal.chain([first]).for_each(|entry| marks[entry] = 1);
        }
        true
    }

    /// Marks the originals of build rows whose copies have been matched.
    pub fn mark_originals<'r>(
        &self,
        table: &mut HashTable,
        bucket: usize,
        copies: impl Iterator<Item = Row<'r>>,
    ) {
        let (bucket, marks) = table.bucket(bucket);
        copies.for_each(|copy| _ = self.mark(bucket, marks, self.build_layout(), copy));
    }
}
