//! The values of the batch that is under way: where each is, and what it makes ready.

use std::ops::Range;

use tutti_kernels::Span;
use tutti_schedule::plan::relay::Origin;

use super::itinerary::{Itinerary, MEMORY_BYTES};
use crate::call::Buffers;
use crate::{Error, Result};

/// What travels with a value.
#[derive(Default, Clone, Copy)]
pub(crate) struct Cargo {
    pub bytes: usize,
    /// How many ranks are summed in it, and the lowest of them.
    pub contributions: u32,
    pub lowest: u32,
}

impl Cargo {
    /// The signature leaves this to a hash, which is not enough where memory is at stake.
    pub fn check(&self, bytes: usize) -> Result<()> {
        if self.bytes == bytes {
            Ok(())
        } else {
            Err(Error::Invalid("the ranks disagree on the sizes of their blocks".into()))
        }
    }
}

#[derive(Default)]
struct Held {
    /// Where it is, once it is there or on its way.
    start: *mut u8,
    cargo: Cargo,
    ready: bool,
    /// Its memory, unless it is in one of the caller's buffers.
    memory: Vec<u8>,
    /// The operands that it lacks, and those that still have to read it.
    missing: usize,
    readers: usize,
    /// For an input of an in-place call, the result that waits to take its memory.
    displaced_by: Option<usize>,
}

#[derive(Clone, Copy)]
enum Work {
    Sum,
    /// Copies a value to the output or the shelf.
    Store,
}

#[derive(Default)]
pub(super) struct Values {
    /// By value, then lane.
    held: Vec<Held>,
    segments: Range<usize>,
    output: *mut u8,
    shelf: *mut u8,
    in_place: bool,
    /// The newest comes first, so that sums do not wait behind copies.
    work: Vec<(Work, usize, usize)>,
    /// Free memory, by the power of two of its size.
    spare: Vec<Vec<Vec<u8>>>,
    spare_bytes: usize,
    used_bytes: usize,
    operands: Vec<usize>,
    spans: Vec<Span>,
}

impl Values {
    pub fn begin(&mut self, plan: &Itinerary, own: &Buffers, rank: usize, segments: Range<usize>) {
        (self.segments, self.output, self.shelf, self.in_place) =
            (segments, own.output, own.shelf, own.in_place);
        self.held.clear();
        for value in &plan.relay().values {
            let missing = if let Origin::Sum(operands) = &value.origin { operands.len() } else { 0 };
            let readers = value.readers + usize::from(value.is_stored());
            self.held.extend(self.segments.clone().map(|_| Held { missing, readers, ..Held::default() }));
        }
        for (value, about) in plan.relay().values.iter().enumerate() {
            for lane in 0..self.lanes() {
                let range = &plan.ranges[value][0];
                let ((span, count), contributions, lowest) = match about.origin {
                    Origin::Input(_) => (self.in_buffer(plan, own.input, range, lane), 1, rank as u32),
                    Origin::Shelf(index) => {
                        let kept = &plan.relay().shelf.0[index];
                        (self.on_shelf(plan, index, range, lane), kept.contributions, kept.lowest)
                    }
                    _ => break,
                };
                let held = self.at(value, lane);
                (held.start, held.cargo) = (
                    span.start,
                    Cargo { bytes: count * plan.reducer.width(span.partial), contributions, lowest },
                );
                self.arrived(plan, value, lane);
            }
        }
    }

    pub fn lanes(&self) -> usize {
        self.segments.len()
    }

    pub fn is_full(&self) -> bool {
        self.used_bytes >= MEMORY_BYTES
    }

    pub fn has_work(&self) -> bool {
        !self.work.is_empty()
    }

    fn at(&mut self, value: usize, lane: usize) -> &mut Held {
        &mut self.held[value * self.segments.len() + lane]
    }

    /// A lane's segment of a chunk that begins at `start`, and its number of elements.
    fn segment(&self, plan: &Itinerary, start: Span, chunk_len: usize, lane: usize) -> (Span, usize) {
        let skipped = ((self.segments.start + lane) * plan.segment_len).min(chunk_len);
        (plan.reducer.advance(start, skipped), plan.segment_len.min(chunk_len - skipped))
    }

    fn in_buffer(
        &self,
        plan: &Itinerary,
        buffer: *mut u8,
        chunk: &Range<usize>,
        lane: usize,
    ) -> (Span, usize) {
        self.segment(plan, plan.reducer.advance(Span::new(buffer), chunk.start), chunk.len(), lane)
    }

    fn on_shelf(&self, plan: &Itinerary, index: usize, chunk: &Range<usize>, lane: usize) -> (Span, usize) {
        let shelf = &plan.relay().shelf;
        let offset =
            shelf.before(index, [false, true].map(|partial| plan.reducer.width(partial))) * plan.longest;
        let partial = plan.is_partial(shelf.0[index].contributions);
        self.segment(plan, Span { partial, ..Span::new(self.shelf.wrapping_add(offset)) }, chunk.len(), lane)
    }

    /// Where a value ends, if it is stored.
    fn destination(&self, plan: &Itinerary, value: usize, lane: usize) -> Option<(Span, usize)> {
        let (about, range) = (&plan.relay().values[value], &plan.ranges[value][1]);
        let in_output = about.output.map(|_| self.in_buffer(plan, self.output, range, lane));
        in_output.or_else(|| Some(self.on_shelf(plan, about.kept?, range, lane)))
    }

    pub fn get(&mut self, value: usize, lane: usize) -> Option<(*const u8, Cargo)> {
        let held = self.at(value, lane);
        held.ready.then_some((held.start.cast_const(), held.cargo))
    }

    /// The input whose memory a result takes, while more than `allowed` readers need it.
    fn input_in_the_way(
        &mut self,
        plan: &Itinerary,
        result: usize,
        lane: usize,
        allowed: impl Fn(usize) -> usize,
    ) -> Option<usize> {
        let input = plan.relay().values[result].alias.filter(|_| self.in_place)?;
        (self.at(input, lane).readers > allowed(input)).then_some(input)
    }

    /// Finds a place for a value that is about to be received or summed: its destination if it can go straight there.
    pub fn expect(&mut self, plan: &Itinerary, value: usize, lane: usize, cargo: Cargo) -> Result<*mut u8> {
        let (about, partial) = (&plan.relay().values[value], plan.is_partial(cargo.contributions));
        let width = plan.reducer.width(partial);
        let destination = self.destination(plan, value, lane);
        cargo.check(
            destination.map_or((cargo.bytes / width).min(plan.segment_len), |(_, count)| count) * width,
        )?;
        // A sum may overwrite an input that only it still reads.
        let own_reads =
            |input| usize::from(matches!(&about.origin, Origin::Sum(operands) if operands.contains(&input)));
        let direct = destination.filter(|(span, _)| {
            span.partial == partial && self.input_in_the_way(plan, value, lane, own_reads).is_none()
        });
        let mut memory = if direct.is_some() { Vec::new() } else { self.allocate(cargo.bytes) };
        let start = direct.map_or(memory.as_mut_ptr(), |(span, _)| span.start);
        let held = self.at(value, lane);
        (held.start, held.cargo, held.memory) = (start, cargo, memory);
        Ok(start)
    }

    /// Marks a value as there, and returns its bytes.
    pub fn arrived(&mut self, plan: &Itinerary, value: usize, lane: usize) -> usize {
        let about = &plan.relay().values[value];
        self.work.extend(about.is_stored().then_some((Work::Store, value, lane)));
        for &sum in &about.sums {
            let held = self.at(sum, lane);
            held.missing -= 1;
            if held.missing == 0 {
                self.work.push((Work::Sum, sum, lane));
            }
        }
        let held = self.at(value, lane);
        (held.ready, held.readers) = (true, held.readers + 1);
        let bytes = held.cargo.bytes;
        self.release(value, lane);
        bytes
    }

    /// One reader is done with a value.
    pub fn release(&mut self, value: usize, lane: usize) {
        let held = self.at(value, lane);
        held.readers -= 1;
        if held.readers == 0 {
            let (memory, displaced_by) = (std::mem::take(&mut held.memory), held.displaced_by);
            self.work.extend(displaced_by.map(|result| (Work::Store, result, lane)));
            self.recycle(memory);
        }
    }

    /// Sums and stores until about `budget` bytes are done, and says whether there was anything.
    ///
    /// # Safety
    /// The buffers given to [`Self::begin`] must still be valid.
    pub unsafe fn work(&mut self, plan: &Itinerary, budget: usize) -> Result<bool> {
        let (any, mut bytes) = (self.has_work(), 0);
        while bytes < budget
            && let Some((work, value, lane)) = self.work.pop()
        {
            // SAFETY: the caller's promise.
            bytes += unsafe {
                match work {
                    Work::Sum => self.sum(plan, value, lane)?,
                    Work::Store => self.store(plan, value, lane),
                }
            };
        }
        Ok(any)
    }

    /// A value as a span, and its number of elements.
    fn span(&mut self, plan: &Itinerary, value: usize, lane: usize) -> (Span, usize) {
        let Held { start, cargo, .. } = *self.at(value, lane);
        let partial = plan.is_partial(cargo.contributions);
        (Span { partial, ..Span::new(start) }, cargo.bytes / plan.reducer.width(partial))
    }

    unsafe fn sum(&mut self, plan: &Itinerary, value: usize, lane: usize) -> Result<usize> {
        let Origin::Sum(unordered) = &plan.relay().values[value].origin else { return Ok(0) };
        let mut operands = std::mem::take(&mut self.operands);
        operands.clone_from(unordered);
        operands.sort_unstable_by_key(|&operand| self.at(operand, lane).cargo.lowest);
        let (count, lowest) = (self.span(plan, operands[0], lane).1, self.at(operands[0], lane).cargo.lowest);
        let mut contributions = 0;
        self.spans.clear();
        for &operand in &operands {
            let ((span, _), cargo) = (self.span(plan, operand, lane), self.at(operand, lane).cargo);
            cargo.check(count * plan.reducer.width(span.partial))?;
            contributions += cargo.contributions;
            self.spans.push(span);
        }
        let bytes = count * plan.reducer.width(plan.is_partial(contributions));
        self.expect(plan, value, lane, Cargo { bytes, contributions, lowest })?;
        let (target, _) = self.span(plan, value, lane);
        // SAFETY: all spans hold `count` elements, and the target is new memory or exactly an operand's.
        unsafe { plan.reducer.fold(&self.spans, &[target], count, contributions) };
        operands.iter().for_each(|&operand| self.release(operand, lane));
        self.operands = operands;
        Ok(self.arrived(plan, value, lane))
    }

    unsafe fn store(&mut self, plan: &Itinerary, value: usize, lane: usize) -> usize {
        if let Some(input) = self.input_in_the_way(plan, value, lane, |_| 0) {
            self.at(input, lane).displaced_by = Some(value);
            return 0;
        }
        let Some((target, count)) = self.destination(plan, value, lane) else { return 0 };
        let ((source, _), Cargo { bytes, contributions, .. }) =
            (self.span(plan, value, lane), self.at(value, lane).cargo);
        // SAFETY: the value has the length of its destination, and is either there or apart from it.
        unsafe { plan.reducer.fold(&[source], &[target], count, contributions) };
        self.release(value, lane);
        if source.start == target.start { 0 } else { bytes }
    }

    fn allocate(&mut self, bytes: usize) -> Vec<u8> {
        let size = bytes.next_power_of_two();
        self.used_bytes += size;
        let reused = self.spare.get_mut(size.ilog2() as usize).and_then(Vec::pop);
        reused.inspect(|_| self.spare_bytes -= size).unwrap_or_else(|| vec![0; size])
    }

    fn recycle(&mut self, memory: Vec<u8>) {
        let Some(class) = memory.len().checked_ilog2().map(|class| class as usize) else { return };
        self.used_bytes -= memory.len();
        // Memory of other sizes is left from other calls, and makes way first.
        while self.spare_bytes + memory.len() > MEMORY_BYTES * 3 / 2
            && let Some(old) = (1..=self.spare.len()).find_map(|ahead| {
                let classes = self.spare.len();
                self.spare[(class + ahead) % classes].pop()
            })
        {
            self.spare_bytes -= old.len();
        }
        self.spare.resize_with(self.spare.len().max(class + 1), Vec::new);
        self.spare_bytes += memory.len();
        self.spare[class].push(memory);
    }
}
