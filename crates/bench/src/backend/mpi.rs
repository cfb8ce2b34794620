//! MPI, on host or CUDA memory.

use tutti_ccl::{Kind, with_element};
use tutti_vendor::mpi::{Exchange, Mpi, Prepared};

use super::gpu::Gpu;
use super::host::{self, Buffer, OnHost};
use super::{Contender, Engine};
use crate::case::Layout;
use crate::{Case, Result};

/// It holds the addresses of buffers that outlive it.
enum ByMpi<'a> {
    Collective(Prepared<'a>, [*mut u8; 2]),
    Messages(Vec<Exchange<'a>>),
}

impl<'a> ByMpi<'a> {
    fn new(mpi: &'a Mpi, case: &Case, layout: Layout, buffers: [u64; 2]) -> Result<Self> {
        let Some(collective) = case.collective().filter(|collective| collective.kind() != Kind::Sendrecv)
        else {
            let rounds = case.messages(mpi.rank(), buffers).into_iter().flatten();
            return Ok(Self::Messages(
                rounds.map(|round| mpi.exchange(round, case.dtype)).collect::<std::result::Result<_, _>>()?,
            ));
        };
        // An empty slice's address is its alignment, which for bytes is the value of MPI_IN_PLACE.
        let pointer = |side: usize| {
            std::ptr::with_exposed_provenance_mut(if layout.lengths[side] == 0 {
                0
            } else {
                buffers[side] as usize
            })
        };
        Ok(Self::Collective(
            mpi.prepare(collective, case.count, (case.dtype, case.op), case.in_place)?,
            [0, 1].map(pointer),
        ))
    }

    #[inline]
    fn call(&mut self) -> Result<()> {
        // SAFETY: the buffers have the case's lengths. If they are on a GPU, it is idle, and MPI has said that it takes them.
        Ok(unsafe {
            match self {
                Self::Collective(prepared, buffers) => prepared.call(*buffers),
                Self::Messages(rounds) => rounds.iter_mut().try_for_each(|round| round.run()),
            }
        }?)
    }
}

impl Engine for ByMpi<'_> {
    fn start(&mut self, calls: usize) -> Result<()> {
        (0..calls).try_for_each(|_| self.call())
    }
}

pub(super) fn contender<'a>(
    mpi: &'a Mpi,
    gpu: Option<&'a Gpu>,
    case: &Case,
    layout: Layout,
    is_shared: bool,
) -> Result<Box<dyn Contender + 'a>> {
    if let Some(gpu) = gpu {
        return gpu.contender(
            layout,
            |bytes| gpu.alloc(bytes),
            |buffers| ByMpi::new(mpi, case, layout, buffers),
        );
    }
    with_element!(case.dtype, T => {
        let mut buffers = host::buffers::<T>(layout, is_shared.then_some(|len| Ok(Box::new(mpi.alloc(len)?) as Buffer<T>)))?;
        let addresses = buffers.each_mut().map(|buffer| buffer.as_mut_ptr().expose_provenance() as u64);
        let mut engine = ByMpi::new(mpi, case, layout, addresses)?;
        Ok(Box::new(OnHost { layout, buffers, call: move |_: &[T], _: &mut [T]| engine.call(), comm: None }))
    })
}
