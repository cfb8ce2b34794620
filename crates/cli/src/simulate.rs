//! `tutti simulate`.

use std::io::{Write, stdout};
use std::num::NonZeroUsize;

use std::sync::Arc;

use serde_json::json;
use tutti_bench::{Algo, Late};
use tutti_schedule::cost::{Candidates, Model, watches_hosts};
use tutti_schedule::simulate::{MAX_RANKS, Network, Times};
use tutti_schedule::{Algorithm, Collective, Hosts, Kind, Recipe};

use crate::failure::{Failure, Result};
use crate::schedules::{block_bytes, hosts};
use crate::{Format, files, named};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("hosts").args(["topology", "ranks"]))]
pub struct Arguments {
    /// A collective, or a schedule file
    #[arg(value_name = "COLLECTIVE|FILE")]
    what: String,
    /// Algorithms or schedule files, separated by commas, or `all` [default: what Tutti would choose]
    #[arg(long, value_delimiter = ',', value_name = "NAME|FILE")]
    algo: Vec<String>,
    /// The hosts and links: ring:N, line:N, star:N, hub:N, full:N, torus:AxB, hypercube:D, dgx1, amd4, amd8,
    /// copies such as 8xdgx1, or a file
    #[arg(long, value_name = "NAME|FILE")]
    topology: Option<String>,
    /// The number of ranks, with their hosts on one switch
    #[arg(short = 'n', long)]
    ranks: Option<usize>,
    /// The ranks on each host
    #[arg(long, default_value = "1")]
    ranks_per_host: NonZeroUsize,
    /// Bytes in a rank's largest buffer: a list such as 64,1K, or a range that doubles
    #[arg(long, visible_alias = "size", default_value = "1M", value_parser = tutti_bench::parse_sizes)]
    sizes: std::vec::Vec<usize>,
    /// Make a rank, or a `random` one, so many milliseconds late. Separate several by commas
    #[arg(long, value_name = "RANK:MS", value_delimiter = ',')]
    late: Vec<Late>,
    /// The latency of a hop, in ns, us, ms or s
    #[arg(long, default_value = "10us", value_parser = seconds)]
    latency: f64,
    /// A link's rate in each direction, such as 200mbit, 100Gbit/s or 12.5GB/s
    #[arg(long, default_value = "25gbit", value_parser = bytes_per_second)]
    bandwidth: f64,
    /// text or json
    #[arg(long, default_value = "text", value_parser = named::<Format>("format"))]
    format: Format,
}

/// A number that is not negative, and the unit after it.
fn quantity(text: &str) -> Option<(f64, &str)> {
    let (number, unit) = text.trim().split_at(text.trim().rfind(|c: char| c.is_ascii_digit())? + 1);
    Some((number.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)?, unit.trim()))
}

fn seconds(text: &str) -> std::result::Result<f64, String> {
    let scale = |unit: &str| {
        [("ns", 1e-9), ("us", 1e-6), ("µs", 1e-6), ("ms", 1e-3), ("s", 1.0)]
            .into_iter()
            .find(|(name, _)| unit.eq_ignore_ascii_case(name))
    };
    let parsed = quantity(text)
        .and_then(|(number, unit)| if number == 0.0 { Some(0.0) } else { Some(number * scale(unit)?.1) });
    parsed.ok_or_else(|| format!("{text:?} is not a time; write it with a unit, as 500ns, 10us or 2ms"))
}

fn bytes_per_second(text: &str) -> std::result::Result<f64, String> {
    let parsed = quantity(text).and_then(|(number, unit)| {
        let unit = unit.strip_suffix("/s").or(unit.strip_suffix("ps")).unwrap_or(unit);
        let power = "kmgt".find(unit.chars().next()?.to_ascii_lowercase()).map_or(0, |index| index + 1);
        let bits = match &unit[power.min(1)..] {
            "B" => 8.0,
            // In lower case, "gb" could be either.
            "b" if unit.starts_with(char::is_uppercase) => 1.0,
            name if name.eq_ignore_ascii_case("bit") => 1.0,
            _ => return None,
        };
        Some(number * 1e3f64.powi(power as i32) * bits / 8.0).filter(|&rate| rate > 0.0)
    });
    parsed.ok_or_else(|| {
        format!("{text:?} is not a rate; write it with a unit, as 200mbit, 100Gbit/s or 12.5GB/s")
    })
}

impl Arguments {
    /// The collective, and what to run it with. `None` stands for Tutti's own choice.
    fn subjects(&self) -> Result<(Kind, Vec<Option<Algo>>)> {
        let kind = match self.what.parse() {
            Ok(kind) => kind,
            Err(unknown) if !std::path::Path::new(&self.what).exists() => {
                return Err(Failure::usage(format!("{unknown}, or name a file")));
            }
            Err(_) => {
                let schedule = files::read_verified(self.what.as_ref())?;
                let others = self.algo.iter().map(|text| files::algorithm_or_schedule(text).map(Some));
                return Ok((
                    schedule.collective.kind(),
                    [Ok(Some(Algo::Schedule(schedule.into())))]
                        .into_iter()
                        .chain(others)
                        .collect::<Result<_>>()?,
                ));
            }
        };
        Ok(match &self.algo[..] {
            [] => (kind, vec![None]),
            [all] if all.eq_ignore_ascii_case("all") => {
                let takes = |algorithm: &Algorithm| {
                    self.late.len() < 2
                        || !matches!(algorithm, Algorithm::Stragglar | Algorithm::LateBroadcast)
                };
                (kind, Algorithm::all_for(kind).filter(takes).map(Algo::BuiltIn).map(Some).collect())
            }
            names => (
                kind,
                names
                    .iter()
                    .map(|text| files::algorithm_or_schedule(text).map(Some))
                    .collect::<Result<_>>()?,
            ),
        })
    }

    fn network(&self, ranks_of_file: Option<usize>) -> Result<Network> {
        let ranks_per_node = self.ranks_per_host.get();
        let topology = match (&self.topology, self.ranks.or(ranks_of_file)) {
            (Some(topology), _) => files::topology(topology)?,
            (None, Some(ranks)) if ranks % ranks_per_node == 0 => {
                format!("hub:{}", ranks / ranks_per_node).parse().map_err(Failure::usage)?
            }
            (None, Some(ranks)) => {
                return Err(Failure::usage(format!("{ranks} ranks do not fill hosts of {ranks_per_node}")));
            }
            (None, None) => return Err(Failure::usage("name the hosts, with --topology or -n")),
        };
        let network = Network { topology, ranks_per_node, latency: self.latency, bandwidth: self.bandwidth };
        if network.ranks() > MAX_RANKS {
            return Err(Failure::usage(format!(
                "a simulation has at most {MAX_RANKS} ranks, not {}",
                network.ranks()
            )));
        }
        Ok(network)
    }

    pub fn run(self) -> Result {
        let (kind, subjects) = self.subjects()?;
        let of_file = subjects.iter().find_map(|subject| {
            if let Some(Algo::Schedule(schedule)) = subject { Some(schedule.collective) } else { None }
        });
        let network = self.network(of_file.map(Collective::ranks))?;
        let collective = Collective::rooted(
            kind,
            network.ranks(),
            of_file.map_or(0, Collective::root).min(network.ranks() - 1),
        )?;
        let late = if self.late.is_empty() {
            Vec::new()
        } else {
            Late::ranks(&self.late, network.ranks(), 0).map_err(Failure::usage)?
        };
        let delay = self.late.iter().map(|late| late.delay.as_secs_f64()).reduce(f64::max);
        let scene =
            Scene { hosts: hosts(network.ranks(), network.ranks_per_node), network, collective, late, delay };

        let mut results = Vec::new();
        for (&bytes, subject) in
            self.sizes.iter().flat_map(|bytes| subjects.iter().map(move |subject| (bytes, subject)))
        {
            let outcome = scene.predict(subject.as_ref(), bytes)?;
            if self.format == Format::Text {
                if results.is_empty() {
                    let late = if delay.is_some() { "  after late (us)  break-even (us)" } else { "" };
                    writeln!(
                        stdout(),
                        "{collective}, {}\n        bytes       time (us){late}  algorithm",
                        scene.network.topology
                    )?;
                }
                writeln!(stdout(), "{outcome}")?;
            }
            results.push(outcome);
        }
        if self.format == Format::Json {
            writeln!(
                stdout(),
                "{:#}",
                json!({"topology": scene.network.topology.to_string(), "results": results})
            )?;
        }
        Ok(())
    }
}

struct Scene {
    network: Network,
    hosts: Arc<Hosts>,
    collective: Collective,
    late: Vec<usize>,
    /// Of the last of them, in seconds.
    delay: Option<f64>,
}

#[derive(serde::Serialize)]
struct Outcome {
    collective: String,
    algo: String,
    ranks: usize,
    bytes: usize,
    time_us: f64,
    #[serde(flatten)]
    late: Option<LateOutcome>,
}

#[derive(serde::Serialize)]
struct LateOutcome {
    after_late_us: f64,
    /// `None` if no delay makes the algorithm faster than the ordinary one.
    break_even_us: Option<f64>,
}

impl Scene {
    fn time(&self, mut recipe: Recipe, block: usize) -> Result<(String, Times)> {
        if recipe.algorithm.expects_late_ranks() && !self.late.is_empty() {
            recipe = recipe.with_late(&self.late);
        }
        Ok((recipe.to_string(), self.network.time_recipe(&recipe, self.collective, block)?))
    }

    fn predict(&self, subject: Option<&Algo>, bytes: usize) -> Result<Outcome> {
        let Self { collective, ref hosts, ref late, .. } = *self;
        let (kind, block) = (collective.kind(), block_bytes(collective, bytes));
        let candidates = || Candidates::across(collective, hosts);
        let watched = kind == Kind::Allreduce && watches_hosts(hosts.count(), block);
        let (algo, mut times) = match subject {
            Some(Algo::Schedule(schedule)) if schedule.collective != collective => {
                return Err(Failure::usage(format!(
                    "the schedule is for {}, not {collective}",
                    schedule.collective
                )));
            }
            Some(Algo::Schedule(schedule)) => {
                (schedule.name.clone(), self.network.time_schedule(schedule, block)?)
            }
            Some(Algo::BuiltIn(algorithm)) => {
                self.time(Recipe::across(*algorithm, kind, hosts, true), block)?
            }
            None if watched && self.delay > Some(0.0) && hosts.early_hosts(late) > hosts.count() / 2 => {
                self.time(Recipe::across(Algorithm::TwoHop, kind, hosts, true), block)?
            }
            None => self.time(
                candidates().fastest(&Model { direct_sums: watched, ..Model::NETWORK }, block).recipe,
                block,
            )?,
        };
        // A schedule that expects other ranks to be late cannot begin without these.
        if let Some(Algo::Schedule(schedule)) = subject
            && schedule
                .late
                .as_ref()
                .is_some_and(|expected| !late.iter().all(|rank| expected.ranks.contains(rank)))
        {
            times = Times { early: 0.0, late: times.after_arrival(0.0) };
        }
        let (delay, mut late) = (self.delay.unwrap_or(0.0), None);
        if self.delay.is_some() {
            let (_, ordinary) = self.time(candidates().fastest(&Model::NETWORK, block).recipe, block)?;
            let break_even = times.break_even(ordinary).filter(|_| times.early > 0.0);
            late = Some(LateOutcome {
                after_late_us: times.after_arrival(delay) * 1e6,
                break_even_us: break_even.map(|delay| delay * 1e6),
            });
        }
        let time_us = (delay + times.after_arrival(delay)) * 1e6;
        Ok(Outcome { collective: kind.to_string(), algo, ranks: collective.ranks(), bytes, time_us, late })
    }
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:>13} {:>15.1}", self.bytes, self.time_us)?;
        if let Some(LateOutcome { after_late_us, break_even_us }) = self.late {
            write!(
                f,
                " {after_late_us:>16.1} {:>16}",
                break_even_us.map_or("none".into(), |time| format!("{time:.1}"))
            )?;
        }
        write!(f, "  {}", self.algo.escape_debug())
    }
}
