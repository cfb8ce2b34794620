//! The transport for ranks whose GPUs can address each other's memory.
//!
//! The ranks meet on the host, where they compare their calls and learn each other's addresses. Then one
//! rank of each GPU launches the executor for all of that GPU's ranks.

mod ballot;
mod late;
mod lowering;
mod memory;
mod seating;
mod tie;

pub use memory::Registration;
pub(crate) use memory::Shared;
pub(crate) use seating::{Place, Seating};

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};

use bytemuck::{Pod, Zeroable};
use cudarc::driver::CudaStream;
use rustc_hash::FxBuildHasher;
use tutti_ccl::offload::{Attendance, Offload, Source};
use tutti_ccl::schedule::plan::{Area, Counts};
use tutti_ccl::{Algorithm, Kind};

use crate::board::{Board, PinnedWords};
use crate::driver::{Allocation, Scratch};
use crate::job::{Job, Ran};
use crate::kernel::{self, Areas, Function, Functions, Scope, Variant, Venue};
use crate::{MAX_PEERS, Result, window};
use lowering::{Lowerer, Mode, Work};
use tie::Ties;

/// Up to this size, packets beat two waits between GPUs.
const SMALL_BYTES: usize = 32 << 10;
/// For an input, and as much for an output. Each slice costs a turn of the GPU for every process.
const WINDOW_BYTES: usize = 16 << 20;
/// The same in pinned memory, for small calls. Most copies there need no turn.
const HOST_WINDOW_BYTES: usize = 1 << 20;

pub(crate) fn random() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

/// What a rank tells the others of its call.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Note {
    buffers: [u64; 2],
    /// Whether its stream is being captured. Only a rank that looks out for late ones tells.
    is_captured: u64,
    /// A hash of its live registrations, and in the lowest bit whether it is in place.
    holdings: u64,
}

impl Note {
    fn of(attendance: &Attendance) -> &Self {
        bytemuck::from_bytes(bytemuck::cast_slice(&attendance[2..]))
    }
}

/// Parts of a call that one launch runs.
struct Part<'a> {
    work: Work<'a>,
    areas: Areas,
    scope: Scope,
}

pub(crate) struct Peers {
    ties: Ties,
    venue: Venue,
    /// Each rank's arena, followed by its windows.
    arenas: Shared,
    /// Each rank's two, where processes share a GPU.
    host_windows: Option<PinnedWords>,
    /// Whether ranks of different launches may use each other's buffers.
    allows_direct: bool,
    registered: Vec<(u64, Weak<Shared>)>,
    /// Those of `registered` that the call under way may use.
    in_use: Vec<Arc<Shared>>,
    registrations: u64,
    functions: Functions,
    lowerer: Lowerer,
    shelves: Option<Scratch>,
    /// The calls that have looked out for late ranks.
    polls: u32,
}

impl Peers {
    /// A collective call on one host.
    pub fn new(
        comm: Offload,
        stream: &Arc<CudaStream>,
        seating: Seating,
        allows_direct: bool,
    ) -> Result<Self> {
        let (context, ranks) = (stream.context(), comm.0.size());
        let windows = if seating.mixes_contexts { 2 * WINDOW_BYTES } else { 0 };
        let arena = Arc::new(Allocation::new(stream, kernel::arena_bytes(ranks, seating.blocks) + windows)?);
        let arenas = Shared::new(comm, context, &seating, arena.address, Some(&arena))?;
        let host_words = ranks * 2 * HOST_WINDOW_BYTES / size_of::<u64>();
        let host_windows =
            seating.mixes_contexts.then(|| PinnedWords::new(comm, context, host_words, true)).transpose()?;
        let board = Board::new(comm, context, true)?;
        Ok(Self {
            venue: Venue {
                board: board.address(),
                patience: comm.0.settings().timeout,
                ranks,
                blocks: seating.blocks,
            },
            ties: Ties::new(stream.clone(), board, seating, comm.0.rank())?,
            arenas,
            host_windows,
            allows_direct,
            registered: Vec::new(),
            in_use: Vec::new(),
            registrations: 0,
            functions: Functions::default(),
            lowerer: Lowerer::new(stream.clone()),
            shelves: None,
            polls: 0,
        })
    }

    pub fn board(&self) -> &Arc<Board> {
        &self.ties.board
    }

    pub fn mates(&self) -> &[usize] {
        &self.ties.seating.mates
    }

    /// A collective call.
    pub fn register(
        &mut self,
        comm: Offload,
        address: u64,
        own: Option<&Arc<Allocation>>,
    ) -> Result<Arc<Shared>> {
        let shared =
            Arc::new(Shared::new(comm, self.ties.stream.context(), &self.ties.seating, address, own)?);
        self.registrations += 1;
        self.registered.push((self.registrations, Arc::downgrade(&shared)));
        Ok(shared)
    }

    /// # Safety
    /// The job's buffers must be valid until the stream has passed the call.
    pub unsafe fn run(&mut self, job: &Job) -> Result<Ran> {
        let mut holdings = 0;
        self.registered.retain(|(id, shared)| {
            let Some(shared) = shared.upgrade() else { return false };
            holdings = FxBuildHasher.hash_one((holdings, id));
            self.in_use.push(shared);
            true
        });
        let note =
            Note { buffers: job.buffers, is_captured: 0, holdings: holdings << 1 | u64::from(job.in_place) };
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.meet_and_launch(job, &job.attendance(bytemuck::cast(note))) };
        self.in_use.clear();
        outcome.inspect_err(|error| {
            job.comm.fail(error.for_peers(job.rank()));
            tie::outwait_launchers();
        })
    }

    unsafe fn meet_and_launch(&mut self, job: &Job, own: &Attendance) -> Result<Ran> {
        let variant = Variant::of(job.call);
        let function = self.functions.get(self.ties.stream.context(), variant)?;
        // SAFETY: the caller's promise.
        let ahead = unsafe { self.work_ahead(job, function, own) }?;
        let all = &mut [Attendance::default(); MAX_PEERS][..self.venue.ranks];
        job.meet(own, all)?;

        let in_place = all.iter().any(|rank| Note::of(rank).holdings & 1 == 1);
        let (seating, lent) = (&self.ties.seating, self.locate(job, all, 0..all.len()));
        let (one_launch, is_small) = (seating.is_one_launch(), job.bytes() <= SMALL_BYTES);
        let is_windowed = lent.is_none() && seating.mixes_contexts;
        let is_direct = (lent.is_some() || is_windowed) && self.allows_direct && (one_launch || !is_small);
        let source = job.chosen().unwrap_or_else(|| {
            let two_shot = match job.call.kind {
                Kind::Allreduce => is_direct || !is_small,
                Kind::Broadcast | Kind::Reduce => !one_launch && !is_small && all.len() > 2,
                _ => false,
            };
            Source::BuiltIn(if two_shot { Algorithm::TwoShot } else { Algorithm::OneShot }.into())
        });
        let schedule = &job.comm.schedule(job.collective, &source)?;
        let mode = if is_direct { Mode::Direct } else { Mode::Staged { small: is_small } };
        let work = Work { schedule, mode, in_place, variant, counts: job.counts };
        let transfer = if is_windowed {
            "windowed"
        } else if is_direct {
            "zero-copy"
        } else {
            "staged"
        };

        // SAFETY: every rank has made the caller's promise, and the areas are theirs.
        unsafe {
            match (lent, ahead) {
                (Some(areas), Some(ahead)) => {
                    let rest = Part { work, areas, scope: Scope::ALL };
                    let launcher = ahead.launcher(self.mates());
                    self.launch(job, function, launcher, &self.late_parts(job, &ahead, rest))?;
                    return Ok(Ran { schedule: Some(ahead.schedule), transfer, in_halves: true });
                }
                _ if is_windowed => self.run_in_windows(job, function, work)?,
                _ => {
                    let areas = lent.unwrap_or_else(|| self.areas(|rank| Note::of(&all[rank]).buffers));
                    self.launch(job, function, self.mates()[0], &[Part { work, areas, scope: Scope::ALL }])?
                }
            }
        }
        Ok(Ran { schedule: Some(schedule.clone()), transfer, in_halves: false })
    }

    fn areas(&self, mut buffers: impl FnMut(usize) -> [u64; 2]) -> Areas {
        let mut areas = Areas::default();
        for (rank, area) in areas.iter_mut().enumerate().take(self.venue.ranks) {
            let [input, output] = buffers(rank);
            *area = [input, output, 0, self.arenas.base(rank)];
        }
        areas
    }

    /// The areas of some ranks, if each of them can address the buffers of all. They all get the same answer.
    fn locate(&self, job: &Job, all: &[Attendance], mut ranks: impl Iterator<Item = usize>) -> Option<Areas> {
        let mut areas = self.areas(|rank| Note::of(&all[rank]).buffers);
        let holdings = |rank: usize| Note::of(&all[rank]).holdings >> 1;
        let mut translate = |rank: usize| {
            let lengths: [usize; 2] = job.counts.buffer_lengths(job.collective, rank).into();
            for (address, len) in areas[rank].iter_mut().zip(lengths).filter(|&(_, len)| len > 0) {
                *address = self
                    .in_use
                    .iter()
                    .find_map(|shared| shared.translate(rank, *address, len * job.call.dtype.size()))?;
            }
            (holdings(rank) == holdings(job.rank())).then_some(())
        };
        (self.ties.seating.one_context || ranks.all(|rank| translate(rank).is_some())).then_some(areas)
    }

    unsafe fn run_in_windows(&mut self, job: &Job, function: Function, work: Work) -> Result<()> {
        let (stream, start) =
            (self.ties.stream.clone(), kernel::arena_bytes(self.venue.ranks, self.venue.blocks));
        let areas = self.areas(|rank| {
            match self.host_windows.as_ref().filter(|_| job.bytes() <= HOST_WINDOW_BYTES) {
                Some(windows) => {
                    [0, 1].map(|side| windows.address() + ((2 * rank + side) * HOST_WINDOW_BYTES) as u64)
                }
                None => [start, start + WINDOW_BYTES].map(|offset| self.arenas.base(rank) + offset as u64),
            }
        });
        let [input, output, ..] = areas[job.rank()];
        for slice in window::slices(job, WINDOW_BYTES)? {
            let part = Part {
                work: Work { counts: slice.counts.get(), in_place: false, ..work },
                areas,
                scope: Scope::ALL,
            };
            // SAFETY: the caller's promise, and a slice fits the windows, which no peer uses outside a launch.
            unsafe {
                slice.copy(job, &stream, Area::Input, input)?;
                self.launch(job, function, self.mates()[0], &[part])?;
                slice.copy(job, &stream, Area::Output, output)?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// All ranks must call this with the same parts, whose areas stay valid until their streams have passed them.
    unsafe fn launch(
        &mut self,
        job: &Job,
        function: Function,
        launcher: usize,
        parts: &[Part],
    ) -> Result<()> {
        let Self { ties, venue, lowerer, .. } = self;
        let seating = &ties.seating;
        ties.around(job.comm, launcher, |is_captured, is_gated| {
            for Part { work, areas, scope } in parts {
                let loaded = lowerer.load(*work, seating, is_captured)?;
                let loaded = loaded.as_ref().as_ref().expect("only an early half may have no image");
                let visits_peers = !seating.is_one_launch() && !matches!(work.mode, Mode::Staged { .. });
                let scope = Scope { heeds_alarm: is_gated || visits_peers, ..scope.clone() };
                let members = seating.mates.iter().map(|&rank| (rank, rank));
                // SAFETY: the caller's promise. An image is freed in the order of this stream, or with the handle.
                unsafe { loaded.launch((&ties.stream, function, venue), members, areas, &scope) }?;
            }
            Ok(())
        })
    }
}

/// Moves the ranks' inputs and outputs on by some bytes.
fn advance(mut areas: Areas, bytes: usize) -> Areas {
    areas.iter_mut().flat_map(|area| &mut area[..2]).for_each(|address| *address += bytes as u64);
    areas
}

fn even_count(job: &Job) -> usize {
    if let Counts::Even(count) = job.counts { count } else { 0 }
}
