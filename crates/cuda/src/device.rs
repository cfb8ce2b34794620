//! Finding and choosing GPUs.

use std::sync::Arc;

use cudarc::driver::{CudaContext, result, sys};
use tutti_ccl::Communicator;
use tutti_vendor::nccl::Nccl;
use tutti_vendor::nvrtc::Nvrtc;

use crate::{Error, Result};

/// The number of visible GPUs, which is not 0.
pub fn device_count() -> Result<usize> {
    let none = |why: String| Error::Unavailable(format!("there is no GPU: {why}"));
    // SAFETY: loading the driver runs nothing but its own constructors.
    if !unsafe { sys::is_culib_present() } {
        return Err(none("the NVIDIA driver's libcuda was not found".into()));
    }
    match CudaContext::device_count().map_err(|error| none(error.to_string()))? {
        0 => Err(none("none is visible".into())),
        count => Ok(count as usize),
    }
}

/// Opens a GPU. Unlike [`CudaContext::new`], it returns an error where there is no driver.
pub fn open_device(ordinal: usize) -> Result<Arc<CudaContext>> {
    let count = device_count()?;
    CudaContext::new(ordinal)
        .map_err(|error| Error::Unavailable(format!("cannot open GPU {ordinal} of {count}: {error}")))
}

/// Opens this rank's GPU: the ranks of a host take its visible GPUs in turn.
pub fn open_device_for(comm: &Communicator) -> Result<Arc<CudaContext>> {
    open_device_in_turn(comm.local_rank())
}

/// The same for the rank with this number on its host, before there is a communicator.
pub fn open_device_in_turn(local_rank: usize) -> Result<Arc<CudaContext>> {
    open_device(local_rank % device_count()?)
}

/// The GPU whose memory an address is.
pub fn device_holding(address: u64) -> Result<usize> {
    device_count()?;
    let (mut ordinal, asked) = (0i32, sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
    // SAFETY: this attribute is an int, and the address is only looked up.
    let found = unsafe { sys::cuPointerGetAttribute((&raw mut ordinal).cast(), asked, address) }.result();
    found
        .map(|()| ordinal as usize)
        .map_err(|_| Error::invalid(format!("the buffer at {address:#x} is not CUDA memory")))
}

/// What this host offers, for `tutti doctor`. Each field is a sentence for people.
#[derive(Debug, Clone, serde::Serialize)]
#[non_exhaustive]
pub struct GpuSurvey {
    /// The visible GPUs.
    pub gpus: String,
    /// Which of them can address each other's memory.
    pub peer_access: String,
    /// The compiler for the kernels.
    pub nvrtc: String,
    /// The NCCL library.
    pub nccl: String,
}

fn describe(ordinal: i32) -> Result<String> {
    let device = result::device::get(ordinal)?;
    // SAFETY: the driver has just named the device.
    let bytes = unsafe { result::device::total_mem(device) }?;
    Ok(format!("{ordinal}: {}, {} GiB", result::device::get_name(device)?, bytes >> 30))
}

fn peer_access(count: i32) -> Result<String> {
    let mut apart = Vec::new();
    for (one, other) in (0..count).flat_map(|one| (one + 1..count).map(move |other| (one, other))) {
        let mut can = 0;
        // SAFETY: the pointer is to a local.
        unsafe {
            sys::cuDeviceCanAccessPeer(&mut can, result::device::get(one)?, result::device::get(other)?)
        }
        .result()?;
        apart.extend((can == 0).then(|| format!("{one} and {other}")));
    }
    Ok(match apart[..] {
        _ if count < 2 => "not needed with fewer than two GPUs".into(),
        [] => "between all".into(),
        _ => format!("not between {}", apart.join(", ")),
    })
}

impl GpuSurvey {
    /// Loads the libraries, but opens no GPU.
    pub fn take() -> Self {
        let tell = |finding: Result<String>| finding.unwrap_or_else(|error| error.to_string());
        let list = |count| (0..count as i32).map(describe).collect::<Result<Vec<_>>>();
        let nvrtc = |(major, minor)| format!("{major}.{minor}");
        Self {
            gpus: tell(device_count().and_then(list).map(|gpus| gpus.join("; "))),
            peer_access: tell(peer_access(device_count().unwrap_or(0) as i32)),
            nvrtc: tell(Nvrtc::open().map(Nvrtc::version).map(nvrtc).map_err(Error::from)),
            nccl: tell(Nccl::open().map(Nccl::version).map_err(Error::from)),
        }
    }
}
