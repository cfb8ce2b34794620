//! A schedule as a graph of values. Slots and their reuse are gone; only data dependencies remain.

use std::ops::Range;

pub(crate) type ValueId = u32;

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
    /// For an input of a late half that is on a shelf, its index there.
    pub kept: Option<u32>,
    /// For a result, its block within the output buffer.
    pub output_block: Option<u32>,
    pub operands: Range<u32>,
}

/// Values come after their operands.
#[derive(Debug, Clone, Default)]
pub(crate) struct Flow {
    pub values: Vec<Value>,
    pub operands: Vec<ValueId>,
}

impl Flow {
    pub fn operands(&self, value: &Value) -> &[ValueId] {
        &self.operands[value.operands.start as usize..value.operands.end as usize]
    }
}
