//! Takes a whole table through the exchange, a wave at a time.

use tutti_ccl::offload::Offload;
use tutti_ccl::{Communicator, Request};

use crate::exchange::{Delivery, Parts, Segment, Spares, Traffic};
use crate::rows::{Chunk, Source};
use crate::{Phase, Result, Summary};

/// What sends a table, and takes this rank's share of it.
pub(crate) trait Receiver {
    fn summary(&mut self) -> &mut Summary;

    /// Called on all ranks before a wave is packed.
    fn look_at(&mut self, _chunks: &[Chunk]) -> Result<()> {
        Ok(())
    }

    /// Fills in each row's part.
    fn route(&self, chunk: &Chunk, parts: &mut [u32]);

    /// Takes the rows that go to no bucket.
    fn take_staying(&mut self, _rows: &Segment) -> Result<()> {
        Ok(())
    }

    /// Takes the rank's own rows of a wave and those of the others. Buffers that it is done with go to `spares`.
    fn take(&mut self, own: Segment, incoming: Segment, spares: &mut Spares) -> Result<()>;
}

pub(crate) struct Waves<'a> {
    pub comm: &'a Communicator,
    pub parts: Parts,
    /// `None` leaves it to the link's rate.
    pub compress: Option<bool>,
    /// Whether a wave travels while the last is taken.
    pub overlaps: bool,
    pub traffic: Traffic,
}

enum Flight {
    Landed(Delivery),
    Flying(Request<Result<Delivery>>),
}

impl<'a> Waves<'a> {
    pub fn new(comm: &'a Communicator, buckets: usize) -> Self {
        let parts = Parts { rank: comm.rank(), ranks: comm.size(), buckets };
        // On one host the exchange is work for the same cores.
        Self { comm, parts, compress: None, overlaps: comm.hosts().count() > 1, traffic: Traffic::default() }
    }

    /// A collective call. `chunks` are those of the first wave, and each further one has about `bytes` on each rank.
    pub fn run(
        &mut self,
        source: &mut Source,
        mut chunks: Vec<Chunk>,
        bytes: usize,
        receiver: &mut impl Receiver,
    ) -> Result<()> {
        let (comm, mut spares, mut waiting) = (self.comm, Spares::default(), None);
        let overlaps = self.overlaps && Offload(comm).check_threads().is_ok();
        loop {
            receiver.summary().enter(Phase::Exchange);
            receiver.look_at(&chunks)?;
            receiver.summary().enter(Phase::Partition);
            let packed = self
                .parts
                .pack(source.layout, &chunks, &mut spares, |chunk, parts| receiver.route(chunk, parts))?;
            drop(chunks);
            receiver.summary().enter(Phase::Exchange);
            let compress =
                self.compress.unwrap_or(comm.hosts().count() > 1 && self.traffic.calls_for_compression());
            let (outgoing, has_more, spare) = (packed.outgoing, !source.has_ended, spares.incoming.take());
            let send = move |comm: &Communicator| outgoing.send(comm, has_more, compress, spare);
            let flight = if overlaps {
                Flight::Flying(comm.spawn(|comm| Ok(send(comm))))
            } else {
                Flight::Landed(send(comm)?)
            };

            receiver.take_staying(&packed.staying)?;
            spares.staying = Some(packed.staying.bytes);
            waiting.take().map_or(Ok(()), |(own, incoming)| receiver.take(own, incoming, &mut spares))?;
            receiver.summary().enter(Phase::Exchange);
            let Delivery { incoming, has_more, traffic, spare } = match flight {
                Flight::Landed(delivery) => delivery,
                Flight::Flying(request) => request.wait()??,
            };
            (spares.outgoing, self.traffic) = (
                Some(spare),
                Traffic { bytes: self.traffic.bytes + traffic.bytes, time: self.traffic.time + traffic.time },
            );
            receiver.summary().sent_bytes += traffic.bytes as u64;
            if overlaps && has_more {
                waiting = Some((packed.own, incoming));
            } else {
                receiver.take(packed.own, incoming, &mut spares)?;
            }
            if !has_more {
                return Ok(());
            }
            chunks = source.take(bytes, receiver.summary())?;
        }
    }
}
