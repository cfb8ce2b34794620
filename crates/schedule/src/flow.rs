//! A schedule as a graph of values. Slots and their reuse are gone; only data dependencies remain.

use std::ops::Range;

pub(crate) type ValueId = u32;

/// About as many streams as a core fetches at once.
const MAX_CHAIN: usize = 8;

/// One chunk of one block, wherever it is and however much has been added to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Piece {
    /// The block's id; see [`Collective`](crate::Collective).
    pub block_id: u32,
    /// The chunk within the block.
    pub chunk: u32,
}

/// A value that one rank holds: an input (no operands), a copy (one) or a sum (more).
#[derive(Debug, Clone)]
pub(crate) struct Value {
    pub rank: u32,
    /// The step that makes it; 0 for an input.
    pub step: u32,
    pub piece: Piece,
    /// The number of ranks that are summed in it.
    pub contributions: u32,
    /// For an input, its block within the input buffer.
    pub input_block: Option<u32>,
    /// For a result of an early half, or an input of a late half that is on a shelf, its index there.
    pub kept: Option<u32>,
    /// For a result, its block within the output buffer.
    pub output_block: Option<u32>,
    pub operands: Range<u32>,
    /// Whether the operands are added one after another, instead of along the binary tree.
    pub chained: bool,
}

/// Values come after their operands.
#[derive(Debug, Clone, Default)]
pub(crate) struct Flow {
    pub values: Vec<Value>,
    pub operands: Vec<ValueId>,
}

impl Flow {
    /// For each value, whether any result depends on it.
    pub fn needed(&self) -> Vec<bool> {
        let mut needed: Vec<_> = self.values.iter().map(|value| value.output_block.is_some()).collect();
        for (id, value) in self.values.iter().enumerate().rev() {
            if needed[id] {
                self.operands(value).iter().for_each(|&operand| needed[operand as usize] = true);
            }
        }
        needed
    }

    /// Makes one chain of the sums of two on a rank, where each is read only by the next.
    pub fn join_chains(&mut self) {
        let mut readers = vec![0; self.values.len()];
        self.values
            .iter()
            .flat_map(|value| self.operands(value))
            .for_each(|&operand| readers[operand as usize] += 1);
        for id in 0..self.values.len() {
            let value = &self.values[id];
            let &[a, b] = self.operands(value) else { continue };
            let leads_here = |&[link, _]: &[ValueId; 2]| {
                let before = &self.values[link as usize];
                readers[link as usize] == 1
                    && before.rank == value.rank
                    && (before.chained || before.operands.len() == 2)
            };
            let Some([link, last]) = [[a, b], [b, a]].into_iter().find(leads_here) else { continue };
            let (start, before) = (self.operands.len() as u32, &self.values[link as usize].operands);
            if before.len() < MAX_CHAIN {
                self.operands.extend_from_within(before.start as usize..before.end as usize);
                self.operands.push(last);
                (self.values[id].operands, self.values[id].chained) =
                    (start..self.operands.len() as u32, true);
            }
        }
    }

    /// Adds a copy of a value on the same rank.
    pub fn push_copy(&mut self, id: ValueId) -> &mut Value {
        let start = self.operands.len() as u32;
        self.operands.push(id);
        let copy =
            Value { input_block: None, operands: start..start + 1, ..self.values[id as usize].clone() };
        self.values.push_mut(copy)
    }

    pub fn operands(&self, value: &Value) -> &[ValueId] {
        &self.operands[value.operands.start as usize..value.operands.end as usize]
    }
}
