//! `tutti join`.

use std::cell::RefCell;
use std::io::{Write, stdout};
use std::path::PathBuf;
use std::time::Instant;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use strum::VariantArray;
use tutti_bench::Report;
use tutti_ccl::{Communicator, Op};
use tutti_join::files::{Files, News};
use tutti_join::{Device, How, Options, Phase, Summary, TextKeys, Tuning};

use crate::failure::{Result, tell};
use crate::job::{Job, Progress, Transport};
use crate::{Format, named};

// Where the ranks of a join run. A doc comment would become the commands' help.
#[derive(clap::Args)]
pub struct Placing {
    /// Start this many ranks here, instead of joining a launcher's job
    #[arg(short = 'n', long, value_parser = crate::local_ranks())]
    ranks: Option<usize>,
    /// Make the ranks threads of one process
    #[arg(long, requires = "ranks")]
    pub threads: bool,
    /// cpu or cuda
    #[arg(long, default_value = "cpu", value_parser = named::<Device>("device"))]
    pub device: Device,
}

impl Placing {
    pub fn run(&self, transports: &[Transport], rank: impl Fn(&Communicator) -> Result + Sync) -> Result {
        Job { ranks: self.ranks, threads: self.threads, transports: transports.to_vec(), ..Job::default() }
            .run(self.device, rank)
    }
}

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
    #[command(flatten)]
    placing: Placing,
    /// Read only these columns of the left table, besides its keys
    #[arg(long, value_delimiter = ',', value_name = "COLUMN")]
    left_columns: Option<Vec<String>>,
    /// The same for the right
    #[arg(long, value_delimiter = ',', value_name = "COLUMN")]
    right_columns: Option<Vec<String>>,
    /// When text keys are equal: exact, trimmed, or numbers, under which 007 is 7 and 1.0 is 1 [default: exact, but trimmed with CSV]
    #[arg(long, value_parser = named::<TextKeys>("comparison"))]
    text_keys: Option<TextKeys>,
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
        self.placing.run(&self.transport, |comm| self.be_rank(comm))
    }

    fn be_rank(&self, comm: &Communicator) -> Result {
        // A failed join removes its drafts.
        let (mut signals, abort, began) = (
            signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGTERM])?,
            comm.abort_handle(),
            Instant::now(),
        );
        std::thread::spawn(move || signals.forever().for_each(|_| abort.abort("it was interrupted")));
        let names = |key: &String| {
            <[_; 2]>::from(key.split_once('=').unwrap_or((key, key))).map(|name| name.trim().to_owned())
        };
        let options = Options {
            on: self.on.iter().map(names).collect(),
            how: self.how,
            nulls_equal: self.nulls_equal,
            text_keys: self.text_keys,
            device: self.placing.device,
            memory_limit: self.memory_limit,
            spill_folder: self.spill_to.clone(),
            tuning: Tuning::default(),
        };
        let files = Files {
            inputs: [self.left.clone(), self.right.clone()],
            columns: [self.left_columns.clone(), self.right_columns.clone()],
            output: self.output.clone(),
        };
        let progress = RefCell::new((0, Progress::new()));
        let summary = files.join(comm, &options, |news| match news {
            _ if comm.rank() != 0 => {}
            News::Doubt(doubt) => tell(format_args!("{doubt}; --text-keys numbers compares their values")),
            News::Read(rows, total) => {
                let ((shown, progress), percent) =
                    (&mut *progress.borrow_mut(), (100 * rows / total.max(1)).min(99));
                if std::mem::replace(shown, percent) != percent {
                    progress.progress("percent of the rows read", percent as usize, 100);
                }
            }
        })?;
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
