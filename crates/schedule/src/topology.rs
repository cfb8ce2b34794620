//! How nodes are connected.

use std::fmt;
use std::str::FromStr;

use crate::{Error, limits};

/// Nodes and the links between them. Each direction of a link is independent.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Topology {
    name: String,
    nodes: usize,
    pub(crate) shape: Shape,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Shape {
    /// Each node has one link to a switch.
    Hub,
    /// Each pair has a link of its own.
    Full,
    /// Each node's neighbours, with the width of the link in units of the plain bandwidth.
    Graph(Vec<Vec<(usize, u32)>>),
}

const NAMES: &str = "ring:N, line:N, star:N, hub:N, full:N, torus:AxB, hypercube:D, dgx1, amd4 or amd8";

impl Topology {
    /// The number of nodes.
    pub fn nodes(&self) -> usize {
        self.nodes
    }
}

fn graph(nodes: usize, links: impl Iterator<Item = (usize, usize, u32)>) -> Shape {
    let mut neighbours = vec![Vec::new(); nodes];
    for (a, b, width) in links.filter(|(a, b, _)| a != b) {
        if !neighbours[a].iter().any(|&(other, _)| other == b) {
            neighbours[a].push((b, width));
            neighbours[b].push((a, width));
        }
    }
    Shape::Graph(neighbours)
}

fn cycle(nodes: &[usize], width: u32) -> impl Iterator<Item = (usize, usize, u32)> {
    nodes.iter().zip(nodes.iter().cycle().skip(1)).map(move |(&a, &b)| (a, b, width))
}

impl FromStr for Topology {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_ascii_lowercase();
        let unknown = || format!("unknown topology {text:?}; choose from {NAMES}");
        let (family, sizes) = name.split_once(':').unwrap_or((&name, ""));
        let sizes = sizes.split('x').filter(|size| !size.is_empty()).map(|size| size.trim().parse::<usize>());
        let sizes = sizes.collect::<Result<Vec<_>, _>>().map_err(|_| unknown())?;
        let n = match (family, &sizes[..]) {
            ("ring" | "line" | "star" | "hub" | "full", &[n]) => n,
            ("torus", &[rows, columns]) => rows.saturating_mul(columns),
            ("hypercube", &[dimensions]) => 1 << dimensions.min(40),
            ("dgx1" | "amd8", []) => 8,
            ("amd4", []) => 4,
            _ => return Err(unknown()),
        };
        Error::check_range("nodes", n, limits::RANKS).map_err(|error| error.to_string())?;
        let nodes = 0..n;
        let shape = match family {
            "hub" => Shape::Hub,
            "full" => Shape::Full,
            "ring" => graph(n, nodes.map(|node| (node, (node + 1) % n, 1))),
            "line" => graph(n, nodes.skip(1).map(|node| (node, node - 1, 1))),
            "star" => graph(n, nodes.map(|node| (node, 0, 1))),
            "torus" => {
                let columns = sizes[1];
                let right = |node: usize| node - node % columns + (node + 1) % columns;
                graph(n, nodes.flat_map(|node| [(node, right(node), 1), (node, (node + columns) % n, 1)]))
            }
            "hypercube" => {
                graph(n, nodes.flat_map(|node| (0..sizes[0]).map(move |bit| (node, node ^ 1 << bit, 1))))
            }
            "dgx1" => {
                graph(n, cycle(&[0, 1, 3, 2, 6, 7, 5, 4], 2).chain(cycle(&[0, 2, 1, 5, 6, 4, 7, 3], 1)))
            }
            "amd4" => graph(n, cycle(&[0, 1, 3, 2], 1)),
            _ => {
                let width = |a, b| if [0, 2, 3, 5].contains(&a) == [0, 2, 3, 5].contains(&b) { 6 } else { 5 };
                graph(n, nodes.flat_map(|a| (0..a).map(move |b| (a, b, width(a, b)))))
            }
        };
        Ok(Self { name, nodes: n, shape })
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
