//! Groups of renumberings that leave a problem as it is. A schedule that they also leave as it is has
//! far fewer unknowns. There may be none although there is a schedule, so a group can only find, never refute.

use std::collections::BTreeSet;

use fastrand::Rng;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::problem::{Cargo, Network};

/// For each rank, the one that takes its place.
pub(super) type Permutation = Vec<u32>;
pub(super) type Group = Vec<Permutation>;
/// Cargo that differs only in its name.
pub(super) type Class = (Vec<u32>, Vec<u32>);

const MAX_RANKS: usize = 64;
const SAMPLES: usize = 24;
const GROUPS: usize = 8;

fn image(permutation: &[u32], ranks: &[u32]) -> Vec<u32> {
    let mut image: Vec<_> = ranks.iter().map(|&rank| permutation[rank as usize]).collect();
    image.sort_unstable();
    image
}

pub(super) fn class_under(permutation: &[u32], (from, to): (&[u32], &[u32])) -> Class {
    (image(permutation, from), image(permutation, to))
}

pub(super) fn identity(ranks: usize) -> Permutation {
    (0..ranks as u32).collect()
}

fn compose(first: &[u32], then: &[u32]) -> Permutation {
    first.iter().map(|&rank| then[rank as usize]).collect()
}

struct Structure<'a> {
    network: &'a Network,
    classes: FxHashMap<Class, usize>,
    switches: FxHashSet<(Class, u32)>,
    /// How many pieces of cargo each rank starts and ends with.
    colors: Vec<[usize; 2]>,
}

impl Structure<'_> {
    fn width(&self, from: u32, to: u32) -> u32 {
        let wiring = &self.network.wiring;
        wiring.find(from as usize, to as usize).map_or(0, |link| wiring.width(link))
    }

    /// Whether the next rank can go to `to`, given where the earlier ones go.
    fn fits(&self, earlier: &[u32], to: u32) -> bool {
        let (rank, distances) = (earlier.len() as u32, &self.network.distances);
        let alike = |(a, b): (u32, u32), (c, d): (u32, u32)| {
            distances[a as usize][b as usize] == distances[c as usize][d as usize]
                && (distances[a as usize][b as usize] != 1 || self.width(a, b) == self.width(c, d))
        };
        self.colors[rank as usize] == self.colors[to as usize]
            && (0..)
                .zip(earlier)
                .all(|(other, &there)| alike((rank, other), (to, there)) && alike((other, rank), (there, to)))
    }

    fn is_symmetry(&self, permutation: &[u32]) -> bool {
        permutation.iter().all(|&to| (to as usize) < permutation.len())
            && (0..permutation.len()).all(|rank| self.fits(&permutation[..rank], permutation[rank]))
            && self.switches.iter().all(|((from, to), width)| {
                self.switches.contains(&(class_under(permutation, (from, to)), *width))
            })
            && self.classes.iter().all(|((from, to), count)| {
                self.classes.get(&class_under(permutation, (from, to))) == Some(count)
            })
    }

    /// Completes a renumbering that keeps the links, at random.
    fn complete(&self, permutation: &mut Permutation, rng: &mut Rng, tries: &mut usize) -> bool {
        let mut choices = identity(self.network.ranks());
        rng.shuffle(&mut choices);
        permutation.len() == choices.len()
            || choices.into_iter().any(|to| {
                *tries = tries.saturating_sub(1);
                if *tries == 0 || !self.fits(permutation, to) {
                    return false;
                }
                permutation.push(to);
                self.complete(permutation, rng, tries) || permutation.pop().is_none()
            })
    }

    /// Shifts, flips and reflections, which suit the usual numberings, and then the powers of random symmetries.
    fn generators(&self) -> Vec<Permutation> {
        let (n, mut rng) = (self.network.ranks() as u32, Rng::with_seed(0));
        let map = |to: &dyn Fn(u32) -> u32| (0..n).map(to).collect::<Vec<_>>();
        let shifts = (1..n).filter(|shift| n % shift == 0).map(|shift| map(&|rank| (rank + shift) % n));
        let flips = (0..n.ilog2()).map(|bit| map(&|rank| rank ^ 1 << bit));
        let mut found: Vec<_> = shifts.chain(flips).chain([map(&|rank| n - 1 - rank)]).collect();
        for _ in 0..SAMPLES {
            let mut sample = Vec::new();
            if self.complete(&mut sample, &mut rng, &mut 20_000) {
                found.extend(
                    std::iter::successors(Some(sample.clone()), |power| Some(compose(power, &sample)))
                        .take(3),
                );
            }
        }
        let mut seen = FxHashSet::from_iter([identity(n as usize)]);
        found.retain(|permutation| seen.insert(permutation.clone()) && self.is_symmetry(permutation));
        found.truncate(SAMPLES);
        found
    }
}

/// The group of these generators, unless it has more than `most` members.
fn close(generators: &[&Permutation], most: usize) -> Option<Group> {
    let (mut group, mut next) = (vec![identity(generators[0].len())], 0);
    while next < group.len() {
        for generator in generators {
            let product = compose(&group[next], generator);
            if !group.contains(&product) {
                group.push(product);
            }
        }
        next += 1;
        (group.len() <= most).then_some(())?;
    }
    group.sort_unstable();
    Some(group)
}

/// Groups to try, the most promising first. If `shares_out`, each must move every item to others only.
pub(super) fn groups(network: &Network, items: &[Cargo], shares_out: bool) -> Vec<Group> {
    let ranks = network.ranks();
    if ranks > MAX_RANKS {
        return Vec::new();
    }
    let (mut classes, mut colors) = (FxHashMap::<Class, usize>::default(), vec![[0; 2]; ranks]);
    for cargo in items {
        *classes.entry((cargo.from.to_vec(), cargo.to.to_vec())).or_default() += 1;
        [&cargo.from, &cargo.to]
            .into_iter()
            .enumerate()
            .for_each(|(side, ranks)| ranks.iter().for_each(|&rank| colors[rank as usize][side] += 1));
    }
    let switches = network
        .wiring
        .switches()
        .iter()
        .map(|switch| ((switch.from.clone(), switch.to.clone()), switch.width))
        .collect();
    let structure = Structure { network, classes, switches, colors };

    let suits = |group: &Group| {
        let stays = |permutation: &Permutation, ranks: &[u32]| {
            ranks.iter().all(|&rank| ranks.binary_search(&permutation[rank as usize]).is_ok())
        };
        let staying = |(from, to): &Class| {
            group.iter().filter(|member| stays(member, from) && stays(member, to)).count()
        };
        !shares_out || structure.classes.iter().all(|(class, count)| count % staying(class) == 0)
    };
    // A member that leaves a link in place uses it twice for the same thing.
    let fixed_ranks = |group: &Group| {
        group[1..].iter().map(|member| (0..).zip(member).filter(|(rank, to)| rank == *to).count()).max()
    };
    let (generators, mut found) = (structure.generators(), BTreeSet::new());
    for (start, first) in generators.iter().enumerate().take(GROUPS + GROUPS / 2) {
        let Some(mut group) = close(&[first], ranks).filter(suits) else { continue };
        let (mut chosen, fixed) = (vec![first], fixed_ranks(&group));
        for other in generators[start..].iter().chain(&generators[..start]) {
            if !group.contains(other)
                && let Some(larger) = close(&[&chosen[..], &[other]].concat(), ranks)
                    .filter(|larger| fixed_ranks(larger) == fixed && suits(larger))
            {
                found.insert((fixed, ranks - group.len(), std::mem::replace(&mut group, larger)));
                chosen.push(other);
            }
        }
        found.insert((fixed, ranks - group.len(), group));
    }
    // At most two of each size, so that smaller groups, which allow more, get their turn.
    let found: Vec<_> = found.into_iter().collect();
    found
        .chunk_by(|a, b| (a.0, a.1) == (b.0, b.1))
        .flat_map(|alike| alike.iter().take(2))
        .map(|(.., group)| group.clone())
        .take(GROUPS)
        .collect()
}
