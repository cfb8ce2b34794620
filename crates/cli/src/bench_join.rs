//! `tutti bench join`, which takes the flags of RAPIDS distributed-join.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use arrow_ipc::writer::StreamWriter;
use tutti_bench::join::{ColumnType, JoinRow, Workload};
use tutti_ccl::Communicator;
use tutti_join::{Batches, How, Options, Tuning};

use crate::failure::{Failure, NEGATIVE, Result};
use crate::job::Transport;
use crate::join::Placing;
use crate::{Format, files, named, positive};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    placing: Placing,
    /// With cuda, keep the tables and the result on the host rather than on the GPUs, and time their copies too
    #[arg(long)]
    from_host: bool,
    /// Build rows on each rank
    #[arg(long, default_value = "100000000")]
    build_table_nrows: u32,
    /// Probe rows on each rank
    #[arg(long, default_value = "100000000")]
    probe_table_nrows: u32,
    /// int64_t, int32_t or string
    #[arg(long, default_value = "int64_t", value_parser = named::<ColumnType>("type"))]
    key_type: ColumnType,
    /// The same for the other column of each table
    #[arg(long, default_value = "int64_t", value_parser = named::<ColumnType>("type"))]
    payload_type: ColumnType,
    /// The chance that a probe row has a match
    #[arg(long, default_value = "0.3")]
    selectivity: f64,
    /// Draw the build keys with replacement
    #[arg(long)]
    duplicate_build_keys: bool,
    /// Take keys from twice as many numbers as there are build rows, instead of scrambling them
    #[arg(long)]
    dense_keys: bool,
    /// The share of the probe rows that have one key
    #[arg(long, default_value = "0", value_name = "SHARE")]
    skew: f64,
    /// Give so many build rows one key, which no probe row has
    #[arg(long, default_value = "0", value_name = "ROWS")]
    equal_build_keys: u64,
    /// Send the probe table in at least so many waves, each while the last is joined [default: chosen]
    #[arg(long, value_parser = positive())]
    over_decomposition_factor: Option<usize>,
    /// shm, tcp, mpi or ucx, and with cuda also peer, nccl or host [default: chosen]
    #[arg(long, visible_alias = "transport", value_delimiter = ',')]
    communicator: Vec<Transport>,
    /// Compress rows on the links [default: if they are slow]
    #[arg(long)]
    compression: bool,
    /// The bytes of rows that a rank may hold, besides the tables and the result
    #[arg(long, value_parser = tutti_bench::parse_size)]
    memory_limit: Option<usize>,
    /// Print the time of each phase
    #[arg(long)]
    report_timing: bool,
    /// Joins, of which the median counts
    #[arg(long, default_value = "3", value_parser = positive())]
    iters: usize,
    /// Also write each rank's tables to this folder as Arrow streams, for other engines
    #[arg(long, value_name = "FOLDER")]
    save_tables: Option<PathBuf>,
    /// text or json
    #[arg(long, default_value = "text", value_parser = named::<Format>("format"))]
    format: Format,
}

fn save(path: &Path, table: &Batches) -> Result {
    let encode = || {
        let mut writer = StreamWriter::try_new(Vec::new(), &table.schema)?;
        table.batches.iter().try_for_each(|batch| writer.write(batch))?;
        writer.into_inner()
    };
    files::write_atomically(path, encode().map_err(tutti_join::Error::from)?)
}

impl Arguments {
    pub fn run(self) -> Result {
        self.placing.run(&self.communicator, |comm| self.be_rank(comm))
    }

    fn be_rank(&self, comm: &Communicator) -> Result {
        let [build_rows, probe_rows] =
            [self.build_table_nrows, self.probe_table_nrows].map(|rows| u64::from(rows) * comm.size() as u64);
        let workload = Workload {
            key_type: self.key_type,
            payload_type: self.payload_type,
            build_rows,
            probe_rows,
            selectivity: self.selectivity,
            has_duplicates: self.duplicate_build_keys,
            is_dense: self.dense_keys,
            skew: self.skew,
            equal_build_keys: self.equal_build_keys,
        };
        workload.check(comm)?;
        let tables = workload.tables(comm);
        for (folder, (name, table)) in
            itertools::iproduct!(&self.save_tables, ["probe", "build"].into_iter().zip(&tables))
        {
            save(&folder.join(format!("{name}-{}.arrows", comm.rank())), table)?;
        }
        let tuning = Tuning {
            build_left: Some(false),
            compress: self.compression.then_some(true),
            over_decomposition: self.over_decomposition_factor,
            ..Tuning::default()
        };
        let options = Options {
            device: self.placing.device,
            memory_limit: self.memory_limit,
            tuning,
            ..Options::on(["key"], How::Inner)
        };
        let row = tutti_bench::join::run(comm, &workload, &tables, &options, self.from_host, self.iters)?;
        if comm.rank() == 0 {
            self.print(&row)?;
        }
        if row.right {
            Ok(comm.barrier()?)
        } else {
            Err(Failure::new(NEGATIVE, "the result of the join was wrong"))
        }
    }

    fn print(
        &self,
        row @ JoinRow { ranks, build_rows, probe_rows, output_rows, seconds, imbalance, .. }: &JoinRow,
    ) -> std::io::Result<()> {
        let out = &mut stdout().lock();
        if self.format == Format::Json {
            let environment = serde_json::json!({"tutti": env!("CARGO_PKG_VERSION"), "ranks": ranks, "threads": self.placing.threads});
            return writeln!(
                out,
                "{:#}",
                serde_json::json!({"format": "tutti-bench-join", "version": 1, "environment": environment, "results": [row]})
            );
        }
        writeln!(
            out,
            "{build_rows} x {probe_rows} rows on {ranks} rank(s) gave {output_rows}, which are {}.",
            if row.right { "right" } else { "WRONG" }
        )?;
        writeln!(
            out,
            "{seconds:.4} s, {:.1} million input rows a second. The busiest rank had {imbalance:.2} times the mean.",
            row.rows_per_second / 1e6
        )?;
        row.phase_seconds
            .iter()
            .filter(|_| self.report_timing)
            .try_for_each(|(phase, seconds)| writeln!(out, "{phase:>10} {seconds:.4} s"))
    }
}
