//! Moves a table's rows between ranks without joining them.

use arrow_array::RecordBatch;
use arrow_schema::{Schema, SchemaRef};
use tutti_ccl::Communicator;

use crate::exchange::{Segment, Spares};
use crate::output::Output;
use crate::rows::{Chunk, Layout, LayoutBuilder, Source, hash};
use crate::team::or_abort;
use crate::waves::{Receiver, Waves};
use crate::{Batches, Error, Phase, Result, Summary, Table, schemas};

const WAVE: usize = 16 << 20;

struct Shuffle<'a, Route> {
    layout: &'a Layout,
    schema: SchemaRef,
    sources: Vec<[Option<usize>; 2]>,
    rank: usize,
    route: Route,
    /// What has come from each rank.
    received: Vec<Vec<RecordBatch>>,
    summary: Summary,
}

impl<Route: Fn(&Chunk, &mut [u32])> Receiver for Shuffle<'_, Route> {
    fn summary(&mut self) -> &mut Summary {
        &mut self.summary
    }

    fn route(&self, chunk: &Chunk, list: &mut [u32]) {
        (self.route)(chunk, list);
    }

    fn take(&mut self, own: Segment, incoming: Segment, spares: &mut Spares) -> Result<()> {
        self.summary.enter(Phase::Probe);
        for (sender, (rows, batches)) in incoming.pieces(0).zip(&mut self.received).enumerate() {
            let mut keep = |batch| {
                batches.push(batch);
                Ok(())
            };
            let mut output = Output::new([self.layout; 2], self.schema.clone(), &self.sources, &mut keep);
            output.add_alone(0, self.layout.rows(if sender == self.rank { &own.bytes } else { rows }))?;
            output.flush()?;
        }
        (spares.own, spares.incoming) = (Some(own.bytes), Some(incoming.bytes));
        Ok(())
    }
}

/// With each column's field, as that of a left side.
pub(crate) fn layout_for(schema: &Schema, keys: &[usize]) -> Result<(Layout, Vec<[Option<usize>; 2]>)> {
    let mut layout = LayoutBuilder::default();
    keys.iter()
        .try_for_each(|&key| layout.add_key(key, schema.field(key), schema.field(key).data_type(), false))?;
    let sources = layout.add_all(schema);
    Ok((layout.finish()?, sources))
}

/// The rows come in the order of their senders, and of each sender's table.
fn shuffle(
    comm: &Communicator,
    table: Table,
    schema: SchemaRef,
    keys: &[usize],
    route: impl Fn(&Chunk, &mut [u32]),
) -> Result<Batches> {
    let (layout, sources) = layout_for(&schema, keys)?;
    let (layout, received, summary) = (&layout, vec![Vec::new(); comm.size()], Summary::default());
    let (mut source, mut shuffle) = (
        Source::new(table, layout, 0),
        Shuffle { layout, schema, sources, rank: comm.rank(), route, received, summary },
    );
    let first = source.take(WAVE, &mut shuffle.summary);
    or_abort(comm, first.and_then(|first| Waves::new(comm, 1).run(&mut source, first, WAVE, &mut shuffle)))?;
    Ok(Batches { schema: shuffle.schema, batches: shuffle.received.concat() })
}

/// Moves rows so that all with the same keys, or with nulls in the same keys, are on one rank. It is a collective call.
pub fn shuffle_on(comm: &Communicator, table: Table, keys: &[&str]) -> Result<Batches> {
    let schema = schemas::agree(comm, Some(&table.schema), "the table")?;
    let keys = keys.iter().map(|key| schemas::find(&schema, key, "the table")).collect::<Result<Vec<_>>>()?;
    let parts = Waves::new(comm, 1).parts;
    shuffle(comm, table, schema, &keys, |chunk, list| {
        list.iter_mut().zip(&chunk.words).for_each(|(part, &word)| *part = parts.of(hash(word)))
    })
}

/// Gives each rank an equal run of the rows of a table that one rank has. It is a collective call, in which the others pass `None`.
pub fn distribute(comm: &Communicator, whole: Option<Batches>) -> Result<Batches> {
    let schema = schemas::agree(comm, whole.as_ref().map(|whole| &*whole.schema), "the table")?;
    let whole = whole.unwrap_or_else(|| Batches { schema: schema.clone(), batches: Vec::new() });
    let (rows, ranks) = (whole.rows() as u128, comm.size() as u128);
    let rank_of = |row: u64| (u128::from(row) * ranks / rows) as u32;
    shuffle(comm, whole.into(), schema, &[], |chunk, list| {
        list.iter_mut().zip(chunk.first_row..).for_each(|(part, row)| *part = rank_of(row))
    })
}

/// Gives `root` all rows, in the order of the ranks, and the others none. It is a collective call.
pub fn collect(comm: &Communicator, share: Table, root: usize) -> Result<Batches> {
    check_root(comm, root)?;
    let schema = schemas::agree(comm, Some(&share.schema), "the table")?;
    shuffle(comm, share, schema, &[], |_, list| list.fill(root as u32))
}

pub(crate) fn check_root(comm: &Communicator, root: usize) -> Result<()> {
    if root >= comm.size() {
        return or_abort(
            comm,
            Err(Error::Invalid(format!("root {root} is out of range: ranks are 0 to {}", comm.size() - 1))),
        );
    }
    Ok(())
}
