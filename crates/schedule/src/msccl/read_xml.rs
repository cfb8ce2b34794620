//! From thread blocks to a schedule.
//!
//! The operations are put in one order that their dependencies and messages allow, and run on symbols.
//! Any two that use one slot, one of them to write, must be ordered by those too; then all orders give the same.

use std::collections::VecDeque;

use rustc_hash::{FxHashMap, FxHashSet};

use super::program::{Block, Code, Op, Program};
use crate::{Action, Collective, Error, Kind, Schedule, Slot, Step, Transfer, Verified, limits};

/// An operation that has its place in the order.
struct Event<'a> {
    rank: usize,
    block: &'a Block,
    op: &'a Op,
    /// The events that it comes after: the one before in its block, its dependency, and its message's sender.
    after: [Option<usize>; 3],
}

fn locate(rank: usize, block: &Block, op: &Op) -> String {
    format!("gpu {rank}, tb {}, step {}", block.id, op.index)
}

impl Event<'_> {
    fn fault(&self, problem: impl std::fmt::Display) -> Error {
        Error::Faulty(format!("{}: {problem}", locate(self.rank, self.block, self.op)))
    }
}

fn check_numbering(program: &mut Program) -> Result<(), Error> {
    Error::check_range("ranks", program.ranks, limits::RANKS)?;
    program.gpus.sort_by_key(|gpu| gpu.id);
    if !program.gpus.iter().map(|gpu| gpu.id).eq(0..program.ranks) {
        return Err(Error::Format(format!("it needs one gpu for each id from 0 to {}", program.ranks - 1)));
    }
    for gpu in &mut program.gpus {
        gpu.blocks.sort_by_key(|block| block.id);
        let mut connections = FxHashSet::default();
        for (id, block) in gpu.blocks.iter_mut().enumerate() {
            block.ops.sort_by_key(|op| op.index);
            let mut peers = [(block.sends_to, true), (block.receives_from, false)]
                .into_iter()
                .filter(|&(peer, _)| peer >= 0);
            let problem = if block.id != id || !block.ops.iter().map(|op| op.index).eq(0..block.ops.len()) {
                "thread blocks and their steps must be numbered from 0, without gaps"
            } else if block.channel >= program.channels {
                "its channel is past nchannels"
            } else if !peers.all(|(peer, sends)| {
                peer as usize != gpu.id
                    && (peer as usize) < program.ranks
                    && connections.insert((peer, sends, block.channel))
            }) {
                "its peer is no other GPU, or another thread block has the same peer and channel"
            } else {
                continue;
            };
            return Err(Error::Faulty(format!("gpu {}, tb {}: {problem}", gpu.id, block.id)));
        }
    }
    let chunks = program
        .gpus
        .iter()
        .flat_map(|gpu| &gpu.blocks)
        .flat_map(|block| &block.ops)
        .map(|op| usize::from(op.count));
    Error::check_range("transfers", chunks.sum::<usize>().max(1), limits::TRANSFERS)
}

/// All operations in an order in which they can run, if sends never wait.
fn order(program: &Program) -> Result<Vec<Event<'_>>, Error> {
    let (mut events, mut messages) = (Vec::<Event>::new(), FxHashMap::<_, VecDeque<usize>>::default());
    let mut done: Vec<Vec<Vec<usize>>> =
        program.gpus.iter().map(|gpu| vec![Vec::new(); gpu.blocks.len()]).collect();
    let blocks = || program.gpus.iter().flat_map(|gpu| gpu.blocks.iter().map(move |block| (gpu.id, block)));
    // Blocked thread blocks, by the rank and the thread block or connection that they wait for.
    let (mut runnable, mut blocked) = (blocks().collect::<Vec<_>>(), FxHashMap::<_, Vec<_>>::default());
    while let Some((rank, block)) = runnable.pop() {
        while let Some(op) = block.ops.get(done[rank][block.id].len()) {
            let mut event =
                Event { rank, block, op, after: [done[rank][block.id].last().copied(), None, None] };
            if let Ok(awaited) = usize::try_from(op.awaited_block) {
                let published = |other: &Block| {
                    other
                        .ops
                        .iter()
                        .skip(op.awaited_op.max(0) as usize)
                        .find(|op| op.publishes != 0 && op.code != Code::Nop)
                        .map(|op| op.index)
                };
                let index = program.gpus[rank].blocks.get(awaited).and_then(published);
                let index = index.ok_or_else(|| {
                    event.fault(format_args!(
                        "deadlock: tb {awaited} has no step from {} on with hasdep=1",
                        op.awaited_op
                    ))
                })?;
                event.after[1] = done[rank][awaited].get(index).copied();
                if event.after[1].is_none() {
                    blocked.entry((rank, awaited as i32, None)).or_default().push((rank, block));
                    break;
                }
            }
            if op.code.receives() {
                let connection = (rank, block.receives_from, Some(block.channel));
                event.after[2] = messages.entry(connection).or_default().pop_front();
                match event.after[2].map(|sender| events[sender].op.count) {
                    None => {
                        blocked.entry(connection).or_default().push((rank, block));
                        break;
                    }
                    Some(count) if count != op.count => {
                        return Err(event
                            .fault(format_args!("it receives {} chunks, but {count} are sent", op.count)));
                    }
                    Some(_) => {}
                }
            }
            if op.code.sends() {
                let connection = (
                    usize::try_from(block.sends_to)
                        .map_err(|_| event.fault("its thread block has no peer to send to"))?,
                    rank as i32,
                    Some(block.channel),
                );
                messages.entry(connection).or_default().push_back(events.len());
                runnable.extend(blocked.remove(&connection).into_iter().flatten());
            }
            runnable.extend(blocked.remove(&(rank, block.id as i32, None)).into_iter().flatten());
            done[rank][block.id].push(events.len());
            events.push(event);
        }
    }
    if let Some((rank, block, op)) =
        blocks().find_map(|(rank, block)| Some((rank, block, block.ops.get(done[rank][block.id].len())?)))
    {
        return Err(Error::Faulty(format!(
            "{}: deadlock: what it waits for never happens",
            locate(rank, block, op)
        )));
    }
    match messages.values().flatten().min() {
        Some(&sender) => Err(events[sender].fault("nothing receives what it sends")),
        None => Ok(events),
    }
}

/// Whether one event must end before a later one begins.
fn precedes(events: &[Event], earlier: usize, later: usize) -> bool {
    let (mut seen, mut open) = (FxHashSet::default(), VecDeque::from([later]));
    while let Some(event) = open.pop_front() {
        if std::ptr::eq(events[event].block, events[earlier].block) {
            return true;
        }
        open.extend(
            events[event].after.iter().flatten().filter(|&&before| before >= earlier && seen.insert(before)),
        );
    }
    false
}

struct Symbol {
    rank: usize,
    /// The event that makes it, unless it is there from the start.
    event: Option<usize>,
    operands: Vec<usize>,
    /// Its slot in the schedule, and the first step that can read it there.
    slot: Option<Slot>,
    ready: usize,
}

#[derive(Default)]
struct Cell {
    symbol: usize,
    writer: Option<usize>,
    readers: Vec<usize>,
}

struct Run<'a> {
    program: &'a Program,
    events: &'a [Event<'a>],
    collective: Collective,
    chunks: u32,
    /// The first stands for whatever was never written.
    symbols: Vec<Symbol>,
    memory: FxHashMap<(usize, Slot), Cell>,
}

impl Run<'_> {
    /// In place, the two buffers share memory.
    fn cell(&mut self, rank: usize, slot: Slot) -> &mut Cell {
        let (collective, chunks, symbols) = (self.collective, self.chunks, &mut self.symbols);
        let block = slot.index() / chunks as usize;
        let is_own_alias =
            |input: &usize| self.program.in_place != 0 && collective.alias(rank, *input) == Some(block);
        let slot = match (slot, [block, rank, 0].into_iter().find(is_own_alias)) {
            (Slot::Output(index), Some(input)) if input < collective.input_blocks(rank) => {
                Slot::Input(input as u32 * chunks + index % chunks)
            }
            _ => slot,
        };
        self.memory.entry((rank, slot)).or_insert_with(|| {
            if !matches!(slot, Slot::Input(index) if ((index / chunks) as usize) < collective.input_blocks(rank)) {
                return Cell::default();
            }
            symbols.push(Symbol { rank, event: None, operands: Vec::new(), slot: Some(slot), ready: 0 });
            Cell { symbol: symbols.len() - 1, ..Cell::default() }
        })
    }

    /// Reads a slot or, given a symbol, writes it.
    fn access(&mut self, id: usize, slot: Slot, written: Option<usize>) -> Result<usize, Error> {
        let (events, event) = (self.events, &self.events[id]);
        let gpu = &self.program.gpus[event.rank];
        let size = match slot {
            Slot::Input(_) => self.collective.input_blocks(event.rank) * self.chunks as usize,
            Slot::Output(_) => self.collective.output_blocks(event.rank) * self.chunks as usize,
            Slot::Scratch(_) => gpu.scratch_chunks,
        };
        if slot.index() >= size {
            return Err(event.fault(format_args!("{slot} is outside its buffer")));
        }
        let cell = self.cell(event.rank, slot);
        let readers = if written.is_some() { std::mem::take(&mut cell.readers) } else { Vec::new() };
        if let Some(other) =
            readers.into_iter().chain(cell.writer).find(|&other| !precedes(events, other, id))
        {
            let Event { block, op, .. } = events[other];
            return Err(
                event.fault(format_args!("it races with tb {}, step {} for {slot}", block.id, op.index))
            );
        }
        match written {
            Some(symbol) => (cell.symbol, cell.writer) = (symbol, Some(id)),
            None => cell.readers.push(id),
        }
        Ok(cell.symbol)
    }

    fn run(&mut self) -> Result<(), Error> {
        let mut sent = FxHashMap::<usize, Vec<usize>>::default();
        for (id, &Event { rank, op, after, .. }) in
            self.events.iter().enumerate().filter(|(_, event)| event.op.code != Code::Nop)
        {
            let mut arriving =
                after[2].and_then(|sender| sent.remove(&sender)).unwrap_or_default().into_iter();
            for chunk in 0..u32::from(op.count) {
                let [src, dst] = [(op.src_buffer, op.src_offset), (op.dst_buffer, op.dst_offset)]
                    .map(|(buffer, offset)| buffer.slot((offset as u32).saturating_add(chunk)));
                let mut operands: Vec<_> = arriving.next().into_iter().collect();
                for slot in [op.code.reads_src().then_some(src), (op.code == Code::Re).then_some(dst)]
                    .into_iter()
                    .flatten()
                {
                    operands.push(self.access(id, slot, None)?);
                }
                let symbol = match operands[..] {
                    [only] if !op.code.receives() => only,
                    _ if operands.contains(&0) => 0,
                    _ => {
                        let ready = operands
                            .iter()
                            .map(|&operand| self.symbols[operand].ready + 1)
                            .max()
                            .unwrap_or(0);
                        self.symbols.push(Symbol { rank, event: Some(id), operands, slot: None, ready });
                        self.symbols.len() - 1
                    }
                };
                if op.code.stores() {
                    self.access(id, dst, Some(symbol))?;
                }
                if op.code.sends() {
                    sent.entry(id).or_default().push(symbol);
                }
            }
        }
        Ok(())
    }

    /// The schedule of all that the outputs depend on.
    fn finish(mut self) -> Result<Verified, Error> {
        let (collective, mut steps) = (self.collective, vec![Step::default()]);
        let mut add = |step: usize, transfer| {
            steps.resize_with(steps.len().max(step + 1), Step::default);
            steps[step].transfers.push(transfer);
        };
        for rank in 0..collective.ranks() {
            for dst in (0..collective.output_blocks(rank) as u32 * self.chunks).map(Slot::Output) {
                let symbol = Some(self.cell(rank, dst).symbol).filter(|&symbol| symbol != 0);
                let symbol = &mut self.symbols[symbol.ok_or_else(|| {
                    Error::Faulty(format!("gpu {rank}: {dst} ends with data that nothing has written"))
                })?];
                if let Some(src) = Some(*symbol.slot.get_or_insert(dst)).filter(|&src| src != dst) {
                    add(
                        symbol.ready,
                        Transfer { action: Action::Copy, from: rank as u32, src, to: rank as u32, dst },
                    );
                }
            }
        }
        let (mut scratch, mut makers) = (vec![0; collective.ranks()], FxHashMap::default());
        for id in (0..self.symbols.len()).rev() {
            let Symbol { rank, event: Some(event), slot: Some(dst), ready, .. } = self.symbols[id] else {
                continue;
            };
            makers.insert((rank, dst), event);
            for (operand, action) in
                std::mem::take(&mut self.symbols[id].operands).into_iter().zip([Action::Copy, Action::Add])
            {
                let Symbol { rank: from, slot, .. } = &mut self.symbols[operand];
                let src = *slot.get_or_insert_with(|| Slot::Scratch((scratch[*from], scratch[*from] += 1).0));
                add(ready - 1, Transfer { action, from: *from as u32, src, to: rank as u32, dst });
            }
        }
        let (name, chunks, scratch) = (
            self.program.name.clone(),
            self.chunks as usize,
            scratch.into_iter().max().unwrap_or(0) as usize,
        );
        Schedule { name, collective, chunks, scratch, steps, late: None }.verify().map_err(|error| {
            match &error {
                Error::Rejected(at) => makers
                    .get(&(at.rank, at.slot))
                    .map_or(error.clone(), |&event| self.events[event].fault(&at.flaw)),
                _ => error,
            }
        })
    }
}

impl Verified {
    /// Reads and verifies MSCCL XML. The file names no root, and for `custom` no collective; it passes
    /// if it computes any that is built in, or `expected` if that is given.
    pub fn from_msccl_xml(text: &str, expected: Option<Collective>) -> Result<Self, Error> {
        let mut program: Program =
            quick_xml::de::from_str(text).map_err(|error| Error::Format(error.to_string()))?;
        check_numbering(&mut program)?;
        let (events, ranks) = (order(&program)?, program.ranks);
        let named = crate::parse_name::<Kind>("collective", &program.collective).map_err(Error::Format)?;
        let kinds = Kind::BUILT_IN.iter().filter(|&&kind| named == Kind::Custom || kind == named);
        let roots = |kind: Kind| {
            (0..if kind.is_rooted() { ranks } else { 1 })
                .flat_map(move |root| Collective::rooted(kind, ranks, root))
        };
        let candidates: Vec<_> =
            expected.map_or_else(|| kinds.flat_map(|&kind| roots(kind)).collect(), |only| vec![only]);
        let attempt = |collective: Collective| {
            let blocks = collective.most_blocks();
            if collective.ranks() != ranks || !program.chunks_per_loop.is_multiple_of(blocks) {
                return Err(Error::Faulty(format!(
                    "{ranks} GPUs and {} chunks in a loop do not fit {collective}",
                    program.chunks_per_loop
                )));
            }
            let chunks = program.chunks_per_loop / blocks;
            Error::check_range("chunks", chunks, limits::CHUNKS)
                .and_then(|()| collective.check_items(chunks))?;
            let unwritten = Symbol { rank: 0, event: None, operands: Vec::new(), slot: None, ready: 0 };
            let mut run = Run {
                program: &program,
                events: &events,
                collective,
                chunks: chunks as u32,
                symbols: vec![unwritten],
                memory: FxHashMap::default(),
            };
            run.run()?;
            run.finish()
        };
        // A rank that declares no input or output rules out most roots at no cost.
        let fits = |collective: &Collective| {
            program.gpus.iter().all(|gpu| {
                program.in_place != 0
                    || (gpu.output_chunks > 0) == (collective.output_blocks(gpu.id) > 0)
                        && (gpu.input_chunks > 0 || collective.input_blocks(gpu.id) == 0)
            })
        };
        let mut likely: Vec<_> =
            candidates.iter().copied().filter(|candidate| candidates.len() > 1 && fits(candidate)).collect();
        // A scan also computes a reduce.
        likely
            .sort_by_key(|collective| (0..ranks).filter(|&rank| collective.output_blocks(rank) == 0).count());
        likely.iter().find_map(|&collective| attempt(collective).ok()).map(Ok).unwrap_or_else(|| {
            attempt(likely.first().copied().unwrap_or(candidates[0])).map_err(|error| match error {
                error if named == Kind::Custom && expected.is_none() => Error::Faulty(format!(
                    "it computes no built-in collective, and no custom one was named; taken for {}: {error}",
                    likely.first().unwrap_or(&candidates[0])
                )),
                error => error,
            })
        })
    }
}
