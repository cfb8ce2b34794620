//! One call, as a transport gets it.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use tutti_ccl::LateRanks;
use tutti_ccl::offload::{Attendance, Call, Choice, NOTE_WORDS, Offload, Source};
use tutti_ccl::schedule::plan::Counts;
pub(crate) use tutti_ccl::schedule::plan::OwnedCounts;
use tutti_ccl::schedule::{Collective, Verified};

use crate::{Result, driver};

#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    pub comm: Offload<'a>,
    pub call: &'a Call,
    pub collective: Collective,
    pub counts: Counts<'a>,
    pub choice: &'a Choice,
    /// The addresses of the input and the output.
    pub buffers: [u64; 2],
    pub in_place: bool,
    pub stream: &'a CudaStream,
    /// Which of the handle's calls it is, from 1.
    pub sequence: u64,
    /// The same on all ranks for the handles that belong together.
    pub handle: u64,
}

impl Job<'_> {
    pub fn rank(&self) -> usize {
        self.comm.0.rank()
    }

    /// Asks the driver. A rank that launches nothing should not, as that takes its stream from the launcher's cache.
    pub fn is_captured(&self) -> Result<bool> {
        Ok(driver::capture_of(self.stream.cu_stream())? != 0)
    }

    /// The bytes in the largest buffer of any rank, if all blocks were like the largest.
    pub fn bytes(&self) -> usize {
        self.counts.largest().saturating_mul(self.collective.most_blocks() * self.call.dtype.size())
    }

    /// The caller's algorithm or schedule, for the late ranks that it has named.
    pub fn chosen(&self) -> Option<Source> {
        Some(match (self.choice.source.clone()?, &self.choice.late_ranks) {
            (Source::BuiltIn(recipe), LateRanks::Known(late)) if recipe.algorithm.expects_late_ranks() => {
                Source::BuiltIn(recipe.with_late(late))
            }
            (source, _) => source,
        })
    }

    pub fn attendance(&self, note: [u64; NOTE_WORDS]) -> Attendance {
        Offload::attendance(self.call, self.counts, self.choice.digest ^ self.handle, note)
    }

    /// Waits for all ranks to make the call, on the host, and fails unless they agree on it.
    pub fn meet(&self, own: &Attendance, all: &mut [Attendance]) -> Result<()> {
        Ok(self.comm.meet(self.sequence, own, all)?)
    }
}

/// How a call was run.
pub(crate) struct Ran {
    /// `None` where another library or executor chose.
    pub schedule: Option<Arc<Verified>>,
    pub transfer: &'static str,
    /// Whether the others began without the schedule's late ranks.
    pub in_halves: bool,
}
