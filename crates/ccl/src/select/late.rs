//! Which allreduces look out for late ranks, and the plans with which they use the wait.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use strum::VariantArray;
use tutti_schedule::cost::{Cost, Model, stragglar_chunks, watches_hosts};
use tutti_schedule::plan::relay::Relay;
use tutti_schedule::plan::{Access, Half, Plan};
use tutti_schedule::{Algorithm, Hosts, Kind, Recipe, Verified};

use super::{NamedPlan, Reach, Selector, Source, Task, thresholds};
use crate::call::Form;
use crate::group::Group;
use crate::late::{Electorate, MAX_VOTERS};
use crate::relay::{NamedRelay, Pace};
use crate::{LateRanks, Result};

/// A chosen algorithm runs in halves from this size on. Less fits in one segment anyway.
const HALVES_FROM: usize = 16 << 10;

/// How a call uses the wait.
pub(crate) struct Watch {
    source: Source,
    /// Unless the source knows its late ranks.
    electorate: Option<Electorate>,
}

impl Watch {
    pub fn electorate(&self) -> Option<&Electorate> {
        self.electorate.as_ref()
    }
}

/// One rank's plans for one set of late ranks.
pub(crate) struct LatePlans {
    pub schedule: Arc<Verified>,
    /// Unless this rank is late.
    pub early: Option<Arc<NamedRelay>>,
    /// In two-hop an owner's link has no time to spare, so a late rank must feed all owners evenly.
    pace: Pace,
    relay: OnceLock<Arc<NamedRelay>>,
    /// By reach, then by whether any rank is in place.
    plans: [[OnceLock<Arc<NamedPlan>>; 2]; Reach::VARIANTS.len()],
}

fn relay_for(schedule: &Verified, rank: usize, half: Half) -> NamedRelay {
    let relay = Relay::lower_half(schedule, rank, half);
    NamedRelay {
        half: Some(half),
        ..NamedRelay::new(schedule.name.clone(), relay, Cost::of(schedule).widest, true)
    }
}

impl LatePlans {
    fn new(schedule: Arc<Verified>, rank: usize, is_two_hop: bool) -> Self {
        let is_early = schedule.late.as_ref().is_some_and(|late| !late.ranks.contains(&rank));
        let early = is_early
            .then(|| NamedRelay { pace: Pace::Exchange, ..relay_for(&schedule, rank, Half::Early) }.into());
        Self {
            schedule,
            early,
            pace: if is_two_hop && !is_early { Pace::Echo } else { Pace::Free },
            relay: OnceLock::new(),
            plans: Default::default(),
        }
    }

    /// The late half, across hosts.
    pub fn relay(&self, group: &Group) -> Arc<NamedRelay> {
        let lower =
            || NamedRelay { pace: self.pace, ..relay_for(&self.schedule, group.rank, Half::Late) }.into();
        self.relay.get_or_init(lower).clone()
    }

    /// The late half, on one host.
    pub fn plan(&self, task: Task, reach: Reach, in_place: bool) -> Arc<NamedPlan> {
        let access = match reach {
            // All ranks need each result, and would have the kernel pin the same pages.
            Reach::Kernel => Access::ReadInputs,
            _ => thresholds::access(task.collective, task.block_bytes, reach),
        };
        let lower = || {
            let plan = Plan::lower_late_half(&self.schedule, task.group.rank, access, in_place);
            Arc::new(NamedPlan { name: self.schedule.name.clone(), plan })
        };
        self.plans[reach as usize][usize::from(in_place)].get_or_init(lower).clone()
    }
}

/// How long the others wait before they take a rank for late. `last_duration` is what the same call
/// last took once all had come; ranks leave a call, and so enter the next, a share of that apart.
pub(crate) fn grace(group: &Group, last_duration: Duration) -> Duration {
    let least = if group.abilities().crowded { 3000 } else { 200 };
    // On one host the early work is worth less, and only a long wait makes up for a wasted run.
    Duration::from_micros(least).max(last_duration / if group.team.is_none() { 2 } else { 32 })
}

/// The elements to begin on one decision, after so many. An arrival just then wastes a share of the
/// run's time, which the runs before have earned. Long runs are the faster ones: across hosts each
/// has to fill the links anew, and on one host owners that read close together contend for a page table.
pub(crate) fn run_len(Task { group, call, .. }: Task, covered: usize) -> usize {
    let (first, growth) = if group.team.is_none() { (32, 1) } else { (8, 3) };
    (call.count / first).max(growth * covered).max(1)
}

impl Selector {
    /// Whether the default algorithm of a call must add in the order of two-hop.
    pub(super) fn watches_by_default(&self, Task { group, call, block_bytes, .. }: Task) -> bool {
        let pays = match &group.team {
            None => {
                group.size() <= MAX_VOTERS
                    && group.abilities().single_copy
                    && thresholds::two_hop_pays(group.size(), block_bytes)
            }
            Some(team) => watches_hosts(team.hosts.count(), block_bytes),
        };
        pays && (call.kind, call.form) == (Kind::Allreduce, Form::Even)
            && self.late_ranks != LateRanks::Ignore
    }

    /// `None` for a call that just waits.
    pub fn watch(&self, task @ Task { group, call, block_bytes, .. }: Task) -> Option<Arc<Watch>> {
        let each_alone = || Arc::new(Hosts::new(0..group.size()));
        let splits = call.kind == Kind::Allreduce && group.size() > 1 && block_bytes >= HALVES_FROM;
        let (recipe, hosts) = match self.chosen_for(call) {
            Some(source @ Source::Custom(schedule)) if splits && schedule.late.is_some() => {
                return Some(Arc::new(Watch { source: source.clone(), electorate: None }));
            }
            Some(Source::BuiltIn(recipe)) if splits && recipe.algorithm.expects_late_ranks() => {
                (self.with_best_chunks(recipe, task), each_alone())
            }
            None if self.watches_by_default(task) => {
                let hosts = group.team.as_ref().map_or_else(each_alone, |team| team.hosts.clone());
                (Recipe::across(Algorithm::TwoHop, Kind::Allreduce, &hosts, true), hosts)
            }
            _ => return None,
        };
        let voters = hosts.count();
        // With more of them missing, the ordinary algorithm is the faster one after the arrival.
        let quorum = match recipe.algorithm {
            Algorithm::TwoHop if group.team.is_some() || self.chosen_for(call).is_some() => voters / 2 + 1,
            Algorithm::TwoHop => voters - (voters / 8).max(1),
            _ => voters - 1,
        };
        let (recipe, electorate) = match &self.late_ranks {
            LateRanks::Known(late) => (hosts.early_hosts(late) >= quorum || self.chosen_for(call).is_some())
                .then(|| (recipe.with_late(late), None))?,
            LateRanks::Detect if (3..=MAX_VOTERS).contains(&voters) => {
                (recipe, Some(Electorate { hosts, quorum }))
            }
            _ => (recipe, None),
        };
        Some(Arc::new(Watch { source: Source::BuiltIn(recipe), electorate }))
    }

    fn with_best_chunks(&self, recipe: &Recipe, Task { group, block_bytes, .. }: Task) -> Recipe {
        let (model, bytes) = match group.team {
            None => (Model::STAGED, block_bytes.min(thresholds::SEGMENT_BYTES)),
            Some(_) => (Model::NETWORK, block_bytes),
        };
        match recipe.algorithm {
            Algorithm::Stragglar => recipe.clone().with_chunks(stragglar_chunks(group.size(), &model, bytes)),
            _ => recipe.clone(),
        }
    }

    /// The plans for these missing hosts, or for the late ranks that the watch knows.
    pub fn late_plans(&mut self, task: Task, watch: &Watch, missing: u64) -> Result<Arc<LatePlans>> {
        let make = || {
            let schedule = match (&watch.source, &watch.electorate) {
                (Source::BuiltIn(recipe), Some(Electorate { hosts, .. })) => {
                    let late = (0..hosts.count()).filter(|host| missing >> host & 1 == 1);
                    let late: Vec<_> = late.map(|host| hosts.ranks_of(host)[0]).collect();
                    Source::BuiltIn(recipe.clone().with_late(&late)).schedule(task.collective)?
                }
                (source, _) => source.schedule(task.collective)?,
            };
            let is_two_hop =
                matches!(&watch.source, Source::BuiltIn(recipe) if recipe.algorithm == Algorithm::TwoHop);
            Ok(Arc::new(LatePlans::new(schedule, task.group.rank, is_two_hop)))
        };
        self.late_plans.get((task.collective, (watch.source.digest(), missing)), make).cloned()
    }
}
