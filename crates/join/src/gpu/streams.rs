//! Takes tables that are read on the host through the GPUs. The probe side always goes in batches. If the build side does not
//! fit, both are first cut into buckets on the host, and the GPUs join a few of those at a time.

use std::ops::Range;

use itertools::Itertools;
use tutti_ccl::Op;

use super::engine::{Batches, Run};
use super::frame::Frame;
use super::kernels::Card;
use super::matcher::Matcher;
use super::transfer::upload;
use super::{Gpu, Rooms};
use crate::exchange::{Parts, Spares, UNMATCHED};
use crate::output::Output;
use crate::partitioned::route;
use crate::plan::Plan;
use crate::rows::{Chunk, ColumnBuilder, Layout, Source};
use crate::store::{Piece, Store};
use crate::terms::Terms;
use crate::{Options, Phase, Result, Summary, Table};

/// Larger batches would only hold up the output.
const MOST_BATCH: usize = 256 << 20;
const BUCKETS: Parts = Parts { rank: 0, ranks: 1, buckets: 1024 };
const WAVE: usize = 16 << 20;

pub(super) fn upload_chunks(card: &Card, layout: &Layout, chunks: &[Chunk]) -> Result<Frame> {
    upload(card, layout, &chunks.iter().map(|chunk| (chunk.words.len(), &chunk.columns[..])).collect_vec())
}

fn upload_rows(
    card: &Card,
    layout: &Layout,
    store: &Store,
    pieces: &[Piece],
    summary: &mut Summary,
) -> Result<Frame> {
    summary.enter(Phase::Spill);
    let mut builders = (0..layout.slots.len()).map(|field| ColumnBuilder::new(layout, field)).collect_vec();
    let (mut len, mut buffer) = (0, None);
    for piece in pieces.chunks(1) {
        let rows =
            store.read(piece, &mut buffer)?.into_iter().flat_map(|bytes| layout.rows(bytes)).collect_vec();
        builders.iter_mut().enumerate().for_each(|(field, builder)| builder.append(layout, field, &rows));
        len += rows.len();
    }
    summary.enter(Phase::Read);
    upload(card, layout, &[(len, &builders.iter_mut().map(ColumnBuilder::finish_encoded).collect_vec())])
}

/// Reads the rest of a table into buckets. Rows that cannot match go straight to the output, if they belong there.
fn fill(
    store: &mut Store,
    mut chunks: Vec<Chunk>,
    source: &mut Source,
    wave: usize,
    is_kept: bool,
    output: &mut Output,
) -> Result<()> {
    let mut spares = Spares::default();
    loop {
        let packed =
            BUCKETS.pack(source.layout, &chunks, &mut spares, |chunk, list| route(BUCKETS, chunk, list))?;
        let alone = packed.staying.pieces(UNMATCHED).filter(|_| is_kept);
        output.add_alone(source.side, alone.flat_map(|rows| source.layout.rows(rows)))?;
        output.summary.enter(Phase::Spill);
        spares.own = store.add(packed.own)?;
        if source.has_ended {
            output.summary.spilled_bytes += store.spilled_bytes() as u64;
            return Ok(());
        }
        chunks = source.take(wave, &mut output.summary)?;
    }
}

/// Runs of buckets that take at most so many bytes, or are one bucket.
fn groups(sizes: &[u64], most: u64) -> Vec<Range<usize>> {
    let runs = sizes.iter().enumerate().map(|(bucket, &size)| (bucket..bucket + 1, size));
    let merged = runs
        .coalesce(|a, b| if a.1 + b.1 <= most { Ok((a.0.start..b.0.end, a.1 + b.1)) } else { Err((a, b)) });
    merged.map(|(buckets, _)| buckets).collect()
}

impl Gpu<'_> {
    pub(crate) fn join_streams(
        &mut self,
        tables: [Table; 2],
        plan: &Plan,
        options: &Options,
        mut output: Output,
    ) -> Result<Summary> {
        let (comm, card) = (self.links.comm, &self.card);
        output.summary.enter(Phase::Exchange);
        let terms = Terms::agree(comm, tables.each_ref().map(|table| table.rows), plan, options)?;
        let (rooms, [mut build, mut probe]) = (Rooms::agree(self, options)?, terms.sources(tables, plan));
        let most_build = rooms.build.min(terms.memory / 4);
        let batch = terms.wave(comm, options).min(rooms.batch).min(terms.memory / 8).min(MOST_BATCH);
        let mut join = |build, is_broadcast, probe: &mut Batches, output: &mut Output| {
            let matcher = Matcher {
                card,
                plan,
                how: options.how,
                build: terms.build,
                room: rooms.batch,
                destination: output,
            };
            Run { links: &mut self.links, matcher }.join(build, is_broadcast, probe)
        };
        let first = build.take(most_build, &mut output.summary)?;
        output.summary.enter(Phase::Exchange);
        if let Some(bytes) =
            Terms::whole_bytes(comm, first.iter().map(|chunk| chunk.bytes).sum(), build.has_ended)?
        {
            output.summary.enter(Phase::Read);
            let frame = upload_chunks(card, build.layout, &{ first })?;
            let mut next = |summary: &mut Summary| {
                let chunks = probe.take(batch, summary)?;
                summary.enter(Phase::Read);
                (!chunks.is_empty()).then(|| upload_chunks(card, probe.layout, &chunks)).transpose()
            };
            join(frame, terms.broadcasts(comm, bytes, options), &mut next, &mut output)?;
        } else {
            let [mut built, mut probing] = [(); 2].map(|()| Store::new(terms.memory / 4, options));
            let (wave, is_kept) = (WAVE.min(batch), |side| options.how.keeps(side) == Some(false));
            fill(&mut built, first, &mut build, wave, is_kept(terms.build), &mut output)?;
            fill(&mut probing, Vec::new(), &mut probe, wave, is_kept(1 - terms.build), &mut output)?;
            output.flush()?;
            output.summary.enter(Phase::Exchange);
            let size = |bucket| built.pieces(bucket..bucket + 1).map(|piece| piece.len() as u64).sum();
            let mut sizes: Vec<u64> = (0..BUCKETS.buckets).map(size).collect();
            comm.allreduce(&mut sizes, Op::Max)?;
            for buckets in groups(&sizes, most_build as u64) {
                let pieces = built.pieces(buckets.clone()).collect_vec();
                let frame = upload_rows(card, build.layout, &built, &pieces, &mut output.summary)?;
                let mut runs = probing.runs(buckets, batch).into_iter().filter(|run| !run.is_empty());
                let mut next = |summary: &mut Summary| {
                    runs.next()
                        .map(|run| upload_rows(card, probe.layout, &probing, &run, summary))
                        .transpose()
                };
                join(frame, false, &mut next, &mut output)?;
            }
        }
        card.wait()?;
        output.summary.enter(Phase::Write);
        Ok(output.summary)
    }
}
