//! Refutes ways of sharing the rounds among the steps. Even with all links to itself, a rank must get
//! its items as a flow through the steps. That is a kind of counting at which a SAT solver is slow.

use petgraph::algo::dinics;
use petgraph::graph::{DiGraph, NodeIndex};

use crate::problem::{Cargo, Network};

/// About how many edges all flows of one question may have.
const BUDGET: usize = 400_000;

/// Every way to share the rounds among the steps, unless they are too many to look at.
pub(super) fn sharings(network: &Network, steps: usize, rounds: usize) -> Option<Vec<Vec<usize>>> {
    let most = BUDGET / (network.ranks() * (network.wiring.links().len() + network.ranks()) * steps);
    let mut ways = vec![Vec::new()];
    for steps_left in (0..steps).rev() {
        let longer = |way: &Vec<usize>| {
            let (way, left) = (way.clone(), rounds - way.iter().sum::<usize>() - steps_left);
            (if steps_left == 0 { left } else { 1 }..=left).map(move |rounds| [&way[..], &[rounds]].concat())
        };
        ways = ways.iter().flat_map(longer).take(most + 1).collect();
        (ways.len() <= most).then_some(())?;
    }
    Some(ways)
}

/// A rank that cannot get all that it needs, if the steps have these rounds.
pub(super) fn starved_rank(
    network: &Network,
    cargo: &[Cargo],
    chunks: usize,
    rounds: &[usize],
) -> Option<u32> {
    let (ranks, mut links) = (network.ranks(), DiGraph::<(), usize>::new());
    let nodes: Vec<_> = (0..ranks * (rounds.len() + 1)).map(|_| links.add_node(())).collect();
    let at = |rank: u32, after: usize| -> NodeIndex { nodes[after * ranks + rank as usize] };
    for (step, rounds) in rounds.iter().enumerate() {
        (0..ranks as u32)
            .for_each(|rank| _ = links.add_edge(at(rank, step), at(rank, step + 1), cargo.len() * chunks));
        network.wiring.links().iter().for_each(|link| {
            _ = links.add_edge(at(link.from, step), at(link.to, step + 1), link.width as usize * rounds)
        });
    }
    (0..ranks as u32).find(|&rank| {
        let (mut graph, mut needed) = (links.clone(), 0);
        let source = graph.add_node(());
        for cargo in cargo.iter().filter(|cargo| cargo.to.contains(&rank) && !cargo.from.contains(&rank)) {
            let block = graph.add_node(());
            graph.add_edge(source, block, chunks);
            cargo.from.iter().for_each(|&from| _ = graph.add_edge(block, at(from, 0), chunks));
            needed += chunks;
        }
        needed > 0 && dinics(&graph, source, at(rank, rounds.len())).0 < needed
    })
}
