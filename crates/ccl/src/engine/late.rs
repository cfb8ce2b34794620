//! An allreduce that uses the wait for late ranks.
//!
//! The ranks that are there agree on who is not, and run the early half of a schedule for those on a
//! run of the buffer. They repeat that until all have come. Then all run the late halves, and the
//! ordinary algorithm on what is left. So an arrival at any moment wastes at most a part of one run.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tutti_schedule::plan::Counts;

use super::Engine;
use crate::Result;
use crate::call::{Buffers, Call};

use crate::relay::{Itinerary, NamedRelay};
use crate::select::{self, LatePlans, Task, Watch};
use crate::shm::Script;

impl Engine {
    /// # Safety
    /// As for [`Self::run`]. The call must have been begun.
    #[inline(never)]
    pub(super) unsafe fn run_around_late_ranks(
        &mut self,
        index: usize,
        call: &Call,
        watch: &Watch,
        whole: &Buffers,
    ) -> Result<()> {
        let (mailbox, ready) = (self.mailbox.clone(), &self.ready[index]);
        let task = Task {
            group: &mailbox.group,
            call,
            collective: ready.collective,
            block_bytes: ready.block_bytes,
        };
        let grace = select::grace(task.group, ready.last_duration);
        self.frames.iter_mut().for_each(|frames| frames.announce(&mailbox));
        self.runs.clear();
        // SAFETY: the caller's promise.
        unsafe { self.run_early_halves(task, watch, grace, whole) }?;
        if let Some(frames) = &mut self.frames {
            self.relayer.courier.note_last_arrival(task.group);
            frames.meet(&mailbox)?;
        }

        let (began, element) = (Instant::now(), call.dtype.size());
        let first = self.runs.begun.first().map(|run| run.plans.clone());
        // SAFETY: the caller's promise covers each part, and a shelf is as its early half left it.
        unsafe {
            while let Some(run) = self.runs.begun.pop() {
                let part = self.runs.buffers(&run, whole, element);
                self.run_part(task, Some(&run.plans), &part)?;
            }
            match self.runs.covered {
                0 => {
                    self.frames.iter_mut().for_each(|frames| frames.open_next());
                    self.run_ordinary(index, call, Counts::Even(call.count), whole)?;
                }
                covered if covered < call.count => {
                    self.run_part(task, None, &whole.part(covered..call.count, element))?
                }
                _ => {}
            }
        }
        self.last.late = first;
        self.ready[index].last_duration = began.elapsed();
        self.relayer.courier.note_speed(task.block_bytes, began.elapsed());
        Ok(())
    }

    unsafe fn run_early_halves(
        &mut self,
        task: Task,
        watch: &Watch,
        grace: Duration,
        whole: &Buffers,
    ) -> Result<()> {
        let (mailbox, count) = (self.mailbox.clone(), task.call.count);
        let (reducer, electorate) = (self.ready[self.last.index].reducer, watch.electorate());
        if let Some(electorate) = electorate {
            self.poll.open(&mut self.relayer.courier, &mailbox, electorate)?;
        }
        while self.runs.covered < count {
            let (missing, wanted) = match electorate {
                None => (0, count),
                Some(electorate) => {
                    match self.poll.missing(&mut self.relayer.courier, &mailbox, &electorate.hosts, grace)? {
                        0 => break,
                        missing => (missing, select::run_len(task, self.runs.covered)),
                    }
                }
            };
            let plans = self.selector.late_plans(task, watch, missing)?;
            let Some(run) = self.runs.next(plans, &reducer, wanted, count) else { break };
            if let Some(early) = &run.plans.early {
                let part = self.runs.buffers(&run, whole, reducer.width(false));
                // SAFETY: the caller's promise, and the shelf is memory that nothing else uses now.
                unsafe { self.relay_part(early.clone(), &part) }?;
            }
            self.runs.begun.push(run);
        }
        electorate.map_or(Ok(()), |electorate| {
            self.poll.close(&mut self.relayer.courier, &mailbox, &electorate.hosts)
        })
    }

    /// Runs a late half, or else the call's ordinary algorithm, on a part of the buffers.
    unsafe fn run_part(&mut self, task: Task, late: Option<&LatePlans>, part: &Buffers) -> Result<()> {
        let (reducer, counts) = (self.ready[self.last.index].reducer, Counts::Even(part.lengths.0));
        let Some(frames) = &mut self.frames else {
            let plan = match late {
                Some(late) => late.relay(task.group),
                None => self.selector.relay(task, &reducer)?,
            };
            // SAFETY: the caller's promise.
            return unsafe { self.relay_part(plan, part) };
        };
        frames.open_next();
        // If the owners read a late rank's input themselves, that rank has no more to do than the others.
        let (reach, in_place) = frames.negotiate(&self.mailbox, &task, counts, part, late.is_some())?;
        (self.last.reach, self.last.in_place) = (reach, in_place);
        let plan = match late {
            Some(late) => late.plan(task, reach, in_place),
            None => self.selector.plan(task, reach, in_place)?,
        };
        let script = Script::new(task.group, plan, counts, reducer, (reach, true), self.spare.0.take())?;
        let script = self
            .spare
            .0
            .insert(Script { stores: select::stores_for(2 * task.block_bytes, task.group.size()), ..script });
        // SAFETY: the script is bound to the part's lengths, and the rest is the caller's promise.
        unsafe { frames.run(&self.mailbox, script, part) }
    }

    unsafe fn relay_part(&mut self, plan: Arc<NamedRelay>, part: &Buffers) -> Result<()> {
        let (reducer, counts) = (self.ready[self.last.index].reducer, Counts::Even(part.lengths.0));
        let itinerary = Itinerary::new(
            (&self.mailbox.group, &self.relayer.courier),
            plan,
            counts,
            reducer,
            self.spare.1.take(),
        );
        // SAFETY: the itinerary is bound to the part's lengths, and the rest is the caller's promise.
        unsafe { self.relayer.run(&self.mailbox, self.spare.1.insert(itinerary), part) }
    }
}
