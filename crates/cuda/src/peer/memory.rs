//! Device memory that all ranks can address: by peer access within a process, and by IPC between processes.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaStream, DriverError};
use tutti_ccl::offload::Offload;

use super::Seating;
use crate::driver::{self, Allocation};
use crate::{Error, Result};

/// What is being lent in this process. A borrower holds it too, so that its kernels never outlive it.
static LENT: Mutex<Vec<Weak<Allocation>>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Loan {
    /// The whole allocation, at its owner's addresses.
    base: u64,
    bytes: u64,
    /// The driver's error, if the owner could not lend it.
    refusal: u64,
    handle: [u8; 64],
}

/// One allocation of each rank.
pub(crate) struct Shared {
    /// For each rank, its loan and the address that it has here.
    views: Vec<(Loan, u64)>,
    opened: Vec<u64>,
    _held: Vec<Arc<Allocation>>,
    context: Arc<CudaContext>,
}

fn lend(address: u64, seating: &Seating) -> Result<Loan, DriverError> {
    let (mut base, mut bytes, mut handle) = (0, 0, sys::CUipcMemHandle { reserved: [0; 64] });
    // SAFETY: the pointers are to locals, and the driver checks the address.
    unsafe {
        sys::cuMemGetAddressRange_v2(&mut base, &mut bytes, address).result()?;
        // What has no handle is out of other GPUs' reach too.
        if !seating.one_context {
            sys::cuIpcGetMemHandle(&mut handle, base).result()?;
        }
    }
    Ok(Loan { base, bytes: bytes as u64, refusal: 0, handle: bytemuck::cast(handle.reserved) })
}

impl Shared {
    /// A collective call, for the allocation that holds `address`. All ranks get [`Error::Unavailable`] if one cannot reach all.
    pub fn new(
        comm: Offload,
        context: &Arc<CudaContext>,
        seating: &Seating,
        address: u64,
        own: Option<&Arc<Allocation>>,
    ) -> Result<Self> {
        let lent = || LENT.lock().unwrap_or_else(PoisonError::into_inner);
        lent().retain(|allocation| allocation.strong_count() > 0);
        lent().extend(own.map(Arc::downgrade));
        let loans = comm.gather(
            &lend(address, seating)
                .unwrap_or_else(|error| Loan { refusal: error.0 as u64, ..Loan::zeroed() }),
        )?;
        if let Some(rank) = loans.iter().position(|loan| loan.refusal != 0) {
            return Err(Error::Unavailable(format!(
                "rank {rank} cannot share its GPU memory (CUDA error {}); it must come from cuMemAlloc, not from a pool",
                loans[rank].refusal
            )));
        }

        let here = &seating.places[comm.0.rank()];
        let is_lent_here = |allocation: &Arc<Allocation>| {
            loans
                .iter()
                .zip(&seating.places)
                .any(|(loan, place)| place.process == here.process && loan.base == allocation.address)
        };
        let candidates = lent().clone();
        let held = candidates.iter().filter_map(Weak::upgrade).filter(is_lent_here).collect();
        let mut shared =
            Self { views: Vec::new(), opened: Vec::new(), _held: held, context: context.clone() };
        let failure = loans.iter().zip(&seating.places).enumerate().find_map(|(rank, (&loan, place))| {
            let mut address = loan.base;
            // SAFETY: the handle and the context are a live peer's, and the pointer is to a local.
            let code = unsafe {
                match () {
                    () if place.shares_context(here) => CUresult::CUDA_SUCCESS,
                    () if place.process == here.process => sys::cuCtxEnablePeerAccess(
                        std::ptr::with_exposed_provenance_mut(place.context as usize),
                        0,
                    ),
                    () => {
                        let (handle, flags) = (
                            bytemuck::cast(loan.handle),
                            sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS,
                        );
                        let code = sys::cuIpcOpenMemHandle_v2(
                            &mut address,
                            sys::CUipcMemHandle { reserved: handle },
                            flags as u32,
                        );
                        shared.opened.extend((code == CUresult::CUDA_SUCCESS).then_some(address));
                        code
                    }
                }
            };
            shared.views.push((loan, address));
            (![CUresult::CUDA_SUCCESS, CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED].contains(&code))
                .then_some([code as u64, rank as u64])
        });
        match comm.gather(&failure.unwrap_or_default())?.iter().enumerate().find(|(_, [code, _])| *code != 0)
        {
            Some((rank, [code, owner])) => Err(Error::Unavailable(format!(
                "rank {rank} cannot address the GPU memory of rank {owner} (CUDA error {code})"
            ))),
            None => Ok(shared),
        }
    }

    /// Where a rank's allocation begins, here.
    pub fn base(&self, rank: usize) -> u64 {
        self.views[rank].1
    }

    /// The address here of a range at a rank's addresses, if it lies in that rank's allocation.
    pub fn translate(&self, rank: usize, address: u64, bytes: usize) -> Option<u64> {
        let (loan, here) = &self.views[rank];
        address
            .checked_sub(loan.base)
            .filter(|into| into + bytes as u64 <= loan.bytes)
            .map(|into| here + into)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        _ = self.context.bind_to_thread();
        driver::beside_captures(|| {
            // SAFETY: each was opened in `new`, and the owner of `self` has let its stream drain.
            self.opened.iter().for_each(|&address| _ = unsafe { sys::cuIpcCloseMemHandle(address) })
        });
    }
}

/// Keeps memory registered; see [`GpuCommunicator::register`](crate::GpuCommunicator::register). Dropping it waits for the stream.
pub struct Registration {
    pub(crate) _shared: Option<Arc<Shared>>,
    pub(crate) stream: Arc<CudaStream>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        _ = self.stream.synchronize();
    }
}
