//! The cells through which one rank's messages reach another.

use std::marker::PhantomData;

use crate::protocol::ring::{Receipt, Stamp};
use crate::transport::Envelope;

pub(crate) const CELLS: usize = 16;

/// What every cell of a message begins with.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Label {
    pub envelope: Envelope,
    /// Whether the one cell holds a [`Loan`](super::Loan) of the sender's buffer instead of data.
    pub lent: bool,
}

#[repr(C)]
struct Cell {
    stamp: Stamp,
    label: Label,
}

#[derive(Clone, Copy)]
pub(super) struct ChannelShape {
    /// The data that fits in one cell.
    capacity: usize,
}

impl ChannelShape {
    /// Cells shrink as ranks grow, so that the channels to one rank, for one use, stay near 2 MiB.
    pub fn new(ranks: usize) -> Self {
        Self { capacity: ((2 << 20) / CELLS / ranks.next_power_of_two()).clamp(128, 32 << 10) }
    }

    fn cell_bytes(self) -> usize {
        128 + self.capacity
    }

    pub fn bytes(self) -> usize {
        size_of::<Receipt>() + CELLS * self.cell_bytes()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Channel<'a> {
    start: *mut u8,
    shape: ChannelShape,
    memory: PhantomData<&'a Receipt>,
}

impl<'a> Channel<'a> {
    /// # Safety
    /// `start` must be aligned to 128 bytes and valid for `shape.bytes()` during `'a`, and that memory
    /// must have begun as zeros and be used only as this channel.
    pub(super) unsafe fn new(start: *mut u8, shape: ChannelShape) -> Self {
        Self { start, shape, memory: PhantomData }
    }

    pub fn capacity(self) -> usize {
        self.shape.capacity
    }

    pub fn receipt(self) -> &'a Receipt {
        // SAFETY: the channel begins with its receipt, an atomic.
        unsafe { &*self.start.cast() }
    }

    fn cell(self, index: usize) -> *mut Cell {
        self.start.wrapping_add(size_of::<Receipt>() + index % CELLS * self.shape.cell_bytes()).cast()
    }

    pub fn stamp(self, index: usize) -> &'a Stamp {
        // SAFETY: the cell lies within the channel, and its stamp is an atomic.
        unsafe { &(*self.cell(index)).stamp }
    }

    /// Only the side that the ring protocol gives the cell to may use this.
    pub fn label(self, index: usize) -> *mut Label {
        // SAFETY: the cell lies within the channel, and nothing is read.
        unsafe { &raw mut (*self.cell(index)).label }
    }

    /// Where `bytes` of data go: beside the stamp if they are few, else on a line of their own.
    pub fn data(self, index: usize, bytes: usize) -> *mut u8 {
        let offset = if bytes <= 128 - size_of::<Cell>() { size_of::<Cell>() } else { 128 };
        self.cell(index).cast::<u8>().wrapping_add(offset)
    }
}
