//! The public face of a rank: making, dividing and steering communicators.

mod background;
mod collectives;
mod late;
mod messages;
mod request;
mod uneven;
mod untyped;

pub use request::Request;

use std::cell::{OnceCell, RefCell};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use tutti_schedule::plan::Counts;
use tutti_schedule::{Algorithm, Hosts, Kind, Verified};

use crate::call::{Buffers, Call, Form};
use crate::engine::Engine;
use crate::group::{Abilities, Group, Member};
use crate::messages::Mailbox;
use crate::net::{Node, Team};
use crate::select::{Route, Source};
use crate::shm::{Extent, Layout};
use crate::{
    DType, Element, Error, JobId, Placement, Result, Settings, SharedBuffer, Store, TransportKind, start,
};
use background::Background;

/// One rank's handle on a group of ranks.
///
/// All ranks must make the same collective calls in the same order; if they do not, they get an
/// [`Error::Mismatch`]. A communicator can move to another thread, but not be shared, which keeps
/// that order well defined. For calls from several threads, [`split`](Self::split) off one each.
///
/// A plain name such as [`allreduce`](Self::allreduce) works in place, and its twin such as
/// [`allreduce_into`](Self::allreduce_into) leaves the input alone. Ranks may mix the two.
pub struct Communicator {
    pub(crate) mailbox: Arc<Mailbox>,
    /// Away while non-blocking calls are under way.
    engine: RefCell<Option<Box<Engine>>>,
    background: OnceCell<Arc<Background>>,
    /// Room for the counts of an `alltoallv`.
    count_table: RefCell<Vec<usize>>,
    /// False for the stand-in that a non-blocking call is given.
    owns_rank: bool,
}

/// Fails a communicator from any thread, which ends the waits of all its ranks.
#[derive(Clone)]
pub struct AbortHandle(Weak<Mailbox>);

impl AbortHandle {
    /// Makes calls on every rank return [`Error::Aborted`] with this reason.
    pub fn abort(&self, reason: &str) {
        if let Some(mailbox) = self.0.upgrade() {
            mailbox.group.fail(Error::Aborted { rank: mailbox.group.rank, reason: reason.into() });
        }
    }
}

/// # Starting
impl Communicator {
    /// Joins the job that `tutti run`, `mpirun`, `srun` or `torchrun` started, with the settings
    /// in the environment. Without a launcher, the job has one rank.
    ///
    /// Each call makes a new communicator, so ranks can start afresh after a failure.
    pub fn world() -> Result<Self> {
        Self::world_with(&Settings::from_env()?)
    }

    /// The same with other settings.
    pub fn world_with(settings: &Settings) -> Result<Self> {
        static CALLS: AtomicUsize = AtomicUsize::new(0);
        let mut placement = Placement::from_env()?.unwrap_or_else(|| Placement::new(0, 1, ""));
        placement.job += &format!(" {}", CALLS.fetch_add(1, Ordering::Relaxed));
        Self::join(&placement, settings)
    }

    /// Joins a job of processes, and returns when all have.
    pub fn join(placement: &Placement, settings: &Settings) -> Result<Self> {
        start::process(placement, settings, None)
    }

    /// Joins a job whose ranks all have the same id. Rank 0 must be on the host that made it, and opens a port there.
    pub fn join_by_id(id: &JobId, rank: usize, size: usize, settings: &Settings) -> Result<Self> {
        start::process(&Placement::new(rank, size, ""), settings, Some(id.invitation(rank == 0)?))
    }

    /// Joins a job whose ranks, on any hosts, share a key-value store.
    pub fn join_through(store: &dyn Store, rank: usize, size: usize, settings: &Settings) -> Result<Self> {
        start::through(store, rank, size, settings)
    }

    /// Makes a job whose ranks are threads: one communicator for each, in rank order.
    pub fn threads(size: usize, settings: &Settings) -> Result<Vec<Self>> {
        start::threads(size, settings)
    }

    /// Runs `rank` on `size` threads, with the settings in the environment, and returns what each
    /// returned or the first error. A rank's panic is passed on once all have ended.
    pub fn run_threads<R: Send>(size: usize, rank: impl Fn(&Self) -> Result<R> + Sync) -> Result<Vec<R>> {
        let rank = |comm: Self| rank(&comm).map_err(|error| comm.group().fail(error));
        std::thread::scope(|scope| {
            let start = |comm| std::thread::Builder::new().spawn_scoped(scope, move || rank(comm));
            let threads: Vec<_> =
                Self::threads(size, &Settings::from_env()?)?.into_iter().map(start).collect();
            let outcomes: Vec<_> = (threads.into_iter())
                .map(|thread| {
                    let outcome = thread.map_err(Error::system("start a thread"))?.join();
                    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                })
                .collect();
            outcomes.into_iter().collect()
        })
    }

    /// Divides the ranks into groups, one for each `color`. Ranks are numbered in the order of
    /// their `key`, then of their old rank. A group fails or survives on its own.
    ///
    /// ```
    /// # use tutti_ccl::{Communicator, Op};
    /// # Communicator::run_threads(6, |comm| {
    /// let row = comm.split(comm.rank() / 3, comm.rank())?;
    /// assert_eq!((row.rank(), row.size()), (comm.rank() % 3, 3));
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn split(&self, color: usize, key: usize) -> Result<Self> {
        let (group, team) = (self.group(), self.group().team.as_ref());
        let inbox = team.map_or(0, |_| Node::new_inbox());
        let wishes = self.exchange(Form::Split, [color as u64, key as u64, inbox.into()])?;
        let mut ranks: Vec<_> = (0..self.size()).filter(|&rank| wishes[rank][0] == color as u64).collect();
        ranks.sort_by_key(|&rank| wishes[rank][1]);
        let rank = ranks.iter().position(|&rank| rank == self.rank()).expect("a rank has its own color");

        let member =
            |(rank, &old): (usize, &usize)| Some(Member { rank, ..group.members[group.seat_of(old)?] });
        let members: Vec<_> = ranks.iter().enumerate().filter_map(member).collect();
        let team = team.filter(|_| members.len() < ranks.len()).map(|team| {
            let ranks: Arc<[_]> =
                ranks.iter().map(|&old| (team.job_rank(old) as u32, wishes[old][2] as u32)).collect();
            Team::new(team.node.clone(), u64::from(ranks[0].0) << 32 | u64::from(ranks[0].1), ranks)
        });
        let first = ranks[members[0].rank];
        Ok(Self::new(self.form_group(rank, members, first, team, group.abilities())?))
    }
}

/// # Asking and steering
impl Communicator {
    /// This rank's number, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.group().rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> usize {
        self.group().size()
    }

    /// This rank's number among those that share memory with it, from 0.
    pub fn local_rank(&self) -> usize {
        self.group().seat
    }

    /// The number of ranks that share memory with this one, with itself.
    pub fn local_size(&self) -> usize {
        self.group().members.len()
    }

    /// The settings in force.
    pub fn settings(&self) -> &Settings {
        &self.group().settings
    }

    /// Whether all ranks are threads of this process.
    pub fn is_one_process(&self) -> bool {
        self.group().one_process && self.group().team.is_none()
    }

    /// Which ranks share a host.
    pub fn hosts(&self) -> Arc<Hosts> {
        self.group()
            .team
            .as_ref()
            .map_or_else(|| Arc::new(Hosts::new(vec![(); self.size()])), |team| team.hosts.clone())
    }

    /// The transport between the hosts, or shared memory if there is one, and why it was chosen.
    pub fn transport(&self) -> (TransportKind, &str) {
        let chosen = self.group().team.as_ref().map(Team::transport);
        chosen.map_or((TransportKind::Shm, "all ranks are on one host"), |(kind, reason)| (*kind, reason))
    }

    /// Whether the ranks of this host can, and may, read each other's ordinary memory in place.
    pub fn has_single_copy(&self) -> bool {
        self.group().abilities().single_copy
    }

    /// A zeroed buffer that peers can use without a copy, in this communicator and all that share
    /// its origin. Only this rank takes part. It costs system calls, so keep it for many calls.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<SharedBuffer<T>> {
        self.group().birthplace.check()?;
        SharedBuffer::zeroed(&self.group().heap, len)
    }

    /// Runs later calls of one kind with this algorithm, or with the cost model's choice if `None`.
    /// All ranks must choose alike.
    pub fn use_algorithm(&self, kind: Kind, algorithm: impl Into<Option<Algorithm>>) -> Result<()> {
        let algorithm = algorithm.into();
        if let Some(algorithm) = algorithm.filter(|algorithm| !algorithm.supports(kind)) {
            return Err(tutti_schedule::Error::Unsupported { algorithm, kind }.into());
        }
        self.choose(kind, algorithm.map(|algorithm| Source::BuiltIn(algorithm.into())))
    }

    /// Runs later calls of the schedule's kind with that schedule, until
    /// [`use_algorithm`](Self::use_algorithm) says otherwise. All ranks must pass the same one.
    ///
    /// ```
    /// # use tutti_ccl::schedule::{Collective, Schedule};
    /// # use tutti_ccl::{Algorithm, Communicator, Kind, Op};
    /// # let text = Algorithm::Ring.generate(Collective::new(Kind::Allreduce, 3).unwrap()).unwrap().to_json();
    /// # Communicator::run_threads(3, |comm| {
    /// comm.use_schedule(Schedule::from_json(&text)?.verify()?)?;
    /// comm.allreduce(&mut [1.0, 2.0], Op::Sum)?;
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn use_schedule(&self, schedule: impl Into<Arc<Verified>>) -> Result<()> {
        let schedule = schedule.into();
        let collective = schedule.collective;
        if collective.ranks() != self.size() {
            return Err(Error::Invalid(format!(
                "the schedule is for {collective}, but there are {}",
                self.size()
            )));
        }
        // A custom collective that happens to be a built-in one has that kind.
        [collective.kind(), Kind::Custom]
            .into_iter()
            .try_for_each(|kind| self.choose(kind, Some(Source::Custom(schedule.clone()))))
    }

    /// How the last collective call was run.
    pub fn last_route(&self) -> Option<Route> {
        self.with_engine(|engine| Ok(engine.last_route())).ok()?
    }

    /// The number of collective calls so far, by which errors name a call.
    pub fn calls_made(&self) -> u64 {
        self.with_engine(|engine| Ok(engine.sequence())).unwrap_or_default()
    }

    /// Returns the communicator's error, if any of its ranks has failed.
    pub fn check(&self) -> Result<()> {
        self.group().check(u64::MAX)
    }

    /// A handle by which any thread can fail this communicator.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(Arc::downgrade(&self.mailbox))
    }
}

impl Communicator {
    pub(crate) fn new(group: Group) -> Self {
        let mailbox = Mailbox::new(group);
        let engine = RefCell::new(Some(Box::new(Engine::new(mailbox.clone()))));
        Self {
            mailbox,
            engine,
            background: OnceCell::new(),
            count_table: RefCell::default(),
            owns_rank: true,
        }
    }

    /// Makes a new group's shared memory. All ranks call this, and on each host the first member,
    /// whose rank here is `first`, reserves it.
    pub(crate) fn form_group(
        &self,
        rank: usize,
        members: Vec<Member>,
        first: usize,
        team: Option<Team>,
        abilities: Abilities,
    ) -> Result<Group> {
        let Group { heap, settings, .. } = self.group();
        let fail = |error| self.group().fail(error);
        let reserved = if self.rank() == first {
            heap.memory.reserve(Layout::bytes(members.len())).map_err(fail)?
        } else {
            Extent::default()
        };
        let [offset, len] = self.exchange(Form::Split, [reserved.offset, reserved.len as u64])?[first];
        let group = Group::join(
            heap.clone(),
            Extent { offset, len: len as usize },
            rank,
            members,
            team,
            settings.clone(),
        )
        .map_err(fail)?;
        group.learn(abilities);
        // Otherwise a rank that could not join would leave the others waiting in the new group.
        self.exchange(Form::Split, [0])?;
        Ok(group)
    }

    /// Ends start-up.
    pub(crate) fn begin(&self) -> Result<()> {
        self.with_engine(|engine| {
            engine.restart_count();
            Ok(())
        })
    }

    pub(crate) fn choose(&self, kind: Kind, source: Option<Source>) -> Result<()> {
        self.with_engine(|engine| {
            engine.steer(kind, |selector| selector.choose(kind, source));
            Ok(())
        })
    }

    #[inline]
    pub(crate) fn group(&self) -> &Group {
        &self.mailbox.group
    }

    /// Waits for the non-blocking calls before this one, which keeps all calls in order.
    #[inline]
    pub(crate) fn with_engine<R>(&self, work: impl FnOnce(&mut Engine) -> Result<R>) -> Result<R> {
        let mut engine = self.engine.borrow_mut();
        let engine = match &mut *engine {
            Some(engine) => engine,
            away => away.insert(self.reclaim_engine()?),
        };
        work(engine)
    }

    /// Fails the group over a wrong argument. If the call were only skipped, the peers would pair
    /// theirs with this rank's next one.
    #[cold]
    pub(crate) fn refuse(&self, problem: String) -> Error {
        self.group().fail(self.with_engine(|_| Ok(Error::Invalid(problem))).unwrap_or_else(|error| error))
    }

    /// Runs a call that leaves its input alone.
    #[inline]
    pub(crate) fn run_into<T: Element>(
        &self,
        call: Call,
        counts: Counts,
        input: &[T],
        output: &mut [T],
    ) -> Result<()> {
        let buffers = Buffers {
            input: input.as_ptr().cast_mut().cast(),
            output: output.as_mut_ptr().cast(),
            lengths: (input.len(), output.len()),
            in_place: false,
            shelf: std::ptr::null_mut(),
        };
        // SAFETY: both are borrowed for the call, so they are valid and apart. Inputs are only read.
        self.with_engine(|engine| unsafe { engine.run(&call, counts, &buffers) }.map_err(|error| *error))
    }

    /// Runs a call whose smaller buffer is this rank's block of the larger, and returns the output.
    #[inline]
    fn run_in_place<'a, T: Element>(
        &self,
        call: Call,
        counts: Counts,
        data: &'a mut [T],
    ) -> Result<&'a mut [T]> {
        let ranges = tutti_schedule::Collective::rooted(call.kind, self.size(), call.root)
            .map(|collective| counts.in_place_ranges(collective, self.rank()));
        let [input, output] = ranges.map_err(|error| self.refuse(error.to_string()))?;
        let needed = input.end.max(output.end);
        if data.len() != needed {
            return Err(self.refuse(format!(
                "{call} needs a buffer of {needed} elements on this rank, not {}",
                data.len()
            )));
        }
        let start = data.as_mut_ptr();
        let buffers = Buffers {
            input: start.wrapping_add(input.start).cast(),
            output: start.wrapping_add(output.start).cast(),
            lengths: (input.len(), output.len()),
            in_place: true,
            shelf: std::ptr::null_mut(),
        };
        // SAFETY: both ranges lie in `data`, which is borrowed for the call, as the collective aliases them.
        self.with_engine(|engine| unsafe { engine.run(&call, counts, &buffers) }.map_err(|error| *error))?;
        Ok(&mut data[output])
    }

    /// An allgather for the library's own use.
    pub(crate) fn exchange<const N: usize>(&self, form: Form, words: [u64; N]) -> Result<Vec<[u64; N]>> {
        let mut all = vec![[0; N]; self.size()];
        let call = Call { form, ..Call::new(Kind::Allgather, DType::U64, N) };
        self.run_into(call, Counts::Even(N), &words, all.as_flattened_mut())?;
        Ok(all)
    }
}

impl Drop for Communicator {
    /// Never waits. Non-blocking calls that are still under way fail, here and on the peers.
    fn drop(&mut self) {
        if self.group().birthplace.is_here() {
            let collectives = self.background.get().is_some_and(|background| background.close());
            match self.owns_rank.then(|| self.mailbox.close() | collectives) {
                Some(true) => _ = self.group().fail(Error::PeerLeft { rank: self.rank() }),
                // A finished request may keep the group alive for long.
                Some(false) => self.group().leave(),
                None => {}
            }
        }
    }
}

impl std::fmt::Debug for Communicator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Communicator").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
