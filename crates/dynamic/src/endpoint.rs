//! A rank's one handle for calls on any memory.

use std::cell::OnceCell;
use std::sync::Arc;

use tutti_ccl::{Communicator, Message};

use crate::gpu::{Gpu, SharedGpu, Visit, Visiting, borrow_stream};
use crate::pending::{InFlight, Landing};
use crate::transfer::Parcel;
use crate::{Arrived, Error, Keep, OnGpu, Operation, Pending, Result, SharedMemory, Transfer, fail};

/// A communicator, and the GPU that its first call on device memory has used.
///
/// Calls on both kinds of memory keep one order, and any error fails the communicator on all ranks.
pub struct Endpoint {
    /// Before the communicator, which its handle reports to.
    gpu: OnceCell<SharedGpu>,
    comm: Communicator,
}

impl Endpoint {
    /// It touches no GPU yet.
    pub fn new(comm: Communicator) -> Self {
        Self { gpu: OnceCell::new(), comm }
    }

    /// For all that takes no buffer.
    #[inline]
    pub fn comm(&self) -> &Communicator {
        &self.comm
    }

    /// Returns the communicator's error, if any. The output of a call that does not synchronize counts
    /// only if this succeeds after the stream has passed it.
    pub fn check(&self) -> Result<()> {
        self.gpu.get().map_or(Ok(()), |gpu| gpu.check(&self.comm))?;
        Ok(self.comm.check()?)
    }

    /// Memory that peers use without a copy. On a GPU, this is a collective call.
    pub fn alloc(&self, bytes: usize, device: Option<usize>) -> Result<SharedMemory> {
        if device.is_none() {
            return Ok(SharedMemory::on_host(self.comm.alloc(bytes)?));
        }
        self.on_gpu(device, |gpu| {
            Ok(SharedMemory::on_gpu(gpu.with_handle(&self.comm, |handle| handle.alloc(bytes))?, &gpu.stream))
        })
    }

    /// Runs a collective.
    ///
    /// # Safety
    /// The buffers must be valid, and left alone, until the call is over. A stream must be one of their GPU.
    #[inline]
    pub unsafe fn run(&self, operation: &Operation) -> Result<()> {
        let comm = &self.comm;
        // SAFETY: the caller's promise.
        unsafe {
            match operation.gpu {
                None => operation.carry_out(comm, &mut &*comm).map_err(|error| self.fail(error)),
                Some(place) => self.run_on_gpu(operation, place),
            }
        }
    }

    unsafe fn run_on_gpu(
        &self,
        operation: &Operation,
        OnGpu { device, stream, synchronize }: OnGpu,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        self.on_gpu(device, |gpu| unsafe {
            let done = gpu.enqueue(&self.comm, (&gpu.mark(stream)?, synchronize), |handle| {
                operation.carry_out(&self.comm, handle)
            })?;
            Ok(done.map_or(Ok(()), |done| borrow_stream(gpu.context(), stream).wait(&done))?)
        })
    }

    /// Starts a collective that goes on in the background.
    ///
    /// # Safety
    /// As for [`run`](Self::run), and `keep` must keep the buffers valid.
    pub unsafe fn start(&self, operation: Operation, keep: Keep) -> Result<Pending> {
        let mark = |place: OnGpu| {
            // SAFETY: the caller's promise.
            self.on_gpu(place.device, |gpu| Ok((gpu.clone(), unsafe { gpu.mark(place.stream) }?, place)))
        };
        let on_gpu = operation.gpu.map(mark).transpose()?;
        let carry_out = move |comm: &Communicator| {
            let Some((gpu, ready, OnGpu { stream, synchronize, .. })) = on_gpu else {
                // SAFETY: the caller's promise, and this closure owns `keep`.
                return unsafe { operation.carry_out(comm, &mut &*comm) }
                    .map(|()| Landing::Over { _keep: keep });
            };
            let _visit = Visit::to(gpu.context())?;
            // SAFETY: as above, and a call in flight takes `keep` over.
            Ok(
                match gpu.enqueue(comm, (&ready, synchronize), |handle| unsafe {
                    operation.carry_out(comm, handle)
                })? {
                    Some(done) => Landing::InFlight(InFlight {
                        gpu,
                        done: Visiting::new(done),
                        stream,
                        keep: Some(keep),
                    }),
                    None => Landing::Over { _keep: keep },
                },
            )
        };
        let request = self.comm.spawn(|comm| Ok(carry_out(comm).map_err(|error| fail(comm, error))));
        Ok(Pending::collective(request, &self.comm))
    }

    /// Sends and receives some messages, all at once. Returns what the last receive has got.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    pub unsafe fn transfer<const N: usize>(&self, transfers: [Transfer; N]) -> Result<Option<Arrived>> {
        // SAFETY: the caller's promise.
        let packed = transfers
            .into_iter()
            .map(|transfer| unsafe { self.pack(transfer) })
            .collect::<Result<Vec<_>>>()?;
        // SAFETY: the same, and each parcel owns any other buffer that its message has.
        let receipts = unsafe { self.comm.transfer_raw::<N>(std::array::from_fn(|index| packed[index].1)) }?;
        let mut unpacked =
            packed.into_iter().zip(receipts).map(|((parcel, _), receipt)| parcel.unpack(receipt));
        unpacked.try_fold(None, |last, arrived| Ok(arrived?.or(last))).map_err(|error| self.fail(error))
    }

    /// Starts a message that goes on in the background. A receive reaches device memory only in the wait for it.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    pub unsafe fn start_transfer(&self, transfer: Transfer, keep: Keep) -> Result<Pending> {
        // SAFETY: the caller's promise, and the parcel owns any other buffer that the message has.
        unsafe {
            let (parcel, message) = self.pack(transfer)?;
            Ok(Pending::message(self.comm.start_raw(message, (parcel, keep)), &self.comm))
        }
    }

    unsafe fn pack(&self, transfer: Transfer) -> Result<(Parcel, Message)> {
        // SAFETY: the caller's promise.
        unsafe {
            let stream = |place: OnGpu| {
                self.on_gpu(place.device, |gpu| Ok(borrow_stream(gpu.context(), place.stream)))
            };
            Parcel::pack(transfer, transfer.gpu.map(stream).transpose()?).map_err(|error| self.fail(error))
        }
    }

    /// Fails the communicator on all ranks, after the non-blocking calls that are under way. Returns the error to report.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        self.comm.wait_for_background();
        self.fail_now(error)
    }

    /// The same, but the calls under way fail too.
    pub fn fail_now(&self, error: Error) -> Error {
        fail(&self.comm, error)
    }

    fn on_gpu<R>(&self, device: Option<usize>, work: impl FnOnce(&SharedGpu) -> Result<R>) -> Result<R> {
        let visit = || {
            self.comm.check()?;
            let gpu = match self.gpu.get() {
                Some(gpu) => gpu,
                None => Gpu::open(&self.comm, device)
                    .map(|gpu| self.gpu.get_or_init(|| Arc::new(Visiting::new(gpu))))?,
            };
            let own = gpu.context().ordinal();
            if let Some(other) = device.filter(|&device| device != own) {
                return Err(Error::invalid(format!(
                    "a buffer is on GPU {other}, but this communicator uses GPU {own}"
                )));
            }
            let _visit = Visit::to(gpu.context())?;
            work(gpu)
        };
        visit().map_err(|error| self.fail(error))
    }
}
