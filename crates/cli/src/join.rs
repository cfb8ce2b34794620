//! `tutti join`.

use std::cell::RefCell;
use std::io::{Write, stdout};
use std::path::PathBuf;
use std::time::Instant;

use signal_hook::consts::{SIGINT, SIGTERM};
use strum::VariantArray;
use tutti_bench::Report;
use tutti_ccl::{Communicator, Op};
use tutti_join::files::{Input, Writer};
use tutti_join::{Device, How, Join, Options, Phase, Summary, Tuning};

use crate::failure::Result;
use crate::job::{Job, Progress, Transport};
use crate::{Format, named};

#[derive(clap::Args)]
pub struct Arguments {
    /// A Parquet, CSV or Arrow file, a folder of them, or a quoted glob
    left: PathBuf,
    /// Likewise
    right: PathBuf,
    /// The keys, separated by commas. LEFT=RIGHT gives one its name on each side
    #[arg(long, required = true, value_delimiter = ',', value_name = "KEY")]
    on: Vec<String>,
    /// inner, left, right, full, semi or anti
    #[arg(long, default_value = "inner", value_parser = named::<How>("join"))]
    how: How,
    /// NAME.csv or NAME.parquet, or FOLDER/ for a Parquet file from each rank
    #[arg(short, long)]
    output: PathBuf,
    /// Start this many ranks here, instead of joining a launcher's job
    #[arg(short = 'n', long, value_parser = crate::local_ranks())]
    ranks: Option<usize>,
    /// Make the ranks threads of one process
    #[arg(long, requires = "ranks")]
    threads: bool,
    /// cpu or cuda
    #[arg(long, default_value = "cpu", value_parser = named::<Device>("device"))]
    device: Device,
    /// Read only these columns of the left table, besides its keys
    #[arg(long, value_delimiter = ',', value_name = "COLUMN")]
    left_columns: Option<Vec<String>>,
    /// The same for the right
    #[arg(long, value_delimiter = ',', value_name = "COLUMN")]
    right_columns: Option<Vec<String>>,
    /// Let null keys match each other
    #[arg(long)]
    nulls_equal: bool,
    /// The bytes of rows that each rank may hold [default: its share of half of the memory]
    #[arg(long, value_parser = tutti_bench::parse_size)]
    memory_limit: Option<usize>,
    /// Where the rest goes [default: TMPDIR]
    #[arg(long, value_name = "FOLDER")]
    spill_to: Option<PathBuf>,
    /// shm, tcp, mpi or ucx, and with cuda also peer, nccl or host [default: chosen]
    #[arg(long, value_delimiter = ',')]
    transport: Vec<Transport>,
    /// Of the summary: text or json
    #[arg(long, default_value = "text", value_parser = named::<Format>("format"))]
    format: Format,
}

impl Arguments {
    pub fn run(self) -> Result {
        Job { ranks: self.ranks, threads: self.threads, transports: self.transport.clone(), ..Job::default() }
            .run(self.device, |comm| self.be_rank(comm))
    }

    fn be_rank(&self, comm: &Communicator) -> Result {
        // A failed join removes its drafts.
        let (mut signals, abort, began) =
            (signal_hook::iterator::Signals::new([SIGINT, SIGTERM])?, comm.abort_handle(), Instant::now());
        std::thread::spawn(move || signals.forever().for_each(|_| abort.abort("it was interrupted")));
        let names = |key: &String| {
            <[_; 2]>::from(key.split_once('=').unwrap_or((key, key))).map(|name| name.trim().to_owned())
        };
        let options = Options {
            on: self.on.iter().map(names).collect(),
            how: self.how,
            nulls_equal: self.nulls_equal,
            device: self.device,
            memory_limit: self.memory_limit,
            spill_folder: self.spill_to.clone(),
            tuning: Tuning::default(),
        };
        let keys = |side: usize| options.on.iter().map(|names| names[side].clone()).collect::<Vec<_>>();
        let mut left = Input::open(comm, &self.left, &keys(0), self.left_columns.as_deref())?;
        let mut right = Input::open(comm, &self.right, &keys(1), self.right_columns.as_deref())?;
        for [on_left, on_right] in &options.on {
            left.adopt_type(on_left, &right, on_right);
            right.adopt_type(on_right, &left, on_left);
        }
        let inputs: Vec<_> = left.paths().chain(right.paths()).map(PathBuf::from).collect();
        let (total, progress) =
            ((left.rows() + right.rows()).max(1) as usize, RefCell::new((0, Progress::new())));
        let count = |rows: usize| {
            let (done, progress) = &mut *progress.borrow_mut();
            let [before, after] = [*done, *done + rows].map(|done| (100 * done / total).min(99));
            *done += rows;
            (comm.rank() == 0 && before != after)
                .then(|| progress.progress("percent of the rows read", after, 100));
        };
        let join = Join::new(comm, left.into_table(count), right.into_table(count), &options)?;
        let mut writer =
            Writer::create(comm, &self.output, join.schema(), inputs.iter().map(PathBuf::as_path))?;
        let summary = join.run(|batch| writer.write(&batch))?;
        writer.finish()?;
        progress.borrow_mut().1.finish(true)?;
        self.summarize(comm, &summary, began.elapsed().as_secs_f64())
    }

    fn summarize(&self, comm: &Communicator, summary: &Summary, seconds: f64) -> Result {
        let mut sums = [
            summary.input_rows[0],
            summary.input_rows[1],
            summary.output_rows,
            summary.sent_bytes,
            summary.spilled_bytes,
        ];
        let mut times: Vec<_> =
            Phase::VARIANTS.iter().map(|&phase| summary.time(phase).as_secs_f64()).collect();
        comm.allreduce(&mut sums, Op::Sum)?;
        comm.allreduce(&mut times, Op::Max)?;
        let ([left, right, rows, sent, spilled], phases, out) =
            (sums, Phase::VARIANTS.iter().zip(times), &mut stdout().lock());
        match self.format {
            _ if comm.rank() != 0 => {}
            Format::Json => {
                let phases: serde_json::Map<_, _> =
                    phases.map(|(phase, seconds)| (phase.to_string(), seconds.into())).collect();
                let summary = serde_json::json!({"left_rows": left, "right_rows": right, "output_rows": rows, "ranks": comm.size(),
                    "seconds": seconds, "sent_bytes": sent, "spilled_bytes": spilled, "phase_seconds": phases});
                writeln!(out, "{summary:#}")?;
            }
            Format::Text => {
                writeln!(
                    out,
                    "{left} x {right} rows gave {rows}, in {seconds:.2} s on {} rank(s). {} MiB were sent, and {} spilled.",
                    comm.size(),
                    sent >> 20,
                    spilled >> 20
                )?;
                writeln!(
                    out,
                    "Seconds on the slowest rank: {}",
                    phases
                        .map(|(phase, seconds)| format!("{phase} {seconds:.2}"))
                        .collect::<Vec<_>>()
                        .join(", ")
                )?;
            }
        }
        Ok(())
    }
}
