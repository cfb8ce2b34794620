//! Buffers in the memory of any device. They are written and read in pieces, so the host needs no copy of them.

use super::{Contender, Engine};
use crate::Result;
use crate::case::Layout;

/// Copies that have ended when they return.
pub(super) trait Device {
    /// # Safety
    /// The address must have room in an allocation of this device.
    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()>;
    /// # Safety
    /// As for `write`.
    unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()>;
}

/// Device memory, which is freed when this is dropped.
pub(super) trait Allocation {
    fn address(&self) -> u64;
}

pub(super) struct OnDevice<'a> {
    /// It is dropped before the buffers that it uses.
    engine: Box<dyn Engine + 'a>,
    buffers: [Box<dyn Allocation + 'a>; 2],
    device: &'a dyn Device,
    layout: Layout,
    piece: Vec<u8>,
}

impl<'a> OnDevice<'a> {
    /// `engine` is given the addresses of the two buffers.
    pub fn boxed(
        device: &'a dyn Device,
        layout: Layout,
        mut alloc: impl FnMut(usize) -> Result<Box<dyn Allocation + 'a>>,
        engine: impl FnOnce([u64; 2]) -> Result<Box<dyn Engine + 'a>>,
    ) -> Result<Box<dyn Contender + 'a>> {
        let buffers = [alloc(layout.lengths[0])?, alloc(layout.lengths[1])?];
        let engine = engine(buffers.each_ref().map(|buffer| buffer.address()))?;
        Ok(Box::new(Self { engine, buffers, device, layout, piece: Vec::new() }))
    }

    fn address(&self, buffer: usize, offset: usize, len: usize) -> u64 {
        assert!(offset + len <= self.layout.lengths[buffer]);
        self.buffers[buffer].address() + offset as u64
    }
}

impl Contender for OnDevice<'_> {
    fn layout(&self) -> Layout {
        self.layout
    }

    fn write(&mut self, buffer: usize, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: `address` has checked the range.
        unsafe { self.device.write(self.address(buffer, offset, bytes.len()), bytes) }
    }

    fn read(&mut self, offset: usize, len: usize) -> Result<&[u8]> {
        self.piece.resize(len, 0);
        // SAFETY: `address` has checked the range.
        unsafe { self.device.read(self.address(1, offset, len), &mut self.piece) }?;
        Ok(&self.piece)
    }

    fn engine(&mut self) -> &mut dyn Engine {
        &mut *self.engine
    }
}
