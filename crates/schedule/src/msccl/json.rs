//! `*.msccl.json`: algorithms, topologies and collectives.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::topology::{Link, Switch};
use crate::{Collective, Error, Kind, Move, Part, Schedule, Topology, Verified, limits};

#[derive(Serialize, Deserialize)]
#[serde(tag = "msccl_type", rename = "algorithm")]
struct Algorithm {
    name: String,
    instance: Instance,
    #[serde(skip_deserializing)]
    input_map: BTreeMap<usize, BTreeSet<usize>>,
    #[serde(skip_deserializing)]
    output_map: BTreeMap<usize, BTreeSet<usize>>,
    steps: Vec<Step>,
    collective: FileCollective,
    topology: FileTopology,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "msccl_type", rename = "instance")]
struct Instance {
    steps: usize,
    extra_rounds: usize,
    chunks: usize,
    pipeline: Option<usize>,
    extra_memory: Option<usize>,
    #[serde(default)]
    allow_exchange: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "msccl_type", rename = "step")]
struct Step {
    rounds: usize,
    /// Item, sender and receiver.
    sends: Vec<[u32; 3]>,
    /// Tutti's addition, because in msccl a receiver always adds: the items and receivers that drop their old value.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    replaces: BTreeSet<[u32; 2]>,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "msccl_type", rename = "collective")]
struct FileCollective {
    name: String,
    nodes: usize,
    chunks: Vec<Chunk>,
    #[serde(default)]
    triggers: BTreeMap<String, BTreeMap<String, usize>>,
    #[serde(skip_deserializing)]
    runtime_name: String,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "msccl_type", rename = "chunk")]
struct Chunk {
    pre: Vec<usize>,
    post: Vec<usize>,
    addr: usize,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "msccl_type", rename = "topology")]
struct FileTopology {
    name: String,
    /// Senders, receivers, width and name.
    switches: Vec<(Vec<u32>, Vec<u32>, u32, String)>,
    /// By receiver, then by sender.
    links: Vec<Vec<u32>>,
}

/// An object of the wanted type, alone or as a field of an algorithm.
fn read<T: DeserializeOwned>(
    text: &str,
    wanted: &str,
    of_algorithm: impl FnOnce(Algorithm) -> T,
) -> Result<T, Error> {
    #[derive(Deserialize)]
    struct Typed {
        msccl_type: String,
    }
    let malformed = |error| Error::Invalid(format!("not an msccl {wanted}: {error}"));
    match serde_json::from_str::<Typed>(text).map_err(malformed)?.msccl_type.to_ascii_lowercase() {
        found if found == wanted => serde_json::from_str(text).map_err(malformed),
        found if found == "algorithm" => serde_json::from_str(text).map(of_algorithm).map_err(malformed),
        found => Err(Error::Invalid(format!("it holds an msccl {found:?}, not the {wanted} that is needed"))),
    }
}

impl FileTopology {
    fn new(topology: &Topology) -> Result<Self, Error> {
        let (wiring, nodes) = (topology.wiring()?, topology.nodes());
        Error::check_range("pairs of ranks in msccl's JSON", nodes * nodes, 2 * limits::LINKS)?;
        let mut links = vec![vec![0; nodes]; nodes];
        wiring.links().iter().for_each(|link| links[link.to as usize][link.from as usize] = link.width);
        let switches = wiring
            .switches()
            .iter()
            .cloned()
            .zip(0..)
            .map(|(Switch { from, to, width }, index)| (from, to, width, format!("switch_{index}")));
        Ok(Self { name: topology.to_string(), switches: switches.collect(), links })
    }

    fn build(self) -> Result<Topology, Error> {
        let nodes = self.links.len();
        if let Some(row) = self.links.iter().position(|row| row.len() != nodes) {
            return Err(Error::Invalid(format!(
                "row {row} of the links has {} entries, not {nodes}",
                self.links[row].len()
            )));
        }
        let links = self.links.iter().enumerate().flat_map(|(to, row)| {
            row.iter().enumerate().map(move |(from, &width)| Link::new(from, to, width))
        });
        let switches = self.switches.into_iter().map(|(from, to, width, _)| Switch { from, to, width });
        Topology::new(self.name, nodes, links.filter(|link| link.width > 0).collect(), switches.collect())
    }
}

impl FileCollective {
    fn new(collective: Collective) -> Self {
        let chunks = collective.parts().into_iter().map(|Part { block, from, to }| Chunk {
            pre: from,
            post: to,
            addr: block,
        });
        let is_known = matches!(
            collective.kind(),
            Kind::Allreduce | Kind::Allgather | Kind::Alltoall | Kind::ReduceScatter
        );
        Self {
            name: collective.msccl_name(),
            nodes: collective.ranks(),
            chunks: chunks.collect(),
            triggers: BTreeMap::new(),
            runtime_name: if is_known { collective.kind() } else { Kind::Custom }.to_string(),
        }
    }

    fn build(self) -> Result<Collective, Error> {
        Collective::custom(
            self.nodes,
            self.chunks
                .into_iter()
                .map(|Chunk { pre, post, addr }| Part { block: addr, from: pre, to: post })
                .collect(),
        )
    }
}

impl Topology {
    pub(crate) fn from_msccl_json(text: &str) -> Result<Self, Error> {
        read(text, "topology", |algorithm| algorithm.topology)?.build()
    }
}

impl Collective {
    pub(crate) fn from_msccl_json(text: &str) -> Result<Self, Error> {
        let file = read(text, "collective", |algorithm| algorithm.collective)?;
        if file.triggers.values().any(|triggers| !triggers.is_empty()) {
            return Err(Error::Invalid("the collective has triggers, which Tutti does not take".into()));
        }
        file.build()
    }

    /// Its name in msccl-tools, such as `Gather(n=8,root=0)`.
    pub fn msccl_name(self) -> String {
        let root = if self.kind().is_rooted() { format!(",root={}", self.root()) } else { String::new() };
        format!("{:?}(n={}{root})", self.kind(), self.ranks())
    }
}

/// A schedule on a topology, as msccl-tools keeps it.
#[derive(Debug, Clone)]
pub struct MscclAlgorithm {
    /// The schedule.
    pub schedule: Schedule,
    /// The topology.
    pub topology: Topology,
}

impl MscclAlgorithm {
    /// Reads an algorithm, and checks that its steps fit their rounds. The schedule is not yet verified.
    pub fn from_json(text: &str) -> Result<Self, Error> {
        let Algorithm { name, instance, steps, collective, topology, .. } =
            read(text, "algorithm", |algorithm| algorithm)?;
        let (collective, topology) = (collective.build()?, topology.build()?);
        Error::check_range("chunks", instance.chunks, limits::CHUNKS)?;
        collective.check_items(instance.chunks)?;
        let moves = |step: &Step| {
            step.sends
                .iter()
                .map(|&[item, from, to]| Move { item, from, to, keeps: !step.replaces.contains(&[item, to]) })
                .collect()
        };
        let schedule = Schedule {
            name,
            ..Schedule::from_moves(collective, instance.chunks, steps.iter().map(moves).collect())?
        };
        let needed =
            topology.wiring()?.rounds(&schedule).map_err(|error| Error::Faulty(error.to_string()))?;
        match needed.iter().zip(&steps).position(|(&needed, step)| needed > step.rounds) {
            Some(step) => Err(Error::Faulty(format!(
                "step {step} needs {} rounds on its topology, but has {}",
                needed[step], steps[step].rounds
            ))),
            None => Ok(Self { schedule, topology }),
        }
    }
}

impl Verified {
    /// The moves of each step. They say all of it if no rank needs two values of a chunk at a time.
    pub fn moves(&self) -> Vec<Vec<Move>> {
        let (flow, mut steps) = (&self.flow, vec![Vec::new(); self.steps.len()]);
        let needed = flow.needed();
        for (value, _) in flow.values.iter().zip(needed).filter(|&(_, needed)| needed) {
            let item = (self.collective.block_of(value.piece.block_id as usize) * self.chunks) as u32
                + value.piece.chunk;
            let senders = flow.operands(value).iter().map(|&operand| flow.values[operand as usize].rank);
            let keeps = senders.clone().any(|from| from == value.rank);
            steps[value.step as usize].extend(senders.filter(|&from| from != value.rank).map(|from| Move {
                item,
                from,
                to: value.rank,
                keeps,
            }));
        }
        steps.iter_mut().for_each(|moves| moves.sort_unstable());
        steps
    }

    /// Writes msccl's JSON, and says whether msccl-tools itself can use it. It cannot if a rank replaces
    /// its value of a chunk, and would then add instead.
    pub fn to_msccl_json(&self, topology: &Topology) -> Result<(String, bool), Error> {
        self.collective.check_items(self.chunks)?;
        let (collective, chunks, moves) = (FileCollective::new(self.collective), self.chunks, self.moves());
        let again = Schedule::from_moves(self.collective, chunks, moves.clone())
            .and_then(Schedule::verify)
            .map_err(|_| {
            Error::Invalid(
                "msccl's JSON cannot hold a schedule in which a rank keeps two sums of a chunk; its XML can"
                    .into(),
            )
        })?;
        let map = |side: fn(&Chunk) -> &[usize]| {
            let mut map = BTreeMap::<_, BTreeSet<_>>::new();
            for (chunk, &rank) in
                collective.chunks.iter().flat_map(|chunk| side(chunk).iter().map(move |rank| (chunk, rank)))
            {
                map.entry(rank).or_default().extend(chunk.addr * chunks..(chunk.addr + 1) * chunks);
            }
            map
        };
        let (input_map, output_map) = (map(|chunk| &chunk.pre), map(|chunk| &chunk.post));
        let mut held_since: FxHashMap<_, _> = input_map
            .iter()
            .flat_map(|(&rank, items)| items.iter().map(move |&item| ([item as u32, rank as u32], 0)))
            .collect();
        let mut steps = Vec::new();
        for ((number, moves), rounds) in (1..).zip(moves).zip(topology.wiring()?.rounds(&again)?) {
            let mut replaces = |sent: &Move| {
                *held_since.entry([sent.item, sent.to]).or_insert(number) < number && !sent.keeps
            };
            let replaces =
                moves.iter().filter(|sent| replaces(sent)).map(|sent| [sent.item, sent.to]).collect();
            let mut sends: Vec<_> = moves.iter().map(|sent| [sent.item, sent.from, sent.to]).collect();
            sends.sort_unstable();
            steps.push(Step { rounds: rounds.max(1), sends, replaces });
        }
        let (adds_only, extra_rounds) = (
            steps.iter().all(|step| step.replaces.is_empty()),
            steps.iter().map(|step| step.rounds - 1).sum(),
        );
        let instance = Instance {
            steps: steps.len(),
            extra_rounds,
            chunks,
            pipeline: None,
            extra_memory: None,
            allow_exchange: false,
        };
        let file = Algorithm {
            name: self.name.clone(),
            instance,
            input_map,
            output_map,
            steps,
            collective,
            topology: FileTopology::new(topology)?,
        };
        Ok((
            serde_json::to_string(&file).map_err(|error| Error::Invalid(error.to_string()))? + "\n",
            adds_only,
        ))
    }
}
