//! The topologies that have names.

use std::str::FromStr;

use super::{Join, Parts, Shape, Topology, Wiring};
use crate::{Error, limits};

const NAMES: &str = "ring:N, line:N, star:N, hub:N, full:N, torus:AxB, hypercube:D, dgx1, amd4 or amd8";

fn graph(nodes: usize, links: impl Iterator<Item = (usize, usize, u32)>) -> Result<Shape, Error> {
    let mut parts = Parts::default();
    links.for_each(|(a, b, width)| parts.link_both_ways(a, b, width));
    Wiring::new(nodes, parts.links, Vec::new()).map(Shape::Wired)
}

fn cycle(nodes: &[usize], width: u32) -> impl Iterator<Item = (usize, usize, u32)> {
    nodes.iter().zip(nodes.iter().cycle().skip(1)).map(move |(&a, &b)| (a, b, width))
}

impl FromStr for Topology {
    type Err = String;

    /// A name, or `KxNAME` for K copies on a switch.
    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.trim().to_ascii_lowercase();
        if let Some((copies, one)) = name.split_once(['x', '*'])
            && let Ok(copies) = copies.trim().parse()
            && !one.trim_start().starts_with(char::is_numeric)
        {
            return one
                .parse::<Self>()?
                .joined(Join { copies, width: 1, switched: true })
                .map_err(|error| error.to_string());
        }
        let unknown = || format!("unknown topology {text:?}; choose from {NAMES}, or copies such as 4xdgx1");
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
            "hub" => Ok(Shape::Hub),
            "full" => Ok(Shape::Full),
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
        Ok(Self { name, nodes: n, shape: shape.map_err(|error| error.to_string())? })
    }
}
