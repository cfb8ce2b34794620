//! A queue of cells from one rank to another. Each cell announces itself with a [`Stamp`] in its
//! first cache line, so a small message costs the receiver one miss.

use crate::sync::{AtomicU64, Ordering};

/// The position, from 1, of what a cell holds.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Stamp(AtomicU64);

/// How many cells the receiver is done with.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Receipt(AtomicU64);

#[derive(Default)]
pub(crate) struct Writer {
    written: u64,
    /// The receipt as last read, which is seldom.
    released: u64,
}

#[derive(Default)]
pub(crate) struct Reader {
    read: u64,
}

impl Writer {
    /// The index of the next cell, if it is free.
    pub fn next_cell(&mut self, receipt: &Receipt, cells: usize) -> Option<usize> {
        let free = self.is_released(receipt, (self.written + 1).saturating_sub(cells as u64));
        free.then_some((self.written % cells as u64) as usize)
    }

    /// Hands over the next cell, and returns its position.
    pub fn publish(&mut self, stamp: &Stamp) -> u64 {
        self.written += 1;
        stamp.0.store(self.written, Ordering::Release);
        self.written
    }

    /// Whether the receiver is done with the cell at `position`.
    pub fn is_released(&mut self, receipt: &Receipt, position: u64) -> bool {
        if self.released < position {
            self.released = receipt.0.load(Ordering::Acquire);
        }
        self.released >= position
    }
}

impl Reader {
    pub fn next_cell(&self, cells: usize) -> usize {
        (self.read % cells as u64) as usize
    }

    /// Whether the next cell, which has this stamp, is filled.
    pub fn is_filled(&self, stamp: &Stamp) -> bool {
        stamp.0.load(Ordering::Acquire) == self.read + 1
    }

    pub fn release(&mut self, receipt: &Receipt) {
        self.read += 1;
        receipt.0.store(self.read, Ordering::Release);
    }
}
