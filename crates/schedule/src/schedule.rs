//! The schedule type.

use std::fmt;
use std::str::FromStr;

use crate::{Collective, parse_name};

/// An algorithm for one collective, as steps of transfers between slots.
///
/// Every transfer reads the state from before its step. All that lands on one slot in one step is
/// summed at once: the operands are sorted by their lowest contributing rank and added along a
/// binary tree, `((a + b) + (c + d)) + e`. So the order of transfers within a step means nothing.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Schedule {
    /// A name for reports.
    pub name: String,
    /// What the schedule computes.
    pub collective: Collective,
    /// The number of chunks that each block is cut into.
    pub chunks: usize,
    /// The number of scratch slots on each rank.
    pub scratch: usize,
    /// The steps, in order.
    pub steps: Vec<Step>,
    /// The ranks that take no part in the first steps, if the schedule is made for some to be late.
    pub late: Option<Arrival>,
}

/// When late ranks join a schedule.
#[derive(Debug, Clone, PartialEq, Eq, Hash, serde::Deserialize)]
#[serde(deny_unknown_fields, expecting = "the late ranks and the step at which they arrive")]
pub struct Arrival {
    /// The late ranks.
    pub ranks: Vec<usize>,
    /// The first step in which they may send or receive.
    pub step: usize,
}

/// Transfers that can all happen at the same time.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Step {
    /// The transfers.
    pub transfers: Vec<Transfer>,
}

/// One chunk moving from a slot to a slot, on the same rank or another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Transfer {
    /// What happens at the destination.
    pub action: Action,
    /// The sending rank.
    pub from: u32,
    /// The slot that it reads.
    pub src: Slot,
    /// The receiving rank.
    pub to: u32,
    /// The slot that it writes.
    pub dst: Slot,
}

/// What a transfer does to its destination.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, strum::Display, strum::IntoStaticStr, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
pub enum Action {
    /// Fills an empty slot.
    Copy,
    /// Combines, by the call's operator, with what the slot holds or is given in the same step.
    Add,
    /// Replaces whatever the slot holds.
    Overwrite,
}

/// The place of one chunk on a rank. In a buffer, chunk `c` of block `b` has index `b * chunks + c`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Slot {
    /// A chunk of the read-only input.
    Input(u32),
    /// A chunk of the output, empty at the start.
    Output(u32),
    /// Room for any one chunk, empty at the start.
    Scratch(u32),
}

impl Slot {
    /// The index within the buffer.
    pub fn index(self) -> usize {
        let (Self::Input(index) | Self::Output(index) | Self::Scratch(index)) = self;
        index as usize
    }

    /// The buffer's name.
    pub fn buffer(self) -> &'static str {
        match self {
            Self::Input(_) => "input",
            Self::Output(_) => "output",
            Self::Scratch(_) => "scratch",
        }
    }
}

impl Schedule {
    /// Visits every transfer in order, with its step and the number of chunks in a block.
    pub(crate) fn visit(&self, mut visit: impl FnMut(usize, usize, Transfer)) {
        for (index, step) in self.steps.iter().enumerate() {
            step.transfers.iter().for_each(|&transfer| visit(index, self.chunks, transfer));
        }
    }
    /// The steps from the arrival on, if there is one.
    pub fn rounds_after_arrival(&self) -> Option<usize> {
        self.late.as_ref().map(|late| self.steps.len().saturating_sub(late.step))
    }

    /// The number of transfers in all steps.
    pub fn transfer_count(&self) -> usize {
        self.steps.iter().map(|step| step.transfers.len()).sum()
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.buffer(), self.index())
    }
}

impl FromStr for Slot {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (buffer, index) = text.trim().strip_suffix(']')?.split_once('[')?;
            let index = index.trim().parse().ok()?;
            [Self::Input(index), Self::Output(index), Self::Scratch(index)]
                .into_iter()
                .find(|slot| slot.buffer().eq_ignore_ascii_case(buffer.trim()))
        };
        parse().ok_or_else(|| format!("{text:?} is not a slot; write input[N], output[N] or scratch[N]"))
    }
}

impl FromStr for Action {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_name("action", text)
    }
}

impl fmt::Display for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { action, from, src, to, dst } = self;
        write!(f, "{action:<9} rank {from} {src} -> rank {to} {dst}")
    }
}
