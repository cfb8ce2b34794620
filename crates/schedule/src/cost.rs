//! The cost model: the time of a schedule is the sum, over its steps, of the busiest rank's work.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Action, Algorithm, Collective, Schedule};

/// What communication costs on some kind of machine, in seconds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Model {
    /// The latency of a step.
    pub per_step: f64,
    /// The overhead of each peer that a rank talks to in a step.
    pub per_message: f64,
    /// Sending or receiving a byte.
    pub per_byte: f64,
    /// Adding a byte.
    pub per_byte_added: f64,
    /// Whether any number of ranks can read a chunk that was put out once.
    pub multicast: bool,
}

impl Model {
    /// Ranks on one host that pass data through shared staging memory.
    pub const STAGED: Self = Self {
        per_step: 500e-9,
        per_message: 5e-9,
        per_byte: 0.1e-9,
        per_byte_added: 0.02e-9,
        multicast: true,
    };

    /// Ranks that read and write each other's buffers. A second step costs nothing here, because
    /// lowering fuses it with the first.
    pub const DIRECT: Self = Self { per_step: 100e-9, per_byte_added: 0.1e-9, ..Self::STAGED };

    /// Ranks with a 100 Gbit/s link each.
    pub const NETWORK: Self = Self {
        per_step: 3e-6,
        per_message: 1e-6,
        per_byte: 0.08e-9,
        per_byte_added: 0.02e-9,
        multicast: false,
    };
}

/// The busiest rank's work, summed over the steps. Volumes are in blocks.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Cost {
    /// Steps in which data moves between ranks.
    pub steps: usize,
    /// Peers sent to or received from, whichever is more.
    pub messages: usize,
    /// Volume sent or received, whichever is more.
    pub moved: f64,
    /// The same, if a chunk that goes to several ranks counts once for its sender.
    pub moved_with_multicast: f64,
    /// Volume added.
    pub added: f64,
}

/// One rank's work in one step, in chunks. Arrays are for sending, then receiving.
#[derive(Default)]
struct Load {
    peers: [usize; 2],
    chunks: [usize; 2],
    distinct_sent: usize,
    added: usize,
}

impl Cost {
    /// The cost of a whole schedule.
    pub fn of(schedule: &Schedule) -> Self {
        Self::of_parts(&[(schedule, None)])
    }

    /// Estimates an algorithm's cost from the parts of a few ranks, so that it stays cheap for
    /// thousands. `None` if the algorithm has no form for the collective.
    pub fn estimate(algorithm: Algorithm, collective: Collective) -> Option<Self> {
        let (n, root) = (collective.ranks(), collective.root());
        let sample = [0, 1, 2, n / 2, n - 1].map(|position| (root + position) % n);
        let parts: Vec<_> = sample
            .iter()
            .map(|&rank| algorithm.generate_part(collective, rank).ok())
            .collect::<Option<_>>()?;
        Some(Self::of_parts(&parts.iter().zip(sample.map(|rank| Some(rank as u32))).collect::<Vec<_>>()))
    }

    fn of_parts(parts: &[(&Schedule, Option<u32>)]) -> Self {
        let mut cost = Self::default();
        let in_blocks = |chunks: usize| chunks as f64 / parts[0].0.chunks as f64;
        let mut latest = None;
        for step in 0..parts.iter().map(|(part, _)| part.steps.len()).max().unwrap_or(0) {
            let loads: Vec<_> = parts.iter().flat_map(|&(part, rank)| loads(part, step, rank)).collect();
            // A sample can miss the ranks that are busy in the middle of a pipeline.
            let sampled_idle = loads.is_empty() && parts[0].1.is_some();
            if !sampled_idle {
                latest = Some(loads);
            }
            let most = |work: fn(&Load) -> usize| latest.iter().flatten().map(work).max().unwrap_or(0);
            let messages = most(|load| load.peers[0].max(load.peers[1]));
            cost.steps += usize::from(messages > 0);
            cost.messages += messages;
            cost.moved += in_blocks(most(|load| load.chunks[0].max(load.chunks[1])));
            cost.moved_with_multicast += in_blocks(most(|load| load.distinct_sent.max(load.chunks[1])));
            cost.added += in_blocks(most(|load| load.added));
        }
        cost
    }

    /// The predicted time in seconds, for blocks of this many bytes.
    pub fn seconds(&self, model: &Model, block_bytes: usize) -> f64 {
        let moved = if model.multicast { self.moved_with_multicast } else { self.moved };
        self.steps as f64 * model.per_step
            + self.messages as f64 * model.per_message
            + block_bytes as f64 * (moved * model.per_byte + self.added * model.per_byte_added)
    }
}

/// The work in one step of each rank that has any, or of `only` that one.
fn loads(schedule: &Schedule, step: usize, only: Option<u32>) -> impl Iterator<Item = Load> {
    let mut loads = FxHashMap::<u32, Load>::default();
    let (mut links, mut sources) = (FxHashSet::default(), FxHashSet::default());
    let transfers = schedule.steps.get(step).into_iter().flat_map(|step| &step.transfers);
    for transfer in transfers.filter(|transfer| transfer.from != transfer.to) {
        let new_link = usize::from(links.insert((transfer.from, transfer.to)));
        let sender = loads.entry(transfer.from).or_default();
        sender.peers[0] += new_link;
        sender.chunks[0] += 1;
        sender.distinct_sent += usize::from(sources.insert((transfer.from, transfer.src)));
        let receiver = loads.entry(transfer.to).or_default();
        receiver.peers[1] += new_link;
        receiver.chunks[1] += 1;
        receiver.added += usize::from(transfer.action == Action::Add);
    }
    loads.into_iter().filter(move |&(rank, _)| only.is_none_or(|only| only == rank)).map(|(_, load)| load)
}

/// The built-in algorithms of one collective with their costs.
#[derive(Debug, Clone)]
pub struct Candidates(Vec<(Algorithm, Cost)>);

impl Candidates {
    /// Estimates every algorithm for the collective.
    pub fn new(collective: Collective) -> Self {
        let estimate = |algorithm| Some((algorithm, Cost::estimate(algorithm, collective)?));
        Self(Algorithm::all_for(collective.kind()).filter_map(estimate).collect())
    }

    /// The algorithm that the model predicts to be fastest. A tie goes to the simpler one.
    pub fn fastest(&self, model: &Model, block_bytes: usize) -> Algorithm {
        let times = self.0.iter().map(|(algorithm, cost)| (*algorithm, cost.seconds(model, block_bytes)));
        times.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(Algorithm::OneShot, |(algorithm, _)| algorithm)
    }
}
