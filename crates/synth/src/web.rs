//! Schedules in which a rank keeps all that it gets, and sends any sum of that.

use rustc_hash::{FxHashMap, FxHashSet};
use tutti_schedule::{Action, Collective, Schedule, Slot, Slots, Step, Transfer};

/// A sum of an item on a rank.
#[derive(Clone)]
pub(crate) struct Sum {
    pub item: u32,
    pub rank: u32,
    /// Messages to this rank, by their index among the sums, or `None` for its input.
    pub terms: Vec<Option<usize>>,
    /// The step in which it is sent, and to whom. Otherwise it is a result.
    pub sent: Option<(usize, u32)>,
}

/// Every sum comes after its terms. Those that no result needs are left out.
pub(crate) fn weave(collective: Collective, chunks: usize, sums: &[Sum]) -> Schedule {
    let mut uses = vec![0; sums.len()];
    let mut needed = Vec::new();
    for (id, sum) in sums.iter().enumerate().rev() {
        if sum.sent.is_none() || uses[id] > 0 {
            sum.terms.iter().flatten().for_each(|&term| uses[term] += 1);
            needed.push(id);
        }
    }
    // Step s becomes 2s. The odd ones are for sums that can be made in no other, and are dropped if empty.
    let arrival = |message: usize| sums[message].sent.map_or(0, |(step, _)| 2 * step);
    let end = needed.iter().map(|&id| arrival(id)).max().unwrap_or(0) + 2;
    let (mut slots, mut steps) = (Slots::new(collective, chunks), vec![Step::default(); end]);
    // For each message, the step, action and slot with which it lands.
    let (mut landings, mut written) = (FxHashMap::<usize, (Action, Slot)>::default(), FxHashSet::default());
    for id in needed {
        let Sum { item, rank, ref terms, sent } = sums[id];
        let place_of = |term: Option<usize>, slots: &mut Slots, landings: &mut FxHashMap<_, _>| match term {
            Some(message) => landings.entry(message).or_insert_with(|| (Action::Copy, slots.fresh(rank))).1,
            None => slots.input(rank, item).expect("only a rank with an input has it as a term"),
        };
        let place = match (&terms[..], sent) {
            ([None], None) => continue,
            (&[only], Some(_)) => place_of(only, &mut slots, &mut landings),
            _ => {
                let dst =
                    slots.output(rank, item).filter(|_| sent.is_none()).unwrap_or_else(|| slots.fresh(rank));
                written.extend(sent.is_none().then_some((rank, item)));
                let last = terms.iter().flatten().map(|&term| arrival(term)).max().unwrap_or(0);
                let on_arrival = terms.iter().flatten().all(|&term| arrival(term) < last || uses[term] == 1);
                let due = if sent.is_some() { arrival(id) } else { end };
                let step = if on_arrival { last } else { (last + 2).min(due - 1) };
                for (position, &term) in terms.iter().enumerate() {
                    let action = if position == 0 { Action::Copy } else { Action::Add };
                    match term.filter(|&message| arrival(message) == step) {
                        Some(message) => _ = landings.insert(message, (action, dst)),
                        None => {
                            let src = place_of(term, &mut slots, &mut landings);
                            steps[step].transfers.push(Transfer { action, from: rank, src, to: rank, dst });
                        }
                    }
                }
                dst
            }
        };
        if let Some((_, to)) = sent {
            let (action, dst) = landings[&id];
            steps[arrival(id)].transfers.push(Transfer { action, from: rank, src: place, to, dst });
        }
    }
    steps.retain(|step| !step.transfers.is_empty());
    slots.finish(collective, steps, |rank, item| written.contains(&(rank, item)))
}
