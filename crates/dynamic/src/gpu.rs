//! Takes calls from any of the caller's streams. The GPU's handle has a stream of its own, which events tie to them.

use std::sync::{Arc, Mutex};

use tutti_ccl::Communicator;
use tutti_cuda::cudarc::driver::{CudaContext, CudaEvent, CudaStream, result, sys};
use tutti_cuda::{DetachedGpu, GpuCommunicator};

use crate::{Result, fail, lock};

/// Where a call on device memory runs.
#[derive(Debug, Clone, Copy)]
pub struct OnGpu {
    /// The GPU's number. `None`, for a call with no buffer, means that of earlier calls, or else the rank's turn.
    pub device: Option<usize>,
    /// The `CUstream` whose earlier work the call follows.
    pub stream: usize,
    /// Whether the call is over only when the GPU has done it. Otherwise it is when the stream's later work will follow it.
    pub synchronize: bool,
}

/// Gives the thread its CUDA context back, so that a call does not change the caller's current GPU.
pub(crate) struct Visit(Option<sys::CUcontext>);

impl Visit {
    /// The driver must be there.
    pub fn begin() -> Self {
        Self(result::ctx::get_current().ok().flatten())
    }

    pub fn to(context: &CudaContext) -> Result<Self> {
        let visit = Self::begin();
        Ok(context.bind_to_thread().map(|()| visit)?)
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        // SAFETY: the context was current a moment ago, and is the caller's to keep alive.
        self.0.map(|context| unsafe { result::ctx::set_current(context) });
    }
}

/// A value of cudarc's, which binds its context to the thread that drops it.
pub(crate) struct Visiting<T>(Option<T>);

impl<T> Visiting<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T> std::ops::Deref for Visiting<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only dropping takes it")
    }
}

impl<T> Drop for Visiting<T> {
    fn drop(&mut self) {
        let _visit = Visit::begin();
        self.0 = None;
    }
}

pub(crate) type SharedGpu = Arc<Visiting<Gpu>>;

/// # Safety
/// `stream` must be a stream of the context, and outlive the result.
pub(crate) unsafe fn borrow_stream(context: &Arc<CudaContext>, stream: usize) -> Arc<CudaStream> {
    // SAFETY: the caller's promise.
    unsafe { context.wrap_borrowed_stream(std::ptr::with_exposed_provenance_mut(stream)) }
}

/// A communicator's GPU.
pub(crate) struct Gpu {
    pub stream: Arc<CudaStream>,
    /// Made by the first collective call, and away during each.
    handle: Mutex<Option<DetachedGpu>>,
}

impl Gpu {
    pub fn open(comm: &Communicator, device: Option<usize>) -> Result<Self> {
        tutti_cuda::device_count()?;
        let _visit = Visit::begin();
        let context = device.map_or_else(|| tutti_cuda::open_device_for(comm), tutti_cuda::open_device)?;
        // SAFETY: all memory that this context value allocates is used on the one stream below.
        unsafe { context.disable_event_tracking() };
        Ok(Self { stream: context.new_stream()?, handle: Mutex::default() })
    }

    pub fn context(&self) -> &Arc<CudaContext> {
        self.stream.context()
    }

    /// Marks how far the caller's stream is.
    ///
    /// # Safety
    /// The stream must be one of this GPU.
    pub unsafe fn mark(&self, stream: usize) -> Result<CudaEvent> {
        // SAFETY: the caller's promise.
        Ok(unsafe { borrow_stream(self.context(), stream) }.record_event(None)?)
    }

    /// A collective call.
    pub fn with_handle<R>(
        &self,
        comm: &Communicator,
        work: impl FnOnce(&mut GpuCommunicator) -> Result<R>,
    ) -> Result<R> {
        // They need the lock too.
        comm.wait_for_background();
        let mut slot = lock(&self.handle);
        let mut handle = match slot.take() {
            Some(detached) => detached.attach(comm),
            None => GpuCommunicator::new(comm, self.stream.clone())?,
        };
        let outcome = work(&mut handle);
        *slot = Some(handle.detach());
        outcome
    }

    /// Enqueues `work` after `ready`. Returns the event at which it is done, unless it has waited for that.
    pub fn enqueue(
        &self,
        comm: &Communicator,
        (ready, synchronize): (&CudaEvent, bool),
        work: impl FnOnce(&mut GpuCommunicator) -> Result<()>,
    ) -> Result<Option<CudaEvent>> {
        self.with_handle(comm, |handle| {
            self.stream.wait(ready)?;
            // After a failure the caller is free to reuse its buffers, so nothing may be left in the stream.
            work(handle).map_err(|error| fail(comm, error)).inspect_err(|_| _ = self.stream.synchronize())?;
            if synchronize {
                handle.synchronize().map(|()| None)
            } else {
                Ok(Some(self.stream.record_event(None)?))
            }
        })
    }

    /// Passes on what a kernel has found, unless a call is under way, which does that itself.
    pub fn check(&self, comm: &Communicator) -> Result<()> {
        let Ok(mut slot) = self.handle.try_lock() else { return Ok(()) };
        let handle = slot.take().map(|detached| detached.attach(comm));
        let outcome = handle.as_ref().map_or(Ok(()), GpuCommunicator::check);
        *slot = handle.map(GpuCommunicator::detach);
        outcome
    }
}
