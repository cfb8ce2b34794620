//! Algorithms in which each rank sends only to the next.

use super::builder::{Builder, held, input, output, scratch};
use crate::{Action, Kind};

/// A reduce-scatter, an allgather, or the one after the other.
pub(super) fn ring(b: &mut Builder) {
    let (kind, n) = (b.kind(), b.ranks());
    let working = |rank: usize, index: usize| match kind {
        Kind::ReduceScatter if index == rank => output(0),
        Kind::ReduceScatter => scratch(index),
        _ => output(index),
    };
    if kind == Kind::Allreduce {
        b.chunks = n;
    }
    let (first_gather_step, arrival) = if kind.combines() {
        b.seed(n, working);
        for step in 0..n - 1 {
            b.shift(1, |link| {
                let index = (link.from + n - step - 1) % n;
                let src = held(step, input(index), working(link.from, index));
                link.send(step, Action::Add, src, working(link.to, index));
            });
        }
        (n - 1, Action::Overwrite)
    } else {
        b.seed(1, |rank, _| output(rank));
        (0, Action::Copy)
    };
    if kind != Kind::ReduceScatter {
        for hop in 0..n - 1 {
            let step = first_gather_step + hop;
            b.shift(1, |link| {
                let index = (link.from + n - hop) % n;
                link.send(step, arrival, held(step, input(0), output(index)), output(index));
            });
        }
    }
}

pub(super) fn scan(b: &mut Builder) {
    let chunks = b.chunks;
    b.seed(chunks, |_, chunk| output(chunk));
    for rank in 1..b.ranks() {
        b.link(rank - 1, rank, |link| {
            for chunk in 0..chunks {
                let step = rank - 1 + chunk;
                link.send(step, Action::Add, held(step, input(chunk), output(chunk)), output(chunk));
            }
        });
    }
}
