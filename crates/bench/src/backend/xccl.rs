//! NCCL and HCCL.

use std::time::{Duration, Instant};

use tutti_ccl::Communicator;
use tutti_ccl::offload::Offload;
use tutti_vendor::hccl::{self, Gaudi, Hccl};
use tutti_vendor::nccl::{self, Calling, Nccl, Registered};
use tutti_vendor::xccl::{Channel, Collective, Message, Stream};

use super::device::{Allocation, Device, OnDevice};
use super::gpu::Gpu;
use super::{Contender, Engine};
use crate::case::Layout;
use crate::team::together;
use crate::{Case, Error, Result};

/// How often a rank that waits for its stream looks whether its peers are still there.
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// Neither library's stream ends by itself if a peer has died. `look` asks the library for its own errors.
fn wait(
    harness: &Communicator,
    is_idle: impl Fn() -> Result<bool>,
    look: impl Fn() -> Result<()>,
) -> Result<()> {
    let (began, mut next_look) = (Instant::now(), LOOK_EVERY);
    while !is_idle()? {
        let waited = began.elapsed();
        if waited < next_look {
            continue;
        }
        next_look += LOOK_EVERY;
        if let Some(&(rank, _)) = Offload(harness).monitor().ended().first() {
            return Err(tutti_ccl::Error::PeerDied { rank }.into());
        }
        harness.check().map_err(Error::from).and(look())?;
        if waited > harness.settings().timeout {
            let (rank, during) = (harness.rank(), "another library's collective".into());
            let missing = (0..harness.size()).filter(|&other| other != rank).collect();
            return Err(tutti_ccl::Error::Timeout { rank, missing, waited, during }.into());
        }
    }
    Ok(())
}

/// Rank 0's id of a new communicator.
fn share_id<const N: usize>(
    harness: &Communicator,
    make: impl FnOnce() -> std::result::Result<[u8; N], tutti_vendor::Error>,
) -> Result<[u8; N]> {
    let mut id = if harness.rank() == 0 { make()? } else { [0; N] };
    Ok(harness.broadcast(&mut id, 0).map(|()| id)?)
}

/// A case as the library's own collective or, where it has none, as groups of messages.
struct Calls<'a> {
    channel: &'a Channel,
    stream: Stream,
    case: &'a Case,
    addresses: [u64; 2],
    own: Option<Collective>,
    rounds: Vec<Vec<Message>>,
}

impl<'a> Calls<'a> {
    fn new(channel: &'a Channel, stream: Stream, case: &'a Case, rank: usize, addresses: [u64; 2]) -> Self {
        let Case { count, dtype, op, .. } = *case;
        let own = case
            .collective()
            .and_then(|it| channel.dialect().collective(it.kind(), count, dtype, op, it.root()));
        let rounds = case
            .messages(rank, addresses)
            .into_iter()
            .flatten()
            .filter(|round| own.is_none() && !round.is_empty());
        Self { channel, stream, case, addresses, own, rounds: rounds.collect() }
    }

    fn start(&self, calls: usize) -> Result<()> {
        let Self { channel, stream, case, addresses, own, ref rounds } = *self;
        // SAFETY: the buffers have the case's lengths and outlive the calls. After an error there are no more.
        Ok((0..calls).try_for_each(|_| unsafe {
            own.map_or(Ok(()), |own| channel.run(own, addresses, stream))?;
            rounds.iter().try_for_each(|round| channel.exchange(round.iter().copied(), case.dtype, stream))
        })?)
    }
}

pub(crate) struct OnNccl<'a> {
    harness: &'a Communicator,
    comm: nccl::Comm,
    pub version: String,
}

impl<'a> OnNccl<'a> {
    /// A collective call, with the rank's GPU current.
    pub(super) fn join(harness: &'a Communicator) -> Result<Self> {
        let nccl = together(harness, Nccl::open().map_err(Into::into))?;
        let id = nccl::UniqueId(share_id(harness, || Ok(nccl.unique_id()?.0))?);
        // Most often two ranks are on one GPU.
        let joined = nccl
            .join(id, harness.rank(), harness.size(), Calling::Blocking)
            .map_err(|error| Error::Usage(error.to_string()));
        Ok(Self { harness, comm: together(harness, joined)?, version: nccl.version() })
    }

    pub(super) fn contender<'b>(
        &'b self,
        gpu: &'b Gpu,
        case: &'b Case,
        layout: Layout,
        is_shared: bool,
    ) -> Result<Box<dyn Contender + 'b>> {
        gpu.contender(
            layout,
            |bytes| gpu.alloc(bytes),
            |buffers| {
                let used =
                    buffers.into_iter().zip(layout.lengths).filter(|&(_, bytes)| is_shared && bytes > 0);
                // SAFETY: an engine is dropped before its buffers.
                let registered = used.map(|(address, bytes)| unsafe { self.comm.register(address, bytes) });
                let calls = Calls::new(
                    &self.comm,
                    gpu.stream.cu_stream().cast(),
                    case,
                    self.harness.rank(),
                    layout.addresses(buffers),
                );
                Ok(ByNccl {
                    nccl: self,
                    gpu,
                    calls,
                    _registered: registered.collect::<std::result::Result<_, _>>()?,
                })
            },
        )
    }
}

struct ByNccl<'a> {
    nccl: &'a OnNccl<'a>,
    gpu: &'a Gpu<'a>,
    calls: Calls<'a>,
    _registered: Vec<Registered<'a>>,
}

/// After an error the communicator is aborted, or freeing the buffers would wait for its kernels.
impl Engine for ByNccl<'_> {
    fn start(&mut self, calls: usize) -> Result<()> {
        self.calls.start(calls).inspect_err(|_| self.nccl.comm.abort())
    }

    fn wait(&self) -> Result<()> {
        let OnNccl { harness, comm, .. } = self.nccl;
        wait(harness, || self.gpu.is_idle(), || Ok(comm.is_ready().map(drop)?)).inspect_err(|_| comm.abort())
    }

    fn rounds_at_every_hop(&self) -> bool {
        true
    }
}

pub(crate) struct OnGaudi<'a> {
    harness: &'a Communicator,
    pub gaudi: Gaudi,
    channel: Channel,
    pub version: String,
}

impl<'a> OnGaudi<'a> {
    /// A collective call.
    pub(super) fn join(harness: &'a Communicator) -> Result<Self> {
        let acquired =
            Hccl::open().and_then(|hccl| Ok((hccl.acquire(harness.local_rank())?, hccl.version())));
        let (gaudi, version) = together(harness, acquired.map_err(Into::into))?;
        let id = hccl::UniqueId(share_id(harness, || Ok(gaudi.unique_id()?.0))?);
        Ok(Self { harness, channel: gaudi.join(id, harness.rank(), harness.size())?, gaudi, version })
    }

    pub(super) fn contender<'b>(&'b self, case: &'b Case, layout: Layout) -> Result<Box<dyn Contender + 'b>> {
        let Self { harness, gaudi, channel, .. } = self;
        let engine = |buffers| -> Result<Box<dyn Engine>> {
            let calls = Calls::new(channel, gaudi.stream(), case, harness.rank(), layout.addresses(buffers));
            Ok(Box::new(ByHccl { harness, gaudi, calls }))
        };
        OnDevice::boxed(gaudi, layout, |bytes| Ok(Box::new(gaudi.alloc(bytes)?)), engine)
    }

    pub(super) fn close(self) -> Result<()> {
        Ok(self.gaudi.close(self.channel)?)
    }
}

impl Allocation for hccl::Allocation<'_> {
    fn address(&self) -> u64 {
        self.address
    }
}

impl Device for Gaudi {
    unsafe fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { Gaudi::write(self, address, bytes) }?)
    }

    unsafe fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { Gaudi::read(self, address, bytes) }?)
    }
}

struct ByHccl<'a> {
    harness: &'a Communicator,
    gaudi: &'a Gaudi,
    calls: Calls<'a>,
}

impl Engine for ByHccl<'_> {
    fn start(&mut self, calls: usize) -> Result<()> {
        self.calls.start(calls)
    }

    fn wait(&self) -> Result<()> {
        wait(self.harness, || Ok(self.gaudi.is_idle()?), || Ok(()))
    }

    fn time_on_device(&mut self, calls: usize) -> Result<Option<f64>> {
        let total: Result<Duration> =
            (0..calls).map(|_| self.gaudi.time(|| self.calls.start(1), || self.wait())).sum();
        Ok(Some(total?.as_secs_f64() / calls as f64))
    }

    fn rounds_at_every_hop(&self) -> bool {
        true
    }
}
