//! Sends rows to their ranks, in waves. They are packed by rank and by *bucket*, so the one pass over them also
//! cuts each rank's share into pieces that fit its cache.

use std::ops::Range;
use std::time::{Duration, Instant};

use itertools::Itertools;
use tutti_ccl::Communicator;

use crate::buffer::Buffer;
use crate::rows::{Chunk, Layout};
use crate::{Error, Result};

/// Below this many bytes a second, LZ4 is faster than the link.
const COMPRESS_BELOW: f64 = 300e6;
/// Rows are written a field at a time, so their lines must stay in the nearest cache.
const PACKED_TOGETHER: usize = 128;
/// So much must have been sent before a link's rate is believed.
const RATE_SAMPLE: usize = 256 << 10;

/// The sums of the first so many lengths, from none to all.
pub(crate) fn ends_of(lengths: impl IntoIterator<Item = usize>) -> Vec<usize> {
    [0].into_iter().chain(lengths).scan(0, |end, len| Some(*end + len).inspect(|&next| *end = next)).collect()
}

/// Rows from some senders, by sender and then by bucket.
pub(crate) struct Segment<B = Buffer> {
    pub bytes: B,
    /// Of all pieces, after a 0.
    pub ends: Vec<usize>,
    pub buckets: usize,
    pub rows: usize,
}

impl<B> Segment<B> {
    /// One for each sender.
    pub fn ranges(&self, bucket: usize) -> impl Iterator<Item = Range<usize>> {
        (bucket..self.ends.len() - 1)
            .step_by(self.buckets)
            .map(|piece| self.ends[piece]..self.ends[piece + 1])
    }
}

impl Segment {
    pub fn pieces(&self, bucket: usize) -> impl Iterator<Item = &[u8]> {
        self.ranges(bucket).map(|range| &self.bytes[range])
    }

    pub fn with_room(
        old: Option<Buffer>,
        lengths: impl IntoIterator<Item = usize>,
        buckets: usize,
        rows: usize,
    ) -> Result<Self> {
        let ends = ends_of(lengths);
        Ok(Self { bytes: Buffer::reuse(old, ends[ends.len() - 1])?, ends, buckets, rows })
    }

    /// Every rank's bytes, in one bucket. Its rows are not counted.
    pub fn gather(comm: &Communicator, own: &[u8]) -> Result<Self> {
        let mut lengths = vec![own.len() as u64; comm.size()];
        comm.allgather(&mut lengths)?;
        let lengths = lengths.into_iter().map(|len| len as usize).collect_vec();
        let mut all = Self::with_room(None, lengths.iter().copied(), 1, 0)?;
        comm.allgatherv_into(own, &mut all.bytes, &lengths)?;
        Ok(all)
    }
}

/// Where a row can go: to a bucket of a rank, or to one of two places on the rank that has it.
#[derive(Clone, Copy)]
pub(crate) struct Parts {
    pub rank: usize,
    pub ranks: usize,
    pub buckets: usize,
}

/// The buckets of the rows that stay.
pub(crate) const UNMATCHED: usize = 0;
pub(crate) const HOT: usize = 1;

/// Buffers of earlier waves.
#[derive(Default)]
pub(crate) struct Spares {
    pub own: Option<Buffer>,
    pub staying: Option<Buffer>,
    pub outgoing: Option<Buffer>,
    pub incoming: Option<Buffer>,
    parts: Vec<u32>,
}

/// A wave's rows on the rank that has read them.
pub(crate) struct Packed {
    /// For this rank's own buckets.
    pub own: Segment,
    pub staying: Segment,
    pub outgoing: Outgoing,
}

pub(crate) struct Outgoing {
    /// By receiver.
    segment: Segment,
    rows: Vec<usize>,
}

impl Parts {
    pub fn len(self) -> usize {
        self.ranks * self.buckets
    }

    #[inline(always)]
    pub fn of(self, hash: u64) -> u32 {
        crate::rows::scale((hash >> 32) as u32, self.len()) as u32
    }

    pub fn staying(self, bucket: usize) -> u32 {
        (self.len() + bucket) as u32
    }

    /// `route` fills in the part of each of a chunk's rows.
    pub fn pack(
        self,
        layout: &Layout,
        chunks: &[Chunk],
        spares: &mut Spares,
        mut route: impl FnMut(&Chunk, &mut [u32]),
    ) -> Result<Packed> {
        let (mut all_parts, mut rows, mut sizes) =
            (std::mem::take(&mut spares.parts), vec![0; self.len() + 2], vec![0; self.len() + 2]);
        all_parts.resize(chunks.iter().map(|chunk| chunk.words.len()).sum(), 0);
        let mut unrouted = &mut all_parts[..];
        for chunk in chunks {
            let parts = unrouted.split_off_mut(..chunk.words.len()).unwrap_or_default();
            route(chunk, parts);
            parts.iter().for_each(|&part| rows[part as usize] += 1);
            parts
                .iter()
                .zip(chunk.lengths.iter().flatten())
                .for_each(|(&part, &len)| sizes[part as usize] += len as usize - layout.fixed_len);
        }
        sizes.iter_mut().zip(&rows).for_each(|(size, rows)| *size += rows * layout.fixed_len);

        let mut rows: Vec<usize> =
            rows.chunks(self.buckets).take(self.ranks).map(|buckets| buckets.iter().sum()).collect();
        let own_parts = self.rank * self.buckets..(self.rank + 1) * self.buckets;
        let others = (0..self.len()).map(|part| if own_parts.contains(&part) { 0 } else { sizes[part] });
        let mut own = Segment::with_room(
            spares.own.take(),
            sizes[own_parts.clone()].iter().copied(),
            self.buckets,
            std::mem::take(&mut rows[self.rank]),
        )?;
        let mut segment = Segment::with_room(spares.outgoing.take(), others, self.buckets, 0)?;
        let mut staying =
            Segment::with_room(spares.staying.take(), sizes[self.len()..].iter().copied(), 2, 0)?;
        let starts = |segment: &mut Segment| {
            let start = segment.bytes.as_mut_ptr();
            segment.ends[..segment.ends.len() - 1].iter().map(|&at| start.wrapping_add(at)).collect_vec()
        };
        let mut cursors = [starts(&mut segment), starts(&mut staying)].concat();
        cursors[own_parts].copy_from_slice(&starts(&mut own));

        let (mut targets, mut unpacked) = (Vec::with_capacity(PACKED_TOGETHER), &all_parts[..]);
        for chunk in chunks {
            let parts = unpacked.split_off(..chunk.words.len()).unwrap_or_default();
            for (first, parts) in (0..).step_by(PACKED_TOGETHER).zip(parts.chunks(PACKED_TOGETHER)) {
                let mut claim = |part: u32, len: usize| {
                    let cursor = &mut cursors[part as usize];
                    // There are too many parts for the processor to follow.
                    tutti_kernels::prefetch(cursor.wrapping_add(len + 63));
                    std::mem::replace(cursor, cursor.wrapping_add(len))
                };
                targets.clear();
                match &chunk.lengths {
                    Some(lengths) => targets.extend(
                        parts.iter().zip(&lengths[first..]).map(|(&part, &len)| claim(part, len as usize)),
                    ),
                    None => targets.extend(parts.iter().map(|&part| claim(part, layout.fixed_len))),
                }
                // SAFETY: each target has the room that was claimed for its row.
                unsafe { chunk.write(layout, first..first + parts.len(), &targets) };
            }
        }
        spares.parts = all_parts;
        Ok(Packed { own, staying, outgoing: Outgoing { segment, rows } })
    }
}

/// What this rank has sent, and how long it has taken.
#[derive(Clone, Copy, Default)]
pub(crate) struct Traffic {
    pub bytes: usize,
    pub time: Duration,
}

impl Traffic {
    /// In bytes a second.
    pub fn is_below(self, rate: f64) -> bool {
        self.bytes >= RATE_SAMPLE && (self.bytes as f64) < rate * self.time.as_secs_f64()
    }

    pub fn calls_for_compression(self) -> bool {
        self.is_below(COMPRESS_BELOW)
    }
}

pub(crate) struct Delivery {
    pub incoming: Segment,
    /// Whether any rank has more rows to send.
    pub has_more: bool,
    pub traffic: Traffic,
    pub spare: Buffer,
}

impl Outgoing {
    /// A collective call.
    pub fn send(
        self,
        comm: &Communicator,
        has_more: bool,
        compress: bool,
        spare: Option<Buffer>,
    ) -> Result<Delivery> {
        let (Segment { bytes, ends, buckets, .. }, ranks) = (self.segment, comm.size());
        let shares = (0..ranks).map(|rank| &bytes[ends[rank * buckets]..ends[(rank + 1) * buckets]]);
        // A share that does not shrink goes as it is.
        let shrink = |share: &[u8]| {
            Some(lz4_flex::block::compress(share))
                .filter(|small| small.len() < share.len())
                .unwrap_or_else(|| share.to_vec())
        };
        let compressed = compress.then(|| shares.clone().map(shrink).collect_vec());
        let sent = compressed.as_ref().map_or_else(
            || shares.map(<[u8]>::len).collect_vec(),
            |shares| shares.iter().map(Vec::len).collect(),
        );
        let compressed = compressed.map(|shares| shares.concat());

        let header = |rank: usize| {
            let sizes =
                ends[rank * buckets..=(rank + 1) * buckets].windows(2).map(|piece| piece[1] - piece[0]);
            [has_more.into(), self.rows[rank], sent[rank]]
                .into_iter()
                .chain(sizes)
                .map(|number| number as u64)
        };
        let mut headers = (0..ranks).flat_map(header).collect_vec();
        comm.alltoall(&mut headers)?;
        let headers = headers.into_iter().map(|number| number as usize).collect_vec();
        let column = |index: usize| headers.chunks(3 + buckets).map(move |header| header[index]);
        let sizes = headers.chunks(3 + buckets).flat_map(|header| header[3..].iter().copied());
        let (mut incoming, received) =
            (Segment::with_room(spare, sizes, buckets, column(1).sum())?, column(2).collect_vec());

        let (wire_len, began) = (received.iter().sum(), Instant::now());
        let mut wire = (wire_len < incoming.bytes.len()).then(|| vec![0; wire_len]);
        comm.alltoallv_into(
            compressed.as_deref().unwrap_or(&bytes),
            &sent,
            wire.as_deref_mut().unwrap_or(&mut incoming.bytes),
            &received,
        )?;
        let traffic = Traffic { bytes: sent.iter().sum(), time: began.elapsed() };
        for (rank, (start, end)) in ends_of(received).into_iter().tuple_windows().enumerate() {
            let Some(wire) = &wire else { break };
            let (from, to) = (
                &wire[start..end],
                &mut incoming.bytes[incoming.ends[rank * buckets]..incoming.ends[(rank + 1) * buckets]],
            );
            if from.len() == to.len() {
                to.copy_from_slice(from);
            } else if lz4_flex::block::decompress_into(from, to).ok() != Some(to.len()) {
                return Err(Error::System {
                    action: format!("unpack the rows of rank {rank}"),
                    cause: std::io::ErrorKind::InvalidData.into(),
                });
            }
        }
        Ok(Delivery { incoming, has_more: column(0).any(|flag| flag == 1), traffic, spare: bytes })
    }
}
