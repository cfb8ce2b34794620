//! An allreduce that uses the wait for late ranks.
//!
//! The early ranks run the early half of a schedule on one *run* of the buffer after another, each when the
//! last has ended, until all ranks have called. Then one launch does the late half of all those runs,
//! and another the ordinary algorithm on the rest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tutti_ccl::offload::{Attendance, Source};
use tutti_ccl::schedule::plan::Counts;
use tutti_ccl::schedule::{Recipe, Verified};
use tutti_ccl::{Algorithm, Kind, LateRanks};

use super::ballot::Ballot;
use super::lowering::{Mode, Work};
use super::{Note, Part, Peers, advance, even_count};
use crate::board::Word;
use crate::driver::{self, Scratch};
use crate::job::Job;
use crate::kernel::{Areas, Function, Scope, Variant};
use crate::{MAX_PEERS, Result};

const RUNS: usize = 8;
/// The most that an early rank keeps.
const SHELF_BYTES: usize = 256 << 20;
/// How long the others wait before they take a rank for late.
const GRACE: Duration = Duration::from_micros(200);
/// After this the ranks only wait, in the meeting, which also finds those that make other calls.
const PATIENCE: Duration = Duration::from_secs(1);

/// How a call uses the wait.
struct Watch {
    source: Source,
    /// The late ranks, if the caller has named them. Otherwise, how many may be missing.
    known: Option<u16>,
    most_late: u32,
}

/// The work that is done without the late ranks.
pub(super) struct Ahead {
    pub schedule: Arc<Verified>,
    late: u16,
    run_len: usize,
    run_shelf_bytes: usize,
    most_runs: usize,
    runs: usize,
}

fn ranks_in(mask: u16) -> impl Iterator<Item = usize> + Clone {
    (0..MAX_PEERS).filter(move |rank| mask >> rank & 1 == 1)
}

impl Watch {
    fn of(job: &Job) -> Option<Self> {
        let (ranks, bytes) = (job.collective.ranks(), even_count(job) * job.call.dtype.size());
        if job.call.kind != Kind::Allreduce || bytes < 16 << 10 || ranks < 2 {
            return None;
        }
        let (mask, late_ranks) =
            (|late: &[usize]| late.iter().fold(0, |mask, rank| mask | 1 << rank), &job.choice.late_ranks);
        let (source, most_late) = match &job.choice.source {
            None if ranks >= 4 && bytes >= 16 << 20 && *late_ranks != LateRanks::Ignore => {
                (Source::BuiltIn(Algorithm::TwoHop.into()), ranks / 4)
            }
            Some(source @ Source::BuiltIn(Recipe { algorithm, .. })) if algorithm.expects_late_ranks() => {
                (source.clone(), if *algorithm == Algorithm::TwoHop { (ranks - 1) / 2 } else { 1 })
            }
            Some(source @ Source::Custom(schedule)) => {
                return Some(Self {
                    source: source.clone(),
                    known: Some(mask(&schedule.late.as_ref()?.ranks)),
                    most_late: 0,
                });
            }
            _ => return None,
        };
        let known = match late_ranks {
            LateRanks::Known(late) if late.len() > most_late && job.choice.source.is_none() => return None,
            LateRanks::Known(late) => Some(mask(late)),
            LateRanks::Ignore => Some(mask(&[ranks - 1])),
            LateRanks::Detect => None,
        };
        Some(Self { source, known, most_late: most_late as u32 })
    }

    /// The runs for these late ranks, with none done yet.
    fn ahead(&self, job: &Job, late: u16) -> Result<Ahead> {
        let source = match &self.source {
            Source::BuiltIn(recipe) => {
                Source::BuiltIn(recipe.clone().with_late(&ranks_in(late).collect::<Vec<_>>()))
            }
            custom => custom.clone(),
        };
        let (schedule, count) = (job.comm.schedule(job.collective, &source)?, even_count(job));
        // Chunks of whole multiples of this keep every operand on a line of the GPU's cache.
        let (grain, chunks, width) =
            (256, schedule.chunks, schedule.shelf_width(Variant::of(job.call).widths()).max(1));
        let grains = (count / chunks).min(SHELF_BYTES / width) / grain;
        let most_runs = grains.min(RUNS);
        let chunk_len = grains.checked_div(most_runs).unwrap_or(0) * grain;
        Ok(Ahead {
            schedule,
            late,
            run_len: chunk_len * chunks,
            run_shelf_bytes: chunk_len * width,
            most_runs,
            runs: 0,
        })
    }
}

impl Ahead {
    fn early<'a>(&self, ranks: &'a [usize]) -> impl Iterator<Item = usize> + Clone + use<'a> {
        let late = self.late;
        ranks.iter().copied().filter(move |rank| late >> rank & 1 == 0)
    }

    /// The rank that launches both halves for its mates, and holds their shelves.
    pub fn launcher(&self, mates: &[usize]) -> usize {
        self.early(mates).next().unwrap_or(mates[0])
    }

    fn work(&self, job: &Job, mode: Mode, in_place: bool) -> Work<'_> {
        Work {
            schedule: &self.schedule,
            mode,
            in_place,
            variant: Variant::of(job.call),
            counts: Counts::Even(self.run_len),
        }
    }

    fn scope(&self, runs: usize) -> Scope {
        Scope { runs, run_len: self.run_len, run_shelf_bytes: self.run_shelf_bytes, ..Scope::ALL }
    }
}

impl Peers {
    /// Returns when the ranks have agreed on all early work, and this one has enqueued its share.
    ///
    /// # Safety
    /// The job's buffers must be valid until the stream has passed the call.
    pub(super) unsafe fn work_ahead(
        &mut self,
        job: &Job,
        function: Function,
        own: &Attendance,
    ) -> Result<Option<Ahead>> {
        let Some(watch) = Watch::of(job).filter(|_| self.allows_direct) else { return Ok(None) };
        self.polls = self.polls.wrapping_add(1);
        let (board, poll, began) = (self.ties.board.clone(), self.polls, Instant::now());
        let (me, all) = (job.rank(), &mut [Attendance::default(); MAX_PEERS][..self.venue.ranks]);
        let everyone = u16::MAX >> (MAX_PEERS - all.len());
        let note = Note { is_captured: job.is_captured()?.into(), ..*Note::of(own) };
        board.post(me, poll, &job.attendance(bytemuck::cast(note)));
        let mut ahead: Option<Ahead> = None;
        loop {
            job.comm.0.check()?;
            let (seen, waited) = (board.ballot(), began.elapsed());
            let posted = board.read_posts(poll, all);
            let is_overdue = waited > PATIENCE.min(self.venue.patience);
            if seen.poll != poll {
                let late = watch.known.unwrap_or(everyone & !posted);
                let is_alike =
                    |rank: usize| all[rank][..2] == own[..2] && Note::of(&all[rank]).is_captured == 0;
                let is_ripe = match watch.known {
                    Some(_) => posted | late == everyone,
                    None => {
                        waited > GRACE
                            && late.count_ones() <= watch.most_late
                            && driver::is_idle(&self.ties.stream)
                    }
                };
                let none = Ballot { poll, late: 0, runs: 0, closed: 1 };
                if late == 0 || is_overdue || !ranks_in(posted).all(is_alike) {
                    board.propose(seen, none);
                } else if is_ripe && late >> me & 1 == 0 {
                    let (most, is_known) =
                        (self.possible_runs(job, &watch.ahead(job, late)?, all)?, watch.known.is_some());
                    let runs = if is_known { most } else { most.min(1) } as u8;
                    board.propose(seen, Ballot { poll, late, runs, closed: u8::from(is_known || runs == 0) });
                }
            } else if seen.runs > 0 {
                let ahead = match &mut ahead {
                    Some(ahead) => ahead,
                    none => none.insert(watch.ahead(job, seen.late)?),
                };
                // SAFETY: the caller's promise, which every early rank has made for what it has posted.
                unsafe { self.run_early(job, function, ahead, seen.runs.into(), all) }?;
                if seen.closed != 0 {
                    break;
                } else if posted == everyone || is_overdue || ahead.runs == ahead.most_runs {
                    board.propose(seen, Ballot { closed: 1, ..seen });
                } else if seen.late.trailing_ones() as usize == me && driver::is_idle(&self.ties.stream) {
                    board.propose(seen, Ballot { runs: seen.runs + 1, ..seen });
                }
            } else {
                break;
            }
            if board.ballot() == seen {
                if waited < 20 * GRACE { std::thread::yield_now() } else { std::thread::sleep(GRACE / 4) }
            }
        }
        Ok(ahead)
    }

    fn early_areas(&self, job: &Job, ahead: &Ahead, all: &[Attendance]) -> Option<Areas> {
        self.locate(job, all, ranks_in(!ahead.late).take_while(|&rank| rank < all.len()))
    }

    /// For an early rank.
    fn possible_runs(&mut self, job: &Job, ahead: &Ahead, all: &[Attendance]) -> Result<usize> {
        let is_possible = ahead.most_runs > 0
            && self.early_areas(job, ahead, all).is_some()
            && self
                .lowerer
                .load(ahead.work(job, Mode::EarlyHalf, false), &self.ties.seating, false)?
                .is_some();
        Ok(if is_possible { ahead.most_runs } else { 0 })
    }

    /// Adds the shelves of this launch's early ranks, from one run on.
    fn shelve(&self, mut areas: Areas, ahead: &Ahead, first_run: usize) -> Areas {
        for (index, rank) in ahead.early(self.mates()).enumerate() {
            let offset = (index * ahead.most_runs + first_run) * ahead.run_shelf_bytes;
            areas[rank][2] = self.shelves.as_ref().map_or(0, |shelves| shelves.address) + offset as u64;
        }
        areas
    }

    /// Enqueues this rank's share of the early halves up to run `runs`.
    unsafe fn run_early(
        &mut self,
        job: &Job,
        function: Function,
        ahead: &mut Ahead,
        runs: usize,
        all: &[Attendance],
    ) -> Result<()> {
        let (me, done) = (job.rank(), std::mem::replace(&mut ahead.runs, runs));
        let (launcher, poll) = (ahead.launcher(self.mates()), self.polls);
        if runs == done || ahead.late >> me & 1 == 1 {
            return Ok(());
        } else if me != launcher {
            let Self { ties, .. } = self;
            let must_tell = done == 0 && !ties.seating.share_context(launcher, me);
            return if must_tell {
                ties.board.enqueue(ties.stream.cu_stream(), [ties.board.write(me, Word::Early, poll)])
            } else {
                Ok(())
            };
        }
        let bytes = ahead.early(self.mates()).count() * ahead.most_runs * ahead.run_shelf_bytes;
        if self.shelves.as_ref().is_none_or(|shelves| shelves.bytes() < bytes) {
            self.shelves = None;
            self.shelves = Some(Scratch::new(&self.ties.stream, bytes)?);
        }
        let areas =
            self.early_areas(job, ahead, all).expect("the rank that proposed the runs found the buffers");
        let areas = self.shelve(advance(areas, done * ahead.run_len * job.call.dtype.size()), ahead, done);
        let loaded = self.lowerer.load(ahead.work(job, Mode::EarlyHalf, false), &self.ties.seating, false)?;
        let loaded = loaded.as_ref().as_ref().expect("the rank that proposed the runs made their image");

        let Self { ties, venue, .. } = &*self;
        let (board, mates) = (&ties.board, ahead.early(self.mates()));
        let near = mates.clone().filter(|&mate| ties.seating.share_context(me, mate));
        let far =
            ranks_in(!ahead.late).filter(|&rank| rank < all.len() && !near.clone().any(|mate| mate == rank));
        ties.between_events(job.comm, near.clone(), || {
            if done == 0 && far.clone().next().is_some() {
                let [before, after] = [1, 0].map(|value| [board.write(me, Word::Waiting, value)]);
                let told = near.clone().map(|rank| board.write(rank, Word::Early, poll));
                board.enqueue(
                    ties.stream.cu_stream(),
                    told.chain(before)
                        .chain(far.map(|rank| board.wait(rank, Word::Early, poll)))
                        .chain(after),
                )?;
            }
            // SAFETY: the caller's promise, and the shelves have room for all runs.
            unsafe {
                loaded.launch(
                    (&ties.stream, function, venue),
                    mates.map(|rank| (rank, rank)),
                    &areas,
                    &ahead.scope(runs - done),
                )
            }
        })
    }

    /// The late halves, and what `whole` has left to do after them.
    pub(super) fn late_parts<'a>(&self, job: &Job, ahead: &'a Ahead, whole: Part<'a>) -> Vec<Part<'a>> {
        let (Part { work, areas, scope }, covered) = (whole, ahead.runs * ahead.run_len);
        let late = Part {
            work: ahead.work(job, Mode::LateHalf, work.in_place),
            areas: self.shelve(areas, ahead, 0),
            scope: ahead.scope(ahead.runs),
        };
        let left = even_count(job) - covered;
        let rest = Part {
            work: Work { counts: Counts::Even(left), ..work },
            areas: advance(areas, covered * job.call.dtype.size()),
            scope,
        };
        [late].into_iter().chain((left > 0).then_some(rest)).collect()
    }
}
