//! Symbolic sums. Two values have the same id exactly when they add the same ranks in the same order.

use std::ops::Range;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

/// Ids below the number of ranks stand for one rank's own contribution.
pub(crate) type SumId = u32;

/// Sorted runs of consecutive ranks. Real algorithms keep these to one or two, where a bit set
/// would take memory cubic in the number of ranks.
type Runs = SmallVec<[Range<u32>; 2]>;

pub(crate) struct Sums {
    contributors: Vec<Runs>,
    ids: FxHashMap<SmallVec<[SumId; 4]>, SumId>,
    run_count: usize,
}

impl Sums {
    pub fn new(ranks: usize) -> Self {
        let contributors = (0..ranks as u32).map(|rank| smallvec![rank..rank + 1]).collect();
        Self { contributors, ids: FxHashMap::default(), run_count: 0 }
    }

    /// The sum of `operands` in that order, or a rank that is in two of them.
    pub fn add(&mut self, operands: &[SumId]) -> Result<SumId, usize> {
        if let Some(&id) = self.ids.get(operands) {
            return Ok(id);
        }
        let mut runs: SmallVec<[Range<u32>; 8]> =
            operands.iter().flat_map(|&id| self.runs(id).iter().cloned()).collect();
        runs.sort_unstable_by_key(|run| run.start);
        let mut merged = Runs::new();
        for run in runs {
            match merged.last_mut() {
                Some(last) if run.start < last.end => return Err(run.start as usize),
                Some(last) if run.start == last.end => last.end = run.end,
                _ => merged.push(run),
            }
        }
        let id = self.contributors.len() as SumId;
        self.run_count += merged.len();
        self.contributors.push(merged);
        self.ids.insert(operands.into(), id);
        Ok(id)
    }

    pub fn runs(&self, id: SumId) -> &[Range<u32>] {
        &self.contributors[id as usize]
    }

    pub fn lowest_rank(&self, id: SumId) -> u32 {
        self.runs(id)[0].start
    }

    pub fn ranks(&self, id: SumId) -> impl Iterator<Item = usize> {
        self.runs(id).iter().cloned().flatten().map(|rank| rank as usize)
    }

    pub fn run_count(&self) -> usize {
        self.run_count
    }
}
