//! The elements of MSCCL's XML.

use serde::{Deserialize, Serialize};

use crate::Slot;

#[derive(Serialize, Deserialize)]
#[serde(rename = "algo")]
pub(super) struct Program {
    #[serde(rename = "@name", default)]
    pub name: String,
    #[serde(rename = "@proto", default)]
    pub protocol: String,
    #[serde(rename = "@nchannels")]
    pub channels: usize,
    #[serde(rename = "@nchunksperloop")]
    pub chunks_per_loop: usize,
    #[serde(rename = "@ngpus")]
    pub ranks: usize,
    #[serde(rename = "@coll")]
    pub collective: String,
    #[serde(rename = "@inplace")]
    pub in_place: u8,
    #[serde(rename = "@outofplace", default)]
    pub out_of_place: u8,
    #[serde(rename = "@minBytes", default)]
    pub min_bytes: i64,
    #[serde(rename = "@maxBytes", default)]
    pub max_bytes: i64,
    #[serde(rename = "gpu", default)]
    pub gpus: Vec<Gpu>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Gpu {
    #[serde(rename = "@id")]
    pub id: usize,
    #[serde(rename = "@i_chunks")]
    pub input_chunks: usize,
    #[serde(rename = "@o_chunks")]
    pub output_chunks: usize,
    #[serde(rename = "@s_chunks")]
    pub scratch_chunks: usize,
    #[serde(rename = "tb", default)]
    pub blocks: Vec<Block>,
}

/// A thread block. A peer of -1 is none.
#[derive(Serialize, Deserialize)]
pub(super) struct Block {
    #[serde(rename = "@id")]
    pub id: usize,
    #[serde(rename = "@send")]
    pub sends_to: i32,
    #[serde(rename = "@recv")]
    pub receives_from: i32,
    #[serde(rename = "@chan")]
    pub channel: usize,
    #[serde(rename = "step", default)]
    pub ops: Vec<Op>,
}

#[derive(Serialize, Deserialize, Clone)]
pub(super) struct Op {
    #[serde(rename = "@s")]
    pub index: usize,
    #[serde(rename = "@type")]
    pub code: Code,
    #[serde(rename = "@srcbuf")]
    pub src_buffer: Buffer,
    #[serde(rename = "@srcoff")]
    pub src_offset: i32,
    #[serde(rename = "@dstbuf")]
    pub dst_buffer: Buffer,
    #[serde(rename = "@dstoff")]
    pub dst_offset: i32,
    #[serde(rename = "@cnt")]
    pub count: u8,
    /// The block and the step to wait for, or -1.
    #[serde(rename = "@depid")]
    pub awaited_block: i32,
    #[serde(rename = "@deps")]
    pub awaited_op: i32,
    #[serde(rename = "@hasdep")]
    pub publishes: u8,
}

/// Made of r for receive, r for reduce, c for copy and s for send.
#[derive(Serialize, Deserialize, Clone, Copy, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub(super) enum Code {
    S,
    R,
    Rcs,
    Rrc,
    Rrs,
    Rrcs,
    Cpy,
    Re,
    Nop,
}

impl Code {
    pub fn receives(self) -> bool {
        matches!(self, Self::R | Self::Rcs | Self::Rrc | Self::Rrs | Self::Rrcs)
    }

    pub fn reads_src(self) -> bool {
        !matches!(self, Self::R | Self::Rcs | Self::Nop)
    }

    pub fn stores(self) -> bool {
        !matches!(self, Self::S | Self::Rrs | Self::Nop)
    }

    pub fn sends(self) -> bool {
        matches!(self, Self::S | Self::Rcs | Self::Rrs | Self::Rrcs)
    }
}

#[derive(Serialize, Deserialize, Clone, Copy)]
#[serde(rename_all = "lowercase")]
pub(super) enum Buffer {
    I,
    O,
    S,
}

impl Buffer {
    pub fn of(slot: Slot) -> Self {
        match slot {
            Slot::Input(_) => Self::I,
            Slot::Output(_) => Self::O,
            Slot::Scratch(_) => Self::S,
        }
    }

    pub fn slot(self, index: u32) -> Slot {
        [Slot::Input, Slot::Output, Slot::Scratch][self as usize](index)
    }
}
