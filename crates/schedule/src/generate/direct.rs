//! Algorithms in which no rank passes on another's input.

use super::builder::{Builder, Link, input, output, scratch};
use crate::{Action, Collective, Kind};

/// A rank's own contribution opens a sum, and the others are added to it.
fn action(collective: Collective, link: &Link) -> Action {
    if collective.kind().combines() && link.from != link.to { Action::Add } else { Action::Copy }
}

/// Sends the block, if there is one, that the receiver's output needs from the sender's input.
fn deliver(collective: Collective, step: usize, link: &mut Link) {
    let src = if collective.input_blocks(link.from) > 1 { link.to } else { 0 };
    let dst = if collective.output_blocks(link.to) > 1 { link.from } else { 0 };
    let mut contributors = collective.contributors(link.to, dst);
    // They are consecutive ranks.
    if contributors.next().is_some_and(|first| (first..=first + contributors.len()).contains(&link.from)) {
        link.send(step, action(collective, link), input(src), output(dst));
    }
}

pub(super) fn one_shot(b: &mut Builder) {
    let (collective, root) = (b.collective, b.collective.root());
    let deliver = |link: &mut Link| deliver(collective, 0, link);
    match b.kind() {
        Kind::Sendrecv => b.shift(1, deliver),
        Kind::Broadcast | Kind::Scatter => (0..b.ranks()).for_each(|rank| b.link(root, rank, deliver)),
        Kind::Reduce | Kind::Gather => (0..b.ranks()).for_each(|rank| b.link(rank, root, deliver)),
        _ => (0..b.ranks()).for_each(|distance| b.shift(distance, deliver)),
    }
}

pub(super) fn pairwise(b: &mut Builder) {
    let collective = b.collective;
    for distance in 0..b.ranks() {
        b.shift(distance, |link| deliver(collective, distance.saturating_sub(1), link));
    }
}

pub(super) fn two_shot(b: &mut Builder) {
    let (collective, n, root) = (b.collective, b.ranks(), b.collective.root());
    b.chunks = n;
    let owned = |rank| if collective.output_blocks(rank) > 0 { output(rank) } else { scratch(rank) };
    let collect = |link: &mut Link| link.send(0, action(collective, link), input(link.to), owned(link.to));
    let hand_out = |link: &mut Link| link.send(1, Action::Copy, owned(link.from), output(link.from));

    for index in 0..n {
        match b.kind() {
            Kind::Broadcast => b.link(root, index, collect),
            _ => b.shift(index, collect),
        }
    }
    for distance in 1..n {
        match b.kind() {
            Kind::Reduce => b.link((root + distance) % n, root, hand_out),
            Kind::Broadcast => {
                let chunk = (root + distance) % n;
                b.link(root, root, |own| own.send(0, Action::Copy, input(chunk), output(chunk)));
                b.shift(distance, |link| {
                    if link.to != root {
                        hand_out(link);
                    }
                });
            }
            _ => b.shift(distance, hand_out),
        }
    }
}
