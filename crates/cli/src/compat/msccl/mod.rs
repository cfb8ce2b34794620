//! `tutti compat msccl`.

mod problem;

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use tutti_schedule::msccl::MscclAlgorithm;
use tutti_schedule::{Schedule, Topology, Verified};
use tutti_synth::{Solution, Verdict};

use crate::failure::{Failure, NEGATIVE, OUT_OF_TIME, Result};
use crate::synth::TimeLimit;
use crate::{export, files};
use problem::Subject;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Synthesize an algorithm
    #[command(subcommand)]
    Solve(Solve),
    /// Bound a collective on a topology
    #[command(subcommand)]
    Analyze(Analyze),
    /// Make an algorithm from others
    #[command(subcommand)]
    Compose(Compose),
    /// Turn algorithms into MSCCL XML
    Ncclize(Ncclize),
}

#[derive(clap::Subcommand)]
pub enum Solve {
    /// With at most so many steps and rounds
    Instance {
        #[command(flatten)]
        search: Search,
        /// The steps
        #[arg(short, long)]
        steps: usize,
        /// The rounds [default: as many as the steps]
        #[arg(short, long)]
        rounds: Option<usize>,
    },
    /// With the fewest steps
    LeastSteps {
        #[command(flatten)]
        search: Search,
        /// Accepted, and not needed
        #[arg(long)]
        initial_steps: Option<usize>,
    },
    /// The front of steps against rounds for each chunk
    ParetoOptimal {
        #[command(flatten)]
        search: Search,
        /// The most chunks [default: as many as the bandwidth bound needs, from 6 to 16]
        #[arg(long)]
        max_chunks: Option<usize>,
        #[command(flatten)]
        _hints: Hints,
    },
}

/// These only steer msccl's own search.
#[derive(clap::Args)]
pub struct Hints {
    #[arg(long, hide = true)]
    min_chunks: Option<usize>,
    #[arg(long, hide = true)]
    assume_rpc_bound: Option<String>,
    #[arg(long, hide = true)]
    no_monotonic_feasibility: bool,
    #[arg(long, hide = true)]
    save_eagerly: bool,
}

#[derive(clap::Args)]
pub struct Search {
    #[command(flatten)]
    subject: Subject,
    /// Chunks in a block
    #[arg(short, long, default_value = "1")]
    chunks: usize,
    #[arg(long, hide = true)]
    pipeline: Option<usize>,
    #[arg(long, hide = true)]
    extra_memory: Option<usize>,
    #[arg(long, hide = true)]
    allow_exchange: bool,
    #[command(flatten)]
    limit: TimeLimit,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Subcommand)]
pub enum Analyze {
    /// The least rounds for each chunk
    Rounds(Subject),
}

#[derive(clap::Subcommand)]
pub enum Compose {
    /// A reduce-scatter and then an allgather
    Allreduce {
        /// An algorithm's file
        reduce_scatter: PathBuf,
        /// An algorithm's file
        allgather: PathBuf,
        #[command(flatten)]
        output: Output,
    },
}

#[derive(clap::Args)]
pub struct Ncclize {
    /// Algorithms' files
    #[arg(required = true)]
    algorithms: Vec<PathBuf>,
    #[command(flatten)]
    xml: export::Xml,
    #[command(flatten)]
    output: Output,
    /// Refuse an algorithm that needs scratch memory
    #[arg(long)]
    no_scratch: bool,
    /// This and msccl's other choices of layout are accepted, and change nothing
    #[arg(long, value_parser = ["One", "MatchTopology"], ignore_case = true)]
    channel_policy: Option<String>,
    #[arg(long, hide = true, action = clap::ArgAction::Count, aliases = ["no-remap-scratch", "no-merge-contiguous", "greedy-scratch-sorting", "no-pretty-print"])]
    remap_scratch: u8,
}

#[derive(clap::Args)]
pub struct Output {
    /// The file to write [default: named after the algorithm]
    #[arg(short, long, conflicts_with = "directory")]
    output: Option<PathBuf>,
    /// The folder to write to
    #[arg(short, long, default_value = ".")]
    directory: PathBuf,
    /// Overwrite a file that is there
    #[arg(short, long)]
    force: bool,
    /// Print instead of writing
    #[arg(long)]
    no_save: bool,
}

impl Output {
    fn save(&self, name: &str, ending: &str, text: &str) -> Result {
        if self.no_save {
            return files::write_or_print(None, text);
        }
        // The name may come from a file, and must not lead out of the folder.
        let file_name = name.replace(['(', ',', '/'], ".").replace(['=', ')'], "") + ending;
        let path = self.output.clone().unwrap_or_else(|| self.directory.join(file_name));
        if path.exists() && !self.force {
            return Err(files::about(&path, "the file already exists; use -f to overwrite it"));
        }
        files::write_atomically(&path, text)?;
        Ok(writeln!(stdout(), "Wrote to {}", path.display())?)
    }

    /// `stem` is the collective's and the topology's name. The name goes on with the steps and rounds that were `asked` for, if any.
    fn save_algorithm(
        &self,
        stem: &str,
        asked: Option<(usize, usize)>,
        schedule: Verified,
        topology: &Topology,
    ) -> Result {
        let rounds = topology.wiring()?.rounds(&schedule)?;
        let ((steps, rounds), chunks) = (
            asked.unwrap_or((rounds.len(), rounds.iter().map(|&rounds| rounds.max(1)).sum())),
            schedule.chunks,
        );
        let extras = [
            (rounds > steps).then(|| format!(",rounds={rounds}")),
            (chunks > 1).then(|| format!(",chunks={chunks}")),
        ];
        let name = format!("{stem}-steps={steps}{}", extras.into_iter().flatten().collect::<String>());
        let schedule = Schedule { name, ..schedule.into_inner() }.verify()?;
        if !self.no_save {
            return self.save(&schedule.name, ".msccl.json", &export::msccl_json(&schedule, topology)?);
        }
        writeln!(stdout(), "{} algorithm:", schedule.name.escape_debug())?;
        for ((number, moves), rounds) in
            (1..).zip(schedule.moves()).zip(topology.wiring()?.rounds(&schedule)?)
        {
            let sends: Vec<_> =
                moves.iter().map(|sent| format!("{}:{}→{}", sent.item, sent.from, sent.to)).collect();
            writeln!(
                stdout(),
                "(step {number}{}) {}",
                if rounds > 1 { format!(", rounds={rounds}") } else { String::new() },
                sends.join(", ")
            )?;
        }
        Ok(())
    }
}

fn read_algorithm(path: &Path) -> Result<(Verified, Topology)> {
    let read = |text: &str| {
        MscclAlgorithm::from_json(text)
            .and_then(|algorithm| Ok((algorithm.schedule.verify()?, algorithm.topology)))
    };
    read(&files::read_text(path)?).map_err(|error| files::about(path, error))
}

impl Solve {
    fn run(self) -> Result {
        let (Self::Instance { search, .. }
        | Self::LeastSteps { search, .. }
        | Self::ParetoOptimal { search, .. }) = &self;
        if search.pipeline.is_some() || search.extra_memory.is_some() {
            return Err(Failure::usage(
                "Tutti does not take --pipeline or --extra-memory: its executors pipeline any schedule, in bounded memory",
            ));
        }
        let (control, (topology, problem, stem)) = (search.limit.start()?, search.subject.build()?);
        let asked = if let Self::Instance { steps, rounds, .. } = self {
            Some((steps, rounds.unwrap_or(steps)))
        } else {
            None
        };
        let solutions = match self {
            Self::Instance { steps, rounds, .. } => {
                match problem.instance(search.chunks, steps, rounds.unwrap_or(steps), &control)? {
                    Verdict::Found(solution) => vec![*solution],
                    Verdict::Impossible(refutation) => {
                        writeln!(stdout(), "unsatisfiable: {}", refutation.reason)?;
                        return Err(Failure::silent(NEGATIVE));
                    }
                    Verdict::Undecided | Verdict::OutOfReach => {
                        return Err(Failure::new(OUT_OF_TIME, "the search ended before it could tell"));
                    }
                }
            }
            Self::LeastSteps { .. } => {
                let best = problem.least_steps(search.chunks, &control)?;
                writeln!(stdout(), "Algorithms need at least {} steps.", best.least_steps)?;
                vec![best.solution]
            }
            Self::ParetoOptimal { .. } if search.output.output.is_some() => {
                return Err(Failure::usage("a front has several algorithms; name a folder with -d"));
            }
            Self::ParetoOptimal { max_chunks, .. } => {
                let bound = problem.bounds().rounds_per_chunk;
                writeln!(
                    stdout(),
                    "Algorithms need at least {} steps, and {bound} rounds per chunk.",
                    problem.bounds().steps
                )?;
                let front = problem.pareto(max_chunks.unwrap_or(*bound.denom().clamp(&6, &16)), &control)?;
                (!front.is_complete)
                    .then(|| writeln!(stdout(), "The search ended first, so the front may lack points."))
                    .transpose()?;
                front.points
            }
        };
        solutions.into_iter().try_for_each(|Solution { schedule, chunks, steps, rounds, .. }| {
            writeln!(stdout(), "synthesized: steps={steps},rounds={rounds},chunks={chunks}")?;
            search.output.save_algorithm(&stem, asked, schedule, &topology)
        })
    }
}

impl Command {
    pub fn run(self) -> Result {
        match self {
            Self::Solve(solve) => solve.run(),
            Self::Analyze(Analyze::Rounds(subject)) => {
                let (topology, problem, _) = subject.build()?;
                let (name, bound) = (problem.collective().msccl_name(), problem.bounds().rounds_per_chunk);
                Ok(writeln!(
                    stdout(),
                    "{name} algorithms need at least {bound} rounds in {topology} topology."
                )?)
            }
            Self::Compose(Compose::Allreduce { reduce_scatter, allgather, output }) => {
                let ((first, topology), (second, other)) =
                    (read_algorithm(&reduce_scatter)?, read_algorithm(&allgather)?);
                if topology.wiring()? != other.wiring()? {
                    return Err(Failure::usage(format!(
                        "the algorithms are for different topologies, {topology} and {other}"
                    )));
                }
                let allreduce = Schedule::compose_allreduce(&first, &second)?.verify()?;
                output.save_algorithm(
                    &format!("{}-{topology}", allreduce.collective.msccl_name()),
                    None,
                    allreduce,
                    &topology,
                )
            }
            Self::Ncclize(Ncclize { algorithms, output: Output { output: Some(_), .. }, .. })
                if algorithms.len() > 1 =>
            {
                Err(Failure::usage("there are several algorithms; name a folder with -d"))
            }
            Self::Ncclize(Ncclize { algorithms, xml, output, no_scratch, .. }) => {
                algorithms.iter().try_for_each(|path| {
                    let schedule = files::read_verified(path)?;
                    match xml.write(&schedule)? {
                        text if no_scratch && text.contains("dstbuf=\"s\"") => {
                            Err(files::about(path, "it needs scratch memory, which --no-scratch rules out"))
                        }
                        text => output.save(&schedule.name, ".msccl.xml", &text),
                    }
                })
            }
        }
    }
}
