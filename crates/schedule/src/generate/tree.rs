//! Algorithms on trees. A *position* is a rank's distance after the root.

use super::builder::{Builder, ceil_log2, held, input, output, scratch};
use crate::{Action, Kind};

/// Reduces up a tree, broadcasts down it, or both, one chunk behind the other.
///
/// `edge` gives a position's parent and the level of the link to it, from 0 at the root to
/// `levels - 1`. Levels grow along every path from the root.
fn along_tree(b: &mut Builder, levels: usize, edge: impl Fn(usize) -> (usize, usize)) {
    let (collective, kind, n, chunks) = (b.collective, b.kind(), b.ranks(), b.chunks);
    let root = collective.root();
    let working =
        |rank, chunk| if collective.output_blocks(rank) > 0 { output(chunk) } else { scratch(chunk) };
    let (first_step_down, arrival) = if kind.combines() {
        b.seed(chunks, working);
        (levels, Action::Overwrite)
    } else {
        b.link(root, root, |own| (0..chunks).for_each(|c| own.send(0, Action::Copy, input(c), output(c))));
        (0, Action::Copy)
    };
    for position in 1..n {
        let (parent, level) = edge(position);
        let (child, parent) = ((root + position) % n, (root + parent) % n);
        let mut stream = |from, to, first_step: usize, action| {
            b.link(from, to, |link| {
                for chunk in 0..chunks {
                    let step = first_step + chunk;
                    link.send(
                        step,
                        action,
                        held(step, input(chunk), working(from, chunk)),
                        working(to, chunk),
                    );
                }
            });
        };
        if kind.combines() {
            stream(child, parent, levels - 1 - level, Action::Add);
        }
        if kind != Kind::Reduce {
            stream(parent, child, first_step_down + level, arrival);
        }
    }
}

pub(super) fn chain(b: &mut Builder) {
    along_tree(b, b.ranks() - 1, |position| (position - 1, position - 1));
}

pub(super) fn binary(b: &mut Builder) {
    let depth = |position: usize| (position + 1).ilog2() as usize;
    along_tree(b, depth(b.ranks() - 1), |position| ((position - 1) / 2, depth(position) - 1));
}

fn binomial_edge(levels: usize, position: usize) -> (usize, usize) {
    (position & (position - 1), levels - 1 - position.trailing_zeros() as usize)
}

pub(super) fn binomial(b: &mut Builder) {
    let levels = ceil_log2(b.ranks());
    along_tree(b, levels, |position| binomial_edge(levels, position));
}

/// Gather or scatter: each link carries the blocks of the subtree below it.
pub(super) fn binomial_blocks(b: &mut Builder) {
    let (n, root, levels) = (b.ranks(), b.collective.root(), ceil_log2(b.ranks()));
    let gathers = b.kind() == Kind::Gather;
    let at_root = |block| if gathers { output(block) } else { input(block) };
    let at_owner = if gathers { input(0) } else { output(0) };
    let place = |holder: usize, block: usize| match (block + n - holder) % n {
        _ if holder == root => at_root(block),
        0 => at_owner,
        distance => scratch(distance - 1),
    };
    let (src, dst) = if gathers { (at_owner, at_root(root)) } else { (at_root(root), at_owner) };
    b.link(root, root, |own| own.send(0, Action::Copy, src, dst));
    for position in 1..n {
        let (parent, level) = binomial_edge(levels, position);
        let (child, parent) = ((root + position) % n, (root + parent) % n);
        let (from, to, step) =
            if gathers { (child, parent, levels - 1 - level) } else { (parent, child, level) };
        b.link(from, to, |link| {
            for below in position..n.min(position + (1 << position.trailing_zeros())) {
                let block = (root + below) % n;
                link.send(step, Action::Copy, place(from, block), place(to, block));
            }
        });
    }
}
