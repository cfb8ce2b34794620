//! StragglAR (Devraj et al., "Efficient AllReduce with Stragglers"). The early ranks reduce-scatter.
//! After the arrival, each rank sends and receives at most one chunk a round, and m chunks take
//! m - 1 + ceil(log2 n) rounds, which is the least possible.
//!
//! The rounds are worked out for *positions*, in which the late rank is last. Each early position
//! has a *label*: the newest finished chunk that it holds, and the only one that it passes on.

use std::collections::VecDeque;

use super::builder::{Builder, input, output};
use crate::Action;

#[derive(Clone, Copy)]
struct Move {
    from: usize,
    to: usize,
    chunk: usize,
    adds: bool,
}

fn copy(from: usize, to: usize, chunk: usize) -> Move {
    Move { from, to, chunk, adds: false }
}

fn add(from: usize, to: usize, chunk: usize) -> Move {
    Move { from, to, chunk, adds: true }
}

struct Rounds {
    /// For each chunk, the position that has the early ranks' sum of it.
    owners: Vec<usize>,
    moves: Vec<Vec<Move>>,
}

pub(super) fn stragglar(b: &mut Builder) {
    let (n, chunks, last) = (b.ranks(), b.chunks, b.ranks() - 1);
    if n == 1 {
        return b.seed(chunks, |_, chunk| output(chunk));
    }
    let rank = b.rank_at_position();
    let Rounds { owners, moves } =
        if n.is_power_of_two() && chunks == last { published(n) } else { paired(n, chunks) };
    for distance in 0..last {
        let action = if distance == 0 { Action::Copy } else { Action::Add };
        for (chunk, &owner) in owners.iter().enumerate() {
            b.link(rank((owner + distance) % last), rank(owner), |link| {
                link.send(0, action, input(chunk), output(chunk));
            });
        }
    }
    b.arrival = Some(1);
    for (step, moves) in (1..).zip(moves) {
        for Move { from, to, chunk, adds } in moves {
            if adds && to == last {
                b.link(rank(to), rank(to), |own| own.send(step, Action::Copy, input(chunk), output(chunk)));
            }
            let src = if adds && from == last { input(chunk) } else { output(chunk) };
            let replacing = if to == owners[chunk] { Action::Overwrite } else { Action::Copy };
            let action = if adds { Action::Add } else { replacing };
            b.link(rank(from), rank(to), |link| link.send(step, action, src, output(chunk)));
        }
    }
}

/// The paper's rounds, for a power of two. In round r, position r and the late rank swap and add
/// chunk r, every younger chunk doubles its holders, and chunk r - log2 n reaches the last of them.
fn published(n: usize) -> Rounds {
    let (depth, late) = (n.ilog2() as usize, n - 1);
    let mut labels: Vec<Option<usize>> = vec![None; n];
    let round = |round: usize| {
        let mut moves = Vec::new();
        if round < late {
            moves.extend([add(round, late, round), add(late, round, round)]);
        } else {
            labels[late] = Some(late - 1);
        }
        let holders = (0..n).filter_map(|position| Some((labels[position]?, position)));
        if round < depth {
            let mut idle = (2 * depth - 1..late).filter(|&position| labels[position].is_none());
            moves.extend(holders.filter_map(|(label, from)| {
                Some(copy(from, if from + 1 == round { from + depth } else { idle.next()? }, label))
            }));
        } else {
            let busy = |position| position == round && round < late;
            let holders = holders.filter(|&(_, position)| !busy(position)).collect();
            for (behind, (label, ahead)) in
                pair_off(holders, round - depth, round + 1..late.min(round + depth))
            {
                moves.push(copy(ahead, behind, label));
                moves.extend((ahead != late).then(|| copy(behind, ahead, round - depth)));
            }
        }
        moves.iter().filter(|sent| sent.to != late).for_each(|sent| {
            labels[sent.to] = labels[sent.to].max(Some(sent.chunk));
        });
        moves
    };
    Rounds { owners: (0..late).collect(), moves: (0..n - 2 + depth).map(round).collect() }
}

/// Pairs each position whose label is `oldest` with a (label, position) that is further on. Those that
/// meet the late rank `soon` choose first, because they cannot pass anything on in that round.
fn pair_off(
    mut holders: Vec<(usize, usize)>,
    oldest: usize,
    soon: std::ops::Range<usize>,
) -> Vec<(usize, (usize, usize))> {
    let urgent: Vec<_> = holders.extract_if(.., |(_, position)| soon.contains(position)).collect();
    holders.sort_unstable();
    let mut pairs = Vec::new();
    for (label, position) in urgent {
        let wanted = if label == oldest { oldest + 1 } else { oldest };
        let mate = holders.remove(holders.partition_point(|&(label, _)| label < wanted));
        pairs.push(if label == oldest { (position, mate) } else { (mate.1, (label, position)) });
    }
    let (behind, ahead) = holders.split_at(holders.len() / 2);
    pairs.extend(behind.iter().zip(ahead).map(|(&(_, position), &mate)| (position, mate)));
    pairs
}

/// One position, or two that act as one so that the units are one short of a power of two.
struct Unit {
    receiver: usize,
    sender: usize,
    /// Counted from -log2 n, so that the first rounds are like all others.
    label: isize,
    /// The rounds in which the late rank is yet to feed it.
    turns: VecDeque<usize>,
}

/// The rounds for any number of ranks, and any multiple of n - 1 chunks.
fn paired(n: usize, chunks: usize) -> Rounds {
    let (depth, late) = (n.ilog2() as usize, n - 1);
    let doubles = n - (1 << depth);
    let mut units = units(depth, doubles, chunks);
    let (mut moves, mut fed) = (Vec::new(), Vec::new());
    for round in 0..(chunks + depth - 1) as isize {
        let (oldest, mut sent) = (round - depth as isize, Vec::new());
        let mut send = |from, to, label: isize| {
            sent.extend(usize::try_from(label).ok().map(|chunk| copy(from, to, chunk.min(chunks - 1))));
        };
        let (mut behind, mut ahead): (Vec<_>, Vec<_>) =
            (0..units.len()).partition(|&unit| units[unit].label == oldest);
        behind.sort_by_key(|&unit| units[unit].urgency());
        ahead.sort_by_key(|&unit| units[unit].label);

        let next = &mut units[behind[0]];
        fed.extend(next.turns.pop_front().map(|_| next.receiver));
        send(late, next.receiver, round);
        send(next.sender, late, oldest);
        next.label = round;
        for (&a, &b) in behind[1..].iter().zip(&ahead) {
            send(units[a].sender, units[b].receiver, oldest);
            send(units[b].sender, units[a].receiver, units[b].label);
            units[a].label = units[b].label;
        }
        units[..doubles].iter().for_each(|unit| send(unit.receiver, unit.sender, oldest - 1));
        for unit in behind {
            let Unit { receiver, sender, .. } = &mut units[unit];
            std::mem::swap(receiver, sender);
        }
        moves.push(sent);
    }
    let last_swaps = units[..doubles].iter().flat_map(|unit| {
        [copy(unit.receiver, unit.sender, chunks - 2), copy(unit.sender, unit.receiver, chunks - 1)]
    });
    moves.extend((doubles > 0).then(|| last_swaps.collect()));
    place_sums(n, &fed, moves)
}

impl Unit {
    fn urgency(&self) -> usize {
        self.turns.front().copied().unwrap_or(usize::MAX)
    }
}

/// The units at the start. A double is fed twice, `depth` rounds apart, once at each position.
fn units(depth: usize, doubles: usize, chunks: usize) -> Vec<Unit> {
    let unit = |index: usize| Unit {
        receiver: index + index.min(doubles),
        sender: index + (index + 1).min(doubles),
        label: 0,
        turns: VecDeque::new(),
    };
    let mut units: Vec<_> = (0..(1 << depth) - 1).map(unit).collect();
    let (mut booked, mut cycle) = (vec![None; chunks + depth], (0..units.len()).cycle());
    for round in 0..chunks {
        let unit = booked[round].unwrap_or_else(|| {
            let unit = cycle.next().unwrap_or_default();
            booked[round + depth] = (unit < doubles).then_some(unit);
            unit
        });
        units[unit].turns.push_back(round);
    }
    let mut by_urgency: Vec<_> = units.iter_mut().collect();
    by_urgency.sort_by_key(|unit| unit.urgency());
    let labels = (0..depth).rev().flat_map(|age| std::iter::repeat_n(-1 - age as isize, 1 << age));
    by_urgency.into_iter().zip(labels).for_each(|(unit, label)| unit.label = label);
    units
}

/// Turns a broadcast, which feeds each chunk to a position in `fed`, into an allreduce. That position
/// owns the chunk and adds the late rank's part. For the last chunk, and where that would give it more
/// than its share, the late rank adds instead: it gets the owner's sum in one of the first rounds.
fn place_sums(n: usize, fed: &[usize], mut moves: Vec<Vec<Move>>) -> Rounds {
    let (depth, late, chunks) = (n.ilog2() as usize, n - 1, fed.len());
    let (mut owners, mut room) = (fed.to_vec(), vec![chunks / late; late]);
    let mut take_room = |owner: usize| room[owner].checked_sub(1).map(|left| room[owner] = left).is_some();
    let mut ahead: Vec<_> = (0..chunks).filter(|&chunk| !take_room(fed[chunk])).collect();
    let vacancies = (0..late).flat_map(|owner| std::iter::repeat_n(owner, room[owner]));
    ahead.iter().zip(vacancies).for_each(|(&chunk, owner)| owners[chunk] = owner);
    ahead.extend((ahead.last() != Some(&(chunks - 1))).then_some(chunks - 1));

    for chunk in 0..chunks {
        if ahead.binary_search(&chunk).is_err() {
            moves[chunk][0].adds = true;
        } else if let Some(returning) = moves.get_mut(chunk + depth) {
            returning.retain(|sent| sent.to != late);
        }
    }
    let first_send =
        |owner| moves[..depth].iter().position(|round| round.iter().any(|sent| sent.from == owner));
    ahead.sort_by_key(|&chunk| first_send(owners[chunk]).unwrap_or(depth));
    moves.iter_mut().zip(ahead).for_each(|(round, chunk)| round.push(add(owners[chunk], late, chunk)));
    Rounds { owners, moves }
}

/// The paper's baseline. The early ranks allreduce, the first swaps the whole buffer with the late
/// rank, and the result doubles its holders in each round.
pub(super) fn late_broadcast(b: &mut Builder) {
    let (n, last) = (b.ranks(), b.ranks() - 1);
    if n == 1 {
        return b.seed(1, |_, _| output(0));
    }
    b.chunks = last;
    let rank = b.rank_at_position();
    for (distance, owner) in (0..last).flat_map(|distance| (0..last).map(move |owner| (distance, owner))) {
        let (other, slot) = (rank((owner + distance) % last), output(owner));
        let action = if distance == 0 { Action::Copy } else { Action::Add };
        b.link(other, rank(owner), |link| link.send(0, action, input(owner), slot));
        if distance > 0 {
            b.link(rank(owner), other, |link| link.send(1, Action::Copy, slot, slot));
        }
    }
    let arrival = last.min(2);
    b.arrival = Some(arrival);
    let mut send_all = |step, action, from, src: fn(usize) -> _, to| {
        b.link(rank(from), rank(to), |link| {
            (0..last).for_each(|chunk| link.send(step, action, src(chunk), output(chunk)));
        });
    };
    send_all(arrival, Action::Copy, last, input, last);
    send_all(arrival, Action::Add, 0, output, last);
    send_all(arrival, Action::Add, last, input, 0);
    let position = |holder: usize| (holder + last) % n;
    for holder in 2..n {
        let round = holder.ilog2() as usize;
        send_all(
            arrival + round,
            Action::Overwrite,
            position(holder - (1 << round)),
            output,
            position(holder),
        );
    }
}
