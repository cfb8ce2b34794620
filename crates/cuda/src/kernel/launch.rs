//! Keeps programs on the device, and launches them.

use std::hash::Hash;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::{CudaStream, sys};
use rustc_hash::FxHashMap;

use super::{Function, Image, MAX_PEERS, PACKET_BYTES, Protocol, THREADS, stages_at};
use crate::driver::{self, Scratch};
use crate::{Error, Result};

/// How many programs stay on the device, besides those of graphs.
const KEPT: usize = 256;

/// For each rank, the addresses of its input, output, shelf and arena.
pub(crate) type Areas = [[u64; 4]; MAX_PEERS];

#[repr(C)]
struct Launch {
    words: u64,
    board: u64,
    patience_ns: u64,
    first: u64,
    limit: u64,
    run_len: u64,
    run_shelf_bytes: u64,
    areas: Areas,
    segment_len: u32,
    segments_in_run: u32,
    segments: u32,
    ranks: u32,
    stages_at: u32,
    protocol: Protocol,
    heeds_alarm: u32,
    padding: u32,
    members: [[u32; 3]; MAX_PEERS],
}

/// What all launches of a handle have in common.
#[derive(Clone, Copy, Default)]
pub(crate) struct Venue {
    pub board: u64,
    pub patience: Duration,
    pub ranks: usize,
    /// The most blocks that each rank can have while all are resident.
    pub blocks: usize,
}

/// The part of the data that a launch does.
#[derive(Clone)]
pub(crate) struct Scope {
    /// Of each pass.
    pub elements: Range<usize>,
    /// How often the programs are repeated, and how far apart in the buffers and on the shelves.
    pub runs: usize,
    pub run_len: usize,
    pub run_shelf_bytes: usize,
    /// Whether a peer may have given up before the launch begins, and taken back its buffers.
    pub heeds_alarm: bool,
}

impl Scope {
    pub const ALL: Self =
        Self { elements: 0..usize::MAX, runs: 1, run_len: 0, run_shelf_bytes: 0, heeds_alarm: false };
}

/// An image on the device.
pub(crate) struct Loaded {
    pub image: Image,
    words: Scratch,
}

/// What has been made for the device, by some key.
pub(crate) struct Programs<K, V> {
    stream: Arc<CudaStream>,
    /// For uploads while the stream is captured.
    side_stream: Option<Arc<CudaStream>>,
    /// Those of graphs are never freed before the handle.
    kept: [FxHashMap<K, Arc<V>>; 2],
}

impl<K: Hash + Eq, V> Programs<K, V> {
    pub fn new(stream: Arc<CudaStream>) -> Self {
        Self { stream, side_stream: None, kept: Default::default() }
    }

    /// `make` is given the stream on which to upload.
    pub fn get(
        &mut self,
        key: K,
        captured: bool,
        make: impl FnOnce(&Arc<CudaStream>) -> Result<V>,
    ) -> Result<Arc<V>> {
        let kept = &mut self.kept[usize::from(captured)];
        if let Some(found) = kept.get(&key) {
            return Ok(found.clone());
        }
        driver::beside_captures(|| {
            let made = if captured {
                let side = match &mut self.side_stream {
                    Some(side) => side,
                    none => none.insert(self.stream.context().new_stream()?),
                };
                make(side).and_then(|made| Ok(side.synchronize().map(|()| made)?))
            } else {
                if kept.len() >= KEPT {
                    kept.clear();
                }
                make(&self.stream)
            };
            Ok(kept.entry(key).or_insert(Arc::new(made?)).clone())
        })
    }
}

impl Loaded {
    pub fn new(image: Image, stream: &Arc<CudaStream>) -> Result<Self> {
        let bytes = if image.words.is_empty() { &[0] } else { bytemuck::cast_slice::<_, u8>(&image.words) };
        Ok(Self { words: Scratch::of(stream.clone_htod(bytes)?), image })
    }

    /// Runs some of the programs in one launch. `members` gives the rank and the program of each.
    ///
    /// # Safety
    /// The areas must be valid for the image and the scope until the launch has ended, and so must `self`.
    /// If the image has waits, the other ranks must run theirs with the same venue and scope.
    pub unsafe fn launch(
        &self,
        (stream, function, venue): (&CudaStream, Function, &Venue),
        members: impl Iterator<Item = (usize, usize)>,
        areas: &Areas,
        scope: &Scope,
    ) -> Result<()> {
        let Image { protocol, segment_len, longest, .. } = self.image;
        let in_run =
            longest.min(scope.elements.end).saturating_sub(scope.elements.start).div_ceil(segment_len).max(1);
        let too_many = |_| Error::invalid("the schedule cuts the data into more than 2^31 segments".into());
        let segments = i32::try_from(in_run * scope.runs).map_err(too_many)? as u32;
        let mut launch = Launch {
            words: self.words.address,
            board: venue.board,
            patience_ns: venue.patience.as_nanos().try_into().unwrap_or(u64::MAX),
            first: scope.elements.start as u64,
            limit: scope.elements.end as u64,
            run_len: scope.run_len as u64,
            run_shelf_bytes: scope.run_shelf_bytes as u64,
            areas: *areas,
            segment_len: segment_len as u32,
            segments_in_run: in_run as u32,
            segments,
            ranks: venue.ranks as u32,
            stages_at: stages_at(venue.ranks) as u32,
            protocol,
            heeds_alarm: scope.heeds_alarm.into(),
            padding: 0,
            members: Default::default(),
        };
        let mut count = 0;
        for (rank, program) in members.map(|(rank, program)| (rank, &self.image.programs[program])) {
            launch.members[count] = [rank as u32, program.start, program.end];
            count += usize::from(protocol != Protocol::Free || !program.is_empty());
        }
        let blocks = if protocol == Protocol::Free { segments } else { segments.min(venue.blocks as u32) };
        let shared = if protocol == Protocol::Packets { (venue.ranks * PACKET_BYTES) as u32 } else { 0 };
        let (parameters, stream, threads) =
            (&mut [(&raw mut launch).cast()], stream.cu_stream(), THREADS as u32);
        // SAFETY: the parameter matches the kernel's, and the rest is the caller's promise.
        let launched = unsafe {
            match count as u32 {
                0 => return Ok(()),
                // Ranks that wait for each other within a launch must all be resident.
                ranks @ 2.. if protocol != Protocol::Free => sys::cuLaunchCooperativeKernel(
                    function.0,
                    blocks,
                    ranks,
                    1,
                    threads,
                    1,
                    1,
                    shared,
                    stream,
                    parameters.as_mut_ptr(),
                ),
                ranks => sys::cuLaunchKernel(
                    function.0,
                    blocks,
                    ranks,
                    1,
                    threads,
                    1,
                    1,
                    shared,
                    stream,
                    parameters.as_mut_ptr(),
                    null_mut(),
                ),
            }
        };
        Ok(launched.result()?)
    }
}
