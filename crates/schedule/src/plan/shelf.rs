//! What an early rank keeps until the late ones arrive.
//!
//! An allreduce with an [`Arrival`](crate::Arrival) can run as two *halves*. The early half reads the
//! early ranks' inputs and writes only their shelves. The late half reads the shelves and the late
//! ranks' inputs, and writes all outputs. So an early rank's input is free once the early half has run.

use crate::flow::ValueId;
use crate::{Slot, Verified};

/// The part of a schedule before the arrival, or from it on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Half {
    /// Before.
    Early,
    /// From it on.
    Late,
}

/// A value on a shelf.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Kept {
    /// Its chunk.
    pub chunk: u32,
    /// How many ranks are summed in it.
    pub contributions: u32,
    /// The lowest of them.
    pub lowest: u32,
    pub(crate) value: ValueId,
    pub(crate) slots: Vec<Slot>,
}

/// The values that a rank keeps, each with room for the longest chunk. Sums come first.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Shelf(pub Vec<Kept>);

impl Shelf {
    /// The bytes before a value, for each element of a chunk. `widths` are those of an element and of a partial sum.
    pub fn before(&self, index: usize, widths: [usize; 2]) -> usize {
        let sums = self.0.partition_point(|kept| kept.contributions > 1).min(index);
        sums * widths[1] + (index - sums) * widths[0]
    }
}

impl Verified {
    /// The shelf of a rank. It is empty for a late rank, and in a schedule with no arrival.
    pub fn shelf(&self, rank: usize) -> Shelf {
        self.shelves.get(rank).cloned().unwrap_or_default()
    }

    /// The bytes of the largest shelf, for each element of a chunk; see [`Shelf::before`].
    pub fn shelf_width(&self, widths: [usize; 2]) -> usize {
        self.shelves.iter().map(|shelf| shelf.before(shelf.0.len(), widths)).max().unwrap_or(0)
    }
}
