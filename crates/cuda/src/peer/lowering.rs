//! From a schedule to an image on the device. Both the plans and the images are kept.

use std::sync::Arc;

use cudarc::driver::CudaStream;
use rustc_hash::FxHashMap;
use tutti_ccl::schedule::Verified;
use tutti_ccl::schedule::plan::{Access, Counts, Plan};

use super::Seating;
use crate::Result;
use crate::job::OwnedCounts;
use crate::kernel::{Image, Loaded, Programs, Variant};

/// Which plans of a schedule are run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Mode {
    /// Each rank uses its own buffers only. A `small` call sends packets if they fit.
    Staged {
        small: bool,
    },
    /// Ranks use each other's buffers.
    Direct,
    EarlyHalf,
    LateHalf,
}

/// The schedule's fingerprint, the mode, and whether any rank is in place.
type PlansKey = (u64, Mode, bool);

pub(super) struct Lowerer {
    plans: FxHashMap<PlansKey, Vec<Plan>>,
    images: Programs<(PlansKey, Variant, OwnedCounts), Option<Loaded>>,
}

/// What is to be run.
#[derive(Clone, Copy)]
pub(super) struct Work<'a> {
    pub schedule: &'a Verified,
    pub mode: Mode,
    pub in_place: bool,
    pub variant: Variant,
    pub counts: Counts<'a>,
}

impl Work<'_> {
    fn plans(&self) -> Vec<Plan> {
        let Self { schedule, in_place, .. } = *self;
        let lower = |rank| match self.mode {
            Mode::Staged { .. } => Plan::lower(schedule, rank, Access::Staged, in_place),
            // Between GPUs a store does not wait for an answer, and on one a chunk is then read once for all.
            Mode::Direct => Plan::lower(schedule, rank, Access::WriteFirst, in_place),
            Mode::EarlyHalf => Plan::lower_early_half(schedule, rank),
            Mode::LateHalf => Plan::lower_late_half(schedule, rank, Access::WriteFirst, in_place),
        };
        (0..schedule.collective.ranks()).map(lower).collect()
    }

    /// `None` for an early half that has waits, which would need the late ranks to count its frames.
    fn image(&self, plans: &[Plan], blocks: usize, one_launch: bool) -> Result<Option<Image>> {
        let Self { variant, counts, .. } = *self;
        let quicker = match self.mode {
            Mode::EarlyHalf => return Image::free(plans, counts, variant),
            Mode::Staged { small: true } => Image::with_packets(plans, counts, variant, blocks)?,
            Mode::Direct | Mode::LateHalf if one_launch => Image::free(plans, counts, variant)?,
            _ => None,
        };
        // A late half may overwrite inputs that a peer's early half is still reading.
        let meet_first = self.mode == Mode::LateHalf && !one_launch;
        quicker.map_or_else(|| Image::with_marks(plans, counts, variant, blocks, meet_first), Ok).map(Some)
    }
}

impl Lowerer {
    pub fn new(stream: Arc<CudaStream>) -> Self {
        Self { plans: FxHashMap::default(), images: Programs::new(stream) }
    }

    pub fn load(&mut self, work: Work, seating: &Seating, captured: bool) -> Result<Arc<Option<Loaded>>> {
        let key = (work.schedule.fingerprint(), work.mode, work.in_place);
        self.images.get(
            (key, work.variant, OwnedCounts::map(work.counts, |count| count)),
            captured,
            |stream| {
                if self.plans.len() >= 256 {
                    self.plans.clear();
                }
                let image = work.image(
                    self.plans.entry(key).or_insert_with(|| work.plans()),
                    seating.blocks,
                    seating.is_one_launch(),
                )?;
                image.map(|image| Loaded::new(image, stream)).transpose()
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use tutti_ccl::schedule::{Collective, Recipe};
    use tutti_ccl::{Algorithm, DType, Kind, Op};

    use super::*;
    use crate::kernel::Protocol;

    fn protocol(
        algorithm: Algorithm,
        kind: Kind,
        mode: Mode,
        count: usize,
        one_launch: bool,
    ) -> Option<Protocol> {
        let schedule =
            &Recipe::from(algorithm).generate(Collective::new(kind, 8).unwrap()).unwrap().verify().unwrap();
        let variant = Variant::new(DType::Bf16, Some(Op::Sum));
        let work =
            Work { schedule, mode, in_place: kind != Kind::Alltoall, variant, counts: Counts::Even(count) };
        work.image(&work.plans(), 64, one_launch).unwrap().map(|image| image.protocol)
    }

    #[test]
    fn each_call_gets_the_cheapest_protocol_that_is_right() {
        use Algorithm::*;
        use Kind::*;
        let small = Mode::Staged { small: true };
        for (algorithm, kind, mode, count, one_launch, expected) in [
            (TwoShot, Allreduce, Mode::Direct, 1 << 20, true, Some(Protocol::Free)),
            (OneShot, Allgather, Mode::Direct, 1 << 20, true, Some(Protocol::Free)),
            (OneShot, ReduceScatter, Mode::Direct, 1 << 20, true, Some(Protocol::Free)),
            (OneShot, Alltoall, Mode::Direct, 1 << 20, true, Some(Protocol::Free)),
            (TwoHop, Allreduce, Mode::LateHalf, 1 << 20, true, Some(Protocol::Free)),
            (TwoHop, Allreduce, Mode::EarlyHalf, 1 << 20, false, Some(Protocol::Free)),
            (Stragglar, Allreduce, Mode::EarlyHalf, 1 << 20, false, Some(Protocol::Free)),
            (LateBroadcast, Allreduce, Mode::EarlyHalf, 1 << 20, true, None),
            (Ring, Allreduce, Mode::Direct, 1 << 20, true, Some(Protocol::Marks)),
            (TwoShot, Allreduce, Mode::Direct, 1 << 20, false, Some(Protocol::Marks)),
            (OneShot, Allreduce, small, 1, false, Some(Protocol::Packets)),
            (OneShot, Allreduce, small, 16 << 10, false, Some(Protocol::Packets)),
            (OneShot, Alltoall, small, 2 << 10, false, Some(Protocol::Packets)),
            (OneShot, Barrier, small, 0, false, Some(Protocol::Marks)),
        ] {
            assert_eq!(
                protocol(algorithm, kind, mode, count, one_launch),
                expected,
                "{algorithm} {kind}, {mode:?}"
            );
        }
    }
}
