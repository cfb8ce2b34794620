//! The kernels, and the GPU that runs them.

use std::ffi::CString;
use std::ops::Deref;
use std::sync::Arc;

use itertools::Itertools;
use strum::VariantArray;
use tutti_cuda::cudarc::driver::CudaStream;
use tutti_cuda::workshop::{Function, Memory, Module, Workshop};

use crate::Result;

const THREADS: usize = 512;
/// The rows that a block holds in its shared memory.
pub(super) const TILE: usize = 7 * THREADS;
pub(super) const MOST_FANOUT: usize = 1024;

#[derive(Clone, Copy, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Kernel {
    TakeFixed,
    TakeLengths,
    SumLengths,
    TakeBytes,
    ScatterMarks,
    MakeWords,
    FlagOrdinary,
    CountBins,
    ScatterBins,
    MarkRows,
    PairByWords,
    PairByKeys,
}

/// The source of the join's kernels.
pub fn module() -> Module<'static> {
    Module {
        main: (c"join.cu", include_str!("join.cu")),
        headers: &[
            (c"columns.cuh", include_str!("columns.cuh")),
            (c"keys.cuh", include_str!("keys.cuh")),
            (c"match.cuh", include_str!("match.cuh")),
            (c"partition.cuh", include_str!("partition.cuh")),
        ],
        definitions: vec![
            format!("THREADS={THREADS}"),
            format!("TILE={TILE}"),
            format!("MOST_BINS={}", MOST_FANOUT + 1),
        ],
    }
}

pub(super) struct Card {
    workshop: Arc<Workshop>,
    kernels: Vec<Function>,
}

/// 0 for none.
pub(super) fn address<'a>(memory: impl Into<Option<&'a Memory>>) -> u64 {
    memory.into().map_or(0, Memory::address)
}

impl Card {
    pub fn new(stream: Arc<CudaStream>) -> Result<Self> {
        let name = |kernel: &Kernel| CString::new(kernel.to_string()).expect("a name has no zeros");
        let names = Kernel::VARIANTS.iter().map(name).collect_vec();
        let kernels = module().load(stream.context(), &names.iter().map(Deref::deref).collect_vec())?;
        Ok(Self { workshop: Workshop::new(stream)?, kernels })
    }

    /// Runs a block for each tile of so many rows.
    ///
    /// # Safety
    /// The words must be the fields of the kernel's structure, and each array as long as they say.
    pub unsafe fn run(&self, kernel: Kernel, rows: usize, words: &[u64]) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.launch(self.kernels[kernel as usize], rows.div_ceil(TILE), THREADS, words) }?)
    }

    pub fn wait(&self) -> Result<()> {
        Ok(self.stream().synchronize().map_err(tutti_cuda::Error::from)?)
    }
}

impl Deref for Card {
    type Target = Arc<Workshop>;

    fn deref(&self) -> &Arc<Workshop> {
        &self.workshop
    }
}
