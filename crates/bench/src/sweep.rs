//! From lists of operations, sizes and types to cases.

use std::collections::HashSet;
use std::str::FromStr;

use itertools::{Itertools, iproduct};
use tutti_ccl::schedule::Collective;
use tutti_ccl::{DType, Kind, Op};

use crate::{Algo, Case, Contestant, Error, Pattern, Result, Size};

const MOST_CASES: usize = 1 << 20;

/// A pattern, before the ranks are known.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    /// A collective.
    Collective(Kind),
    /// A ping-pong between the root and the next rank.
    PointToPoint,
}

impl FromStr for Operation {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("p2p") {
            return Ok(Self::PointToPoint);
        }
        text.parse().map(Self::Collective).map_err(|unknown| format!("{unknown}, p2p"))
    }
}

/// Every combination of some choices.
#[derive(Debug, Clone)]
pub struct Sweep {
    /// What to run.
    pub operations: Vec<Operation>,
    /// They are rounded down to whole elements and blocks.
    pub sizes: Vec<Size>,
    /// For the sizes that have no type of their own.
    pub dtypes: Vec<DType>,
    /// The operators of reductions.
    pub ops: Vec<Op>,
    /// The roots of the operations that have one.
    pub roots: Vec<usize>,
    /// Whether in place. If empty, only a broadcast is, as in MPI.
    pub places: Vec<bool>,
    /// Who runs them.
    pub contestants: Vec<Contestant>,
    /// Whether to leave out what a library cannot do.
    pub is_lenient: bool,
}

impl Sweep {
    fn patterns(&self, operation: Operation, ranks: usize, algo: Option<&Algo>) -> Result<Vec<Pattern>> {
        let pattern = |&root: &usize| match (operation, algo) {
            _ if root >= ranks => {
                Err(Error::Usage(format!("root {root} is out of range: ranks are 0 to {}", ranks - 1)))
            }
            (Operation::PointToPoint, _) if ranks < 2 => Err(Error::Usage("p2p needs two ranks".into())),
            (Operation::PointToPoint, _) => Ok(Pattern::PingPong(vec![(root, (root + 1) % ranks)])),
            (Operation::Collective(kind), Some(Algo::Schedule(schedule))) => {
                let own = schedule.collective;
                if own.ranks() != ranks
                    || ![own.kind(), Kind::Custom].contains(&kind)
                    || ![own.root(), 0].contains(&root)
                {
                    return Err(Error::Usage(format!(
                        "the schedule is for {own}, not {kind} on {ranks} with root {root}"
                    )));
                }
                Ok(Pattern::Collective(own))
            }
            (Operation::Collective(Kind::Custom), _) => {
                Err(Error::Usage("a custom collective needs its schedule as --algo".into()))
            }
            (Operation::Collective(kind), _) => Ok(Pattern::Collective(
                Collective::rooted(kind, ranks, if kind.is_rooted() { root } else { 0 })
                    .map_err(tutti_ccl::Error::from)?,
            )),
        };
        self.roots.iter().map(pattern).process_results(|patterns| patterns.unique().collect())
    }

    /// The cases for so many ranks, and why any were left out.
    pub fn cases(&self, ranks: usize, algo: Option<&Algo>) -> Result<(Vec<Case>, Vec<String>)> {
        let lists =
            [self.operations.len(), self.sizes.len(), self.dtypes.len(), self.ops.len(), self.roots.len()];
        if lists.into_iter().fold(1, usize::saturating_mul) > MOST_CASES {
            return Err(Error::Usage(format!("the sweep is past the limit of {MOST_CASES} cases")));
        }
        let patterns: Vec<_> = self
            .operations
            .iter()
            .map(|&operation| self.patterns(operation, ranks, algo))
            .flatten_ok()
            .try_collect()?;
        let (mut cases, mut seen, mut objections) = (Vec::new(), HashSet::new(), Vec::new());
        for pattern in patterns {
            let blank = Case {
                pattern,
                count: 0,
                dtype: self.dtypes[0],
                op: Op::Sum,
                in_place: false,
                contestants: Vec::new(),
            };
            let (kind, blocks) = (blank.kind(), blank.collective().map_or(1, Collective::most_blocks));
            let usual = [kind == Some(Kind::Broadcast)];
            let places = if self.places.is_empty() { &usual } else { &self.places[..] };
            for (&in_place, &op, &dtype, size) in iproduct!(places, &self.ops, &self.dtypes, &self.sizes) {
                let (dtype, op) = (size.dtype.unwrap_or(dtype), if blank.reduces() { op } else { Op::Sum });
                let count = (size.bytes / dtype.size() / blocks).max(size.bytes.min(1));
                let mut case = match kind {
                    Some(Kind::Barrier) => blank.clone(),
                    _ => Case { count, dtype, op, in_place, ..blank.clone() },
                };
                for &contestant in &self.contestants {
                    match contestant.backend.objection(&case).filter(|_| self.is_lenient) {
                        Some(objection) => objections.push(objection),
                        None => case.contestants.push(contestant),
                    }
                }
                cases.extend((!case.contestants.is_empty() && seen.insert(case.clone())).then_some(case));
            }
        }
        match objections.first() {
            Some(objection) if cases.is_empty() => Err(Error::Usage(objection.clone())),
            _ => Ok((cases, objections.into_iter().unique().collect())),
        }
    }
}
