//! hccl_demo's tests, as cases.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use itertools::Itertools;
use tutti_bench::{Backend, Case, Config, Contestant, Extent, Format, LinkTest, Pace, Pattern, Timing};
use tutti_ccl::schedule::{Collective, parse_name};
use tutti_ccl::{DType, Kind};

use super::output::{Output, Validation};
use super::{Arguments, Measure};
use crate::failure::{Failure, NEGATIVE, Result};
use crate::job::{Job, Request};

#[derive(Clone, Copy, PartialEq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Test {
    Broadcast,
    AllReduce,
    ReduceScatter,
    AllGather,
    SendRecv,
    #[strum(to_string = "all2all")]
    Alltoall,
    Reduce,
    ScaleValidation,
}

impl Test {
    /// The collective, and the name of HCCL's call.
    pub fn call(self) -> (Option<Kind>, &'static str) {
        match self {
            Self::Broadcast => (Some(Kind::Broadcast), "hcclBroadcast"),
            Self::AllReduce => (Some(Kind::Allreduce), "hcclAllReduce"),
            Self::ReduceScatter => (Some(Kind::ReduceScatter), "hcclReduceScatter"),
            Self::AllGather => (Some(Kind::Allgather), "hcclAllGather"),
            Self::Alltoall => (Some(Kind::Alltoall), "hcclAlltoAll"),
            Self::Reduce => (Some(Kind::Reduce), "hcclReduce"),
            Self::SendRecv | Self::ScaleValidation => (None, "hcclSendRecv"),
        }
    }

    /// The blocks in a rank's input.
    pub fn blocks(self, ranks: usize) -> usize {
        if matches!(self, Self::ReduceScatter | Self::Alltoall) { ranks } else { 1 }
    }
}

impl Arguments {
    pub(super) fn box_len(&self) -> usize {
        self.scaleup_group_size.unwrap_or(self.ranks_per_node())
    }

    /// The root among those that take part. One that does not is replaced by the first.
    pub(super) fn root(&self) -> usize {
        if self.custom_comm.is_empty() {
            self.test_root
        } else {
            self.custom_comm.iter().position(|&rank| rank == self.test_root).unwrap_or(0)
        }
    }

    pub(super) fn sizes(&self) -> Vec<usize> {
        let range =
            self.size_range.iter().copied().next_tuple().or(self.size_range_min.zip(self.size_range_max));
        let (first, last) = range.unwrap_or((self.size, self.size));
        std::iter::successors(Some(first), |size| Some(size << self.size_range_inc))
            .take_while(|&size| size <= last)
            .take(64)
            .collect()
    }

    /// In one box each rank swaps with its neighbour. Several boxes form a ring.
    fn pairs(&self, ranks: usize) -> Result<Vec<(usize, usize)>> {
        let (listed, box_len) = (self.ranks_list.iter().copied().tuples().collect_vec(), self.box_len());
        if self.ranks_list.len() != 2 * listed.len()
            || self.ranks_list.iter().any(|&rank| rank >= ranks)
            || !listed.iter().all_unique()
        {
            return Err(Failure::usage(format!(
                "--ranks_list must be different pairs of ranks from 0 to {}",
                ranks - 1
            )));
        }
        let partner =
            |rank: usize| if ranks > box_len { (rank + box_len) % ranks } else { (rank ^ 1).min(ranks - 1) };
        Ok(if listed.is_empty() { (0..ranks).map(|rank| (rank, partner(rank))).collect() } else { listed })
    }

    fn case(&self, ranks: usize, contestant: Contestant, size: usize) -> Result<Case> {
        let dtype = if self.data_type == "float" { DType::F32 } else { DType::Bf16 };
        let (kind, root, count) =
            (self.test.call().0, self.root(), size / dtype.size() / self.test.blocks(ranks));
        if count == 0 {
            return Err(Failure::usage(format!(
                "{size} bytes are too few for {} of {} on {ranks} ranks",
                self.test, self.data_type
            )));
        }
        let pattern = match kind {
            Some(kind) => {
                Pattern::Collective(Collective::rooted(kind, ranks, if kind.is_rooted() { root } else { 0 })?)
            }
            None => Pattern::Pairs(self.pairs(ranks)?),
        };
        let op =
            parse_name("operator", if kind.is_some_and(Kind::combines) { &self.reduction_op } else { "sum" })
                .map_err(Failure::usage)?;
        let in_place = contestant.backend == Backend::Mpi && self.test == Test::Broadcast;
        Ok(Case { pattern, count, dtype, op, in_place, contestants: vec![contestant] })
    }

    fn objection(&self, ranks: usize, backend: Backend) -> Option<String> {
        let (is_validation, has_csv) =
            (self.test == Test::ScaleValidation, self.csv_path.is_some() || self.result_csv.is_some());
        Some(match () {
            _ if self.root() >= ranks => {
                format!("--test_root {} is out of range: ranks are 0 to {}", self.test_root, ranks - 1)
            }
            _ if self.sizes().is_empty() => "--size_range must go upward".into(),
            _ if !self.ranks_list.is_empty() && self.test != Test::SendRecv => {
                "--ranks_list is for send_recv".into()
            }
            _ if self.scaleout_bw.is_some() != is_validation => {
                "--scaleout_bw and scale_validation need each other".into()
            }
            _ if is_validation && ranks <= self.box_len() => {
                format!(
                    "all {ranks} ranks are in one box of {}, so no pair is to be validated; see --scaleup_group_size",
                    self.box_len()
                )
            }
            _ if is_validation && (has_csv || self.sizes().len() > 1) => {
                "scale_validation takes one size, and writes no CSV".into()
            }
            _ if !self.custom_comm.is_empty()
                && (self.test.call().0.is_none() || backend == Backend::Mpi) =>
            {
                "--custom_comm goes with neither send_recv, scale_validation nor MPI".into()
            }
            _ => return None,
        })
    }

    pub(super) fn measure(&self, job: Job) -> Result {
        let slow_pairs = Arc::new(AtomicUsize::new(0));
        job.measure(|ranks| {
            let (contestant, choice) = self.substitute.choose(Backend::Hccl)?;
            self.objection(ranks, contestant.backend)
                .map_or(Ok(()), |problem| Err(Failure::usage(problem)))?;
            let is_latency = self.measure == Measure::Latency;
            let timing = Timing {
                warmup: Extent::calls(1),
                run: Extent::calls(self.calls),
                pace: if is_latency { Pace::Blocking { barrier: false } } else { Pace::Batch(self.calls) },
                on_device: is_latency,
                checks: usize::from(!self.no_correctness && self.check_correctness != 0),
                ..Timing::default()
            };
            let cases: Vec<_> =
                self.sizes().into_iter().map(|size| self.case(ranks, contestant, size)).try_collect()?;
            if self.test != Test::ScaleValidation {
                let output = Output::new(self.clone(), choice, timing.checks > 0);
                return Ok(Request::new(Config { cases, timing, ..Config::default() }, output));
            }
            let links = LinkTest {
                contestants: vec![contestant],
                latency_bytes: 8,
                bandwidth_bytes: self.sizes()[0],
            };
            let validation = Validation { arguments: self.clone(), slow_pairs: slow_pairs.clone() };
            let reports = vec![Format::Table.printer(std::io::stdout()), Box::new(validation)];
            Ok(Request {
                config: Config { links: Some(links), timing, ..Config::default() },
                reports,
                notes: vec![choice],
            })
        })?;
        match slow_pairs.load(Ordering::Relaxed) {
            0 => Ok(()),
            pairs => Err(Failure::new(NEGATIVE, format!("{pairs} pair(s) are below --scaleout_bw"))),
        }
    }
}
