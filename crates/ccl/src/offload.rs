//! For executors on other kinds of memory, such as `tutti-cuda`'s. They move the data themselves, and
//! leave it to a [`Communicator`] to compare the ranks' calls, to keep the caller's choices, and to spread failures.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use tutti_schedule::cost::Model;
use tutti_schedule::plan::Counts;
use tutti_schedule::{Collective, Kind, Verified};

pub use crate::call::Call;
use crate::call::Form;
use crate::messages::Mailbox;
use crate::net::Team;
use crate::protocol::frames::Signature;
pub use crate::raw::Located;
pub use crate::select::Source;
use crate::select::Task;
use crate::shm::{Extent, Heap, Mapping};
use crate::{Communicator, DType, Element, Error, LateRanks, Op, RawBuffers, RawCall, Result};

/// The words that a rank brings to a meeting.
pub const NOTE_WORDS: usize = 4;

/// A rank's signature of its call, then its note.
pub type Attendance = [u64; 2 + NOTE_WORDS];

/// A communicator, as another executor sees it.
#[derive(Clone, Copy)]
pub struct Offload<'a>(pub &'a Communicator);

/// What the caller has chosen for one kind of collective.
#[derive(Clone)]
pub struct Choice {
    /// The algorithm or schedule, if any.
    pub source: Option<Source>,
    /// How an allreduce treats late ranks.
    pub late_ranks: LateRanks,
    /// A hash of both.
    pub digest: u64,
}

impl Offload<'_> {
    /// The collective of a call.
    #[inline(always)]
    pub fn collective(self, kind: Kind, root: usize) -> Result<Collective> {
        let custom = match kind {
            Kind::Custom => self.0.with_engine(|engine| Ok(engine.selector().custom(kind)))?,
            _ => None,
        };
        Ok(custom.map_or_else(|| Collective::rooted(kind, self.0.size(), root), Ok)?)
    }

    /// Checks a call and its buffers. An error here has not failed the communicator yet.
    #[inline(always)]
    pub fn examine(self, call: RawCall, buffers: RawBuffers) -> Result<(Call, Collective, Located)> {
        let RawCall { kind, dtype, op, root, counts } = call;
        let collective = self.collective(kind, root)?;
        let op = if kind.combines() { op } else { Op::Sum };
        let call = Call { op, root: collective.root(), ..Call::with_counts(kind, dtype, counts) };
        Ok((call, collective, buffers.locate(&call, collective, counts, self.0.rank())?))
    }

    /// The caller's choice for a call.
    pub fn choice(self, call: &Call) -> Result<Choice> {
        self.0.with_engine(|engine| {
            let selector = engine.selector();
            let (source, late_ranks) = (selector.chosen_for(call).cloned(), selector.late_ranks().clone());
            Ok(Choice { source, late_ranks, digest: selector.digest(call) })
        })
    }

    /// Makes another communicator's choice for a call this one's too.
    pub fn adopt(self, call: &Call, choice: &Choice) -> Result<()> {
        if self.choice(call)?.digest != choice.digest {
            self.0.choose(call.kind, choice.source.clone())?;
            self.0.expect_late(choice.late_ranks.clone())?;
        }
        Ok(())
    }

    /// The algorithm that a model predicts to be fastest among this communicator's hosts.
    pub fn fastest(
        self,
        call: &Call,
        collective: Collective,
        counts: Counts,
        model: &Model,
    ) -> Result<Source> {
        let block_bytes = counts.largest().saturating_mul(call.dtype.size());
        let task = Task { group: self.0.group(), call, collective, block_bytes };
        self.0.with_engine(|engine| Ok(engine.selector().predict(task, model)?.0))
    }

    /// The whole schedule, which is kept for the next time.
    pub fn schedule(self, collective: Collective, source: &Source) -> Result<Arc<Verified>> {
        self.0.with_engine(|engine| engine.selector().schedule(collective, source))
    }

    /// The counts of an `alltoallv` by block id, once senders and receivers agree on them.
    pub fn agree_on_counts(self, send: &[usize], recv: &[usize]) -> Result<Vec<usize>> {
        Ok(self.0.agree_on_counts::<u8>(send, recv)?.1.clone())
    }

    /// A rank's entry for a [`meet`](Self::meet). `digest` is whatever else the ranks must agree on.
    pub fn attendance(call: &Call, counts: Counts, digest: u64, note: [u64; NOTE_WORDS]) -> Attendance {
        let signature = call.signature(match counts {
            Counts::Even(_) => digest,
            Counts::Uneven(counts) => digest ^ BuildHasherDefault::<DefaultHasher>::new().hash_one(counts),
        });
        bytemuck::cast([[signature as u64, (signature >> 64) as u64], [note[0], note[1]], [note[2], note[3]]])
    }

    /// Gives every rank the entries of all, and fails unless they are for the same call. `sequence` numbers it in that error.
    pub fn meet(self, sequence: u64, own: &Attendance, all: &mut [Attendance]) -> Result<()> {
        self.meet_as(Form::Offloaded, sequence, own, all)
    }

    /// Fails unless all ranks make this call, which the caller then runs as messages.
    pub fn compare(self, RawCall { kind, dtype, root, counts, .. }: RawCall) -> Result<()> {
        let own = Self::attendance(
            &Call { root, ..Call::with_counts(kind, dtype, counts) },
            counts,
            0,
            Default::default(),
        );
        self.meet_as(Form::AsMessages, self.0.calls_made() + 1, &own, &mut vec![own; self.0.size()])
    }

    fn meet_as(self, form: Form, sequence: u64, own: &Attendance, all: &mut [Attendance]) -> Result<()> {
        let call = Call { form, ..Call::new(Kind::Allgather, DType::U64, own.len()) };
        self.0.run_into(call, Counts::Even(call.count), own, all.as_flattened_mut())?;
        let side = |rank: usize| (rank, Signature::from(all[rank][0]) | Signature::from(all[rank][1]) << 64);
        match all.iter().position(|other| other[..2] != all[0][..2]) {
            Some(other) => Err(self.fail(Call::mismatch(sequence, [side(0), side(other)]))),
            None => Ok(()),
        }
    }

    /// A barrier that the caller's choices do not touch.
    pub fn barrier(self) -> Result<()> {
        let call = Call { form: Form::Offloaded, ..Call::new(Kind::Barrier, DType::U8, 0) };
        self.0.run_into::<u8>(call, Counts::Even(0), &[], &mut [])
    }

    /// An allgather of plain data, for setting up.
    pub fn gather<T: bytemuck::Pod>(self, own: &T) -> Result<Vec<T>> {
        let call = Call { form: Form::StartUp, ..Call::new(Kind::Allgather, DType::U8, size_of::<T>()) };
        let mut all = vec![T::zeroed(); self.0.size()];
        self.0.run_into::<u8>(
            call,
            Counts::Even(call.count),
            bytemuck::bytes_of(own),
            bytemuck::cast_slice_mut(&mut all),
        )?;
        Ok(all)
    }

    /// Runs a call on host memory.
    pub fn run<T: Element>(self, call: &Call, counts: Counts, input: &[T], output: &mut [T]) -> Result<()> {
        let call = Call { op: call.op, root: call.root, ..Call::with_counts(call.kind, T::DTYPE, counts) };
        self.0.run_into(call, counts, input, output)
    }

    /// Fails the communicator on all ranks, and returns the first error that any has met.
    pub fn fail(self, error: Error) -> Error {
        self.0.group().fail(error)
    }

    /// Refuses where the transport allows no calls from another thread.
    pub fn check_threads(self) -> Result<()> {
        self.0.group().check_threads()
    }

    /// A handle for a thread that watches over work under way.
    pub fn monitor(self) -> Monitor {
        Monitor(Arc::downgrade(&self.0.mailbox))
    }

    /// Zeroed memory for this rank alone or, in a collective call on one host, for all.
    pub fn words(self, len: usize, for_all: bool) -> Result<SharedWords> {
        let heap = self.0.group().heap.clone();
        let is_maker = !for_all || self.0.rank() == 0;
        let mut extent =
            if is_maker { heap.memory.reserve(size_of::<u64>() * (len + 1))? } else { Extent::default() };
        if for_all {
            let [offset, len] = self.gather(&[extent.offset, extent.len as u64])?[0];
            extent = Extent { offset, len: len as usize };
        }
        let mapping = heap.memory.map(extent)?;
        mapping.populate();
        Ok(SharedWords { heap, mapping, len, users: if for_all { self.0.size() as u64 } else { 1 } })
    }
}

/// Sees a communicator's failures from any thread, and does not keep it alive.
#[derive(Clone)]
pub struct Monitor(Weak<Mailbox>);

impl Monitor {
    /// Whether any rank has failed.
    pub fn has_failed(&self) -> bool {
        self.0.upgrade().is_some_and(|mailbox| mailbox.group.has_failed_by(u64::MAX))
    }

    /// Fails the communicator on all ranks.
    pub fn fail(&self, error: Error) {
        self.0.upgrade().map(|mailbox| mailbox.group.fail(error));
    }

    /// The ranks whose process is known to have ended, each with whether it had dropped its communicator.
    pub fn ended(&self) -> Vec<(usize, bool)> {
        let Some(mailbox) = self.0.upgrade() else { return Vec::new() };
        let group = &mailbox.group;
        let here = (0..group.members.len()).filter(|&seat| seat != group.seat && group.has_ended(seat));
        let losses =
            here.filter_map(|seat| group.loss_of(seat)).chain(group.team.as_ref().and_then(Team::death));
        losses
            .filter_map(|loss| match loss {
                Error::PeerDied { rank } => Some((rank, false)),
                Error::PeerLeft { rank } => Some((rank, true)),
                _ => None,
            })
            .collect()
    }
}

/// Words in whole pages of their own, at an address of this rank's own.
pub struct SharedWords {
    heap: Arc<Heap>,
    mapping: Mapping,
    len: usize,
    users: u64,
}

impl SharedWords {
    /// One more word counts the users that have gone.
    fn with_counter(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned and that long, and all who share it use it atomically.
        unsafe { std::slice::from_raw_parts(self.mapping.start().cast(), self.len + 1) }
    }
}

impl std::ops::Deref for SharedWords {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        &self.with_counter()[..self.len]
    }
}

impl Drop for SharedWords {
    fn drop(&mut self) {
        if self.with_counter()[self.len].fetch_add(1, Ordering::AcqRel) + 1 == self.users {
            self.heap.memory.release(self.mapping.extent);
        }
    }
}
