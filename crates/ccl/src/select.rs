//! Chooses how a call runs: its schedule, how peers reach each other's data, and the segment size.
//! The thresholds come from measurements on AMD EPYC and Intel Xeon hosts.

use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use strum::VariantArray;
use tutti_kernels::{Stores, is_amd};
use tutti_schedule::cost::{Candidates, Model};
use tutti_schedule::plan::{Access, Plan};
use tutti_schedule::{Algorithm, Collective, Kind, Verified};

use crate::call::{Call, Form};
use crate::script::INLINE_BYTES;
use crate::{Error, Result};

/// How the ranks of a call get at each other's data. A call takes the least that any rank offers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, VariantArray)]
pub(crate) enum Reach {
    /// Through stages.
    Staged,
    /// By asking the kernel to copy from the other process.
    Kernel,
    /// With plain loads and stores: shared buffers, or ranks that are threads.
    Direct,
}

/// How a collective call was run.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Route {
    /// The name of the algorithm or schedule.
    pub algorithm: String,
    /// How the data moved: `staged`, `single-copy` or `zero-copy`.
    pub transfer: &'static str,
}

impl Route {
    pub(crate) fn new(algorithm: &str, reach: Reach) -> Self {
        Self { algorithm: algorithm.into(), transfer: ["staged", "single-copy", "zero-copy"][reach as usize] }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.algorithm, self.transfer)
    }
}

/// Where a schedule comes from.
#[derive(Clone)]
pub(crate) enum Source {
    BuiltIn(Algorithm),
    Custom(Arc<Verified>),
}

impl Source {
    /// A hash that is never 0 in its low bits, which stand for the default in a signature.
    fn digest(&self) -> u64 {
        match self {
            Self::BuiltIn(algorithm) => 2 * (*algorithm as u64 + 1),
            Self::Custom(schedule) => schedule.fingerprint() | 1,
        }
    }

    fn schedule(&self, collective: Collective) -> Result<Arc<Verified>> {
        match self {
            Self::BuiltIn(algorithm) => Ok(Arc::new(algorithm.generate(collective)?.verify()?)),
            Self::Custom(schedule) if schedule.collective == collective => Ok(schedule.clone()),
            Self::Custom(schedule) => Err(Error::Invalid(format!(
                "the call is {collective}, but the schedule is for {}",
                schedule.collective
            ))),
        }
    }
}

pub(crate) struct NamedPlan {
    pub name: String,
    pub plan: Plan,
}

pub(crate) struct Selector {
    rank: usize,
    pub crowded: bool,
    /// The caller's choice for each kind of collective.
    chosen: [Option<Source>; Kind::VARIANTS.len()],
    candidates: FxHashMap<Collective, Candidates>,
    /// Whole schedules, kept only for executors outside this crate.
    schedules: FxHashMap<(Collective, u64), Arc<Verified>>,
    plans: FxHashMap<(Collective, u64, Access, bool), Arc<NamedPlan>>,
}

impl Selector {
    pub fn new(rank: usize) -> Self {
        Self {
            rank,
            crowded: false,
            chosen: Default::default(),
            candidates: FxHashMap::default(),
            schedules: FxHashMap::default(),
            plans: FxHashMap::default(),
        }
    }

    pub fn choose(&mut self, kind: Kind, source: Option<Source>) {
        self.chosen[kind as usize] = source;
        self.schedules.retain(|(collective, _), _| collective.kind() != kind);
        self.plans.retain(|(collective, ..), _| collective.kind() != kind);
    }

    /// The caller's choice never applies to the library's own calls.
    #[inline]
    fn chosen_for(&self, call: &Call) -> Option<&Source> {
        self.chosen[call.kind as usize].as_ref().filter(|_| matches!(call.form, Form::Even | Form::Uneven))
    }

    #[inline]
    pub fn digest(&self, call: &Call) -> u64 {
        self.chosen_for(call).map_or(0, Source::digest)
    }

    fn source(&mut self, call: &Call, collective: Collective, block_bytes: usize, reach: Reach) -> Source {
        if let Some(source) = self.chosen_for(call) {
            return source.clone();
        }
        // The model counts what each rank receives, so it cannot see that the root should help.
        if call.kind == Kind::Broadcast && reach == Reach::Direct && direct_pays(collective, block_bytes) {
            return Source::BuiltIn(Algorithm::TwoShot);
        }
        // Nor that one-way traffic overlaps with the summing.
        if call.kind == Kind::Reduce && reach == Reach::Staged && collective.ranks() == 2 {
            return Source::BuiltIn(Algorithm::OneShot);
        }
        let model = if reach == Reach::Staged { Model::STAGED } else { Model::DIRECT };

        // Where ranks share cores, a step takes a turn of the scheduler.
        let model = if self.crowded { Model { per_step: 5e-6, ..model } } else { model };
        let candidates = self.candidates.entry(collective).or_insert_with(|| Candidates::new(collective));
        Source::BuiltIn(candidates.fastest(&model, block_bytes))
    }

    /// The schedule for ranks that address each other's memory directly.
    pub fn direct_schedule(&mut self, call: &Call, collective: Collective) -> Result<Arc<Verified>> {
        let source =
            self.source(call, collective, call.count.saturating_mul(call.dtype.size()), Reach::Direct);
        Ok(match self.schedules.entry((collective, source.digest())) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(room) => room.insert(source.schedule(collective)?).clone(),
        })
    }

    pub fn plan(
        &mut self,
        call: &Call,
        collective: Collective,
        block_bytes: usize,
        reach: Reach,
        in_place: bool,
    ) -> Result<Arc<NamedPlan>> {
        let source = self.source(call, collective, block_bytes, reach);
        let access = access(collective, block_bytes, reach);
        let key = (collective, source.digest(), access, in_place);
        if let Some(plan) = self.plans.get(&key) {
            return Ok(plan.clone());
        }
        let schedule = source.schedule(collective)?;
        let plan = Plan::lower(&schedule, self.rank, access, in_place);
        Ok(self.plans.entry(key).or_insert(Arc::new(NamedPlan { name: schedule.name.clone(), plan })).clone())
    }
}

/// The bytes in a rank's largest buffer.
fn buffer_bytes(collective: Collective, block_bytes: usize) -> usize {
    block_bytes.saturating_mul(if collective.kind().has_block_per_rank() { collective.ranks() } else { 1 })
}

/// Whether using peers' buffers in place is worth its two extra waits: for their addresses, and
/// for the peers to finish. All ranks must get the same answer.
pub(crate) fn direct_pays(collective: Collective, block_bytes: usize) -> bool {
    // A staged allreduce takes two waits as well, or has every rank read everything.
    let readers = if collective.kind() == Kind::Allreduce { collective.ranks().clamp(2, 5) - 1 } else { 1 };
    buffer_bytes(collective, block_bytes).saturating_mul(readers) >= 8 << 10
}

/// Whether one copy by the kernel, with its system call and page pinning, beats two of ours. It
/// does not where the data must then be summed, where several ranks would pin the same pages, or
/// where streaming stores count.
pub(crate) fn kernel_copy_pays(collective: Collective, block_bytes: usize, addresses: [usize; 2]) -> bool {
    let both_ways = match collective.kind() {
        Kind::Allgather => collective.ranks() == 2,
        kind => matches!(kind, Kind::Alltoall | Kind::Sendrecv),
    };
    let one_way = match collective.kind() {
        Kind::Broadcast => collective.ranks() == 2,
        kind => matches!(kind, Kind::Gather | Kind::Scatter),
    };
    // The kernel copies with `rep movsb`, which on AMD is fast only between addresses that are
    // aligned alike. This rank's stand in for the peers'.
    let suits = match is_amd() {
        true => {
            both_ways
                && block_bytes >= 4 * KERNEL_COPY_FROM
                && ((addresses[0] ^ addresses[1]) | block_bytes).is_multiple_of(32)
        }
        false => (both_ways || one_way) && block_bytes >= KERNEL_COPY_FROM,
    };
    suits && buffer_bytes(collective, block_bytes) <= 16 << 20
}

const KERNEL_COPY_FROM: usize = 128 << 10;

/// Whether to lend a message's buffer to its receiver. Smaller messages are copied, so that their
/// send returns at once.
pub(crate) fn lending_pays(bytes: usize, through_kernel: bool) -> bool {
    if through_kernel { (KERNEL_COPY_FROM..=16 << 20).contains(&bytes) } else { bytes >= 16 << 10 }
}

fn access(collective: Collective, block_bytes: usize, reach: Reach) -> Access {
    match reach {
        // So little travels in the cache lines of its flag.
        Reach::Staged if buffer_bytes(collective, block_bytes) <= INLINE_BYTES => Access::Staged,
        Reach::Staged => Access::Traded,
        Reach::Kernel => Access::Read,
        // Otherwise the root would do all the copying.
        Reach::Direct if collective.kind() == Kind::Gather => Access::WriteFirst,
        Reach::Direct => Access::ReadWrite,
    }
}

/// How much a rank stages at a time. With its input and output it stays in a second-level cache.
pub(crate) const SEGMENT_BYTES: usize = 256 << 10;

/// How to write results, when each of so many ranks touches `bytes`. On AMD the last-level cache is
/// worth using until it is full. On other servers it is no faster than memory once ranks share it.
pub(crate) fn stores_for(bytes: usize, ranks: usize) -> Stores {
    let shared_cache = if !is_amd() && bytes > 11 << 18 { 16 << 20 } else { 48 << 20 };
    if bytes.saturating_mul(ranks) > shared_cache { Stores::Streaming } else { Stores::Cached }
}
