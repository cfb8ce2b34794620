//! A collective on a topology, in the terms that the searches use.

use std::sync::{Arc, OnceLock};

use tutti_schedule::topology::Wiring;
use tutti_schedule::{Collective, Kind, Move, Part, Schedule, Topology, limits};

use crate::{Bounds, Error, Result};

/// Distances take memory that grows with the square of the ranks.
const MAX_RANKS: usize = 4096;

/// What a rank may keep of a chunk that is being summed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Model {
    /// One value. After a step it is the sum of any disjoint choice among the old value and what has arrived.
    Accumulator,
    /// All that has ever arrived, and it may send any disjoint sum of that.
    Scratch,
}

/// The links in one direction.
pub(crate) struct Network {
    pub wiring: Wiring,
    /// By sender, then by receiver.
    pub distances: Vec<Vec<u16>>,
}

impl Network {
    fn new(wiring: Wiring) -> Self {
        Self { distances: (0..wiring.nodes()).map(|node| wiring.distances_from(node)).collect(), wiring }
    }

    pub fn ranks(&self) -> usize {
        self.distances.len()
    }

    /// From the nearest of `from`.
    pub fn distance(&self, from: &[u32], to: u32) -> usize {
        from.iter().map(|&from| self.distances[from as usize][to as usize]).min().unwrap_or(u16::MAX).into()
    }

    /// The hops to the farthest rank that needs something.
    pub fn reach(&self, cargo: &Cargo) -> usize {
        cargo.to.iter().map(|&to| self.distance(&cargo.from, to)).max().unwrap_or(0)
    }
}

/// Something that must get from any of some ranks to all of some others.
#[derive(Clone)]
pub(crate) struct Cargo {
    /// Its block or, once blocks are cut into chunks, its item.
    pub id: u32,
    pub from: Arc<[u32]>,
    pub to: Arc<[u32]>,
}

impl Cargo {
    /// The ranks that need it and do not start with it.
    pub fn receivers(&self) -> impl Iterator<Item = u32> {
        self.to.iter().copied().filter(|rank| self.from.binary_search(rank).is_err())
    }

    pub fn cut(cargo: &[Self], chunks: usize) -> Vec<Self> {
        let chunks = chunks as u32;
        cargo
            .iter()
            .flat_map(|cargo| {
                (0..chunks).map(move |chunk| Self { id: cargo.id * chunks + chunk, ..cargo.clone() })
            })
            .collect()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    /// Nothing is summed.
    Spread,
    /// Each sum is for one rank. Such a schedule is the reverse of one that spreads from that rank.
    Mirror,
    /// The cargo is the parts of sums.
    Sums,
}

/// A collective on a topology.
pub struct Problem {
    pub(crate) name: String,
    pub(crate) collective: Collective,
    pub(crate) model: Model,
    pub(crate) form: Form,
    /// By block.
    pub(crate) cargo: Vec<Cargo>,
    forward: Arc<Network>,
    backward: Arc<OnceLock<Arc<Network>>>,
    bounds: OnceLock<Bounds>,
    halves: OnceLock<Box<[Problem; 2]>>,
}

impl Problem {
    /// It is an error if some data has no way to a rank that needs it.
    pub fn new(topology: &Topology, collective: Collective, model: Model) -> Result<Self> {
        let ranks = topology.nodes();
        if collective.ranks() != ranks {
            return Err(Error::Invalid(format!(
                "the collective is {collective}, but {topology} has {ranks}"
            )));
        }
        if ranks > MAX_RANKS {
            return Err(Error::Invalid(format!("synthesis takes at most {MAX_RANKS} ranks, not {ranks}")));
        }
        let (network, parts) = (Arc::new(Network::new(topology.wiring()?)), collective.parts());
        for Part { from, to, .. } in &parts {
            if let Some(to) =
                to.iter().find(|&&to| from.iter().all(|&from| network.distances[from][to] == u16::MAX))
            {
                return Err(Error::Invalid(format!(
                    "the topology is disconnected: there is no way from rank {} to rank {to}",
                    from[0]
                )));
            }
        }
        Ok(Self::of_parts(topology.to_string(), collective, parts, model, network, Arc::default()))
    }

    fn of_parts(
        name: String,
        collective: Collective,
        mut parts: Vec<Part>,
        model: Model,
        forward: Arc<Network>,
        backward: Arc<OnceLock<Arc<Network>>>,
    ) -> Self {
        parts.retain(|part| !part.to.is_empty());
        let blocks = || parts.chunk_by(|a, b| a.block == b.block);
        let is_for_one =
            |block: &[Part]| block.iter().all(|part| part.from.len() == 1 && part.to == block[0].to[..1]);
        let form = match blocks().all(|block| block.len() == 1) {
            true => Form::Spread,
            false if blocks().all(is_for_one) => Form::Mirror,
            false => Form::Sums,
        };
        let narrow = |ranks: &[usize]| ranks.iter().map(|&rank| rank as u32).collect();
        let as_it_is =
            |part: &Part| Cargo { id: part.block as u32, from: narrow(&part.from), to: narrow(&part.to) };
        let mirrored = |block: &[Part]| Cargo {
            id: block[0].block as u32,
            from: narrow(&block[0].to),
            to: block.iter().map(|part| part.from[0] as u32).collect(),
        };
        let mut cargo: Vec<_> = if form == Form::Mirror {
            blocks().map(mirrored).collect()
        } else {
            parts.iter().map(as_it_is).collect()
        };
        cargo.retain(|cargo| form == Form::Sums || cargo.receivers().next().is_some());
        Self {
            name,
            collective,
            model,
            form,
            cargo,
            forward,
            backward,
            bounds: OnceLock::new(),
            halves: OnceLock::new(),
        }
    }

    /// The collective.
    pub fn collective(&self) -> Collective {
        self.collective
    }

    /// Whether it has few enough ranks for the exact search to be the default, rather than the heuristics.
    pub fn suits_exact_search(&self) -> bool {
        self.collective.ranks() <= 32
    }

    /// Whether the [`Model`] makes a difference, which it does only where several ranks need a sum.
    pub fn depends_on_model(&self) -> bool {
        self.form == Form::Sums
    }

    /// What no schedule can beat, in either model.
    pub fn bounds(&self) -> &Bounds {
        self.bounds.get_or_init(|| Bounds::new(self))
    }

    pub(crate) fn is_allreduce(&self) -> bool {
        self.form == Form::Sums && matches!(self.collective.kind(), Kind::Allreduce | Kind::Barrier)
    }

    /// For an allreduce, the reduce_scatter and the allgather.
    pub(crate) fn halves(&self) -> Option<&[Self; 2]> {
        let half = |kind| {
            let collective =
                Collective::new(kind, self.collective.ranks()).expect("the ranks have been checked");
            Self::of_parts(
                self.name.clone(),
                collective,
                collective.parts(),
                self.model,
                self.forward.clone(),
                self.backward.clone(),
            )
        };
        let is_composed = self.is_allreduce() && self.collective.kind() == Kind::Allreduce;
        is_composed.then(|| {
            &**self.halves.get_or_init(|| Box::new([Kind::ReduceScatter, Kind::Allgather].map(half)))
        })
    }

    pub(crate) fn forward(&self) -> &Network {
        &self.forward
    }

    pub(crate) fn backward(&self) -> &Network {
        self.backward.get_or_init(|| match self.forward.wiring.reversed() {
            wiring if wiring == self.forward.wiring => self.forward.clone(),
            wiring => Arc::new(Network::new(wiring)),
        })
    }

    /// The one in which the cargo moves.
    pub(crate) fn network(&self) -> &Network {
        if self.form == Form::Mirror { self.backward() } else { self.forward() }
    }

    pub(crate) fn blocks(&self) -> impl Iterator<Item = &[Cargo]> {
        self.cargo.chunk_by(|a, b| a.id == b.id)
    }

    pub(crate) fn check_chunks(&self, chunks: usize) -> Result<()> {
        Error::check_range("chunks", chunks, limits::CHUNKS)?;
        self.collective.check_items(chunks)
    }

    /// The schedule for moves of the cargo's items.
    pub(crate) fn schedule(&self, chunks: usize, mut steps: Vec<Vec<Move>>) -> Result<Schedule> {
        if self.form == Form::Mirror {
            steps = mirror(steps, &Cargo::cut(&self.cargo, chunks));
        }
        steps.retain(|step| !step.is_empty());
        Schedule::from_moves(self.collective, chunks, steps)
    }
}

/// Turns the trees that spread these items, which are in ascending order, into trees that sum them.
pub(crate) fn mirror(mut steps: Vec<Vec<Move>>, items: &[Cargo]) -> Vec<Vec<Move>> {
    steps.reverse();
    let mut first_arrivals = rustc_hash::FxHashMap::default();
    for (step, moves) in steps.iter_mut().enumerate() {
        for sent in moves {
            let (item, from, to) = (sent.item, sent.to, sent.from);
            // A rank that only passes a sum on may have an input that does not belong in it.
            let contributes =
                items[items.partition_point(|cargo| cargo.id < item)].to.binary_search(&to).is_ok();
            *sent = Move {
                item,
                from,
                to,
                keeps: contributes || *first_arrivals.entry((item, to)).or_insert(step) < step,
            };
        }
    }
    steps
}
