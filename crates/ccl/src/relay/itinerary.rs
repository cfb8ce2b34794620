//! A relay with its sizes fixed.

use std::ops::Range;
use std::sync::Arc;

use tutti_kernels::Reducer;
use tutti_schedule::Kind;
use tutti_schedule::cost::{late_segment, network_segment};
use tutti_schedule::plan::relay::{Origin, Relay};
use tutti_schedule::plan::{Area, Counts, Cut, Half};

use super::Courier;
use crate::group::Group;
use crate::net::Carrier;
use crate::select::SEGMENT_BYTES;

/// What a rank holds of chunks that are neither in its input nor in its output.
pub(super) const MEMORY_BYTES: usize = 6 << 20;

/// What a rank's sends to other hosts stay a few lanes ahead of. Left to themselves, flows that share
/// a link drift apart, and the last ones then leave it partly idle.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    Free,
    /// What it receives in the same step.
    Exchange,
    /// What it gets back for them. That must come in one step, and need no later lane.
    Echo,
}

pub(crate) struct NamedRelay {
    pub name: String,
    pub relay: Relay,
    /// About how many chunks a rank must hold at a time, if any. It is the same on all ranks.
    pub held: Option<usize>,
    pub half: Option<Half>,
    pub pace: Pace,
}

impl NamedRelay {
    /// `widest` is the most chunks that a rank gets in a step. `passes_on` says that ranks forward
    /// blocks that are not for them.
    pub fn new(name: String, relay: Relay, widest: usize, passes_on: bool) -> Self {
        Self {
            held: (passes_on || relay.collective.kind().combines()).then_some(widest + 1),
            name,
            relay,
            half: None,
            pace: Pace::Free,
        }
    }
}

pub(crate) struct Itinerary {
    pub plan: Arc<NamedRelay>,
    pub(super) reducer: Reducer,
    /// For each value, the elements that it covers where it comes from, and where it ends.
    pub(super) ranges: Vec<[Range<usize>; 2]>,
    /// The elements in the longest chunk.
    pub(super) longest: usize,
    pub(super) segment_len: usize,
    pub(super) segments: usize,
    /// The segments in a batch.
    pub(super) window: usize,
}

impl Itinerary {
    /// Segments and window follow from what all ranks know alike. `old` lends its memory.
    pub fn new(
        (group, courier): (&Group, &Courier),
        plan: Arc<NamedRelay>,
        counts: Counts,
        reducer: Reducer,
        old: Option<Self>,
    ) -> Self {
        let (relay, width) = (&plan.relay, reducer.width(true));
        let cut = Cut { counts, chunks: relay.chunks, element: reducer.width(false) };
        let mut ranges = old.map(|old| old.ranges).unwrap_or_default();
        ranges.clear();
        ranges.extend(relay.values.iter().map(|value| {
            let on_shelf = |index: usize| relay.range(&cut, Area::Input, relay.shelf.0[index].chunk as usize);
            let source = match value.origin {
                Origin::Input(slot) => relay.range(&cut, Area::Input, slot),
                Origin::Shelf(index) => on_shelf(index),
                _ => 0..0,
            };
            let output = value.output.map(|slot| relay.range(&cut, Area::Output, slot));
            [source, output.or(value.kept.map(on_shelf)).unwrap_or(0..0)]
        }));

        let wanted = segment_bytes(group, &plan, &cut, width, courier.seconds_per_byte());
        // An early half leaves some of the memory to its shelves.
        let memory = if plan.half == Some(Half::Early) { MEMORY_BYTES / 2 } else { MEMORY_BYTES };
        let room = plan.held.map_or(usize::MAX, |held| memory / held);
        let segment_len =
            ((wanted.min(if cut.longest() * width <= room { room } else { room / 2 }) / width) / 64 * 64)
                .max(64)
                .min(cut.longest());
        let segments = cut.longest().div_ceil(segment_len);
        let most_lanes = ((1 << 16) / (group.size() * relay.chunks)).max(2);
        let window = (room / (segment_len * width)).clamp(1, most_lanes);
        Self { reducer, ranges, longest: cut.longest(), segment_len, segments, window, plan }
    }

    pub(super) fn relay(&self) -> &Relay {
        &self.plan.relay
    }

    /// Whether a sum of so many ranks is kept and sent in the accumulator's type, and not yet averaged.
    pub(super) fn is_partial(&self, contributions: u32) -> bool {
        let collective = self.relay().collective;
        let unfinished = matches!(collective.kind(), Kind::Scan | Kind::Custom)
            || (contributions as usize) < collective.ranks();
        contributions > 1 && unfinished && self.reducer.has_own_partials()
    }
}

/// The best size for a message, if there is room. `width` is the bytes in an element of a partial sum.
fn segment_bytes(group: &Group, plan: &NamedRelay, cut: &Cut, width: usize, seconds_per_byte: f64) -> usize {
    let Some(team) = &group.team else { return SEGMENT_BYTES };
    let (kind, hosts, is_late) =
        (plan.relay.collective.kind(), team.hosts.count(), plan.half == Some(Half::Late));
    let blocks = if kind.has_block_per_rank() { group.size() } else { 1 };
    let wanted = match is_late {
        true => late_segment(cut.longest() * width, seconds_per_byte),
        false => network_segment(cut.counts.largest().saturating_mul(blocks * cut.element), hosts),
    };
    // With the other transports each large message costs a handshake, so segments are small only
    // where they must fill a pipeline of hosts.
    match team.carrier() {
        Carrier::Tcp => wanted,
        _ if is_late => wanted,
        _ if (kind.is_rooted() || kind == Kind::Scan) && hosts > 2 => wanted.max(256 << 10),
        // Longer ones delay the handshakes of the other direction, which queue behind them.
        _ if cut.longest() * width > 2 << 20 => 1 << 20,
        _ => 2 << 20,
    }
}
