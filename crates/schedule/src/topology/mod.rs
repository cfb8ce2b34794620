//! How nodes are connected. docs/topologies.md has the model and the files.

mod built_in;
mod nvidia_smi;
mod text;
mod wiring;

use std::fmt;

pub use wiring::{Link, Wiring};

use crate::{Error, limits};

/// Nodes, the links between them, and switches that limit what some links carry together. Each
/// direction of a link is independent, and its *width* is the chunks that it carries in a round.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Topology {
    name: String,
    nodes: usize,
    pub(crate) shape: Shape,
}

/// The first two are kept apart because their links grow with the square of the nodes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Shape {
    /// Each node has one link to a switch.
    Hub,
    /// Each pair has a link of its own.
    Full,
    Wired(Wiring),
}

/// A limit on the traffic from some nodes to others. It adds no links.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Switch {
    /// The senders, ascending.
    pub from: Vec<u32>,
    /// The receivers, ascending.
    pub to: Vec<u32>,
    /// Chunks in a round, over all those links.
    pub width: u32,
}

/// How copies of a topology are joined.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Join {
    /// The number of copies.
    pub copies: usize,
    /// The width of a link between nodes of different copies.
    pub width: u32,
    /// Whether that is also the limit on all that leaves a copy, and on all that enters it.
    pub switched: bool,
}

/// Links and switches that are being put together.
#[derive(Default)]
struct Parts {
    links: Vec<Link>,
    switches: Vec<Switch>,
}

impl Parts {
    fn link_both_ways(&mut self, a: usize, b: usize, width: u32) {
        self.links.extend([Link::new(a, b, width), Link::new(b, a, width)]);
    }

    /// Links each node of a port to those of all other ports, except where `is_linked` already.
    fn connect(
        &mut self,
        ports: &[Vec<u32>],
        width: u32,
        switched: bool,
        is_linked: impl Fn(u32, u32) -> bool,
    ) -> Result<(), Error> {
        let nodes: usize = ports.iter().map(Vec::len).sum();
        let pairs = nodes * nodes - ports.iter().map(|port| port.len() * port.len()).sum::<usize>();
        Error::check_range("links", (self.links.len() + pairs).max(1), limits::LINKS)?;
        for (index, port) in ports.iter().enumerate() {
            let others = || ports[..index].iter().chain(&ports[index + 1..]).flatten().copied();
            let to: Vec<_> = others().filter(|&other| !is_linked(port[0], other)).collect();
            let from = others().filter(|&other| !is_linked(other, port[0])).collect();
            self.links
                .extend(port.iter().flat_map(|&from| to.iter().map(move |&to| Link { from, to, width })));
            if switched {
                self.switches.extend([
                    Switch { from: port.clone(), to, width },
                    Switch { from, to: port.clone(), width },
                ]);
            }
        }
        Ok(())
    }
}

fn each_alone(nodes: impl IntoIterator<Item = usize>) -> Vec<Vec<u32>> {
    nodes.into_iter().map(|node| vec![node as u32]).collect()
}

impl Topology {
    /// A topology from its links and switches.
    pub fn new(
        name: impl Into<String>,
        nodes: usize,
        links: Vec<Link>,
        switches: Vec<Switch>,
    ) -> Result<Self, Error> {
        Ok(Self { name: name.into(), nodes, shape: Shape::Wired(Wiring::new(nodes, links, switches)?) })
    }

    /// Reads Tutti's topology file, msccl's JSON, or the output of `nvidia-smi topo -m`.
    pub fn from_text(name: &str, text: &str) -> Result<Self, Error> {
        match text.trim_start().starts_with('{') {
            true => Self::from_msccl_json(text),
            false => nvidia_smi::read(name, text).unwrap_or_else(|| text::read(name, text)),
        }
    }

    /// The number of nodes.
    pub fn nodes(&self) -> usize {
        self.nodes
    }

    /// The same under another name.
    #[must_use]
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Every link and switch, spelled out.
    pub fn wiring(&self) -> Result<Wiring, Error> {
        if let Shape::Wired(wiring) = &self.shape {
            return Ok(wiring.clone());
        }
        let mut parts = Parts::default();
        parts.connect(&each_alone(0..self.nodes), 1, self.shape == Shape::Hub, |_, _| false)?;
        Wiring::new(self.nodes, parts.links, parts.switches)
    }

    /// Several copies, joined by a network. Node i of copy c becomes node `c * nodes + i`.
    pub fn joined(&self, Join { copies, width, switched }: Join) -> Result<Self, Error> {
        Error::check_range("nodes", self.nodes.saturating_mul(copies), limits::RANKS)?;
        let (one, nodes, mut parts) = (self.wiring()?, self.nodes as u32, Parts::default());
        Error::check_range("links", (one.links().len() * copies).max(1), limits::LINKS)?;
        let ports: Vec<Vec<_>> =
            (0..copies as u32).map(|copy| (copy * nodes..(copy + 1) * nodes).collect()).collect();
        for port in &ports {
            let moved = |nodes: &[u32]| nodes.iter().map(|&node| port[0] + node).collect();
            parts.links.extend(one.links().iter().map(|link| Link {
                from: port[0] + link.from,
                to: port[0] + link.to,
                ..*link
            }));
            parts.switches.extend(one.switches().iter().map(|switch| Switch {
                from: moved(&switch.from),
                to: moved(&switch.to),
                ..*switch
            }));
        }
        parts.connect(&ports, width, switched, |_, _| false)?;
        Self::new(format!("{copies}x{self}"), self.nodes * copies, parts.links, parts.switches)
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
