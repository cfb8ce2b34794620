//! Predicts the time of a schedule on a network.
//!
//! Every link serves its transfers one after another. A chunk moves in segments, so the next hop
//! starts when the first segment is there and ends no sooner than a segment after the last. Between
//! nodes that are not neighbours it takes a shortest path. Adding takes no time.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use crate::cost::{late_segment, network_segment};
use crate::topology::{Link, Shape, Wiring};
use crate::{Algorithm, Collective, Error, Recipe, Schedule, Slot, Topology, Transfer};

/// The most ranks in a simulation.
pub const MAX_RANKS: usize = 4096;
/// The most times that chunks cross a link of a topology other than a hub.
const MAX_HOPS: usize = 1 << 28;

/// Between ranks of one node: seconds a hop, and bytes a second into each rank.
const LOCAL_LATENCY: f64 = 1e-6;
const LOCAL_BANDWIDTH: f64 = 10e9;

/// A network, and how ranks sit on it.
#[derive(Debug, Clone)]
pub struct Network {
    /// The nodes and links.
    pub topology: Topology,
    /// Consecutive ranks share a node.
    pub ranks_per_node: usize,
    /// Seconds a hop.
    pub latency: f64,
    /// Bytes a second, in each direction of a link.
    pub bandwidth: f64,
}

/// When the first and the last segment of a chunk are somewhere.
#[derive(Clone, Copy, Default)]
struct Arrival {
    first: f64,
    last: f64,
}

/// Single precision, because there may be 16 million of them.
#[derive(Clone, Copy, Default)]
struct SlotTimes {
    /// Before and after the step that last wrote it.
    times: [[f32; 2]; 2],
    written_before_step: u32,
}

struct Simulation<'a> {
    network: &'a Network,
    block_bytes: f64,
    segment: f64,
    /// By rank, then output or scratch, then index.
    slots: Vec<[Vec<SlotTimes>; 2]>,
    /// When each node's ports to a hub, and each rank's local port, are free.
    ports: Vec<[f64; 3]>,
    /// When each link and switch of any other topology is.
    busy: FxHashMap<usize, f64>,
    /// For each destination that has been needed, every node's link towards it.
    routes: Vec<Vec<u32>>,
    unreachable: Option<(usize, usize)>,
    hops: usize,
    /// Whether all chunks flow side by side, so that a transfer waits only for the first segments of all.
    streams: bool,
    end: f64,
}

impl Network {
    /// The number of ranks.
    pub fn ranks(&self) -> usize {
        self.topology.nodes().saturating_mul(self.ranks_per_node)
    }

    /// How long a built-in algorithm takes, for blocks of this many bytes.
    pub fn time_recipe(
        &self,
        recipe: &Recipe,
        collective: Collective,
        block_bytes: usize,
    ) -> Result<Times, Error> {
        let mut halves = Halves::new(self, collective, block_bytes)?;
        if recipe.algorithm.expects_late_ranks() {
            halves.arrival = recipe.generate_part(collective, 0)?.late.map_or(0, |late| late.step);
            halves.late.streams = recipe.algorithm == Algorithm::TwoHop;
        }
        recipe.stream(collective, |step, chunks, transfer| halves.transfer(step, chunks, transfer))?;
        halves.finish()
    }

    /// How long a verified schedule takes, for blocks of this many bytes.
    pub fn time_schedule(
        &self,
        schedule: &crate::Verified<Schedule>,
        block_bytes: usize,
    ) -> Result<Times, Error> {
        let mut halves = Halves::new(self, schedule.collective, block_bytes)?;
        halves.arrival = schedule.late.as_ref().map_or(0, |late| late.step);
        schedule.visit(|step, chunks, transfer| halves.transfer(step, chunks, transfer));
        halves.finish()
    }
}

/// The seconds that a schedule takes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Times {
    /// For what the early ranks can do on their own. It is 0 if the schedule has no arrival.
    pub early: f64,
    /// For the rest.
    pub late: f64,
}

impl Times {
    /// From the last rank's arrival to the end, if that comes `delay` after the others'.
    pub fn after_arrival(self, delay: f64) -> f64 {
        (self.early - delay).max(0.0) + self.late
    }

    /// The least delay from which it is no slower than `ordinary`, if there is one.
    pub fn break_even(self, ordinary: Self) -> Option<f64> {
        (self.late < ordinary.late).then(|| (self.after_arrival(0.0) - ordinary.late).max(0.0))
    }
}

/// As in a real call, the late half begins when the early one has ended.
struct Halves<'a> {
    early: Simulation<'a>,
    late: Simulation<'a>,
    arrival: usize,
}

impl<'a> Halves<'a> {
    fn new(network: &'a Network, collective: Collective, block_bytes: usize) -> Result<Self, Error> {
        let half = || Simulation::new(network, collective, block_bytes);
        Ok(Self { early: half()?, late: half()?, arrival: 0 })
    }

    fn transfer(&mut self, step: usize, chunks: usize, transfer: Transfer) {
        if step < self.arrival { &mut self.early } else { &mut self.late }.transfer(step, chunks, transfer);
    }

    fn finish(self) -> Result<Times, Error> {
        Ok(Times { early: self.early.finish()?, late: self.late.finish()? })
    }
}

/// Sends a chunk through a port that is busy until `free`.
fn serve(free: &mut f64, ready: Arrival, [bytes, segment]: [f64; 2], bandwidth: f64) -> Arrival {
    let start = ready.first.max(*free);
    *free = (start + bytes / bandwidth).max(ready.last + segment / bandwidth);
    Arrival { first: start + segment / bandwidth, last: *free }
}

impl Arrival {
    fn after(self, latency: f64) -> Self {
        Self { first: self.first + latency, last: self.last + latency }
    }

    fn max(self, other: Self) -> Self {
        Self { first: self.first.max(other.first), last: self.last.max(other.last) }
    }
}

impl<'a> Simulation<'a> {
    fn new(network: &'a Network, collective: Collective, block_bytes: usize) -> Result<Self, Error> {
        let (ranks, nodes) = (network.ranks(), network.topology.nodes());
        Error::check_range("ranks in a simulation", ranks, MAX_RANKS)?;
        if collective.ranks() != ranks {
            return Err(Error::Invalid(format!(
                "the schedule is for {collective}, but the network has {ranks}"
            )));
        }
        let buffer_bytes =
            block_bytes.saturating_mul(if collective.kind().has_block_per_rank() { ranks } else { 1 });
        Ok(Self {
            network,
            block_bytes: block_bytes as f64,
            segment: network_segment(buffer_bytes, nodes) as f64,
            slots: vec![Default::default(); ranks],
            ports: vec![[0.0; 3]; ranks],
            busy: FxHashMap::default(),
            unreachable: None,
            routes: vec![Vec::new(); nodes],
            hops: 0,
            streams: false,
            end: 0.0,
        })
    }

    fn finish(self) -> Result<f64, Error> {
        if let Some((from, to)) = self.unreachable {
            return Err(Error::Invalid(format!(
                "the topology is disconnected: there is no way from node {from} to node {to}"
            )));
        }
        if self.hops > MAX_HOPS {
            let topology = &self.network.topology;
            return Err(Error::Invalid(format!(
                "on {topology} its chunks take more than the limit of {MAX_HOPS} hops"
            )));
        }
        let (nodes, bytes) = (self.network.topology.nodes(), self.block_bytes);
        let segment = late_segment(bytes as usize / nodes, 1.0 / self.network.bandwidth);
        let first_segments = bytes.min(((nodes - 1) * segment) as f64);
        Ok(self.end
            + if self.streams && nodes > 1 {
                first_segments / self.network.bandwidth + self.network.latency
            } else {
                0.0
            })
    }

    fn slot(&mut self, rank: u32, slot: Slot) -> &mut SlotTimes {
        let slots = &mut self.slots[rank as usize][usize::from(matches!(slot, Slot::Scratch(_)))];
        if slots.len() <= slot.index() {
            slots.resize(slot.index() + 1, SlotTimes::default());
        }
        &mut slots[slot.index()]
    }

    fn transfer(&mut self, step: usize, chunks: usize, Transfer { from, src, to, dst, .. }: Transfer) {
        let is_input = matches!(src, Slot::Input(_));
        if is_input && from == to || self.hops > MAX_HOPS {
            return;
        }
        let mut arrival = Arrival::default();
        if !is_input && !self.streams {
            let SlotTimes { times, written_before_step } = *self.slot(from, src);
            let [first, last] = times[usize::from(written_before_step as usize <= step)].map(f64::from);
            arrival = Arrival { first, last };
        }
        if from != to {
            let bytes = self.block_bytes / chunks as f64;
            arrival = self.carry(from as usize, to as usize, arrival, [bytes, bytes.min(self.segment)]);
        }
        self.end = self.end.max(arrival.last);
        let slot = self.slot(to, dst);
        if slot.written_before_step as usize <= step {
            (slot.times[0], slot.written_before_step) = (slot.times[1], step as u32 + 1);
        }
        slot.times[1] =
            [slot.times[1][0].max(arrival.first as f32), slot.times[1][1].max(arrival.last as f32)];
    }

    fn carry(&mut self, from: usize, to: usize, mut ready: Arrival, sizes: [f64; 2]) -> Arrival {
        let Network { topology, ranks_per_node, latency, bandwidth } = self.network;
        let (mut node, goal) = (from / ranks_per_node, to / ranks_per_node);
        if node == goal {
            return serve(&mut self.ports[to][2], ready, sizes, LOCAL_BANDWIDTH).after(LOCAL_LATENCY);
        }
        while node != goal {
            node = match &topology.shape {
                Shape::Hub => {
                    let sent = serve(&mut self.ports[node][0], ready, sizes, *bandwidth);
                    return sent
                        .max(serve(&mut self.ports[goal][1], ready, sizes, *bandwidth))
                        .after(*latency);
                }
                Shape::Full => {
                    ready = serve(
                        self.busy.entry(node * MAX_RANKS + goal).or_default(),
                        ready,
                        sizes,
                        *bandwidth,
                    );
                    goal
                }
                Shape::Wired(wiring) => {
                    if self.routes[goal].is_empty() {
                        self.routes[goal] = routes_to(goal, wiring);
                    }
                    let link = self.routes[goal][node] as usize;
                    let Some(&Link { to, .. }) = wiring.links().get(link) else {
                        self.unreachable = Some((node, goal));
                        return ready;
                    };
                    let through = |resource| {
                        serve(
                            self.busy.entry(resource).or_default(),
                            ready,
                            sizes,
                            bandwidth * f64::from(wiring.width(resource)),
                        )
                    };
                    ready = wiring.resources_of(link).map(through).fold(ready, Arrival::max);
                    to as usize
                }
            };
            ready = ready.after(*latency);
            self.hops += 1;
        }
        ready
    }
}

fn routes_to(goal: usize, wiring: &Wiring) -> Vec<u32> {
    let mut routes = vec![u32::MAX; wiring.nodes()];
    let (mut frontier, mut lacking) = (VecDeque::from([goal]), wiring.nodes() - 1);
    while let Some(node) = frontier.pop_front().filter(|_| lacking > 0) {
        for &link in wiring.links_to(node) {
            let from = wiring.links()[link as usize].from as usize;
            if routes[from] == u32::MAX && from != goal {
                (routes[from], lacking) = (link, lacking - 1);
                frontier.push_back(from);
            }
        }
    }
    routes
}
