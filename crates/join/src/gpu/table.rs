//! Tables that stay on the GPU.

use std::sync::Arc;

use arrow_schema::SchemaRef;
use itertools::Itertools;
use tutti_cuda::workshop::{Memory, Workshop};

use super::engine::Run;
use super::frame::{Column, Frame};
use super::kernels::Card;
use super::matcher::{Destination, Matcher};
use super::streams::upload_chunks;
use super::{Gpu, Rooms};
use crate::output::Output;
use crate::plan::Plan;
use crate::rows::{Codec, Layout, LayoutBuilder, Role, Slot, Source};
use crate::team::{or_abort, together};
use crate::terms::Terms;
use crate::{Batches, Error, Options, Phase, Result, Summary, Table, widen};

/// Rows in the memory of a [`Gpu`]. Its clones share them.
#[derive(Clone)]
pub struct GpuTable {
    pub(super) schema: SchemaRef,
    pub(super) frame: Frame,
    pub(super) workshop: Arc<Workshop>,
}

struct Results<'a, Take> {
    summary: Summary,
    schema: &'a SchemaRef,
    card: &'a Card,
    take: Take,
}

impl<Take: FnMut(GpuTable) -> Result<()>> Destination for Results<'_, Take> {
    fn summary(&mut self) -> &mut Summary {
        &mut self.summary
    }

    fn take(&mut self, frame: Frame) -> Result<()> {
        self.summary.output_rows += frame.len as u64;
        (self.take)(GpuTable { schema: self.schema.clone(), frame, workshop: Arc::clone(self.card) })
    }
}

impl GpuTable {
    /// Its columns.
    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// How many it has.
    pub fn rows(&self) -> usize {
        self.frame.len
    }

    /// A column's values; for strings their 64-bit offsets; and if it may have nulls, a byte for each row that is 0 for one.
    pub fn buffers(&self, column: usize) -> (&Memory, Option<&Memory>, Option<&Memory>) {
        let column = &self.frame.columns[column];
        (&column.values, column.offsets(), column.valid.as_ref())
    }

    /// Copies it to the host.
    pub fn download(&self) -> Result<Batches> {
        let mut layout = LayoutBuilder::default();
        let (sources, layout) = (layout.add_all(&self.schema), layout.finish()?);
        Batches::collect(self.schema.clone(), |keep| {
            Output::new([&layout; 2], self.schema.clone(), &sources, keep).take(self.frame.clone())
        })
        .map(|(batches, ())| batches)
    }

    /// Its columns as a layout wants them.
    pub(super) fn frame_for(&self, card: &Card, layout: &Layout) -> Result<Frame> {
        if !Arc::ptr_eq(&self.workshop, card) {
            return Err(Error::Invalid("a table belongs to another Gpu".into()));
        }
        let column = |Slot { request, codec, .. }: &Slot| {
            let (field, column) = (self.schema.field(request.column), &self.frame.columns[request.column]);
            let (has, wanted) = (widen::plain(field.data_type()), &request.data_type);
            let is_alike = matches!(
                (codec, Codec::new(has)?),
                (Codec::Text, Codec::Text) | (Codec::Binary, Codec::Binary)
            );
            match request.role {
                Role::NullFlag => Ok(Column::fixed(column.validity(card, self.frame.len)?, 1)),
                _ if let Some(rule) = request.respelled => Err(Error::Invalid(format!(
                    "comparing text keys as {rule} is not supported for tables on the GPU"
                ))),
                _ if has == wanted || is_alike => Ok(column.clone()),
                _ => Err(Error::Invalid(format!(
                    "widening {} from {has} to {wanted} is not supported on the GPU; cast it before the upload",
                    field.name()
                ))),
            }
        };
        Ok(Frame { len: self.frame.len, columns: layout.slots.iter().map(column).try_collect()? })
    }
}

impl Gpu<'_> {
    /// Copies a rank's share of a table to its GPU.
    pub fn upload(&self, table: Table) -> Result<GpuTable> {
        let (schema, mut layout) = (table.schema.clone(), LayoutBuilder::default());
        layout.add_all(&schema);
        let layout = layout.finish()?;
        let chunks = Source::new(table, &layout, 0).take(usize::MAX, &mut Summary::default())?;
        Ok(GpuTable {
            schema,
            frame: upload_chunks(&self.card, &layout, &chunks)?,
            workshop: Arc::clone(&self.card),
        })
    }

    /// A collective call, which joins without leaving the GPUs. `take` gets this rank's share of the result in pieces, and must not
    /// use the communicator. The side with fewer rows must fit on the GPUs about six times.
    pub fn join(
        &mut self,
        left: &GpuTable,
        right: &GpuTable,
        options: &Options,
        take: impl FnMut(GpuTable) -> Result<()>,
    ) -> Result<Summary> {
        let (comm, card, tables) = (self.links.comm, &self.card, [left, right]);
        let mut summary = Summary::default();
        summary.input_rows = tables.map(|table| table.rows() as u64);
        summary.enter(Phase::Exchange);
        let hints = tables.map(|table| {
            table.frame.columns.iter().map(|column| column.valid.is_some()).collect_vec().into()
        });
        let plan = &Plan::agree(comm, [0, 1].map(|side| (&*tables[side].schema, &hints[side])), options)?;
        let (terms, rooms) =
            (Terms::agree(comm, summary.input_rows.map(Some), plan, options)?, Rooms::agree(self, options)?);
        let frame = |side: usize| together(comm, tables[side].frame_for(card, &plan.layouts[side]));
        let (build, probe) = (frame(terms.build)?, frame(1 - terms.build)?);
        let is_broadcast = Terms::whole_bytes(comm, build.bytes(), true)?
            .is_some_and(|bytes| terms.broadcasts(comm, bytes, options));
        let mut batches = probe
            .cut(probe.bytes().div_ceil(rooms.batch).max(options.tuning.over_decomposition.unwrap_or(1)));
        let mut results = Results { summary, schema: &plan.schema, card, take };
        let matcher = Matcher {
            card,
            plan,
            how: options.how,
            build: terms.build,
            room: rooms.batch,
            destination: &mut results,
        };
        let mut run = Run { links: &mut self.links, matcher };
        let joined = run.join(build, is_broadcast, &mut |_| Ok(batches.next()));
        or_abort(comm, joined.and_then(|()| run.matcher.enter(Phase::Write)))?;
        Ok(results.summary)
    }
}
