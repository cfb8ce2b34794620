//! The cost model: the time of a schedule is the sum, over its steps, of the busiest rank's work.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Action, Algorithm, Collective, Hosts, Kind, Recipe, Schedule, Transfer};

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
    /// The share by which bytes slow down when a rank has twice as many peers: flows that start and stop,
    /// or compete, use a link less well than one that is steady.
    pub congestion: f64,
    /// The bytes after which a rank passes on a chunk that is still arriving, if it does.
    pub segment: Option<usize>,
    /// Whether allreduce, reduce and reduce_scatter must make each sum in one place. Such algorithms all
    /// add in one order, and send no partial sums.
    pub direct_sums: bool,
}

impl Model {
    /// Ranks on one host that pass data through shared staging memory.
    pub const STAGED: Self = Self {
        per_step: 500e-9,
        per_message: 5e-9,
        per_byte: 0.1e-9,
        per_byte_added: 0.02e-9,
        multicast: true,
        congestion: 0.0,
        segment: None,
        direct_sums: true,
    };

    /// Ranks that read and write each other's buffers. A second step costs nothing here, because
    /// lowering fuses it with the first.
    pub const DIRECT: Self = Self { per_step: 100e-9, per_byte_added: 0.1e-9, ..Self::STAGED };

    /// Ranks with a link each: about 25 Gbit/s, over TCP.
    pub const NETWORK: Self = Self {
        per_step: 15e-6,
        per_message: 5e-6,
        per_byte: 0.3e-9,
        per_byte_added: 0.02e-9,
        multicast: false,
        congestion: 0.1,
        segment: Some(128 << 10),
        direct_sums: false,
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
    /// Volume sent or received over all steps, by the one rank for which it is most.
    pub busiest: f64,
    /// The most different peers that a rank sends to or receives from.
    pub fan: usize,
    /// The most chunks that a rank sends or receives in one step.
    pub widest: usize,
    /// Chunks in a block.
    pub chunks: usize,
}

/// One rank's work in one step, in chunks. Arrays are for sending, then receiving.
#[derive(Default)]
struct Load {
    rank: u32,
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
        let sample: std::collections::BTreeSet<_> =
            [0, 1, 2, n / 2, n - 1].map(|position| (root + position) % n).into();
        let parts: Vec<_> = sample
            .iter()
            .map(|&rank| algorithm.generate_part(collective, rank).ok())
            .collect::<Option<_>>()?;
        Some(Self::of_parts(
            &parts.iter().zip(sample.iter().map(|&rank| Some(rank as u32))).collect::<Vec<_>>(),
        ))
    }

    fn of_parts(parts: &[(&Schedule, Option<u32>)]) -> Self {
        let mut cost = Self { chunks: parts[0].0.chunks, ..Self::default() };
        let mut totals = FxHashMap::<u32, [usize; 2]>::default();
        let in_blocks = |chunks: usize| chunks as f64 / parts[0].0.chunks as f64;
        let mut latest = None;
        for step in 0..parts.iter().map(|(part, _)| part.steps.len()).max().unwrap_or(0) {
            let loads: Vec<_> = parts.iter().flat_map(|&(part, rank)| loads(part, step, rank)).collect();
            for load in &loads {
                let total = totals.entry(load.rank).or_default();
                *total = [0, 1].map(|side| total[side] + load.chunks[side]);
            }
            // A sample can miss the ranks that are busy in the middle of a pipeline.
            let sampled_idle = loads.is_empty() && parts[0].1.is_some();
            if !sampled_idle {
                latest = Some(loads);
            }
            let most = |work: fn(&Load) -> usize| latest.iter().flatten().map(work).max().unwrap_or(0);
            let messages = most(|load| load.peers[0].max(load.peers[1]));
            cost.steps += usize::from(messages > 0);
            cost.messages += messages;

            cost.widest = cost.widest.max(most(|load| load.chunks[0].max(load.chunks[1])));
            cost.moved += in_blocks(most(|load| load.chunks[0].max(load.chunks[1])));
            cost.moved_with_multicast += in_blocks(most(|load| load.distinct_sent.max(load.chunks[1])));
            cost.added += in_blocks(most(|load| load.added));
        }
        let mut peers = FxHashMap::<(u32, bool), FxHashSet<u32>>::default();
        for &(part, only) in parts {
            part.visit(|_, _, Transfer { from, to, .. }| {
                for (rank, peer, sends) in [(from, to, true), (to, from, false)] {
                    if from != to && only.is_none_or(|only| only == rank) {
                        peers.entry((rank, sends)).or_default().insert(peer);
                    }
                }
            });
        }
        cost.fan = peers.values().map(FxHashSet::len).max().unwrap_or(0);
        cost.busiest = in_blocks(totals.into_values().flatten().max().unwrap_or(0));
        cost
    }

    /// The predicted time in seconds, for blocks of this many bytes.
    pub fn seconds(&self, model: &Model, block_bytes: usize) -> f64 {
        let moved = if model.multicast { self.moved_with_multicast } else { self.moved };
        let by_steps = moved * block_bytes as f64;
        // With segments, steps overlap: the busiest link never rests, and each step delays the end by one segment.
        let overlapped = |segment: usize| {
            self.busiest * block_bytes as f64 + (self.steps.saturating_sub(1) * segment) as f64
        };
        let bytes = model.segment.map_or(by_steps, |segment| by_steps.min(overlapped(segment)));
        self.steps as f64 * model.per_step
            + self.messages as f64 * model.per_message
            + bytes * model.per_byte * (1.0 + model.congestion * (self.fan.max(1) as f64).log2())
            + block_bytes as f64 * self.added * model.per_byte_added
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
    loads
        .into_iter()
        .filter(move |&(rank, _)| only.is_none_or(|only| only == rank))
        .map(|(rank, load)| Load { rank, ..load })
}

/// The built-in algorithms of one collective with their costs.
#[derive(Debug, Clone)]
pub struct Candidates {
    kind: Kind,
    costs: Vec<(Algorithm, Cost)>,
    /// Set if the costs are those among hosts.
    hosts: Option<Arc<Hosts>>,
}

/// An algorithm with its predicted time.
#[derive(Debug, Clone)]
pub struct Prediction {
    /// The algorithm.
    pub recipe: Recipe,
    /// Its cost, among hosts if it has a hierarchy.
    pub cost: Cost,
    /// Its time.
    pub seconds: f64,
}

impl Candidates {
    /// Estimates every algorithm for the collective.
    pub fn new(collective: Collective) -> Self {
        let estimate = |algorithm| Some((algorithm, Cost::estimate(algorithm, collective)?));
        Self {
            kind: collective.kind(),
            costs: Algorithm::all_for(collective.kind())
                .filter(|algorithm| !algorithm.expects_late_ranks())
                .filter_map(estimate)
                .collect(),
            hosts: None,
        }
    }

    /// The same for ranks on these hosts, with a hierarchy wherever one helps.
    pub fn across(collective: Collective, hosts: &Arc<Hosts>) -> Self {
        match hosts.collective(collective).ok().filter(|_| Recipe::has_hierarchy(collective.kind(), hosts)) {
            Some(among_hosts) => Self { hosts: Some(hosts.clone()), ..Self::new(among_hosts) },
            None => Self::new(collective),
        }
    }

    /// Every allowed algorithm's prediction for blocks of this many bytes, simplest first.
    pub fn predict(&self, model: &Model, block_bytes: usize) -> impl Iterator<Item = Prediction> {
        /// Less is not worth a message for each rail.
        const SPREAD_FROM: usize = 64 << 10;
        let blocks = self
            .hosts
            .as_ref()
            .filter(|_| self.kind.has_block_per_rank())
            .map_or(1, |hosts| hosts.most_ranks());
        let restricted =
            model.direct_sums && matches!(self.kind, Kind::Allreduce | Kind::Reduce | Kind::ReduceScatter);
        let allowed = move |(algorithm, _): &&(Algorithm, Cost)| {
            !restricted || matches!(algorithm, Algorithm::OneShot | Algorithm::TwoShot)
        };
        self.costs.iter().filter(allowed).map(move |&(algorithm, cost)| {
            let across = |hosts| Recipe::across(algorithm, self.kind, hosts, block_bytes >= SPREAD_FROM);
            let seconds = cost.seconds(model, block_bytes.saturating_mul(blocks));
            Prediction { recipe: self.hosts.as_ref().map_or(algorithm.into(), across), cost, seconds }
        })
    }

    /// The algorithm that the model predicts to be fastest. A tie goes to the simpler one.
    pub fn fastest(&self, model: &Model, block_bytes: usize) -> Prediction {
        let fastest = self.predict(model, block_bytes).min_by(|a, b| a.seconds.total_cmp(&b.seconds));
        fastest.expect("every collective has a one-shot form, whose parts are within the limits")
    }
}

/// The chunks with which StragglAR ends soonest after the arrival. More of them shorten the last
/// rounds, in which the late rank's link is idle, and each costs a round.
pub fn stragglar_chunks(ranks: usize, model: &Model, bytes: usize) -> usize {
    let (early, idle_rounds) = ((ranks - 1).max(1), f64::from(ranks.next_power_of_two().ilog2()) - 1.0);
    let best =
        (idle_rounds.max(0.0) * bytes as f64 * model.per_byte / (model.per_step + model.per_message)).sqrt();
    ((best / early as f64).round() as usize).clamp(1, (1024 / early).max(1)) * early
}

/// The bytes of a message on a network, for a rank's largest buffer of `buffer_bytes`. Small ones
/// fill a pipeline of hosts sooner, and large ones take fewer system calls.
pub fn network_segment(buffer_bytes: usize, hosts: usize) -> usize {
    (buffer_bytes / (16 * hosts)).clamp(64 << 10, 1 << 20)
}

/// The same after late ranks have arrived. No link has time to spare then, so the time for the first
/// segment of every chunk is never made up. This size balances that against the messages' overhead.
pub fn late_segment(chunk_bytes: usize, seconds_per_byte: f64) -> usize {
    ((chunk_bytes as f64 * Model::NETWORK.per_step / seconds_per_byte).sqrt() as usize)
        .clamp(8 << 10, 1 << 20)
}

/// Whether an allreduce of so many bytes among so many hosts looks out for late ones. From this size on
/// their votes cost little. There cannot be many, because in two-hop each talks to all others.
pub fn watches_hosts(hosts: usize, bytes: usize) -> bool {
    (3..=32).contains(&hosts) && bytes >= hosts << 20
}
