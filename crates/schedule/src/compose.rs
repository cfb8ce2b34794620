//! Schedules that are made from others.

use crate::{Collective, Error, Kind, Schedule, Slot, Step, Transfer, limits};

impl Slot {
    fn map(self, index: impl FnOnce(u32) -> u32) -> Self {
        match self {
            Self::Input(old) => Self::Input(index(old)),
            Self::Output(old) => Self::Output(index(old)),
            Self::Scratch(old) => Self::Scratch(index(old)),
        }
    }
}

impl Schedule {
    /// The same with each chunk cut into so many, which all take its way.
    pub fn split(&self, pieces: usize) -> Result<Self, Error> {
        Error::check_range("chunks", self.chunks.saturating_mul(pieces), limits::CHUNKS)?;
        Error::check_range("transfers", self.transfer_count().max(1) * pieces, limits::TRANSFERS)?;
        let cut = |&sent: &Transfer| {
            (0..pieces as u32).map(move |piece| {
                let [src, dst] = [sent.src, sent.dst]
                    .map(|slot| slot.map(|index| index.saturating_mul(pieces as u32).saturating_add(piece)));
                Transfer { src, dst, ..sent }
            })
        };
        let steps = self
            .steps
            .iter()
            .map(|step| Step { transfers: step.transfers.iter().flat_map(cut).collect() })
            .collect();
        Ok(Self {
            chunks: self.chunks * pieces,
            scratch: self.scratch.saturating_mul(pieces),
            steps,
            name: self.name.clone(),
            late: self.late.clone(),
            collective: self.collective,
        })
    }

    /// The allreduce that runs a reduce_scatter and then an allgather. If their chunks differ, both are split.
    pub fn compose_allreduce(
        reduce_scatter: &crate::Verified,
        allgather: &crate::Verified,
    ) -> Result<Self, Error> {
        let (first, second, ranks) =
            (reduce_scatter.collective, allgather.collective, allgather.collective.ranks());
        if (first.kind(), second.kind(), first.ranks()) != (Kind::ReduceScatter, Kind::Allgather, ranks) {
            return Err(Error::Invalid(format!(
                "an allreduce is made of a reduce_scatter and an allgather on the same ranks, not of {first} and {second}"
            )));
        }
        let chunks = num_integer::lcm(reduce_scatter.chunks, allgather.chunks);
        let (mut both, gather) = (
            reduce_scatter.split(chunks / reduce_scatter.chunks)?,
            allgather.split(chunks / allgather.chunks)?,
        );
        let own = |rank: u32, chunk: u32| Slot::Output(rank * chunks as u32 + chunk);
        for sent in both.steps.iter_mut().flat_map(|step| &mut step.transfers) {
            let moved = |rank, slot| if let Slot::Output(chunk) = slot { own(rank, chunk) } else { slot };
            (sent.src, sent.dst) = (moved(sent.from, sent.src), moved(sent.to, sent.dst));
        }
        let scratch = both.scratch as u32;
        let moved = |rank, slot| match slot {
            Slot::Input(chunk) => own(rank, chunk),
            Slot::Output(_) => slot,
            Slot::Scratch(index) => Slot::Scratch(scratch.saturating_add(index)),
        };
        for step in gather.steps {
            let transfers = step.transfers.into_iter().map(|sent| Transfer {
                src: moved(sent.from, sent.src),
                dst: moved(sent.to, sent.dst),
                ..sent
            });
            both.steps.push(Step {
                transfers: transfers.filter(|sent| (sent.from, sent.src) != (sent.to, sent.dst)).collect(),
            });
        }
        Ok(Self {
            name: "reduce_scatter then allgather".into(),
            collective: Collective::new(Kind::Allreduce, ranks)?,
            chunks: ranks * chunks,
            scratch: both.scratch.saturating_add(gather.scratch),
            steps: both.steps,
            late: None,
        })
    }
}
