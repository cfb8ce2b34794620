//! Schedules in which a rank holds one value of each chunk at a time, so that they need name no slots.

use rustc_hash::FxHashMap;

use crate::{Action, Collective, Error, Schedule, Slot, Step, Transfer};

/// A rank sends what it has of a chunk.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Move {
    /// Chunk c of the [block](crate::Part::block) b is `b * chunks + c`.
    pub item: u32,
    /// The receiver.
    pub to: u32,
    /// The sender.
    pub from: u32,
    /// Whether the receiver's old value, if it has one, is in the sum of all that arrives in this step.
    pub keeps: bool,
}

/// Finds the slots of a rank's items.
pub struct Slots {
    chunks: u32,
    /// By rank and block.
    inputs: FxHashMap<(u32, u32), u32>,
    outputs: FxHashMap<(u32, u32), u32>,
    scratch: Vec<u32>,
}

impl Slots {
    /// For blocks of so many chunks.
    pub fn new(collective: Collective, chunks: usize) -> Self {
        let index = |count: fn(Collective, usize) -> usize, id: fn(Collective, usize, usize) -> usize| {
            let blocks = (0..collective.ranks())
                .flat_map(|rank| (0..count(collective, rank)).map(move |index| (rank, index)));
            blocks
                .map(|(rank, index)| {
                    ((rank as u32, collective.block_of(id(collective, rank, index)) as u32), index as u32)
                })
                .collect()
        };
        Self {
            chunks: chunks as u32,
            inputs: index(Collective::input_blocks, Collective::input_block_id),
            outputs: index(Collective::output_blocks, Collective::output_block_id),
            scratch: vec![0; collective.ranks()],
        }
    }

    /// Where a rank starts with an item, if it does.
    pub fn input(&self, rank: u32, item: u32) -> Option<Slot> {
        Some(Slot::Input(self.inputs.get(&(rank, item / self.chunks))? * self.chunks + item % self.chunks))
    }

    /// Where a rank must end with an item, if it must.
    pub fn output(&self, rank: u32, item: u32) -> Option<Slot> {
        Some(Slot::Output(self.outputs.get(&(rank, item / self.chunks))? * self.chunks + item % self.chunks))
    }

    /// A scratch slot that the rank has not used.
    pub fn fresh(&mut self, rank: u32) -> Slot {
        self.scratch[rank as usize] += 1;
        Slot::Scratch(self.scratch[rank as usize] - 1)
    }

    /// The schedule with these steps. Outputs that `is_written` denies are copied from the inputs.
    pub fn finish(
        self,
        collective: Collective,
        mut steps: Vec<Step>,
        is_written: impl Fn(u32, u32) -> bool,
    ) -> Schedule {
        let mut own: Vec<_> = self.outputs.keys().filter(|site| self.inputs.contains_key(site)).collect();
        own.sort_unstable();
        let items = own.into_iter().flat_map(|&(rank, block)| {
            (0..self.chunks).map(move |chunk| (rank, block * self.chunks + chunk))
        });
        let copies = items.filter(|&(rank, item)| !is_written(rank, item)).filter_map(|(rank, item)| {
            Some(Transfer {
                action: Action::Copy,
                from: rank,
                src: self.input(rank, item)?,
                to: rank,
                dst: self.output(rank, item)?,
            })
        });
        steps.resize_with(steps.len().max(1), Step::default);
        steps[0].transfers.extend(copies);
        let (chunks, scratch) =
            (self.chunks as usize, self.scratch.iter().max().copied().unwrap_or(0) as usize);
        Schedule { name: "custom".into(), collective, chunks, scratch, steps, late: None }
    }
}

impl Schedule {
    /// The schedule of these steps of moves. It is not yet verified.
    pub fn from_moves(collective: Collective, chunks: usize, moves: Vec<Vec<Move>>) -> Result<Self, Error> {
        let (mut slots, mut steps) = (Slots::new(collective, chunks), Vec::new());
        let mut written = FxHashMap::<(u32, u32), Slot>::default();
        for (index, mut moves) in moves.into_iter().enumerate() {
            moves.sort_unstable();
            let source = |&Move { item, from, to, .. }: &Move| {
                let held = written.get(&(from, item)).copied().or_else(|| slots.input(from, item));
                held.filter(|_| (to as usize) < collective.ranks()).ok_or_else(|| {
                    Error::Faulty(format!("step {index}: rank {from} sends chunk {item} to rank {to}, but does not have it, or there is no such rank"))
                })
            };
            let mut sources = moves.iter().map(source).collect::<Result<Vec<_>, _>>()?.into_iter();
            let mut transfers = Vec::with_capacity(moves.len());
            for arrivals in moves.chunk_by(|a, b| (a.item, a.to) == (b.item, b.to)) {
                let Move { item, to, keeps, .. } = arrivals[0];
                let old = written.get(&(to, item)).copied();
                let dst = old.or_else(|| slots.output(to, item)).unwrap_or_else(|| slots.fresh(to));
                let mut action = match (old, slots.input(to, item)) {
                    (Some(_), _) => {
                        if keeps {
                            Action::Add
                        } else {
                            Action::Overwrite
                        }
                    }
                    (None, Some(src)) if keeps => {
                        transfers.push(Transfer { action: Action::Copy, from: to, src, to, dst });
                        Action::Add
                    }
                    _ => Action::Copy,
                };
                for (sent, src) in arrivals.iter().zip(&mut sources) {
                    transfers.push(Transfer {
                        action: std::mem::replace(&mut action, Action::Add),
                        from: sent.from,
                        src,
                        to,
                        dst,
                    });
                }
                written.insert((to, item), dst);
            }
            steps.push(Step { transfers });
        }
        Ok(slots.finish(collective, steps, |rank, item| written.contains_key(&(rank, item))))
    }
}
