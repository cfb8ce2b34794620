//! Cuts a buffer into the *runs* that the early ranks begin, and finds room for their shelves.
//!
//! A run's input is no longer needed after its early half, so later runs keep their shelves in the
//! output of earlier ones. Only the first need memory of their own, whatever the buffer's size. The late
//! halves then go from the last run to the first, and each overwrites only shelves that have been used.

use std::ops::Range;
use std::sync::Arc;

use tutti_kernels::Reducer;
use tutti_schedule::plan::{Counts, Cut};

use crate::call::Buffers;
use crate::select::LatePlans;

const SPARE_BYTES: usize = 4 << 20;
/// Runs are multiples of so many elements, so that a part of a shared buffer is whole pages.
const GRAIN: usize = 4096;
const LINE: usize = 64;

pub(crate) struct Run {
    pub plans: Arc<LatePlans>,
    elements: Range<usize>,
    /// Whether the shelf is in the spare memory rather than the output, and its offset there.
    shelf: (bool, usize),
}

/// All ranks make the same runs, from what they know alike.
#[derive(Default)]
pub(crate) struct Runs {
    /// Those whose late half is still to come.
    pub begun: Vec<Run>,
    /// The elements in all runs so far.
    pub covered: usize,
    /// The bytes that are not free for shelves, at the start of the output and of the spare memory.
    used: [usize; 2],
    spare: Vec<u8>,
}

impl Runs {
    pub fn clear(&mut self) {
        self.begun.clear();
        (self.covered, self.used) = (0, [0; 2]);
    }

    /// The next run, of about `wanted` of the buffer's `count` elements, or `None` if its shelves have no room.
    pub fn next(
        &mut self,
        plans: Arc<LatePlans>,
        reducer: &Reducer,
        wanted: usize,
        count: usize,
    ) -> Option<Run> {
        let (element, chunks, left) = (reducer.width(false), plans.schedule.chunks, count - self.covered);
        // A rank that has just come still needs its input of the runs so far.
        if self.begun.last().is_some_and(|last| last.plans.schedule.late != plans.schedule.late) {
            self.used[0] = self.covered * element;
        }
        let width = plans.schedule.shelf_width([element, reducer.width(true)]).max(1);
        let wanted = if left < wanted + wanted / 2 { left } else { wanted.next_multiple_of(GRAIN).min(left) };
        let longest_within =
            |room: usize| (room.saturating_sub(LINE) / width / LINE * LINE * chunks) / GRAIN * GRAIN;
        let lens = [self.covered * element - self.used[0], SPARE_BYTES - self.used[1]]
            .map(|room| longest_within(room).min(wanted));
        let is_spare = lens[1] > lens[0];
        let (len, used) = (lens[usize::from(is_spare)], &mut self.used[usize::from(is_spare)]);
        // Ever shorter runs would each cost a round of messages for next to nothing.
        if len < wanted.min(16 * GRAIN) {
            return None;
        }
        let run = Run { plans, elements: self.covered..self.covered + len, shelf: (is_spare, *used) };
        *used +=
            (Cut { counts: Counts::Even(len), chunks, element }.longest() * width).next_multiple_of(LINE);
        self.covered += len;
        Some(run)
    }

    /// A run's part of the call's buffers, with its shelf.
    pub fn buffers(&mut self, run: &Run, whole: &Buffers, element: usize) -> Buffers {
        // The system supplies its pages when they are first used.
        if self.spare.is_empty() {
            self.spare = vec![0; SPARE_BYTES + LINE];
        }
        let spare = self.spare.as_mut_ptr();
        let start = if run.shelf.0 { spare.wrapping_add(spare.align_offset(LINE)) } else { whole.output };
        Buffers { shelf: start.wrapping_add(run.shelf.1), ..whole.part(run.elements.clone(), element) }
    }
}
