//! Float32 allreduce on CUDA memory, for ranks that are threads and share a GPU.
//!
//! The GPU runs the same plans as the host, so any allreduce schedule works and gives the host's
//! bits. The driver and NVRTC are loaded at run time.
//!
//! ```no_run
//! use tutti_ccl::Communicator;
//! use tutti_cuda::GpuCommunicator;
//!
//! fn rank(comm: &Communicator) -> tutti_cuda::Result<Vec<f32>> {
//!     let stream = tutti_cuda::open_device(0)?.new_stream()?;
//!     let mut gpu = GpuCommunicator::new(comm, stream.clone())?;
//!     let mut data = stream.clone_htod(&[comm.rank() as f32; 1024])?;
//!     gpu.allreduce(&mut data)?;
//!     gpu.synchronize()?;
//!     Ok(stream.clone_dtoh(&data)?)
//! }
//! ```

mod communicator;
mod image;
mod launcher;

pub use communicator::GpuCommunicator;
pub use cudarc;
pub use image::MAX_RANKS;
pub use launcher::compile;

use std::sync::Arc;

use cudarc::driver::{CudaContext, DriverError};

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no GPU, driver or NVRTC, or the ranks are not placed as they must be.
    #[error("{0}")]
    Unavailable(String),
    /// NVRTC refused the kernel.
    #[error("cannot compile the GPU executor: {0}")]
    Compile(String),
    /// The driver returned an error.
    #[error("CUDA failed: {0}")]
    Driver(#[from] DriverError),
    /// The ranks disagree, or one of them failed.
    #[error(transparent)]
    Ranks(#[from] tutti_ccl::Error),
}

/// Opens a GPU. Unlike [`CudaContext::new`], it returns an error where there is no driver.
pub fn open_device(ordinal: usize) -> Result<Arc<CudaContext>> {
    // SAFETY: loading the driver runs nothing but its own constructors.
    if !unsafe { cudarc::driver::sys::is_culib_present() } {
        return Err(Error::Unavailable("there is no GPU: the NVIDIA driver's libcuda was not found".into()));
    }
    CudaContext::new(ordinal)
        .map_err(|error| Error::Unavailable(format!("cannot open GPU {ordinal}: {error}")))
}
