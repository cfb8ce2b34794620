//! How ranks agree on who is late and how much is done without them: by exchanging one word of the board.
//! Its value only ever moves on, from an earlier call's, through more and more runs, to closed.

use std::sync::atomic::Ordering;

use tutti_ccl::offload::Attendance;

use crate::board::{BALLOT, Board, Word, index};

#[derive(Debug, Clone, Copy, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Ballot {
    /// Which of the calls that look out for late ranks it is about.
    pub poll: u32,
    /// A bit for each late rank.
    pub late: u16,
    /// The runs that the early ranks are to do.
    pub runs: u8,
    /// Not 0 once nothing more will change.
    pub closed: u8,
}

impl Board {
    /// Says that a rank has come to a poll, and with what.
    pub(super) fn post(&self, rank: usize, poll: u32, own: &Attendance) {
        let at = index(rank, Word::Post);
        self[at + 1..].iter().zip(own).for_each(|(word, &value)| word.store(value, Ordering::Relaxed));
        self[at].store(poll.into(), Ordering::Release);
    }

    /// Fills in the entries of the ranks that have posted, and returns a bit for each. A rank posts
    /// again only after all have left this poll.
    pub(super) fn read_posts(&self, poll: u32, all: &mut [Attendance]) -> u16 {
        let posted = all
            .iter_mut()
            .enumerate()
            .filter(|&(rank, _)| self.load(index(rank, Word::Post)) == u64::from(poll));
        posted.fold(0, |mask, (rank, entry)| {
            *entry = std::array::from_fn(|word| self.load(index(rank, Word::Post) + 1 + word));
            mask | 1 << rank
        })
    }

    pub(super) fn ballot(&self) -> Ballot {
        bytemuck::cast(self.load(BALLOT))
    }

    /// Does nothing if another rank has moved the ballot on first.
    pub(super) fn propose(&self, seen: Ballot, next: Ballot) {
        _ = self[BALLOT].compare_exchange(
            bytemuck::cast(seen),
            bytemuck::cast(next),
            Ordering::AcqRel,
            Ordering::Acquire,
        );
    }
}
