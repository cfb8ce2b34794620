//! Chooses how a call runs: its schedule, and how peers reach each other's data.

mod late;
mod thresholds;

pub(crate) use late::{LatePlans, Watch, grace, run_len};
pub(crate) use thresholds::{SEGMENT_BYTES, direct_pays, kernel_copy_pays, lending_pays, stores_for};

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use strum::VariantArray;
use tutti_kernels::Reducer;
use tutti_schedule::cost::{Candidates, Cost, Model};
use tutti_schedule::plan::relay::Relay;
use tutti_schedule::plan::{Access, Plan};
use tutti_schedule::{Algorithm, Collective, Kind, Recipe, Verified};

use crate::call::{Call, Form};
use crate::group::Group;
use crate::net::Team;
use crate::relay::{NamedRelay, Pace};
use crate::{Error, LateRanks, Result};

/// How the ranks of a host get at each other's data. A call takes the least that any rank offers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Default, VariantArray, strum::IntoStaticStr)]
pub(crate) enum Reach {
    /// Through stages.
    #[default]
    #[strum(to_string = "staged")]
    Staged,
    /// By asking the kernel to copy from the other process.
    #[strum(to_string = "single-copy")]
    Kernel,
    /// With plain loads.
    #[strum(to_string = "zero-copy reads")]
    Readable,
    /// With plain loads and stores.
    #[strum(to_string = "zero-copy")]
    Direct,
}

/// How a collective call was run.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Route {
    /// The name of the algorithm or schedule.
    pub algorithm: String,
    /// How the data moved: on one host `staged`, `single-copy`, `zero-copy reads` or `zero-copy`, and
    /// between hosts `tcp`, `ucx` or `mpi`.
    pub transfer: &'static str,
    /// The ranks without which the others began, if they did.
    pub late_ranks: Vec<usize>,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.algorithm, self.transfer)
    }
}

/// Where a schedule comes from.
#[derive(Clone)]
pub enum Source {
    /// An algorithm.
    BuiltIn(Recipe),
    /// The caller.
    Custom(Arc<Verified>),
}

impl Source {
    /// A hash that is never 0 in its low bits, which stand for the default in a signature.
    pub fn digest(&self) -> u64 {
        match self {
            Self::BuiltIn(recipe) => recipe.digest(),
            Self::Custom(schedule) => schedule.fingerprint() | 1,
        }
    }

    fn schedule(&self, collective: Collective) -> Result<Arc<Verified>> {
        match self {
            Self::BuiltIn(recipe) => Ok(Arc::new(recipe.generate(collective)?.verify()?)),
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

/// What has been worked out for some collectives. There is one for each root, so it must be bounded.
struct Cache<K, V, const ENTRIES: usize = 1024>(FxHashMap<(Collective, K), V>);

impl<K, V, const ENTRIES: usize> Default for Cache<K, V, ENTRIES> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<K: Hash + Eq + Copy, V, const ENTRIES: usize> Cache<K, V, ENTRIES> {
    fn get(&mut self, key: (Collective, K), make: impl FnOnce() -> Result<V>) -> Result<&V> {
        if !self.0.contains_key(&key) {
            if self.0.len() >= ENTRIES {
                self.0.clear();
            }
            self.0.insert(key, make()?);
        }
        Ok(&self.0[&key])
    }

    fn forget(&mut self, kind: Kind) {
        self.0.retain(|(collective, _), _| collective.kind() != kind);
    }
}

/// A call whose algorithm is to be chosen.
#[derive(Clone, Copy)]
pub(crate) struct Task<'a> {
    pub group: &'a Group,
    pub call: &'a Call,
    pub collective: Collective,
    pub block_bytes: usize,
}

pub(crate) struct Selector {
    /// The caller's choice for each kind of collective.
    chosen: [Option<Source>; Kind::VARIANTS.len()],
    candidates: Cache<(), Candidates>,
    /// Whole schedules, kept only for executors outside this crate.
    schedules: Cache<u64, Arc<Verified>>,
    plans: Cache<(u64, Access, bool), Arc<NamedPlan>>,
    relays: Cache<u64, Arc<NamedRelay>>,
    late_ranks: LateRanks,
    /// By the source's digest, and the hosts that are missing.
    late_plans: Cache<(u64, u64), Arc<LatePlans>, 64>,
    /// For each kind of collective, a hash of the choices that ranks must make alike.
    digests: [u64; Kind::VARIANTS.len()],
}

impl Selector {
    pub fn new(late_ranks: LateRanks) -> Self {
        let (chosen, candidates, schedules, plans, relays, late_plans, digests) = Default::default();
        let mut selector =
            Self { chosen, candidates, schedules, plans, relays, late_ranks, late_plans, digests };
        selector.choose(Kind::Allreduce, None);
        selector
    }

    pub fn expect_late(&mut self, late_ranks: LateRanks) {
        self.late_ranks = late_ranks;
        let source = self.chosen[Kind::Allreduce as usize].take();
        self.choose(Kind::Allreduce, source);
    }
    pub fn choose(&mut self, kind: Kind, source: Option<Source>) {
        let late_ranks = match &self.late_ranks {
            late_ranks if kind != Kind::Allreduce || *late_ranks == LateRanks::Detect => 0,
            late_ranks => BuildHasherDefault::<DefaultHasher>::new().hash_one(late_ranks),
        };
        self.digests[kind as usize] = source.as_ref().map_or(0, Source::digest) ^ late_ranks;
        self.chosen[kind as usize] = source;
        self.late_plans.forget(kind);
        self.schedules.forget(kind);
        self.plans.forget(kind);
        self.relays.forget(kind);
    }

    /// The collective of the schedule that is chosen for custom calls.
    pub fn custom(&self, kind: Kind) -> Option<Collective> {
        match &self.chosen[kind as usize] {
            Some(Source::Custom(schedule)) if kind == Kind::Custom => Some(schedule.collective),
            _ => None,
        }
    }

    /// The caller's choice never applies to the library's own calls.
    #[inline]
    pub fn chosen_for(&self, call: &Call) -> Option<&Source> {
        self.chosen[call.kind as usize].as_ref().filter(|_| matches!(call.form, Form::Even | Form::Uneven))
    }

    #[inline]
    pub fn digest(&self, call: &Call) -> u64 {
        if matches!(call.form, Form::Even | Form::Uneven) { self.digests[call.kind as usize] } else { 0 }
    }

    /// The algorithm that the model predicts to be fastest, with its cost.
    pub fn predict(
        &mut self,
        Task { group, call, collective, block_bytes }: Task,
        model: &Model,
    ) -> Result<(Source, Cost)> {
        let estimate = || {
            Ok(group.team.as_ref().map_or_else(
                || Candidates::new(collective),
                |team| Candidates::across(collective, &team.hosts),
            ))
        };
        let candidates = self.candidates.get((collective, ()), estimate)?;
        let fastest = candidates.fastest(model, block_bytes);
        group.log(|| {
            let times = candidates
                .predict(model, block_bytes)
                .map(|other| format!("{} {:.1} us", other.recipe, other.seconds * 1e6));
            format!(
                "{call}: {} is predicted fastest, of {}",
                fastest.recipe,
                times.collect::<Vec<_>>().join(", ")
            )
        });
        Ok((Source::BuiltIn(fastest.recipe), fastest.cost))
    }

    fn on_one_host(
        &mut self,
        task @ Task { group, call, collective, block_bytes }: Task,
        reach: Reach,
    ) -> Result<Source> {
        let by_rule = |algorithm: Algorithm, why: &str| {
            group.log(|| format!("{call}: {algorithm}, because {why}"));
            Ok(Source::BuiltIn(algorithm.into()))
        };
        // The model counts what each rank receives, and sees neither of these.
        match (self.chosen_for(call), call.kind, reach) {
            (Some(source), ..) => return Ok(source.clone()),
            (_, Kind::Broadcast, Reach::Direct) if direct_pays(collective, block_bytes) => {
                return by_rule(Algorithm::TwoShot, "the root can help to write");
            }
            (_, Kind::Reduce, Reach::Staged) if collective.ranks() == 2 => {
                return by_rule(Algorithm::OneShot, "one-way traffic overlaps with the summing");
            }
            _ => {}
        }
        let model = if reach == Reach::Staged { Model::STAGED } else { Model::DIRECT };
        // Where ranks share cores, a step takes a turn of the scheduler.
        let model = if group.abilities().crowded { Model { per_step: 5e-6, ..model } } else { model };
        Ok(self.predict(task, &model)?.0)
    }

    /// A whole schedule, for an executor outside this crate.
    pub fn schedule(&mut self, collective: Collective, source: &Source) -> Result<Arc<Verified>> {
        self.schedules.get((collective, source.digest()), || source.schedule(collective)).cloned()
    }

    pub fn late_ranks(&self) -> &LateRanks {
        &self.late_ranks
    }

    pub fn plan(&mut self, task: Task, reach: Reach, in_place: bool) -> Result<Arc<NamedPlan>> {
        let (source, access) =
            (self.on_one_host(task, reach)?, thresholds::access(task.collective, task.block_bytes, reach));
        let lower = || {
            let schedule = source.schedule(task.collective)?;
            Ok(Arc::new(NamedPlan {
                name: schedule.name.clone(),
                plan: Plan::lower(&schedule, task.group.rank, access, in_place),
            }))
        };
        self.plans.get((task.collective, (source.digest(), access, in_place)), lower).cloned()
    }

    /// The plan for a group that spans hosts.
    pub fn relay(
        &mut self,
        task @ Task { group, collective, .. }: Task,
        reducer: &Reducer,
    ) -> Result<Arc<NamedRelay>> {
        let hosts = &Team::of(group).hosts;
        // The direct algorithms send no partial sums, and a few hosts can all talk to each other.
        let direct_sums = reducer.width(true) > reducer.width(false) && hosts.count() <= 16
            || self.watches_by_default(task);
        let model = Model { direct_sums, ..Model::NETWORK };
        let (source, cost) = match self.chosen_for(task.call) {
            Some(source) => (source.clone(), None),
            None => self.predict(task, &model).map(|(source, cost)| (source, Some(cost)))?,
        };
        let lower = || {
            Ok(Arc::new(match &source {
                Source::BuiltIn(recipe) => {
                    let relay = Relay::lower(&recipe.generate_part(collective, group.rank)?, group.rank);
                    let cost =
                        cost.or_else(|| Cost::estimate(recipe.algorithm, collective)).unwrap_or_default();
                    let own_host = if recipe.rails() > 0 { hosts.most_ranks() } else { 0 };
                    let passes_on = matches!(recipe.algorithm, Algorithm::Bruck | Algorithm::Binomial);
                    let pace =
                        if recipe.algorithm == Algorithm::TwoShot { Pace::Exchange } else { Pace::Free };
                    NamedRelay {
                        pace,
                        ..NamedRelay::new(recipe.to_string(), relay, cost.widest + own_host, passes_on)
                    }
                }
                Source::Custom(_) => {
                    let schedule = source.schedule(collective)?;
                    NamedRelay::new(
                        schedule.name.clone(),
                        Relay::lower(&schedule, group.rank),
                        Cost::of(&schedule).widest,
                        true,
                    )
                }
            }))
        };
        self.relays.get((collective, source.digest()), lower).cloned()
    }
}
