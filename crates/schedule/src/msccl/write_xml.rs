//! From a schedule to thread blocks.
//!
//! Every value gets a slot of its own, so an operation waits only for those that make its operands.
//! A thread block only sends, only receives, or only works locally, and has its operations in the
//! schedule's order. So the earliest operation that is left can always run, however little is buffered.

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::program::{Block, Buffer, Code, Gpu, Op, Program};
use crate::flow::Value;
use crate::{Error, Kind, Slot, Verified};

const CHANNELS: usize = 32;
const BLOCKS_IN_CHANNEL: usize = 32;
/// A dependency names its thread block in a signed byte.
const BLOCKS: usize = 128;

/// A runtime that loads MSCCL XML.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Runtime {
    /// microsoft/msccl.
    #[default]
    Microsoft,
    /// Azure/msccl-executor-nccl.
    Azure,
}

/// How to write MSCCL XML.
#[derive(Debug, Clone, Copy)]
pub struct XmlOptions {
    /// Whose spelling and limits hold.
    pub runtime: Runtime,
    /// Whether it serves the calls that are in place, instead of the others.
    pub in_place: bool,
    /// Each chunk is split into so many, which go over channels of their own.
    pub instances: usize,
}

impl Default for XmlOptions {
    fn default() -> Self {
        Self { runtime: Runtime::default(), in_place: false, instances: 1 }
    }
}

/// An operation of a rank: its thread block, and its index there.
type OpId = (usize, usize);

/// A slot, and the operation that fills it, unless it is an input.
#[derive(Clone, Copy)]
struct Held(Slot, Option<OpId>);

struct Writer<'a> {
    schedule: &'a Verified,
    options: XmlOptions,
    gpus: Vec<Gpu>,
    /// By sender, receiver and instance, the thread blocks at both ends that are being filled.
    open: FxHashMap<(u32, u32, u32), [usize; 2]>,
    /// By rank and slot, the operations that read an input.
    readers: FxHashMap<(u32, Slot), Vec<OpId>>,
}

fn past_limit(runtime: Runtime, limit: usize, what: &str) -> Error {
    Error::Invalid(format!(
        "the schedule needs more than the {limit} {what} that the {runtime} runtime allows"
    ))
}

impl Writer<'_> {
    /// The thread blocks of a connection, or of a rank's local work, with room for so many more operations.
    fn blocks(&mut self, (from, to): (u32, u32), value: &Value, room: usize) -> Result<[usize; 2], Error> {
        let (runtime, gpus) = (self.options.runtime, &mut self.gpus);
        let (key, most_ops) =
            ((from, to, value.piece.chunk % self.options.instances as u32), [256, 64][runtime as usize]);
        let ends = [from as usize, to as usize];
        if let Some(&blocks) = self.open.get(&key)
            && (0..2).all(|end| gpus[ends[end]].blocks[blocks[end]].ops.len() + room <= most_ops)
        {
            return Ok(blocks);
        }
        let is_free = |&channel: &usize| {
            let on_channel =
                |rank: usize| gpus[rank].blocks.iter().filter(move |block| block.channel == channel);
            ends.iter().all(|&rank| on_channel(rank).count() < BLOCKS_IN_CHANNEL)
                && on_channel(ends[0]).all(|block| block.sends_to != to as i32)
        };
        let channel = (0..CHANNELS).find(is_free).ok_or_else(|| past_limit(runtime, CHANNELS, "channels"))?;
        let mut add = |rank: usize, sends_to, receives_from| {
            let (id, blocks) = (gpus[rank].blocks.len(), &mut gpus[rank].blocks);
            blocks.push(Block { id, sends_to, receives_from, channel, ops: Vec::new() });
            if id < BLOCKS && room <= most_ops {
                Ok(id)
            } else {
                Err(past_limit(runtime, BLOCKS, "thread blocks on a GPU"))
            }
        };
        let blocks = if from == to {
            [add(ends[0], -1, -1)?; 2]
        } else {
            [add(ends[0], to as i32, -1)?, add(ends[1], -1, from as i32)?]
        };
        self.open.insert(key, blocks);
        Ok(blocks)
    }

    /// Appends an operation. All but the last of the `awaited` take a `nop` before it.
    fn push(
        &mut self,
        (rank, block): (u32, usize),
        code: Code,
        [src, dst]: [Slot; 2],
        awaited: &[Option<OpId>],
    ) -> OpId {
        let blocks = &mut self.gpus[rank as usize].blocks;
        let mut awaited: Vec<_> =
            awaited.iter().flatten().filter(|(other, _)| *other != block).copied().collect();
        awaited.sort_unstable_by(|a, b| b.cmp(a));
        awaited.dedup_by_key(|(other, _)| *other);
        let op = Op {
            index: 0,
            code,
            src_buffer: Buffer::of(src),
            src_offset: src.index() as i32,
            dst_buffer: Buffer::of(dst),
            dst_offset: dst.index() as i32,
            count: 1,
            awaited_block: -1,
            awaited_op: -1,
            publishes: 0,
        };
        let nop = Op {
            code: Code::Nop,
            src_buffer: Buffer::I,
            src_offset: -1,
            dst_buffer: Buffer::O,
            dst_offset: -1,
            count: 0,
            ..op
        };
        for position in 0..awaited.len().max(1) {
            let mut op = Op {
                index: blocks[block].ops.len(),
                ..if position + 1 < awaited.len() { nop.clone() } else { op.clone() }
            };
            if let Some(&(other, index)) = awaited.get(position) {
                blocks[other].ops[index].publishes = 1;
                (op.awaited_block, op.awaited_op) = (other as i32, index as i32);
            }
            blocks[block].ops.push(op);
        }
        let id = (block, blocks[block].ops.len() - 1);
        if code.reads_src() && matches!(src, Slot::Input(_)) {
            self.readers.entry((rank, src)).or_default().push(id);
        }
        id
    }

    fn work(
        &mut self,
        value: &Value,
        code: Code,
        slots: [Slot; 2],
        awaited: &[Option<OpId>],
    ) -> Result<Held, Error> {
        let [block, _] = self.blocks((value.rank, value.rank), value, awaited.len().min(BLOCKS))?;
        Ok(Held(slots[1], Some(self.push((value.rank, block), code, slots, awaited))))
    }

    /// Makes a value in `dst` from its operands, each with its rank. They are added in this order.
    fn make(&mut self, value: &Value, operands: &[(u32, Held)], dst: Slot) -> Result<Held, Error> {
        // Two operands give the same sum in either order, and a local one is best added on arrival.
        let swapped = [operands[operands.len() - 1], operands[0]];
        let operands = if operands.len() == 2 && operands[1].0 == value.rank { &swapped } else { operands };
        let mut sum: Option<Held> = None;
        for &(from, Held(src, made)) in operands {
            sum = Some(match sum {
                None if from == value.rank => Held(src, made),
                Some(Held(so_far, mut last)) if from == value.rank => {
                    if so_far != dst {
                        last = self.work(value, Code::Cpy, [so_far, dst], &[last])?.1;
                    }
                    self.work(value, Code::Re, [src, dst], &[last, made])?
                }
                _ => {
                    let [sender, receiver] = self.blocks((from, value.rank), value, 1)?;
                    self.push((from, sender), Code::S, [src, src], &[made]);
                    let (code, Held(so_far, last)) =
                        sum.map_or((Code::R, Held(dst, None)), |sum| (Code::Rrc, sum));
                    Held(dst, Some(self.push((value.rank, receiver), code, [so_far, dst], &[last])))
                }
            });
        }
        Ok(sum.unwrap_or(Held(dst, None)))
    }

    fn write(&mut self) -> Result<(), Error> {
        let (schedule, flow) = (self.schedule, &self.schedule.flow);
        let (collective, in_place) = (schedule.collective, self.options.in_place);
        let (mut held, mut results) = (Vec::<Held>::new(), Vec::new());
        for (value, is_needed) in flow.values.iter().zip(flow.needed()) {
            let (rank, index) =
                (value.rank as usize, |block: u32| block * schedule.chunks as u32 + value.piece.chunk);
            let output = value.output_block.map(|block| Slot::Output(index(block)));
            let aliases = |block: &u32| {
                in_place
                    && collective.alias(rank, *block as usize)
                        == value.output_block.map(|block| block as usize)
            };
            let displaced = output
                .and_then(|_| [value.output_block?, value.rank, 0].into_iter().find(aliases))
                .map(|block| Slot::Input(index(block)));
            let operands: Vec<_> = flow
                .operands(value)
                .iter()
                .map(|&id| (flow.values[id as usize].rank, held[id as usize]))
                .collect();
            let made = match (value.input_block, output.filter(|_| displaced.is_none())) {
                (Some(block), _) => Held(Slot::Input(index(block)), None),
                _ if !is_needed => Held(Slot::Input(0), None),
                (None, Some(output)) => self.make(value, &operands, output)?,
                (None, None) => {
                    self.gpus[rank].scratch_chunks += 1;
                    self.make(value, &operands, Slot::Scratch(self.gpus[rank].scratch_chunks as u32 - 1))?
                }
            };
            results.extend(
                output
                    .filter(|&output| made.0 != output && Some(made.0) != displaced)
                    .map(|output| (value, made, output, displaced)),
            );
            held.push(made);
        }
        // In place, a result takes its input's slot only after all that reads the input.
        for (value, Held(src, made), output, displaced) in results {
            let readers = displaced
                .and_then(|input| self.readers.get(&(value.rank, input)))
                .into_iter()
                .flatten()
                .copied()
                .map(Some);
            self.work(value, Code::Cpy, [src, output], &readers.chain([made]).collect::<Vec<_>>())?;
        }
        Ok(())
    }
}

impl Verified {
    /// Writes MSCCL XML, or says which of the runtime's limits the schedule is past.
    pub fn to_msccl_xml(&self, options: XmlOptions) -> Result<String, Error> {
        Error::check_range("instances", options.instances, CHANNELS)?;
        let (schedule, XmlOptions { runtime, in_place, .. }) =
            (&self.split(options.instances)?.verify()?, options);
        let (collective, kind, ranks) = (self.collective, self.collective.kind(), self.collective.ranks());
        let name = match (kind, runtime) {
            (Kind::ReduceScatter, Runtime::Azure) => "reducescatter".into(),
            (Kind::Allreduce | Kind::Allgather | Kind::Alltoall | Kind::ReduceScatter, _) => kind.to_string(),
            // By name, a runtime would use the file for calls with any root.
            (_, Runtime::Microsoft) => Kind::Custom.to_string(),
            (_, Runtime::Azure) if kind.is_rooted() => kind.to_string(),
            (_, Runtime::Azure) => {
                return Err(Error::Invalid(format!("the {runtime} runtime has no {kind} collective")));
            }
        };
        let sizes = |rank| {
            [collective.input_blocks(rank), collective.output_blocks(rank)]
                .map(|blocks| blocks * schedule.chunks)
        };
        let chunks_per_loop = (0..ranks).flat_map(sizes).max().unwrap_or(0);
        let gpu = |id| {
            // The runtime wants every buffer of a custom collective to have that size, or none.
            let [input_chunks, output_chunks] =
                sizes(id).map(|size| if name == "custom" && size > 0 { chunks_per_loop } else { size });
            Gpu { id, input_chunks, output_chunks, scratch_chunks: 0, blocks: Vec::new() }
        };
        let mut writer = Writer {
            schedule,
            options,
            gpus: (0..ranks).map(gpu).collect(),
            open: FxHashMap::default(),
            readers: FxHashMap::default(),
        };
        writer.write()?;

        let gpus = writer.gpus;
        if gpus.iter().any(|gpu| gpu.scratch_chunks.max(chunks_per_loop) > i16::MAX as usize) {
            return Err(past_limit(runtime, i16::MAX as usize, "chunks in a buffer"));
        }
        let elements =
            |gpu: &Gpu| 1 + ranks + gpu.blocks.iter().map(|block| 1 + block.ops.len()).sum::<usize>();
        if runtime == Runtime::Microsoft && gpus.iter().any(|gpu| elements(gpu) > 4096) {
            return Err(past_limit(runtime, 4096, "XML elements for a GPU"));
        }
        let program = Program {
            name: self
                .name
                .chars()
                .filter(|c| c.is_ascii_graphic() && !"\"'<>&".contains(*c) || *c == ' ')
                .take(63)
                .collect(),
            protocol: "Simple".into(),
            channels: gpus
                .iter()
                .flat_map(|gpu| &gpu.blocks)
                .map(|block| block.channel + 1)
                .max()
                .unwrap_or(1),
            chunks_per_loop,
            ranks,
            collective: name,
            in_place: in_place.into(),
            out_of_place: (!in_place).into(),
            min_bytes: 0,
            max_bytes: i64::MAX,
            gpus,
        };
        let mut text = String::new();
        let mut serializer = quick_xml::se::Serializer::new(&mut text);
        serializer.indent(' ', 2);
        program.serialize(serializer).map_err(|error| Error::Invalid(error.to_string()))?;
        Ok(text + "\n")
    }
}
