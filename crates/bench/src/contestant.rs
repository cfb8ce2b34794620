//! The libraries under test, their kinds of memory, and what each can do.

use std::fmt;

use tutti_ccl::Kind;
use tutti_vendor::mpi::Mpi;
use tutti_vendor::xccl::Dialect;

use crate::{Case, Error, Result};

/// A library to measure.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Backend {
    /// Tutti.
    Tutti,
    /// Tutti with its own choice of algorithm, and no regard for late ranks.
    Ordinary,
    /// The MPI whose `mpirun` started the ranks.
    Mpi,
    /// NVIDIA's NCCL.
    Nccl,
    /// Intel's HCCL.
    Hccl,
}

/// Where the buffers are.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Memory {
    /// In ordinary vectors.
    Host,
    /// In memory from each library's own allocator.
    Shared,
    /// On the GPU, from `cuMemAlloc`.
    Cuda,
    /// The same, registered with each library that can use that.
    CudaShared,
    /// On a Gaudi.
    Gaudi,
}

impl Memory {
    /// Whether it is CUDA memory.
    pub fn is_on_gpu(self) -> bool {
        matches!(self, Self::Cuda | Self::CudaShared)
    }

    pub(crate) fn is_on_host(self) -> bool {
        matches!(self, Self::Host | Self::Shared)
    }
}

impl Backend {
    /// Whether the library and its device are on this host. MPI is not asked, as that takes its launcher.
    pub fn is_here(self) -> bool {
        match self {
            Self::Nccl => tutti_cuda::device_count().is_ok() && tutti_vendor::nccl::Nccl::open().is_ok(),
            Self::Hccl => tutti_vendor::hccl::Hccl::open().is_ok(),
            _ => true,
        }
    }

    /// The memory that it takes, the usual one first.
    fn memories(self) -> &'static [Memory] {
        match self {
            Self::Nccl => &[Memory::Cuda, Memory::CudaShared],
            Self::Hccl => &[Memory::Gaudi],
            _ => &[Memory::Host, Memory::Shared, Memory::Cuda, Memory::CudaShared],
        }
    }

    pub(crate) fn dialect(self) -> Option<Dialect> {
        match self {
            Self::Nccl => Some(Dialect::Nccl),
            Self::Hccl => Some(Dialect::Hccl),
            _ => None,
        }
    }

    /// Why it cannot run a case, if that is so.
    pub fn objection(self, case @ &Case { dtype, op, in_place, .. }: &Case) -> Option<String> {
        let (name, library) = (case.name(), self.to_string().to_uppercase());
        let lacks = |what: String| Some(format!("{library} has no {what}"));
        match (self, case.kind(), self.dialect()) {
            _ if case.reduces() && !op.supports(dtype) => {
                Some(format!("{op} is a bitwise operator, and {dtype} is not an integer"))
            }
            (_, None | Some(Kind::Custom), _) if in_place => Some(format!("{name} has no in-place form")),
            (Self::Tutti, ..) => None,
            (_, Some(Kind::Custom), _) => Some("a custom collective runs on Tutti alone".into()),
            (Self::Ordinary, ..) => None,
            (_, Some(Kind::Sendrecv), _) | (_, Some(Kind::Alltoall), Some(_)) if in_place => {
                lacks(format!("{name} in place"))
            }
            (Self::Mpi, Some(Kind::Broadcast), _) if !in_place => lacks("broadcast out of place".into()),
            (Self::Mpi, ..) if case.reduces() && !Mpi::can_reduce(dtype, op) => {
                lacks(format!("{op} of {dtype}"))
            }
            (Self::Mpi, ..) if case.count > i32::MAX as usize => lacks(format!("count above {}", i32::MAX)),
            (_, Some(Kind::Scan | Kind::Barrier), Some(_)) => lacks(name),
            (.., Some(dialect)) if dialect.datatype(dtype).is_none() => lacks(dtype.to_string()),
            (.., Some(dialect)) if case.reduces() && dialect.operator(op).is_none() => lacks(op.to_string()),
            _ => None,
        }
    }
}

/// A library on one kind of memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Contestant {
    /// The library.
    pub backend: Backend,
    /// Where its buffers are.
    pub memory: Memory,
}

impl Contestant {
    /// Each library on each of the memories that it takes. With none named, all are on the GPU if NCCL is among them.
    pub fn all(backends: &[Backend], memories: &[Memory]) -> Result<Vec<Self>> {
        let usual =
            [if backends.contains(&Backend::Nccl) { Memory::Cuda } else { Memory::Host }, Memory::Gaudi];
        let mut all = Vec::new();
        for &backend in backends {
            let named = if memories.is_empty() { &usual } else { memories };
            let taken: Vec<_> = named.iter().filter(|memory| backend.memories().contains(memory)).collect();
            if taken.is_empty() {
                return Err(Error::Usage(format!("{backend} needs --memory {}", backend.memories()[0])));
            }
            for contestant in taken.into_iter().map(|&memory| Self { backend, memory }) {
                all.extend((!all.contains(&contestant)).then_some(contestant));
            }
        }
        match memories.iter().find(|&&memory| all.iter().all(|contestant| contestant.memory != memory)) {
            Some(unused) => Err(Error::Usage(format!("none of the back ends takes {unused} memory"))),
            None => Ok(all),
        }
    }
}

impl fmt::Display for Contestant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {} memory", self.backend, self.memory)
    }
}
