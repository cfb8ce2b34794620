//! The executor for one host: runs a program over shared memory, one frame a segment.

use std::sync::atomic::Ordering;

use strum::VariantArray;
use tutti_kernels::{OneWayWriter, Reducer, Span, Stores, copy, prefetch, prefetch_for_write};
use tutti_schedule::plan::{Area, Counts, Instruction, Operand, Pass};

use super::script::{INLINE_BYTES, LINE, Script};
use super::{Loan, PeerMappings, Visitor, read_process_memory};
use crate::call::Buffers;
use crate::group::Group;
use crate::messages::Mailbox;
use crate::protocol::frames::{Cursor, Header, Signature};
use crate::select::{Reach, Task, kernel_copy_pays};
use crate::{Error, Result, SingleCopy};

/// What a rank tells its peers, after the header of a large call's first frame.
#[derive(Clone, Copy)]
#[repr(C)]
struct Offer {
    reach: u32,
    in_place: u32,
    /// The input and the output.
    loans: [Loan; 2],
    lengths: (usize, usize),
}

const _: () = assert!(size_of::<Offer>() <= INLINE_BYTES);

/// Enough for few system calls, and little enough for the cache.
const LANDING_BYTES: usize = 256 << 10;

pub(crate) struct Executor {
    cursor: Cursor,
    /// Where each rank's areas start, by [`Area`]. With [`Reach::Kernel`], peers' buffers are addresses in their processes.
    areas: Vec<[*mut u8; 6]>,
    /// See [`Script::drafted`].
    draft: [u8; INLINE_BYTES],
    /// What this rank has offered, while its buffers are lent and it may be using those of others.
    visiting: Option<Reach>,
    stage_writer: OneWayWriter,
    mappings: PeerMappings,
    spans: Vec<Span>,
    /// Where the kernel puts what is to be summed.
    landing: Vec<u8>,
}

// SAFETY: the pointers are only used during a call, which sets them first.
unsafe impl Send for Executor {}

impl Executor {
    pub fn new(group: &Group) -> Self {
        Self {
            cursor: Cursor::new(group.rank, group.size()),
            areas: (0..group.size())
                .map(|peer| {
                    let unset = std::ptr::null_mut();
                    [
                        unset,
                        unset,
                        unset,
                        group.layout.lane(group.rank, peer),
                        group.layout.lane(peer, group.rank),
                        unset,
                    ]
                })
                .collect(),
            draft: [0; INLINE_BYTES],
            visiting: None,
            stage_writer: OneWayWriter::default(),
            mappings: PeerMappings::default(),
            spans: Vec::new(),
            landing: Vec::new(),
        }
    }

    /// Opens the first frame of a call.
    #[inline]
    pub fn open(&mut self, sequence: u64, signature: Signature) {
        self.cursor.open(sequence, signature);
    }

    pub fn open_next(&mut self) {
        self.cursor.open_next();
    }

    /// Shows the open frame, which will carry no data, to the peers.
    pub fn announce(&mut self, mailbox: &Mailbox) {
        self.cursor.signal(mailbox, 0);
    }

    /// Ends the frame that was announced, once all have come to it.
    pub fn meet(&mut self, mailbox: &Mailbox) -> Result<()> {
        self.cursor.meet_all(mailbox, |_| ())?;
        self.cursor.close(mailbox)?;
        mailbox.group.status(mailbox.group.rank).finished.store(self.cursor.frame(), Ordering::Release);
        Ok(())
    }

    /// Agrees with the peers on how to reach each other's buffers, and on whether any is in place.
    /// A rank that can only stage knows the outcome, and goes ahead without waiting.
    pub fn negotiate(
        &mut self,
        mailbox: &Mailbox,
        task: &Task,
        counts: Counts,
        own: &Buffers,
        prefers_kernel: bool,
    ) -> Result<(Reach, bool)> {
        let (group, frame) = (&mailbox.group, self.cursor.frame());
        let offer_of =
            |rank| group.layout.slot(rank, frame).wrapping_add(size_of::<Header>()).cast::<Offer>();
        let (loans, own_pages) =
            group.heap.lend(own.input, own.output, own.lengths.1 * task.call.dtype.size());
        let shared = |index: usize, len: usize| len == 0 || loans[index].position != 0;
        let single_copy = group.abilities().single_copy;
        let through_kernel = || {
            prefers_kernel
                || group.settings.single_copy == SingleCopy::Always
                || kernel_copy_pays(task.collective, task.block_bytes, [own.input.addr(), own.output.addr()])
        };
        let mut reach = match shared(0, own.lengths.0) && shared(1, own.lengths.1) {
            shared if group.one_process && (shared || single_copy) => Reach::Direct,
            // After a failure, only whole pages can be taken away from a frozen writer.
            true if own_pages => Reach::Direct,
            true => Reach::Readable,
            false if single_copy && through_kernel() => Reach::Kernel,
            false => Reach::Staged,
        };
        // SAFETY: the frame is open and not yet signalled, so its slot is this rank's to write.
        unsafe {
            offer_of(group.rank).write(Offer {
                reach: reach as u32,
                in_place: own.in_place.into(),
                loans,
                lengths: own.lengths,
            })
        };
        if reach == Reach::Staged {
            return Ok((reach, true));
        }

        self.visiting = Some(reach);
        group.status(group.rank).visits[Visitor::Collective as usize].begin();
        self.cursor.signal(mailbox, 0);
        self.cursor.meet_all(mailbox, |rank| prefetch(offer_of(rank).cast::<u8>().wrapping_add(64)))?;
        // SAFETY: every rank has signalled the same call, and wrote its offer before that.
        let offer = |rank| unsafe { &*offer_of(rank) };
        let mut in_place = false;
        for rank in 0..group.size() {
            reach = reach.min(Reach::VARIANTS[offer(rank).reach as usize]);
            in_place |= offer(rank).in_place != 0;
            // The signature leaves uneven counts to a hash, which is not enough where memory is at stake.
            if matches!(counts, Counts::Uneven(_))
                && offer(rank).lengths != counts.buffer_lengths(task.collective, rank)
            {
                return Err(Error::Invalid(format!("rank {rank} has other counts")));
            }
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
            for (address, loan) in self.areas[rank].iter_mut().zip(&offer(rank).loans) {
                *address = match reach == Reach::Kernel || group.one_process {
                    true => std::ptr::with_exposed_provenance_mut(loan.address),
                    false => self.mappings.address(&group.heap.memory, loan)?,
                };
            }
        }
        Ok((reach, in_place))
    }

    /// If there was a visit to end, returns what this rank had offered.
    #[inline]
    pub fn end_visit(&mut self, group: &Group) -> Option<Reach> {
        if self.visiting.is_some() {
            group.status(group.rank).visits[Visitor::Collective as usize].end();
        }
        self.visiting.take()
    }

    /// Runs all segments, the first in the frame that is open.
    ///
    /// # Safety
    /// The script must be this rank's for the open call and the negotiated reach, bound to the
    /// lengths of `own`. Those buffers must be valid and left alone during the call.
    #[inline]
    pub unsafe fn run(&mut self, mailbox: &Mailbox, script: &Script, own: &Buffers) -> Result<()> {
        let (group, me) = (&mailbox.group, mailbox.group.rank);
        (self.areas[me][Area::Input as usize], self.areas[me][Area::Output as usize]) =
            (own.input, own.output);
        self.areas[me][Area::Shelf as usize] = own.shelf;
        for segment in 0..script.program.segments {
            if segment > 0 {
                self.cursor.open_next();
            }
            // SAFETY: the caller's promise.
            unsafe { self.run_segment(mailbox, script, segment * script.program.segment_len) }?;
            for &partner in &script.plan.plan.partners {
                self.areas[partner as usize].swap(Area::LaneTo as usize, Area::LaneFrom as usize);
            }
            if segment == 0 && !script.only_sends {
                self.cursor.meet_all(mailbox, |_| ())?;
            }
            self.cursor.close(mailbox)?;
            let frame = self.cursor.frame();
            if self.visiting.is_some() && !group.layout.notice().alarm.admits(frame) {
                group.check(frame)?;
            }
            let next = group.layout.slot(me, frame + 1);
            (0..script.claim).for_each(|line| prefetch_for_write(next.wrapping_add(line * LINE)));
            group.status(me).finished.store(frame, Ordering::Release);
        }
        self.end_visit(group);
        Ok(())
    }

    /// Runs the instructions once, `done` elements into every pass.
    #[inline(always)]
    unsafe fn run_segment(&mut self, mailbox: &Mailbox, script: &Script, done: usize) -> Result<()> {
        let (group, program, frame) = (&mailbox.group, &script.program, self.cursor.frame());
        let (me, layout) = (group.rank, &group.layout);
        if program.stage_bytes > 0 {
            for (rank, areas) in self.areas.iter_mut().enumerate() {
                areas[Area::Stage as usize] = layout.slot(rank, frame).wrapping_add(script.stage_offset);
            }
        }
        if script.drafted {
            self.areas[me][Area::Stage as usize] = self.draft.as_mut_ptr();
        }

        let mut hints = script.hints.iter();
        for instruction in &program.instructions {
            match instruction {
                Instruction::Signal(mark) => {
                    if script.drafted {
                        let stage = layout.slot(me, frame).wrapping_add(script.stage_offset);
                        const IN_FIRST_LINE: usize = LINE - size_of::<Header>();
                        // SAFETY: the slot is this rank's to write until the frame's only signal.
                        unsafe {
                            if program.stage_bytes > IN_FIRST_LINE {
                                stage.copy_from_nonoverlapping(self.draft.as_ptr(), INLINE_BYTES);
                            } else {
                                stage.copy_from_nonoverlapping(self.draft.as_ptr(), IN_FIRST_LINE);
                            }
                        }
                    }
                    self.cursor.signal(mailbox, *mark);
                }
                Instruction::Wait(range) => {
                    let goals =
                        program.milestones[range.clone()].iter().map(|goal| (goal.rank as usize, goal.mark));
                    let first_lines =
                        hints.next().map_or(&[][..], |range| &script.first_lines[range.clone()]);
                    let areas = &self.areas;
                    let fetch = || {
                        first_lines.iter().for_each(|line| {
                            prefetch(areas[line.rank as usize][line.area as usize].wrapping_add(line.offset))
                        })
                    };
                    // Two ranks mostly write at the same time, so a little data is worth asking for before
                    // its flag. Among more, someone is always late, and would lose the lines to this.
                    if self.areas.len() == 2 && first_lines.len() <= 16 {
                        fetch();
                    }
                    // Fetching the data along with its flag saves a trip between cores.
                    self.cursor.wait(mailbox, goals, |rank| {
                        if script.spills_into_second_line {
                            prefetch(layout.slot(rank, frame).wrapping_add(LINE));
                        }
                    })?;
                    fetch();
                }
                // SAFETY: the waits before a pass make its operands this rank's to use.
                Instruction::Pass(pass) => unsafe { self.pass(group, script, pass, done)? },
            }
        }
        Ok(())
    }

    /// Does a segment of a pass, `done` elements into it.
    #[inline(always)]
    unsafe fn pass(&mut self, group: &Group, script: &Script, pass: &Pass, done: usize) -> Result<()> {
        if done >= pass.count {
            return Ok(());
        }
        let count = script.program.segment_len.min(pass.count - done);
        let operands = &script.program.operands[pass.operands.clone()];
        let skipped = done * script.reducer.width(false);
        let span = |&Operand { offset, rank, area, partial }: &Operand| {
            let start = self.areas[rank as usize][area as usize].wrapping_add(offset);
            match area {
                Area::Input | Area::Output => Span::new(start.wrapping_add(skipped)),
                Area::Shelf => script.reducer.advance(Span { partial, ..Span::new(start) }, done),
                _ => Span { partial, ..Span::new(start) },
            }
        };
        // A stage or lane is read again at once, so it belongs in the cache.
        let target = |target: &Operand| Span {
            stores: if target.area.is_buffer() { script.stores } else { Stores::Cached },
            ..span(target)
        };
        let (sources, targets) = operands.split_at(pass.sources);
        let through_kernel =
            script.reach == Reach::Kernel && sources.iter().any(|source| is_foreign(source, group));
        // SAFETY: binding keeps every operand within its area, and lowering keeps targets apart from sources.
        unsafe {
            if let [source, only] = operands
                && !(through_kernel || source.partial)
            {
                let (from, to, bytes) =
                    (span(source).start, target(only), count * script.reducer.width(false));
                if only.area == Area::Stage {
                    self.stage_writer.copy(from, to.start, bytes)
                } else {
                    copy(from, to.start, bytes, to.stores)
                }
                return Ok(());
            }
            self.spans.clear();
            self.spans.extend(sources.iter().map(span));
            self.spans.extend(targets.iter().map(target));
            if through_kernel {
                return self.pass_through_kernel(group, &script.reducer, pass, sources, count);
            }
            let (sources, targets) = self.spans.split_at(pass.sources);
            fold(&script.reducer, pass, sources, targets, count);
        }
        Ok(())
    }

    /// A pass with sources in other processes. A copy lands in its target; a sum goes piece by piece
    /// through memory that stays in the cache.
    #[inline(never)]
    unsafe fn pass_through_kernel(
        &mut self,
        group: &Group,
        reducer: &Reducer,
        pass: &Pass,
        sources: &[Operand],
        count: usize,
    ) -> Result<()> {
        let element = reducer.width(false);
        let read = |source: &Operand, from: Span, to: *mut u8, count: usize| {
            let rank = source.rank as usize;
            // SAFETY: both callers pass memory of this process with room for `count` elements.
            unsafe { read_process_memory(group.members[rank].pid, from.start.addr(), to, count * element) }
                .map_err(|error| group.explain(rank, error))
        };
        if let ([source], &[from, to]) = (sources, &self.spans[..]) {
            return read(source, from, to.start, count);
        }

        let foreign = sources.iter().filter(|source| is_foreign(source, group)).count();
        let piece_bytes = (LANDING_BYTES / foreign).max(4096) / 64 * 64;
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
            unsafe { fold(reducer, pass, sources, targets, len) };
        }
        Ok(())
    }
}

/// # Safety
/// As for [`Reducer::fold`].
#[inline(always)]
unsafe fn fold(reducer: &Reducer, pass: &Pass, sources: &[Span], targets: &[Span], count: usize) {
    // SAFETY: the caller's promise, and a chain has three sources or more.
    unsafe {
        match pass.chained {
            false => reducer.fold(sources, targets, count, pass.contributions),
            true => reducer.fold_chain(sources, targets, count, pass.contributions),
        }
    }
}

fn is_foreign(operand: &Operand, group: &Group) -> bool {
    operand.area.is_buffer() && operand.rank as usize != group.rank
}
