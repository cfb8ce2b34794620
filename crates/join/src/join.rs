//! The call that joins two tables.

use arrow_array::RecordBatch;
use arrow_schema::{ArrowError, SchemaRef};
use tutti_ccl::Communicator;

use crate::gpu::Gpu;
use crate::output::Output;
use crate::plan::Plan;
use crate::team::or_abort;
use crate::{Batches, Device, Error, Options, Result, Summary, Table, engine};

/// A join whose ranks have agreed on its columns.
pub struct Join<'a> {
    comm: &'a Communicator,
    tables: [Table<'a>; 2],
    options: &'a Options,
    plan: Plan,
    gpu: Option<Gpu<'a>>,
}

/// Joins two tables, and returns this rank's share of the result. It is a collective call. For a result that streams, see [`Join`].
pub fn join(comm: &Communicator, left: Table, right: Table, options: &Options) -> Result<Batches> {
    let join = Join::new(comm, left, right, options)?;
    Ok(Batches::collect(join.schema(), |keep| join.run(keep))?.0)
}

impl<'a> Join<'a> {
    /// A collective call, which reads no rows yet.
    pub fn new(
        comm: &'a Communicator,
        left: Table<'a>,
        right: Table<'a>,
        options: &'a Options,
    ) -> Result<Self> {
        let plan = Plan::agree(comm, [&left, &right].map(|table| (&*table.schema, &table.hints)), options)?;
        let gpu = (options.device == Device::Cuda).then(|| Gpu::open(comm)).transpose()?;
        Ok(Self { comm, tables: [left, right], options, plan, gpu })
    }

    /// The columns of the result.
    pub fn schema(&self) -> SchemaRef {
        self.plan.schema.clone()
    }

    /// A collective call. `take` gets this rank's share of the result, in no particular order, and must not use the communicator.
    pub fn run(
        self,
        mut take: impl FnMut(RecordBatch) -> std::result::Result<(), ArrowError>,
    ) -> Result<Summary> {
        let Self { comm, tables, options, plan, gpu } = self;
        // A join whose rows multiply may go long without a collective call.
        let mut take = |batch| {
            comm.check().map_err(|error| ArrowError::ExternalError(error.into())).and_then(|()| take(batch))
        };
        let output = Output::new(plan.layouts.each_ref(), plan.schema.clone(), &plan.sources, &mut take);
        let outcome = match gpu {
            Some(mut gpu) => gpu.join_streams(tables, &plan, options, output),
            None => engine::join(comm, tables, &plan, options, output),
        };
        or_abort(comm, outcome.map_err(|error| comm.check().err().map_or(error, Error::from)))
    }
}
