//! Keeps the rows that a rank has received: in memory, or else in a file that has no name, so that none is ever left behind.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::buffer::Buffer;
use crate::exchange::Segment;
use crate::hash_table::{BYTES_PER_ROW, MOST_ROWS};
use crate::{Error, Result};

pub(crate) struct Store {
    pub in_memory: Vec<Segment>,
    /// Each with its place in the file.
    on_disk: Vec<Segment<usize>>,
    file: Option<File>,
    folder: PathBuf,
    /// What the rows may take, with their hash table.
    pub room: usize,
    pub rows: usize,
    pub bytes: usize,
}

impl Store {
    pub fn new(room: usize, folder: &Path) -> Self {
        Self {
            in_memory: Vec::new(),
            on_disk: Vec::new(),
            file: None,
            folder: folder.into(),
            room,
            rows: 0,
            bytes: 0,
        }
    }

    pub fn has_spilled(&self) -> bool {
        self.file.is_some()
    }

    fn failure(&self, cause: std::io::Error) -> Error {
        Error::System { action: format!("spill rows to {}", self.folder.display()), cause }
    }

    /// Once there is no room, all goes to disk. Returns the segment's buffer if it is free again.
    pub fn add(&mut self, segment: Segment) -> Result<Option<Buffer>> {
        if segment.bytes.is_empty() {
            return Ok(Some(segment.bytes));
        }
        (self.rows, self.bytes) = (self.rows + segment.rows, self.bytes + segment.bytes.len());
        self.in_memory.push(segment);
        if self.bytes + self.rows * BYTES_PER_ROW <= self.room && self.rows <= MOST_ROWS {
            return Ok(None);
        }
        let file = self
            .file
            .take()
            .map_or_else(|| tempfile::tempfile_in(&self.folder), Ok)
            .map_err(|cause| self.failure(cause))?;
        let mut free = None;
        for Segment { bytes, ends, buckets, rows } in std::mem::take(&mut self.in_memory) {
            let start = self.on_disk.last().map_or(0, |last| last.bytes + last.ends[last.ends.len() - 1]);
            file.write_all_at(&bytes, start as u64).map_err(|cause| self.failure(cause))?;
            self.on_disk.push(Segment { bytes: start, ends, buckets, rows });
            free = Some(bytes);
        }
        self.file = Some(file);
        Ok(free)
    }

    /// Where a bucket's rows are in the file, in runs of whole rows that take at most so many bytes, or one piece.
    pub fn runs(&self, bucket: usize, most_bytes: usize) -> Vec<Vec<Range<usize>>> {
        let pieces = self.on_disk.iter().flat_map(|segment| {
            segment.ranges(bucket).map(|range| segment.bytes + range.start..segment.bytes + range.end)
        });
        let (mut runs, mut bytes) = (vec![Vec::new()], 0);
        for piece in pieces.filter(|piece| !piece.is_empty()) {
            if bytes > 0 && bytes + piece.len() > most_bytes {
                (bytes, _) = (0, runs.push(Vec::new()));
            }
            bytes += piece.len();
            runs.last_mut().into_iter().for_each(|run| run.push(piece.clone()));
        }
        runs
    }

    /// The rows of one of a bucket's runs. If nothing has been spilled, its one empty run stands for all rows.
    pub fn pieces<'a>(
        &'a self,
        bucket: usize,
        run: &[Range<usize>],
        buffer: &'a mut Option<Buffer>,
    ) -> Result<Vec<&'a [u8]>> {
        let Some(file) = &self.file else {
            return Ok(self.in_memory.iter().flat_map(|segment| segment.pieces(bucket)).collect());
        };
        let (mut rows, mut at) = (Buffer::reuse(buffer.take(), run.iter().map(Range::len).sum())?, 0);
        for piece in run {
            file.read_exact_at(&mut rows[at..][..piece.len()], piece.start as u64)
                .map_err(|cause| self.failure(cause))?;
            at += piece.len();
        }
        Ok(vec![buffer.insert(rows)])
    }

    /// Shows all rows of a bucket, wherever they are.
    pub fn scan(&self, bucket: usize, mut see: impl FnMut(&[u8])) -> Result<()> {
        let runs = self.runs(bucket, self.room);
        runs.iter().try_for_each(|run| {
            self.pieces(bucket, run, &mut None).map(|pieces| pieces.into_iter().for_each(&mut see))
        })
    }
}
