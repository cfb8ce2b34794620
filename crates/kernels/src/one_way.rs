//! Writing memory that only other cores read.

use std::time::Instant;

use crate::{Stores, copy, is_amd};

/// Smaller copies are over before streaming stores have drained.
const WORTH_CHOOSING: usize = 4096;
/// One copy in so many is timed, and one in `TRY_EVERY` tries the stores that are out of favour.
const TIME_EVERY: u32 = 8;
const TRY_EVERY: u32 = 64;

/// Copies into memory that other cores have read before and will read again.
///
/// Between AMD's chiplets, taking a line back from its reader costs more than sending the data
/// through main memory; within one it costs much less. A virtual machine hides which is the case,
/// and may change it, so this keeps timing both.
#[derive(Debug, Default)]
pub struct OneWayWriter {
    copies: u32,
    /// Recent nanoseconds a byte, for cached and for streaming stores.
    pace: [f32; 2],
}

impl OneWayWriter {
    /// # Safety
    /// As for [`copy`].
    #[inline]
    pub unsafe fn copy(&mut self, from: *const u8, to: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise.
        let copy_with = |streaming| unsafe {
            copy(from, to, bytes, if streaming { Stores::Streaming } else { Stores::Cached })
        };
        if bytes < WORTH_CHOOSING || !is_amd() {
            return copy_with(false);
        }
        self.copies = self.copies.wrapping_add(1);
        // Streaming must win clearly, because it also slows the reader.
        let streaming = (self.pace[0] > 2.0 * self.pace[1]) != self.copies.is_multiple_of(TRY_EVERY);
        if self.copies > TRY_EVERY && !self.copies.is_multiple_of(TIME_EVERY) {
            return copy_with(streaming);
        }
        let began = Instant::now();
        copy_with(streaming);
        let (recent, now) =
            (&mut self.pace[usize::from(streaming)], began.elapsed().as_nanos() as f32 / bytes as f32);
        // A page fault or an interrupt makes a copy look slow, so bad news counts only little by little.
        *recent = if *recent == 0.0 { now } else { now.min(1.5 * *recent) };
    }
}
