//! Keeps the rows that a rank has received: in memory while there is room, and the rest in a file that has no name, so that
//! none is ever left behind.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use crate::buffer::Buffer;
use crate::exchange::Segment;
use crate::rows::{Layout, Row, hash, scale};
use crate::{Error, Options, Result};

/// Rows are not cut into so many buckets that each piece is smaller, as each has an entry in memory and a read of its own.
pub(crate) const LEAST_PIECE: usize = 1 << 10;

pub(crate) struct Store {
    pub in_memory: Vec<Segment>,
    /// Each with its place in the file.
    on_disk: Vec<Segment<usize>>,
    file: Option<File>,
    folder: PathBuf,
    /// What is left of the memory that the rows may take.
    pub room: usize,
    pub rows: usize,
    pub bytes: usize,
}

/// Whole rows.
#[derive(Clone)]
pub(crate) enum Piece<'a> {
    InMemory(&'a [u8]),
    OnDisk(Range<usize>),
}

impl Piece<'_> {
    pub fn len(&self) -> usize {
        match self {
            Self::InMemory(bytes) => bytes.len(),
            Self::OnDisk(range) => range.len(),
        }
    }
}

impl Store {
    pub fn new(room: usize, options: &Options) -> Self {
        Self::in_folder(room, options.spill_folder.clone().unwrap_or_else(std::env::temp_dir))
    }

    fn in_folder(room: usize, folder: PathBuf) -> Self {
        Self { in_memory: Vec::new(), on_disk: Vec::new(), file: None, folder, room, rows: 0, bytes: 0 }
    }

    pub fn spilled_bytes(&self) -> usize {
        self.on_disk.last().map_or(0, |last| last.bytes + last.ends[last.ends.len() - 1])
    }

    fn failure(&self, cause: std::io::Error) -> Error {
        Error::System { action: format!("spill rows to {}", self.folder.display()), cause }
    }

    /// Returns the segment's buffer if it is free again.
    pub fn add(&mut self, segment: Segment) -> Result<Option<Buffer>> {
        if segment.bytes.is_empty() {
            return Ok(Some(segment.bytes));
        }
        (self.rows, self.bytes) = (self.rows + segment.rows, self.bytes + segment.bytes.len());
        if let Some(left) = self.room.checked_sub(segment.bytes.len()) {
            self.room = left;
            self.in_memory.push(segment);
            return Ok(None);
        }
        let (Segment { bytes, ends, buckets, rows }, start) = (segment, self.spilled_bytes());
        let file = self.file.take().map_or_else(|| tempfile::tempfile_in(&self.folder), Ok);
        let written = file.and_then(|file| self.file.insert(file).write_all_at(&bytes, start as u64));
        written.map_err(|cause| self.failure(cause))?;
        self.on_disk.push(Segment { bytes: start, ends, buckets, rows });
        Ok(Some(bytes))
    }

    /// The rows of some buckets.
    pub fn pieces(&self, buckets: Range<usize>) -> impl Iterator<Item = Piece<'_>> {
        let of_bucket = move |bucket| {
            let on_disk = self.on_disk.iter().flat_map(move |segment| {
                segment
                    .ranges(bucket)
                    .map(|range| Piece::OnDisk(segment.bytes + range.start..segment.bytes + range.end))
            });
            self.in_memory
                .iter()
                .flat_map(move |segment| segment.pieces(bucket))
                .map(Piece::InMemory)
                .chain(on_disk)
        };
        buckets.flat_map(of_bucket).filter(|piece| piece.len() > 0)
    }

    /// The same in runs that take at most so many bytes, or are one piece. There is at least one run.
    pub fn runs(&self, buckets: Range<usize>, most_bytes: usize) -> Vec<Vec<Piece<'_>>> {
        let (mut runs, mut run, mut bytes) = (Vec::new(), Vec::new(), 0);
        for piece in self.pieces(buckets) {
            if bytes > 0 && bytes + piece.len() > most_bytes {
                runs.push(std::mem::take(&mut run));
                bytes = 0;
            }
            bytes += run.push_mut(piece).len();
        }
        runs.push(run);
        runs
    }

    /// The bytes of a run. Those on disk are read into the buffer.
    pub fn read<'a>(&self, run: &[Piece<'a>], buffer: &'a mut Option<Buffer>) -> Result<Vec<&'a [u8]>> {
        let (mut pieces, mut ranges) = (Vec::new(), Vec::new());
        for piece in run {
            match piece {
                Piece::InMemory(bytes) => pieces.push(*bytes),
                Piece::OnDisk(range) => ranges.push(range),
            }
        }
        let Some(file) = self.file.as_ref().filter(|_| !ranges.is_empty()) else { return Ok(pieces) };
        let (mut rows, mut at) =
            (Buffer::reuse(buffer.take(), ranges.iter().map(|range| range.len()).sum())?, 0);
        for range in ranges {
            file.read_exact_at(&mut rows[at..][..range.len()], range.start as u64)
                .map_err(|cause| self.failure(cause))?;
            at += range.len();
        }
        pieces.push(buffer.insert(rows));
        Ok(pieces)
    }

    /// Spreads a bucket's rows over the buckets of a new store on disk, by hashes that differ with the `depth`.
    pub fn split(
        &self,
        bucket: usize,
        layout: &Layout,
        (buckets, depth): (usize, u64),
        run_bytes: usize,
    ) -> Result<Self> {
        let (mut finer, mut read, mut spare) = (Self::in_folder(0, self.folder.clone()), None, None);
        for run in self.runs(bucket..bucket + 1, run_bytes) {
            let pieces = self.read(&run, &mut read)?;
            let place = |row: Row| scale((hash(hash(row.word()) ^ depth) >> 32) as u32, buckets);
            let rows = || {
                pieces
                    .iter()
                    .flat_map(|piece| layout.rows(piece))
                    .map(|row| (place(row), layout.bytes_of(row)))
            };
            let mut sizes = vec![0; buckets];
            let count = rows().inspect(|(place, row)| sizes[*place] += row.len()).count();
            let mut segment = Segment::with_room(spare.take(), sizes, buckets, count)?;
            let mut ends = segment.ends.clone();
            for (place, row) in rows() {
                segment.bytes[ends[place]..][..row.len()].copy_from_slice(row);
                ends[place] += row.len();
            }
            spare = finer.add(segment)?;
        }
        Ok(finer)
    }

    /// Shows all rows of a bucket, wherever they are.
    pub fn scan(&self, bucket: usize, mut see: impl FnMut(&[u8])) -> Result<()> {
        let mut buffer = None;
        self.pieces(bucket..bucket + 1).try_for_each(|piece| {
            self.read(&[piece], &mut buffer).map(|pieces| pieces.into_iter().for_each(&mut see))
        })
    }
}
