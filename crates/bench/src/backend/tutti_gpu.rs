//! Tutti on CUDA memory.

use std::cell::RefCell;

use tutti_ccl::schedule::plan::Counts;
use tutti_ccl::{Communicator, Kind, Route};
use tutti_cuda::cudarc::driver::DevicePtr;
use tutti_cuda::{GpuBuffer, GpuCommunicator, RawBuffers, RawCall};

use super::device::Allocation;
use super::gpu::Gpu;
use super::{Contender, Engine};
use crate::case::Layout;
use crate::{Case, Result};

/// A communicator with its handle on the GPU.
pub(super) struct Member<'a> {
    comm: &'a Communicator,
    handle: RefCell<GpuCommunicator<'a>>,
}

impl Allocation for (u64, GpuBuffer<u8>) {
    fn address(&self) -> u64 {
        self.0
    }
}

impl<'a> Member<'a> {
    pub fn join(gpu: &Gpu, comm: &'a Communicator) -> Result<Self> {
        Ok(Self { comm, handle: RefCell::new(GpuCommunicator::new(comm, gpu.stream.clone())?) })
    }

    pub fn contender<'b>(
        &'b self,
        gpu: &'b Gpu,
        case: &'b Case,
        layout: Layout,
        is_shared: bool,
    ) -> Result<Box<dyn Contender + 'b>> {
        let alloc = |bytes| -> Result<Box<dyn Allocation>> {
            if !is_shared {
                return gpu.alloc(bytes);
            }
            let buffer = self.handle.borrow_mut().alloc::<u8>(bytes)?;
            let address = buffer.device_ptr(&gpu.stream).0;
            Ok(Box::new((address, buffer)))
        };
        gpu.contender(layout, alloc, |buffers| {
            let [input, output] =
                [0, 1].map(|side| (buffers[side], layout.lengths[side] / case.dtype.size()));
            let steps = match case.collective() {
                Some(_) if case.in_place => vec![(Vec::new(), RawBuffers::InPlace(output.0, output.1))],
                Some(_) => vec![(Vec::new(), RawBuffers::Apart([input, output]))],
                None => {
                    let rounds = case.rounds(self.comm.rank()).into_iter().flatten();
                    let used = rounds.map(|round| {
                        RawBuffers::Apart([0, 1].map(|side| (buffers[side], round[side].len() * case.count)))
                    });
                    case.as_alltoalls(self.comm.size()).into_iter().zip(used).collect()
                }
            };
            Ok(ByTutti { member: self, case, steps })
        })
    }
}

struct ByTutti<'a, 'b> {
    member: &'a Member<'b>,
    case: &'a Case,
    /// One for a collective. There are no messages on a GPU, so pairs are uneven alltoalls, with these counts.
    steps: Vec<(Vec<usize>, RawBuffers)>,
}

impl Engine for ByTutti<'_, '_> {
    fn start(&mut self, calls: usize) -> Result<()> {
        let (&Case { dtype, op, count, .. }, mut handle) = (self.case, self.member.handle.borrow_mut());
        let (kind, root) = self
            .case
            .collective()
            .map_or((Kind::Alltoall, 0), |collective| (collective.kind(), collective.root()));
        for (uneven, buffers) in (0..calls).flat_map(|_| &self.steps) {
            let counts = if uneven.is_empty() { Counts::Even(count) } else { Counts::Uneven(uneven) };
            // SAFETY: the buffers are freed only when the GPU has finished with them.
            unsafe { handle.enqueue(RawCall { kind, dtype, op, root, counts }, *buffers) }?;
        }
        Ok(())
    }

    fn wait(&self) -> Result<()> {
        Ok(self.member.handle.borrow().synchronize()?)
    }

    fn route(&self) -> Option<Route> {
        self.member.handle.borrow().last_route()
    }
}
