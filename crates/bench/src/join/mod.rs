//! The benchmark of the distributed join: an inner join of two generated tables, whose result is kept and checked.

mod workload;

use std::time::Instant;

use indexmap::IndexMap;
use itertools::Itertools;
use serde::Serialize;
use strum::VariantArray;
use tutti_ccl::{Communicator, Op};
use tutti_join::arrow_array::RecordBatch;
use tutti_join::gpu::{Gpu, GpuTable};
use tutti_join::{Batches, Device, Join, Options, Phase, Summary};
pub use workload::{ColumnType, Workload};

use crate::Result;

/// The result of the run with the median time. docs/join.md explains the fields.
#[derive(Debug, Clone, Serialize)]
#[allow(missing_docs, reason = "the fields are the documented format")]
pub struct JoinRow {
    pub ranks: usize,
    pub device: String,
    pub build_rows: u64,
    pub probe_rows: u64,
    pub output_rows: u64,
    pub seconds: f64,
    pub rows_per_second: f64,
    pub right: bool,
    pub imbalance: f64,
    pub sent_bytes: u64,
    pub spilled_bytes: u64,
    pub phase_seconds: IndexMap<String, f64>,
}

/// A rank's tables, where the join takes them from.
enum Inputs<'a> {
    Host(&'a [Batches; 2]),
    Gpu(Box<Gpu<'a>>, [GpuTable; 2]),
}

impl Inputs<'_> {
    /// Returns the seconds that it took, until the result was there in the same memory.
    fn join(&mut self, comm: &Communicator, options: &Options) -> Result<(f64, Vec<RecordBatch>, Summary)> {
        comm.barrier()?;
        let began = Instant::now();
        let stop = || comm.barrier().map(|()| began.elapsed().as_secs_f64());
        match self {
            Self::Host([probe, build]) => {
                let join = Join::new(comm, probe.clone().into(), build.clone().into(), options)?;
                let (result, summary) = Batches::collect(join.schema(), |keep| join.run(keep))?;
                Ok((stop()?, result.batches, summary))
            }
            Self::Gpu(gpu, [probe, build]) => {
                let mut pieces = Vec::new();
                let summary = gpu.join(probe, build, options, |piece| Ok(_ = pieces.push_mut(piece)))?;
                let seconds = stop()?;
                let batches = pieces.iter().map(|piece| piece.download().map(|piece| piece.batches));
                Ok((seconds, batches.flatten_ok().try_collect()?, summary))
            }
        }
    }
}

fn once(
    comm: &Communicator,
    workload: &Workload,
    inputs: &mut Inputs,
    options: &Options,
    expected: [u64; 2],
) -> Result<JoinRow> {
    let (seconds, result, summary) = inputs.join(comm, options)?;
    let whole = [seconds, summary.joined_rows as f64];
    let mut most: Vec<_> = whole
        .into_iter()
        .chain(Phase::VARIANTS.iter().map(|&phase| summary.time(phase).as_secs_f64()))
        .collect();
    comm.allreduce(&mut most, Op::Max)?;
    let [count, digest] = workload.found(&result);
    let mut sums = [count, digest, summary.joined_rows, summary.sent_bytes, summary.spilled_bytes];
    comm.allreduce(&mut sums, Op::Sum)?;
    let [output_rows, digest, joined_rows, sent_bytes, spilled_bytes] = sums;
    Ok(JoinRow {
        ranks: comm.size(),
        device: options.device.to_string(),
        build_rows: workload.build_rows,
        probe_rows: workload.probe_rows,
        output_rows,
        seconds: most[0],
        rows_per_second: (workload.build_rows + workload.probe_rows) as f64 / most[0],
        right: [output_rows, digest] == expected,
        imbalance: most[1] * comm.size() as f64 / joined_rows.max(1) as f64,
        sent_bytes,
        spilled_bytes,
        phase_seconds: Phase::VARIANTS.iter().map(Phase::to_string).zip(most[2..].iter().copied()).collect(),
    })
}

/// Joins a rank's `tables` of the workload so many times, and at least once. It is a collective call, and all ranks get the same row.
/// For a GPU they are uploaded first, unless `is_streamed`.
pub fn run(
    comm: &Communicator,
    workload: &Workload,
    tables: &[Batches; 2],
    options: &Options,
    is_streamed: bool,
    runs: usize,
) -> Result<JoinRow> {
    let mut inputs = Inputs::Host(tables);
    if options.device == Device::Cuda && !is_streamed {
        let gpu = Gpu::open(comm)?;
        let [probe, build] = tables.clone().map(|table| gpu.upload(table.into()));
        inputs = Inputs::Gpu(gpu.into(), [probe?, build?]);
    }
    let mut expected = workload.expected(comm);
    comm.allreduce(&mut expected, Op::Sum)?;
    let mut rows = (0..runs.max(1))
        .map(|_| once(comm, workload, &mut inputs, options, expected))
        .collect::<Result<Vec<_>>>()?;
    rows.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    Ok(JoinRow { right: rows.iter().all(|row| row.right), ..rows.swap_remove(rows.len() / 2) })
}
