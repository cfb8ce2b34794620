//! A rank's handle on the GPU: choosing its transport, and taking a call to it.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::CudaStream;
use tutti_ccl::offload::{Call, Offload};
use tutti_ccl::{Communicator, Element, GpuTransport, Route, SingleCopy};

use crate::driver::Allocation;
use crate::host::ViaHost;
use crate::job::{Job, Ran};
use crate::nccl::ViaNccl;
use crate::peer::{self, Peers, Place, Seating};
use crate::watchdog::{Ward, Watch, Watchdog};
use crate::{Error, GpuBuffer, MAX_PEERS, RawBuffers, RawCall, Registration, Result};

/// A rank's handle for collectives on device memory.
///
/// A call waits on the host until the other ranks have made it too, enqueues its work on the handle's stream,
/// and returns without waiting for the GPU. It follows the communicator's choices of algorithm and of late ranks,
/// counts as one of its collective calls, and fails with it.
///
/// A graph that has captured calls must not be launched once the handle is gone.
pub struct GpuCommunicator<'a> {
    pub(crate) comm: Offload<'a>,
    pub(crate) stream: Arc<CudaStream>,
    state: Box<State>,
}

/// A [`GpuCommunicator`] that borrows nothing, for a value that owns both it and its communicator.
pub struct DetachedGpu(Arc<CudaStream>, Box<State>);

struct State {
    stream: Arc<CudaStream>,
    /// Only dropping takes it.
    transport: Option<Transport>,
    choice: (GpuTransport, String),
    sharers: usize,
    watchdog: Watchdog,
    handle: u64,
    sequence: u64,
    last: Option<Ran>,
}

impl DetachedGpu {
    /// `comm` must be the communicator that it came from, or the one that this gives to a non-blocking call.
    pub fn attach(self, comm: &Communicator) -> GpuCommunicator<'_> {
        GpuCommunicator { comm: Offload(comm), stream: self.0, state: self.1 }
    }
}

enum Transport {
    Peers(Box<Peers>),
    Nccl(ViaNccl),
    Host(ViaHost),
}

/// What the ranks tell each other at the start.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Profile {
    place: Place,
    nonce: u64,
    /// One more than the transport that is set, or 0.
    wish: u32,
    allows_direct: u32,
}

/// Opens one transport. All ranks get [`Error::Unavailable`] if it cannot serve them.
fn open(
    kind: GpuTransport,
    comm: Offload,
    stream: &Arc<CudaStream>,
    profiles: &[Profile],
) -> Result<(Transport, Box<dyn Ward>)> {
    let (places, refuse) = (profiles.iter().map(|profile| profile.place).collect::<Vec<_>>(), |why: &str| {
        Err(Error::Unavailable(why.into()))
    });
    match kind {
        GpuTransport::Nccl if profiles[0].wish == 0 && Place::any_two(&places, |a, b| a.gpu == b.gpu) => {
            refuse("NCCL needs a GPU for each rank")
        }
        GpuTransport::Nccl => ViaNccl::new(comm, stream).map(|(nccl, ward)| (Transport::Nccl(nccl), ward)),
        GpuTransport::Host => ViaHost::new(comm, stream, Place::any_two(&places, Place::shares_context))
            .map(|(host, ward)| (Transport::Host(host), ward)),
        _ if comm.0.hosts().count() > 1 => refuse("peer memory does not reach across hosts"),
        _ if places.len() > MAX_PEERS => refuse(&format!("peer memory serves at most {MAX_PEERS} ranks")),
        _ => {
            let seating = Seating::new(places, comm.0.rank(), kind == GpuTransport::Apart);
            let peers =
                Peers::new(comm, stream, seating, profiles.iter().all(|profile| profile.allows_direct == 1))?;
            Ok((Transport::Peers(Box::new(peers)), Box::new(())))
        }
    }
}

/// # Starting and asking
impl<'a> GpuCommunicator<'a> {
    /// A collective call. Ranks may be threads or processes, on any GPUs and hosts, and may share a GPU or a stream.
    pub fn new(comm: &'a Communicator, stream: Arc<CudaStream>) -> Result<Self> {
        let comm = Offload(comm);
        Self::start(comm, stream).inspect_err(|error| match error {
            Error::Unavailable(_) => {}
            _ => _ = comm.fail(error.for_peers(comm.0.rank())),
        })
    }

    fn start(comm: Offload<'a>, stream: Arc<CudaStream>) -> Result<Self> {
        let settings = comm.0.settings();
        if stream.cu_stream() == stream.context().per_thread_stream().cu_stream() {
            return Err(Error::invalid(
                "the per-thread default stream is out of other threads' reach; use a stream of your own"
                    .into(),
            ));
        }
        stream.context().bind_to_thread()?;
        let profiles = comm.gather(&Profile {
            place: Place::of(&stream)?,
            nonce: peer::random(),
            wish: settings.gpu_transport.map_or(0, |wish| wish as u32 + 1),
            allows_direct: (settings.single_copy != SingleCopy::Never).into(),
        })?;
        if let Some(rank) = profiles.iter().position(|profile| profile.wish != profiles[0].wish) {
            return Err(Error::invalid(format!("ranks 0 and {rank} are set to different GPU transports")));
        }
        let mut reasons = Vec::new();
        let mut attempt = |kind| match open(kind, comm, &stream, &profiles) {
            Err(Error::Unavailable(why))
                if settings.gpu_transport.is_none() && kind != GpuTransport::Host =>
            {
                reasons.push(why);
                None
            }
            outcome => Some(outcome.map(|opened| (kind, opened))),
        };
        let kinds = settings
            .gpu_transport
            .map_or(vec![GpuTransport::Peer, GpuTransport::Nccl, GpuTransport::Host], |kind| vec![kind]);
        let (kind, (transport, ward)) =
            kinds.into_iter().find_map(&mut attempt).expect("the last attempt is final")?;
        let reason = match settings.gpu_transport {
            Some(_) => "it is set".into(),
            None if reasons.is_empty() => "all ranks can address each other's GPU memory".into(),
            None => reasons.join(", and "),
        };
        let (board, mates) = match &transport {
            Transport::Peers(peers) => (peers.board().clone(), Some(peers.mates().to_vec())),
            Transport::Nccl(ViaNccl { board, .. }) | Transport::Host(ViaHost { board, .. }) => {
                (board.clone(), None)
            }
        };
        let watch = Watch {
            monitor: comm.monitor(),
            board,
            rank: comm.0.rank(),
            ranks: comm.0.size(),
            mates,
            timeout: settings.timeout,
        };
        let (watchdog, handle) = (Watchdog::start(watch, ward)?, profiles[0].nonce);
        let state = Box::new(State {
            stream: stream.clone(),
            transport: Some(transport),
            choice: (kind, reason),
            sharers: profiles
                .iter()
                .filter(|other| other.place.gpu == profiles[comm.0.rank()].place.gpu)
                .count(),
            watchdog,
            handle,
            sequence: 0,
            last: None,
        });
        Ok(Self { comm, stream, state })
    }

    /// Ends the borrow of the communicator.
    pub fn detach(self) -> DetachedGpu {
        DetachedGpu(self.stream, self.state)
    }

    /// The stream on which calls are ordered.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }

    /// The number of ranks on this rank's GPU, with itself.
    pub fn sharers(&self) -> usize {
        self.state.sharers
    }

    /// The transport, and why it was chosen.
    pub fn transport(&self) -> (GpuTransport, &str) {
        (self.state.choice.0, &self.state.choice.1)
    }

    /// How the last call was run. The transfer is `zero-copy`, `staged`, `windowed`, `nccl` or `host`.
    pub fn last_route(&self) -> Option<Route> {
        let Ran { schedule, transfer, in_halves } = self.state.last.as_ref()?;
        let late = schedule.as_ref().and_then(|schedule| schedule.late.as_ref()).filter(|_| *in_halves);
        Some(Route {
            algorithm: schedule.as_ref().map_or_else(|| "default".into(), |schedule| schedule.name.clone()),
            transfer,
            late_ranks: late.map(|late| late.ranks.clone()).unwrap_or_default(),
        })
    }

    /// Waits for the stream, and then does a [`check`](Self::check).
    pub fn synchronize(&self) -> Result<()> {
        self.stream.synchronize().map_err(|error| self.fail(error.into()))?;
        self.check()
    }

    /// Returns the communicator's error, if any. A call that fails on the GPU lets its stream go on, so its
    /// output counts only if this succeeds after the stream has passed it.
    pub fn check(&self) -> Result<()> {
        self.state.watchdog.watch.pass_on_verdict();
        Ok(self.comm.0.check()?)
    }

    /// A zeroed buffer of `len` elements that is registered. It is a collective call, and lengths may differ.
    pub fn alloc<T: Element>(&mut self, len: usize) -> Result<GpuBuffer<T>> {
        let memory = Allocation::new(&self.stream, len.saturating_mul(size_of::<T>()))
            .map(Arc::new)
            .map_err(|error| self.fail(error))?;
        let registration = self.share(memory.address, Some(&memory))?;
        Ok(GpuBuffer::new(memory, len, registration))
    }

    /// Lets the other ranks address the allocation that holds `address`. When all buffers of a call are
    /// registered, nothing is staged. It is a collective call. Memory from a pool, as cudarc's is, cannot be registered.
    ///
    /// # Safety
    /// The allocation must not be freed before the registration is dropped.
    pub unsafe fn register(&mut self, address: u64) -> Result<Registration> {
        self.share(address, None)
    }

    fn share(&mut self, address: u64, own: Option<&Arc<Allocation>>) -> Result<Registration> {
        self.stream.context().bind_to_thread().map_err(|error| self.fail(error.into()))?;
        let shared = match &mut self.state.transport {
            Some(Transport::Peers(peers)) => Some(peers.register(self.comm, address, own)?),
            _ => None,
        };
        Ok(Registration { _shared: shared, stream: self.stream.clone() })
    }
}

/// # Calls on raw addresses
impl GpuCommunicator<'_> {
    /// Enqueues any collective. All other calls are short for this one.
    ///
    /// # Safety
    /// The buffers must be memory of the stream's GPU that stays valid, and that nothing else writes, until the stream has passed the call.
    pub unsafe fn enqueue(&mut self, call: RawCall, buffers: RawBuffers) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.try_enqueue(call, buffers) }.map_err(|error| self.fail(error))
    }

    unsafe fn try_enqueue(&mut self, call: RawCall, buffers: RawBuffers) -> Result<()> {
        self.check()?;
        self.stream.context().bind_to_thread()?;
        self.state.sequence += 1;
        let (counts, (call, collective, located)) = (call.counts, self.comm.examine(call, buffers)?);
        let Call { op, dtype, .. } = call;
        if !op.supports(dtype) {
            return Err(Error::invalid(format!("{op} is a bitwise operator, and {dtype} is not an integer")));
        }
        let job = Job {
            comm: self.comm,
            call: &call,
            collective,
            counts,
            choice: &self.comm.choice(&call)?,
            buffers: located.addresses,
            in_place: located.in_place,
            stream: &self.stream,
            sequence: self.state.sequence,
            handle: self.state.handle,
        };
        // SAFETY: the caller's promise, and the buffers have the lengths that the call needs.
        self.state.last = Some(unsafe {
            match self.state.transport.as_mut().expect("only dropping takes the transport") {
                Transport::Peers(peers) => peers.run(&job),
                Transport::Nccl(nccl) => nccl.run(&job),
                Transport::Host(host) => host.run(&job),
            }
        }?);
        Ok(())
    }

    pub(crate) fn fail(&self, error: Error) -> Error {
        error.spread(self.comm)
    }
}

impl Drop for State {
    /// Does not wait for work that is under way, which goes on.
    fn drop(&mut self) {
        self.watchdog.bequeath(self.stream.clone(), Box::new(self.transport.take()));
    }
}
