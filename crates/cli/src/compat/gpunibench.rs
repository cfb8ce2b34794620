//! `tutti compat gpunibench`.

use std::time::Duration;

use tutti_bench::{
    Backend, Config, Contestant, Extent, Format, Memory, Operation, Pace, Size, Sweep, Timing,
};
use tutti_ccl::{DType, Kind, Op};

use super::look_up;
use crate::failure::{Failure, Result};
use crate::job::{Job, Request};
use crate::{positive, seconds};

const LIBRARIES: [(&str, Backend, Memory); 5] = [
    ("NCCL_", Backend::Nccl, Memory::Cuda),
    ("CUDA_MPI_", Backend::Mpi, Memory::Cuda),
    ("MPI_", Backend::Mpi, Memory::Host),
    ("CUDA_TUTTI_", Backend::Tutti, Memory::Cuda),
    ("TUTTI_", Backend::Tutti, Memory::Host),
];

const OPERATIONS: [(&str, Operation); 8] = [
    ("Allreduce", Operation::Collective(Kind::Allreduce)),
    ("Alltoall", Operation::Collective(Kind::Alltoall)),
    ("Bcast", Operation::Collective(Kind::Broadcast)),
    ("Allgather", Operation::Collective(Kind::Allgather)),
    ("Reduce", Operation::Collective(Kind::Reduce)),
    ("ReduceScatter", Operation::Collective(Kind::ReduceScatter)),
    ("Scatter", Operation::Collective(Kind::Scatter)),
    ("p2p", Operation::PointToPoint),
];

const MPI_TYPES: [(&str, DType); 5] = [
    ("MPI_BYTE", DType::U8),
    ("MPI_CHAR", DType::I8),
    ("MPI_INT", DType::I32),
    ("MPI_FLOAT", DType::F32),
    ("MPI_DOUBLE", DType::F64),
];

const NCCL_TYPES: [(&str, DType); 15] = {
    use DType::*;
    [
        ("ncclInt8", I8),
        ("ncclUint8", U8),
        ("ncclInt32", I32),
        ("ncclUint32", U32),
        ("ncclInt64", I64),
        ("ncclUint64", U64),
        ("ncclFloat16", F16),
        ("ncclFloat32", F32),
        ("ncclFloat64", F64),
        ("ncclBfloat16", Bf16),
        ("ncclChar", I8),
        ("ncclInt", I32),
        ("ncclHalf", F16),
        ("ncclFloat", F32),
        ("ncclDouble", F64),
    ]
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Words such as MPI_Allreduce:256,1024 or NCCL_Bcast:256:ncclInt,32768:ncclDouble. The prefixes are NCCL_, CUDA_MPI_,
    /// MPI_, CUDA_TUTTI_ and TUTTI_, and the operations Allreduce, Alltoall, Bcast, Allgather, Reduce, ReduceScatter, Scatter and p2p
    #[arg(short = 's', long, required = true, num_args = 1.., value_name = "OP:BYTES[:TYPE],...")]
    opsize: Vec<String>,
    /// The type for all sizes [default: MPI_FLOAT]
    #[arg(short = 't', long = "type", value_name = "TYPE")]
    dtype: Option<String>,
    /// Untimed calls
    #[arg(short = 'w', long)]
    warmups: Option<usize>,
    /// The same as a time
    #[arg(short = 'W', long, value_name = "SECONDS", value_parser = seconds)]
    warmup_time: Option<Duration>,
    /// Timed calls
    #[arg(short = 'i', long, value_parser = positive())]
    iter: Option<usize>,
    /// The same as a time, for each operation and size
    #[arg(short = 'T', long, value_name = "SECONDS", value_parser = seconds)]
    time: Option<Duration>,
    /// Wait for every call, and time it alone
    #[arg(short = 'B', long)]
    blocking: bool,
    /// Print CSV
    #[arg(short = 'c', long)]
    csv: bool,
    /// List the time of every call. It needs -B
    #[arg(short = 'd', long)]
    details: bool,
    /// Start this many ranks here, instead of joining the job of mpirun or srun
    #[arg(short = 'n', long, value_parser = crate::local_ranks())]
    ranks: Option<usize>,
}

impl Arguments {
    pub fn run(self) -> Result {
        Job { ranks: self.ranks, ..Job::default() }.measure(|ranks| self.request(ranks))
    }

    fn sweep(&self, word: &str) -> std::result::Result<Sweep, String> {
        let (name, sizes) = word.split_once(':').ok_or("it lacks its sizes, as in MPI_Allreduce:256")?;
        let library = LIBRARIES.iter().find(|(prefix, ..)| name.to_ascii_uppercase().starts_with(prefix));
        let &(prefix, backend, memory) =
            library.ok_or("an operation begins with NCCL_, CUDA_MPI_, MPI_, CUDA_TUTTI_ or TUTTI_")?;
        let dtype = |name: &str| match look_up("type", name, &[&MPI_TYPES[..], &NCCL_TYPES].concat())? {
            _ if backend == Backend::Mpi && look_up("", name, &MPI_TYPES).is_err() => {
                Err(format!("{name} is not for MPI's operations"))
            }
            dtype => Ok(dtype),
        };
        let sizes = tutti_bench::parse_sizes_with(sizes, dtype)?;
        if self.dtype.is_some() && sizes.iter().any(|Size { dtype, .. }| dtype.is_some()) {
            return Err("-t excludes a type for a size".into());
        }
        Ok(Sweep {
            operations: vec![look_up("operation", &name[prefix.len()..], &OPERATIONS)?],
            sizes,
            dtypes: vec![self.dtype.as_deref().map_or(Ok(DType::F32), dtype)?],
            ops: vec![Op::Sum],
            roots: vec![0],
            places: Vec::new(),
            contestants: vec![Contestant { backend, memory }],
            is_lenient: false,
        })
    }

    fn request(&self, ranks: usize) -> Result<Request> {
        if self.details && !self.blocking {
            return Err(Failure::usage("-d (--details) needs -B (--blocking)"));
        }
        let mut cases = Vec::new();
        for word in self.opsize.iter().flat_map(|words| words.split_whitespace()) {
            let sweep = self.sweep(word).map_err(|problem| Failure::usage(format!("{word}: {problem}")))?;
            cases.extend(sweep.cases(ranks, None)?.0);
        }
        let timing = Timing {
            warmup: Extent { calls: self.warmups, time: self.warmup_time },
            run: Extent { calls: self.iter, time: self.time },
            pace: if self.blocking { Pace::Blocking { barrier: true } } else { Pace::Batches },
            keeps_all: self.details,
            ..Timing::default()
        };
        let printer = if self.csv { Format::Csv } else { Format::Table }.printer(std::io::stdout());
        Ok(Request {
            config: Config { cases, timing, ..Config::default() },
            reports: vec![printer],
            notes: Vec::new(),
        })
    }
}
