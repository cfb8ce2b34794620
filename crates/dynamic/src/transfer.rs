//! Messages. Those in device memory travel through the host's.

use std::sync::Arc;

use tutti_ccl::{Direction, Message, Receipt};
use tutti_cuda::cudarc::driver::CudaStream;

use crate::gpu::Visit;
use crate::memory::{enqueue_copy, pointer};
use crate::{Error, Item, OnGpu, Region, Result};

/// A send or a receive.
#[derive(Debug, Clone, Copy)]
pub struct Transfer {
    /// Which of the two.
    pub direction: Direction,
    /// The other rank or, for a receive, [`Message::ANY_RANK`].
    pub peer: usize,
    /// A receive takes only messages with its tag.
    pub tag: u32,
    /// What the buffer holds.
    pub item: Item,
    /// The buffer.
    pub region: Region,
    /// Whether a message that is shorter than the buffer is an error.
    pub must_fill: bool,
    /// `None` on the host. A message always waits for the stream.
    pub gpu: Option<OnGpu>,
}

/// What a receive has got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Arrived {
    /// The sender.
    pub source: usize,
    /// The number of items.
    pub len: usize,
}

/// A transfer that has a buffer on the host.
pub(crate) struct Parcel {
    transfer: Transfer,
    detour: Option<(Arc<CudaStream>, Vec<u64>)>,
}

impl Parcel {
    /// `stream` is the caller's, if the buffer is on a GPU.
    ///
    /// # Safety
    /// The buffer and the stream must stay valid until the parcel is dropped.
    pub unsafe fn pack(transfer: Transfer, stream: Option<Arc<CudaStream>>) -> Result<(Self, Message)> {
        let Transfer { direction, peer, tag, item, region, .. } = transfer;
        let too_large =
            || Error::invalid(format!("{direction}: {} x {item} is more than memory holds", region.len));
        let bytes = region.len.checked_mul(item.bytes()).ok_or_else(too_large)?;
        let room = || bytemuck::try_zeroed_vec(bytes.div_ceil(size_of::<u64>())).map_err(|()| too_large());
        let mut parcel =
            Self { transfer, detour: stream.map(|stream| room().map(|words| (stream, words))).transpose()? };
        if direction == Direction::Out {
            parcel.copy(bytes)?;
        }
        let buffer =
            parcel.detour.as_mut().map_or(pointer(region.address), |(_, words)| words.as_mut_ptr().cast());
        Ok((parcel, Message { direction, peer, tag: tag.into(), dtype: item.elements().0, buffer, bytes }))
    }

    pub fn unpack(mut self, Receipt { peer, bytes }: Receipt) -> Result<Option<Arrived>> {
        if self.transfer.direction == Direction::Out {
            return Ok(None);
        }
        let Transfer { item, region, must_fill, .. } = self.transfer;
        let len = bytes / item.bytes().max(1);
        if must_fill && len != region.len {
            return Err(Error::invalid(format!(
                "rank {peer} sent {len} x {item}, but the receive expects {}",
                region.len
            )));
        }
        self.copy(bytes)?;
        Ok(Some(Arrived { source: peer, len }))
    }

    fn copy(&mut self, bytes: usize) -> Result<()> {
        let Some((stream, words)) = self.detour.as_mut().filter(|_| bytes > 0) else { return Ok(()) };
        let _visit = Visit::to(stream.context())?;
        let (device, host) = (self.transfer.region.address, words.as_mut_ptr().expose_provenance() as u64);
        let (from, to) =
            if self.transfer.direction == Direction::Out { (device, host) } else { (host, device) };
        // SAFETY: `pack` vouches for the device's buffer, a message fits both, and the copy is awaited.
        unsafe { enqueue_copy(stream, from, to, bytes) }?;
        Ok(stream.synchronize()?)
    }
}
