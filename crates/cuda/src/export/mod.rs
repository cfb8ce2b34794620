//! Writes a schedule as a standalone program for MPI and NCCL.

use std::fmt::Write;

use tutti_ccl::schedule::plan::exchange::{Exchange, Message, Round};
use tutti_ccl::schedule::plan::{Area, Piece, Place};
use tutti_ccl::schedule::{Collective, Verified};

use crate::{Error, Result};

/// Past this, a compiler takes many minutes.
const MAX_TRANSFERS: usize = 50_000;

fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// A C string literal, in which no text can be anything but text.
fn literal(text: &str) -> String {
    let escape = |byte: u8| match byte {
        b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' | b' ' | b'-' | b'_' | b':' | b',' | b'.' => {
            char::from(byte).to_string()
        }
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{}\"", text.bytes().map(escape).collect::<String>())
}

fn chunk(place: &Place, Piece { chunk, .. }: Piece) -> String {
    match place.area {
        Area::Input => format!("input({}, {chunk})", place.index),
        Area::Output => format!("output({}, {chunk})", place.index),
        _ => format!("scratch({}, {chunk})", place.index),
    }
}

fn write_round(text: &mut String, Round { step, sends, receives, folds }: &Round) -> std::fmt::Result {
    step.map_or(Ok(()), |step| writeln!(text, "  // Step {step}"))?;
    if !sends.is_empty() || !receives.is_empty() {
        writeln!(text, "  begin_group();")?;
        for (verb, messages) in [("send_to", sends), ("receive_from", receives)] {
            for Message { peer, piece, place } in messages {
                writeln!(text, "  {verb}({peer}, {});", chunk(place, *piece))?;
            }
        }
        writeln!(text, "  end_group();")?;
    }
    for fold in folds {
        let mut sources: Vec<_> = fold.sources.iter().map(|source| chunk(source, fold.piece)).collect();
        for target in fold.targets.iter().map(|target| chunk(target, fold.piece)) {
            match &sources[..] {
                [source] => writeln!(text, "  copy({target}, {source});")?,
                _ => writeln!(text, "  sum({target}, {{{}}});", sources.join(", "))?,
            }
            sources = vec![target];
        }
    }
    Ok(())
}

fn write_rank_table(text: &mut String, collective: Collective) -> std::fmt::Result {
    writeln!(text, "const Rank RANKS[] = {{")?;
    for rank in 0..collective.ranks() {
        let input = |block| {
            format!("{{{}, {{{}}}}}", collective.input_block_id(rank, block), collective.origin(rank, block))
        };
        let output = |block| {
            format!(
                "{{{}, {{{}}}}}",
                collective.output_block_id(rank, block),
                list(collective.contributors(rank, block))
            )
        };
        let (inputs, outputs) = (
            list((0..collective.input_blocks(rank)).map(input)),
            list((0..collective.output_blocks(rank)).map(output)),
        );
        writeln!(text, "    {{rank_{rank}, {{{inputs}}}, {{{outputs}}}}},")?;
    }
    writeln!(text, "}};")
}

fn write_program(text: &mut String, schedule: &Verified) -> std::fmt::Result {
    let (collective, exchange) = (schedule.collective, Exchange::lower(schedule, false));
    let folds = exchange.rounds.iter().flatten().flat_map(|round| &round.folds);
    writeln!(text, "{}", include_str!("preamble.cu"))?;
    writeln!(text, "const char NAME[] = {};", literal(&format!("{collective}: {}", schedule.name)))?;
    writeln!(text, "const int CHUNKS = {};  // In a block.", schedule.chunks)?;
    writeln!(text, "const int SCRATCH_SLOTS = {};", exchange.slots)?;
    writeln!(
        text,
        "const int MOST_TERMS = {};  // Of a sum.",
        folds.map(|fold| fold.sources.len()).max().unwrap_or(1)
    )?;
    writeln!(
        text,
        "const std::vector<int> LATE_RANKS = {{{}}};\n",
        list(schedule.late.iter().flat_map(|late| &late.ranks))
    )?;
    writeln!(text, "{}", include_str!("operations.cu"))?;
    for (rank, rounds) in exchange.rounds.iter().enumerate() {
        writeln!(text, "void rank_{rank}() {{")?;
        rounds.iter().try_for_each(|round| write_round(text, round))?;
        writeln!(text, "}}\n")?;
    }
    write_rank_table(text, collective)?;
    write!(text, "\n{}", include_str!("main.cu"))
}

/// A CUDA C++ program that runs the schedule on floats with NCCL's sends and receives, times it, and checks every result.
pub fn to_cuda_program(schedule: &Verified) -> Result<String> {
    let (transfers, mut text) = (schedule.transfer_count(), String::new());
    if transfers > MAX_TRANSFERS {
        return Err(Error::invalid(format!(
            "the schedule has {transfers} transfers, and the limit for a CUDA program is {MAX_TRANSFERS}"
        )));
    }
    write_program(&mut text, schedule).expect("a string takes any text");
    Ok(text)
}
