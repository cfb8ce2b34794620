//! The topology file that people type.

use rustc_hash::FxHashSet;

use super::{Link, Parts, Topology, each_alone};
use crate::{Error, limits, parse_name};

const VERSION: u32 = 1;

#[derive(Clone, Copy, PartialEq, Eq, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
enum Keyword {
    Version,
    Ranks,
    Link,
    OneWay,
    Switch,
}

#[derive(Default)]
struct File {
    ranks: Option<usize>,
    parts: Parts,
    /// Each one's width and ranks.
    switches: Vec<(u32, Vec<usize>)>,
}

fn number(word: &str) -> Result<u32, String> {
    word.parse().map_err(|_| format!("{word:?} is not a whole number"))
}

impl File {
    fn rank(&self, word: &str) -> Result<usize, String> {
        let (rank, ranks) = (number(word)? as usize, self.ranks.ok_or("`ranks N` must come first")?);
        if rank < ranks {
            Ok(rank)
        } else {
            Err(format!("rank {rank} is out of range: ranks are 0 to {}", ranks - 1))
        }
    }

    fn statement(&mut self, keyword: Keyword, words: &[&str]) -> Result<(), String> {
        match (keyword, words) {
            (Keyword::Version, [version]) if number(version)? == VERSION => {}
            (Keyword::Version, [version]) => {
                return Err(format!(
                    "the file has version {version}, and this release of Tutti reads version {VERSION}"
                ));
            }
            (Keyword::Ranks, [_]) if self.ranks.is_some() => {
                return Err("the number of ranks is given twice".into());
            }
            (Keyword::Ranks, [count]) => {
                let count = number(count)? as usize;
                Error::check_range("ranks", count, limits::RANKS).map_err(|error| error.to_string())?;
                self.ranks = Some(count);
            }
            (Keyword::Link | Keyword::OneWay, [a, b, width @ ..]) if width.len() < 2 => {
                let (a, b, width) =
                    (self.rank(a)?, self.rank(b)?, width.first().map_or(Ok(1), |width| number(width))?);
                match keyword {
                    _ if a == b => return Err(format!("it links rank {a} to itself")),
                    Keyword::Link => self.parts.link_both_ways(a, b, width),
                    _ => self.parts.links.push(Link::new(a, b, width)),
                }
            }
            (Keyword::Switch, [width, members @ ..]) if !members.is_empty() => {
                let mut ranks = std::collections::BTreeSet::new();
                for member in members {
                    let (first, last) = member.split_once('-').unwrap_or((member, member));
                    let (first, last) = (self.rank(first)?, self.rank(last)?);
                    ranks.extend(first.min(last)..=first.max(last));
                }
                if ranks.len() < 2 {
                    return Err("a switch needs its width, and then at least two ranks".into());
                }
                self.switches.push((number(width)?, ranks.into_iter().collect()));
            }
            (Keyword::Version | Keyword::Ranks, _) => return Err(format!("write `{keyword} N`")),
            (Keyword::Link | Keyword::OneWay, _) => {
                return Err(format!("write `{keyword} A B` or `{keyword} A B WIDTH`"));
            }
            (Keyword::Switch, _) => return Err("write `switch WIDTH RANKS...`".into()),
        }
        Ok(())
    }
}

pub(super) fn read(name: &str, text: &str) -> Result<Topology, Error> {
    let mut file = File::default();
    for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r'])) {
        let is_separator = |c: char| c.is_whitespace() || ",;:=|\"".contains(c);
        let words: Vec<_> = line
            .split('#')
            .next()
            .unwrap_or_default()
            .split(is_separator)
            .filter(|word| !word.is_empty())
            .collect();
        let Some((first, rest)) = words.split_first() else { continue };
        let outcome = match parse_name("statement", first) {
            Ok(keyword)
                if file.ranks.is_some()
                    || !rest.is_empty() && !rest.concat().contains(char::is_alphabetic) =>
            {
                file.statement(keyword, rest)
            }
            // A title.
            _ if file.ranks.is_none() => Ok(()),
            unknown => unknown.map(drop),
        };
        outcome.map_err(|problem| Error::Invalid(format!("line {number}: {problem}")))?;
    }
    let File { ranks: Some(ranks), mut parts, switches } = file else {
        return Err(Error::Invalid("it is neither a topology file with a line `ranks N`, nor msccl's JSON, nor the output of `nvidia-smi topo -m`".into()));
    };
    let (mut linked, mut known) = (FxHashSet::default(), 0);
    for (width, members) in switches {
        linked.extend(
            parts.links[std::mem::replace(&mut known, parts.links.len())..]
                .iter()
                .map(|link| (link.from, link.to)),
        );
        parts.connect(&each_alone(members), width, true, |from, to| linked.contains(&(from, to)))?;
    }
    Topology::new(name, ranks, parts.links, parts.switches)
}
