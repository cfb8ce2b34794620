//! `tutti synth`.

mod answer;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tutti_schedule::topology::Join;
use tutti_schedule::{Collective, Kind, Multiroot, Topology, parse_name};
use tutti_synth::{Control, Front, Model, Problem, Solution, Verdict};

use crate::failure::{Failure, NEGATIVE, OUT_OF_TIME, Result, tell};
use crate::{Format, files, named};
use answer::Answer;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("question").args(["steps", "pareto", "least_steps", "heuristic"]))]
pub struct Arguments {
    /// allreduce, reduce, broadcast, allgather, reduce_scatter, alltoall, gather, scatter, sendrecv, scan,
    /// multiroot_broadcast, multiroot_scatter, multiroot_gather, or a collective file
    #[arg(value_name = "COLLECTIVE|FILE")]
    collective: String,
    /// ring:N, line:N, star:N, hub:N, full:N, torus:AxB, hypercube:D, dgx1, amd4, amd8, copies such as
    /// 8xdgx1, or a file: Tutti's, msccl's JSON, or the output of `nvidia-smi topo -m`
    #[arg(long, value_name = "NAME|FILE")]
    topology: String,
    /// Join so many copies of the topology by a switch
    #[arg(long)]
    copies: Option<NonZeroUsize>,
    /// The chunks that enter, and that leave, each copy in a round
    #[arg(long, default_value = "1", requires = "copies")]
    network_width: u32,
    /// The root, or the roots separated by commas [default: 0]
    #[arg(long, visible_alias = "roots", value_delimiter = ',')]
    root: Vec<usize>,
    /// Chunks in a block, or with --pareto the most [default: 1, with --pareto 6, and with --heuristic as many as pay]
    #[arg(long, visible_alias = "max-chunks")]
    chunks: Option<usize>,
    /// Ask for a schedule with at most so many steps
    #[arg(long)]
    steps: Option<usize>,
    /// And at most so many rounds in all steps [default: as many as the steps]
    #[arg(long, requires = "steps")]
    rounds: Option<usize>,
    /// Find the fewest steps, with one round in each. This is the default up to 32 ranks
    #[arg(long)]
    least_steps: bool,
    /// Find the front of steps against rounds for each chunk
    #[arg(long)]
    pareto: bool,
    /// Come close to the bandwidth bound, with no exact search. This is the default from 33 ranks
    #[arg(long)]
    heuristic: bool,
    /// Let ranks keep any partial sums, instead of one
    #[arg(long)]
    scratch: bool,
    #[command(flatten)]
    limit: TimeLimit,
    /// The schedule's file. NAME.xml and NAME.msccl.json get msccl's formats, and NAME.svg a picture.
    /// With --pareto: a folder for all schedules and the picture, or NAME.svg for that alone
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// text or json
    #[arg(long, default_value = "text", value_parser = named::<Format>("format"))]
    format: Format,
}

#[derive(clap::Args)]
pub struct TimeLimit {
    /// End with the best so far after this long. Ctrl-C does the same
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    time_limit: Duration,
}

fn seconds(text: &str) -> std::result::Result<Duration, String> {
    let limit = text
        .trim()
        .trim_end_matches('s')
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    limit.ok_or_else(|| format!("{text:?} is not a number of seconds"))
}

impl TimeLimit {
    /// A second Ctrl-C ends the process.
    pub fn start(&self) -> Result<Control> {
        use signal_hook::{consts::SIGINT, flag};
        let began = Instant::now();
        let control = Control::new(self.time_limit).with_progress(move |news| {
            // A quick search has only its answer to give.
            if began.elapsed() > Duration::from_millis(200) {
                tell(format_args!("{:.1} s: {news}", began.elapsed().as_secs_f64()));
            }
        });
        flag::register_conditional_default(SIGINT, control.interrupt())?;
        flag::register(SIGINT, control.interrupt())?;
        Ok(control)
    }
}

/// A collective by its name, or from a file.
pub fn collective(text: &str, ranks: usize, roots: &[usize]) -> Result<Collective> {
    let no_roots = |what: &dyn std::fmt::Display| Err(Failure::usage(format!("{what} has no root")));
    match (text.parse::<Kind>(), parse_name::<Multiroot>("", text), roots) {
        (Ok(kind), _, [_, ..]) if !kind.is_rooted() => no_roots(&kind),
        (Ok(kind), _, [_, _, ..]) => {
            Err(Failure::usage(format!("{kind} has one root; the multiroot collectives take several")))
        }
        (Ok(kind), ..) => Ok(Collective::rooted(kind, ranks, roots.first().copied().unwrap_or(0))?),
        (_, Ok(kind), _) => {
            Ok(Collective::multiroot(kind, ranks, if roots.is_empty() { &[0] } else { roots })?)
        }
        (Err(unknown), ..) if !files::is_path(text) => {
            Err(Failure::usage(format!("{unknown}, a multiroot collective, or name a file")))
        }
        (.., []) => files::read_collective(text.as_ref()),
        _ => no_roots(&"a collective file"),
    }
}

impl Arguments {
    pub fn run(self) -> Result {
        let control = self.limit.start()?;
        let mut topology = files::topology(&self.topology)?;
        if let Some(copies) = self.copies {
            topology =
                topology.joined(Join { copies: copies.get(), width: self.network_width, switched: true })?;
        }
        let model = if self.scratch { Model::Scratch } else { Model::Accumulator };
        let problem =
            Problem::new(&topology, collective(&self.collective, topology.nodes(), &self.root)?, model)?;
        self.output.iter().try_for_each(|path| files::check_writable(path))?;
        if let Some(path) = self.output.as_ref().filter(|path| {
            self.pareto && [".json", ".xml"].iter().any(|ending| files::has_ending(path, ending))
        }) {
            return Err(files::about(
                path,
                "a front has several schedules; name a folder, or an .svg file for its picture",
            ));
        }
        let (mut answer, chunks) = (Answer::new(&problem, &topology, model), self.chunks.unwrap_or(1));

        let (mut status, mut solution) = (None, None);
        if let Some(steps) = self.steps {
            let rounds = self.rounds.unwrap_or(steps);
            let verdict = problem.instance(chunks, steps, rounds, &control)?;
            answer.verdict(&verdict, [chunks, steps, rounds]);
            match verdict {
                Verdict::Found(found) => solution = Some(*found),
                Verdict::Impossible(_) => status = Some(NEGATIVE),
                Verdict::Undecided | Verdict::OutOfReach => status = Some(OUT_OF_TIME),
            }
        } else if self.pareto {
            let most_chunks = self.chunks.unwrap_or(6);
            let front = problem.pareto(most_chunks, &control)?;
            answer.front(&front, most_chunks);
            self.output.iter().try_for_each(|path| write_front(path, &front, &problem, &answer.title))?;
        } else if self.heuristic || !problem.suits_exact_search() && !self.least_steps {
            answer.heuristic(solution.insert(problem.heuristic(self.chunks, &control)?));
        } else {
            let best = problem.least_steps(chunks, &control)?;
            answer.least_steps(&best);
            solution = Some(best.solution);
        }
        answer.print(self.format)?;
        if let Some((path, solution)) = self.output.zip(solution) {
            write_solution(&path, &solution, &topology)?;
        }
        status.map_or(Ok(()), |status| Err(Failure::silent(status)))
    }
}

fn write_solution(path: &Path, Solution { schedule, .. }: &Solution, topology: &Topology) -> Result {
    let text = match path {
        _ if files::has_ending(path, ".msccl.json") => crate::export::msccl_json(schedule, topology)?,
        _ if files::has_ending(path, ".xml") => schedule.to_msccl_xml(Default::default())?,
        _ if files::has_ending(path, ".svg") => schedule.to_svg()?,
        _ => schedule.to_json(),
    };
    files::write_atomically(path, &text)
}

fn write_front(path: &Path, front: &Front, problem: &Problem, title: &str) -> Result {
    let picture = front.to_svg(title, problem.bounds());
    if files::has_ending(path, ".svg") {
        return files::write_atomically(path, &picture);
    }
    std::fs::create_dir_all(path).map_err(|error| files::about(path, error))?;
    for Solution { schedule, chunks, steps, rounds, .. } in &front.points {
        files::write_atomically(
            &path.join(format!("chunks{chunks}-steps{steps}-rounds{rounds}.json")),
            schedule.to_json(),
        )?;
    }
    files::write_atomically(&path.join("front.svg"), &picture)
}
