//! Collectives that users define, and any collective written out in the same terms.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, PoisonError};

use serde::{Deserialize, Serialize};

use crate::{Collective, Error, Kind, limits};

/// Data that some ranks have and some need. The parts of one block are summed: a rank ends with the sum of those that it needs.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Part {
    /// The block. A rank's input and output hold its blocks in ascending order.
    pub block: usize,
    /// The ranks that start with it, all with the same data.
    pub from: Vec<usize>,
    /// The ranks that need it.
    pub to: Vec<usize>,
}

#[derive(Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Pattern {
    pub parts: Vec<Part>,
    /// For each rank, its blocks, each with the first rank that has the same part.
    pub inputs: Vec<Vec<(usize, usize)>>,
    /// For each rank, its blocks, each with the first ranks of its parts, ascending.
    pub outputs: Vec<Vec<(usize, Vec<usize>)>>,
}

impl Pattern {
    fn new(ranks: usize, parts: Vec<Part>) -> Result<Self, Error> {
        let (mut inputs, mut outputs) = (vec![Vec::new(); ranks], vec![BTreeMap::<_, Vec<_>>::new(); ranks]);
        for Part { block, from, to } in &parts {
            let invalid = |problem: String| Err(Error::Invalid(format!("block {block}: {problem}")));
            if let Some(rank) = from.iter().chain(to).find(|&&rank| rank >= ranks) {
                return invalid(format!("rank {rank} is out of range: ranks are 0 to {}", ranks - 1));
            }
            if from.is_empty() || *block >= limits::TRANSFERS {
                return invalid(format!(
                    "a part needs a rank that has it, and a block below {}",
                    limits::TRANSFERS
                ));
            }
            for &rank in from {
                if inputs[rank].last().is_some_and(|(last, _)| last == block) {
                    return invalid(format!("rank {rank} starts with two of its parts"));
                }
                inputs[rank].push((*block, from[0]));
            }
            to.iter().for_each(|&rank| outputs[rank].entry(*block).or_default().push(from[0]));
        }
        Ok(Self { parts, inputs, outputs: outputs.into_iter().map(Vec::from_iter).collect() })
    }

    /// Each different pattern is kept for the life of the process, so that a [`Collective`] stays a plain value.
    fn intern(self) -> &'static Self {
        static KNOWN: Mutex<BTreeSet<&'static Pattern>> = Mutex::new(BTreeSet::new());
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        known.get(&self).copied().unwrap_or_else(|| {
            let pattern = &*Box::leak(Box::new(self));
            known.insert(pattern);
            pattern
        })
    }
}

/// A collective with several roots, each of which has a block of its own in the plain one's place.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[allow(missing_docs, reason = "they are named after their plain forms")]
pub enum Multiroot {
    #[strum(to_string = "multiroot_broadcast")]
    Broadcast,
    #[strum(to_string = "multiroot_scatter")]
    Scatter,
    #[strum(to_string = "multiroot_gather")]
    Gather,
}

impl Collective {
    /// The collective that these parts describe. If that is a built-in one, it has that kind.
    pub fn custom(ranks: usize, mut parts: Vec<Part>) -> Result<Self, Error> {
        Error::check_range("ranks", ranks, limits::RANKS)?;
        Error::check_range(
            "ranks that need a part",
            parts.iter().map(|part| part.to.len()).sum(),
            limits::TRANSFERS,
        )?;
        for side in parts.iter_mut().flat_map(|part| [&mut part.from, &mut part.to]) {
            side.sort_unstable();
            side.dedup();
        }
        parts.sort_unstable();
        let size = |parts: &[Part]| parts.iter().map(|part| part.to.len()).sum::<usize>();
        let kinds = Kind::BUILT_IN.iter().filter(|&&kind| match kind {
            Kind::Allreduce | Kind::Allgather | Kind::ReduceScatter | Kind::Alltoall => {
                size(&parts) == ranks * ranks
            }
            Kind::Scan => size(&parts) == ranks * (ranks + 1) / 2,
            _ => size(&parts) == ranks,
        });
        let roots = parts[0].from.first().into_iter().chain(parts[0].to.first());
        let mut built_ins = kinds
            .flat_map(|&kind| roots.clone().filter_map(move |&root| Self::rooted(kind, ranks, root).ok()));
        match built_ins.find(|built_in| built_in.parts() == parts) {
            Some(built_in) => Ok(built_in),
            None => Ok(Self::of_pattern(Pattern::new(ranks, parts)?.intern())),
        }
    }

    /// A broadcast, scatter or gather for each of `roots`, all at once.
    pub fn multiroot(kind: Multiroot, ranks: usize, roots: &[usize]) -> Result<Self, Error> {
        Error::check_range("roots", roots.len(), limits::TRANSFERS / ranks.max(1))?;
        roots.iter().try_for_each(|&root| Self::rooted(Kind::Broadcast, ranks, root).map(drop))?;
        let part = |block: usize| {
            let (root, rank) = (vec![roots[block % roots.len()]], vec![block / roots.len()]);
            match kind {
                Multiroot::Broadcast => Part { block, from: root, to: (0..ranks).collect() },
                Multiroot::Scatter => Part { block, from: root, to: rank },
                Multiroot::Gather => Part { block, from: rank, to: root },
            }
        };
        Self::custom(
            ranks,
            (0..roots.len() * if kind == Multiroot::Broadcast { 1 } else { ranks }).map(part).collect(),
        )
    }

    /// The block of [`parts`](Self::parts) that has this id.
    pub fn block_of(self, block_id: usize) -> usize {
        // Ids go by the sender first, and parts by the receiver.
        if self.kind() == Kind::Alltoall {
            block_id % self.ranks() * self.ranks() + block_id / self.ranks()
        } else {
            block_id
        }
    }

    /// Who has what and who needs it, in ascending order.
    pub fn parts(self) -> Vec<Part> {
        if let Some(pattern) = self.pattern() {
            return pattern.parts.clone();
        }
        let mut needs = Vec::new();
        for (rank, index) in
            (0..self.ranks()).flat_map(|rank| (0..self.output_blocks(rank)).map(move |index| (rank, index)))
        {
            let block = self.block_of(self.output_block_id(rank, index));
            needs.extend(self.contributors(rank, index).map(|from| (block, from, rank)));
        }
        needs.sort_unstable();
        let part = |needs: &[(usize, usize, usize)]| Part {
            block: needs[0].0,
            from: vec![needs[0].1],
            to: needs.iter().map(|need| need.2).collect(),
        };
        needs.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)).map(part).collect()
    }
}
