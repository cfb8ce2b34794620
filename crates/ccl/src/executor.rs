//! The host executor: runs a program over shared memory, one frame a segment.

use std::sync::atomic::Ordering;

use strum::VariantArray;
use tutti_kernels::{Reducer, Span, Stores, prefetch, prefetch_for_write};
use tutti_schedule::plan::{Area, Instruction, Operand, Pass, Program};

use crate::Result;
use crate::protocol::frames::{Cursor, Header, Signature};
use crate::select::Reach;
use crate::shm::{Group, Loan, Mailbox, PeerMappings, Visitor, read_process_memory};

/// The caller's buffers.
pub(crate) struct Buffers {
    pub input: *mut u8,
    pub output: *mut u8,
    /// Elements in the input and in the output.
    pub lengths: (usize, usize),
    pub in_place: bool,
}

pub(crate) struct Job<'a> {
    pub program: &'a Program,
    pub reducer: &'a Reducer,
    pub stores: Stores,
    pub reach: Reach,
    /// Whether an [`Offer`] follows the header.
    pub negotiated: bool,
    /// Whether the rank may finish without having seen its peers' calls.
    pub only_sends: bool,
}

/// What a rank tells its peers, after the header of a large call's first frame.
#[derive(Clone, Copy)]
#[repr(C)]
struct Offer {
    reach: u32,
    in_place: u32,
    /// The input and the output.
    loans: [Loan; 2],
}

/// The header's two cache lines also hold an offer, or the whole stage of a tiny call.
const HEADER_LINES: usize = 128;
const _: () = assert!(size_of::<Header>() + size_of::<Offer>() <= HEADER_LINES);

pub(crate) struct Executor {
    cursor: Cursor,
    call: (u64, Signature),
    /// Each rank's input and output: addresses in this process or, with [`Reach::Kernel`], in theirs.
    buffers: Vec<[*mut u8; 2]>,
    /// Whether this rank's buffers are lent, and it may be using those of others.
    visiting: bool,
    mappings: PeerMappings,
    spans: Vec<Span>,
    /// Where the kernel puts what is to be summed.
    landing: Vec<u8>,
    knobs: [usize; 4],
}

// SAFETY: the pointers are only used during a call, which sets them first.
unsafe impl Send for Executor {}

impl Executor {
    pub fn new(group: &Group) -> Self {
        Self {
            cursor: Cursor::new(group.rank, group.size()),
            call: Default::default(),
            buffers: vec![[std::ptr::null_mut(); 2]; group.size()],
            visiting: false,
            mappings: PeerMappings::default(),
            spans: Vec::new(),
            landing: Vec::new(),
            knobs: [
                crate::tune("T_LAND", 256 << 10),
                crate::tune("T_PRE", 128),
                crate::tune("T_OWN", 0),
                crate::tune("T_X", 0),
            ],
        }
    }

    #[inline]
    pub fn next_frame(&self) -> u64 {
        self.cursor.frame() + 1
    }

    /// Opens the first frame of a call.
    #[inline]
    pub fn open(&mut self, sequence: u64, signature: Signature) {
        self.call = (sequence, signature);
        self.cursor.open(sequence, signature);
    }

    /// Agrees with the peers on how to reach each other's buffers, and on whether any is in place.
    /// A rank that can only stage knows the outcome, and goes ahead without waiting.
    pub fn negotiate(
        &mut self,
        mailbox: &Mailbox,
        own: &Buffers,
        kernel_copy_pays: bool,
    ) -> Result<(Reach, bool)> {
        let group = &mailbox.group;
        let frame = self.cursor.frame();
        let offer_of =
            |rank| group.layout.slot(rank, frame).wrapping_add(size_of::<Header>()).cast::<Offer>();
        let loans = group.loans([own.input, own.output]);
        let shared = |index: usize, len: usize| len == 0 || loans[index].position != 0;
        let single_copy = group.abilities().single_copy;
        let mut reach =
            if shared(0, own.lengths.0) && shared(1, own.lengths.1) || single_copy && group.one_process {
                Reach::Direct
            } else if single_copy && kernel_copy_pays {
                Reach::Kernel
            } else {
                Reach::Staged
            };
        // SAFETY: the frame is open and not yet signalled, so its slot is this rank's to write.
        unsafe {
            offer_of(group.rank).write(Offer { reach: reach as u32, in_place: own.in_place.into(), loans })
        };
        if reach == Reach::Staged {
            return Ok((reach, true));
        }

        self.visiting = true;
        group.status(group.rank).visits[Visitor::Collective as usize].begin();
        self.cursor.signal(mailbox, 0);
        self.cursor.meet_all(mailbox, |rank| prefetch(offer_of(rank).cast::<u8>().wrapping_add(64)))?;
        // SAFETY: every rank has signalled the same call, and wrote its offer before that.
        let offer = |rank| unsafe { &*offer_of(rank) };
        let mut in_place = false;
        for rank in 0..group.size() {
            reach = reach.min(Reach::VARIANTS[offer(rank).reach as usize]);
            in_place |= offer(rank).in_place != 0;
        }
        if reach == Reach::Staged {
            self.end_visit(group);
            return Ok((reach, true));
        }
        if !group.layout.notice().alarm.admits(frame) {
            group.check(frame)?;
        }
        self.mappings.trim();
        for rank in (0..group.size()).filter(|&rank| rank != group.rank) {
            for (address, loan) in self.buffers[rank].iter_mut().zip(&offer(rank).loans) {
                *address = match reach == Reach::Kernel || group.one_process {
                    true => std::ptr::with_exposed_provenance_mut(loan.address),
                    false => self.mappings.address(group.memory(), loan)?,
                };
            }
        }
        Ok((reach, in_place))
    }

    /// Says whether there was a visit to end.
    #[inline]
    pub fn end_visit(&mut self, group: &Group) -> bool {
        if self.visiting {
            group.status(group.rank).visits[Visitor::Collective as usize].end();
        }
        std::mem::take(&mut self.visiting)
    }

    /// Runs all segments, the first in the frame that is open.
    ///
    /// # Safety
    /// The program must be this rank's for the open call and the negotiated reach, bound to the
    /// lengths of `own`. Those buffers must be valid and left alone during the call.
    #[inline]
    pub unsafe fn run(&mut self, mailbox: &Mailbox, job: &Job, own: &Buffers) -> Result<()> {
        let (group, program) = (&mailbox.group, job.program);
        self.buffers[group.rank] = [own.input, own.output];
        let inline = !job.negotiated && size_of::<Header>() + program.stage_bytes <= HEADER_LINES;
        let stage_offset = if inline { size_of::<Header>() } else { HEADER_LINES };
        let used = stage_offset + program.stage_bytes;
        let watched = if used <= self.knobs[1] { used } else { 0 };

        for segment in 0..program.segments {
            if segment > 0 {
                self.cursor.open(self.call.0, self.call.1);
            }
            let frame = self.cursor.frame();
            for instruction in &program.instructions {
                match instruction {
                    Instruction::Signal(mark) => self.cursor.signal(mailbox, *mark),
                    Instruction::Wait(range) => {
                        let goals = program.milestones[range.clone()]
                            .iter()
                            .map(|goal| (goal.rank as usize, goal.mark));
                        // Fetching the data along with its flag saves a trip between cores.
                        self.cursor.wait(mailbox, goals, |rank| {
                            let slot = group.layout.slot(rank, frame);
                            (64..watched).step_by(64).for_each(|line| prefetch(slot.wrapping_add(line)));
                        })?;
                    }
                    // SAFETY: the waits before a pass make its operands this rank's to use.
                    Instruction::Pass(pass) => unsafe { self.pass(group, job, pass, segment, stage_offset)? },
                }
            }
            if segment == 0 && !job.only_sends {
                self.cursor.meet_all(mailbox, |_| ())?;
            }
            self.cursor.close(mailbox)?;
            if self.visiting && !group.layout.notice().alarm.admits(frame) {
                group.check(frame)?;
            }
            group.status(group.rank).finished.store(frame, Ordering::Release);
            if self.knobs[2] > 0 {
                let next = group.layout.slot(group.rank, frame + 1);
                (self.knobs[3]..used.min(self.knobs[2]))
                    .step_by(64)
                    .for_each(|line| prefetch_for_write(next.wrapping_add(line)));
            }
        }
        self.end_visit(group);
        Ok(())
    }

    #[inline]
    unsafe fn pass(
        &mut self,
        group: &Group,
        job: &Job,
        pass: &Pass,
        segment: usize,
        stage_offset: usize,
    ) -> Result<()> {
        let done = segment * job.program.segment_len;
        if done >= pass.count {
            return Ok(());
        }
        let count = job.program.segment_len.min(pass.count - done);
        let operands = &job.program.operands[pass.operands.clone()];
        let (frame, buffers) = (self.cursor.frame(), &self.buffers);
        self.spans.clear();
        self.spans.extend(operands.iter().map(|&Operand { offset, rank, area, partial }| {
            let base = match area {
                Area::Stage => group.layout.slot(rank as usize, frame).wrapping_add(stage_offset),
                _ => buffers[rank as usize][area as usize].wrapping_add(done * job.reducer.width(false)),
            };
            Span { start: base.wrapping_add(offset), partial }
        }));
        let (sources, targets) = operands.split_at(pass.sources);
        // A stage is read again at once, so it belongs in the cache.
        let stores =
            if targets.iter().any(|target| target.area == Area::Stage) { Stores::Cached } else { job.stores };
        // SAFETY: binding keeps every operand within its area, and lowering keeps targets apart from sources.
        unsafe {
            if job.reach == Reach::Kernel && sources.iter().any(|source| is_foreign(source, group)) {
                return self.pass_through_kernel(group, job.reducer, pass, sources, count, stores);
            }
            let (sources, targets) = self.spans.split_at(pass.sources);
            job.reducer.fold(sources, targets, count, pass.contributions, stores);
        }
        Ok(())
    }

    /// A pass with sources in other processes. A copy lands in its target; a sum goes piece by piece
    /// through memory that stays in the cache.
    unsafe fn pass_through_kernel(
        &mut self,
        group: &Group,
        reducer: &Reducer,
        pass: &Pass,
        sources: &[Operand],
        count: usize,
        stores: Stores,
    ) -> Result<()> {
        let element = reducer.width(false);
        let read = |source: &Operand, from: Span, to: *mut u8, count: usize| {
            let rank = source.rank as usize;
            // SAFETY: both callers pass memory of this process with room for `count` elements.
            unsafe { read_process_memory(group.members[rank].pid, from.start.addr(), to, count * element) }
                .map_err(|error| group.explain_failed_read(rank, error))
        };
        if let ([source], &[from, to]) = (sources, &self.spans[..]) {
            return read(source, from, to.start, count);
        }

        let foreign = sources.iter().filter(|source| is_foreign(source, group)).count();
        let piece_bytes = (self.knobs[0] / foreign).max(4096) / 64 * 64;
        self.landing.resize(self.landing.len().max(piece_bytes * foreign + 64), 0);
        let landing = self.landing.as_mut_ptr();
        let landing = landing.wrapping_add(landing.align_offset(64));
        let operands = self.spans.len();
        for at in (0..count).step_by(piece_bytes / element) {
            let len = (piece_bytes / element).min(count - at);
            let mut free = landing;
            self.spans.truncate(operands);
            for index in 0..operands {
                let mut span = reducer.advance(self.spans[index], at);
                if let Some(source) = sources.get(index).filter(|source| is_foreign(source, group)) {
                    read(source, span, free, len)?;
                    (span.start, free) = (free, free.wrapping_add(piece_bytes));
                }
                self.spans.push(span);
            }
            let (sources, targets) = self.spans[operands..].split_at(pass.sources);
            // SAFETY: each span now has `len` elements in this process.
            unsafe { reducer.fold(sources, targets, len, pass.contributions, stores) };
        }
        Ok(())
    }
}

fn is_foreign(operand: &Operand, group: &Group) -> bool {
    operand.area != Area::Stage && operand.rank as usize != group.rank
}
