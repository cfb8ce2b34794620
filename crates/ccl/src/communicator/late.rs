//! Steering and watching late ranks.

use std::time::Duration;

use tutti_schedule::plan::Counts;
use tutti_schedule::{Collective, Kind};

use super::Communicator;
use crate::call::{Call, Form};
use crate::{DType, LateRanks, Lateness, Op, Result};

/// # Late ranks
impl Communicator {
    /// Says how later allreduces treat late ranks. All ranks must say the same.
    ///
    /// ```
    /// # use tutti_ccl::{Communicator, LateRanks, Op};
    /// # Communicator::run_threads(8, |comm| {
    /// comm.expect_late(LateRanks::Known(vec![2]))?;
    /// comm.allreduce(&mut vec![1f32; 8 << 20], Op::Sum)?;
    /// assert_eq!(comm.last_route().unwrap().late_ranks, [2]);
    /// # Ok(()) }).unwrap();
    /// ```
    pub fn expect_late(&self, mut late_ranks: LateRanks) -> Result<()> {
        if let LateRanks::Known(ranks) = &mut late_ranks {
            Collective::new(Kind::Allreduce, self.size())?.mark_late(ranks)?;
            ranks.sort_unstable();
        }
        self.with_engine(|engine| {
            engine.steer(Kind::Allreduce, |selector| selector.expect_late(late_ranks));
            Ok(())
        })
    }

    /// How late each rank has come to this communicator's collective calls. This is itself a
    /// collective call, and gives all ranks the same answer.
    ///
    /// Across hosts the times of arrival are compared on the hosts' wall clocks.
    pub fn lateness(&self) -> Result<Vec<Lateness>> {
        let seen = |rank| {
            let Lateness { times_last, others_waited } = self.group().tally.of(rank);
            [times_last, others_waited.as_micros() as u64]
        };
        let mut words = self.with_engine(|_| Ok((0..self.size()).map(seen).collect::<Vec<_>>()))?;
        let call = Call {
            form: Form::Lateness,
            op: Op::Max,
            ..Call::new(Kind::Allreduce, DType::U64, 2 * words.len())
        };
        self.run_in_place(call, Counts::Even(call.count), words.as_flattened_mut())?;
        let lateness = |[times_last, micros]: [u64; 2]| Lateness {
            times_last,
            others_waited: Duration::from_micros(micros),
        };
        Ok(words.into_iter().map(lateness).collect())
    }

    /// Starts the counts of [`lateness`](Self::lateness) afresh. All ranks should do so between the same two calls.
    pub fn reset_lateness(&self) {
        _ = self.with_engine(|_| {
            self.group().tally.clear();
            Ok(())
        });
    }
}
