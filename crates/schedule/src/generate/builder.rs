//! Collects a generator's transfers: all of them, or those of one rank.

use crate::{Action, Arrival, Collective, Error, Kind, Schedule, Slot, Step, Transfer, limits};

pub(super) fn input(index: usize) -> Slot {
    Slot::Input(index as u32)
}

pub(super) fn output(index: usize) -> Slot {
    Slot::Output(index as u32)
}

pub(super) fn scratch(index: usize) -> Slot {
    Slot::Scratch(index as u32)
}

/// Where a value is when `step` begins, if step 0 copies it from `input` to `working`.
pub(super) fn held(step: usize, input: Slot, working: Slot) -> Slot {
    if step == 0 { input } else { working }
}

/// The number of doublings that reach `n`.
pub(super) fn ceil_log2(n: usize) -> usize {
    n.next_power_of_two().ilog2() as usize
}

/// Takes each transfer with its step and the number of chunks in a block.
pub(super) type Sink<'s> = &'s mut dyn FnMut(usize, usize, Transfer);

pub(super) struct Builder<'s> {
    /// If set, transfers go here instead of being kept.
    pub sink: Option<Sink<'s>>,
    pub collective: Collective,
    pub chunks: usize,
    name: String,
    pub only: Option<usize>,
    /// The late ranks, ascending, and the step at which they arrive if the algorithm makes use of that.
    pub late: Vec<usize>,
    pub arrival: Option<usize>,
    scratch: usize,
    steps: Vec<Step>,
    transfers: usize,
}

/// The link from one rank to another.
pub(super) struct Link<'a, 's> {
    builder: &'a mut Builder<'s>,
    pub from: usize,
    pub to: usize,
}

impl Link<'_, '_> {
    pub fn send(&mut self, step: usize, action: Action, src: Slot, dst: Slot) {
        let builder = &mut *self.builder;
        let transfer = Transfer { action, from: self.from as u32, src, to: self.to as u32, dst };
        if let Some(sink) = &mut builder.sink {
            return sink(step, builder.chunks, transfer);
        }
        if builder.steps.len() <= step {
            builder.steps.resize_with(step + 1, Step::default);
        }
        for slot in [src, dst] {
            if let Slot::Scratch(index) = slot {
                builder.scratch = builder.scratch.max(index as usize + 1);
            }
        }

        builder.steps[step].transfers.push(transfer);
        builder.transfers += 1;
    }
}

impl Builder<'_> {
    pub fn new(name: String, collective: Collective, chunks: usize, only: Option<usize>) -> Self {
        Self {
            sink: None,
            collective,
            chunks,
            name,
            only,
            late: Vec::new(),
            arrival: None,
            scratch: 0,
            steps: Vec::new(),
            transfers: 0,
        }
    }

    pub fn ranks(&self) -> usize {
        self.collective.ranks()
    }

    pub fn kind(&self) -> Kind {
        self.collective.kind()
    }

    /// Numbers the ranks so that the one late rank is last, and the others stay in order.
    pub fn rank_at_position(&self) -> impl Fn(usize) -> usize + Copy + use<> {
        let (late, last) = (self.late[0], self.ranks() - 1);
        move |position| if position == last { late } else { position + usize::from(position >= late) }
    }

    fn is_full(&self) -> bool {
        self.transfers > limits::TRANSFERS
    }

    /// Describes the link from `from` to `to`, unless it is no part of what is being built.
    pub fn link(&mut self, from: usize, to: usize, describe: impl FnOnce(&mut Link)) {
        if !self.is_full() && self.only.is_none_or(|rank| rank == from || rank == to) {
            describe(&mut Link { builder: self, from, to });
        }
    }

    /// Describes the link from every rank to the one `distance` after it, in a ring. For one
    /// rank's part this takes constant time, which keeps all-pairs algorithms linear.
    pub fn shift(&mut self, distance: usize, mut describe: impl FnMut(&mut Link)) {
        let n = self.ranks();
        let mut link_from =
            |builder: &mut Self, from| builder.link(from, (from + distance) % n, &mut describe);
        match self.only {
            _ if self.is_full() => {}
            None => (0..n).for_each(|from| link_from(self, from)),
            Some(rank) => {
                let sender = (rank + n - distance % n) % n;
                link_from(self, rank.min(sender));
                if sender != rank {
                    link_from(self, rank.max(sender));
                }
            }
        }
    }

    /// In step 0 every rank copies its first `count` input slots to `working(rank, slot)`.
    /// Lowering makes such copies free.
    pub fn seed(&mut self, count: usize, working: impl Fn(usize, usize) -> Slot) {
        self.shift(0, |own| {
            (0..count).for_each(|index| own.send(0, Action::Copy, input(index), working(own.to, index)));
        });
    }

    pub fn finish(self) -> Result<Schedule, Error> {
        if self.is_full() {
            return Err(Error::Invalid(format!(
                "{} {} takes more than the limit of {} transfers",
                self.name,
                self.collective,
                limits::TRANSFERS
            )));
        }
        let Self { name, collective, chunks, scratch, steps, late, arrival, .. } = self;
        let late = arrival.filter(|_| !late.is_empty()).map(|step| Arrival { ranks: late, step });
        Ok(Schedule { name, collective, chunks, scratch, steps, late })
    }
}
