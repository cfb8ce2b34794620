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

    pub fn keeps_unmatched(&self, side: usize) -> bool {
        self.how.keeps(side) == Some(false)
    }

    /// Takes rows that cannot match.
    pub fn pass_over(&mut self, side: usize, rows: &[u8]) -> Result<()> {
        if self.keeps_unmatched(side) {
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
        let (mut candidates, mut matched) = ([0; MORSEL], [false; MORSEL]);
        let candidates = bucket.sieve(rows.iter().map(|row| row.word()), &mut candidates);
        if self.how.has_pairs() {
            self.find_pairs(bucket, marks, rows, candidates, &mut matched)?;
        } else {
            let indices = candidates.iter().map(|&index| usize::from(index));
            indices.for_each(|index| {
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

    /// Each round looks at the next entry of all rows whose slots have one.
    fn find_pairs(
        &mut self,
        bucket: Bucket,
        marks: &mut [u8],
        rows: &[Row],
        candidates: &[u16],
        matched: &mut [bool],
    ) -> Result<()> {
        #[derive(Clone, Copy)]
        struct Search {
            index: u16,
            hash: u16,
            next: u32,
            end: u32,
        }
        let search = |&index: &u16| {
            let hash = hash(rows[usize::from(index)].word());
            let entries = bucket.entries(hash);
            Search { index, hash: hash as u16, next: entries.start as u32, end: entries.end as u32 }
        };
        let mut searches: Vec<_> = candidates.iter().map(search).collect();
        let (mut pairs, mut count) = (vec![(0, 0); MORSEL / 2 + searches.len()], 0);
        while !searches.is_empty() {
            let mut going_on = 0;
            for at in 0..searches.len() {
                let search @ Search { index, hash, next, end } = searches[at];
                pairs[count] = (index.into(), next);
                count += usize::from(bucket.is_like(next as usize, hash.into()));
                searches[going_on] = Search { next: next + 1, ..search };
                going_on += usize::from(next + 1 < end);
            }
            searches.truncate(going_on);
            if count >= MORSEL / 2 || searches.is_empty() {
                self.add_pairs(bucket, marks, rows, &pairs[..std::mem::take(&mut count)], matched)?;
            }
        }
        Ok(())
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
        let mut sides = [
            pairs.iter().map(|&(_, entry)| bucket.row(entry as usize)).collect::<Vec<_>>(),
            pairs.iter().map(|&(index, _)| rows[index as usize]).collect(),
        ];
        // The bytes of variable fields follow the fixed ones.
        let reach = if build.has_variable_fields() { build.fixed_len + 64 } else { build.fixed_len };
        for line in (0..=reach.min(256)).step_by(64) {
            sides[0]
                .iter()
                .for_each(|row| tutti_kernels::prefetch((row.address() as usize + line) as *const u8));
        }
        let (mut equal, [built, probing]) = (0, &mut sides);
        for (at, &(index, entry)) in pairs.iter().enumerate() {
            if probe.has_keys_of(probing[at], build, built[at]) {
                (built[equal], probing[equal], matched[index as usize]) = (built[at], probing[at], true);
                marks.get_mut(entry as usize).into_iter().for_each(|mark| *mark = 1);
                equal += 1;
            }
        }
        sides.iter_mut().for_each(|side| side.truncate(equal));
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
