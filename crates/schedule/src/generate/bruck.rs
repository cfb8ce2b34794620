//! Bruck's algorithms: a logarithmic number of shifts, for any number of ranks.

use super::builder::{Builder, ceil_log2, held, input, output, scratch};
use crate::Action;

pub(super) fn allgather(b: &mut Builder) {
    let n = b.ranks();
    b.seed(1, |rank, _| output(rank));
    for step in 0..ceil_log2(n) {
        let distance = 1 << step;
        b.shift(distance, |link| {
            for behind in 0..distance.min(n - distance) {
                let block = (link.from + n - behind) % n;
                link.send(step, Action::Copy, held(step, input(0), output(block)), output(block));
            }
        });
    }
}

/// A block that must go `trip` ranks ahead moves once for each set bit of `trip`.
pub(super) fn alltoall(b: &mut Builder) {
    let n = b.ranks();
    b.shift(0, |own| own.send(0, Action::Copy, input(own.to), output(own.to)));
    for step in 0..ceil_log2(n) {
        let distance = 1 << step;
        b.shift(distance, |link| {
            for trip in (1..n).filter(|trip| trip & distance != 0) {
                let travelled = trip % distance;
                let src = if travelled == 0 { input((link.from + trip) % n) } else { scratch(trip) };
                if travelled + distance == trip {
                    link.send(step, Action::Copy, src, output((link.to + n - trip) % n));
                } else {
                    link.send(step, Action::Overwrite, src, scratch(trip));
                }
            }
        });
    }
}
