//! A join of build rows that fit on the GPUs with probe rows that come in batches.

use itertools::Itertools;
use tutti_ccl::Op;
use tutti_cuda::workshop::Memory;

use super::exchange::{Flight, Links};
use super::frame::{Frame, WORD, words_at};
use super::kernels::Kernel;
use super::keyed::Keyed;
use super::matcher::{Matcher, Sorted};
use super::partition::{Pass, Split, select};
use crate::{Phase, Result, Summary, hot};

/// Gives this rank's next batch of probe rows, until there is none.
pub(super) type Batches<'a> = dyn FnMut(&mut Summary) -> Result<Option<Frame>> + 'a;

pub(super) struct Run<'a, 'b> {
    pub links: &'a mut Links<'b>,
    pub matcher: Matcher<'a>,
}

/// The build rows of hot keys, from all ranks.
struct Replica<'a> {
    rows: Sorted<'a>,
    /// The numbers of this rank's among its own rows, and where they begin here.
    own: (Memory, usize),
}

impl<'a> Run<'a, '_> {
    fn summary(&mut self) -> &mut Summary {
        self.matcher.destination.summary()
    }

    fn send(&mut self, rows: &Frame, cuts: Option<&[usize]>) -> Result<Flight> {
        self.matcher.enter(Phase::Exchange)?;
        let flight = self.links.send(self.matcher.card, rows, cuts)?;
        self.summary().sent_bytes += flight.sent_bytes as u64;
        Ok(flight)
    }

    fn land(&mut self, flight: Flight) -> Result<Frame> {
        self.matcher.enter(Phase::Exchange)?;
        self.links.land(self.matcher.card, flight)
    }

    fn gather(&mut self, rows: &Frame) -> Result<Frame> {
        let flight = self.send(rows, None)?;
        self.land(flight)
    }

    fn share_marks(&mut self, rows: &Sorted) -> Result<()> {
        self.matcher.enter(Phase::Exchange)?;
        rows.marks.iter().try_for_each(|marks| self.links.share_marks(self.matcher.card, marks))
    }

    fn keyed(&mut self, side: usize, rows: Frame) -> Result<Keyed<'a>> {
        self.matcher.enter(Phase::Partition)?;
        Keyed::new(self.matcher.card, rows, &self.matcher.plan.layouts[side], false)
    }

    /// Sends each row to the owner of its key. Returns those that stay too: because their word is hot, or they cannot match.
    fn scatter(&mut self, rows: Keyed, hot: &[u64]) -> Result<(Flight, Frame)> {
        self.matcher.enter(Phase::Partition)?;
        let (card, ranks) = (self.matcher.card, self.links.comm.size());
        let flags = rows.ordinary(card, hot)?;
        let Split { words, values, bins, .. } =
            rows.lanes().split(card, Pass { flags: flags.as_ref(), fanout: ranks, ..Pass::default() })?;
        let ends = bins.iter().map(|bin| bin.start).collect_vec();
        let sorted = rows.rows(card, &words, &values)?;
        drop((rows, words, values));
        Ok((self.send(&sorted.slice(0..ends[ranks]), Some(&ends))?, sorted.slice(ends[ranks]..sorted.len)))
    }

    /// A collective call. If the build rows go to all ranks, the probe rows stay.
    pub fn join(&mut self, build: Frame, is_broadcast: bool, probe: &mut Batches) -> Result<()> {
        let comm = self.links.comm;
        if comm.size() > 1 && !is_broadcast {
            return self.partition(build, probe);
        }
        let build = if comm.size() > 1 { self.gather(&build)? } else { build };
        self.summary().is_broadcast = is_broadcast;
        let built = self.matcher.prepare(build)?;
        while let Some(batch) = probe(self.summary())? {
            comm.check()?;
            self.matcher.probe(&built, batch)?;
        }
        if comm.size() > 1 {
            self.share_marks(&built)?;
        }
        let own = crate::team::share(comm, built.rows.frame.len as u64);
        self.summary().joined_rows += own.end - own.start;
        self.matcher.finish(self.matcher.build, &built, own.start as usize..own.end as usize)
    }

    fn partition(&mut self, build: Frame, probe: &mut Batches) -> Result<()> {
        let (comm, card, side) = (self.links.comm, self.matcher.card, self.matcher.build);
        let build = self.keyed(side, build)?;
        let (flight, null_keys) = self.scatter(build, &[])?;
        self.matcher.pass_over(side, &{ null_keys })?;
        let owned = self.land(flight)?;
        self.summary().joined_rows += owned.len as u64;
        let built = self.matcher.prepare(owned)?;

        let empty = Frame::empty(card, &self.matcher.plan.layouts[1 - side])?;
        let mut arrived = empty.clone();
        loop {
            let batch = probe(self.summary())?;
            self.matcher.enter(Phase::Exchange)?;
            let mut has_more = [u8::from(batch.is_some())];
            comm.allreduce(&mut has_more, Op::Max)?;
            if has_more == [0] {
                break;
            }
            let batch = self.keyed(1 - side, batch.unwrap_or_else(|| empty.clone()))?;
            let mut hot = self.hot_words(&batch)?;
            let replica = self.replicate(&built, &mut hot)?;
            let (flight, staying) = self.scatter(batch, &hot)?;
            self.matcher.probe(&built, arrived)?;
            match &replica {
                Some(replica) => self.matcher.probe(&replica.rows, staying)?,
                None => self.matcher.pass_over(1 - side, &staying)?,
            }
            arrived = self.land(flight)?;
            replica.map_or(Ok(()), |replica| self.mark_originals(replica, &built))?;
        }
        self.matcher.probe(&built, arrived)?;
        self.matcher.finish(side, &built, 0..built.rows.frame.len)
    }

    fn hot_words(&mut self, batch: &Keyed) -> Result<Vec<u64>> {
        let (comm, len) = (self.links.comm, batch.frame.len);
        let mut rng = fastrand::Rng::with_seed(len as u64);
        let places = (0..hot::sample_len(comm, len)).map(|_| rng.usize(..len)).collect_vec();
        let sample = words_at(self.matcher.card, &batch.words, &places)?;
        self.matcher.enter(Phase::Exchange)?;
        hot::frequent_words(comm, sample.into_iter())
    }

    /// A collective call. No word is hot if their build rows are too many to copy.
    fn replicate(&mut self, built: &Sorted, hot: &mut Vec<u64>) -> Result<Option<Replica<'a>>> {
        let (comm, card, frame) = (self.links.comm, self.matcher.card, &built.rows.frame);
        let Some(ordinary) = (!hot.is_empty()).then(|| built.rows.ordinary(card, hot)).transpose()?.flatten()
        else {
            return Ok(None);
        };
        let [indices, _] = select(card, &ordinary)?;
        let len = indices.bytes() / WORD;
        let mut sizes = vec![[len as u64, (len * (frame.bytes() / frame.len.max(1))) as u64]; comm.size()];
        comm.allgather(sizes.as_flattened_mut())?;
        if sizes.iter().map(|[_, bytes]| bytes).sum::<u64>() > self.matcher.room as u64 {
            hot.clear();
            return Ok(None);
        }
        self.summary().hot_keys = self.summary().hot_keys.max(hot.len());
        let rows = self.gather(&frame.take(card, &indices)?)?;
        let start = sizes[..comm.rank()].iter().map(|[rows, _]| *rows as usize).sum();
        Ok(Some(Replica { rows: self.matcher.prepare(rows)?, own: (indices, start) }))
    }

    fn mark_originals(
        &mut self,
        Replica { rows, own: (indices, start) }: Replica,
        built: &Sorted,
    ) -> Result<()> {
        self.share_marks(&rows)?;
        let Some((copies, originals)) = rows.marks.zip(built.marks.as_ref()) else { return Ok(()) };
        let len = indices.bytes() / WORD;
        let job = [
            copies.slice(start..start + len, 1).address(),
            originals.address(),
            indices.address(),
            len as u64,
        ];
        // SAFETY: the indices are those of the originals.
        unsafe { self.matcher.card.run(Kernel::ScatterMarks, len, &job) }
    }
}
