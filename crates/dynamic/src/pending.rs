//! Calls that go on in the background.

use tutti_ccl::{AbortHandle, Communicator, Receipt, Request};
use tutti_cuda::cudarc::driver::CudaEvent;

use crate::gpu::{SharedGpu, Visit, Visiting, borrow_stream};
use crate::transfer::Parcel;
use crate::{Arrived, Result};

/// Whatever keeps a call's buffers alive. It may be dropped on any thread.
pub type Keep = Box<dyn Send>;

/// A call that is in the GPU's stream.
pub(crate) struct InFlight {
    pub gpu: SharedGpu,
    pub done: Visiting<CudaEvent>,
    /// The caller's, from the call.
    pub stream: usize,
    /// Here until some stream of the caller's waits for the call.
    pub keep: Option<Keep>,
}

impl Drop for InFlight {
    /// Nothing orders the reuse of the buffers after the call, so it must be over first.
    fn drop(&mut self) {
        if self.keep.is_some() {
            let _visit = Visit::begin();
            _ = self.done.is_complete() || self.gpu.stream.synchronize().is_ok();
        }
    }
}

pub(crate) enum Landing {
    Over { _keep: Keep },
    InFlight(InFlight),
}

enum State {
    Collective(Request<Result<Landing>>),
    Message(Request<((Parcel, Keep), Receipt)>),
    InFlight(InFlight),
    Over(Option<Arrived>),
    Failed(tutti_ccl::Error),
}

/// A call from [`Endpoint::start`](crate::Endpoint::start). Dropping it does not stop the call.
pub struct Pending {
    state: State,
    rank: usize,
    abort: AbortHandle,
}

impl Pending {
    pub(crate) fn collective(request: Request<Result<Landing>>, comm: &Communicator) -> Self {
        Self { state: State::Collective(request), rank: comm.rank(), abort: comm.abort_handle() }
    }

    pub(crate) fn message(request: Request<((Parcel, Keep), Receipt)>, comm: &Communicator) -> Self {
        Self { state: State::Message(request), rank: comm.rank(), abort: comm.abort_handle() }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        match &self.state {
            State::Collective(request) => request.is_done(),
            State::Message(request) => request.is_done(),
            _ => true,
        }
    }

    /// Whether the call is over, also on the GPU, or has failed.
    pub fn is_done(&mut self) -> bool {
        self.is_ready()
            && match self.settle() {
                Ok(State::InFlight(call)) => {
                    let _visit = Visit::begin();
                    call.done.is_complete()
                }
                _ => true,
            }
    }

    /// Waits for the call, and may be repeated. If the call does not synchronize, this waits only until it is
    /// enqueued, and has `stream` wait for the rest, by default the stream of the call.
    ///
    /// # Safety
    /// That stream must still be one of the call's GPU.
    pub unsafe fn wait(&mut self, stream: Option<usize>) -> Result<Option<Arrived>> {
        match self.settle()? {
            State::InFlight(call) => {
                let _visit = Visit::begin();
                // SAFETY: the caller's promise.
                unsafe { borrow_stream(call.gpu.context(), stream.unwrap_or(call.stream)) }
                    .wait(&call.done)?;
                call.keep = None;
                Ok(None)
            }
            State::Over(arrived) => Ok(*arrived),
            _ => unreachable!("it has settled"),
        }
    }

    /// Does the waiting on the host.
    fn settle(&mut self) -> Result<&mut State> {
        let settled = match std::mem::replace(&mut self.state, State::Over(None)) {
            State::Collective(request) => {
                request.wait().unwrap_or_else(|error| Err(error.into())).map(|landing| match landing {
                    Landing::Over { .. } => State::Over(None),
                    Landing::InFlight(call) => State::InFlight(call),
                })
            }
            State::Message(request) => request
                .wait()
                .map_err(Into::into)
                .and_then(|((parcel, _keep), receipt)| parcel.unpack(receipt))
                .map(State::Over),
            State::Failed(error) => Err(error.into()),
            settled => Ok(settled),
        };
        self.state = settled.inspect_err(|error| {
            self.abort.abort(&error.to_string());
            self.state = State::Failed(error.for_peers(self.rank));
        })?;
        Ok(&mut self.state)
    }
}
