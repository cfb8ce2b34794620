//! Algorithms whose distances double with each step.

use std::ops::Range;

use super::builder::{Builder, Link, ceil_log2, held, input, output, scratch};
use crate::{Action, Kind};

/// Ranks as the corners of a hypercube. Where there are too many, the first corners each hold two
/// ranks: the second hands its data to the first at the start, and gets its result at the end.
#[derive(Clone, Copy)]
struct Cube {
    dimensions: usize,
    pairs: usize,
}

impl Cube {
    fn new(ranks: usize) -> Self {
        let dimensions = ranks.ilog2() as usize;
        Self { dimensions, pairs: ranks - (1 << dimensions) }
    }

    fn corners(self) -> usize {
        1 << self.dimensions
    }

    fn ranks_at(self, corners: Range<usize>) -> Range<usize> {
        corners.start + corners.start.min(self.pairs)..corners.end + corners.end.min(self.pairs)
    }

    fn leader(self, corner: usize) -> usize {
        self.ranks_at(corner..corner).start
    }

    fn first_swap_step(self) -> usize {
        usize::from(self.pairs > 0)
    }

    fn hand_in(self, b: &mut Builder, mut describe: impl FnMut(&mut Link)) {
        (0..self.pairs).for_each(|pair| b.link(2 * pair + 1, 2 * pair, &mut describe));
    }

    fn hand_out(self, b: &mut Builder, mut describe: impl FnMut(&mut Link)) {
        (0..self.pairs).for_each(|pair| b.link(2 * pair, 2 * pair + 1, &mut describe));
    }

    /// Describes the links along one dimension, given the sending and the receiving corner.
    fn swap(self, b: &mut Builder, dimension: usize, mut describe: impl FnMut(&mut Link, usize, usize)) {
        for from in 0..self.corners() {
            let to = from ^ (1 << dimension);
            b.link(self.leader(from), self.leader(to), |link| describe(link, from, to));
        }
    }
}

pub(super) fn allreduce(b: &mut Builder) {
    let cube = Cube::new(b.ranks());
    b.seed(1, |_, _| output(0));
    cube.hand_in(b, |link| link.send(0, Action::Add, input(0), output(0)));
    for dimension in 0..cube.dimensions {
        let step = cube.first_swap_step() + dimension;
        cube.swap(b, dimension, |link, _, _| {
            link.send(step, Action::Add, held(step, input(0), output(0)), output(0));
        });
    }
    cube.hand_out(b, |link| link.send(cube.dimensions + 1, Action::Overwrite, output(0), output(0)));
}

pub(super) fn allgather(b: &mut Builder) {
    let (n, cube) = (b.ranks(), Cube::new(b.ranks()));
    b.seed(1, |rank, _| output(rank));
    cube.hand_in(b, |link| link.send(0, Action::Copy, input(0), output(link.from)));
    for dimension in 0..cube.dimensions {
        let step = cube.first_swap_step() + dimension;
        cube.swap(b, dimension, |link, from, _| {
            let first = from >> dimension << dimension;
            for block in cube.ranks_at(first..first + (1 << dimension)) {
                link.send(step, Action::Copy, held(step, input(0), output(block)), output(block));
            }
        });
    }
    cube.hand_out(b, |link| {
        let to = link.to;
        for block in (0..n).filter(|&block| block != to) {
            link.send(cube.dimensions + 1, Action::Copy, output(block), output(block));
        }
    });
}

pub(super) fn scan(b: &mut Builder) {
    b.seed(1, |_, _| output(0));
    for step in 0..ceil_log2(b.ranks()) {
        b.shift(1 << step, |link| {
            if link.from < link.to {
                link.send(step, Action::Add, held(step, input(0), output(0)), output(0));
            }
        });
    }
}

/// Recursive halving, and for an allreduce the doubling that undoes it. Neighbours go first, so
/// on a power of two the sums have the order of the direct algorithms.
pub(super) fn halving(b: &mut Builder) {
    let cube = Cube::new(b.ranks());
    let scatters = b.kind() == Kind::ReduceScatter;
    let slots = if scatters { b.ranks() } else { cube.corners() };
    b.chunks = if scatters { 1 } else { slots };
    let working = |rank: usize, index: usize| match scatters {
        true if index == rank => output(0),
        true => scratch(index),
        false => output(index),
    };
    // The slots that a corner is still in charge of after it has halved along `dimension`.
    let share = |corner: usize, dimension: usize| {
        let stride = 2 << dimension;
        let owners = (corner % stride..cube.corners()).step_by(stride);
        owners
            .flat_map(move |owner| if scatters { cube.ranks_at(owner..owner + 1) } else { owner..owner + 1 })
    };
    let send = |link: &mut Link, step: usize, action: Action, index: usize| {
        link.send(step, action, held(step, input(index), working(link.from, index)), working(link.to, index));
    };

    b.seed(slots, working);
    cube.hand_in(b, |link| (0..slots).for_each(|index| send(link, 0, Action::Add, index)));
    let mut step = cube.first_swap_step();
    for dimension in 0..cube.dimensions {
        cube.swap(b, dimension, |link, _, to| {
            share(to, dimension).for_each(|index| send(link, step, Action::Add, index));
        });
        step += 1;
    }
    if scatters {
        return cube.hand_out(b, |link| send(link, step, Action::Overwrite, link.to));
    }
    for dimension in (0..cube.dimensions).rev() {
        cube.swap(b, dimension, |link, from, _| {
            share(from, dimension).for_each(|index| send(link, step, Action::Overwrite, index));
        });
        step += 1;
    }
    cube.hand_out(b, |link| (0..slots).for_each(|index| send(link, step, Action::Overwrite, index)));
}
