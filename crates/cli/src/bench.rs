//! `tutti bench`.

use tutti_bench::{Backend, Config, Format, Late, Memory, Printer};
use tutti_ccl::{DType, Kind, Op};

use crate::failure::Result;
use crate::job::{Job, Transport};
use crate::{files, named};

#[derive(clap::Args)]
pub struct Arguments {
    /// Collectives, separated by commas, or `all`: allreduce, reduce, broadcast, allgather,
    /// reduce_scatter, alltoall, gather, scatter, sendrecv, scan, barrier
    #[arg(value_parser = collectives)]
    collectives: std::vec::Vec<Kind>,
    /// Start this many ranks here, instead of joining the job of mpirun, srun, torchrun or `tutti run`
    #[arg(short = 'n', long, value_parser = crate::local_ranks())]
    ranks: Option<usize>,
    /// Bytes in a rank's largest buffer: a list such as 64,1K, or a range that doubles
    #[arg(long, default_value = "64..64M", value_parser = tutti_bench::parse_sizes)]
    sizes: std::vec::Vec<usize>,
    /// i8 to i64, u8 to u64, f8e4m3, f8e5m2, f16, bf16, f32 or f64
    #[arg(long, default_value = "f32", value_parser = named::<DType>("type"))]
    dtype: DType,
    /// sum, prod, min, max, avg, and, or, xor
    #[arg(long, default_value = "sum", value_parser = named::<Op>("operator"))]
    op: Op,
    /// Any of tutti, mpi and ordinary (Tutti with no regard for late ranks), separated by commas
    #[arg(long, default_value = "tutti", value_delimiter = ',', value_parser = named::<Backend>("back end"))]
    backend: Vec<Backend>,
    /// host (ordinary vectors), shared (each library's own allocator), cuda or cuda-shared (registered)
    #[arg(long, default_value = "host", value_parser = named::<Memory>("memory"))]
    memory: Memory,
    /// Between hosts, or with -n between all ranks: shm, tcp, mpi or ucx. For device memory: peer, apart, nccl or host [default: chosen]
    #[arg(long, value_delimiter = ',')]
    transport: Vec<Transport>,
    /// Tutti's algorithm or a schedule file [default: the cost model's choice]
    #[arg(long, value_name = "NAME|FILE")]
    algo: Option<String>,
    /// Make a rank, or a `random` one in each call, so many milliseconds late. Separate several by commas
    #[arg(long, value_name = "RANK:MS", value_delimiter = ',')]
    late: Vec<Late>,
    /// Timed calls at each size [default: as many as fill 30 ms, and at least 15]
    #[arg(long, value_parser = clap::builder::RangedU64ValueParser::<usize>::from(1..))]
    iters: Option<usize>,
    /// Rewrite the input and read the output between calls
    #[arg(long)]
    fresh: bool,
    /// Capture the calls in a CUDA graph, and time its replay
    #[arg(long)]
    graph: bool,
    /// Make the ranks threads of one process
    #[arg(long, requires = "ranks")]
    threads: bool,
    /// table, csv or json
    #[arg(long, default_value = "table", value_parser = named::<Format>("format"))]
    format: Format,
}

fn collectives(text: &str) -> std::result::Result<Vec<Kind>, String> {
    if text.eq_ignore_ascii_case("all") {
        Ok(Kind::BUILT_IN.to_vec())
    } else {
        text.split(',').map(str::parse).collect()
    }
}

impl Arguments {
    pub fn run(self) -> Result {
        let job = Job { ranks: self.ranks, threads: self.threads, transports: self.transport.clone() };
        job.measure(|_| self.config(), || Box::new(Printer::new(self.format, std::io::stdout())))
    }

    fn config(&self) -> Result<Config> {
        Ok(Config {
            collectives: self.collectives.clone(),
            sizes: self.sizes.clone(),
            dtype: self.dtype,
            op: self.op,
            backends: self.backend.clone(),
            memory: self.memory,
            algo: self.algo.as_deref().map(files::algorithm_or_schedule).transpose()?,
            iterations: self.iters,
            fresh: self.fresh,
            graph: self.graph,
            late: self.late.clone(),
        })
    }
}
