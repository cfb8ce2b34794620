//! Runs a call piece by piece through a *window*: memory that the transport can use, unlike the caller's.

use cudarc::driver::CudaStream;
use tutti_ccl::schedule::Collective;
use tutti_ccl::schedule::plan::Area;

use crate::job::{Job, OwnedCounts};
use crate::{Error, Result, driver};

/// The same elements of every block. It is a call of its own.
pub(crate) struct Slice {
    first: usize,
    pub counts: OwnedCounts,
}

/// At least one slice, each with at most `bytes` in any rank's input or output.
pub(crate) fn slices<'a>(job: &Job<'a>, bytes: usize) -> Result<impl Iterator<Item = Slice> + use<'a>> {
    let (counts, blocks) = (job.counts, job.collective.most_blocks());
    match bytes / blocks / 16 * 16 / job.call.dtype.size() {
        0 => Err(Error::invalid(format!(
            "{blocks} blocks in a buffer are too many; the limit is {}",
            bytes / 16
        ))),
        len => Ok((0..counts.largest().max(1)).step_by(len).map(move |first| Slice {
            first,
            counts: OwnedCounts::map(counts, |count| count.saturating_sub(first).min(len)),
        })),
    }
}

impl Slice {
    /// Copies the slice of the input to a window, or that of the output from one.
    ///
    /// # Safety
    /// The job's buffers and the window must be valid until the stream has passed the copies.
    pub unsafe fn copy(&self, job: &Job, stream: &CudaStream, area: Area, window: u64) -> Result<()> {
        let Job { collective, counts, .. } = *job;
        let (rank, element, is_input) = (job.rank(), job.call.dtype.size(), area == Area::Input);
        let (blocks, block_id): (_, fn(_, _, _) -> _) = match is_input {
            true => (collective.input_blocks(rank), Collective::input_block_id),
            false => (collective.output_blocks(rank), Collective::output_block_id),
        };
        // Where each copy starts in the buffer and in the window, and its length. Neighbours are joined.
        let (mut copies, mut in_buffer, mut in_window) = (Vec::<[usize; 3]>::new(), self.first, 0);
        for id in (0..blocks).map(|block| block_id(collective, rank, block)) {
            match (self.counts.get().of(id), copies.last_mut()) {
                (0, _) => {}
                (len, Some([start, _, joined])) if *start + *joined == in_buffer => *joined += len,
                (len, _) => copies.push([in_buffer, in_window, len]),
            }
            (in_buffer, in_window) = (in_buffer + counts.of(id), in_window + self.counts.get().of(id));
        }
        copies.into_iter().try_for_each(|copy| {
            let [in_buffer, in_window, bytes] = copy.map(|elements| (elements * element) as u64);
            let ends = [job.buffers[usize::from(!is_input)] + in_buffer, window + in_window];
            // SAFETY: the caller's promise, and the range lies within a slice.
            unsafe {
                driver::copy(
                    stream,
                    ends[usize::from(!is_input)],
                    ends[usize::from(is_input)],
                    bytes as usize,
                )
            }
        })
    }
}
