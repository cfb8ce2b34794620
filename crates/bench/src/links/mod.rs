//! Latency and bandwidth between all pairs of ranks.

mod outliers;
mod rounds;

use itertools::iproduct;
use serde::{Deserialize, Serialize};
use tutti_ccl::{DType, Op};

use crate::measure::Bench;
use crate::results::contestant_name;
use crate::sizes::format_size;
use crate::{Case, Contestant, Pattern, Result};
use outliers::Metric;

pub(crate) const MOST_RANKS: usize = 2048;
/// How often an outlier is measured again, in case it was noise.
const RETRIES: usize = 2;

type Pair = (usize, usize);
type Cells = Vec<Vec<Option<f64>>>;

/// What to send between all pairs.
#[derive(Debug, Clone)]
pub struct LinkTest {
    /// Each gets a matrix.
    pub contestants: Vec<Contestant>,
    /// The size of a ping-pong.
    pub latency_bytes: usize,
    /// The size of the messages that go one way.
    pub bandwidth_bytes: usize,
}

/// One contestant's results, by sender and then by receiver.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are the documented format")]
pub struct LinkMatrix {
    pub backend: String,
    pub memory: String,
    pub latency_bytes: usize,
    pub bandwidth_bytes: usize,
    pub latency_us: Cells,
    pub gbps: Cells,
    /// The pairs whose latency stands out, ascending.
    pub lagging: Vec<Pair>,
    /// Those whose bandwidth does.
    pub slow: Vec<Pair>,
    /// The same in sentences, which name what the pairs have in common.
    pub findings: Vec<String>,
}

impl LinkMatrix {
    /// All senders and receivers that differ.
    pub fn pairs(&self) -> impl Iterator<Item = Pair> + use<> {
        iproduct!(0..self.gbps.len(), 0..self.gbps.len()).filter(|(from, to)| from != to)
    }

    pub(crate) fn is_square(&self) -> bool {
        let size = self.gbps.len();
        self.latency_us.len() == size && self.gbps.iter().chain(&self.latency_us).all(|row| row.len() == size)
    }

    pub(crate) fn is_lagging(&self, from: usize, to: usize) -> bool {
        self.lagging.binary_search(&(from, to)).is_ok()
    }

    pub(crate) fn is_slow(&self, from: usize, to: usize) -> bool {
        self.slow.binary_search(&(from, to)).is_ok()
    }

    /// Of the latencies, and of the bandwidths.
    pub(crate) fn titles(&self) -> [String; 2] {
        let (name, [small, large]) = (
            contestant_name(&self.backend, &self.memory),
            [self.latency_bytes, self.bandwidth_bytes].map(format_size),
        );
        [
            format!("{name}: latency in us, half a round trip of size {small}"),
            format!("{name}: bandwidth in GB/s, one way, in messages of size {large}"),
        ]
    }
}

impl LinkTest {
    fn case(&self, contestant: Contestant, metric: Metric, pairs: Vec<Pair>) -> Case {
        let (pattern, bytes) = match metric {
            Metric::Latency => (Pattern::PingPong(pairs), self.latency_bytes),
            Metric::Bandwidth => (Pattern::Pairs(pairs), self.bandwidth_bytes),
        };
        // Every library takes this type.
        let (dtype, contestants) = (DType::F32, vec![contestant]);
        Case {
            pattern,
            count: bytes.div_ceil(dtype.size()),
            dtype,
            op: Op::Sum,
            in_place: false,
            contestants,
        }
    }

    /// Cases like all that will be measured.
    pub(crate) fn examples(&self) -> impl Iterator<Item = Case> {
        iproduct!(&self.contestants, [Metric::Latency, Metric::Bandwidth])
            .map(|(&contestant, metric)| self.case(contestant, metric, vec![(0, 1)]))
    }

    pub(crate) fn run(&self, bench: &mut Bench) -> Result<()> {
        for &contestant in &self.contestants {
            let mut matrix = LinkMatrix {
                backend: contestant.backend.to_string(),
                memory: contestant.memory.to_string(),
                latency_bytes: self.latency_bytes.next_multiple_of(4),
                bandwidth_bytes: self.bandwidth_bytes.next_multiple_of(4),
                ..LinkMatrix::default()
            };
            let ranks = bench.stopwatch.comm.size();
            (matrix.latency_us, matrix.gbps) =
                (vec![vec![None; ranks]; ranks], vec![vec![None; ranks]; ranks]);
            let outcome = self.fill(bench, contestant, &mut matrix);
            let (hosts, names) = (bench.stopwatch.comm.hosts(), &bench.host_names);
            for (metric, cells, pairs) in [
                (Metric::Bandwidth, &matrix.gbps, &mut matrix.slow),
                (Metric::Latency, &matrix.latency_us, &mut matrix.lagging),
            ] {
                *pairs = metric.outliers(cells, &hosts);
                matrix.findings.extend(metric.explain(cells, &hosts, pairs, names));
            }
            matrix.findings.extend(match (&outcome, &matrix.findings[..]) {
                (Err(_), _) => Some("Not all pairs were measured.".into()),
                (_, []) => Some("No link stands out.".into()),
                _ => None,
            });
            outcome.and(bench.tell(|report| report.links(&matrix)))?;
        }
        Ok(())
    }

    fn fill(&self, bench: &mut Bench, contestant: Contestant, matrix: &mut LinkMatrix) -> Result<()> {
        let hosts = bench.stopwatch.comm.hosts();
        let rounds = rounds::all_pairs(&hosts);
        // Keeps a pair's best figure.
        let measure =
            |bench: &mut Bench, matrix: &mut LinkMatrix, metric: Metric, pairs: Vec<Pair>| -> Result<()> {
                let case = self.case(contestant, metric, pairs.clone());
                let by_rank = &bench.measure(&case)?[0].by_rank;
                for (from, to) in pairs {
                    let seconds = by_rank[from].median.max(by_rank[to].median);
                    if metric == Metric::Bandwidth {
                        let best =
                            matrix.gbps[from][to].unwrap_or(0.0).max(case.bytes() as f64 / seconds / 1e9);
                        matrix.gbps[from][to] = Some(best);
                    } else {
                        let best = matrix.latency_us[from][to].unwrap_or(f64::MAX).min(seconds * 1e6);
                        (matrix.latency_us[from][to], matrix.latency_us[to][from]) = (Some(best), Some(best));
                    }
                }
                Ok(())
            };
        for (done, round) in rounds.iter().enumerate() {
            bench.progress(&format!("links of {contestant}"), done, rounds.len());
            measure(bench, matrix, Metric::Latency, round.clone())?;
            measure(bench, matrix, Metric::Bandwidth, round.clone())?;
            measure(bench, matrix, Metric::Bandwidth, round.iter().map(|&(from, to)| (to, from)).collect())?;
        }
        for (_, metric) in iproduct!(0..RETRIES, [Metric::Latency, Metric::Bandwidth]) {
            let mut suspects = metric
                .outliers(if metric == Metric::Latency { &matrix.latency_us } else { &matrix.gbps }, &hosts);
            suspects.retain(|(from, to)| metric == Metric::Bandwidth || from < to);
            let rounds = rounds::pack(suspects, &hosts);
            for (done, round) in rounds.iter().enumerate() {
                bench.progress(&format!("suspect links of {contestant}"), done, rounds.len());
                measure(bench, matrix, metric, round.clone())?;
            }
        }
        Ok(())
    }
}
