//! Tutti's collectives on CUDA memory. A call is enqueued on a stream, does not wait for the GPU, and
//! can be captured in a graph. The driver, NVRTC and NCCL are loaded at run time.
//!
//! ```no_run
//! use tutti_ccl::{Communicator, Op};
//! use tutti_cuda::GpuCommunicator;
//!
//! fn main() -> tutti_cuda::Result<()> {
//!     let comm = Communicator::world()?;
//!     let stream = tutti_cuda::open_device_for(&comm)?.new_stream()?;
//!     let mut gpu = GpuCommunicator::new(&comm, stream.clone())?;
//!     let mut data = stream.clone_htod(&[comm.rank() as f32; 1024])?;
//!     gpu.allreduce(&mut data, Op::Sum)?;
//!     gpu.synchronize()?;
//!     println!("{}", stream.clone_dtoh(&data)?[0]);
//!     Ok(())
//! }
//! ```

mod board;
mod buffer;
mod collectives;
mod communicator;
mod device;
mod driver;
mod error;
mod export;
mod host;
mod job;
mod kernel;
mod nccl;
mod peer;
mod watchdog;
mod window;
pub mod workshop;

pub use buffer::GpuBuffer;
pub use communicator::{DetachedGpu, GpuCommunicator};
pub use cudarc;
pub use device::{
    GpuSurvey, device_count, device_holding, open_device, open_device_for, open_device_in_turn,
};
pub use error::{Error, Result};
pub use export::to_cuda_program;
pub use kernel::{MAX_PEERS, Variant};
pub use peer::Registration;
pub use tutti_ccl::{RawBuffers, RawCall};
