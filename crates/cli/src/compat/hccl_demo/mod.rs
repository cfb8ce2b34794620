//! `tutti compat hccl-demo`: the flags of its runner, and the variables of its binary.

mod output;
mod test;

use std::ffi::OsString;
use std::io::{Write, stdout};
use std::path::PathBuf;
use std::time::Duration;

use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches, Parser};
use itertools::Itertools;
use strum::VariantArray;
use tutti_bench::parse_size;
use tutti_ccl::Placement;

use super::Substitute;
use crate::failure::{Failure, OUT_OF_TIME, Result, launched_rank};
use crate::job::{Job, Part, mpirun};
use crate::{named, positive};
use test::Test;

/// The runner passes on to mpirun what it does not know, so its words are sorted before they are parsed.
#[derive(clap::Args)]
pub struct Words {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
enum Measure {
    Bw,
    Latency,
}

/// Time HCCL, or Tutti where there is no Gaudi, as hccl_demo does. A flag overrides its variable.
#[derive(Parser, Clone)]
#[command(
    name = "tutti compat hccl-demo",
    no_binary_name = true,
    rename_all = "snake_case",
    args_override_self = true,
    hide_possible_values = true
)]
struct Arguments {
    /// broadcast, all_reduce, reduce_scatter, all_gather, send_recv, all2all, reduce or scale_validation
    #[arg(long, env = "HCCL_DEMO_TEST", default_value = "broadcast", value_parser = named::<Test>("test"))]
    test: Test,
    /// The bytes in each rank's input
    #[arg(long, env = "HCCL_DEMO_TEST_SIZE", default_value = "32M", value_parser = parse_size)]
    size: usize,
    /// The first and the last size, as in HCCL_SIZE_RANGE_MIN and HCCL_SIZE_RANGE_MAX
    #[arg(long, action = clap::ArgAction::Set, num_args = 2, value_names = ["MIN", "MAX"], value_parser = parse_size)]
    size_range: Vec<usize>,
    #[arg(long, env = "HCCL_SIZE_RANGE_MIN", hide = true, requires = "size_range_max", value_parser = parse_size)]
    size_range_min: Option<usize>,
    #[arg(long, env = "HCCL_SIZE_RANGE_MAX", hide = true, requires = "size_range_min", value_parser = parse_size)]
    size_range_max: Option<usize>,
    /// How often a size is doubled to give the next
    #[arg(long, env = "HCCL_SIZE_RANGE_INC", default_value = "1", value_parser = clap::value_parser!(u32).range(1..=20))]
    size_range_inc: u32,
    /// Timed calls
    #[arg(long = "loop", env = "HCCL_DEMO_TEST_LOOP", default_value = "1000", value_parser = positive())]
    calls: usize,
    /// The root, whose time is reported
    #[arg(long, alias = "broadcast_root", env = "HCCL_DEMO_TEST_ROOT", default_value = "0")]
    test_root: usize,
    /// bw or latency
    #[arg(long, env = "HCCL_DEMO_MEASURE", default_value = "bw", value_parser = named::<Measure>("measure"))]
    measure: Measure,
    /// float or bfloat16
    #[arg(long, env = "HCCL_DATA_TYPE", default_value = "float", value_parser = ["float", "bfloat16"])]
    data_type: String,
    /// sum, min or max
    #[arg(long, env = "HCCL_REDUCTION_OP", default_value = "sum", value_parser = ["sum", "min", "max"])]
    reduction_op: String,
    /// For send_recv: a sender, its receiver, the next sender, and so on
    #[arg(long, env = "HCCL_RANKS_LIST", value_delimiter = ',')]
    ranks_list: Vec<usize>,
    /// The ranks that take part
    #[arg(long, env = "HCCL_DEMO_CUSTOM_COMM", value_delimiter = ',')]
    custom_comm: Vec<usize>,
    /// For scale_validation: the bytes a second that each pair between boxes must reach
    #[arg(long, env = "HCCL_EXPECTED_SCALEOUT_BW", value_parser = rate)]
    scaleout_bw: Option<f64>,
    /// Do not check the results, as with HCCL_DEMO_CHECK_CORRECTNESS=0
    #[arg(long)]
    no_correctness: bool,
    #[arg(long, env = "HCCL_DEMO_CHECK_CORRECTNESS", default_value = "1", hide = true)]
    check_correctness: u8,
    /// Append the reporting rank's row to this file
    #[arg(long, env = "HCCL_DEMO_RESULT_CSV")]
    result_csv: Option<PathBuf>,
    /// Append each rank's row, as in 2022, to this file
    #[arg(long, env = "HCCL_DEMO_CSV_PATH")]
    csv_path: Option<PathBuf>,

    /// The ranks of the whole job
    #[arg(long, env = "HCCL_NRANKS", value_parser = positive())]
    nranks: Option<usize>,
    /// The ranks that each node starts [default: HCCL_BOX_SIZE, or 8]
    #[arg(long, env = "HCCL_RANKS_PER_NODE", value_parser = crate::local_ranks())]
    ranks_per_node: Option<usize>,
    #[arg(long, env = "HCCL_BOX_SIZE", default_value = "8", hide = true, value_parser = crate::local_ranks())]
    box_size: usize,
    /// The ranks in a box [default: those of a node]
    #[arg(long, env = "HCCL_SCALEUP_GROUP_SIZE", value_parser = positive())]
    scaleup_group_size: Option<usize>,
    /// Which node this is
    #[arg(long)]
    node_id: Option<usize>,
    /// Be this one rank, and start none
    #[arg(long, env = "HCCL_RANK")]
    rank: Option<usize>,
    /// Rank 0's host and port. Tutti's ranks meet at the next port
    #[arg(long, env = "HCCL_COMM_ID")]
    comm_id: Option<String>,
    /// Start the ranks with mpirun, which gets all words that are not listed here
    #[arg(long)]
    mpi: bool,
    /// Give up after so many minutes
    #[arg(long, default_value = "0")]
    timeout: u32,
    /// List the tests
    #[arg(long, short = 'l', alias = "list")]
    list_tests: bool,

    /// These three ask for what is always so: one pair of buffers, no colour, and no build to reuse
    #[arg(long, aliases = ["no_color", "clean"])]
    same_buffers: bool,
    #[arg(long, env = "HCCL_DEMO_DATA_CSV", hide = true)]
    data_csv: Option<PathBuf>,
    #[arg(long, hide = true)]
    ignore_mpi_errors: bool,
    #[arg(long, hide = true, action = clap::ArgAction::Help)]
    doc: Option<bool>,
    #[command(flatten)]
    substitute: Substitute,
}

/// Unlike a size, a rate counts in thousands.
fn rate(text: &str) -> std::result::Result<f64, String> {
    let lower = text.trim().to_ascii_lowercase();
    let unit = [('g', 1e9), ('m', 1e6), ('k', 1e3), ('b', 1.0)]
        .into_iter()
        .find_map(|(unit, factor)| Some((lower.strip_suffix(unit)?, factor)));
    let (number, factor) = unit.unwrap_or((&lower, 1.0));
    number
        .parse()
        .map(|number: f64| number * factor)
        .map_err(|_| format!("{text:?} is not a rate, such as 12G"))
}

impl Words {
    /// The demo's own words, and the rest.
    fn sort(self) -> (Vec<String>, Vec<String>) {
        let (mut command, mut words, mut own, mut rest) =
            (Arguments::command(), self.words.into_iter(), Vec::new(), Vec::new());
        command.build();
        while let Some(word) = words.next() {
            // A long flag may have one dash.
            let name = word.trim_start_matches('-').split('=').next().filter(|_| word.starts_with('-'));
            let is_called = |flag: &&clap::Arg| {
                flag.get_long()
                    .into_iter()
                    .chain(flag.get_all_aliases().unwrap_or_default())
                    .any(|long| Some(long) == name)
            };
            let Some(flag) = command.get_arguments().find(is_called) else {
                rest.push(word);
                continue;
            };
            let values =
                flag.get_num_args().filter(|_| !word.contains('=')).map_or(0, |values| values.min_values());
            own.push(format!("--{}", word.trim_start_matches('-')));
            own.extend(words.by_ref().take(values));
        }
        (own, rest)
    }

    pub fn run(self) -> Result {
        let (mut own, rest) = self.sort();
        let starts_mpirun = own.iter().any(|word| word == "--mpi") && !rest.is_empty();
        // An empty variable is as good as none.
        let is_empty = |flag: &clap::Arg| {
            flag.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty())
        };
        let command =
            Arguments::command().mut_args(|flag| if is_empty(&flag) { flag.env(None) } else { flag });
        let matches =
            command.try_get_matches_from(own.iter().chain(rest.iter().filter(|_| !starts_mpirun)))?;
        let mut arguments = Arguments::from_arg_matches(&matches)?;
        if matches.value_source("size") == Some(ValueSource::CommandLine) {
            arguments.size_range_min = None;
        }
        if arguments.list_tests {
            return Ok(writeln!(stdout(), "{}", Test::VARIANTS.iter().join("\n"))?);
        } else if starts_mpirun {
            own.splice(..0, ["compat".into(), "hccl-demo".into()]);
            let words = |words: Vec<String>| words.into_iter().map(OsString::from);
            return mpirun(words(rest).chain(crate::invocation().program.clone()).chain(words(own)));
        }
        let job = arguments
            .job()
            .map_err(|failure| failure.said_once(arguments.rank.unwrap_or_else(launched_rank)))?;
        if let minutes @ 1.. = arguments.timeout {
            std::thread::spawn(move || {
                std::thread::sleep(Duration::from_secs(60 * u64::from(minutes)));
                let failure =
                    Failure::new(OUT_OF_TIME, format!("the {minutes} minute(s) of --timeout have passed"));
                failure.said_once(launched_rank()).report();
                signal_hook::low_level::exit(OUT_OF_TIME.into());
            });
        }
        arguments.measure(job)
    }
}

impl Arguments {
    fn ranks_per_node(&self) -> usize {
        self.ranks_per_node.unwrap_or(self.box_size)
    }

    fn address(&self) -> Result<String> {
        let split = self.comm_id.as_deref().and_then(|id| id.rsplit_once(':'));
        let next_port = split.and_then(|(host, port)| {
            Some(format!("{host}:{}", port.trim().parse::<u16>().ok()?.checked_add(1)?))
        });
        next_port
            .ok_or_else(|| Failure::usage("ranks that are started apart need HCCL_COMM_ID, rank 0's IP:PORT"))
    }

    fn job(&self) -> Result<Job> {
        let refused = [
            ("--data_csv (HCCL_DEMO_DATA_CSV)", self.data_csv.is_some()),
            ("--ignore_mpi_errors", self.ignore_mpi_errors),
        ];
        if let Some((flag, _)) = refused.iter().find(|(_, is_given)| *is_given) {
            return Err(Failure::usage(format!("Tutti cannot honour {flag}")));
        } else if self.nranks.is_some_and(|ranks| self.test_root >= ranks) {
            return Err(Failure::usage(format!("--test_root {} is not below --nranks", self.test_root)));
        } else if !self.custom_comm.iter().all_unique() {
            return Err(Failure::usage("--custom_comm names a rank twice"));
        }
        let job = Job {
            members: Some(self.custom_comm.clone()).filter(|members| !members.is_empty()),
            ..Job::default()
        };
        let (per_node, node) = (self.ranks_per_node(), self.node_id.unwrap_or(0));
        match (self.nranks, self.rank) {
            (asked, None)
                if let Some(Placement { size, launcher, .. }) =
                    Placement::from_env()?.filter(|it| it.size > 1 || asked.is_none()) =>
            {
                match asked {
                    Some(asked) if asked != size => {
                        Err(Failure::usage(format!("--nranks is {asked}, but {launcher} has started {size}")))
                    }
                    _ => Ok(job),
                }
            }
            (None, _) => Err(Failure::usage("give --nranks (HCCL_NRANKS), or -mpi and mpirun's own flags")),
            (Some(size), Some(rank)) if rank >= size => {
                Err(Failure::usage(format!("HCCL_RANK is {rank}, but ranks are 0 to {}", size - 1)))
            }
            (Some(1), Some(_)) => Ok(Job { placement: Some(Placement::new(0, 1, "")), ..job }),
            (Some(size), Some(rank)) => {
                Ok(Job { placement: Some(Placement::at(rank, size, &self.address()?)?), ..job })
            }
            (Some(size), None) if node >= size.div_ceil(per_node) => Err(Failure::usage(format!(
                "--node_id {node} is past the {size} ranks, at {per_node} a node"
            ))),
            (Some(size), None) if size <= per_node => Ok(Job { ranks: Some(size), ..job }),
            (Some(world_size), None) => {
                let part = Part { first_rank: node * per_node, world_size, address: self.address()? };
                Ok(Job { ranks: Some(per_node.min(world_size - part.first_rank)), part: Some(part), ..job })
            }
        }
    }
}
