//! Rows as bytes. They are hashed, sent, spilled and joined in this one form.
//!
//! A row has a *word*, the fixed part of its keys, that of its payload, its null bits, and then the bytes of its
//! variable fields, keys first. The fixed part of such a field is where it ends. If all keys fit into the word, they
//! are the word and the layout is *exact*. Otherwise the word is their hash.

mod codec;
mod decode;
mod encode;
mod layout;

use std::marker::PhantomData;

pub(crate) use codec::{Codec, Values, cast};
pub(crate) use decode::ColumnBuilder;
pub(crate) use encode::{Chunk, Encoded, Source};
pub(crate) use layout::{Layout, LayoutBuilder, Role, Slot};

/// So many rows are worked on at a time, so that they stay in the nearest cache.
pub(crate) const MORSEL: usize = 1024;

/// The start of a whole row. Only [`Layout::rows`] makes one, and it is read with that layout alone.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a>(*const u8, PhantomData<&'a [u8]>);

impl<'a> Row<'a> {
    pub fn address(self) -> u64 {
        self.0.expose_provenance() as u64
    }

    /// # Safety
    /// The address must be that of a row which lives for `'a`.
    pub unsafe fn at(address: u64) -> Self {
        Self(std::ptr::with_exposed_provenance(address as usize), PhantomData)
    }

    #[inline(always)]
    fn read<T: bytemuck::Pod>(self, at: usize) -> T {
        // SAFETY: this module passes only the places of the row's own fields.
        unsafe { self.0.add(at).cast::<T>().read_unaligned() }
    }

    #[inline(always)]
    fn bytes(self, range: std::ops::Range<usize>) -> &'a [u8] {
        // SAFETY: as in `read`.
        unsafe { std::slice::from_raw_parts(self.0.add(range.start), range.len()) }
    }

    #[inline(always)]
    pub fn word(self) -> u64 {
        self.read(0)
    }
}

/// A word's hash. Its top bits pick the rank and the bucket, and the rest serve hash tables and filters.
#[inline(always)]
pub(crate) fn hash(word: u64) -> u64 {
    let product = u128::from(word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}

/// Maps 32 bits evenly to the numbers below `len`.
#[inline(always)]
pub(crate) fn scale(bits: u32, len: usize) -> usize {
    ((u64::from(bits) * len as u64) >> 32) as usize
}

/// Evaluates an expression with `$N` as a constant for the usual widths, and another for the rest.
macro_rules! with_width {
    ($width:expr, $N:ident => $body:expr, _ => $other:expr) => {
        with_width!(@cases $width, $N, $body, $other; 1 2 4 8 16)
    };
    (@cases $width:expr, $N:ident, $body:expr, $other:expr; $($case:literal)*) => {
        match $width {
            $($case => {
                const $N: usize = $case;
                $body
            })*
            _ => $other,
        }
    };
}
use with_width;
