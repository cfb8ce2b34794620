use cudarc::driver::DriverError;
use tutti_ccl::offload::Offload;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. As on the host, that fails the communicator on every rank.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is no GPU, a library is missing, or the ranks are not placed as the transport needs.
    #[error("{0}")]
    Unavailable(String),
    /// NVRTC or NCCL returned an error.
    #[error("{0}")]
    Library(String),
    /// An allocation of so many bytes has failed.
    #[error("the GPU has no room for {0} more bytes")]
    OutOfMemory(usize),
    /// The driver returned an error.
    #[error("CUDA failed: {0}")]
    Driver(#[from] DriverError),
    /// An argument is wrong, the ranks disagree, or one of them failed.
    #[error(transparent)]
    Ranks(#[from] tutti_ccl::Error),
}

impl Error {
    /// The error for a wrong argument.
    pub fn invalid(problem: String) -> Self {
        tutti_ccl::Error::Invalid(problem).into()
    }

    /// Fails the communicator, because the peers would wait for this rank. Returns the error to report.
    pub fn spread(self, comm: Offload) -> Self {
        let told = self.for_peers(comm.0.rank());
        let first = comm.fail(told.clone());
        if first == told { self } else { first.into() }
    }

    /// The error with which the communicator fails, if `rank` met this one.
    pub fn for_peers(&self, rank: usize) -> tutti_ccl::Error {
        match self {
            Self::Ranks(error) => error.clone(),
            _ => tutti_ccl::Error::Aborted { rank, reason: self.to_string() },
        }
    }
}

impl From<tutti_ccl::schedule::Error> for Error {
    fn from(error: tutti_ccl::schedule::Error) -> Self {
        Self::Ranks(error.into())
    }
}

impl From<tutti_vendor::Error> for Error {
    fn from(error: tutti_vendor::Error) -> Self {
        match error {
            tutti_vendor::Error::Unavailable(why) => Self::Unavailable(why),
            _ => Self::Library(error.to_string()),
        }
    }
}
