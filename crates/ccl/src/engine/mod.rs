//! Takes a collective call from its description to an executor: checks it, and finds its plan.
//! On one host, a warm call allocates nothing.

mod late;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use rustc_hash::FxBuildHasher;
use strum::VariantArray;
use tutti_kernels::{Isa, Reducer};
use tutti_schedule::plan::Counts;
use tutti_schedule::{Collective, Kind};

use crate::call::{Buffers, Call};
use crate::late::{Poll, Runs};
use crate::messages::Mailbox;

use crate::protocol::frames::{Frame, Signature};
use crate::relay::{Itinerary, Relayer};
use crate::select::{self, LatePlans, Reach, Route, Selector, Task, Watch};
use crate::shm::{self, Script, Visitor};
use crate::{Error, Result};

/// How many different calls stay ready to run.
const READY_CALLS: usize = 32;

/// A call as it was last made.
struct Ready {
    signature: Signature,
    collective: Collective,
    reducer: Reducer,
    /// The elements that this rank's input and output must have.
    lengths: (usize, usize),
    block_bytes: usize,
    direct_pays: bool,
    /// On one host: by reach, then by whether any rank is in place.
    scripts: [[Option<Script>; 2]; Reach::VARIANTS.len()],
    /// Across hosts.
    itinerary: Option<Itinerary>,
    /// For a call that looks out for late ranks, and how long it last took once all had come.
    watch: Option<Arc<Watch>>,
    last_duration: Duration,
}

/// The last call: its index in `ready`, and how it ran.
#[derive(Default)]
struct Ran {
    index: usize,
    reach: Reach,
    in_place: bool,
    late: Option<Arc<LatePlans>>,
}

pub(crate) struct Engine {
    /// Before the mailbox, so that its transports close while the job's network is still there.
    relayer: Relayer,
    /// On one host.
    frames: Option<shm::Executor>,
    mailbox: Arc<Mailbox>,
    selector: Selector,
    isa: Isa,
    ready: Vec<Ready>,
    last: Ran,
    /// What an outdated call leaves, whose memory the next one takes over.
    spare: (Option<Script>, Option<Itinerary>),
    poll: Poll,
    runs: Runs,
    evictions: usize,
    sequence: u64,
}

impl Engine {
    pub fn new(mailbox: Arc<Mailbox>) -> Self {
        let group = &mailbox.group;
        Self {
            relayer: Relayer::new(group),
            frames: group.team.is_none().then(|| shm::Executor::new(group)),
            selector: Selector::new(group.settings.late_ranks.clone()),
            mailbox,
            isa: Isa::best(),
            ready: Vec::new(),
            last: Ran::default(),
            spare: (None, None),
            poll: Poll::default(),
            runs: Runs::default(),
            evictions: 0,
            sequence: 0,
        }
    }

    /// Makes the next call number 1, so that start-up does not count in messages.
    pub fn restart_count(&mut self) {
        self.sequence = 0;
        self.ready.clear();
    }

    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    /// Changes how calls of one kind are run.
    pub fn steer(&mut self, kind: Kind, change: impl FnOnce(&mut Selector)) {
        change(&mut self.selector);
        self.ready.retain(|ready| ready.collective.kind() != kind);
        self.last.index = usize::MAX;
    }

    pub fn last_route(&self) -> Option<Route> {
        let Ran { index, reach, in_place, ref late } = self.last;
        let ready = self.ready.get(index)?;
        let (algorithm, late_ranks) = match (late, &ready.itinerary) {
            (Some(late), _) => (&late.schedule.name, late.schedule.late.as_ref()?.ranks.clone()),
            (None, Some(itinerary)) => (&itinerary.plan.name, Vec::new()),
            (None, None) => {
                (&ready.scripts[reach as usize][usize::from(in_place)].as_ref()?.plan.name, Vec::new())
            }
        };
        let transfer =
            self.mailbox.group.team.as_ref().map_or(reach.into(), |team| team.transport().0.into());
        Some(Route { algorithm: algorithm.clone(), transfer, late_ranks })
    }

    pub fn selector(&mut self) -> &mut Selector {
        &mut self.selector
    }

    /// Runs a collective. Any error fails the group, because the peers would wait for this call.
    ///
    /// # Safety
    /// The buffers must be valid for their lengths, and left alone during the call. They must be
    /// apart or, if marked as in place, overlap as [`Collective::alias`] says.
    // The error is boxed so that success comes back in a register.
    #[inline]
    pub unsafe fn run(&mut self, call: &Call, counts: Counts, buffers: &Buffers) -> Result<(), Box<Error>> {
        // SAFETY: the caller's promise.
        unsafe { self.try_run(call, counts, buffers) }
            .map_err(|error| Box::new(self.fail(error, call, buffers)))
    }

    #[cold]
    fn fail(&mut self, error: Error, call: &Call, buffers: &Buffers) -> Error {
        let group = &self.mailbox.group;
        let error = group.fail(error);
        if error == Error::Forked {
            return error;
        }
        if let Some(offered) = self.frames.as_mut().and_then(|frames| frames.end_visit(group)) {
            let written = (buffers.output, buffers.lengths.1 * call.dtype.size());
            group.take_back(Visitor::Collective, (offered == Reach::Direct).then_some(written));
        }
        if !self.relayer.cancel(group) {
            std::mem::forget((std::mem::take(&mut self.runs), std::mem::take(&mut self.poll)));
        }
        error
    }

    #[inline]
    unsafe fn try_run(&mut self, call: &Call, counts: Counts, buffers: &Buffers) -> Result<()> {
        let number = self.mailbox.group.next_frame();
        self.mailbox.group.check(number)?;
        self.sequence += 1;
        let index = self.find_ready(call, counts)?;
        let Ready { signature, lengths, ref watch, .. } = self.ready[index];
        if buffers.lengths != lengths {
            return Err(wrong_lengths(call, buffers.lengths, lengths));
        }
        (self.last.index, self.last.late) = (index, None);
        self.frames.iter_mut().for_each(|frames| frames.open(self.sequence, signature));
        if self.frames.is_none() || watch.is_some() {
            self.relayer.courier.begin(
                &self.mailbox.group,
                Frame { number, sequence: self.sequence, signature, continues: false },
            );
        }
        // SAFETY: the caller's promise.
        unsafe {
            match watch.clone() {
                None => self.run_ordinary(index, call, counts, buffers)?,
                Some(watch) => self.run_around_late_ranks(index, call, &watch, buffers)?,
            }
        }
        let group = &self.mailbox.group;
        if let Some(team) = &group.team {
            self.relayer.courier.note_last_arrival(group);
            team.note_finished(number);
            group.status(group.seat).finished.store(number, Ordering::Release);
        }
        Ok(())
    }

    /// On one host, a frame must be open.
    #[inline(always)]
    unsafe fn run_ordinary(
        &mut self,
        index: usize,
        call: &Call,
        counts: Counts,
        buffers: &Buffers,
    ) -> Result<()> {
        let (mailbox, ready) = (&*self.mailbox, &mut self.ready[index]);
        let (group, collective, block_bytes, reducer) =
            (&mailbox.group, ready.collective, ready.block_bytes, &ready.reducer);
        let task = || Task { group, call, collective, block_bytes };
        let Some(executor) = &mut self.frames else {
            let itinerary = match &mut ready.itinerary {
                Some(itinerary) => itinerary,
                missing => {
                    let plan = self.selector.relay(task(), reducer)?;
                    missing.insert(Itinerary::new(
                        (group, &self.relayer.courier),
                        plan,
                        counts,
                        *reducer,
                        self.spare.1.take(),
                    ))
                }
            };
            // SAFETY: the itinerary is bound to the buffers' lengths, and the rest is the caller's promise.
            return unsafe { self.relayer.run(mailbox, itinerary, buffers) };
        };
        let (reach, in_place) = match ready.direct_pays {
            true => executor.negotiate(mailbox, &task(), counts, buffers, false)?,
            false => (Reach::Staged, true),
        };
        (self.last.reach, self.last.in_place) = (reach, in_place);
        let script = match &mut ready.scripts[reach as usize][usize::from(in_place)] {
            Some(script) => script,
            missing => {
                let plan = self.selector.plan(task(), reach, in_place)?;
                missing.insert(Script::new(
                    group,
                    plan,
                    counts,
                    *reducer,
                    (reach, ready.direct_pays),
                    self.spare.0.take(),
                )?)
            }
        };
        // SAFETY: the script is bound to the buffers' lengths, and the rest is the caller's promise.
        unsafe { executor.run(mailbox, script, buffers) }
    }

    #[inline]
    fn find_ready(&mut self, call: &Call, counts: Counts) -> Result<usize> {
        let (counts_digest, reusable) = match counts {
            Counts::Even(_) => (0, true),
            Counts::Uneven(counts) => (BuildHasherDefault::<DefaultHasher>::new().hash_one(counts), false),
        };
        // Either would spill into the other fields of the signature.
        if call.root >= self.mailbox.group.size() || call.count > Call::MAX_COUNT {
            Collective::rooted(call.kind, self.mailbox.group.size(), call.root)?;
            return Err(Error::Invalid(format!("{call} has more elements than any memory holds")));
        }
        let signature = call.signature(self.selector.digest(call) ^ counts_digest);
        let found = match self.ready.get(self.last.index) {
            Some(ready) if ready.signature == signature => Some(self.last.index),
            _ => self.ready.iter().position(|ready| ready.signature == signature),
        };
        match found {
            Some(index) if reusable => Ok(index),
            _ => self.make_ready(call, counts, signature, found),
        }
    }

    #[inline(never)]
    fn make_ready(
        &mut self,
        call: &Call,
        counts: Counts,
        signature: Signature,
        stale: Option<usize>,
    ) -> Result<usize> {
        let group = &self.mailbox.group;
        let Call { kind, dtype, op, root, .. } = *call;
        let collective =
            self.selector.custom(kind).map_or_else(|| Collective::rooted(kind, group.size(), root), Ok)?;
        let reducer = Reducer::new(dtype, op, self.isa).ok_or_else(|| {
            Error::Invalid(format!("{op} is a bitwise operator, and {dtype} is not an integer"))
        })?;
        let lengths = counts.buffer_lengths(collective, group.rank);
        let block_bytes = counts.largest().saturating_mul(dtype.size());

        let ready = Ready {
            signature,
            collective,
            reducer,
            lengths,
            block_bytes,
            direct_pays: select::direct_pays(collective, block_bytes),
            scripts: Default::default(),
            itinerary: None,
            watch: self.selector.watch(Task { group, call, collective, block_bytes }),
            last_duration: Duration::ZERO,
        };
        if stale.is_none() && self.ready.len() < READY_CALLS {
            self.ready.push(ready);
            return Ok(self.ready.len() - 1);
        }
        self.evictions += 1;
        // Scattered rather than in turn, so that a cycle of slightly too many calls mostly hits.
        let index = stale.unwrap_or(FxBuildHasher.hash_one(self.evictions) as usize % READY_CALLS);
        let old = std::mem::replace(&mut self.ready[index], ready);
        self.spare = (old.scripts.into_iter().flatten().flatten().next(), old.itinerary);
        Ok(index)
    }
}

#[cold]
fn wrong_lengths(call: &Call, given: (usize, usize), needed: (usize, usize)) -> Error {
    let (buffer, given, needed) =
        if given.0 == needed.0 { ("output", given.1, needed.1) } else { ("input", given.0, needed.0) };
    Error::Invalid(format!("{call} needs an {buffer} of {needed} elements on this rank, not {given}"))
}
